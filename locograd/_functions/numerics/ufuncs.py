"""NumPy's less common elementwise functions, and its functions on bits."""

import math
from typing import Any

import numpy as np

from locograd._base.dtypes import COMPLEXES, INEXACT
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import elementwise, manipulation, reductions
from locograd._functions.arranging.operands import as_doubles, as_reals, as_tensor, float_dtype, widened
from locograd._functions.dispatch.labels import broadcasting, paired, positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import where
from locograd._functions.padding import pad
from locograd._graph import apply
from locograd._ops.math.elementwise import Elementwise, broadcast_axes, call
from locograd._ops.math.special import special
from locograd._tensor.tensor import Tensor, operand_of


def _floats(name: str, x: Any, *others: Any) -> Tensor:
    """`x` in the dtype that a ufunc of real floats gives for these operands."""
    value, *_ = (as_reals(name, operand) for operand in (x, *others))
    return value.astype(elementwise.hypot(x, others[0] if others else x).dtype)


@array_function(broadcasting)
def fabs(x: Any, /) -> Tensor:
    """The absolute value, as a float."""
    return abs(_floats("fabs", x))


@array_function(broadcasting)
def float_power(x1: Any, x2: Any, /) -> Tensor:
    """`power`, in double precision."""
    return elementwise.power(as_doubles(x1), x2 if type(x2) is float else as_doubles(x2))


@array_function(broadcasting)
def logaddexp2(x1: Any, x2: Any, /) -> Tensor:
    """``log2(2**x1 + 2**x2)``, without overflow."""
    x, y = _floats("logaddexp2", x1, x2), _floats("logaddexp2", x2, x1)
    return (elementwise.logaddexp(widened(x) * math.log(2), widened(y) * math.log(2)) / math.log(2)).astype(x.dtype)


@array_function(broadcasting)
def heaviside(x1: Any, x2: Any, /) -> Tensor:
    """Zero where `x1` is negative, one where it is positive, and `x2` where it is zero."""
    x = _floats("heaviside", x1, x2)
    return where(x == 0, _floats("heaviside", x2, x1), (elementwise.sign(x) + 1) / 2)


@array_function(broadcasting)
def sinc(x: Any) -> Tensor:
    """``sin(pi * x) / (pi * x)``, and one at zero."""
    given = as_tensor(x)
    angle = widened(given) * math.pi
    is_small, series = abs(angle) < 0.5, as_tensor(1, angle.dtype)  # there the quotient's derivatives would cancel
    square = where(is_small, angle, 0) ** 2
    for k in range(16, 0, -2):
        series = 1 - square * series / (k * (k + 1))
    return where(is_small, series, elementwise.sin(angle) / where(is_small, 1, angle)).astype(float_dtype(given.dtype))


@array_function(broadcasting)
def i0(x: Any) -> Tensor:
    """The modified Bessel function of the first kind and order zero."""
    given = as_tensor(x)
    return Tensor(special("bessel_i", given.astype(float_dtype(given.dtype))._node))


@array_function(paired)
def divmod(x1: Any, x2: Any, /) -> tuple[Tensor, Tensor]:
    """`floor_divide` and `remainder`."""
    return elementwise.floor_divide(x1, x2), elementwise.remainder(x1, x2)


@array_function(paired)
def modf(x: Any, /) -> tuple[Tensor, Tensor]:
    """The fractional and the whole part, both with the sign of `x`."""
    value = _floats("modf", x)
    whole = elementwise.trunc(value)
    fraction = where(elementwise.isinf(value), 0, value - whole)
    return where((fraction == 0) & elementwise.signbit(value), -(0 - fraction), fraction), whole


@array_function(broadcasting)
def ldexp(x1: Any, x2: Any, /) -> Tensor:
    """``x1 * 2**x2``, for integers `x2`."""
    return Tensor(call("ldexp", operand_of(x1), as_tensor(x2)._node))


@array_function(paired)
def frexp(x: Any, /) -> tuple[Tensor, Tensor]:
    """A mantissa of a size from 0.5 up to 1, and an exponent, which `ldexp` turns back into `x`."""
    value = _floats("frexp", x)
    exponent = Tensor(apply(Elementwise("exponent", np.dtype("int32")), widened(value.detach())._node))
    return ldexp(widened(value), -exponent).astype(value.dtype), exponent


@array_function(broadcasting)
def spacing(x: Any, /) -> Tensor:
    """The step from `x` to the next float away from zero."""
    value = _floats("spacing", x)
    return elementwise.nextafter(value, where(value < 0, -math.inf, math.inf).astype(value.dtype)) - value


@array_function(broadcasting)
def gcd(x1: Any, x2: Any, /) -> Tensor:
    """The greatest common divisor."""
    return Tensor(call("gcd", operand_of(x1), operand_of(x2)))


@array_function(broadcasting)
def lcm(x1: Any, x2: Any, /) -> Tensor:
    """The least common multiple."""
    divisor = elementwise.maximum(gcd(x1, x2), 1)
    return elementwise.absolute(elementwise.floor_divide(x1, divisor)) * abs(x2 if type(x2) is int else as_tensor(x2))


@array_function(broadcasting)
def isposinf(x: Any) -> Tensor:
    """Whether each element is plus infinity."""
    return as_reals("isposinf", x) == math.inf


@array_function(broadcasting)
def isneginf(x: Any) -> Tensor:
    """Whether each element is minus infinity."""
    return as_reals("isneginf", x) == -math.inf


@array_function(broadcasting)
def isreal(x: Any) -> Tensor:
    """Whether each element's imaginary part is zero."""
    return as_tensor(x).imag == 0


@array_function(broadcasting)
def iscomplex(x: Any) -> Tensor:
    """Whether each element's imaginary part is not zero."""
    return as_tensor(x).imag != 0


@array_function(broadcasting)
def real_if_close(a: Any, tol: float = 100) -> Tensor:
    """The real part, if no imaginary part reaches `tol` machine epsilons, or `tol` if that is at most 1.

    The dtype depends on the values, so they are computed at once.
    """
    x = as_tensor(a)
    if x.dtype not in COMPLEXES:
        return x
    limit = tol * float(np.finfo(x.dtype).eps) if tol > 1 else tol
    return as_tensor(x.real) if (abs(x.detach().imag) < limit).all() else x


@array_function(broadcasting)
def angle(z: Any, deg: bool = False) -> Tensor:
    """The angle in the complex plane, from -pi to pi. Its gradient at zero is zero."""
    x = as_tensor(z)
    radians = elementwise.arctan2(x.imag, x.real) if x.dtype in COMPLEXES else elementwise.arctan2(0, x)
    return radians * (180 / math.pi) if deg else radians


@array_function(paired)
def array_equiv(a1: Any, a2: Any) -> Tensor:
    """Whether two tensors broadcast to equal ones. It is lazy, like `array_equal`."""
    x, y = as_tensor(a1), as_tensor(a2)
    try:
        broadcast_axes("array_equiv", [x.shape, y.shape])
    except ShapeError:
        return as_tensor(False)
    return reductions.all(x == y)


def _no_floats(name: str, a: Any) -> Tensor:
    if (x := as_tensor(a)).dtype in INEXACT:
        raise UnsupportedTypeError(f"{name} is not defined for {x.dtype}")
    return x


@array_function(broadcasting)
def bitwise_count(x: Any, /) -> Tensor:
    """The number of ones among the bits of the absolute value."""
    value = _no_floats("bitwise_count", x)
    bits = (abs(value.astype("int64")) if value.dtype.kind == "i" else value).astype("uint64")
    for width in (1, 2, 4, 8, 16, 32):  # the counts of neighbouring groups of bits are added
        mask = ((1 << 64) - 1) // ((1 << width) + 1)
        bits = (bits & mask) + ((bits >> width) & mask)
    return bits.astype("uint8")


def _bit_values(name: str, bitorder: str) -> np.ndarray[Any, Any]:
    if bitorder not in ("big", "little"):
        raise ArgumentError(f"{name}: bitorder is 'big' or 'little', not {bitorder!r}")
    return (1 << np.arange(8, dtype=np.uint8))[:: -1 if bitorder == "big" else 1]


@array_function(positional)
def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    """Each eight elements along `axis` as the bits of a uint8."""
    node, axis = manipulation.node_and_axis(_no_floats("packbits", a) != 0, axis)
    bits = manipulation.moveaxis(Tensor(node), axis, -1)
    bits = pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % 8)])
    groups = bits.reshape(*bits.shape[:-1], bits.shape[-1] // 8, 8) * _bit_values("packbits", bitorder)
    return manipulation.moveaxis(groups.sum(-1).astype("uint8"), -1, axis)


@array_function(positional)
def unpackbits(a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Tensor:
    """The bits of each uint8 along `axis`; `count` of them, or if that is negative, so many fewer."""
    node, axis = manipulation.node_and_axis(a, axis)
    if node.dtype != np.uint8:
        raise UnsupportedTypeError(f"unpackbits needs uint8, not {node.dtype}")
    x = manipulation.moveaxis(Tensor(node), axis, -1)
    bits = ((x[..., None] & _bit_values("unpackbits", bitorder)) != 0).reshape(*x.shape[:-1], 8 * x.shape[-1])
    bits = pad(bits, [(0, 0)] * (x.ndim - 1) + [(0, max((count or 0) - bits.shape[-1], 0))])[..., :count]
    return manipulation.moveaxis(bits.astype("uint8"), -1, axis)
