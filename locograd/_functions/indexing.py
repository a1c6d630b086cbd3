"""NumPy's indexing and assignment. Slices and new axes are applied first, then index arrays and masks."""

import operator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._base.chunks import Shape
from locograd._base.dtypes import BOOL
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError, UnsupportedTypeError
from locograd._functions import gather
from locograd._functions.dispatch.registry import export
from locograd._functions.gather import Indices, InvalidIndexError, index_node
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import Take
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.indexing.selection import ScatterRising
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import broadcast_axes, call, cast, promoted, where
from locograd._ops.movement.overwrite import set_slices
from locograd._ops.movement.shape import broadcast, move_axes, reshape
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.sources import iota
from locograd._tensor.tensor import Tensor, node_of
from locograd._tensor.views import IndexView


class _Index(NamedTuple):
    """A parsed index: its basic part (slices, integers, new axes), and the arrays that apply to what that leaves."""

    ranges: list[range]  # for each axis of the tensor
    shape: list[int]  # of what they leave, without the axes of integers and with the new ones
    arrays: dict[int, Indices]  # by the first of those axes that each applies to
    position: int  # where the arrays' axes stand in the result

    @property
    def only_mask(self) -> tuple[int, Indices] | None:
        (first, *others) = self.arrays.items()
        return first if not others and first[1].dtype == BOOL else None


def _item(item: Any) -> Any:
    """One item of an index, as None, an ellipsis, a slice, a Python integer or an array."""
    if item is None or item is Ellipsis or isinstance(item, slice) or type(item) is int:
        return item
    if not isinstance(item, Tensor | bool | np.bool_ | np.ndarray) and hasattr(item, "__index__") and not np.ndim(item):
        return operator.index(item)
    return gather.as_indices(item)


def _width(item: Any) -> int:
    """How many of the tensor's axes an item applies to."""
    if item is None or item is Ellipsis:
        return 0
    return 1 if isinstance(item, slice | int) or item.dtype != BOOL else int(item.ndim)


def _range(item: slice, length: int) -> range:
    try:
        return range(length)[item]
    except TypeError:
        raise UnsupportedTypeError(f"the bounds of {item} must be integers or None") from None
    except ValueError:
        raise ArgumentError("the step of a slice must not be zero") from None


def _parse_index(index: Any, shape: Shape) -> _Index:
    items = [_item(item) for item in (index if isinstance(index, tuple) else [index])]
    named, gaps = sum(map(_width, items)), sum(item is Ellipsis for item in items)
    if named > len(shape):
        raise OutOfRangeError(f"{named} indices are too many for shape {shape}")
    if gaps > 1:
        raise InvalidIndexError("an index can have only one '...'")

    ranges: list[range] = []
    left: list[int] = []
    arrays: dict[int, Indices] = {}
    advanced: dict[int, int] = {}  # for the items that NumPy broadcasts together, the axes left before each
    for number, item in enumerate(items + [Ellipsis] * (not gaps)):
        axis = len(ranges)
        if item is None:
            left.append(1)
        elif isinstance(item, slice):
            ranges.append(_range(item, shape[axis]))
            left.append(len(ranges[-1]))
        elif isinstance(item, int):
            if not -shape[axis] <= item < shape[axis]:
                raise OutOfRangeError(f"index {item} is out of bounds for axis {axis} of shape {shape}")
            advanced[number] = len(left)
            ranges.append(range(item % shape[axis], item % shape[axis] + 1))
        else:
            lengths = shape[axis : axis + (len(shape) - named if item is Ellipsis else _width(item))]
            if item is not Ellipsis:
                advanced[number] = len(left)
                arrays[len(left)] = _check_item(item, axis, shape)
                lengths = item.shape if item.dtype == BOOL else lengths
            ranges += map(range, lengths)
            left += lengths if item is Ellipsis else lengths or (1,)  # a scalar mask makes an axis of its own
    together = advanced and max(advanced) - min(advanced) < len(advanced)
    return _Index(ranges, left, arrays, advanced[min(advanced)] if together else 0)


def _check_item(item: Indices, axis: int, shape: Shape) -> Indices:
    if item.dtype != BOOL:
        return gather.check_indices(item, axis, shape)
    if any(n not in (0, shape[axis + i]) for i, n in enumerate(item.shape)):  # as in NumPy, an empty axis fits any
        raise OutOfRangeError(f"a mask of shape {item.shape} does not fit shape {shape} from axis {axis}")
    return item if item.ndim else _flat(item)


def _flat(array: Indices) -> Indices:
    return reshape(array, [array.spec.size]) if isinstance(array, Node) else array.reshape(-1)


def _apply_slices(x: Node, index: _Index) -> Node:
    for axis, positions in enumerate(index.ranges):
        x = slice_axis(x, axis, positions)
    return reshape(x, index.shape)


def _merge_axes(x: Node, axis: int, count: int) -> Node:
    return reshape(x, (*x.shape[:axis], prod(x.shape[axis : axis + count]), *x.shape[axis + count :]))


def _points(index: _Index) -> dict[int, Node]:
    """Integers of one shape, for each axis that an array applies to."""
    points: dict[int, Node] = {}
    for axis, array in index.arrays.items():
        if array.dtype != BOOL:
            points[axis] = index_node(array)
            continue
        flat = gather.true_positions(_flat(array), (0, prod(array.shape))).indices
        for i, length in enumerate(array.shape):
            points[axis + i] = call("remainder", call("floor_divide", flat, prod(array.shape[i + 1 :])), length)
    try:
        shape, _ = broadcast_axes("index arrays", [node.shape for node in points.values()])
    except ShapeError as error:
        raise InvalidIndexError(str(error)) from None
    return {axis: broadcast(node, shape) for axis, node in points.items()}


def _move_axes(x: Node, source: int, destination: int, count: int) -> Node:
    return move_axes(x, range(source, source + count), range(destination, destination + count))


def getitem(a: Tensor, key: Any) -> Tensor:
    index = _parse_index(key, a.shape)
    x = _apply_slices(node_of(a), index)
    items = key if isinstance(key, tuple) else (key,)
    if index.arrays:
        x = _apply_arrays(x, index)
        if any(array.ndim or not isinstance(array, Node) for array in index.arrays.values()):
            return Tensor(x)
        # An integer tensor of no dimensions, such as an argmax, stands for NumPy's scalar, and so gives a view.
        key = tuple(item.copy() if isinstance(item, Tensor) else item for item in items)
    return a._make_view(x, IndexView(key, not x.ndim and not any(item is Ellipsis for item in items)))


def _apply_arrays(x: Node, index: _Index) -> Node:
    if len(index.arrays) > 1:
        points = _points(index)
        result = apply(TakePoints(), move_axes(x, list(points), range(len(points))), *points.values())
        return _move_axes(result, 0, index.position, result.ndim - x.ndim + len(points))
    ((axis, array),) = index.arrays.items()
    if array.dtype != BOOL:
        return _move_axes(gather.take_node(x, array, axis), axis, index.position, array.ndim)
    x = _merge_axes(x, axis, array.ndim)
    result = gather.take_node(x, gather.true_positions(_flat(array), gather.edges_along(x, axis)), axis)
    return _move_axes(result, axis, index.position, 1)


def set_item(a: Tensor, key: Any, value: Any) -> Tensor:
    """A new tensor with the value that `a` would have after ``a[key] = value``."""
    x, index = node_of(a), _parse_index(key, a.shape)
    values = node_of(value, x.dtype)
    if not index.arrays:
        _broadcast_values(values, tuple(index.shape))  # it must fit, but is broadcast only chunk by chunk
        own = [m for m, n in zip(reversed(values.shape), reversed(index.shape), strict=False) if n != 1]
        lengths = [own.pop(0) if own and len(positions) != 1 else 1 for positions in reversed(index.ranges)]
        return Tensor(set_slices(x, index.ranges, reshape(values, lengths[::-1])))
    if mask := index.only_mask:
        part = _assign_by_mask(_apply_slices(x, index), *mask, index.position, values)
    else:
        part = _assign_by_points(_apply_slices(x, index), _points(index), index.position, values)
    part = reshape(part, list(map(len, index.ranges)))
    is_whole = index.ranges == list(map(range, x.shape))
    return Tensor(part if is_whole else set_slices(x, index.ranges, part))


def _broadcast_values(values: Node, shape: Shape) -> Node:
    extra = max(values.ndim - len(shape), 0)
    try:
        return broadcast(reshape(values, values.shape[extra:]), shape)
    except ShapeError:
        raise ShapeError(f"a value of shape {values.shape} cannot be assigned to a part of shape {shape}") from None


def _assign_by_mask(x: Node, axis: int, mask: Indices, position: int, values: Node) -> Node:
    others = x.shape[:axis] + x.shape[axis + mask.ndim :]
    chosen = reshape(index_node(mask), mask.shape + (1,) * (len(others) - axis))

    def laid(count: int) -> Node:
        return _move_axes(_broadcast_values(values, (*others[:position], count, *others[position:])), position, axis, 1)

    from_end = len(others) + 1 - position
    if values.ndim < from_end or values.shape[-from_end] == 1:  # one value for all, so nothing need be counted
        return where(chosen, reshape(laid(1), (*others[:axis], *[1] * mask.ndim, *others[axis:])), x)
    indices, edges, found = gather.true_positions(
        _flat(mask), gather.edges_along(_merge_axes(x, axis, mask.ndim), axis)
    )
    scattered = apply(ScatterRising(axis, edges, found), laid(found[-1]), indices)
    return where(chosen, layout_like(reshape(scattered, x.shape), x.spec), x)


def _assign_by_points(x: Node, points: dict[int, Node], position: int, values: Node) -> Node:
    """Each element takes the last value aimed at it, as in NumPy, and only that value gets a gradient."""
    axes, front = list(points), range(len(points))
    x, shape = move_axes(x, axes, front), points[axes[0]].shape
    others, count = x.shape[len(axes) :], prod(shape)
    values = _move_axes(
        _broadcast_values(values, (*others[:position], *shape, *others[position:])), position, 0, len(shape)
    )
    if count:
        flat = (reshape(node, [count]) for node in points.values())
        last = call("maximum", apply(ScatterPoints("maximum", x.spec.chunks[: len(axes)]), iota(count), *flat), -1)
        written = apply(Take(0), reshape(values, (count, *others)), last)
        is_written = reshape(call("greater_equal", last, 0), last.shape + (1,) * len(others))
        x = where(is_written, layout_like(written, x.spec), x)
    return move_axes(x, front, axes)


@export
def layer_slice(base: Any, overlay: Any, region: slice | tuple[slice, ...]) -> Tensor:
    """A copy of `base` in which `region`, a tuple of slices, is taken from the same coordinates of `overlay`.

    Examples
    --------
    >>> lg.layer_slice(lg.zeros(4), lg.arange(4.0), (slice(1, 3),)).compute()
    array([0., 1., 2., 0.])
    """
    x, y = node_of(base), node_of(overlay)
    if not all(isinstance(item, slice) for item in (region if isinstance(region, tuple) else [region])):
        raise UnsupportedTypeError(f"layer_slice: a region is a tuple of slices, not {region!r}")
    ranges = _parse_index(region, x.shape).ranges
    if y.ndim != x.ndim or any(r and max(r[0], r[-1]) >= n for r, n in zip(ranges, y.shape, strict=True)):
        raise ShapeError(f"layer_slice: an overlay of shape {y.shape} does not cover {region} of shape {x.shape}")
    dtype = promoted(x, y)
    part = _apply_slices(cast(y, dtype), _Index(ranges, list(map(len, ranges)), {}, 0))
    return Tensor(set_slices(cast(x, dtype), ranges, part))
