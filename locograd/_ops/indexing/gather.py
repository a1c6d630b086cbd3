"""Gathers by integer indices along one axis, the scatter-adds that are their adjoints, and bounds checks.

Along a chunked axis each chunk serves the indices that fall in it and gives zeros for the others, so the partial
results add up.
"""

from dataclasses import dataclass
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import INT64, DType, accumulator
from locograd._base.errors import OutOfRangeError, UnsupportedTypeError
from locograd._graph import KERNEL_NUMBERS, Label, Node, Op, Place, Signature, Spec, apply
from locograd._ops.math.elementwise import cast
from locograd._ops.summation import row_totals, total_dtype


@dataclass(frozen=True)
class CheckIndices(Op):
    """Checks indices against `length` and gives them as int64. Negative ones count `from_the_end`, or are refused."""

    length: int
    from_the_end: bool = True
    checks_indices = True

    def signature(self, indices: Spec) -> Signature:
        if indices.dtype.kind not in "iu":
            raise UnsupportedTypeError(f"indices must be integers, not {indices.dtype}")
        labels = tuple(range(indices.ndim))
        return Signature((labels,), labels, indices.shape, INT64)

    def forward(self, xp: Namespace, indices: Array) -> Array:
        if not xp.on_device and indices.size:  # mostly there is nothing to change, and no repeat need be looked at
            distinct = indices[tuple(slice(None if step else 1) for step in indices.strides)]
            if distinct.min() >= 0 and distinct.max() < self.length:
                return indices if indices.dtype == INT64 else xp.broadcast_to(distinct.astype(INT64), indices.shape)
        bad = (indices < -self.length * self.from_the_end) | (indices >= self.length)
        xp.refuse(bad, indices, self._error)
        indices = indices.astype(INT64)
        return xp.where(indices < 0, indices + self.length, indices)

    def _error(self, index: int) -> Exception:
        return OutOfRangeError(f"index {index} is out of bounds for an axis of length {self.length}")


@dataclass(frozen=True)
class CheckLabels(Op):
    """Checks that each class label is below `classes` or equals `ignored`, and gives them as int64."""

    classes: int
    ignored: int
    checks_indices = True

    def signature(self, labels: Spec) -> Signature:
        axes = tuple(range(labels.ndim))
        return Signature((axes,), axes, labels.shape, INT64)

    def forward(self, xp: Namespace, labels: Array) -> Array:
        bad = ((labels < 0) | (labels >= self.classes)) & (labels != self.ignored)
        xp.refuse(bad, labels, self._error)
        return labels.astype(INT64, copy=False)

    def _error(self, label: int) -> Exception:
        return OutOfRangeError(
            f"label {label} is out of range for {self.classes} classes: labels run from 0 to "
            f"{self.classes - 1}. Renumber them, give the model more outputs, or pass it as ignore_index"
        )


def _local(xp: Namespace, indices: Array, bounds: tuple[int, int]) -> tuple[Array, Array | None]:
    """`indices` within a chunk, and which of them fall in it (None if all do)."""
    inside = (indices >= bounds[0]) & (indices < bounds[1])
    if inside.all():
        return indices - bounds[0], None
    return xp.where(inside, indices - bounds[0], 0), inside


def negative_zeros(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """Stands for what other chunks hold. Adding -0.0 changes nothing, whereas 0.0 would turn a -0.0 into 0.0."""
    result = xp.empty(shape, dtype)
    result.fill(-0.0)
    return result


def _take_labels(ndim: int, axis: int, index_ndim: int) -> tuple[tuple[Label, ...], ...]:
    """The labels of the table, the indices and the values taken."""
    table, indices = tuple(range(ndim)), tuple(range(ndim, ndim + index_ndim))
    return table, indices, table[:axis] + indices + table[axis + 1 :]


@dataclass(frozen=True)
class Take(Op):
    """``np.take``. An index outside the axis gives zero."""

    axis: int
    positional = copies = handwritten = True
    kernel_dtypes = KERNEL_NUMBERS

    def signature(self, x: Spec, indices: Spec) -> Signature:
        table, index_labels, taken = _take_labels(x.ndim, self.axis, indices.ndim)
        shape = x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :]
        return Signature((table, index_labels), taken, shape, x.dtype, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, indices: Array) -> Array:
        local, inside = _local(xp, indices, place.inputs[0][self.axis])
        before = (slice(None),) * self.axis
        if inside is None:
            return x[(*before, local)]
        result = negative_zeros(xp, place.shape, x.dtype)
        result[(*before, inside)] = x[(*before, local[inside])]
        return result

    def backward(self, grad: Node, out: Node, x: Node, indices: Node) -> tuple[Node, None]:
        grad = cast(grad, accumulator(grad.dtype))
        return apply(ScatterAdd(self.axis, x.spec.chunks[self.axis]), grad, indices), None


@dataclass(frozen=True)
class ScatterAdd(Op):
    """The adjoint of `Take`: zeros, in `chunks` along `axis`, with the values added at their indices."""

    axis: int
    chunks: tuple[int, ...]
    positional = handwritten = True
    kernel_dtypes = KERNEL_NUMBERS

    def signature(self, values: Spec, indices: Spec) -> Signature:
        table, index_labels, taken = _take_labels(values.ndim - indices.ndim + 1, self.axis, indices.ndim)
        shape = (*values.shape[: self.axis], sum(self.chunks), *values.shape[self.axis + indices.ndim :])
        return Signature((taken, index_labels), table, shape, values.dtype, "add", {self.axis: self.chunks})

    def forward(self, xp: Namespace, place: Place, values: Array, indices: Array) -> Array:
        local, inside = _local(xp, indices, place.output[self.axis])
        axis, shape = self.axis, place.shape
        outer, inner = prod(shape[:axis]), prod(shape[axis + 1 :])
        rows, terms = local.reshape(-1), values.reshape(outer, local.size, inner).swapaxes(0, 1)
        if inside is not None:
            rows, terms = local[inside], terms[inside.reshape(-1)]
        totals = row_totals(xp, (shape[axis], outer * inner), values.dtype, rows, terms.__getitem__)
        return xp.contiguous(totals.reshape(shape[axis], outer, inner).swapaxes(0, 1)).reshape(shape)

    def backward(self, grad: Node, out: Node, values: Node, indices: Node) -> tuple[Node, None]:
        return apply(Take(self.axis), grad, indices), None


def _along_labels(ndim: int, axis: int) -> tuple[tuple[Label, ...], tuple[Label, ...]]:
    """The labels of the table, and of the indices and values."""
    return tuple(range(ndim)), (*range(axis), "taken", *range(axis + 1, ndim))


@dataclass(frozen=True)
class TakeAlong(Op):
    """``np.take_along_axis`` without broadcasting. An index outside the axis gives zero."""

    axis: int
    positional = copies = handwritten = True
    kernel_dtypes = KERNEL_NUMBERS

    def signature(self, x: Spec, indices: Spec) -> Signature:
        table, taken = _along_labels(x.ndim, self.axis)
        return Signature((table, taken), taken, indices.shape, x.dtype, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, indices: Array) -> Array:
        local, inside = _local(xp, indices, place.inputs[0][self.axis])
        result = xp.take_along_axis(x, local, self.axis)
        return result if inside is None else xp.where(inside, result, negative_zeros(xp, (), x.dtype))

    def backward(self, grad: Node, out: Node, x: Node, indices: Node) -> tuple[Node, None]:
        grad = cast(grad, accumulator(grad.dtype))
        return apply(ScatterAddAlong(self.axis, x.spec.chunks[self.axis]), grad, indices), None


@dataclass(frozen=True)
class ScatterAddAlong(Op):
    """The adjoint of `TakeAlong`."""

    axis: int
    chunks: tuple[int, ...]
    positional = handwritten = True
    kernel_dtypes = KERNEL_NUMBERS

    def signature(self, values: Spec, indices: Spec) -> Signature:
        table, taken = _along_labels(values.ndim, self.axis)
        shape = (*values.shape[: self.axis], sum(self.chunks), *values.shape[self.axis + 1 :])
        return Signature((taken, taken), table, shape, values.dtype, "add", {self.axis: self.chunks})

    def forward(self, xp: Namespace, place: Place, values: Array, indices: Array) -> Array:
        local, inside = _local(xp, indices, place.output[self.axis])
        if inside is not None:
            values = xp.where(inside, values, xp.zeros((), values.dtype))
        where = list(xp.indices(local.shape, sparse=True))
        where[self.axis] = local
        result = xp.zeros(place.shape, total_dtype(values.dtype, values.shape[self.axis]))
        flat = xp.ravel_multi_index(tuple(where), place.shape)  # `add.at` is fast only in one dimension
        xp.combine_at("add", result.reshape(-1), flat.reshape(-1), values.astype(result.dtype, copy=False).reshape(-1))
        return result.astype(values.dtype, copy=False)

    def backward(self, grad: Node, out: Node, values: Node, indices: Node) -> tuple[Node, None]:
        return apply(TakeAlong(self.axis), grad, indices), None


def take(x: Node, indices: Node, axis: int) -> Node:
    return apply(Take(axis), x, apply(CheckIndices(x.shape[axis]), indices))
