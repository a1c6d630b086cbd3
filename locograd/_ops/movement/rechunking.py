"""Rechunking and reshaping by way of a shuffle, and the arithmetic of joining and splitting chunks for one."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, groupby, pairwise, product, starmap
from math import isqrt, prod

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import (
    Chunks,
    Edges,
    Region,
    Shape,
    chunk_count,
    even_sizes,
    in_batches,
    overlap,
    region_of,
    region_shape,
    region_size,
    region_slices,
    sizes_of,
)
from locograd._base.dtypes import INT64, DType
from locograd._graph import Node, Spec
from locograd._ops.layout import with_layout
from locograd._ops.movement.shuffle import Batch, Chunk, Inbox, receive, send

_SMALL_FRAGMENT = 64 << 10  # bytes; below this, joining chunks first costs less than handling the fragments would
_TINY_FRAGMENT = 2 << 10  # below this, so does a second pass over the data
_WIDEST_FAN_IN = 8
_SHORT_ROW = 256  # bytes


def chunk_bytes(spec: Spec) -> int:
    """Of its largest chunk."""
    return prod(map(max, spec.chunks)) * spec.dtype.itemsize


def with_chunks(spec: Spec, chunks: Chunks) -> Spec:
    return Spec.of(spec.shape, spec.dtype, chunks, spec.locales)


def refined_sizes(sizes: Sequence[int], longest: int) -> tuple[int, ...]:
    """Each of `sizes` in as few even parts as leave none over `longest`."""
    return tuple(part for size in sizes for part in even_sizes(size, -(-size // longest)))


def joined_sizes(sizes: Sequence[int], longest: int) -> tuple[int, ...]:
    """Neighbours among `sizes` joined, as long as that leaves none over `longest`."""
    return tuple(sum(sizes[i] for i in batch) for batch in in_batches(dict(enumerate(sizes)), longest))


def running_order(spec: Spec) -> tuple[int, ...]:
    """Its axes, from the slowest to the fastest as a stage runs over its chunks."""
    return tuple(sorted(range(spec.ndim), key=lambda axis: -len(spec.edges[axis])))


def coarser(spec: Spec, nbytes: int, order: Sequence[int] | None = None) -> Spec:
    """`spec` with chunks joined up to `nbytes`: those that follow each other when the axes run in `order`."""
    chunks = [sizes_of(edges) for edges in spec.edges]
    for axis in reversed(running_order(spec) if order is None else order):
        longest = nbytes // spec.dtype.itemsize * max(chunks[axis]) // prod(map(max, chunks))
        chunks[axis] = joined_sizes(chunks[axis], longest)
        if len(chunks[axis]) > 1:
            break
    return with_chunks(spec, tuple(chunks))


def coarsened(x: Node, nbytes: int) -> Node:
    """`x` with neighbouring chunks joined up to `nbytes`, so that a shuffle of it has fewer fragments."""
    return with_layout(x, coarser(x.spec, nbytes).chunks, x.spec.locales) if x.spec.size else x


def shuffled(x: Node, spec: Spec, nbytes: int, order: Sequence[int] | None) -> Node:
    """`x` in the chunks of `spec`. Chunks of up to `nbytes` may be made on the way.

    Without an `order` in which the result's axes will run, its chunks are received one by one.
    """
    target = spec
    if _fragment_bytes(x.spec, target) < _SMALL_FRAGMENT:
        x = coarsened(x, nbytes)
    if _fragment_bytes(x.spec, target) < _SMALL_FRAGMENT and order is not None:
        target = coarser(spec, nbytes, order)
    if (fragment := _fragment_bytes(x.spec, target)) < _TINY_FRAGMENT:
        middle = _halfway(x.spec, target)
        if min(_fragment_bytes(x.spec, middle), _fragment_bytes(middle, target)) > 4 * fragment:
            x = shuffled(x, middle, nbytes, None)
    result = receive(JoinBlocks(x.spec.edges, x.dtype), target, [send_blocks(x, target.edges)])
    return with_layout(result, spec.chunks, spec.locales)


def rechunked_in_steps(x: Node, spec: Spec) -> Node:
    """`x` in the chunks of `spec` without a shuffle, by steps in each of which a chunk is made from few others."""

    def fan_in(source: Spec, target: Spec) -> int:
        return _fragments(source, target) // chunk_count(target.edges)

    middle, direct = _halfway(x.spec, spec), fan_in(x.spec, spec)
    if direct > _WIDEST_FAN_IN and 2 * max(fan_in(x.spec, middle), fan_in(middle, spec)) <= direct:
        return rechunked_in_steps(rechunked_in_steps(x, middle), spec)
    return with_layout(x, spec.chunks, spec.locales)


def _fragments(source: Spec, target: Spec) -> int:
    return prod(len({*a, *b}) - 1 for a, b in zip(source.edges, target.edges, strict=True))


def _fragment_bytes(source: Spec, target: Spec) -> int:
    return source.nbytes // _fragments(source, target)


def _halfway(source: Spec, target: Spec) -> Spec:
    """Chunks of the geometric mean shape. With ``n`` chunks, two steps have ``2 n sqrt(n)`` fragments, not ``n n``."""
    counts = (isqrt((len(a) - 1) * (len(b) - 1) - 1) + 1 for a, b in zip(source.edges, target.edges, strict=True))
    return with_chunks(source, tuple(map(even_sizes, source.shape, counts)))


def send_blocks(x: Node, edges: tuple[Edges, ...], *, reread: bool = False) -> Node:
    """Sends each of the chunks that `edges` describe its part of `x`, for `JoinBlocks`."""
    return send(_SplitBlocks(edges), chunk_count(edges), [x], reread=reread)


def _stacks(x: Array, region: Region, edges: Sequence[Edges]) -> Iterator[Array]:
    """Views of the blocks into which `edges` split the chunk `x`, in C order. Equal neighbours are stacked."""
    spans = [sizes_of(_within(axis, *span)) for axis, span in zip(edges, region, strict=True)]
    last = max((axis for axis, sizes in enumerate(spans) if len(sizes) > 1), default=0)
    runs = [(size, len(list(equal))) for size, equal in groupby(spans[last])]
    for index in product(*(starmap(slice, pairwise(accumulate(sizes, initial=0))) for sizes in spans[:last])):
        start = 0
        for size, count in runs:
            run = x[(*index, slice(start, start + size * count))]
            yield np.moveaxis(run.reshape(*run.shape[:last], count, size, *run.shape[last + 1 :]), last, 0)
            start += size * count


def _copy(source: Array, target: Array) -> None:
    """Short rows are copied as single items, since NumPy takes longer to start on one than to move it."""
    row = source.shape[-1] * source.itemsize
    if row <= _SHORT_ROW and source.strides[-1] == target.strides[-1] == source.itemsize:
        source, target = source.view(f"V{row}"), target.view(f"V{row}")
    target[...] = source


def _within(edges: Edges, start: int, stop: int) -> Edges:
    return (start, *edges[bisect_right(edges, start) : bisect_left(edges, stop)], stop)


@dataclass(frozen=True)
class _SplitBlocks:
    targets: tuple[Edges, ...]

    def __call__(self, chunk: Chunk, x: Array) -> Iterator[Batch]:
        flat, start = HOST.empty((x.size,), x.dtype), 0
        for stack in _stacks(x, chunk.region, self.targets):
            _copy(stack, flat[start : start + stack.size].reshape(stack.shape))
            start += stack.size
        sides = (np.diff(np.clip(axis, *span)) for axis, span in zip(self.targets, chunk.region, strict=True))
        yield reduce(np.multiply.outer, sides).reshape(-1), (flat,)


@dataclass(frozen=True)
class JoinBlocks:
    sources: tuple[Edges, ...]
    dtype: DType

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        return self.fill(HOST.empty(region_shape(chunk.region), self.dtype), chunk, inbox)

    def fill(self, result: Array, chunk: Chunk, inbox: Inbox) -> Array:
        stacks, stack = _stacks(result, chunk.region, self.sources), result[:0]
        for run in inbox.runs():
            (values,) = run.columns
            while len(values):
                stack = stack if len(stack) else next(stacks)
                if not len(filled := stack[: len(values) // stack[0].size]):
                    break  # a source is missing, which the inbox reports at its end
                _copy(values[: filled.size].reshape(filled.shape), filled)
                stack, values = stack[len(filled) :], values[filled.size :]
        return result


def slabs(shape: Shape, elements: int) -> Chunks:
    """Chunks of at most so many elements, each of which is one stretch of the array in C order."""
    return tuple(refined_sizes([n], max(1, elements // prod(shape[axis + 1 :]))) for axis, n in enumerate(shape))


def reshaped(x: Node, spec: Spec, nbytes: int) -> Node:
    """`x` in the shape of `spec`: in its chunks, which are `slabs`, or in slabs of `nbytes` if it has many."""
    if chunk_bytes(spec) // chunk_count(x.spec.edges) < _SMALL_FRAGMENT:
        x = coarsened(x, nbytes)
        spec = coarser(spec, nbytes, range(spec.ndim))
    bounds = tuple(accumulate(map(prod, product(*spec.chunks)), initial=0))
    sent = send(_SplitFlat(x.shape, bounds), len(bounds) - 1, [x])
    return receive(_JoinFlat(x.spec, bounds), spec, [sent])


@dataclass(frozen=True)
class _SplitFlat:
    """A chunk's elements are in the order of their flat positions, and so of their targets, already."""

    shape: Shape
    bounds: Edges  # of the targets, as flat positions

    def __call__(self, chunk: Chunk, x: Array) -> Iterator[Batch]:
        rest, inside = np.array(self.bounds), np.ones(len(self.bounds), bool)
        before = np.zeros(len(self.bounds), INT64)  # the elements of the chunk before each bound
        for axis, (start, stop) in enumerate(chunk.region):
            position, rest = np.divmod(rest, prod(self.shape[axis + 1 :]))
            before += inside * (position.clip(start, stop) - start) * prod(x.shape[axis + 1 :])
            inside &= (start <= position) & (position < stop)
        yield np.diff(before), (x.reshape(-1),)


@dataclass(frozen=True)
class _JoinFlat:
    source: Spec
    bounds: Edges

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        flat, start, views = HOST.empty((inbox.rows,), self.source.dtype), 0, []
        for box in boxes(self.source.shape, *self.bounds[chunk.number : chunk.number + 2]):
            views.append((box, flat[start : start + region_size(box)].reshape(region_shape(box))))
            start += region_size(box)
        counts = [len(axis) - 1 for axis in self.source.edges]
        for source, (values,) in inbox.fragments():
            held = region_of(self.source.edges, tuple(map(int, np.unravel_index(source, counts))))
            for box, view in views:
                if all(low < high for low, high in overlap(held, box)):
                    block = view[region_slices(overlap(held, box), box)]
                    block[...], values = values[: block.size].reshape(block.shape), values[block.size :]
        return flat.reshape(region_shape(chunk.region))


def boxes(shape: Shape, start: int, stop: int) -> Iterator[Region]:
    """The few regions that make up the flat positions from `start` to `stop`, in order."""
    while start < stop:
        axis = next(a for a in range(len(shape)) if not start % (row := prod(shape[a + 1 :])) and start + row <= stop)
        index, row = list(map(int, np.unravel_index(start, shape))), prod(shape[axis + 1 :])
        rows = min((stop - start) // row, shape[axis] - index[axis])
        lengths = (*(1,) * axis, rows, *shape[axis + 1 :])
        yield tuple((i, i + length) for i, length in zip(index, lengths, strict=True))
        start += rows * row
