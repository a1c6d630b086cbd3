"""Windows that slide along spatial axes, for the layers that work one axis at a time."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import arange
from locograd._graph import Node
from locograd._ops.layout import rechunk_axis
from locograd._ops.movement.slicing import slice_axis, zero_pad
from locograd._ops.nn.sliding import window_count
from locograd._tensor.tensor import Tensor
from locograd.nn._arguments import Size, as_batch, as_sizes

OutputSize: TypeAlias = int | Sequence[int | None]


class AxisWindow(NamedTuple):
    """A window along one axis, where it has so many `stops`."""

    kernel: int
    stride: int
    padding: int
    dilation: int
    stops: int


def pooling_windows(
    name: str,
    x: Node,
    axes: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
) -> list[AxisWindow]:
    """The checked window of a pooling function, along each of the last `axes` axes of `x`."""
    kernels, gaps = as_sizes("kernel_size", kernel_size, axes), as_sizes("dilation", dilation, axes)
    steps = kernels if stride is None else as_sizes("stride", stride, axes)
    windows = []
    for length, kernel, step, width, gap in zip(
        as_batch(name, x, axes).shape[2:], kernels, steps, as_sizes("padding", padding, axes, 0), gaps, strict=True
    ):
        if 2 * width > kernel:
            raise ArgumentError(f"{name}: padding {padding} is more than half of the window {kernel_size}")
        extent = (kernel - 1) * gap + 1
        if (count := window_count(length, extent, step, width, bool(ceil_mode))) < 1:
            raise ShapeError(f"{name}: a window of {extent} does not fit shape {x.shape} with padding {padding}")
        windows.append(AxisWindow(kernel, step, width, gap, count))
    return windows


def adaptive_sizes(name: str, x: Node, axes: int, output_size: OutputSize) -> tuple[int, ...]:
    """The checked `output_size` of adaptive pooling, in which None keeps an axis as it is."""
    if 0 in (lengths := as_batch(name, x, axes).shape[2:]):
        raise ShapeError(f"{name}: input {x.shape} has nothing to pool")
    wanted: Any = output_size
    if isinstance(wanted, Sequence) and len(wanted) == axes:
        wanted = [length if size is None else size for size, length in zip(wanted, lengths, strict=True)]
    return as_sizes("output_size", wanted, axes)


def adaptive_bounds(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Where each of `count` adaptive windows starts and stops, as columns that are chunked like the axis."""
    length = x.shape[axis]
    cuts = sorted({0, *(stop * count // length for stop in accumulate(x.chunks[axis]))})
    edges = arange(count, chunks=(tuple(stop - start for start, stop in pairwise(cuts)),))[:, None] * length
    return edges // count, (edges + (length + count - 1)) // count


def window_taps(x: Node, axis: int, kernel: int, stride: int, dilation: int, count: int) -> list[Node]:
    """For each position in a window that slides along `axis`, what it sees at its `count` stops, chunked alike."""
    taps = [
        slice_axis(x, axis, range(first, first + count * stride, stride))
        for first in range(0, kernel * dilation, dilation)
    ]
    return [rechunk_axis(tap, axis, taps[kernel // 2].spec.chunks[axis]) for tap in taps]


def pad_axis(x: Node, axis: int, before: int, least: int) -> Node:
    """`x` with zeros `before` it, and after it up to a length of `least`."""
    chunks = list(x.spec.chunks[axis])
    chunks[0] += before
    chunks[-1] += max(least - sum(chunks), 0)
    return zero_pad(x, axis, range(before, before + x.shape[axis]), tuple(chunks))
