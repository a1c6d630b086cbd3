"""Complex vectors, each held as a vector of real parts and one of imaginary parts.

The formulas are those of NumPy's loops, so that overflows, infinities and NaNs come out as they do unfused.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, log, nan
from typing import Any

import numpy as np

from locograd._base.dtypes import COMPLEXES, DType, complex_dtype, real_dtype
from locograd._kernels.cpu.simd.functions import exp, multiply_add, sin_cos
from locograd._kernels.cpu.simd.values import Code, Operand, Pointer, Value, Variable


@dataclass(eq=False)
class Pair:
    """A complex `Value`."""

    real: Value
    imag: Value

    @property
    def code(self) -> Code:
        return self.real.code

    @property
    def dtype(self) -> DType:
        return complex_dtype(self.real.dtype)

    @property
    def lanes(self) -> int:
        return self.real.lanes

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def binary(self, symbol: str, other: Pair) -> Pair | Value:
        if symbol in ("*", "/"):
            return (_multiply if symbol == "*" else _divide)(self, other)
        real, imag = self.real.binary(symbol, other.real), self.imag.binary(symbol, other.imag)
        return real & imag if symbol == "==" else real | imag if symbol == "!=" else Pair(real, imag)

    def where(self, condition: Value, otherwise: Pair) -> Pair:
        return Pair(condition.select(self.real, otherwise.real), condition.select(self.imag, otherwise.imag))

    def astype(self, dtype: DType) -> Pair:
        assert dtype in COMPLEXES
        return Pair(self.real.astype(real_dtype(dtype)), self.imag.astype(real_dtype(dtype)))

    def splat(self, lanes: int) -> Pair:
        return Pair(self.real.splat(lanes), self.imag.splat(lanes))

    def halves(self) -> tuple[Pair, Pair]:
        first, second = map(Pair, self.real.halves(), self.imag.halves())
        return first, second


class PairPointer:
    """A `Pointer` to complex numbers, whose parts alternate in memory."""

    def __init__(self, address: Value, dtype: DType) -> None:
        self._parts = address.code.pointer(address, real_dtype(dtype))

    def load(self, offset: Operand = 0, lanes: int = 1) -> Pair:
        both = self._parts.load(offset * 2, 2 * lanes)
        if lanes == 1:
            return Pair(*both.halves())
        return Pair(*(both.shuffle(both, range(first, 2 * lanes, 2)) for first in (0, 1)))

    def store(self, value: Pair, offset: Operand = 0) -> None:
        if value.lanes == 1:
            self._parts.store(value.real, offset * 2)
            self._parts.store(value.imag, offset * 2 + 1)
        else:
            order = [lane + part * value.lanes for lane in range(value.lanes) for part in (0, 1)]
            self._parts.store(value.real.shuffle(value.imag, order), offset * 2)


class PairVariable:
    """A `Variable` that holds a `Pair`."""

    def __init__(self, start: Pair) -> None:
        self._real, self._imag = Variable(start.real), Variable(start.imag)

    def get(self) -> Pair:
        return Pair(self._real.get(), self._imag.get())

    def set(self, value: Pair) -> None:
        self._real.set(value.real)
        self._imag.set(value.imag)


def pointer(address: Value, dtype: DType) -> Pointer | PairPointer:
    return PairPointer(address, dtype) if dtype in COMPLEXES else address.code.pointer(address, dtype)


def variable(start: Value | Pair) -> Any:
    return PairVariable(start) if isinstance(start, Pair) else Variable(start)


def constant(code: Code, number: float, dtype: DType, lanes: int = 1) -> Value | Pair:
    value = code.constant(number, real_dtype(dtype), lanes)
    return Pair(value, value.like(0)) if dtype in COMPLEXES else value


def _multiply(x: Pair, y: Pair) -> Pair:
    return Pair(multiply_add(x.real, y.real, -(x.imag * y.imag)), multiply_add(x.real, y.imag, x.imag * y.real))


def _divide(x: Pair, y: Pair) -> Pair:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_flat = abs(y.real).binary(">=", abs(y.imag))
    large, small = is_flat.select(y.real, y.imag), is_flat.select(y.imag, y.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real, imag = x.real * ratio, x.imag * ratio
    scaled = Pair(x.real + imag, x.imag - real).where(is_flat, Pair(real + x.imag, imag - x.real))
    is_zero = is_flat & large.binary("==", 0)
    return Pair(x.real * inf, x.imag * inf).where(is_zero, Pair(scaled.real * scale, scaled.imag * scale))


def _is_infinite(x: Value) -> Value:
    return abs(x).binary("==", inf)


def _isinf(z: Pair) -> Value:
    return _is_infinite(z.real) | _is_infinite(z.imag)


def _absolute(z: Pair) -> Value:
    x, y = abs(z.real), abs(z.imag)
    large, small = (x > y).select(x, y), (x > y).select(y, x)
    ratio = small.binary("==", 0).select(0, small / large)
    return _isinf(z).select(inf, multiply_add(ratio, ratio, 1).intrinsic("sqrt") * large)


def _sign(z: Pair) -> Pair:
    size = _absolute(z)
    zero, one, undefined = size.like(0), size.like(1), size.like(nan)
    along_real = Pair(undefined, undefined).where(_is_infinite(z.imag), Pair(one.intrinsic("copysign", z.real), zero))
    infinite = along_real.where(_is_infinite(z.real), Pair(zero, (z.imag > 0).select(one, -1)))
    finite = Pair(zero, zero).where(size.binary("==", 0), Pair(z.real / size, z.imag / size))
    return infinite.where(_is_infinite(size), finite)


def _exp(z: Pair) -> Pair:
    x, y = z.real, z.imag
    sine, cosine = sin_cos(y)
    # The modulus may overflow although a part does not, so then it is applied in two halves.
    is_large = x > log(np.finfo(x.dtype).max) - 1
    size = exp(is_large.select(x * 0.5, x))
    again = is_large.select(size, 1)
    result = Pair(cosine * size * again, y.binary("==", 0).select(y, sine * size * again))
    is_vanishing = x < 0
    limit = Pair(is_vanishing.select(0, x), is_vanishing.select(x.like(0).intrinsic("copysign", y), nan))
    return limit.where(_is_infinite(x) & sine.binary("!=", sine), result)


def _cast(x: Value | Pair, dtype: DType) -> Pair:
    if isinstance(x, Value):
        x = x.astype(real_dtype(dtype))
        return Pair(x, x.like(0))
    return x.astype(dtype)


_OWN_RULES: dict[str, Callable[..., Value | Pair]] = {
    "conjugate": lambda z: Pair(z.real, -z.imag),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "complex": Pair,
    "absolute": _absolute,
    "sign": _sign,
    "exp": _exp,
    "isinf": _isinf,
    "isfinite": lambda z: (abs(z.real) < inf) & (abs(z.imag) < inf),
}


def apply_own_rule(function: str, dtype: DType, operands: list[Any]) -> Value | Pair | None:
    """The table's `function` of or to complex values, or None if its expression holds for those too."""
    if function == "cast":
        return _cast(operands[0], dtype)
    return _OWN_RULES[function](*operands) if function in _OWN_RULES else None
