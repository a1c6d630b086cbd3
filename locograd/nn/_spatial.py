"""Convolution and pooling of images."""

from dataclasses import replace
from typing import Any

from locograd._dtypes import accumulator
from locograd._errors import ArgumentError, ShapeError
from locograd._graph import Node, apply
from locograd._ops.convolution import Convolve
from locograd._ops.elementwise import add, cast
from locograd._ops.pooling import max_pool
from locograd._ops.shape import along_axis, reshape
from locograd._ops.slicing import sliced
from locograd._ops.sliding import Sliding
from locograd._tensor import Tensor, node_of
from locograd.nn._arguments import Size, as_pair


def _batched(name: str, x: Node) -> Node:
    if x.ndim not in (3, 4):
        raise ShapeError(f"{name}: input {x.shape} is not (batch, channels, height, width), with or without the batch")
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlation with a weight of shape ``(out, in / groups, height, width)``, in its dtype."""
    kernels = node_of(weight)
    x = node_of(input, kernels.dtype)
    if kernels.ndim != 4 or groups < 1 or kernels.shape[0] % groups:
        raise ShapeError(f"conv2d: weight {kernels.shape} is not (out, in / groups, height, width) for {groups} groups")
    sliding = Sliding(
        (kernels.shape[2], kernels.shape[3]),
        as_pair("stride", stride),
        (0, 0) if isinstance(padding, str) else as_pair("padding", padding, least=0),
        as_pair("dilation", dilation),
    )
    if padding == "same" and sliding.stride == (1, 1):
        sliding = replace(sliding, padding=(sliding.extent(0) // 2, sliding.extent(1) // 2))
    elif isinstance(padding, str) and padding != "valid":
        raise ArgumentError(f"conv2d: padding {padding!r} is neither 'valid' nor, with a stride of 1, 'same'")

    wide = accumulator(x.dtype)
    result = apply(Convolve(sliding, groups), cast(_batched("conv2d", x), wide), cast(kernels, wide))
    if padding == "same":  # a window of even size has one more zero after the image than before it
        for axis in (2, 3):
            result = sliced(result, axis, range(result.shape[axis])[-x.shape[axis - 4] :])
    if bias is not None:
        result = add(result, along_axis(node_of(bias, wide), 1, 4))
    return Tensor(reshape(cast(result, x.dtype), result.shape[-x.ndim :]))


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window. As in PyTorch, the first of tied elements gets the whole gradient."""
    x, kernel = node_of(input), as_pair("kernel_size", kernel_size)
    sliding = Sliding(
        kernel,
        kernel if stride is None else as_pair("stride", stride),
        as_pair("padding", padding, least=0),
        as_pair("dilation", dilation),
    )
    if any(2 * pad > size for pad, size in zip(sliding.padding, kernel, strict=True)):
        raise ArgumentError(f"max_pool2d: padding {padding} is more than half of the window {kernel_size}")
    result = max_pool(_batched("max_pool2d", x), sliding, bool(ceil_mode))
    return Tensor(reshape(result, result.shape[-x.ndim :]))
