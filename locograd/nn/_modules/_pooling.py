"""Pooling layers."""

from collections.abc import Callable
from typing import Any, ClassVar

from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size
from locograd.nn._layer import Layer
from locograd.nn._windows import OutputSize


class _MaxPool(Layer):
    _function: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return type(self)._function(input, *window, self.ceil_mode, self.return_indices)


class MaxPool1d(_MaxPool):
    """`MaxPool2d` for ``(batch, channels, length)``."""

    _function = functional.max_pool1d


class MaxPool2d(_MaxPool):
    """The maximum of each window of an image; with `return_indices`, also where it lies in the flattened image."""

    _function = functional.max_pool2d


class MaxPool3d(_MaxPool):
    """`MaxPool2d` for ``(batch, channels, depth, height, width)``."""

    _function = functional.max_pool3d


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

    def forward(self, input: Any) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return functional.avg_pool1d(input, *window, self.ceil_mode, self.count_include_pad)


class _AvgPool(Layer):
    _function: ClassVar[Callable[..., Tensor]]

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

    def forward(self, input: Any) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding)
        return type(self)._function(input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPool):
    """The mean of each window of an image. The stride defaults to the window's size."""

    _function = functional.avg_pool2d


class AvgPool3d(_AvgPool):
    """`AvgPool2d` for ``(batch, channels, depth, height, width)``."""

    _function = functional.avg_pool3d


class _LPPool(Layer):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
    ) -> None:
        self.norm_type, self.kernel_size, self.stride, self.ceil_mode = norm_type, kernel_size, stride, ceil_mode

    def forward(self, input: Any) -> Tensor:
        return type(self)._function(input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class LPPool1d(_LPPool):
    """`LPPool2d` for ``(batch, channels, length)``."""

    _function = functional.lp_pool1d


class LPPool2d(_LPPool):
    """``sum(x ** norm_type) ** (1 / norm_type)`` of each window of an image."""

    _function = functional.lp_pool2d


class LPPool3d(_LPPool):
    """`LPPool2d` for ``(batch, channels, depth, height, width)``."""

    _function = functional.lp_pool3d


class _AdaptiveAvgPool(Layer):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Any) -> Tensor:
        return type(self)._function(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` for ``(batch, channels, length)``."""

    _function = functional.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Means of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""

    _function = functional.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` for ``(batch, channels, depth, height, width)``."""

    _function = functional.adaptive_avg_pool3d


class _AdaptiveMaxPool(Layer):
    _function: ClassVar[Callable[..., Any]]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Any:
        return type(self)._function(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`AdaptiveMaxPool2d` for ``(batch, channels, length)``."""

    _function = functional.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`MaxPool2d` of windows that are chosen to give `output_size`, in which None keeps an axis as it is."""

    _function = functional.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`AdaptiveMaxPool2d` for ``(batch, channels, depth, height, width)``."""

    _function = functional.adaptive_max_pool3d
