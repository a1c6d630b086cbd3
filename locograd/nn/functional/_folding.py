"""Taking patches of images, and putting them, or pooled maxima, back in their places."""

from collections.abc import Sequence
from math import prod
from typing import Any

from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.operands import as_integers
from locograd._functions.creation import zeros
from locograd._functions.numerics.scatter import Scatter
from locograd._functions.padding import pad
from locograd._graph import apply
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.nn.sliding import window_count
from locograd._ops.sources import iota
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, as_batch, as_pair, as_sizes, to_working_dtype


def _patch_positions(
    name: str, lengths: Sequence[int], kernel_size: Size, dilation: Size, padding: Size, stride: Size
) -> tuple[Tensor, tuple[int, int]]:
    """For each pixel of the kernel and each place, the position in the flattened, padded image; and the padding."""
    kernel, gaps = as_pair(f"{name}: kernel_size", kernel_size), as_pair(f"{name}: dilation", dilation)
    margins, steps = as_pair(f"{name}: padding", padding, 0), as_pair(f"{name}: stride", stride)
    positions = []
    for length, size, gap, margin, step in zip(lengths, kernel, gaps, margins, steps, strict=True):
        if (count := window_count(length, gap * (size - 1) + 1, step, margin)) < 1:
            raise ShapeError(f"{name}: a kernel of {kernel} has 0 places in {tuple(lengths)}")
        positions.append(Tensor(iota(size))[:, None] * gap + Tensor(iota(count)) * step)
    rows, columns = positions
    flat = rows[:, None, :, None] * (lengths[1] + 2 * margins[1]) + columns[:, None, :]
    return flat.reshape(prod(kernel), -1), margins


def unfold(input: Any, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> Tensor:
    """The patches of images, as ``(batch, channels * kernel pixels, places)``. The batch is optional."""
    x = Tensor(node_of(input))
    lengths, leading = as_batch("unfold", x._node, 2).shape[2:], x.shape[:-3]
    indices, (top, left) = _patch_positions("unfold", lengths, kernel_size, dilation, padding, stride)
    padded = pad(x, [(0, 0)] * (x.ndim - 2) + [(top, top), (left, left)])
    flat = padded.reshape(*x.shape[:-2], prod(padded.shape[-2:]))
    patches = Tensor(apply(Take(x.ndim - 2), flat._node, indices._node))
    return patches.reshape(*leading, x.shape[-3] * len(indices), indices.shape[1])


def fold(
    input: Any, output_size: Size, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """Add up patches, ``(batch, channels * kernel pixels, places)``, into images. The batch is optional."""
    (x, dtype), lengths = to_working_dtype(input), as_pair("fold: output_size", output_size)
    indices, (top, left) = _patch_positions("fold", lengths, kernel_size, dilation, padding, stride)
    pixels, places = indices.shape
    if x.ndim not in (2, 3) or x.shape[-2] % pixels or x.shape[-1] != places:
        raise ShapeError(
            f"fold: input {x.shape} is not (batch, channels * {pixels}, {places}), for a kernel of {kernel_size} "
            f"that has {places} places in {lengths}"
        )
    height, width = lengths[0] + 2 * top, lengths[1] + 2 * left
    patches = x.reshape(*x.shape[:-2], x.shape[-2] // pixels, pixels, places)
    sums = Tensor(apply(ScatterAdd(x.ndim - 1, (height * width,)), patches._node, indices._node))
    return sums.reshape(*sums.shape[:-1], height, width)[..., top : height - top, left : width - left].astype(dtype)


def max_unpool(
    axes: int, input: Any, indices: Any, kernel_size: Size, stride: Size | None, padding: Size, output_size: Any
) -> Tensor:
    name = f"max_unpool{axes}d"
    (x, dtype), ids = to_working_dtype(input), as_integers(name, indices)
    pooled, leading = as_batch(name, x._node, axes).shape[2:], x.shape[:-axes]
    if ids.shape != x.shape:
        raise ShapeError(f"{name}: indices of shape {ids.shape} do not fit an input of shape {x.shape}")
    kernel = as_sizes(f"{name}: kernel_size", kernel_size, axes)
    steps = kernel if stride is None else as_sizes(f"{name}: stride", stride, axes)
    windows = zip(pooled, kernel, steps, as_sizes(f"{name}: padding", padding, axes, 0), strict=True)
    usual = tuple((count - 1) * step + size - 2 * margin for count, size, step, margin in windows)
    lengths = as_sizes(f"{name}: output_size", usual if output_size is None else tuple(output_size)[-axes:], axes)
    if any(abs(length - near) >= step for length, near, step in zip(lengths, usual, steps, strict=True)):
        raise ArgumentError(f"{name}: output_size {lengths} must be within less than a stride, {steps}, of {usual}")
    x, ids = (t.reshape(*leading, prod(pooled)) for t in (x, ids))
    scatter = Scatter(zeros((*leading, prod(lengths)), x.dtype, chunks=(*x.chunks[:-1], -1)), x.ndim - 1, ids)
    # Overlapping windows may name one place twice, and then the last counts.
    return scatter.lasts(*scatter.in_order(x)).reshape(*leading, *lengths).astype(dtype)


def max_unpool1d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with `input` at the `indices` that `max_pool1d` returned."""
    return max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with `input` at the `indices` that `max_pool2d` returned."""
    return max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Any,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with `input` at the `indices` that `max_pool3d` returned."""
    return max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
