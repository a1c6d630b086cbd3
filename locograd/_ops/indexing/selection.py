"""Selection by a mask or by ascending indices, where each chunk of the input gives one chunk of the result."""

from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Edges, sizes_of
from locograd._base.dtypes import INT64, accumulator
from locograd._graph import Node, Op, Place, Signature, Spec, apply
from locograd._ops.blocks import Blocks, replace_at
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.math.elementwise import cast


@dataclass(frozen=True)
class Nonzero(Op):
    """The positions at which a vector is true, given that ``found[j]`` of them lie before ``edges[j]``."""

    edges: Edges
    found: tuple[int, ...]
    positional = fixed_chunks = waits = True

    def signature(self, mask: Spec) -> Signature:
        blocks = Blocks(0, outer=self.found, inner=self.edges)
        return Signature(((blocks,),), (0,), (self.found[-1],), INT64, None, {0: sizes_of(self.found)})

    def forward(self, xp: Namespace, place: Place, mask: Array) -> Array:
        (start, stop), first = place.output[0], place.inputs[0][0][0]
        before = self.found[self.edges.index(first)]
        return xp.flatnonzero(mask)[start - before : stop - before].astype(INT64, copy=False) + first


@dataclass(frozen=True)
class TakeRising(Op):
    """`Take` of a vector of ascending indices, of which the first ``found[j]`` lie before ``edges[j]``."""

    axis: int
    edges: Edges
    found: tuple[int, ...]
    positional = True

    def signature(self, x: Spec, indices: Spec) -> Signature:
        axis, labels = self.axis, tuple(range(x.ndim))
        inputs = (replace_at(labels, axis, Blocks(axis, outer=self.found, inner=self.edges)), (axis,))
        shape = replace_at(x.shape, axis, self.found[-1])
        return Signature(inputs, labels, shape, x.dtype, None, {axis: sizes_of(self.found)})

    def forward(self, xp: Namespace, place: Place, x: Array, indices: Array) -> Array:
        return Take(self.axis).forward(xp, place, x, indices)

    def backward(self, grad: Node, out: Node, x: Node, indices: Node) -> tuple[Node, None]:
        op = ScatterRising(self.axis, self.edges, self.found)
        return apply(op, cast(grad, accumulator(grad.dtype)), indices), None


@dataclass(frozen=True)
class ScatterRising(Op):
    """The adjoint of `TakeRising`."""

    axis: int
    edges: Edges
    found: tuple[int, ...]
    positional = True

    def signature(self, values: Spec, indices: Spec) -> Signature:
        axis, labels = self.axis, tuple(range(values.ndim))
        blocks, shape = Blocks(axis, outer=self.edges, inner=self.found), replace_at(values.shape, axis, self.edges[-1])
        inputs = (replace_at(labels, axis, blocks), (blocks,))
        return Signature(inputs, labels, shape, values.dtype, None, {axis: sizes_of(self.edges)})

    def forward(self, xp: Namespace, place: Place, values: Array, indices: Array) -> Array:
        return ScatterAdd(self.axis, ()).forward(xp, place, values, indices)

    def backward(self, grad: Node, out: Node, values: Node, indices: Node) -> tuple[Node, None]:
        return apply(TakeRising(self.axis, self.edges, self.found), grad, indices), None
