"""Pooling operators. They allow more than `nn`'s layers: any number of axes, uneven padding, dilated averages."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from locograd._base.dtypes import FLOATS, accumulator
from locograd.nn import functional
from locograd.onnx._operators.reductions import extreme, norm, powers, root
from locograd.onnx._operators.windows import Axis, geometry, windows
from locograd.onnx._registry import Context, Value, operator


def _spatial(x: Value) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


operator("GlobalAveragePool")(lambda x: x.mean(_spatial(x), keepdims=True))
operator("GlobalMaxPool")(lambda x: x.max(_spatial(x), keepdims=True))
operator("GlobalLpPool")(lambda x, *, p=2: norm(x, p, axis=_spatial(x), keepdims=True).astype(x.dtype))


def _fits_pool2d(x: Value, axes: Sequence[Axis]) -> bool:
    return (
        x.ndim == 4 and x.dtype in FLOATS and all(0 <= axis.before == axis.after <= axis.kernel // 2 for axis in axes)
    )


@operator("MaxPool", folds=False, passes_to=geometry)
def max_pool(
    x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, storage_order: int = 0, context: Context, **window: Any
) -> Value:
    axes = geometry(x.shape[2:], kernel_shape, **window)
    if _fits_pool2d(x, axes) and not context.wants(1):
        strides, padding = [axis.stride for axis in axes], [axis.before for axis in axes]
        return functional.max_pool2d(x, kernel_shape, strides, padding, [a.dilation for a in axes], bool(ceil_mode))
    seen = windows(x, axes, ceil_mode, extreme(x.dtype, highest=False))
    seen = seen.reshape((*seen.shape[: x.ndim], prod(kernel_shape)))
    winners = np.argmax(seen, -1)
    maxima = np.take_along_axis(seen, winners[..., None], -1).squeeze(-1)
    if not context.wants(1):
        return maxima
    indices: Value = np.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
    for number, axis in list(enumerate(axes))[:: -1 if storage_order else 1]:
        tap = winners // prod(kernel_shape[number + 1 :]) % axis.kernel
        starts = axis.taps(ceil_mode)[:, 0].reshape(-1, *[1] * (len(axes) - number - 1))
        indices = indices * axis.length + starts + tap * axis.dilation
    return maxima, indices


def _sums(x: Value, axes: Sequence[Axis], ceil_mode: int) -> Value:
    return windows(x.astype(accumulator(x.dtype)), axes, ceil_mode, 0).sum(tuple(range(-len(axes), 0)))


@operator("AveragePool", folds=False, passes_to=geometry)
def average_pool(
    x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Value:
    axes = geometry(x.shape[2:], kernel_shape, **window)
    if _fits_pool2d(x, axes) and all(axis.dilation == 1 for axis in axes):
        strides, padding = [axis.stride for axis in axes], [axis.before for axis in axes]
        return functional.avg_pool2d(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))
    counts = []
    for axis in axes:
        low, high = (-axis.before, axis.length + axis.after) if count_include_pad else (0, axis.length)
        counts.append(((low <= axis.taps(ceil_mode)) & (axis.taps(ceil_mode) < high)).sum(1))
    sums = _sums(x, axes, ceil_mode)
    return (sums / reduce(np.multiply.outer, counts).astype(sums.dtype)).astype(x.dtype)


@operator("LpPool", folds=False, passes_to=geometry)
def norm_pool(x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, p: int = 2, **window: Any) -> Value:
    axes = geometry(x.shape[2:], kernel_shape, **window)
    return root(_sums(powers(x, p), axes, ceil_mode), p).astype(x.dtype)
