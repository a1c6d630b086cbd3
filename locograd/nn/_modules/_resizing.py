"""Layers that change their input's shape: upsampling, flattening and unflattening."""

from collections.abc import Sequence
from math import prod
from typing import Any

from locograd._base.chunks import as_axis
from locograd._functions.manipulation import reshape
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size
from locograd.nn._layer import Layer


class Upsample(Layer):
    """Resizes the axes after ``(batch, channels)`` to `size`, or by `scale_factor`; see `functional.interpolate`."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Any) -> Tensor:
        return functional.interpolate(
            x, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        first, last = as_axis(self.start_dim, x.ndim), as_axis(self.end_dim, x.ndim) + 1
        return reshape(x, (*x.shape[:first], prod(x.shape[first:last]), *x.shape[last:]))


class Unflatten(Layer):
    """Splits the axis `dim` into axes of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Any) -> Tensor:
        axis = as_axis(self.dim, x.ndim)
        return reshape(x, (*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :]))
