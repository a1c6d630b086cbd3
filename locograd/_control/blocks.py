"""A recorded function applied to each chunk, and the ops that give chunks their halos and take them off."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import TypeAlias

from locograd._backend import Array, Namespace
from locograd._chunks import Chunks, Edges, Shape, sizes_of
from locograd._control.body import Body, trace
from locograd._control.call import Pullback
from locograd._deferred import rebuilt
from locograd._dtypes import INT64
from locograd._errors import ShapeError
from locograd._graph import Axis, Node, Op, Place, Signature, Spec, Window, apply, recording
from locograd._graph.reference import evaluate_whole
from locograd._ops.layout import laid_out
from locograd._ops.reduce import reduce
from locograd._ops.shape import filled, reshape, transpose
from locograd._ops.sources import given

Spans: TypeAlias = tuple[tuple[int, int], ...]
Dims: TypeAlias = tuple[int | None, ...]  # for each axis, the dimension of the grid of blocks that it follows


@dataclass(frozen=True)
class Table(Window):
    """A window for ops whose chunks are fixed: the chunk that starts at ``starts[i]`` needs ``spans[i]``."""

    starts: tuple[int, ...] = ()
    spans: Spans = ()

    def reach(self, start: int, stop: int, length: int) -> tuple[int, int]:
        return self.spans[bisect_right(self.starts, start) - 1][0], self.spans[bisect_left(self.starts, stop) - 1][1]

    def __hash__(self) -> int:
        return hash((self.label, len(self.starts)))  # hashing the table itself would be quadratic in chunks


def _table(label: int, sizes: Sequence[int], spans: Sequence[tuple[int, int]]) -> Table:
    return Table(label, starts=tuple(accumulate(sizes[:-1], initial=0)), spans=tuple(spans))


def _along(x: Spec, axis: int, sizes: tuple[int, ...], spans: Sequence[tuple[int, int]]) -> Signature:
    axes = tuple(_table(axis, sizes, spans) if i == axis else i for i in range(x.ndim))
    shape = (*x.shape[:axis], sum(sizes), *x.shape[axis + 1 :])
    return Signature((axes,), tuple(range(x.ndim)), shape, x.dtype, chunks=dict(enumerate(x.chunks)) | {axis: sizes})


@dataclass(frozen=True)
class _Spanned(Op):
    axis: int
    spans: Spans  # in order, and they may overlap
    positional = True
    fixed_chunks = True

    @cached_property
    def _edges(self) -> Edges:
        """Of the spans, laid side by side."""
        return tuple(accumulate((stop - start for start, stop in self.spans), initial=0))

    def _spans_in(self, bounds: tuple[int, int]) -> range:
        return range(bisect_left(self._edges, bounds[0]), bisect_left(self._edges, bounds[1]))

    def _at(self, start: int, stop: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(start, stop))


@dataclass(frozen=True)
class CutOut(_Spanned):
    """The spans of an axis side by side, a chunk each."""

    def signature(self, x: Spec) -> Signature:
        return _along(x, self.axis, sizes_of(self._edges), self.spans)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        origin = place.inputs[0][self.axis][0]
        spans = [self.spans[i] for i in self._spans_in(place.output[self.axis])]
        parts = [x[self._at(start - origin, stop - origin)] for start, stop in spans]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, self.axis)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(PasteIn(self.axis, self.spans, sizes_of(x.spec.edges[self.axis])), grad),)


@dataclass(frozen=True)
class PasteIn(_Spanned):
    """The adjoint of `CutOut`: an axis cut into `sizes`, with each stretch of the input added at its span."""

    sizes: tuple[int, ...]

    def _touching(self, start: int, stop: int) -> range:
        first = bisect_right(self.spans, start, key=lambda span: span[1])
        return range(first, max(first, bisect_left(self.spans, stop, key=lambda span: span[0])))

    def signature(self, x: Spec) -> Signature:
        needs = []
        for start, stop in pairwise(accumulate(self.sizes, initial=0)):
            if touching := self._touching(start, stop):
                first, last = touching[0], touching[-1]
                skipped, left_over = max(0, start - self.spans[first][0]), max(0, self.spans[last][1] - stop)
                needs.append((self._edges[first] + skipped, self._edges[last + 1] - left_over))
            else:
                needs.append((self._edges[touching.start],) * 2)
        return _along(x, self.axis, self.sizes, needs)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        (start, stop), origin = place.output[self.axis], place.inputs[0][self.axis][0]
        result = xp.zeros(place.shape, x.dtype)
        for i in self._touching(start, stop):
            low, high = max(start, self.spans[i][0]), min(stop, self.spans[i][1])
            shift = self._edges[i] - self.spans[i][0] - origin
            result[self._at(low - start, high - start)] += x[self._at(low + shift, high + shift)]
        return result

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(CutOut(self.axis, self.spans), grad),)


@dataclass(frozen=True)
class _Variant:
    """The body for one combination of chunk shapes. It takes the block's number and then the inputs `uses`."""

    shapes: tuple[Shape, ...]
    body: Body
    uses: tuple[int, ...]


@dataclass(frozen=True)
class MapBlocks(Op):
    """The result's first axes are the grid's dimensions. Inputs after those with `dims` are not cut."""

    variants: tuple[_Variant, ...]
    dims: tuple[Dims, ...]
    grid: int
    spec: Spec
    positional = True
    fixed_chunks = True

    def signature(self, *inputs: Spec) -> Signature:
        def axes(x: Spec, dims: Dims) -> tuple[Axis, ...]:
            return tuple(
                None if dim is None else _table(dim, self.spec.chunks[dim], list(pairwise(edges)))
                for dim, edges in zip(dims, x.edges, strict=True)
            )

        dims = [*self.dims, *((None,) * x.ndim for x in inputs[len(self.dims) :])]
        return Signature.giving(self.spec, *(axes(*pair) for pair in zip(inputs, dims, strict=True)))

    def _variant(self, chunks: Sequence[Array]) -> _Variant:
        shapes = tuple(chunk.shape for chunk in chunks[: len(self.dims)])
        return next(variant for variant in self.variants if variant.shapes == shapes)

    def forward(self, xp: Namespace, place: Place, *chunks: Array) -> Array:
        number = 0
        for edges, (start, _) in zip(self.spec.edges[: self.grid], place.output, strict=False):
            number = number * (len(edges) - 1) + bisect_left(edges, start)
        variant = self._variant(chunks)
        values = [xp.asarray(number, INT64), *(chunks[i] for i in variant.uses)]
        with recording(track=False, origin=0):
            # An object, such as a file's location, has neither shape nor dtype.
            inputs = [given(v, Spec.of(getattr(v, "shape", ()), getattr(v, "dtype", INT64))) for v in values]
            graph = rebuilt(variant.body(*inputs), Node.with_inputs)
        return evaluate_whole(graph, lambda node: node.payload, xp)[0]

    def backward(self, grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
        grad = laid_out(grad, self.spec.chunks, grad.spec.locales)
        return [self._gradient(position, grad, inputs) if x.tracked else None for position, x in enumerate(inputs)]

    def _gradient(self, position: int, grad: Node, inputs: Sequence[Node]) -> Node:
        """Each block's gradient, with the grid's dimensions first; those that the input lacks are then summed."""
        x, count = inputs[position], len(self.dims)
        own = self.dims[position] if position < count else (None,) * x.ndim
        followed = [axis for axis, dim in enumerate(own) if dim is not None]
        order = followed + [axis for axis, dim in enumerate(own) if dim is None]

        def of_block(number: Node, seed: Node, *blocks: Node) -> Node:
            variant, values = self._variant(blocks), [*blocks, *inputs[count:]]
            if position in variant.uses:
                pullback = Pullback(variant.body, (0,), (1 + variant.uses.index(position),))
                [result] = pullback(number, *(values[i] for i in variant.uses), seed)
            else:
                result = filled(0, x.spec)
            lengths = [result.shape[own.index(dim)] if dim in own else 1 for dim in range(self.grid)]
            result = transpose(result, order)
            return reshape(result, (*lengths, *result.shape[len(followed) :]))

        seed_dims = (*range(self.grid), *[None] * (grad.ndim - self.grid))
        parts = map_blocks(of_block, [grad, *inputs[:count]], [seed_dims, *self.dims], self.grid)
        total = reduce("add", parts, tuple(dim for dim in range(self.grid) if dim not in own))
        return transpose(reshape(total, [x.shape[axis] for axis in order]), [order.index(a) for a in range(x.ndim)])


def map_blocks(function: Callable[..., Node], inputs: Sequence[Node], dims: Sequence[Dims], grid: int) -> Node:
    """``function(number, *blocks)`` for each block. Along a dimension, the inputs have equally many chunks."""
    # Along each dimension, the lengths that the inputs' chunks have at each position.
    kinds = [
        list(
            zip(
                *(sizes_of(x.spec.edges[d.index(dim)]) for x, d in zip(inputs, dims, strict=True) if dim in d),
                strict=True,
            )
        )
        or [()]
        for dim in range(grid)
    ]
    variants, captured, tails = [], [], set()
    lengths: dict[tuple[int, tuple[int, ...]], int] = {}
    for kind in product(*map(dict.fromkeys, kinds)):
        sizes = [iter(along) for along in kind]
        shapes = tuple(
            tuple(n if dim is None else next(sizes[dim]) for n, dim in zip(x.shape, d, strict=True))
            for x, d in zip(inputs, dims, strict=True)
        )
        specs = [Spec.of((), INT64), *(Spec.of(shape, x.dtype) for shape, x in zip(shapes, inputs, strict=True))]
        traced = trace(lambda *nodes: [function(*nodes)], specs)
        captured += [node for node in traced.captured if node not in captured]
        uses = (*range(len(inputs)), *(len(inputs) + captured.index(node) for node in traced.captured))
        variants.append(_Variant(shapes, traced.body, uses))
        [result] = traced.specs
        tails.add((result.shape[grid:], result.dtype))
        if (
            len(tails) > 1
            or not result.size
            or any(
                lengths.setdefault((dim, along), result.shape[dim]) != result.shape[dim]
                for dim, along in enumerate(kind)
            )
        ):
            raise ShapeError(f"map_blocks: the result {result} for blocks {shapes} does not fit beside the others")
    [(tail, dtype)] = tails
    chunks: Chunks = (
        *(tuple(lengths[dim, along] for along in kinds[dim]) for dim in range(grid)),
        *((n,) for n in tail),
    )
    locales = next((x.spec.locales for x in inputs if x.spec.locales), None)
    spec = Spec.of(tuple(map(sum, chunks)), dtype, chunks, locales)
    return apply(MapBlocks(tuple(variants), tuple(dims), grid, spec), *inputs, *captured)
