"""Pooling layers."""

from collections.abc import Sequence
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size
from locograd.nn._layer import Layer


class _MaxPool(Layer):
    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode


class MaxPool1d(_MaxPool):
    """`MaxPool2d` for ``(batch, channels, length)``. Unlike PyTorch's, it has no `return_indices`."""

    def forward(self, x: Any) -> Tensor:
        return functional.max_pool1d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class MaxPool2d(_MaxPool):
    """The maximum of each window of an image. There is no `return_indices`, so `ceil_mode` is keyword-only."""

    def forward(self, x: Any) -> Tensor:
        return functional.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)


class AvgPool1d(Layer):
    """`AvgPool2d` for ``(batch, channels, length)``."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def forward(self, x: Any) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return functional.avg_pool1d(x, *window, self.ceil_mode, self.count_include_pad)


class AvgPool2d(Layer):
    """The mean of each window of an image. The stride defaults to the window's size."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad
        self.divisor_override = divisor_override

    def forward(self, x: Any) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return functional.avg_pool2d(x, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AdaptiveAvgPool1d(Layer):
    """`AdaptiveAvgPool2d` for ``(batch, channels, length)``."""

    def __init__(self, output_size: Size) -> None:
        self.output_size = output_size

    def forward(self, x: Any) -> Tensor:
        return functional.adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(Layer):
    """Means of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size

    def forward(self, x: Any) -> Tensor:
        return functional.adaptive_avg_pool2d(x, self.output_size)
