"""Convolutions and their transposes. A signal is convolved as an image that is one pixel high."""

from dataclasses import replace
from typing import Any

from locograd._base.dtypes import accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._graph import Node, apply
from locograd._ops.math.elementwise import add, cast
from locograd._ops.movement.shape import along_axis, reshape
from locograd._ops.movement.slicing import slice_axis, zero_pad
from locograd._ops.nn.convolution import ConvInputGrad, Convolve
from locograd._ops.nn.sliding import SPATIAL, Sliding
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, apply_as_2d, as_batch, as_sizes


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
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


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
    return _convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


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
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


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
    return _convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _convolve(
    axes: int, input: Any, weight: Any, bias: Any, stride: Size, padding: Size | str, dilation: Size, groups: int
) -> Tensor:
    name, kernels = f"conv{axes}d", node_of(weight)
    x = node_of(input, kernels.dtype)
    _check_weight(name, kernels, axes, groups, "out, in")
    sliding = _sliding(kernels, stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same" and max(sliding.stride) == 1:
        sliding = replace(sliding, padding=tuple(sliding.extent(axis) // 2 for axis in range(axes)))
    elif isinstance(padding, str) and padding != "valid":
        raise ArgumentError(f"{name}: padding {padding!r} is neither 'valid' nor, with a stride of 1, 'same'")

    wide = accumulator(x.dtype)
    result = apply(Convolve(sliding, groups), cast(as_batch(name, x, axes), wide), cast(kernels, wide))
    if padding == "same":  # a window of even size has one more zero after the image than before it
        for axis, length in enumerate(x.shape[-axes:], 2):
            result = slice_axis(result, axis, range(result.shape[axis])[-length:])
    return _add_bias(name, result, bias, x)


def _convolve_transposed(
    axes: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Tensor:
    name, kernels = f"conv_transpose{axes}d", node_of(weight)
    x = node_of(input, kernels.dtype)
    images = as_batch(name, x, axes)
    _check_weight(name, kernels, axes, groups, "in, out")
    if images.shape[1] != kernels.shape[0]:
        raise ShapeError(
            f"{name}: input {x.shape} and weight {kernels.shape} disagree on the input's channels: "
            f"{images.shape[1]} != {kernels.shape[0]}"
        )
    sliding, size = _sliding(kernels, stride, padding, dilation), []
    for axis, extra in enumerate(as_sizes("output_padding", output_padding, axes, least=0)):
        length, step = images.shape[2 + axis], sliding.stride[axis]
        if extra >= max(step, sliding.dilation[axis]):
            raise ArgumentError(f"{name}: output_padding {output_padding} is not below the stride or the dilation")
        size.append((length - 1) * step - 2 * sliding.padding[axis] + sliding.extent(axis) + extra)
        # The convolution that this is the adjoint of would give more positions, which count as zeros.
        *chunks, last = images.spec.chunks[2 + axis]
        images = zero_pad(images, 2 + axis, range(length), (*chunks, last + extra // step))
    if min(size) < 1 or 0 in x.shape[-axes:]:
        raise ShapeError(f"{name}: padding {padding} leaves nothing of the result for input {x.shape}")
    wide = accumulator(x.dtype)
    result = apply(ConvInputGrad(sliding, groups, tuple(size)), cast(images, wide), cast(kernels, wide))
    return _add_bias(name, result, bias, x)


def _check_weight(name: str, kernels: Node, axes: int, groups: int, channels: str) -> None:
    if kernels.ndim != 2 + axes or groups < 1 or kernels.shape[0] % groups:
        window = ", ".join(SPATIAL[-axes:])
        raise ShapeError(f"{name}: weight {kernels.shape} is not ({channels} / groups, {window}) for {groups} groups")


def _sliding(kernels: Node, stride: Size, padding: Size, dilation: Size) -> Sliding:
    axes = kernels.ndim - 2
    steps, zeros = as_sizes("stride", stride, axes), as_sizes("padding", padding, axes, least=0)
    return Sliding(kernels.shape[2:], steps, zeros, as_sizes("dilation", dilation, axes))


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
