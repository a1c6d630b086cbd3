"""Elementwise math on vectors, for generated and hand-written kernels alike.

The transcendental functions are branch-free polynomials, good to about two units in the last place. The C library's
take one number at a time, which would cost a loop its vectors.
"""

from collections.abc import Callable, Sequence
from math import factorial, inf, log, nan, pi, sqrt
from typing import cast

import numpy as np

from locograd._base.dtypes import BOOL, FLOAT64
from locograd._kernels.cpu.simd.values import INT32, Operand, Value, Variable

# The first part is short, so that its product with an exponent is exact.
_LOG_2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_OVERFLOW = {4: 129 * log(2), 8: 1025 * log(2)}  # an exponent that is sure to give infinity
# Its leading parts have 33 bits, so that their products with up to 2**20 quarter turns are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_WIDEST_ANGLE = 1e6

# Minimax fits: erf(x) / x - 1 in x * x below one, and the fourth root of erfc(x) in x - 1 from one to four.
_ERF_NEAR = (0.12837917, -0.37612626, 0.112835854, -0.02685381, 0.005188323, -0.0008010147, 7.853688e-05)
_ERF_FAR = (0.62976956, -0.41548797, 0.004361108, 0.05060895, -0.00320955, -0.0061911615, 0.0018282342, -0.00015708485)


def multiply_add(x: Value, y: Operand, z: Operand) -> Value:
    return x.intrinsic("fmuladd", y, z)


def if_less(x: Operand, y: Operand, then: Operand, otherwise: Operand) -> Value:
    """In each lane, ``then if x < y else otherwise``."""
    return cast(Value, x < y).select(then, otherwise)


def mul_no_nan(grad: Value, derivative: Value) -> Value:
    """The product, but zero wherever `grad` is."""
    return grad.binary("==", 0).select(grad, grad * derivative)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Even and odd powers go side by side, which halves the wait for each step's result."""
    square, sums = x * x, []
    for part in (coefficients[::2], coefficients[1::2]):
        total = x.like(part[-1])
        for coefficient in reversed(part[:-1]):
            total = multiply_add(total, square, coefficient)
        sums.append(total)
    return multiply_add(sums[1], x, sums[0])


def _at_most(x: Value, limit: float) -> Value:
    return (x > limit).select(limit, x)  # a NaN stays


def _power_of_two(exponent: Value, like: Value) -> Value:
    info = np.finfo(like.dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(like.dtype)


def _reduce_range(x: Value) -> tuple[Value, Value]:
    """The integer ``n`` and the small ``q`` with ``exp(x) = 2**n * (1 + q)``."""
    rounder = x.like(1.5 * 2 ** np.finfo(x.dtype).nmant)  # added to it, a number keeps its whole part in the low bits
    shifted = multiply_add(x, 1 / log(2), rounder)
    whole, (high, low) = shifted - rounder, _LOG_2[x.dtype.itemsize]
    rest = multiply_add(whole, -low, multiply_add(whole, -high, x))
    series = [1 / factorial(power) for power in range(2, 8 if x.dtype.itemsize == 4 else 14)]
    return shifted.bits() - rounder.bits(), multiply_add(rest * rest, _polynomial(rest, series), rest)


def exp(x: Value) -> Value:
    # Underflow is slow on some processors, and masked scores would all take that path.
    vanishes = x < log(np.finfo(x.dtype).smallest_subnormal) - log(2)
    n, q = _reduce_range(_at_most(vanishes.select(0, x), _OVERFLOW[x.dtype.itemsize]))
    half = n >> 1  # in two steps, since 2**n itself may be out of range
    return vanishes.select(0, (q + 1) * _power_of_two(half, x) * _power_of_two(n - half, x))


def exp_flushed(x: Value, *, may_overflow: bool = True) -> Value:
    """A cheaper `exp`: zero where the result would be subnormal, and infinite where its reciprocal would.

    Subnormal weights would slow down the products that follow a softmax or a gate.
    """
    n, q = _reduce_range(x)
    power, limit = _power_of_two(n, x), -log(np.finfo(x.dtype).smallest_normal)
    result = (x < -limit).select(0, multiply_add(power, q, power))
    return (x > limit).select(inf, result) if may_overflow else result


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp_flushed(-x))


def expm1(x: Value) -> Value:
    n, q = _reduce_range(_at_most((x < -40).select(-40, x), _OVERFLOW[x.dtype.itemsize]))
    half = n >> 1
    first = _power_of_two(n - half, x)
    result = multiply_add(first, q, first - _power_of_two(-half, x)) * _power_of_two(half, x)
    return x.binary("==", 0).select(x, result)


def tanh(x: Value) -> Value:
    n, q = _reduce_range(_at_most(abs(x), 20) * 2)
    scale = _power_of_two(n, x)
    grown = multiply_add(scale, q, scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def logarithm(x: Value) -> Value:
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).bits()
    exponent = (bits - x.like(sqrt(0.5)).bits()) >> info.nmant
    f = (bits - (exponent << info.nmant)).view(x.dtype) - 1  # x is 2**exponent * (1 + f), with f about zero
    whole = exponent.astype(INT32).astype(x.dtype) - subnormal.select(x.like(info.nmant), 0)
    # log(1 + f) = 2 artanh(s), written as f and a small correction.
    s, half_square = f / (f + 2), f * f * 0.5
    series = [2 / (2 * k + 1) for k in range(1, 5 if x.dtype.itemsize == 4 else 11)]
    high, low = _LOG_2[x.dtype.itemsize]
    correction = multiply_add(s, multiply_add(s * s, _polynomial(s * s, series), half_square), whole * low)
    result = multiply_add(whole, high, f - (half_square - correction))
    special = x.binary("==", 0).select(-inf, (x < 0).select(nan, x))
    return ((x > 0) & (x < inf)).select(result, special)


def log1p(x: Value) -> Value:
    total = x + 1
    lost = ((total > 0) & (total < inf)).select((x - (total - 1)) / total, 0)  # what the sum rounded away
    return x.binary("==", 0).select(x, logarithm(total) + lost)


def sin_cos(x: Value) -> tuple[Value, Value]:
    """The sine and the cosine. Only angles of a million or more, which need many digits of pi, go to the C library."""
    rest, rounder = x.astype(FLOAT64), 1.5 * 2**52
    shifted = multiply_add(rest, 2 / pi, rounder)
    for part in _HALF_PI[: 2 if x.dtype.itemsize == 4 else 4]:
        rest = multiply_add(shifted - rounder, -part, rest)
    rest, turns = rest.astype(x.dtype), shifted.bits().astype(x.bits().dtype)
    square, powers = rest * rest, range(1, 6 if x.dtype.itemsize == 4 else 10)
    odd, even = (_polynomial(square, [(-1) ** k / factorial(2 * k + i) for k in powers]) for i in (1, 0))
    sine, cosine = multiply_add(rest * square, odd, rest), multiply_add(square, even, 1)
    is_swapped = (turns & 1).astype(BOOL)
    results = [
        Variable((quadrant & 2).astype(BOOL).select(-value, value))
        for quadrant, value in [(turns, is_swapped.select(cosine, sine)), (turns + 1, is_swapped.select(sine, cosine))]
    ]
    is_wide = abs(x) > _WIDEST_ANGLE
    with x.code.rarely(is_wide.any()):
        for name, result in zip(("sin", "cos"), results, strict=True):
            result.set(is_wide.select(x.intrinsic(name), result.get()))
    return results[0].get(), results[1].get()


def erf(x: Value) -> Value:
    if x.dtype.itemsize == 8:
        return x.map_lanes(lambda lane: lane.call("erf"))
    size = abs(x)
    near = multiply_add(size, _polynomial(size * size, _ERF_NEAR), size)
    root = (size > 3.92).select(0, _polynomial(size - 1, _ERF_FAR))  # from there on it rounds to one
    square = root * root
    return (size < 1).select(near, multiply_add(-square, square, 1)).intrinsic("copysign", x)


_BY_NAME: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "signbit": lambda x: x.bits() < 0,
    "log": logarithm,
    **{function.__name__: function for function in (exp, expm1, log1p, tanh, erf)},
}


def call_by_name(name: str, x: Value, *others: Value) -> Value:
    """The function of floats that an expression of the elementwise table calls `name`."""
    is_llvms = name in ("floor", "ceil", "trunc", "rint", "sqrt", "copysign")
    return x.intrinsic(name, *others) if is_llvms else _BY_NAME[name](x)
