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

    def forward(self, input: Any) -> Tensor:
        return functional.interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class PixelShuffle(Layer):
    """Enlarges images by `upscale_factor`, with pixels from that number squared of channels."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: Any) -> Tensor:
        return functional.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Layer):
    """The inverse of `PixelShuffle`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: Any) -> Tensor:
        return functional.pixel_unshuffle(input, self.downscale_factor)


class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> Tensor:
        first, last = as_axis(self.start_dim, input.ndim), as_axis(self.end_dim, input.ndim) + 1
        return reshape(input, (*input.shape[:first], prod(input.shape[first:last]), *input.shape[last:]))


class Unflatten(Layer):
    """Splits the axis `dim` into axes of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Any) -> Tensor:
        axis = as_axis(self.dim, input.ndim)
        return reshape(input, (*input.shape[:axis], *self.unflattened_size, *input.shape[axis + 1 :]))
