"""NumPy's ``x[i, j]``, with an index array for each leading axis, and its adjoint. Any axis may be chunked."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Chunks, Region
from locograd._base.dtypes import accumulator
from locograd._graph import KERNEL_NUMBERS, Label, Node, Op, Place, Signature, Spec, apply
from locograd._ops.indexing.gather import negative_zeros
from locograd._ops.math.elementwise import cast
from locograd._ops.summation import row_totals


def _labels(ndim: int, indices: Sequence[Spec]) -> tuple[tuple[Label, ...], ...]:
    """The labels of the table, of the indices, which have one shape, and of the values."""
    table, points = tuple(range(ndim)), tuple(range(ndim, ndim + indices[0].ndim))
    return table, points, points + table[len(indices) :]


def _within(xp: Namespace, indices: Sequence[Array], region: Region) -> tuple[tuple[Array, ...], Array]:
    """The points that fall in a chunk, counted from its corner, and which those are."""
    inside = xp.ones(indices[0].shape, bool)
    for index, (start, stop) in zip(indices, region, strict=False):
        inside &= (index >= start) & (index < stop)
    return tuple(index[inside] - start for index, (start, _) in zip(indices, region, strict=False)), inside


@dataclass(frozen=True)
class TakePoints(Op):
    positional = copies = True

    def signature(self, x: Spec, *indices: Spec) -> Signature:
        table, points, taken = _labels(x.ndim, indices)
        shape = indices[0].shape + x.shape[len(indices) :]
        return Signature((table, *[points] * len(indices)), taken, shape, x.dtype, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, *indices: Array) -> Array:
        local, inside = _within(xp, indices, place.inputs[0])
        result = negative_zeros(xp, place.shape, x.dtype)
        result[inside] = x[local]
        return result

    def backward(self, grad: Node, out: Node, x: Node, *indices: Node) -> list[Node | None]:
        op = ScatterPoints("add", x.spec.chunks[: len(indices)])
        return [apply(op, cast(grad, accumulator(grad.dtype)), *indices), *[None] * len(indices)]


@dataclass(frozen=True)
class ScatterPoints(Op):
    """The adjoint of `TakePoints`: a table with leading axes in `chunks`, and the values combined in at their points.

    It starts from `empty_total`.
    """

    combine: str
    chunks: Chunks
    positional = handwritten = True
    kernel_dtypes = KERNEL_NUMBERS

    def signature(self, values: Spec, *indices: Spec) -> Signature:
        shape = (*map(sum, self.chunks), *values.shape[indices[0].ndim :])
        table, points, taken = _labels(len(shape), indices)
        inputs = (taken, *[points] * len(indices))
        return Signature(inputs, table, shape, values.dtype, self.combine, dict(enumerate(self.chunks)))

    def forward(self, xp: Namespace, place: Place, values: Array, *indices: Array) -> Array:
        local, inside = _within(xp, indices, place.output)
        leading, rest = place.shape[: len(indices)], place.shape[len(indices) :]
        rows, terms = xp.ravel_multi_index(local, leading), values[inside]
        totals = row_totals(xp, (prod(leading), prod(rest)), values.dtype, rows, terms.__getitem__, self.combine)
        return totals.reshape(place.shape)

    def backward(self, grad: Node, out: Node, values: Node, *indices: Node) -> list[Node | None]:
        assert self.combine == "add"  # maxima are only taken of what has no gradient
        return [apply(TakePoints(), grad, *indices), *[None] * len(indices)]
