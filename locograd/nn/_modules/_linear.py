"""The basic layers. Each computes in its parameters' dtype, and starts from PyTorch's initial values' law."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from locograd._base.chunks import as_axis
from locograd._functions.manipulation import reshape
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import check_choice, check_probability
from locograd.nn._layer import Layer, uniform_parameter
from locograd.nn._module import Module

_ACTIVATIONS: dict[str, Callable[[Any], Tensor]] = {"relu": functional.relu, "gelu": functional.gelu}


class Identity(Module):
    """Gives its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def forward(self, x: Any) -> Any:
        return x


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
        check_choice("Linear: activation", activation, (None, *_ACTIVATIONS))
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = uniform_parameter((out_features, in_features), in_features, dtype)
        self.bias = uniform_parameter((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Tensor:
        result = functional.linear(x, self.weight, self.bias)
        return result if self.activation is None else _ACTIVATIONS[self.activation](result)


class Dropout(Layer):
    """While training, zeroes each element with probability `p` and scales the others up to make up for it."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(f"{type(self).__name__}: p", p)
        self.p, self.inplace = p, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.dropout(x, self.p, self.training)


class Dropout2d(Dropout):
    """`Dropout` of whole channels of ``(batch, channels, ...)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.dropout2d(x, self.p, self.training)
