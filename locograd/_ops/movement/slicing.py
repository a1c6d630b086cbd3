"""Slicing along one axis, its adjoint (zero padding), and concatenation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Region
from locograd._base.dtypes import INT64
from locograd._base.errors import ShapeError
from locograd._graph import Fusion, Node, Op, Place, Signature, Spec, Window, apply, trait
from locograd._ops.blocks import replace_at
from locograd._ops.math.elementwise import cast, promoted
from locograd._ops.sources import literal

_LARGEST_JOINED_CHUNK = 64 << 20


@dataclass(frozen=True)
class _Strided(Op):
    """Base of `Slice` and `Pad`: position ``i`` of the short axis is position ``start + i * step`` of the long one.

    Along a chunked axis, the start decides which chunks are needed, so it is a parameter. Otherwise `start` is None and
    a second input gives it, so that one plan serves every ``x[i : i + n]``.
    """

    axis: int
    start: int | None
    step: int
    length: int  # of the result
    positional = copies = True
    array_inputs = 1

    def _signature(self, x: Spec, inverse: bool, chunks: dict[int, tuple[int, ...]]) -> Signature:
        window = None if self.start is None else Window(self.axis, self.step, self.start, inverse=inverse)
        output = tuple(None if axis == self.axis and window is None else axis for axis in range(x.ndim))
        inputs = (replace_at(range(x.ndim), self.axis, window), *[()] * (window is None))
        return Signature(inputs, output, replace_at(x.shape, self.axis, self.length), x.dtype, chunks=chunks)

    def _index(self, short: tuple[int, int], long: tuple[int, int], start: Sequence[Array]) -> tuple[slice, ...]:
        """Where, in the chunk `long`, the positions of the chunk `short` lie."""
        first = (int(start[0]) if self.start is None else self.start) + short[0] * self.step - long[0]
        stop = first + (short[1] - short[0]) * self.step
        span = slice(first, stop if stop >= 0 else None, self.step) if short[1] > short[0] else slice(0)
        return (*[slice(None)] * self.axis, span)

    def _indexer(self, short: Region, long: Region) -> Callable[..., tuple[slice, ...]]:
        """`_index` as a function of the start, if that is an input. It mostly stays the same."""
        return lru_cache(maxsize=1)(lambda *start: self._index(short[self.axis], long[self.axis], start))


@dataclass(frozen=True)
class Slice(_Strided):
    cheap = True

    def signature(self, x: Spec, *start: Spec) -> Signature:
        return self._signature(x, inverse=False, chunks={})

    def forward(self, xp: Namespace, place: Place, x: Array, *start: Array) -> Array:
        return x[self._index(place.output[self.axis], place.inputs[0][self.axis], start)]

    def forward_at(self, place: Place) -> Callable[..., Array]:
        index = self._indexer(place.output, place.inputs[0])
        return lambda xp, x, start=0: x[index(int(start))]

    def backward(self, grad: Node, out: Node, x: Node, *start: Node) -> tuple[Node | None, ...]:
        first, step = self.start, self.step
        if first is not None and step < 0:
            grad = flip_axis(grad, self.axis)
            first, step = first + (self.length - 1) * step, -step
        chunks = x.spec.chunks[self.axis]
        return (apply(Pad(self.axis, first, step, sum(chunks), chunks), grad, *start), *[None] * len(start))


@dataclass(frozen=True)
class Pad(_Strided):
    """The adjoint of `Slice`: zeros, in `chunks` along the axis, with the input where the slice would be."""

    chunks: tuple[int, ...]

    @trait
    def fusion(self) -> Fusion:
        return Fusion("shift" if self.step == 1 else None)

    def signature(self, x: Spec, *start: Spec) -> Signature:
        return self._signature(x, inverse=True, chunks={self.axis: self.chunks})

    def forward(self, xp: Namespace, place: Place, x: Array, *start: Array) -> Array:
        result = xp.zeros(place.shape, x.dtype)
        result[self._index(place.inputs[0][self.axis], place.output[self.axis], start)] = x
        return result

    def forward_at(self, place: Place) -> Callable[..., Array]:
        shape, index = place.shape, self._indexer(place.inputs[0], place.output)

        def forward(xp: Namespace, x: Array, start: Array = 0) -> Array:
            result = xp.zeros(shape, x.dtype)
            result[index(int(start))] = x
            return result

        return forward

    def backward(self, grad: Node, out: Node, x: Node, *start: Node) -> tuple[Node | None, ...]:
        op = Slice(self.axis, self.start, self.step, x.shape[self.axis])
        return (apply(op, grad, *start), *[None] * len(start))


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int
    chunks: tuple[int, ...] | None = None  # along the axis; by default those of the parts
    fusion = Fusion("shift")

    def signature(self, *parts: Spec) -> Signature:
        first, axis = parts[0], self.axis
        for part in parts:
            if part.ndim != first.ndim or replace_at(part.shape, axis, 0) != replace_at(first.shape, axis, 0):
                raise ShapeError(f"concatenate: shapes {first.shape} and {part.shape} differ off axis {axis}")
        *offsets, length = accumulate((part.shape[axis] for part in parts), initial=0)
        labels = tuple(range(first.ndim))
        inputs = tuple(replace_at(labels, axis, Window(axis, offset=-offset)) for offset in offsets)
        # Small parts become one chunk: joining features in a network should not cost an exchange.
        joined = sum(prod(max(sizes) for sizes in part.chunks) for part in parts) * first.dtype.itemsize
        stays_chunked = joined > _LARGEST_JOINED_CHUNK or any(part.splits(axis) for part in parts)
        chunks = tuple(size for part in parts for size in part.chunks[axis]) if stays_chunked else (length,)
        shape = replace_at(first.shape, axis, length)
        return Signature(inputs, labels, shape, first.dtype, chunks={axis: self.chunks or chunks})

    def forward(self, xp: Namespace, *parts: Array) -> Array:
        filled = [part for part in parts if part.shape[self.axis]]
        return filled[0] if len(filled) == 1 else xp.concatenate(parts, self.axis)

    def backward(self, grad: Node, out: Node, *parts: Node) -> list[Node]:
        stops = accumulate(part.shape[self.axis] for part in parts)
        return [
            slice_axis(grad, self.axis, range(stop - part.shape[self.axis], stop))
            for part, stop in zip(parts, stops, strict=True)
        ]


def slice_axis(x: Node, axis: int, positions: range) -> Node:
    if positions == range(x.shape[axis]):
        return x
    start, step = (positions.start, positions.step) if positions else (0, 1)
    if x.spec.splits(axis):
        return apply(Slice(axis, start, step, len(positions)), x)
    return apply(Slice(axis, None, step, len(positions)), x, literal(start, INT64))


def flip_axis(x: Node, axis: int) -> Node:
    return slice_axis(x, axis, range(x.shape[axis])[::-1])


def zero_pad(x: Node, axis: int, positions: range, chunks: tuple[int, ...]) -> Node:
    """Zeros, in `chunks` along `axis`, with `x` at `positions`."""
    length = sum(chunks)
    if positions == range(length):
        return x
    if positions.step < 0:
        x, positions = flip_axis(x, axis), positions[::-1]
    start, step = (positions.start, positions.step) if positions else (0, 1)
    if len(chunks) > 1:
        return apply(Pad(axis, start, step, length, chunks), x)
    return apply(Pad(axis, None, step, length, chunks), x, literal(start, INT64))


def concatenate(parts: Sequence[Node], axis: int, chunks: tuple[int, ...] | None = None) -> Node:
    dtype = reduce(lambda a, b: cast(b, promoted(a, b)), parts).dtype
    return apply(Concatenate(axis, chunks), *(cast(part, dtype) for part in parts))
