"""Convolution layers."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar

from locograd._base.errors import ArgumentError, ShapeError
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size, as_sizes, check_choice
from locograd.nn._layer import Layer, uniform_parameter


class _Convolution(Layer):
    """The options and parameters of a convolution of `_AXES` spatial axes, transposed or not."""

    _AXES: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, stride: Size, dilation: Size, groups: int
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            name = type(self).__name__
            raise ArgumentError(f"{name}: {groups} groups do not divide {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = as_sizes("kernel_size", kernel_size, self._AXES)
        self.stride, self.dilation = as_sizes("stride", stride, self._AXES), as_sizes("dilation", dilation, self._AXES)
        self.groups = groups

    def _make_parameters(self, rows: int, columns: int, bias: bool, dtype: Any) -> None:
        shape = (rows, columns // self.groups, *self.kernel_size)
        self.weight = uniform_parameter(shape, prod(shape[1:]), dtype)
        self.bias = uniform_parameter((self.out_channels,), prod(shape[1:]), dtype) if bias else None

    def _spans(self) -> list[int]:
        """How far the window's last tap is from its first, along each axis."""
        return [(size - 1) * gap for size, gap in zip(self.kernel_size, self.dilation, strict=True)]


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(self.stride) > 1):
            raise ArgumentError(f"padding {padding!r} is neither 'valid' nor, with a stride of 1, 'same'")
        self.padding = padding if isinstance(padding, str) else as_sizes("padding", padding, self._AXES, least=0)
        self.padding_mode = padding_mode
        self._make_parameters(out_channels, in_channels, bias, dtype)

    def forward(self, input: Any) -> Tensor:
        padding: Size | str = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            totals = self._spans() if isinstance(self.padding, str) else [2 * width for width in self.padding]
            widths = [width for total in reversed(totals) for width in (total // 2, total - total // 2)]
            input, padding = functional.pad(input, widths, self.padding_mode), 0
        return type(self)._function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution of ``(batch, channels, length)`` signals. See `Conv2d`."""

    _AXES, _function = 1, functional.conv1d


class Conv2d(_Conv):
    """A convolution of ``(batch, channels, height, width)`` images.

    `padding` may be "same" or "valid"; `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    _AXES, _function = 2, functional.conv2d


class Conv3d(_Conv):
    """A convolution of ``(batch, channels, depth, height, width)`` volumes. See `Conv2d`."""

    _AXES, _function = 3, functional.conv3d


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, groups)
        check_choice("the padding_mode of a transposed convolution", padding_mode, ("zeros",))
        self.padding = as_sizes("padding", padding, self._AXES, least=0)
        self.output_padding = as_sizes("output_padding", output_padding, self._AXES, least=0)
        self._make_parameters(in_channels, out_channels, bias, dtype)

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_for(input.shape, output_size)
        return type(self)._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )

    def _padding_for(self, shape: tuple[int, ...], output_size: Sequence[int]) -> tuple[int, ...]:
        wanted = as_sizes("output_size", tuple(output_size)[-self._AXES :], self._AXES)
        geometry = zip(shape[-self._AXES :], self.stride, self.padding, self._spans(), strict=True)
        least = tuple((length - 1) * step - 2 * width + reach + 1 for length, step, width, reach in geometry)
        extra = tuple(size - smallest for size, smallest in zip(wanted, least, strict=True))
        if not all(0 <= width < step for width, step in zip(extra, self.stride, strict=True)):
            raise ShapeError(f"output_size {wanted} is not {least}, or less than the stride {self.stride} above it")
        return extra


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution of ``(batch, channels, length)`` signals. See `ConvTranspose2d`."""

    _AXES, _function = 1, functional.conv_transpose1d


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution, which enlarges images by its stride. A call may give the `output_size`."""

    _AXES, _function = 2, functional.conv_transpose2d


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution of ``(batch, channels, depth, height, width)`` volumes. See `ConvTranspose2d`."""

    _AXES, _function = 3, functional.conv_transpose3d
