"""Activation functions as layers."""

from typing import Any

from locograd._functions.creation import full
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._layer import Layer
from locograd.nn._parameter import Parameter


class _TakesInplace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_TakesInplace):
    """The rectifier, ``max(x, 0)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.relu(x)


class ReLU6(_TakesInplace):
    """The rectifier with a ceiling, ``min(max(x, 0), 6)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.relu6(x)


class LeakyReLU(Layer):
    """A rectifier that multiplies negative values by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.leaky_relu(x, self.negative_slope)


class ELU(Layer):
    """The exponential linear unit: `x` where it is positive, else ``alpha * (exp(x) - 1)``."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.elu(x, self.alpha)


class GELU(Layer):
    """The Gaussian error linear unit: `x` times the Gaussian CDF at it. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        return functional.gelu(x, self.approximate)


class SiLU(_TakesInplace):
    """The sigmoid linear unit, or swish: ``x * sigmoid(x)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.silu(x)


class Mish(_TakesInplace):
    """The activation ``x * tanh(softplus(x))``."""

    def forward(self, x: Any) -> Tensor:
        return functional.mish(x)


class Sigmoid(Layer):
    """The logistic function, ``1 / (1 + exp(-x))``."""

    def forward(self, x: Any) -> Tensor:
        return functional.sigmoid(x)


class LogSigmoid(Layer):
    """The logarithm of the logistic function, without overflow."""

    def forward(self, x: Any) -> Tensor:
        return functional.logsigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, x: Any) -> Tensor:
        return functional.tanh(x)


class Softplus(Layer):
    """A smooth rectifier, ``log(1 + exp(beta * x)) / beta``; `x` itself where ``beta * x`` exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Any) -> Tensor:
        return functional.softplus(x, self.beta, self.threshold)


class Hardtanh(Layer):
    """Clamps its input to ``[min_val, max_val]``."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, x: Any) -> Tensor:
        return functional.hardtanh(x, self.min_val, self.max_val)


class Hardsigmoid(_TakesInplace):
    """A piecewise linear sigmoid, ``relu6(x + 3) / 6``."""

    def forward(self, x: Any) -> Tensor:
        return functional.hardsigmoid(x)


class Hardswish(_TakesInplace):
    """A piecewise `SiLU`, ``x * hardsigmoid(x)``."""

    def forward(self, x: Any) -> Tensor:
        return functional.hardswish(x)


class GLU(Layer):
    """The gated linear unit: the first half of `x` along `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return functional.glu(x, self.dim)


class Softmax(Layer):
    """``exp(x) / sum(exp(x))`` along `dim`: by default axis 0 of one or three axes, else axis 1, as in PyTorch."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return functional.softmax(x, self.dim)


class LogSoftmax(Layer):
    """The logarithm of `Softmax`, without overflow."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Any) -> Tensor:
        return functional.log_softmax(x, self.dim)


class PReLU(Layer):
    """`LeakyReLU` with trained slopes: one in all, or one for each channel along axis 1."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        self.weight = Parameter(full(num_parameters, init), dtype=dtype)

    def forward(self, x: Any) -> Tensor:
        return functional.prelu(x, self.weight)
