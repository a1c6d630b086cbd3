"""Pooling functions. An average over a window is taken one axis at a time."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import arange
from locograd._functions.elementwise import maximum, minimum, where
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import Take
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.movement.slicing import slice_axis, zero_pad
from locograd._ops.nn.pooling import max_pool
from locograd._ops.nn.sliding import Sliding
from locograd._ops.reductions import reduce as reductions
from locograd._ops.summation import total_dtype
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, apply_as_2d, as_images, as_pair, as_sizes, sliding_window, to_working_dtype

_MOST_SLICES = 8  # a wider window is summed by a reduction, where it can be


def _sliding(name: str, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Sliding:
    kernel = as_pair("kernel_size", kernel_size)
    sliding = sliding_window(kernel, kernel if stride is None else stride, padding, dilation)
    if any(2 * pad > size for pad, size in zip(sliding.padding, kernel, strict=True)):
        raise ArgumentError(f"{name}: padding {padding} is more than half of the window {kernel_size}")
    return sliding


def _as_2d_window(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Size, Size | None, Size]:
    return (
        (1, *as_sizes("kernel_size", kernel_size, 1)),
        None if stride is None else (1, *as_sizes("stride", stride, 1)),
        (0, *as_sizes("padding", padding, 1, least=0)),
    )


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window; the first of tied elements gets the gradient. There is no `return_indices`."""
    x, sliding = node_of(input), _sliding("max_pool2d", kernel_size, stride, padding, dilation)
    result = max_pool(as_images("max_pool2d", x), sliding, bool(ceil_mode))
    return Tensor(reshape(result, result.shape[-x.ndim :]))


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """`max_pool2d` for ``(batch, channels, length)``. Unlike PyTorch's, it has no `return_indices`."""
    window, gaps = _as_2d_window(kernel_size, stride, padding), (1, *as_sizes("dilation", dilation, 1))
    return apply_as_2d("max_pool1d", input, lambda x: max_pool2d(x, *window, gaps, ceil_mode))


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
    if divisor_override == 0:
        raise ArgumentError("avg_pool2d: divisor_override must not be zero")
    x, dtype = to_working_dtype(input)
    sliding = _sliding("avg_pool2d", kernel_size, stride, padding)
    counts = sliding.output_size("avg_pool2d", as_images("avg_pool2d", node_of(x)).shape, bool(ceil_mode))
    divisor: Tensor | int = 1
    for axis, count, kernel, step, before in zip(
        (x.ndim - 2, x.ndim - 1), counts, sliding.kernel, sliding.stride, sliding.padding, strict=True
    ):
        length, end = x.shape[axis], (count - 1) * step + kernel
        x = Tensor(_window_sums(_pad_axis(node_of(x), axis, before, end), axis, kernel, step, count))
        low, high = (0, length + 2 * before) if count_include_pad else (before, before + length)
        if low == 0 and end <= high:
            divisor = divisor * kernel
        else:
            starts = arange(count) * step
            widths = node_of(minimum(starts + kernel, high) - maximum(starts, low), x.dtype)
            divisor = divisor * Tensor(along_axis(widths, axis, x.ndim))
    return (x / (divisor if divisor_override is None else int(divisor_override))).astype(dtype)


def avg_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` for ``(batch, channels, length)``."""
    window = _as_2d_window(kernel_size, stride, padding)
    return apply_as_2d("avg_pool1d", input, lambda x: avg_pool2d(x, *window, ceil_mode, count_include_pad))


def adaptive_avg_pool2d(input: Any, output_size: int | Sequence[int | None]) -> Tensor:
    """Means of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""
    x, dtype = to_working_dtype(input)
    lengths = as_images("adaptive_avg_pool2d", node_of(x)).shape[2:]
    wanted: Any = output_size
    if isinstance(wanted, Sequence) and len(wanted) == 2:
        wanted = [length if size is None else size for size, length in zip(wanted, lengths, strict=True)]
    return adaptive_means(x, as_pair("output_size", wanted)).astype(dtype)


def adaptive_avg_pool1d(input: Any, output_size: Size) -> Tensor:
    """`adaptive_avg_pool2d` for ``(batch, channels, length)``."""
    size = (1, *as_sizes("output_size", output_size, 1))
    return apply_as_2d("adaptive_avg_pool1d", input, lambda x: adaptive_avg_pool2d(x, size))


def adaptive_means(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """`x` with its last axes averaged to `sizes`."""
    axes = tuple(range(x.ndim - len(sizes), x.ndim))
    if 0 in x.shape[axes[0] :]:
        raise ShapeError(f"adaptive pooling: input {x.shape} has nothing to average")
    if set(sizes) == {1}:
        return x.mean(axes, keepdims=True)
    for axis, count in zip(axes, sizes, strict=True):
        width, uneven = divmod(x.shape[axis], count)
        if not uneven:
            x = Tensor(_window_sums(node_of(x), axis, width, width, count)) / width
            continue
        edges = arange(count)[:, None] * x.shape[axis]
        starts, stops = edges // count, (edges + (x.shape[axis] + count - 1)) // count
        positions = starts + arange(width + 2)
        # An index outside the axis takes a zero. A matrix of weights would instead spread a NaN to all windows.
        windows = Tensor(apply(Take(axis), node_of(x), node_of(where(positions < stops, positions, -1))))
        x = windows.sum(axis + 1) / Tensor(along_axis(node_of((stops - starts)[:, 0], x.dtype), axis, x.ndim))
    return x


def _pad_axis(x: Node, axis: int, before: int, least: int) -> Node:
    """`x` with zeros `before` it, and after it up to a length of `least`."""
    chunks = list(x.spec.chunks[axis])
    chunks[0] += before
    chunks[-1] += max(least - sum(chunks), 0)
    return zero_pad(x, axis, range(before, before + x.shape[axis]), tuple(chunks))


def _window_sums(x: Node, axis: int, width: int, step: int, count: int) -> Node:
    if width <= _MOST_SLICES or (width != step and count > 1):
        wide = cast(x, total_dtype(x.dtype, width))
        slices = (slice_axis(wide, axis, range(first, first + count * step, step)) for first in range(width))
        return cast(reduce(add, slices), x.dtype)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    windows = reshape(slice_axis(x, axis, range(count * width)), (*before, count, width, *after))
    return reshape(reductions.reduce("add", windows, (axis + 1,)), (*before, count, *after))
