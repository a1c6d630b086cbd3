"""Special functions, as in `scipy.special`, which they do not need. All are differentiable to any order.

SciPy's own ufuncs of these names, given a tensor, call them.
"""

import math
from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any

from locograd._base.dtypes import COMPLEXES
from locograd._base.errors import UnsupportedTypeError
from locograd._functions import elementwise
from locograd._functions.arranging.operands import as_tensor, float_dtype, widened
from locograd._functions.dispatch.labels import broadcasting, by_label
from locograd._functions.dispatch.registry import SCIPY_UFUNCS
from locograd._functions.elementwise import erf, isfinite, isnan, log, log1p, where
from locograd._functions.numerics.ufuncs import i0
from locograd._ops.math.elementwise import call
from locograd._ops.math.special import special as _record
from locograd._tensor.tensor import Tensor

__all__ = [
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcx",
    "erfinv",
    "expit",
    "gammaln",
    "i0",
    "i1",
    "log_ndtr",
    "logit",
    "ndtr",
    "psi",
    "xlog1py",
    "xlogy",
]


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Tensor]:
    """Integers become float64, and half types are computed in float32."""

    @wraps(function)
    def converting(x: Any, /) -> Tensor:
        given = as_tensor(x)
        if given.dtype in COMPLEXES:
            raise UnsupportedTypeError(f"special.{function.__name__} is not defined for {given.dtype}")
        return function(widened(given)).astype(float_dtype(given.dtype))

    SCIPY_UFUNCS[function.__name__] = converting
    return by_label(broadcasting)(converting)


@_of_floats
def erfc(x: Any) -> Tensor:
    """``1 - erf(x)``, accurate for large `x` too."""
    return Tensor(_record("erfc", x._node))


@_of_floats
def erfcx(x: Any) -> Tensor:
    """``exp(x**2) * erfc(x)``, without overflow for large `x`."""
    return Tensor(_record("erfcx", x._node))


@_of_floats
def erfinv(x: Any) -> Tensor:
    """The inverse of `erf`."""
    return Tensor(_record("erfinv", x._node))


@_of_floats
def gammaln(x: Any) -> Tensor:
    """The logarithm of the absolute value of the gamma function.

    Examples
    --------
    >>> round(lg.exp(lg.special.gammaln(5)).item(), 9)
    24.0
    """
    return Tensor(_record("gammaln", x._node))


@_of_floats
def digamma(x: Any) -> Tensor:
    """The derivative of `gammaln`."""
    return Tensor(_record("polygamma", x._node))


@_of_floats
def i1(x: Any) -> Tensor:
    """The modified Bessel function of the first kind and order one."""
    return Tensor(_record("bessel_i", x._node, 1))


@_of_floats
def expit(x: Any) -> Tensor:
    """The logistic function, ``1 / (1 + exp(-x))``."""
    return Tensor(call("sigmoid", x._node))


@_of_floats
def logit(x: Any) -> Tensor:
    """The inverse of `expit`, ``log(x / (1 - x))``."""
    return where(abs(x - 0.5) < 0.2, 2 * elementwise.arctanh(2 * x - 1), log(x) - log1p(-x))


@_of_floats
def ndtr(x: Any) -> Tensor:
    """The distribution function of the standard normal distribution."""
    return 0.5 * erfc(x * -math.sqrt(0.5))


@_of_floats
def log_ndtr(x: Any) -> Tensor:
    """The logarithm of `ndtr`, accurate far into both tails."""
    return where(x < -1, log(0.5 * erfcx(x * -math.sqrt(0.5))) - 0.5 * x * x, log1p(-ndtr(-x)))


def _times_logarithm(logarithm: Callable[[Tensor], Tensor], x: Any, y: Any) -> Tensor:
    dtype = float_dtype(elementwise.multiply(x, y).dtype)
    factor, argument = widened(as_tensor(x, dtype)), widened(as_tensor(y, dtype))
    # Only where the logarithm is not finite, since elsewhere the slope in `x` is still wanted.
    vanishes = (factor == 0) & ~isnan(argument) & ~isfinite(logarithm(argument.detach()))
    return (factor * logarithm(where(vanishes, 1, argument))).astype(dtype)


@by_label(broadcasting)
def xlogy(x: Any, y: Any, /) -> Tensor:
    """``x * log(y)``, but zero where `x` is zero and `y` is not NaN."""
    return _times_logarithm(log, x, y)


@by_label(broadcasting)
def xlog1py(x: Any, y: Any, /) -> Tensor:
    """``x * log1p(y)``, but zero where `x` is zero and `y` is not NaN."""
    return _times_logarithm(log1p, x, y)


@_of_floats
def entr(x: Any) -> Tensor:
    """A term of the entropy, ``-x * log(x)``: zero at zero, and minus infinity below."""
    return where(x < 0, -math.inf, -xlogy(x, x))


psi = digamma
SCIPY_UFUNCS.update(erf=unwrap(erf), xlogy=unwrap(xlogy), xlog1py=unwrap(xlog1py), psi=SCIPY_UFUNCS["digamma"])
