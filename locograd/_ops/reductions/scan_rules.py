"""The array code that scans one chunk, for the ops in `cumulative`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64, SINGLES, double_of
from locograd._ops.blocks import span_of
from locograd._ops.reductions.reduce import NARROW_TERMS, sum_axes
from locograd._ops.reductions.scaled import Scaled, scaled_product

_SLAB = 1 << 16  # elements that are held at once in a wider form
_GPU_SLAB = 1 << 23


@dataclass(frozen=True)
class ScanRule:
    """What a scan computes, along which axis and in which direction. The kind is "add", "multiply" or "linear"."""

    kind: str
    axis: int
    backwards: bool = False
    packs: ClassVar[bool] = False  # whether totals are packed `Scaled` numbers

    def of(self, kind: str) -> Self:
        return replace(self, kind=kind)

    def opposite(self, kind: str) -> Self:
        return replace(self, kind=kind, backwards=not self.backwards)

    def over(self, xp: Namespace, operands: Sequence[Array], carried: Array = None) -> Array:
        """The scan. It goes on from `carried`, which is like a `total`."""
        start = None if carried is None else self._in_order(xp, carried)
        return self._put_back(xp, self._scanned(xp, start, *(self._in_order(xp, x) for x in operands)))

    def total(self, xp: Namespace, x: Array, *factor: Array) -> Array:
        """Where the scan ends."""
        if self.kind == "add":
            total = sum_axes(xp, x, (self.axis,))
            if x.dtype.kind != "f" or not (xp.on_device or (total == 0).any()):
                return total
            # A sum starts from plus zero, but a running sum of minus zeros is minus zero.
            return xp.where(xp.signbit(x).all(self.axis, keepdims=True), -abs(total), total)
        return self._last(xp, x, *factor) if factor else xp.prod(x, self.axis, x.dtype, keepdims=True)

    def _last(self, xp: Namespace, *operands: Array) -> Array:
        last = 0 if self.backwards else operands[0].shape[self.axis] - 1
        return span_of(self.over(xp, operands), self.axis, (last, last + 1))

    def _in_order(self, xp: Namespace, x: Array) -> Array:
        """A view of `x` in which the scan goes forwards along the first axis."""
        return xp.moveaxis(x, self.axis, 0)[:: -1 if self.backwards else 1]

    def _put_back(self, xp: Namespace, x: Array) -> Array:
        return xp.moveaxis(x[:: -1 if self.backwards else 1], 0, self.axis)

    def _scanned(self, xp: Namespace, carried: Array, x: Array, *factor: Array) -> Array:
        if factor:
            state, products = _recurrence(xp, x, *factor)
            return state if carried is None else state + _times(xp, carried, products)
        if self.kind == "add" and x.dtype in SINGLES and len(x) > NARROW_TERMS:
            return self._wide_sums(xp, carried, x)
        result = self._result(xp, x)
        (xp.cumsum if self.kind == "add" else xp.cumprod)(x, 0, x.dtype, result)
        return result if carried is None else getattr(xp, self.kind)(result, carried, out=result)

    def _result(self, xp: Namespace, x: Array) -> Array:
        """An empty result for `x`, which is in C order once it is put back. On a GPU it is in C order as it is."""
        if xp.on_device:
            return xp.empty(x.shape, x.dtype)
        return self._in_order(xp, xp.empty(self._put_back(xp, x).shape, x.dtype))

    def _wide_sums(self, xp: Namespace, carried: Array, x: Array) -> Array:
        result = self._result(xp, x)
        for rows in _slabs(xp, x):
            sums = xp.cumsum(x[rows], 0, double_of(x.dtype))
            if carried is not None:
                sums += carried
            result[rows], carried = sums, sums[-1:]
        return result


@dataclass(frozen=True)
class ScaledScanRule(ScanRule):
    """A cumprod of floats, or a recurrence with finite factors, in `Scaled` numbers so that it cannot overflow."""

    packs = True

    def total(self, xp: Namespace, x: Array, *factor: Array) -> Array:
        if not factor:
            return scaled_product(xp, x, (self.axis,)).packed(xp)
        for _, states in self._by_slab(xp, None, *(self._in_order(xp, array) for array in (x, *factor))):
            last = states.at(slice(-1, None))
        return self._put_back(xp, last.packed(xp))

    def _scanned(self, xp: Namespace, carried: Array, x: Array, *factor: Array) -> Array:
        result = self._result(xp, x)
        for rows, states in self._by_slab(xp, None if carried is None else Scaled.unpacked(carried), x, *factor):
            result[rows] = states.rounded(xp, x.dtype)
        return result

    def _by_slab(self, xp: Namespace, carried: Scaled | None, *operands: Array) -> Iterator[tuple[slice, Scaled]]:
        for rows in _slabs(xp, operands[0]):
            items = _slab_scanned(xp, *(x[rows] for x in operands))
            states = items[0] if carried is None else _merge_spans(xp, [carried], items)[0]
            yield rows, states
            carried = states.at(slice(-1, None))


@dataclass(frozen=True)
class PackedScanRule(ScanRule):
    """Scans the packed block totals of a `ScaledScanRule`."""

    def total(self, xp: Namespace, x: Array, *factor: Array) -> Array:
        return self._last(xp, x, *factor)

    def _scanned(self, xp: Namespace, carried: Array, x: Array, *factor: Array) -> Array:
        items = _running(xp, [Scaled.unpacked(packed) for packed in (x, *factor)])
        return (items if carried is None else _merge_spans(xp, [Scaled.unpacked(carried)], items))[0].packed(xp)


def _slabs(xp: Namespace, x: Array) -> Iterator[slice]:
    step = max(1, (_GPU_SLAB if xp.on_device else _SLAB) * len(x) // max(x.size, 1))
    return (slice(start, start + step) for start in range(0, len(x), step))


def _times(xp: Namespace, state: Array, factor: Array) -> Array:
    return xp.where(state == 0, state, state * factor)  # states are gradients, and a zero gradient stays zero


def _recurrence(xp: Namespace, x: Array, factor: Array) -> tuple[Array, Array]:
    """The states, and the running product of the factors."""
    state, factor, gap = xp.copy_of(x), xp.copy_of(factor), 1
    while gap < len(state):  # each round doubles the number of terms that a position has taken in
        state[gap:] += _times(xp, state[:-gap], factor[gap:])
        factor[gap:] = factor[gap:] * factor[:-gap]
        gap *= 2
    return state, factor


def _slab_scanned(xp: Namespace, x: Array, *factor: Array) -> list[Scaled]:
    if not xp.on_device:  # mostly nothing leaves the range, and plain floats are several times as fast
        with suppress(FloatingPointError), np.errstate(over="raise", under="raise", invalid="raise"):
            plain = _recurrence(xp, x, *factor) if factor else [xp.cumprod(x, 0, FLOAT64)]
            if not factor or not xp.isnan(plain[0]).any():
                return [Scaled.of(xp, array) for array in plain]
    return _running(xp, [Scaled.of(xp, array) for array in (x, *factor)])


def _merge_spans(xp: Namespace, earlier: Sequence[Scaled], later: Sequence[Scaled]) -> list[Scaled]:
    """Two adjacent spans as one. Each is a product, or a state and the product of its factors."""
    if len(later) == 1:
        return [earlier[0].times(xp, later[0])]
    return [later[0].plus_product(xp, earlier[0], later[1]), *(factor.times(xp, later[1]) for factor in earlier[1:])]


def _running(xp: Namespace, items: list[Scaled]) -> list[Scaled]:
    """The scan along the first axis. Neighbours are merged and scanned, so the work is linear in the length."""
    count = len(items[0].mantissa)
    if count < 2:
        return items

    def every(parts: list[Scaled], rows: slice) -> list[Scaled]:
        return [part.at(rows) for part in parts]

    odd = _running(xp, _merge_spans(xp, every(items, slice(0, count - 1, 2)), every(items, slice(1, None, 2))))
    even = _merge_spans(xp, every(odd, slice((count - 1) // 2)), every(items, slice(2, None, 2)))
    results = [Scaled(xp.copy_of(item.mantissa), xp.copy_of(item.exponent)) for item in items]
    for result, odds, evens in zip(results, odd, even, strict=True):
        for whole, at_odd, at_even in zip(result, odds, evens, strict=True):
            whole[1::2], whole[2::2] = at_odd, at_even
    return results
