"""The op behind `lg.map_blocks`: a traced function applied to each chunk, and its gradient."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import TypeAlias

from locograd._autodiff.call import Pullback
from locograd._autodiff.deferred import expand_bundles
from locograd._autodiff.spans import span_window
from locograd._autodiff.tracing import Body, trace
from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Chunks, Shape, sizes_of
from locograd._base.dtypes import INT64
from locograd._base.errors import ShapeError
from locograd._graph import Axis, Node, Op, Place, Signature, Spec, apply, recording
from locograd._graph.reference import evaluate_whole
from locograd._ops.layout import with_layout
from locograd._ops.movement.shape import fill_with, reshape, transpose
from locograd._ops.reductions.reduce import reduce
from locograd._ops.sources import input_node

Dims: TypeAlias = tuple[int | None, ...]  # for each axis, the dimension of the grid of blocks that it follows


@dataclass(frozen=True)
class _Variant:
    """The body traced for one combination of chunk shapes. It takes the block's number, then the inputs `uses`."""

    shapes: tuple[Shape, ...]
    body: Body
    uses: tuple[int, ...]


@dataclass(frozen=True)
class MapBlocks(Op):
    """Runs a traced body on each block of a grid, whose dimensions are the result's first axes.

    `dims` says how the first inputs follow the grid. The others were captured, and each block gets them whole.
    """

    variants: tuple[_Variant, ...]
    dims: tuple[Dims, ...]
    grid: int
    spec: Spec
    positional = True
    fixed_chunks = True

    @property
    def has_custom_rule(self) -> bool:
        return any(variant.body.has_custom_rule for variant in self.variants)

    def signature(self, *inputs: Spec) -> Signature:
        def axes(x: Spec, dims: Dims) -> tuple[Axis, ...]:
            return tuple(
                None if dim is None else span_window(dim, self.spec.chunks[dim], list(pairwise(edges)))
                for dim, edges in zip(dims, x.edges, strict=True)
            )

        dims = [*self.dims, *((None,) * x.ndim for x in inputs[len(self.dims) :])]
        return Signature.for_spec(self.spec, *(axes(*pair) for pair in zip(inputs, dims, strict=True)))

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
            inputs = [input_node(v, Spec.of(getattr(v, "shape", ()), getattr(v, "dtype", INT64))) for v in values]
            graph = expand_bundles(variant.body(*inputs), Node.with_inputs)
        return evaluate_whole(graph, lambda node: node.payload, xp)[0]

    def backward(self, grad: Node, out: Node, *inputs: Node) -> list[Node | None]:
        grad = with_layout(grad, self.spec.chunks, grad.spec.locales)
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
                result = fill_with(0, x.spec)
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
