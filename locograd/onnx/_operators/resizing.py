"""Resize. ONNX has more ways to place the samples than `interpolate` has, so the client works out their weights."""

from collections.abc import Callable
from functools import reduce
from math import ceil

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import FLOAT32, FLOATS, accumulator
from locograd.onnx._registry import Value, operator
from locograd.onnx._types import Known

_ROUNDINGS: dict[str, Callable[[Known], Known]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _coordinates(mode: str, old: int, new: int, scale: float, region: tuple[float, float]) -> Known:
    """Where each position of the result lies in the input."""
    positions, exact, (start, end) = np.arange(new, dtype=float), old * scale, region
    centres = (positions + 0.5) / scale - 0.5
    fractions = positions / (new - 1) if new > 1 else None
    return {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / exact),
        "pytorch_half_pixel": centres if new > 1 else 0 * positions,
        "tf_half_pixel_for_nn": centres + 0.5,
        "asymmetric": positions / scale,
        "align_corners": 0 * positions if fractions is None else positions * (old - 1) / (new - 1),
        "tf_crop_and_resize": (start + (end - start) * (np.full(new, 0.5) if fractions is None else fractions))
        * (old - 1),
    }[mode]


def _filter(at: Known, mode: str, support: float, a: float) -> tuple[Known, Known]:
    """For each coordinate, the positions around it and their weights."""
    reach = ceil({"linear": 1, "cubic": 2}[mode] * support)
    taps = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(taps - at[:, None]) / support
    if mode == "linear":
        return taps, np.maximum(1 - d, 0)
    return taps, np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0))


@operator("Resize", "roi scales sizes", folds=False, since=11)
def resize(
    x: Value,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    axes = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds, crops = [x.shape[axis] for axis in axes], coordinate_transformation_mode == "tf_crop_and_resize"
    regions = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True)) if roi and crops else [(0.0, 1.0)] * len(axes)
    if sizes:
        scales = [new / old if old else 1 for new, old in zip(sizes, olds, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [{"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](scales)] * len(axes)
            sizes = [int(old * scales[0] + 0.5) for old in olds]
    else:
        scales = scales or []
        sizes = [int(np.float32(old) * np.float32(scale)) for old, scale in zip(olds, scales, strict=True)]

    wide = accumulator(x.dtype) if x.dtype in FLOATS else FLOAT32
    result = x if mode == "nearest" else x.astype(wide)
    outside: Value = np.zeros((), bool)
    for axis, old, new, scale, region in zip(axes, olds, sizes, scales, regions, strict=True):
        if new == old and scale == 1 and region == (0, 1):
            continue
        at = _coordinates(coordinate_transformation_mode, old, new, scale, region)
        along = (-1, *[1] * (x.ndim - axis - 1))
        if crops:
            outside = outside | ((at < 0) | (at > old - 1)).reshape(along)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](at.round(9))  # a quotient may just miss a whole number
            result = np.take(result, nearest.clip(0, old - 1).astype(int), axis)
            continue
        taps, weights = _filter(at, mode, max(1 / scale, 1) if antialias else 1, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < old))
        weights = (weights / weights.sum(1, keepdims=True)).astype(wide)
        columns = zip(taps.clip(0, old - 1).astype(int).T, weights.T, strict=True)
        result = reduce(np.add, (np.take(result, tap, axis) * weight.reshape(along) for tap, weight in columns))
    if outside.any():
        result = np.where(outside, extrapolation_value, result)
    return (result if x.dtype in FLOATS or mode == "nearest" else np.rint(result)).astype(x.dtype)
