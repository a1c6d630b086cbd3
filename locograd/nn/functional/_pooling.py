"""Pooling by averages and by norms, which are taken one axis at a time."""

from functools import reduce
from math import inf, prod
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._functions.creation import arange
from locograd._functions.elementwise import maximum, minimum, where
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import Take
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.reductions import reduce as reductions
from locograd._ops.summation import total_dtype
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, as_sizes, to_working_dtype
from locograd.nn._windows import OutputSize, adaptive_bounds, adaptive_sizes, pad_axis, pooling_windows
from locograd.nn.functional._max_pooling import max_pool

_MOST_SLICES = 8  # a wider window is summed by a reduction, where it can be


def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` for ``(batch, channels, length)``."""
    return _avg_pool("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. What `ceil_mode` adds beyond the padding never counts."""
    return _avg_pool(
        "avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for ``(batch, channels, depth, height, width)``."""
    return _avg_pool(
        "avg_pool3d", 3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def _avg_pool(
    name: str,
    axes: int,
    input: Any,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    ceil_mode: bool,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override == 0:
        raise ArgumentError(f"{name}: divisor_override must not be zero")
    x, dtype = to_working_dtype(input)
    windows = pooling_windows(name, node_of(x), axes, kernel_size, stride, padding, 1, ceil_mode)
    divisor: Tensor | int = 1
    for axis, (kernel, step, before, _, count) in enumerate(windows, x.ndim - axes):
        length, end = x.shape[axis], (count - 1) * step + kernel
        x = Tensor(_window_sums(pad_axis(node_of(x), axis, before, end), axis, kernel, step, count))
        low, high = (0, length + 2 * before) if count_include_pad else (before, before + length)
        if low == 0 and end <= high:
            divisor = divisor * kernel
        else:
            starts = arange(count) * step
            widths = node_of(minimum(starts + kernel, high) - maximum(starts, low), x.dtype)
            divisor = divisor * Tensor(along_axis(widths, axis, x.ndim))
    return (x / (divisor if divisor_override is None else int(divisor_override))).astype(dtype)


def lp_pool1d(
    input: Any, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
) -> Tensor:
    """`lp_pool2d` for ``(batch, channels, length)``."""
    return _lp_pool("lp_pool1d", 1, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    input: Any, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
) -> Tensor:
    """``sum(input ** norm_type) ** (1 / norm_type)`` of each window. Where the sum is zero, so is the gradient."""
    return _lp_pool("lp_pool2d", 2, input, norm_type, kernel_size, stride, ceil_mode)


def lp_pool3d(
    input: Any, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
) -> Tensor:
    """`lp_pool2d` for ``(batch, channels, depth, height, width)``."""
    return _lp_pool("lp_pool3d", 3, input, norm_type, kernel_size, stride, ceil_mode)


def _lp_pool(
    name: str, axes: int, input: Any, power: float, kernel_size: Size, stride: Size | None, ceil_mode: bool
) -> Tensor:
    if not power:
        raise ArgumentError(f"{name}: norm_type must not be zero")
    (x, dtype), power = to_working_dtype(input), float(power)
    if abs(power) == inf:
        sign = 1 if power > 0 else -1
        peaks: Tensor = max_pool(name, axes, sign * abs(x), kernel_size, stride, 0, 1, ceil_mode)
        return (sign * peaks).astype(dtype)
    means = _avg_pool(name, axes, x**power, kernel_size, stride, 0, ceil_mode)
    sums = means * prod(as_sizes("kernel_size", kernel_size, axes))
    return where(sums == 0, 0, where(sums == 0, 1, sums) ** (1 / power)).astype(dtype)


def adaptive_avg_pool1d(input: Any, output_size: Size) -> Tensor:
    """`adaptive_avg_pool2d` for ``(batch, channels, length)``."""
    return _adaptive_avg_pool("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: OutputSize) -> Tensor:
    """Means of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""
    return _adaptive_avg_pool("adaptive_avg_pool2d", 2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool2d` for ``(batch, channels, depth, height, width)``."""
    return _adaptive_avg_pool("adaptive_avg_pool3d", 3, input, output_size)


def _adaptive_avg_pool(name: str, axes: int, input: Any, output_size: OutputSize) -> Tensor:
    x, dtype = to_working_dtype(input)
    return adaptive_means(x, adaptive_sizes(name, node_of(x), axes, output_size)).astype(dtype)


def adaptive_means(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """`x` with its last axes averaged to `sizes`."""
    axes = tuple(range(x.ndim - len(sizes), x.ndim))
    if set(sizes) == {1}:
        return x.mean(axes, keepdims=True)
    for axis, count in zip(axes, sizes, strict=True):
        width, uneven = divmod(x.shape[axis], count)
        if not uneven:
            x = Tensor(_window_sums(node_of(x), axis, width, width, count)) / width
            continue
        starts, stops = adaptive_bounds(x, axis, count)
        positions = starts + arange(width + 2)
        # An index outside the axis takes a zero. A matrix of weights would instead spread a NaN to all windows.
        windows = Tensor(apply(Take(axis), node_of(x), node_of(where(positions < stops, positions, -1))))
        x = windows.sum(axis + 1) / Tensor(along_axis(node_of((stops - starts)[:, 0], x.dtype), axis, x.ndim))
    return x


def _window_sums(x: Node, axis: int, width: int, step: int, count: int) -> Node:
    if width <= _MOST_SLICES or (width != step and count > 1):
        wide = cast(x, total_dtype(x.dtype, width))
        slices = (slice_axis(wide, axis, range(first, first + count * step, step)) for first in range(width))
        return cast(reduce(add, slices), x.dtype)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    windows = reshape(slice_axis(x, axis, range(count * width)), (*before, count, width, *after))
    return reshape(reductions.reduce("add", windows, (axis + 1,)), (*before, count, *after))
