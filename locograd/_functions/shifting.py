"""Flips, rolls, differences and sliding windows. Along a chunked axis, only the halo moves between locales."""

import operator
from collections.abc import Iterable
from typing import Any

from locograd._base.chunks import as_axes, as_axis, as_shape
from locograd._base.dtypes import BOOL
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import positional, same_shape
from locograd._functions.dispatch.registry import array_function
from locograd._functions.manipulation import ravel
from locograd._functions.padding import extend_axis
from locograd._graph import apply
from locograd._ops.blocks import replace_at
from locograd._ops.math.elementwise import call
from locograd._ops.movement.halos import SlidingWindows, roll_axis
from locograd._ops.movement.shape import broadcast
from locograd._ops.movement.slicing import flip_axis, slice_axis
from locograd._tensor.tensor import Tensor, node_of, shape_of, view_of
from locograd._tensor.views import IndexView, ReadOnlyView


@array_function(positional)
def flip(m: Any, axis: int | Iterable[int] | None = None) -> Tensor:
    """`m` reversed along the given, or all, axes."""
    x = node_of(m)
    axes = as_axes(axis, x.ndim)
    for one in axes:
        x = flip_axis(x, one)
    return view_of(m, x, IndexView(tuple(slice(None, None, -1 if one in axes else 1) for one in range(x.ndim))))


@array_function(same_shape)
def roll(a: Any, shift: int | Iterable[int], axis: int | Iterable[int] | None = None) -> Tensor:
    """`a` shifted along `axis`, or as if flat; what leaves one end enters the other. It keeps its chunks."""
    x = node_of(a)
    if axis is None:
        return roll(ravel(Tensor(x)), shift, 0).reshape(x.shape).rechunk(x.spec.chunks)
    shifts, axes = (list(value) if isinstance(value, Iterable) else [value] for value in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: {len(shifts)} shifts do not fit {len(axes)} axes")
    totals = [0] * x.ndim
    for i in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        totals[as_axis(axes[i % len(axes)], x.ndim)] += operator.index(shifts[i % len(shifts)])
    for one, total in enumerate(totals):
        x = roll_axis(x, one, total)
    return Tensor(x)


@array_function(positional)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times, after joining `prepend` and `append` on."""
    x = node_of(a)
    if n < 0:
        raise ArgumentError(f"diff: the order must not be negative, but is {n}")
    if n == 0:
        return Tensor(x)
    axis = as_axis(axis, x.ndim)
    ends = [None if end is None else node_of(end) for end in (prepend, append)]
    before, after = (end if end is None or end.ndim else broadcast(end, replace_at(x.shape, axis, 1)) for end in ends)
    x = extend_axis(x, axis, before, after)
    for _ in range(n):
        positions = range(x.shape[axis])
        later, earlier = slice_axis(x, axis, positions[1:]), slice_axis(x, axis, positions[:-1])
        x = call("not_equal" if x.dtype == BOOL else "subtract", later, earlier)
    return Tensor(x)


@array_function(positional)
def sliding_window_view(x: Any, window_shape: int | Iterable[int], axis: int | Iterable[int] | None = None) -> Tensor:
    """Every window of `window_shape` along `axis`, or along all axes, on new last axes. None is copied out.

    Examples
    --------
    >>> lg.sliding_window_view(lg.arange(5, chunks=2), 3).sum(-1).compute()
    array([3, 6, 9])
    """
    node, sizes = node_of(x), as_shape(window_shape)
    given = range(node.ndim) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    axes = [as_axis(one, node.ndim) for one in given]
    if len(axes) != len(sizes):
        raise ShapeError(f"sliding_window_view: a window of {sizes} does not fit axes {tuple(axes)} of {node.shape}")
    for one, size in zip(axes, sizes, strict=True):
        if size > node.shape[one]:
            raise ShapeError(f"sliding_window_view: a window of {sizes} is larger than shape {shape_of(x)}")
        if size:
            node = apply(SlidingWindows(one, size), node)
        else:
            node = broadcast(node_of(0, node.dtype), (*replace_at(node.shape, one, node.shape[one] + 1), 0))
    return view_of(x, node, ReadOnlyView("sliding_window_view"))
