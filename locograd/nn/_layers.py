"""The basic layers. Each computes in its parameters' dtype, and starts from PyTorch's initial values' law."""

from collections.abc import Callable
from math import prod
from typing import Any

from locograd import random
from locograd._chunks import as_axis
from locograd._errors import ArgumentError
from locograd._functions.manipulation import reshape
from locograd._tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size, as_pair, one_of
from locograd.nn._module import Layer, Module, Parameter

_ACTIVATIONS: dict[str, Callable[[Any], Tensor]] = {"relu": functional.relu, "gelu": functional.gelu}


def initial(shape: tuple[int, ...], fan_in: int, dtype: Any = None) -> Parameter:
    """A weight or a bias, uniform within ``1 / sqrt(fan_in)`` of zero."""
    bound = fan_in**-0.5 if fan_in else 0.0
    return Parameter(random.uniform(-bound, bound, shape, dtype="float32", chunks=-1), dtype=dtype)


class Identity(Module):
    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Tensor:
        first, last = as_axis(self.start_dim, x.ndim), as_axis(self.end_dim, x.ndim) + 1
        return reshape(x, (*x.shape[:first], prod(x.shape[first:last]), *x.shape[last:]))


class Linear(Layer):
    """``x @ weight.T + bias``, with a weight of shape ``(out_features, in_features)``.

    An `activation`, "relu" or "gelu", is applied to the result.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: str | None = None,
        dtype: Any = None,
    ) -> None:
        one_of("Linear: activation", activation, (None, *_ACTIVATIONS))
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = initial((out_features, in_features), in_features, dtype)
        self.bias = initial((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        result = functional.linear(x, self.weight, self.bias)
        return result if self.activation is None else _ACTIVATIONS[self.activation](result)


class Conv2d(Module):
    """Convolution of ``(batch, channels, height, width)`` images. `padding` may be "same" or "valid"."""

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
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(f"Conv2d: {groups} groups do not divide {in_channels} and {out_channels} channels")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = as_pair("kernel_size", kernel_size), as_pair("stride", stride)
        self.padding = padding if isinstance(padding, str) else as_pair("padding", padding, least=0)
        self.dilation = as_pair("dilation", dilation)
        fan_in = in_channels // groups * prod(self.kernel_size)
        self.weight = initial((out_channels, in_channels // groups, *self.kernel_size), fan_in)
        self.bias = initial((out_channels,), fan_in) if bias else None

    def forward(self, x: Any) -> Tensor:
        return functional.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {self.kernel_size}, {self.stride}, {self.padding!r}"


class MaxPool2d(Module):
    """The maximum of each window. The stride defaults to the window's size."""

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

    def forward(self, x: Any) -> Tensor:
        return functional.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, {self.stride}"


class Dropout(Module):
    """While training, zeroes each element with probability `p` and scales the others up to make up for it."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        functional.dropout(0.0, p, training=False)  # checks `p` now
        self.p, self.inplace = p, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.dropout(x, self.p, self.training)

    def extra_repr(self) -> str:
        return f"p={self.p}"
