"""Functions that reshape, transpose, split and join tensors."""

import operator
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, starmap
from math import prod
from typing import Any

from locograd._base.chunks import as_axes, as_axis, as_shape
from locograd._base.device import check_device
from locograd._base.dtypes import as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import concatenation, paired, positional, same_shape
from locograd._functions.dispatch.registry import array_function, export_as
from locograd._graph import Node
from locograd._ops.math.elementwise import broadcast_axes
from locograd._ops.movement import shape as ops
from locograd._ops.movement import slicing
from locograd._tensor.tensor import Tensor, convert, node_of, shape_of, stack_nodes, view_of, with_own_gradient
from locograd._tensor.views import IndexView, ReadOnlyView, ReshapeView, TransposeView


@array_function(positional)
def reshape(a: Any, /, shape: int | Iterable[int], *, copy: bool | None = None) -> Tensor:
    """The same elements, in C order, in another shape. One length may be -1. It is a view, unless `copy` is true."""
    x = node_of(a)
    lengths = [operator.index(length) for length in (shape if isinstance(shape, Iterable) else [shape])]
    if -1 in lengths:
        known = -prod(lengths)
        if lengths.count(-1) > 1 or known <= 0 or x.spec.size % known:
            raise ShapeError(f"reshape: shape {x.shape} cannot become {tuple(lengths)}")
        lengths[lengths.index(-1)] = x.spec.size // known
    result = ops.reshape(x, as_shape(lengths))
    return Tensor(result) if copy else _reshape_view(a, result)


def _reshape_view(a: Any, node: Node) -> Tensor:
    return view_of(a, node, ReshapeView(node.shape))


def _transpose_view(a: Any, x: Node, order: Iterable[int]) -> Tensor:
    order = tuple(order)
    return view_of(a, ops.transpose(x, order), TransposeView(order))


@array_function(positional)
def ravel(a: Any) -> Tensor:
    """The elements as a vector, in C order."""
    x = node_of(a)
    return view_of(a, ops.reshape(x, [x.spec.size]), ReshapeView((x.spec.size,), needs_contiguous=True))


def node_and_axis(a: Any, axis: int | None) -> tuple[Node, int]:
    """The node of `a` and one of its axes; without an axis, the flattened node and its only one."""
    x = node_of(a)
    if axis is None or not x.ndim:
        x = ops.reshape(x, [x.spec.size])
    return x, as_axis(axis or 0, x.ndim)


@array_function(same_shape)
def copy(a: Any) -> Tensor:
    """A new handle on the same value, so that assigning to one leaves the other. Gradients flow through it."""
    return Tensor(with_own_gradient(node_of(a)))


@array_function(same_shape)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """`x` converted to `dtype`. Without `copy`, a tensor that has that dtype is itself the result."""
    check_device(device)
    if not copy and isinstance(x, Tensor) and x.dtype == as_dtype(dtype):
        return x
    return Tensor(node_of(x, as_dtype(dtype)))


@array_function(positional)
def moveaxis(a: Any, source: int | Iterable[int], destination: int | Iterable[int]) -> Tensor:
    """`a` with the axes `source` at the positions `destination`, and the others in their order."""
    x = node_of(a)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis: axes {sources} of shape {x.shape} cannot go to {destinations}")
    placed, others = dict(zip(destinations, sources, strict=True)), (i for i in range(x.ndim) if i not in sources)
    return _transpose_view(a, x, [placed[i] if i in placed else next(others) for i in range(x.ndim)])


@array_function(positional)
def transpose(a: Any, axes: Iterable[int] | None = None) -> Tensor:
    """The axes in the order `axes`, or reversed."""
    x = node_of(a)
    order = range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim)
    if len(order) == 2 < x.ndim:
        raise ShapeError(f"transpose: {axes} is no order of all axes of shape {x.shape}; swapaxes exchanges two")
    return _transpose_view(a, x, order)


@array_function(positional)
def swapaxes(a: Any, axis1: int, axis2: int) -> Tensor:
    """`a` with two axes exchanged."""
    x = node_of(a)
    order = list(range(x.ndim))
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return _transpose_view(a, x, order)


@array_function(positional)
def squeeze(a: Any, axis: int | Iterable[int] | None = None) -> Tensor:
    """`a` without the given, or all, axes of length one."""
    x = node_of(a)
    axes = [i for i, length in enumerate(x.shape) if length == 1] if axis is None else as_axes(axis, x.ndim)
    if any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze: axes {tuple(axes)} of shape {x.shape} are not all of length one")
    return _reshape_view(a, ops.without_axes(x, axes))


@array_function(positional)
def expand_dims(a: Any, axis: int | Sequence[int] = 0) -> Tensor:
    """`a` with new axes of length one, at the positions `axis` of the result."""
    x = node_of(a)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, old = as_axes(axis, ndim), iter(x.shape)
    return _reshape_view(a, ops.reshape(x, [1 if i in new else next(old) for i in range(ndim)]))


@array_function(positional)
def broadcast_to(array: Any, shape: int | Iterable[int]) -> Tensor:
    """`array` repeated to `shape`, without copying."""
    return view_of(array, ops.broadcast(node_of(array), as_shape(shape)), ReadOnlyView("broadcast_to or expand"))


@array_function(paired)
def broadcast_arrays(*args: Any) -> tuple[Tensor, ...]:
    """Each of `args`, broadcast to their common shape."""
    nodes = [node_of(array) for array in args]
    shape, _ = broadcast_axes("broadcast_arrays", [node.shape for node in nodes] or [()])
    kind = ReadOnlyView("broadcast_arrays")
    return tuple(view_of(array, ops.broadcast(node, shape), kind) for array, node in zip(args, nodes, strict=True))


@array_function(positional)
def array_split(ary: Any, indices_or_sections: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """Like `split`, but a number of sections need not divide the axis: the first ones are one longer."""
    x = node_of(ary)
    axis = as_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, Iterable):
        bounds = [0, *indices_or_sections, length]
    elif (count := operator.index(indices_or_sections)) > 0:
        bounds = list(accumulate((length // count + (i < length % count) for i in range(count)), initial=0))
    else:
        raise ArgumentError(f"split: the number of sections must be positive, but is {count}")
    return [
        view_of(ary, slicing.slice_axis(x, axis, range(length)[part]), IndexView((*[slice(None)] * axis, part)))
        for part in starmap(slice, pairwise(bounds))
    ]


@array_function(positional)
def split(ary: Any, indices_or_sections: int | Iterable[int], axis: int = 0) -> list[Tensor]:
    """`ary` in a number of equal sections along `axis`, or split at the given indices."""
    parts = array_split(ary, indices_or_sections, axis)
    if not isinstance(indices_or_sections, Iterable) and parts[0].shape != parts[-1].shape:
        raise ShapeError(f"split: axis {axis} of shape {shape_of(ary)} does not divide into {len(parts)} equal parts")
    return parts


@array_function(concatenation)
def concatenate(arrays: Iterable[Any], /, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    """`arrays` joined along an axis that they have."""
    wanted = None if dtype is None else as_dtype(dtype)
    parts = [node_of(array if axis is not None else ravel(array), wanted) for array in arrays]
    if not parts:
        raise ArgumentError("there are no tensors to join")
    return Tensor(slicing.concatenate(parts, as_axis(axis or 0, parts[0].ndim)))


@array_function(concatenation)
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Tensor:
    """`arrays`, all of one shape, joined along a new axis."""
    parts = [node_of(array) for array in arrays]
    return Tensor(stack_nodes(parts if dtype is None else [convert(part, as_dtype(dtype)) for part in parts], axis))


def at_least(ndim: int, a: Any) -> Tensor:
    x = node_of(a)
    return Tensor(ops.reshape(x, (1,) * (ndim - x.ndim) + x.shape))


@array_function(concatenation)
def hstack(tup: Iterable[Any], *, dtype: Any = None) -> Tensor:
    """Vectors end to end, or larger tensors side by side."""
    parts = [at_least(1, array) for array in tup]
    return concatenate(parts, int(any(part.ndim > 1 for part in parts)), dtype=dtype)


@array_function(concatenation)
def vstack(tup: Iterable[Any], *, dtype: Any = None) -> Tensor:
    """Tensors one below another. A vector counts as a row."""
    return concatenate([at_least(2, array) for array in tup], dtype=dtype)


@array_function(positional)
def meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector along an axis of its own, broadcast along the others unless `sparse`."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = [1 - i if i < 2 <= len(xi) and indexing == "xy" else i for i in range(len(xi))]
    xi = tuple(map(copy, xi))
    grids = [reshape(x, [-1 if axis == own else 1 for axis in range(len(xi))]) for x, own in zip(xi, axes, strict=True)]
    return tuple(grids) if sparse else tuple(map(copy, broadcast_arrays(*grids)))


concat, permute_dims = export_as("concat", concatenate), export_as("permute_dims", transpose)
