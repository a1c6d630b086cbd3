"""Products with a sparse matrix in COO format: row indices, column indices and values.

The entries may be chunked, and so may the dense operands. Each chunk serves the entries that fall in it, so the partial
results add up.
"""

from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INT64
from locograd._base.errors import OutOfRangeError
from locograd._graph import Node, Op, Place, Signature, Spec, apply
from locograd._ops.linalg.matrices import NEITHER, Gradients, is_finite
from locograd._ops.summation import batches, row_totals

_WIDEST = 2048  # terms that einsum adds accurately in float32


@dataclass(frozen=True)
class Coordinates(Op):
    """The entries' indices along `axis`, as int64, checked against its `length`."""

    axis: int
    length: int
    checks_indices = True

    def signature(self, indices: Spec) -> Signature:
        return Signature(((None, 0),), (0,), indices.shape[1:], INT64)

    def forward(self, xp: Namespace, indices: Array) -> Array:
        row = indices[self.axis]
        bad, where = (row < 0) | (row >= self.length), f"axis {self.axis} of length {self.length}"
        xp.refuse(bad, row, lambda index: OutOfRangeError(f"sparse_coo: index {index} is out of bounds for {where}"))
        return row.astype(INT64)


def _inside(
    xp: Namespace, rows: Array, row_span: tuple[int, int], columns: Array, column_span: tuple[int, int]
) -> tuple[Array, Array, Array]:
    """The entries that lie in both spans: their numbers, and their places within the spans."""
    (top, bottom), (left, right) = row_span, column_span
    inside = xp.flatnonzero((rows >= top) & (rows < bottom) & (columns >= left) & (columns < right))
    return inside, rows[inside] - top, columns[inside] - left


def _terms(xp: Namespace, a: Array, b: Array, gradients: Gradients) -> Array:
    terms = a * b
    if any(gradients):
        xp.copyto(terms, 0, where=((a == 0) & ((b == b) | gradients[0])) | ((b == 0) & ((a == a) | gradients[1])))
    return terms


@dataclass(frozen=True)
class SparseProduct(Op):
    """The sparse matrix times a dense one (SpMM). The result's rows are in `chunks`."""

    chunks: tuple[int, ...]
    gradients: Gradients = NEITHER
    positional = waits = True

    def signature(self, rows: Spec, columns: Spec, values: Spec, dense: Spec) -> Signature:
        inputs = (("entry",), ("entry",), ("entry",), ("summed", 1))
        return Signature(inputs, (0, 1), (sum(self.chunks), dense.shape[1]), dense.dtype, "add", {0: self.chunks})

    def forward(self, xp: Namespace, place: Place, rows: Array, columns: Array, values: Array, dense: Array) -> Array:
        inside, i, j = _inside(xp, rows, place.output[0], columns, place.inputs[3][0])
        factors = values[inside][:, None]

        def totals(gradients: Gradients) -> Array:
            return row_totals(
                xp, place.shape, dense.dtype, i, lambda some: _terms(xp, factors[some], dense[j[some]], gradients)
            )

        result = totals(NEITHER)
        return result if self.gradients == NEITHER or is_finite(xp, result) else totals(self.gradients)

    def backward(
        self, grad: Node, out: Node, rows: Node, columns: Node, values: Node, dense: Node
    ) -> tuple[None, None, Node, Node]:
        first, second = self.gradients
        in_values = apply(SampledProduct((True, second)), rows, columns, grad, dense)
        in_dense = apply(SparseProduct(dense.spec.chunks[0], (first, True)), columns, rows, values, grad)
        return None, None, in_values, in_dense


@dataclass(frozen=True)
class SampledProduct(Op):
    """``left @ right.T`` at the sparse matrix's entries only (SDDMM): the gradient of its values."""

    gradients: Gradients
    positional = waits = True

    def signature(self, rows: Spec, columns: Spec, left: Spec, right: Spec) -> Signature:
        inputs = ((0,), (0,), ("row", "summed"), ("column", "summed"))
        return Signature(inputs, (0,), rows.shape, left.dtype, "add")

    def forward(self, xp: Namespace, place: Place, rows: Array, columns: Array, left: Array, right: Array) -> Array:
        result, width = xp.zeros(place.shape, left.dtype), left.shape[1]
        inside, i, j = _inside(xp, rows, place.inputs[2][0], columns, place.inputs[3][0])
        for some in batches(len(inside), width):
            a, b = left[i[some]], right[j[some]]
            if width > _WIDEST or not is_finite(xp, sums := xp.einsum("ek,ek->e", a, b)):
                sums = xp.ascontiguousarray(_terms(xp, a, b, self.gradients)).sum(1)  # in pairs, unlike einsum
            result[inside[some]] = sums
        return result

    def backward(
        self, grad: Node, out: Node, rows: Node, columns: Node, left: Node, right: Node
    ) -> tuple[None, None, Node, Node]:
        first, second = self.gradients
        in_left = apply(SparseProduct(left.spec.chunks[0], (True, second)), rows, columns, grad, right)
        in_right = apply(SparseProduct(right.spec.chunks[0], (True, first)), columns, rows, grad, left)
        return None, None, in_left, in_right
