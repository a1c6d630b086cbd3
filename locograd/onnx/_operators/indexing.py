"""Operators that read or write at indices."""

from math import prod

import numpy as np

from locograd import _functions
from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL, FLOATS, INT64
from locograd._functions.gather import check_indices, index_node
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.onnx._operators.shapes import slice_axis
from locograd.onnx._registry import Context, Value, operator, scalar


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0, padding_idx: int | None = None, context: Context) -> Value:
    given, axis = context.inputs[1], as_axis(axis, x.ndim)
    if padding_idx is not None and isinstance(x, Tensor):
        return functional.embedding(indices, x, padding_idx)
    if isinstance(given, np.ndarray) and not given.ndim:
        return x[(*[slice(None)] * axis, int(given))]
    return np.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    for other in set(range(x.ndim)) - {as_axis(axis, x.ndim)}:
        x = slice_axis(x, other, slice(indices.shape[other]))
    return np.take_along_axis(x, indices, axis)


def _positions(shape: tuple[int, ...], axis: int) -> Value:
    """Each element's position along `axis`, shaped to broadcast."""
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))


@operator("GatherND")
def gather_points(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = (_positions(indices.shape[:-1], axis) for axis in range(batch_dims))
    return x[(*batch, *(indices[..., axis] for axis in range(indices.shape[-1])))]


@operator("ScatterElements", folds=False)
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    axis = as_axis(axis, x.ndim)
    points = [indices if other == axis else _positions(indices.shape, other) for other in range(x.ndim)]
    return _scatter(x, points, updates, reduction)


@operator("ScatterND")
def scatter_points(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, [indices[..., axis] for axis in range(indices.shape[-1])], updates, reduction)


def _scatter(x: Value, points: list[Value], updates: Value, reduction: str) -> Value:
    if reduction == "none":
        result = x.copy()
        result[tuple(points)] = updates
        return result
    flat: Value = 0
    for axis, indices in enumerate(points):
        own = indices._node if isinstance(indices, Tensor) else indices
        flat = flat * x.shape[axis] + Tensor(index_node(check_indices(own, axis, x.shape)))
    rest = x.shape[len(points) :]
    table = _functions.reshape(x, (prod(x.shape[: len(points)]), *rest))
    flat, updates = flat.reshape(-1), _functions.reshape(updates, (flat.size, *rest))
    if reduction == "add":
        return _functions.scatter_add(table, flat, updates).reshape(x.shape)
    if reduction == "mean":
        counts = _functions.scatter_add(_functions.ones(len(table), INT64), flat, 1).reshape((-1, *[1] * len(rest)))
        sums = _functions.scatter_add(table, flat, updates)
        return (sums / counts.astype(x.dtype) if x.dtype in FLOATS else sums // counts).astype(x.dtype).reshape(x.shape)
    if not flat.size:
        return x
    # Sorted by target, each update takes in the 1, 2, 4, ... before it that share its target. The last has them all.
    combine, order = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction], np.argsort(flat)
    flat, updates, positions = flat[order], updates[order], _functions.arange(flat.size)
    for distance in (1 << power for power in range((flat.size - 1).bit_length())):
        shared = ((np.roll(flat, distance) == flat) & (positions >= distance)).reshape((-1, *[1] * len(rest)))
        updates = np.where(shared, combine(updates, np.roll(updates, distance, 0)), updates)
    result = table.copy()
    result[flat] = combine(table[flat], updates)
    return result.reshape(x.shape)


@operator("TopK", "k", folds=False)
def top(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    return _functions.topk(x, scalar(k), axis, largest=bool(largest))


@operator("ReverseSequence", folds=False)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    times, lengths = _positions(x.shape, time_axis), lengths.reshape((-1, *[1] * (x.ndim - batch_axis - 1)))
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return np.take_along_axis(x, np.broadcast_to(sources, x.shape), time_axis)


# The shapes of these two depend on values. As with indexing by a mask, their counts are computed at once.


@operator("NonZero")
def nonzero(x: Value) -> Value:
    flat = (np if isinstance(x, np.ndarray) else _functions).arange(x.size)[x.astype(BOOL).reshape(-1)]
    rows = [flat // prod(x.shape[axis + 1 :]) % max(length, 1) for axis, length in enumerate(x.shape)]
    return np.stack(rows) if rows else np.zeros((0, flat.size), INT64)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim))
    return slice_axis(x, axis, slice(condition.size))[(*[slice(None)] * axis, condition[: x.shape[axis]])]
