"""Max pooling. Of tied elements, the first in row-major order gets the gradient."""

from math import prod
from typing import Any, overload

from locograd._functions.arranging.operands import positions_along
from locograd._functions.creation import arange
from locograd._functions.elementwise import minimum
from locograd._functions.gather import take_node
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import TakeAlong
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.nn import pooling
from locograd._ops.nn.sliding import Sliding
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, as_batch
from locograd.nn._windows import AxisWindow, OutputSize, adaptive_bounds, adaptive_sizes, pooling_windows

_ONE_PIXEL = AxisWindow(1, 1, 0, 1, 1)


def max_pool1d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` for ``(batch, channels, length)``."""
    return max_pool("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@overload
def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = ...,
    padding: Size = ...,
    dilation: Size = ...,
    ceil_mode: bool = ...,
) -> Tensor: ...
@overload
def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = ...,
    padding: Size = ...,
    dilation: Size = ...,
    ceil_mode: bool = ...,
    return_indices: bool = ...,
) -> Any: ...
def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window; the first of tied elements gets the gradient.

    With `return_indices`, it also gives where each maximum lies in its flattened image.
    """
    return max_pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` for ``(batch, channels, depth, height, width)``."""
    return max_pool("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool(
    name: str,
    axes: int,
    input: Any,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
    return_indices: bool = False,
) -> Any:
    """Max pooling of the last `axes` axes."""
    x, ceil_mode = node_of(input), bool(ceil_mode)
    windows = pooling_windows(name, x, axes, kernel_size, stride, padding, dilation, ceil_mode)
    batch = as_batch(name, x, axes)
    shape = (*x.shape[:-axes], *(window.stops for window in windows))

    if axes == 1:
        batch, windows = reshape(batch, (*batch.shape[:2], 1, batch.shape[2])), [_ONE_PIXEL, *windows]
    passes = [windows]
    if axes == 3 and prod(window.kernel for window in windows) > pooling.MOST_TAPS:  # each plane, and then the depth
        passes = [[_ONE_PIXEL, *windows[1:]], [windows[0], _ONE_PIXEL, _ONE_PIXEL]]
    pooled = batch
    for some in passes:
        pooled = pooling.max_pool(pooled, _sliding(some), ceil_mode)
    values = Tensor(reshape(pooled, shape))
    return (values, _flat_indices(batch, _sliding(windows), ceil_mode).reshape(shape)) if return_indices else values


def _sliding(windows: list[AxisWindow]) -> Sliding:
    return Sliding(*zip(*(window[:4] for window in windows), strict=True))


def _flat_indices(images: Node, sliding: Sliding, ceil_mode: bool) -> Tensor:
    winners = Tensor(apply(pooling.PoolWinners(sliding, ceil_mode), images)).astype("int64")
    terms = []
    for axis, size in enumerate(sliding.kernel):
        taps = winners // prod(sliding.kernel[axis + 1 :]) % size
        corners = _positions(winners, 2 + axis) * sliding.stride[axis] - sliding.padding[axis]
        terms.append((corners + taps * sliding.dilation[axis]) * prod(images.shape[3 + axis :]))
    return sum(terms[1:], terms[0])


def adaptive_max_pool1d(input: Any, output_size: Size, return_indices: bool = False) -> Any:
    """`adaptive_max_pool2d` for ``(batch, channels, length)``."""
    return _adaptive_max_pool("adaptive_max_pool1d", 1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool2d` of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""
    return _adaptive_max_pool("adaptive_max_pool2d", 2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`adaptive_max_pool2d` for ``(batch, channels, depth, height, width)``."""
    return _adaptive_max_pool("adaptive_max_pool3d", 3, input, output_size, return_indices)


def _adaptive_max_pool(name: str, axes: int, input: Any, output_size: OutputSize, return_indices: bool) -> Any:
    x = Tensor(node_of(input))
    sizes = adaptive_sizes(name, node_of(x), axes, output_size)
    indices, step = None, 1
    for axis in reversed(range(x.ndim - axes, x.ndim)):
        length, count = x.shape[axis], sizes[axis - x.ndim]
        if count == 1:
            chosen = x.argmax(axis, keepdims=True)
        else:
            starts, stops = adaptive_bounds(x, axis, count)
            widest = length // count + 2 * bool(length % count)
            windows = Tensor(take_node(node_of(x), node_of(minimum(starts + arange(widest), stops - 1)), axis))
            chosen = windows.argmax(axis + 1) + Tensor(along_axis(node_of(starts[:, 0]), axis, x.ndim))
        x = _take_along(x, chosen, axis)
        indices = chosen if indices is None else _take_along(indices, chosen, axis) + chosen * step
        step *= length
    return (x, indices) if return_indices else x


def _positions(x: Tensor, axis: int) -> Tensor:
    return Tensor(along_axis(node_of(positions_along(x, axis)), axis, x.ndim))


def _take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return Tensor(apply(TakeAlong(axis), node_of(x), node_of(indices)))
