"""Sorting, top-k and binary search along an axis. Sorts are stable, and NaN counts as the largest value."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Edges, sizes_of
from locograd._base.dtypes import FLOAT64, INT64, DType, accumulator
from locograd._graph import Node, Op, Place, Signature, Spec, apply
from locograd._ops.blocks import Blocks, replace_at, span_of
from locograd._ops.indexing.gather import ScatterAddAlong, TakeAlong
from locograd._ops.layout import detach, rechunk_axis
from locograd._ops.math.elementwise import cast
from locograd._ops.movement.slicing import slice_axis

_LARGEST_JOINED = 1 << 20  # elements; a larger result keeps the chunks of its input
_SHORTEST_PACKED = 2048  # elements of a line, from which `stable_order` makes up for its calls


def _order(xp: Namespace, x: Array, axis: int, descending: bool) -> Array:
    if descending:
        return x.shape[axis] - 1 - xp.flip(_order(xp, xp.flip(x, axis), axis, False), axis)
    if xp.on_device or x.shape[axis] < _SHORTEST_PACKED or x.dtype.itemsize <= 2:  # NumPy has a radix sort for those
        return xp.argsort(x, axis, kind="stable").astype(INT64, copy=False)
    lines = xp.moveaxis(x, axis, -1)
    result = xp.empty(lines.shape, INT64)
    for line in np.ndindex(lines.shape[:-1]):
        result[line] = stable_order(xp.contiguous(lines[line]))[0]
    return xp.moveaxis(result, -1, axis)


def sort_values(xp: Namespace, x: Array, axis: int, descending: bool = False) -> Array:
    """A stable sort, by the faster unstable one: of equal values, only zeros can be told apart."""
    result = xp.sort(x, axis)
    result = xp.flip(result, axis) if descending else result
    if x.dtype.kind == "f" and not xp.on_device and not x.all():
        lines, ordered = xp.moveaxis(x, axis, -1), xp.moveaxis(result, axis, -1)
        ordered[ordered == 0] = lines[lines == 0]
    return result


def stable_order(x: Array) -> tuple[Array, Array]:
    """A stable argsort of a NumPy vector, and the vector in that order.

    NumPy sorts values several times as fast as it argsorts. So each position is packed below the leading bits of its
    value, and what those bits leave undecided is settled by a sort that is quick on nearly sorted input.
    """
    mask = (1 << (shift := len(x).bit_length())) - 1
    is_exact = x.dtype == INT64 and len(x) and max(-int(x.min()), int(x.max())) < 1 << 63 - shift
    if is_exact:
        packed = x << shift
    else:
        floats = np.add(x, 0.0, dtype=FLOAT64)  # which turns -0.0 into 0.0
        floats[floats != floats] = np.inf
        packed = floats.view(INT64)
        packed ^= (packed >> 63) & np.iinfo(INT64).max
        packed &= ~mask
    packed |= np.arange(len(x))
    packed.sort()
    if is_exact:
        return packed & mask, packed >> shift
    packed &= mask
    nearly = x[packed]
    if (nearly[:-1] <= nearly[1:]).all():
        return packed, nearly
    rest = nearly.argsort(kind="stable")
    nearly = nearly[rest]
    return packed[rest], nearly


@dataclass(frozen=True)
class Sorting(Op):
    """Base of `Sort` and `Argsort`. They gather the axis, unless the planner streams them."""

    axis: int
    descending: bool
    waits = real_only = True

    def _signature(self, x: Spec, dtype: DType) -> Signature:
        labels = replace_at(range(x.ndim), self.axis, None)
        chunks = {self.axis: x.chunks[self.axis]} if x.size > _LARGEST_JOINED else {}
        return Signature((labels,), labels, x.shape, dtype, None, chunks)


@dataclass(frozen=True)
class Sort(Sorting):
    def signature(self, x: Spec) -> Signature:
        return self._signature(x, x.dtype)

    def forward(self, xp: Namespace, x: Array) -> Array:
        return sort_values(xp, x, self.axis, self.descending)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        order, sizes = apply(Argsort(self.axis, self.descending), x), out.spec.chunks[self.axis]
        return (apply(ScatterAddAlong(self.axis, sizes), rechunk_axis(grad, self.axis, sizes), order),)


@dataclass(frozen=True)
class Argsort(Sorting):
    def signature(self, x: Spec) -> Signature:
        return self._signature(x, INT64)

    def forward(self, xp: Namespace, x: Array) -> Array:
        return _order(xp, x, self.axis, self.descending)


@dataclass(frozen=True)
class Shortlist(Op):
    """The candidates for top-k: the positions of the `count` best values between each two `edges`, unsorted."""

    axis: int
    count: int
    largest: bool
    edges: Edges
    positional = fixed_chunks = waits = real_only = True

    def _blocks(self) -> Blocks:
        kept = (min(size, self.count) for size in sizes_of(self.edges))
        return Blocks(self.axis, outer=self.edges, inner=tuple(accumulate(kept, initial=0)))

    def signature(self, x: Spec) -> Signature:
        labels, shape = tuple(range(x.ndim)), replace_at(x.shape, self.axis, self._blocks().inner[-1])
        return Signature((labels,), replace_at(labels, self.axis, None), shape, INT64, "add")

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        axis, result = self.axis, xp.zeros(place.shape, INT64)
        for j, share, _ in self._blocks().parts(*place.inputs[0][axis]) if self.count else ():
            start, stop = self.edges[j : j + 2]
            block = xp.moveaxis(span_of(x, axis, (start, stop), place.inputs[0][axis]), axis, -1)
            span_of(result, axis, share)[...] = xp.moveaxis(self._best(xp, block), -1, axis) + start
        return result

    def _best(self, xp: Namespace, x: Array) -> Array:
        """Selecting takes linear time, but does not say which of several ties it took; so ties are counted off."""
        count = min(self.count, x.shape[-1])
        rank = x.shape[-1] - count if self.largest else count - 1
        worst = xp.partition(x, rank, -1)[..., rank : rank + 1]
        missing, worst_missing = x != x, worst != worst
        better = (x > worst) | (missing & ~worst_missing) if self.largest else (x < worst) | (worst_missing & ~missing)
        tied = (x == worst) | (missing & worst_missing)
        vacant = count - better.sum(-1, keepdims=True)
        if (tied.sum(-1, keepdims=True) > vacant).any():
            tied &= xp.cumsum(tied, -1) <= vacant
        return (xp.flatnonzero(better | tied) % x.shape[-1]).reshape(*x.shape[:-1], count).astype(INT64, copy=False)


@dataclass(frozen=True)
class Searchsorted(Op):
    """``np.searchsorted``: how many sorted values lie before each query. The counts from their chunks add up.

    Leading axes of the sorted values, which `vmap` adds, go with those of the queries.
    """

    side: str
    real_only = True

    def signature(self, ordered: Spec, queries: Spec) -> Signature:
        labels = tuple(range(queries.ndim))
        return Signature(((*range(ordered.ndim - 1), "ordered"), labels), labels, queries.shape, INT64, "add")

    def forward(self, xp: Namespace, ordered: Array, queries: Array) -> Array:
        if ordered.ndim == 1:
            return xp.searchsorted(ordered, queries, self.side).astype(INT64, copy=False)
        result = xp.empty(queries.shape, INT64)
        for line in np.ndindex(ordered.shape[:-1]):
            result[line] = xp.searchsorted(ordered[line], queries[(*line, ...)], self.side)
        return result


def comparable(x: Node) -> Node:
    """`x` in a dtype that sorts NaN last, as bfloat16 does not."""
    return cast(x, accumulator(x.dtype))


def top_positions(x: Node, count: int, axis: int, largest: bool) -> Node:
    """Where the `count` best values are, the best first. Each chunk's best are gathered, if those are few."""
    x = comparable(detach(x))
    edges = x.spec.edges[axis] if x.spec.splits(axis) else (0, x.shape[axis])
    if len(edges) > 2 and sum(min(size, count) for size in sizes_of(edges)) > _LARGEST_JOINED:
        return slice_axis(apply(Argsort(axis, largest), x), axis, range(count))
    candidates = apply(Shortlist(axis, count, largest, edges), x)
    values = apply(TakeAlong(axis), x, candidates)
    if len(edges) > 2:
        return apply(TakeAlong(axis), candidates, top_positions(values, count, axis, largest))
    return apply(TakeAlong(axis), candidates, apply(Argsort(axis, largest), values))
