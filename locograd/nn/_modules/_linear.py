"""The fully connected layers, and the identity."""

from collections.abc import Callable
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import check_choice
from locograd.nn._layer import Layer, uniform_parameter
from locograd.nn._module import Module

ACTIVATIONS: dict[str, Callable[[Any], Tensor]] = {"relu": functional.relu, "gelu": functional.gelu}


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """A fully connected layer: ``x @ weight.T + bias``, with a weight of shape ``(out_features, in_features)``.

    Unlike PyTorch's, it can apply an `activation`, "relu" or "gelu", to the result.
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
        check_choice("Linear: activation", activation, (None, *ACTIVATIONS))
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = uniform_parameter((out_features, in_features), in_features, dtype)
        self.bias = uniform_parameter((out_features,), in_features, dtype) if bias else None

    def forward(self, input: Any) -> Tensor:
        result = functional.linear(input, self.weight, self.bias)
        return result if self.activation is None else ACTIVATIONS[self.activation](result)


class Bilinear(Layer):
    """``x1 @ weight[k] @ x2 + bias[k]`` for each of `out_features` outputs ``k``."""

    def __init__(
        self, in1_features: int, in2_features: int, out_features: int, bias: bool = True, *, dtype: Any = None
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = uniform_parameter((out_features, in1_features, in2_features), in1_features, dtype)
        self.bias = uniform_parameter((out_features,), in1_features, dtype) if bias else None

    def forward(self, input1: Any, input2: Any) -> Tensor:
        return functional.bilinear(input1, input2, self.weight, self.bias)
