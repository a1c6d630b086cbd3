"""Operators that reshape, slice, pad or join."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.errors import ShapeError
from locograd.onnx._registry import Context, Value, operator, scalar

_PAD_MODES: dict[str, Value] = {mode: mode for mode in ("edge", "reflect", "wrap")}

operator("Transpose")(lambda x, *, perm=None: np.transpose(x, perm))
operator("Concat")(lambda *parts, axis: np.concatenate(parts, axis))
operator("Squeeze", "axes")(lambda x, axes=None: np.squeeze(x, None if axes in (None, []) else _as_tuple(axes)))
operator("Unsqueeze", "axes")(lambda x, axes: np.expand_dims(x, _as_tuple(axes)))


def _as_tuple(numbers: int | list[int]) -> tuple[int, ...]:
    return tuple(np.ravel(numbers).tolist())


def slice_axis(x: Value, axis: int, part: slice) -> Value:
    return x[(*[slice(None)] * as_axis(axis, x.ndim), part)]


@operator("Reshape", "shape")
def reshape(x: Value, shape: list[int], *, allowzero: int = 0) -> Value:
    return x.reshape([length if length or allowzero else x.shape[axis] for axis, length in enumerate(shape)])


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Expand", "shape")
def expand(x: Value, shape: list[int], *, context: Context) -> Value:
    whole = np.broadcast_shapes(x.shape, _as_tuple(shape))
    return context.namespace_for(prod(whole)).broadcast_to(x, whole)


@operator("Tile", "repeats", since=6)
def tile(x: Value, repeats: list[int], *, context: Context) -> Value:
    return context.namespace_for(x.size * prod(repeats)).tile(x, repeats)


@operator("Slice", "starts ends axes steps")
def slice_(
    x: Value, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Value:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that element, and Python nothing.
        x = slice_axis(x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@operator("Split", "split")
def split(x: Value, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, context: Context) -> Value:
    count = len(context.outputs)
    sizes = split or [*equal_sizes(x.shape[axis], -(-x.shape[axis] // count)), *[0] * count][:count]
    return tuple(split_by_sizes(x, axis, sizes))


def equal_sizes(length: int, size: int) -> list[int]:
    return [min(size, length - start) for start in range(0, length, size or 1)]


def split_by_sizes(x: Value, axis: int, sizes: list[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ShapeError(f"parts of {sizes} do not make up axis {axis} of shape {x.shape}")
    return [slice_axis(x, axis, slice(*bounds)) for bounds in pairwise(accumulate(sizes, initial=0))]


@operator("Pad", "pads axes")
def pad(
    x: Value, pads: list[int], value: Value = None, axes: list[int] | None = None, *, mode: str = "constant"
) -> Value:
    half, fill = len(pads) // 2, np.reshape(value, ()) if value is not None and np.size(value) else 0
    for axis, before, after in zip(range(x.ndim) if axes is None else axes, pads[:half], pads[half:], strict=True):
        widths: Value = [(0, 0)] * x.ndim
        widths[axis] = (max(before, 0), max(after, 0))
        if mode == "constant":
            x = crop_axis(np.pad(x, widths, constant_values=fill), axis, before, after)
        else:
            x = np.pad(crop_axis(x, axis, before, after), widths, _PAD_MODES[mode])
    return x


def crop_axis(x: Value, axis: int, before: int, after: int) -> Value:
    """Applies negative widths of padding, which crop. Positive ones are ignored."""
    return slice_axis(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))


@operator("Trilu", "k")
def triangle(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    return (np.triu if upper else np.tril)(x, scalar(k or 0))


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    forms = {"DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3))}
    parts, order = forms[mode]
    blocks = np.transpose(x.reshape((batch, *parts, height, width)), order)
    return blocks.reshape((batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels), height, width = x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape((batch, channels, height, blocksize, width, blocksize))
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    return np.transpose(blocks, order).reshape((batch, channels * blocksize**2, height, width))
