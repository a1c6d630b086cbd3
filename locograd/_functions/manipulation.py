"""Rearranging and joining tensors."""

import operator
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from locograd._chunks import as_axes, as_axis, as_shape
from locograd._errors import ArgumentError, ShapeError
from locograd._functions.registry import registered
from locograd._ops import shape as ops
from locograd._ops import slicing
from locograd._tensor import Tensor, node_of


@registered
def reshape(a: Any, /, shape: int | Iterable[int]) -> Tensor:
    """The same elements, in C order, in another shape. One length may be -1."""
    x = node_of(a)
    lengths = [operator.index(length) for length in (shape if isinstance(shape, Iterable) else [shape])]
    if -1 in lengths:
        known = -prod(lengths)
        if lengths.count(-1) > 1 or known <= 0 or x.spec.size % known:
            raise ShapeError(f"reshape: shape {x.shape} cannot become {tuple(lengths)}")
        lengths[lengths.index(-1)] = x.spec.size // known
    return Tensor(ops.reshape(x, as_shape(lengths)))


@registered
def transpose(a: Any, axes: Iterable[int] | None = None) -> Tensor:
    """The axes in the order `axes`, or reversed."""
    x = node_of(a)
    return Tensor(ops.transpose(x, range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim)))


@registered
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    """`a` with two axes exchanged."""
    x = node_of(a)
    order = list(range(x.ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return Tensor(ops.transpose(x, order))


@registered
def squeeze(a: Any, axis: int | Iterable[int] | None = None) -> Tensor:
    """`a` without the given, or all, axes of length one."""
    x = node_of(a)
    axes = [i for i, length in enumerate(x.shape) if length == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze: axes {tuple(axes)} of shape {x.shape} are not all of length one")
    return Tensor(ops.without_axes(x, axes))


@registered
def expand_dims(a: Any, axis: int | Sequence[int]) -> Tensor:
    """`a` with new axes of length one, at the positions `axis` of the result."""
    x = node_of(a)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, ndim), iter(x.shape)
    return Tensor(ops.reshape(x, [1 if i in new else next(old) for i in range(ndim)]))


@registered
def broadcast_to(array: Any, shape: int | Iterable[int]) -> Tensor:
    """`array` repeated to `shape`, without copying."""
    return Tensor(ops.broadcast(node_of(array), as_shape(shape)))


@registered
def concatenate(arrays: Iterable[Any], /, axis: int | None = 0) -> Tensor:
    """`arrays` joined along an axis that they have."""
    parts = [node_of(array if axis is not None else reshape(array, -1)) for array in arrays]
    if not parts:
        raise ArgumentError("there are no tensors to join")
    return Tensor(slicing.concatenate(parts, as_axis(axis or 0, parts[0].ndim)))


@registered
def stack(arrays: Iterable[Any], axis: int = 0) -> Tensor:
    """`arrays`, all of one shape, joined along a new axis."""
    parts = [Tensor(node_of(array)) for array in arrays]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ShapeError(f"stack: shapes {parts[0].shape} and {part.shape} differ")
    return concatenate([expand_dims(part, axis) for part in parts], axis)
