"""Padding, interpolation and pixel shuffles of the last axes. Interpolation works one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from locograd._base.chunks import Edges, even_sizes, sizes_of
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import padding
from locograd._functions.gather import take_node
from locograd._functions.manipulation import moveaxis, stack
from locograd._functions.repeating import repeat
from locograd._graph import Node, apply
from locograd._ops.blocks import replace_at
from locograd._ops.movement.shape import along_axis
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.nn.resampling import Resample, Sampling
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import Size, as_sizes, check_choice, to_working_dtype
from locograd.nn.functional._pooling import adaptive_means

_NUMPY_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # and their numbers of axes
_MOST_PHASES = 8


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad by ``(before, after)`` on the last axis, then on the one before it, and so on. Negative widths crop.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    check_choice("pad: mode", mode, _NUMPY_MODES)
    x = node_of(input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(f"pad: {tuple(pad)} is not a pair of widths for each of some last axes of shape {x.shape}")
    if value and mode != "constant":
        raise ArgumentError(f"pad: mode {mode!r} takes no value")
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    options = {"constant_values": value} if value else {}

    def extend(x: Node) -> Node:
        return node_of(padding.pad(Tensor(x), np.maximum(widths, 0), _NUMPY_MODES[mode], **options))

    def crop(x: Node) -> Node:
        for axis, (before, after) in enumerate(widths):
            kept = range(max(-before, 0), x.shape[axis] + min(after, 0))
            if kept.start > kept.stop:
                raise ShapeError(f"pad: {tuple(pad)} crops more than there is of shape {np.shape(input)}")
            x = slice_axis(x, axis, kept)
        return x

    # As in PyTorch, only what is kept wraps around, whereas a mirror also shows what is cropped.
    return Tensor(extend(crop(x)) if mode == "circular" else crop(extend(x)))


def interpolate(
    input: Any,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the axes after ``(batch, channels)`` to `size`, or by `scale_factor`. There is no `antialias`.

    Parameters
    ----------
    input : Tensor
    size : int or sequence of int, optional
    scale_factor : float or sequence of float, optional
    mode : {"nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"}
    align_corners : bool, optional
        Whether the centres of the corner pixels stay in place, rather than their outer edges.
    recompute_scale_factor : bool, optional
        Use the ratio of the sizes, which are rounded down, rather than `scale_factor` itself.
    """
    check_choice("interpolate: mode", mode, ("nearest", "nearest-exact", *_SMOOTH_MODES, "area"))
    x = Tensor(node_of(input))
    axes = _SMOOTH_MODES.get(mode, max(x.ndim - 2, 1))
    if x.ndim != axes + 2 or 0 in x.shape[2:]:
        raise ShapeError(f"interpolate: mode {mode!r} needs a batch, channels and {axes} more axes, not {x.shape}")
    if align_corners is not None and mode not in _SMOOTH_MODES:
        raise ArgumentError(f"interpolate: mode {mode!r} takes no align_corners")
    sizes, steps = _sizes_and_steps(x.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode.startswith("nearest"):
        for axis in range(2, x.ndim):
            x = _nearest(x, axis, sizes[axis - 2], steps[axis - 2], 0.5 * (mode == "nearest-exact"))
        return x
    x, dtype = to_working_dtype(x)
    if mode == "area":
        return adaptive_means(x, sizes).astype(dtype)
    for axis in reversed(range(2, x.ndim)):
        x = _smooth(x, axis, sizes[axis - 2], steps[axis - 2], bool(align_corners), mode == "bicubic")
    return x.astype(dtype)


def _sizes_and_steps(
    lengths: tuple[int, ...], size: Size | None, scale_factor: float | Sequence[float] | None, recompute: bool
) -> tuple[tuple[int, ...], list[float]]:
    """The result's lengths, and the spacing of its pixels in those of the input."""
    if size is not None and scale_factor is None:
        sizes = as_sizes("size", size, len(lengths))
    elif size is None and scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
        sizes = tuple(math.floor(length * factor) for length, factor in zip(lengths, factors, strict=False))
        if len(factors) != len(lengths) or min(sizes) < 1:
            raise ShapeError(f"interpolate: scale_factor {scale_factor} gives no size for axes of lengths {lengths}")
        if not recompute:
            return sizes, [1 / factor for factor in factors]
    else:
        raise ArgumentError("interpolate: give either size or scale_factor")
    return sizes, [length / count for length, count in zip(lengths, sizes, strict=True)]


def _whole_factor(length: int, count: int, step: float) -> int | None:
    return count // length if count % length == 0 and step == length / count else None


def _take_clamped(x: Tensor, axis: int, positions: np.ndarray[Any, Any]) -> Tensor:
    return Tensor(take_node(node_of(x), positions.astype(INT64).clip(0, x.shape[axis] - 1), axis))


def _nearest(x: Tensor, axis: int, count: int, step: float, offset: float) -> Tensor:
    if factor := _whole_factor(x.shape[axis], count, step):
        return repeat(x, factor, axis)
    # In float32, a position that should be whole but is a rounding error short becomes whole.
    return _take_clamped(x, axis, np.floor(((np.arange(count) + offset) * step).astype("float32")))


def _smooth(x: Tensor, axis: int, count: int, step: float, align_corners: bool, cubic: bool) -> Tensor:
    length = x.shape[axis]
    factor = _whole_factor(length, count, step)
    if factor == 1 or (count == length and not cubic):
        return x
    spacing = (length - 1, max(count - 1, 1)) if align_corners else (length, count) if factor else (step, 1)
    sampling = Sampling(length, count, spacing, 0 if align_corners else 0.5, cubic)
    by_phases = factor if factor and factor <= _MOST_PHASES and not (align_corners or cubic) else 0
    if node_of(x).spec.splits(axis) and count <= _MOST_PHASES * length:
        chunks = _resized_chunks(node_of(x).spec.edges[axis], count)
        return Tensor(apply(Resample(axis, sampling, bool(by_phases), chunks), node_of(x)))
    if by_phases:
        return _linear_by_phases(x, axis, by_phases)
    terms = [
        _take_clamped(x, axis, neighbours) * Tensor(along_axis(node_of(weights, x.dtype), axis, x.ndim))
        for neighbours, weights in sampling.taps(np, np.arange(count))
    ]
    return sum(terms[1:], terms[0])


def _resized_chunks(edges: Edges, count: int) -> tuple[int, ...]:
    """In proportion to those between `edges`, but at most twice as long."""
    longest = 2 * max(sizes_of(edges))
    sizes = sizes_of(sorted({edge * count // edges[-1] for edge in edges}))
    return tuple(part for size in sizes for part in even_sizes(size, -(-size // longest)))


def _linear_by_phases(x: Tensor, axis: int, factor: int) -> Tensor:
    """Upsample by a whole `factor`. The weights then repeat, so slices will do, whose gradients need no scattering."""
    length = x.shape[axis]
    padded = node_of(padding.pad(x, {axis: 1}, "edge"))
    before, after = (Tensor(slice_axis(padded, axis, range(first, first + length))) for first in (0, 2))
    offsets = [(phase + 0.5) / factor - 0.5 for phase in range(factor)]
    phases = [x * (1 - abs(d)) + (before if d < 0 else after) * abs(d) if d else x for d in offsets]
    return stack(phases, axis + 1).reshape(replace_at(x.shape, axis, length * factor))


def pixel_shuffle(input: Any, upscale_factor: int) -> Tensor:
    """Rearrange ``(..., channels * r * r, height, width)`` as ``(..., channels, height * r, width * r)``."""
    x, (r,) = Tensor(node_of(input)), as_sizes("upscale_factor", upscale_factor, 1)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle: input {x.shape} is not images whose channels are a multiple of {r * r}")
    *batch, channels, height, width = x.shape
    blocks = moveaxis(x.reshape(*batch, channels // (r * r), r, r, height, width), (-4, -3), (-3, -1))
    return blocks.reshape(*batch, channels // (r * r), height * r, width * r)


def pixel_unshuffle(input: Any, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, (r,) = Tensor(node_of(input)), as_sizes("downscale_factor", downscale_factor, 1)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle: input {x.shape} is not images whose sides are multiples of {r}")
    *batch, channels, height, width = x.shape
    blocks = moveaxis(x.reshape(*batch, channels, height // r, r, width // r, r), (-3, -1), (-4, -3))
    return blocks.reshape(*batch, channels * r * r, height // r, width // r)
