"""Special functions that NumPy lacks, computed in float64. The derivative of each is one of them again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._ops.math.elementwise import add, call, mul_no_nan, multiply, negative
from locograd._ops.math.erf import erf

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ERFCX_CENTRE = 3.75  # the argument in the middle of the interval of its series
_ERFCX_SWITCH = 7  # to the asymptotic series of its derivatives
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_GAMMA_SHIFT = 10  # from here on, Stirling's series with those is exact to rounding
_BESSEL_SWITCH = 20  # between the power series and the asymptotic one


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    """The lowest power first."""
    result: Array = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


@cache
def _erfcx_series() -> list[float]:
    """The Chebyshev series of ``(1 + 2 x) erfcx(x)`` in ``(x - centre) / (x + centre)``."""

    def scaled(t: float) -> float:
        x = fraction = _ERFCX_CENTRE * (1 + t) / (1 - t)
        if x < 2:
            return (1 + 2 * x) * math.erfc(x) * math.exp(x * x)
        for k in range(200, 0, -1):  # Laplace's continued fraction
            fraction = x + k / 2 / fraction
        return (1 + 2 * x) / (math.sqrt(math.pi) * fraction)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled), 24)  # type: ignore[no-untyped-call,unused-ignore]
    return list(map(float, series))


def _erfcx_of_size(xp: Namespace, x: Array) -> Array:
    size, (first, *others) = xp.abs(x), _erfcx_series()
    twice_t = 2 - 4 * _ERFCX_CENTRE / (size + _ERFCX_CENTRE)
    current: Array = 0.0
    previous: Array = 0.0
    for coefficient in others[::-1]:  # Clenshaw's recurrence
        current, previous = twice_t * current - previous + coefficient, current
    return xp.where(size == 0, 1.0, (twice_t / 2 * current - previous + first) / (1 + 2 * size))


def _erfcx(xp: Namespace, x: Array, n: int) -> Array:
    """The `n`-th derivative: by a recurrence, or by the asymptotic series where that would cancel."""
    right = _erfcx_of_size(xp, x)
    value = xp.where(x < 0, 2 * xp.exp(x * x) - right, right)
    if not n:
        return value
    previous, value = value, 2 * x * value - _ERF_SLOPE
    for k in range(1, n):
        previous, value = value, 2 * x * value + 2 * k * previous
    far = [(-1) ** (k + n) * math.factorial(2 * k + n) / (math.factorial(k) * 4**k) for k in range(30)]
    return xp.where(x > _ERFCX_SWITCH, _horner(far, 1 / (x * x)) * (1 / x) ** (n + 1) / math.sqrt(math.pi), value)


def _erfc(xp: Namespace, x: Array, _: int) -> Array:
    right = _erfcx_of_size(xp, x) * xp.exp(-x * x)
    return xp.where(x < 0, 2 - right, right)


def _erfinv(xp: Namespace, y: Array, _: int) -> Array:
    """Winitzki's estimate, then Newton's method: on `erf` near zero, and on the logarithm of `erfc` in the tails."""
    size = xp.abs(y)
    depth = -xp.log1p(-size * size)
    middle = 2 / (math.pi * 0.147) - depth / 2
    x, target = xp.sqrt(depth / 0.147 / (xp.sqrt(middle * middle + depth / 0.147) + middle)), xp.log1p(-size)
    for _step in range(3):
        scaled = _erfcx_of_size(xp, x)
        central, tail = (size - erf(xp, x)) * xp.exp(x * x), (xp.log(scaled) - x * x - target) * scaled
        x = x + xp.where(size < 0.5, central, tail) / _ERF_SLOPE
    return xp.copysign(xp.where(size == 1, math.inf, x), y)


def _gammaln(xp: Namespace, x: Array, _: int) -> Array:
    right = xp.where(x < 0, 1 - x, x)
    is_small = right < _GAMMA_SHIFT
    z, small = xp.where(is_small, right + _GAMMA_SHIFT, right), xp.where(is_small, right, 1.0)
    series = _horner([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], 1 / (z * z)) / z
    rising = xp.where(is_small, math.prod((small + k for k in range(1, _GAMMA_SHIFT)), start=small), 1.0)
    result = (z - 0.5) * (xp.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - xp.log(rising)
    result = xp.where(x < 0, math.log(math.pi) - xp.log(xp.abs(xp.sin(math.pi * (x - xp.rint(x))))) - result, result)
    return xp.where((x == 1) | (x == 2), 0.0, xp.where(xp.isinf(x), x, result))


def _polygamma(xp: Namespace, x: Array, n: int) -> Array:
    """The recurrence up to where the asymptotic series holds, and the reflection formula for negative numbers."""
    right, shift, factorial = xp.where(x < 0, 1 - x, x), _GAMMA_SHIFT + 2 * n, math.factorial
    z = right + shift
    terms = [b * factorial(2 * k + n - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    result = (factorial(n) / 2 + _horner(terms, 1 / (z * z)) / z) / z ** (n + 1)
    result = result + (factorial(n - 1) / z**n if n else -xp.log(z))
    for k in range(shift - 1, 0, -1):
        result = result + factorial(n) / (right + k) ** (n + 1)
    result = (result + factorial(n) / right ** (n + 1)) * (-1) ** (n + 1)
    cotangent = np.polynomial.Polynomial([0, math.pi])  # pi cot(pi x) and its derivatives, in powers of the cotangent
    for _ in range(n):
        cotangent = cotangent.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    offset = x - xp.rint(x)
    reflected = (-1) ** n * result - _horner(cotangent.coef.astype(float).tolist(), 1 / xp.tan(math.pi * offset))
    return xp.where(x < 0, xp.where(offset == 0, math.inf if n % 2 else math.nan, reflected), result)


def _bessel_i(xp: Namespace, x: Array, n: int) -> Array:
    size, far = xp.abs(x), [1.0]
    near = [1 / (math.factorial(k) * math.factorial(k + n)) for k in range(38)]
    for k in range(1, 26):
        far.append(far[-1] * ((2 * k - 1) ** 2 - 4 * n * n) / (8 * k))
    root = xp.exp(size / 2)  # the whole exponential overflows before the result does
    large = root * (_horner(far, 1 / size) / xp.sqrt(2 * math.pi * size)) * root
    result = xp.where(size <= _BESSEL_SWITCH, _horner(near, size * size / 4) * (size / 2) ** n, large)
    return xp.copysign(result, x) if n % 2 else result


def _bessel_slope(z: Node, x: Node, n: int) -> Node:
    above = special("bessel_i", x, n + 1)
    return multiply(add(special("bessel_i", x, n - 1), above), 0.5) if n else above


# Each function's values, and its derivative in terms of its result, its operand and its order.
_FUNCTIONS: dict[str, tuple[Callable[[Namespace, Array, int], Array], Callable[[Node, Node, int], Node]]] = {
    "erfc": (_erfc, lambda z, x, _: multiply(-_ERF_SLOPE, call("exp", negative(call("square", x))))),
    "erfcx": (_erfcx, lambda z, x, n: special("erfcx", x, n + 1)),
    "erfinv": (_erfinv, lambda z, x, _: multiply(1 / _ERF_SLOPE, call("exp", call("square", z)))),
    "gammaln": (_gammaln, lambda z, x, _: special("polygamma", x)),
    "polygamma": (_polygamma, lambda z, x, n: special("polygamma", x, n + 1)),
    "bessel_i": (_bessel_i, _bessel_slope),
}


@dataclass(frozen=True)
class Special(Op):
    """One of those functions, of each element. `order` picks one of a family."""

    function: str
    order: int
    elementwise = real_only = True
    poles = (0,)

    @property
    def name(self) -> str:
        return self.function

    def signature(self, x: Spec) -> Signature:
        labels = tuple(range(x.ndim))
        return Signature((labels,), labels, x.shape, x.dtype)

    def forward(self, xp: Namespace, x: Array) -> Array:
        values = _FUNCTIONS[self.function][0](xp, x.astype(FLOAT64, copy=False), self.order)
        return values.astype(x.dtype, copy=False)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (mul_no_nan(grad, _FUNCTIONS[self.function][1](out, x, self.order)),)


def special(function: str, x: Node, order: int = 0) -> Node:
    return apply(Special(function, order), x)
