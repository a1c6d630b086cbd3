"""Convolutions and their transposes, all by way of the 2-d ones.

A signal is an image that is one pixel high. A volume is a batch of planes, with the window's depth among the channels.
"""

from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._graph import Node, apply
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.movement.slicing import concatenate, slice_axis, zero_pad
from locograd._ops.nn.convolution import ConvInputGrad, Convolve
from locograd._ops.nn.sliding import window_count
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, apply_as_2d, as_batch, as_pair, as_sizes, sliding_window
from locograd.nn._windows import map_planes, pad_axis, window_taps


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve ``(batch, in, height, width)`` images with a weight of shape ``(out, in / groups, height, width)``."""
    kernels = node_of(weight)
    x = node_of(input, kernels.dtype)
    if kernels.ndim != 4 or groups < 1 or kernels.shape[0] % groups:
        raise ShapeError(f"conv2d: weight {kernels.shape} is not (out, in / groups, height, width) for {groups} groups")
    zeros = 0 if isinstance(padding, str) else padding
    sliding = sliding_window((kernels.shape[2], kernels.shape[3]), stride, zeros, dilation)
    if padding == "same" and sliding.stride == (1, 1):
        sliding = replace(sliding, padding=(sliding.extent(0) // 2, sliding.extent(1) // 2))
    elif isinstance(padding, str) and padding != "valid":
        raise ArgumentError(f"conv2d: padding {padding!r} is neither 'valid' nor, with a stride of 1, 'same'")

    wide = accumulator(x.dtype)
    result = apply(Convolve(sliding, groups), cast(as_batch("conv2d", x, 2), wide), cast(kernels, wide))
    if padding == "same":  # a window of even size has one more zero after the image than before it
        for axis in (2, 3):
            result = slice_axis(result, axis, range(result.shape[axis])[-x.shape[axis - 4] :])
    return _add_bias("conv2d", result, bias, x)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose (adjoint) of `conv2d`, with a weight of shape ``(in, out / groups, height, width)``."""
    name, kernels = "conv_transpose2d", node_of(weight)
    x = node_of(input, kernels.dtype)
    images = as_batch(name, x, 2)
    if kernels.ndim != 4 or groups < 1 or kernels.shape[0] % groups:
        raise ShapeError(f"{name}: weight {kernels.shape} is not (in, out / groups, height, width) for {groups} groups")
    if images.shape[1] != kernels.shape[0]:
        raise ShapeError(
            f"{name}: input {x.shape} and weight {kernels.shape} disagree on the input's channels: "
            f"{images.shape[1]} != {kernels.shape[0]}"
        )
    sliding = sliding_window((kernels.shape[2], kernels.shape[3]), stride, padding, dilation)
    size = []
    for axis, extra in enumerate(as_pair("output_padding", output_padding, least=0)):
        length, step = images.shape[2 + axis], sliding.stride[axis]
        if extra >= max(step, sliding.dilation[axis]):
            raise ArgumentError(f"{name}: output_padding {output_padding} is not below the stride or the dilation")
        size.append((length - 1) * step - 2 * sliding.padding[axis] + sliding.extent(axis) + extra)
        # The convolution that this is the adjoint of would give more positions, which count as zeros.
        *chunks, last = images.spec.chunks[2 + axis]
        images = zero_pad(images, 2 + axis, range(length), (*chunks, last + extra // step))
    if min(size) < 1:
        raise ShapeError(f"{name}: padding {padding} leaves nothing of the result for input {x.shape}")
    wide = accumulator(x.dtype)
    result = apply(ConvInputGrad(sliding, groups, (size[0], size[1])), cast(images, wide), cast(kernels, wide))
    return _add_bias(name, result, bias, x)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve ``(batch, in, length)`` signals with a weight of shape ``(out, in / groups, length)``."""
    around = padding if isinstance(padding, str) else (0, *as_sizes("padding", padding, 1, least=0))
    steps, gaps = (1, *as_sizes("stride", stride, 1)), (1, *as_sizes("dilation", dilation, 1))
    kernels = _as_2d_weight("conv1d", weight)
    return apply_as_2d("conv1d", input, lambda x: conv2d(x, kernels, bias, steps, around, gaps, groups))


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose (adjoint) of `conv1d`, with a weight of shape ``(in, out / groups, length)``."""
    around, extra = (0, *as_sizes("padding", padding, 1, 0)), (0, *as_sizes("output_padding", output_padding, 1, 0))
    steps, gaps = (1, *as_sizes("stride", stride, 1)), (1, *as_sizes("dilation", dilation, 1))
    kernels = _as_2d_weight("conv_transpose1d", weight)
    return apply_as_2d(
        "conv_transpose1d", input, lambda x: conv_transpose2d(x, kernels, bias, steps, around, extra, groups, gaps)
    )


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` for ``(batch, in, depth, height, width)``, with a weight of ``(out, in / groups, ...)``."""
    name, kernels = "conv3d", node_of(weight)
    x = node_of(input, kernels.dtype)
    volumes = as_batch(name, x, 3)
    _check_3d_weight(name, kernels, x, groups, transposed=False)
    (step, *steps), (gap, *gaps) = as_sizes("stride", stride, 3), as_sizes("dilation", dilation, 3)
    (batch, channels, length, *plane), size = volumes.shape, kernels.shape[2]
    extent = (size - 1) * gap + 1
    around: Size | str
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or max(step, *steps) > 1):
            raise ArgumentError(f"{name}: padding {padding!r} is neither 'valid' nor, with a stride of 1, 'same'")
        around = padding
        before, count = ((extent - 1) // 2, length) if padding == "same" else (0, window_count(length, extent, step, 0))
    else:
        before, *around = as_sizes("padding", padding, 3, least=0)
        count = window_count(length, extent, step, before)
    if count < 1:
        raise ShapeError(f"{name}: a window of depth {extent} does not fit shape {x.shape} with padding {padding!r}")

    taps = window_taps(pad_axis(volumes, 2, before, (count - 1) * step + extent), 2, size, step, gap, count)
    windows = concatenate([reshape(tap, (batch, channels, 1, count, *plane)) for tap in taps], 2, (size,))
    flat = Tensor(reshape(kernels, (kernels.shape[0], kernels.shape[1] * size, *kernels.shape[3:])))
    result = map_planes(
        name,
        lambda images: node_of(conv2d(Tensor(images), flat, bias, steps, around, gaps, groups)),
        reshape(windows, (batch, channels * size, count, *plane)),
    )
    return Tensor(reshape(result, result.shape[-x.ndim :]))


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose (adjoint) of `conv3d`, with a weight of shape ``(in, out / groups, depth, height, width)``."""
    name, kernels = "conv_transpose3d", node_of(weight)
    x = node_of(input, kernels.dtype)
    volumes = as_batch(name, x, 3)
    _check_3d_weight(name, kernels, x, groups, transposed=True)
    (step, *steps), (gap, *gaps) = as_sizes("stride", stride, 3), as_sizes("dilation", dilation, 3)
    (cropped, *around), (extra, *extras) = (
        as_sizes("padding", padding, 3, 0),
        as_sizes("output_padding", output_padding, 3, 0),
    )
    if any(more >= max(*limits) for more, *limits in zip((extra, *extras), (step, *steps), (gap, *gaps), strict=True)):
        raise ArgumentError(f"{name}: output_padding {output_padding} is not below the stride or the dilation")
    inward, outward, size, *window = kernels.shape
    length = volumes.shape[2]
    total = (length - 1) * step + (size - 1) * gap + 1 + extra
    if total <= 2 * cropped or not length:
        raise ShapeError(f"{name}: padding {padding} leaves nothing of the result for input {x.shape}")

    wide = accumulator(x.dtype)
    flat = Tensor(cast(reshape(kernels, (inward, outward * size, *window)), wide))
    planes = map_planes(
        name,
        lambda images: node_of(conv_transpose2d(Tensor(images), flat, None, steps, around, extras, groups, gaps)),
        volumes,
    )
    edges = {min(stop * step, total) for stop in accumulate(planes.spec.chunks[2][:-1])}
    chunks = tuple(stop - start for start, stop in pairwise(sorted({0, *edges, total})))
    # Each position in the window has its own share of the channels, and adds it at its own depths.
    shares = (slice_axis(planes, 1, range(tap, planes.shape[1], size)) for tap in range(size))
    placed = (
        zero_pad(share, 2, range(tap * gap, tap * gap + length * step, step), chunks)
        for tap, share in enumerate(shares)
    )
    return _add_bias(name, slice_axis(reduce(add, placed), 2, range(cropped, total - cropped)), bias, x)


def _check_3d_weight(name: str, kernels: Node, x: Node, groups: int, transposed: bool) -> None:
    if kernels.ndim != 5 or groups < 1 or kernels.shape[0] % groups:
        channels = "in, out" if transposed else "out, in"
        raise ShapeError(
            f"{name}: weight {kernels.shape} is not ({channels} / groups, depth, height, width) for {groups} groups"
        )
    if x.shape[-4] != (wanted := kernels.shape[0] if transposed else kernels.shape[1] * groups):
        raise ShapeError(
            f"{name}: input {x.shape} and weight {kernels.shape} disagree on the input's channels: "
            f"{x.shape[-4]} != {wanted}"
        )


def _as_2d_weight(name: str, weight: Any) -> Tensor:
    kernels = node_of(weight)
    if kernels.ndim != 3:
        raise ShapeError(f"{name}: weight {kernels.shape} does not have two axes of channels and one of length")
    return Tensor(reshape(kernels, (*kernels.shape[:2], 1, kernels.shape[2])))


def _add_bias(name: str, result: Node, bias: Any, x: Node) -> Tensor:
    """Add the bias, and give `result` the dtype and the number of axes of the input `x`."""
    if bias is not None:
        if (shifts := node_of(bias, result.dtype)).shape != result.shape[1:2]:
            raise ShapeError(f"{name}: bias {shifts.shape} does not fit the result's {result.shape[1]} channels")
        result = add(result, along_axis(shifts, 1, result.ndim))
    return Tensor(reshape(cast(result, x.dtype), result.shape[-x.ndim :]))
