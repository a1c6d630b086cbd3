"""Products with a matrix given by its entries: row numbers, column numbers and values.

The entries may be cut, and so may the dense operands. Each chunk serves the entries that fall in it, so
the partial results add up.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from locograd._backend import Array, Namespace
from locograd._dtypes import INT64
from locograd._errors import OutOfRangeError
from locograd._graph import Node, Op, Place, Signature, Spec, apply

_BATCH = 1 << 17  # products held at once; all of them would be entries times columns


@dataclass(frozen=True)
class Coordinates(Op):
    """One row of the indices, as int64, checked against the `length` of its `axis`."""

    axis: int
    length: int

    def signature(self, indices: Spec) -> Signature:
        return Signature(((None, 0),), (0,), indices.shape[1:], INT64)

    def forward(self, xp: Namespace, indices: Array) -> Array:
        row = indices[self.axis]
        bad = (row < 0) | (row >= self.length)
        xp.refuse(bad, row, self._error)
        return row.astype(INT64)

    def _error(self, index: int) -> Exception:
        return OutOfRangeError(
            f"sparse_coo: index {index} is out of bounds for axis {self.axis} of length {self.length}"
        )


def _batches(
    xp: Namespace, rows: Array, row_span: tuple[int, int], columns: Array, column_span: tuple[int, int], width: int
) -> Iterator[tuple[Array, Array, Array]]:
    """The entries that lie in both spans, some at a time: their numbers, and their places within the spans."""
    (top, bottom), (left, right) = row_span, column_span
    inside = xp.flatnonzero((rows >= top) & (rows < bottom) & (columns >= left) & (columns < right))
    step = max(1, _BATCH // max(width, 1))
    for start in range(0, len(inside), step):
        chosen = inside[start : start + step]
        yield chosen, rows[chosen] - top, columns[chosen] - left


@dataclass(frozen=True)
class SparseProduct(Op):
    """The sparse matrix times a dense one. The result's rows are cut into `chunks`."""

    chunks: tuple[int, ...]
    positional = True

    def signature(self, rows: Spec, columns: Spec, values: Spec, dense: Spec) -> Signature:
        inputs = (("entry",), ("entry",), ("entry",), ("summed", 1))
        return Signature(inputs, (0, 1), (sum(self.chunks), dense.shape[1]), dense.dtype, "add", {0: self.chunks})

    def forward(self, xp: Namespace, place: Place, rows: Array, columns: Array, values: Array, dense: Array) -> Array:
        result, width = xp.zeros(place.shape, dense.dtype), dense.shape[1]
        for chosen, i, j in _batches(xp, rows, place.output[0], columns, place.inputs[3][0], width):
            targets = i[:, None] * width + xp.arange(width)  # `add.at` is fast only in one dimension
            xp.add_at(result.reshape(-1), targets.ravel(), (values[chosen, None] * dense[j]).ravel())
        return result

    def backward(
        self, grad: Node, out: Node, rows: Node, columns: Node, values: Node, dense: Node
    ) -> tuple[None, None, Node, Node]:
        in_values = apply(SampledProduct(), rows, columns, grad, dense)
        return None, None, in_values, apply(SparseProduct(dense.spec.chunks[0]), columns, rows, values, grad)


@dataclass(frozen=True)
class SampledProduct(Op):
    """``left @ right.T``, at the entries only."""

    positional = True

    def signature(self, rows: Spec, columns: Spec, left: Spec, right: Spec) -> Signature:
        inputs = ((0,), (0,), ("row", "summed"), ("column", "summed"))
        return Signature(inputs, (0,), rows.shape, left.dtype, "add")

    def forward(self, xp: Namespace, place: Place, rows: Array, columns: Array, left: Array, right: Array) -> Array:
        result = xp.zeros(place.shape, left.dtype)
        for chosen, i, j in _batches(xp, rows, place.inputs[2][0], columns, place.inputs[3][0], left.shape[1]):
            result[chosen] = xp.einsum("ek,ek->e", left[i], right[j])
        return result

    def backward(
        self, grad: Node, out: Node, rows: Node, columns: Node, left: Node, right: Node
    ) -> tuple[None, None, Node, Node]:
        in_left = apply(SparseProduct(left.spec.chunks[0]), rows, columns, grad, right)
        return None, None, in_left, apply(SparseProduct(right.spec.chunks[0]), columns, rows, grad, left)
