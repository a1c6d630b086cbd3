"""Sample sort: sorts lines that are too long for one chunk, in two shuffles.

Splitters from a sample divide each line into buckets. Each chunk sends its elements to their buckets, and each bucket
is sorted and sent on to the chunks of the result. Elements are compared by value and then by position, so the sort is
stable and equal values spread over several buckets. The sample decides only how even the buckets are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Edges, chunk_count, region_shape
from locograd._base.dtypes import INT64, DType
from locograd._graph import Node, Spec, apply
from locograd._ops.indexing.gather import Take, TakeAlong
from locograd._ops.indexing.sorting import Argsort, sort_values, stable_order
from locograd._ops.layout import with_layout
from locograd._ops.movement.shuffle import Batch, Chunk, Inbox, numbered, receive, send
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.sources import literal

_SAMPLES_PER_BUCKET = 128  # the sizes of the buckets then vary by a tenth


def sample_sort(x: Node, bucket: int, *, indices: bool) -> Node:
    """`x` in ascending order along its last axis, or the `indices` for that, in buckets of about `bucket` elements."""
    buckets, lines = -(-x.shape[-1] // bucket), prod(x.shape[:-1])
    sent = send(_ToBuckets(x.shape, bucket, indices), lines * buckets, [x], _splitters(x, buckets))
    chunks, dtype = chunk_count(x.spec.edges), INT64 if indices else x.dtype
    ranked = send(_ToRanks(x.spec.edges, buckets, indices), chunks, [numbered(lines * buckets)], [sent], [sent])
    return receive(_Join(dtype), Spec.of(x.shape, dtype, x.spec.chunks), [ranked])


def _splitters(x: Node, buckets: int) -> tuple[Node, Node]:
    """The value and the position with which each bucket of each line begins, but the first."""
    axis, step = x.ndim - 1, min(_SAMPLES_PER_BUCKET, x.shape[-1] // buckets)
    # One from each stretch, at an irregular offset: evenly spaced ones could all meet one phase of periodic data.
    stretches = np.linspace(0, x.shape[-1], buckets * step + 1).round().astype(INT64)
    positions = literal(np.random.default_rng(0).integers(stretches[:-1], stretches[1:]), INT64)
    sample = apply(Take(axis), x, positions)
    sample = with_layout(sample, tuple((length,) for length in sample.shape), None)
    chosen = slice_axis(apply(Argsort(axis, False), sample), axis, range(step, buckets * step, step))
    return apply(TakeAlong(axis), sample, chosen), apply(Take(0), positions, chosen)


@dataclass(frozen=True)
class _ToBuckets:
    """Sorts a chunk's lines, `slab` elements at a time, and splits them among their buckets."""

    shape: tuple[int, ...]
    slab: int
    indices: bool

    def __call__(self, chunk: Chunk, x: Array, values: Array, positions: Array) -> Iterator[Batch]:
        own = tuple(slice(*bounds) for bounds in chunk.region[:-1])
        values, positions, first = values[own], positions[own], chunk.region[-1][0]
        width = max(1, self.slab // prod(x.shape[:-1]))
        for start in range(0, x.shape[-1], width):
            counts, runs = np.zeros((*self.shape[:-1], values.shape[-1] + 1), INT64), []
            for line in np.ndindex(x.shape[:-1]):
                part = x[line][start : start + width]
                runs.append(self._sorted(part, first + start))
                cuts = _count_before(part, runs[-1][0], values[line], positions[line] - first - start)
                counts[own][line] = np.diff(cuts, prepend=0, append=len(part))
            yield counts.reshape(-1), runs[0] if len(runs) == 1 else tuple(map(np.concatenate, zip(*runs, strict=True)))

    def _sorted(self, x: Array, first: int) -> tuple[Array, ...]:
        if not self.indices:
            return (sort_values(HOST, x, 0),)
        order, ordered = stable_order(x)
        order += first
        return ordered, order.astype(np.uint32) if self.shape[-1] <= 1 << 32 else order


def _count_before(x: Array, ordered: Array, values: Array, positions: Array) -> Array:
    """How many elements of `x` come before each splitter. `positions` are counted from the start of `x`."""
    counts = np.where(positions <= 0, ordered.searchsorted(values, "left"), ordered.searchsorted(values, "right"))
    for i in np.flatnonzero((positions > 0) & (positions < len(x))):
        later = x[positions[i] :]
        counts[i] -= np.count_nonzero(later == values[i] if values[i] == values[i] else later != later)
    return counts


@dataclass(frozen=True)
class _ToRanks:
    """Sorts a bucket, and splits it among the chunks of the result. Its equal values arrive in their order."""

    edges: tuple[Edges, ...]
    buckets: int
    indices: bool

    def __call__(self, chunk: Chunk, inbox: Inbox, number: Array, sizes: Array) -> Iterator[Batch]:
        *others, along = self.edges
        line, bucket = divmod(chunk.number, self.buckets)
        rank = sizes[chunk.number - bucket : chunk.number].sum()
        where = np.unravel_index(line, [edges[-1] for edges in others])
        index = tuple(np.searchsorted(edges, i, "right") - 1 for edges, i in zip(others, where, strict=True))
        counts = np.zeros([len(edges) - 1 for edges in self.edges], INT64)
        counts[index] = np.diff(np.clip(along, rank, rank + inbox.rows))
        _, (values, *positions) = inbox.read()
        result = positions[0][stable_order(values)[0]] if self.indices else sort_values(HOST, values, 0)
        yield counts.reshape(-1), (result,)


@dataclass(frozen=True)
class _Join:
    """Buckets are numbered line by line, so their parts arrive in the C order of the chunk."""

    dtype: DType

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        (values,) = inbox.read()[1]
        return values.astype(self.dtype, copy=False).reshape(region_shape(chunk.region))
