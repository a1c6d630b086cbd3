"""Layers that take patches of images, and that put them, or pooled maxima, back in their places."""

from collections.abc import Sequence
from typing import Any, ClassVar

from locograd._tensor.tensor import Tensor
from locograd.nn._arguments import Size
from locograd.nn._layer import Layer
from locograd.nn.functional._folding import fold, max_unpool, unfold


class Unfold(Layer):
    """Takes the patches of images; see `functional.unfold`."""

    def __init__(self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: Any) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Layer):
    """Adds up patches into images of `output_size`; see `functional.fold`."""

    def __init__(
        self, output_size: Size, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: Any) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class _MaxUnpool(Layer):
    _axes: ClassVar[int]

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding

    def forward(self, input: Any, indices: Any, output_size: Sequence[int] | None = None) -> Tensor:
        return max_unpool(self._axes, input, indices, self.kernel_size, self.stride, self.padding, output_size)


class MaxUnpool1d(_MaxUnpool):
    """Zeros, with the input at the `indices` that `MaxPool1d` returned."""

    _axes = 1


class MaxUnpool2d(_MaxUnpool):
    """Zeros, with the input at the `indices` that `MaxPool2d` returned."""

    _axes = 2


class MaxUnpool3d(_MaxUnpool):
    """Zeros, with the input at the `indices` that `MaxPool3d` returned."""

    _axes = 3
