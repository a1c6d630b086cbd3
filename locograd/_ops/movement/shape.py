"""Ops that rearrange axes: reshape, transpose and broadcast."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Chunks, Shape
from locograd._base.errors import ShapeError
from locograd._graph import Label, Node, Op, Place, Signature, Spec, apply
from locograd._ops.layout import layout_like, with_layout
from locograd._ops.math.elementwise import broadcast_axes
from locograd._ops.movement.rechunking import chunk_bytes, refined_sizes, slabs
from locograd._ops.sources import literal

_SMALL_CHUNK = 2 << 20  # bytes; smaller chunks may as well be joined


@dataclass(frozen=True)
class Reshape(Op):
    """Of each group of axes that is merged or split, only the first can stay chunked; the others are gathered."""

    shape: Shape
    positional = cheap = linear = rearranges = True

    def signature(self, x: Spec) -> Signature:
        if prod(self.shape) != x.size:
            raise ShapeError(f"reshape: shapes {x.shape} and {self.shape} differ in size")
        before: list[Label | None] = [None] * x.ndim
        after: list[Label | None] = [None] * len(self.shape)
        for old, new in _leading_axes(x.shape, self.shape) if x.size else ():
            before[old] = after[new] = old
        return Signature((tuple(before),), tuple(after), self.shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        return x.reshape(place.shape)

    def forward_at(self, place: Place) -> Callable[..., Array]:
        shape = place.shape
        return lambda xp, x: x.reshape(shape)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (reshape(grad, x.shape),)

    def resized(self, shape: Shape) -> Op:
        return Reshape(shape)


@dataclass(frozen=True)
class ReshapeToSlabs(Reshape):
    """A reshape in which too few axes could stay chunked. The planner gathers the others, or makes a shuffle."""

    chunks: Chunks

    def signature(self, x: Spec) -> Signature:
        chunks = dict(enumerate(self.chunks))
        return Signature(((None,) * x.ndim,), (None,) * len(self.shape), self.shape, x.dtype, None, chunks)


def _leading_axes(old: Shape, new: Shape) -> Iterator[tuple[int, int]]:
    """Pairs of axes, longer than one, that have equally many elements before them."""
    starts = {prod(old[:axis]): axis for axis, length in enumerate(old) if length > 1}
    for axis, length in enumerate(new):
        if length > 1 and prod(new[:axis]) in starts:
            yield starts[prod(new[:axis])], axis


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]
    cheap = linear = rearranges = True

    def signature(self, x: Spec) -> Signature:
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"transpose: axes {self.axes} do not match shape {x.shape}")
        return Signature((tuple(range(x.ndim)),), self.axes, tuple(x.shape[a] for a in self.axes), x.dtype)

    def forward(self, xp: Namespace, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (transpose(grad, [self.axes.index(axis) for axis in range(x.ndim)]),)


@dataclass(frozen=True)
class Broadcast(Op):
    shape: Shape
    positional = cheap = linear = True

    def signature(self, x: Spec) -> Signature:
        shape, (labels, _) = broadcast_axes("broadcast_to", [x.shape, self.shape])
        if shape != self.shape:
            raise ShapeError(f"broadcast_to: shape {x.shape} does not broadcast to {self.shape}")
        return Signature((labels,), tuple(range(len(shape))), shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        return xp.broadcast_to(x, place.shape)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (grad,)

    def resized(self, shape: Shape) -> Op:
        return Broadcast(shape)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """`x` in `shape`, in chunks that are at most twice as large as its own, or else small."""
    if x.shape == tuple(shape):
        return x
    result = apply(Reshape(tuple(shape)), x)
    if not x.spec.is_chunked or x.spec.nbytes <= 2 * _SMALL_CHUNK:
        return result
    nbytes = max(chunk_bytes(x.spec), _SMALL_CHUNK)
    if chunk_bytes(result.spec) <= 2 * nbytes:
        return result
    elements = nbytes // x.dtype.itemsize
    if chunk_bytes((finer := reshape_gathering(x, result.shape, elements)).spec) <= 2 * nbytes:
        return finer
    return apply(ReshapeToSlabs(result.shape, slabs(result.shape, elements)), x)


def reshape_gathering(x: Node, shape: Shape, elements: int) -> Node:
    """Splits the axes that stay chunked until, with the others gathered, a chunk has about so many elements."""
    op = Reshape(shape)
    (labels,) = op.signature(x.spec).inputs
    chunks = [(n,) if label is None else sizes for n, sizes, label in zip(x.shape, x.spec.chunks, labels, strict=True)]
    for axis in (axis for axis, label in enumerate(labels) if label is not None):
        chunks[axis] = refined_sizes(chunks[axis], max(1, max(chunks[axis]) * elements // prod(map(max, chunks))))
    return apply(op, with_layout(x, tuple(chunks), x.spec.locales))


def transpose(x: Node, axes: Sequence[int]) -> Node:
    return x if list(axes) == list(range(x.ndim)) else apply(Transpose(tuple(axes)), x)


def swap_last(x: Node) -> Node:
    """Each matrix of a stack, transposed."""
    return transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def move_axes(x: Node, sources: Sequence[int], destinations: Sequence[int]) -> Node:
    """`x` with the axes `sources` at `destinations`, and the others in their order."""
    others, placed = (a for a in range(x.ndim) if a not in sources), dict(zip(destinations, sources, strict=True))
    return transpose(x, [placed[axis] if axis in placed else next(others) for axis in range(x.ndim)])


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else apply(Broadcast(shape), x)


def fill_with(value: object, spec: Spec) -> Node:
    """A value of exactly `spec` whose elements are all `value`."""
    return layout_like(broadcast(literal(value, spec.dtype), spec.shape), spec)


def without_axes(x: Node, axes: Sequence[int]) -> Node:
    return reshape(x, [length for axis, length in enumerate(x.shape) if axis not in axes])


def along_axis(vector: Node, axis: int, ndim: int) -> Node:
    """`vector`, shaped to broadcast along `axis` of a value of `ndim` dimensions."""
    return reshape(vector, vector.shape + (1,) * (ndim - axis - 1))
