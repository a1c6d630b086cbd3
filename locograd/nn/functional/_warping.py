"""Sampling images and volumes at the points of a grid, as a spatial transformer or an optical flow does."""

from collections.abc import Sequence
from math import prod
from typing import Any

from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.elementwise import clip, floor, isnan, rint, where
from locograd._functions.manipulation import broadcast_arrays, broadcast_to, stack
from locograd._graph import apply
from locograd._ops.indexing.gather import TakeAlong
from locograd._ops.nn.resampling import cubic_weights
from locograd._ops.sources import iota
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes, check_choice, to_working_dtype

_SHIFTS = {"bilinear": (0, 1), "nearest": (0,), "bicubic": (-1, 0, 1, 2)}  # of the pixels that a point reads


def grid_sample(
    input: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """`input` interpolated at the points of `grid`. It is differentiable in both.

    Parameters
    ----------
    input : array_like
        ``(batch, channels, height, width)``, or a volume with a depth before the height.
    grid : array_like
        ``(batch, *output_size, 2)``, or 3 for a volume. A point is ``(x, y)`` or ``(x, y, z)``, where `x` runs along
        the width, from -1 to 1. NaN gives NaN.
    mode : {"bilinear", "nearest", "bicubic"}
        The last is only for images.
    padding_mode : {"zeros", "border", "reflection"}
    align_corners : bool, optional
        Whether -1 and 1 are the centres of the outermost pixels, rather than their outer edges.

    Examples
    --------
    >>> lg.nn.functional.grid_sample([[[[0.0, 2.0], [4.0, 6.0]]]], [[[[0.0, 0.0], [0.5, -0.5]]]]).tolist()
    [[[[3.0, 2.0]]]]
    """
    check_choice("grid_sample: mode", mode, _SHIFTS)
    check_choice("grid_sample: padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x, dtype = to_working_dtype(input)
    points, lengths = Tensor(node_of(grid, x.dtype)), x.shape[2:]
    if len(lengths) not in (2, 3) or points.ndim != x.ndim or (len(points), points.shape[-1]) != (len(x), len(lengths)):
        raise ShapeError(
            f"grid_sample: input {x.shape} and grid {points.shape} are not (batch, channels, *size) and "
            "(batch, *output_size, axes), for two or three axes"
        )
    if 0 in lengths:
        raise ShapeError(f"grid_sample: input {x.shape} has nothing to sample")
    if mode == "bicubic" and len(lengths) == 3:
        raise ArgumentError("grid_sample: mode 'bicubic' is only for images, not volumes")
    size, area = points.shape[1:-1], prod(lengths)
    pixels = x.reshape(*x.shape[:2], area)
    taps = []
    for axis, length in enumerate(lengths):
        at = points[..., -1 - axis].reshape(len(x), 1, prod(size))
        # The offset of a pixel outside makes the whole index negative, where a gather gives zero.
        taps.append(
            [
                (where((index >= 0) & (index < length), index, -area).astype(INT64) * prod(lengths[axis + 1 :]), weight)
                for index, weight in _taps(at, length, mode, padding_mode, bool(align_corners))
            ]
        )

    def blend(axis: int, start: Any) -> Tensor:
        if axis == len(lengths):
            indices = broadcast_to(start, (*x.shape[:2], prod(size)))
            return Tensor(apply(TakeAlong(2), pixels._node, indices._node))
        first, *others = (weight * blend(axis + 1, start + offset) for offset, weight in taps[axis])
        return sum(others, first)

    return blend(0, 0).reshape(*x.shape[:2], *size).astype(dtype)


def _taps(at: Tensor, length: int, mode: str, padding: str, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels along one axis that each point reads, as whole floats, and their weights."""
    at = (at + 1) * ((length - 1) / 2) if align_corners else ((at + 1) * length - 1) / 2
    if padding == "zeros":
        at = clip(at, -3, length + 2)
    elif mode != "bicubic":
        at = _inside(at, length, padding, align_corners)
    if mode == "nearest":
        return [(rint(at.detach()), where(isnan(at), at, 1))]
    lower = floor(at.detach())
    share = at - lower
    if mode == "bilinear":
        return [(lower, 1 - share), (lower + 1, share)]
    return [
        (
            lower + shift if padding == "zeros" else _inside(lower + shift, length, padding, align_corners),
            cubic_weights(shift, shift - share if shift > 0 else share - shift),
        )
        for shift in _SHIFTS[mode]
    ]


def _inside(at: Tensor, length: int, padding: str, align_corners: bool) -> Tensor:
    """The coordinates within the axis that have the same values. As in PyTorch, its very ends have no gradient."""
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        turned = abs(at - low) % (2 * span)
        at = where(turned < span, turned, 2 * span - turned) + low
    return where(at <= 0, 0, where(at >= length - 1, length - 1, at))


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid by which `grid_sample` applies the affine maps `theta`, for a result of shape `size`.

    `theta` is ``(batch, 2, 3)`` for images, and ``(batch, 3, 4)`` for volumes.
    """
    maps, dtype = to_working_dtype(theta)
    axes = len(size) - 2
    if axes not in (2, 3) or maps.shape != (size[0], axes, axes + 1):
        raise ShapeError(
            f"affine_grid: theta {maps.shape} and size {tuple(size)} are not (batch, 2, 3) and "
            "(batch, channels, height, width), nor (batch, 3, 4) and a size with a depth"
        )
    lengths = as_sizes("affine_grid: size", tuple(size)[2:], axes)
    coordinates = []
    for after, length in enumerate(reversed(lengths)):
        centres = (2 * Tensor(iota(length)) + (1 - length)).astype(maps.dtype)
        coordinates.append((centres / max(length - bool(align_corners), 1)).reshape(length, *[1] * after))
    points = stack(broadcast_arrays(*coordinates), -1).reshape(prod(lengths), axes)
    moved = points @ maps[..., :axes].mT + maps[:, None, :, axes]
    return moved.reshape(len(maps), *lengths, axes).astype(dtype)
