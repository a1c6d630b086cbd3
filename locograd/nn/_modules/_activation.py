"""Activation functions as layers."""

from typing import Any

from locograd._functions.creation import full
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import functional
from locograd.nn._arguments import as_batch
from locograd.nn._layer import Layer
from locograd.nn._parameter import Parameter


class _TakesInplace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_TakesInplace):
    """The rectifier, ``max(x, 0)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.relu(input)


class ReLU6(_TakesInplace):
    """The rectifier with a ceiling, ``min(max(x, 0), 6)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.relu6(input)


class LeakyReLU(Layer):
    """A rectifier that multiplies negative values by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope)


class ELU(Layer):
    """The exponential linear unit: `x` where it is positive, else ``alpha * (exp(x) - 1)``."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.elu(input, self.alpha)


class CELU(Layer):
    """An `ELU` whose slope is continuous: `x` where it is positive, else ``alpha * (exp(x / alpha) - 1)``."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.celu(input, self.alpha)


class SELU(_TakesInplace):
    """The scaled `ELU` of self-normalising networks."""

    def forward(self, input: Any) -> Tensor:
        return functional.selu(input)


class Threshold(Layer):
    """`x` where it is above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        self.threshold, self.value, self.inplace = threshold, value, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.threshold(input, self.threshold, self.value)


class Hardshrink(Layer):
    """Zeroes the values within `lambd` of zero."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Any) -> Tensor:
        return functional.hardshrink(input, self.lambd)


class Softshrink(Layer):
    """Moves values towards zero by `lambd`, but not beyond it."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = lambd

    def forward(self, input: Any) -> Tensor:
        return functional.softshrink(input, self.lambd)


class Tanhshrink(Layer):
    """The activation ``x - tanh(x)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.tanhshrink(input)


class Softsign(Layer):
    """The activation ``x / (1 + abs(x))``."""

    def forward(self, input: Any) -> Tensor:
        return functional.softsign(input)


class GELU(Layer):
    """The Gaussian error linear unit: `x` times the Gaussian CDF at it. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Any) -> Tensor:
        return functional.gelu(input, self.approximate)


class SiLU(_TakesInplace):
    """The sigmoid linear unit, or swish: ``x * sigmoid(x)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.silu(input)


class Mish(_TakesInplace):
    """The activation ``x * tanh(softplus(x))``."""

    def forward(self, input: Any) -> Tensor:
        return functional.mish(input)


class Sigmoid(Layer):
    """The logistic function, ``1 / (1 + exp(-x))``."""

    def forward(self, input: Any) -> Tensor:
        return functional.sigmoid(input)


class LogSigmoid(Layer):
    """The logarithm of the logistic function, without overflow."""

    def forward(self, input: Any) -> Tensor:
        return functional.logsigmoid(input)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, input: Any) -> Tensor:
        return functional.tanh(input)


class Softplus(Layer):
    """A smooth rectifier, ``log(1 + exp(beta * x)) / beta``; `x` itself where ``beta * x`` exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Any) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


class Hardtanh(Layer):
    """Clamps its input to ``[min_val, max_val]``."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Any) -> Tensor:
        return functional.hardtanh(input, self.min_val, self.max_val)


class Hardsigmoid(_TakesInplace):
    """A piecewise linear sigmoid, ``relu6(x + 3) / 6``."""

    def forward(self, input: Any) -> Tensor:
        return functional.hardsigmoid(input)


class Hardswish(_TakesInplace):
    """A piecewise `SiLU`, ``x * hardsigmoid(x)``."""

    def forward(self, input: Any) -> Tensor:
        return functional.hardswish(input)


class GLU(Layer):
    """The gated linear unit: the first half of `x` along `dim`, times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Any) -> Tensor:
        return functional.glu(input, self.dim)


class Softmax(Layer):
    """``exp(x) / sum(exp(x))`` along `dim`: by default axis 0 of one or three axes, else axis 1, as in PyTorch."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Any) -> Tensor:
        return functional.softmax(input, self.dim)


class Softmin(Layer):
    """The `Softmax` of ``-x``."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Any) -> Tensor:
        return functional.softmin(input, self.dim)


class Softmax2d(Layer):
    """`Softmax` over the channels of images."""

    def forward(self, input: Any) -> Tensor:
        as_batch("Softmax2d", node_of(input), 2)
        return functional.softmax(input, -3)


class LogSoftmax(Layer):
    """The logarithm of `Softmax`, without overflow."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Any) -> Tensor:
        return functional.log_softmax(input, self.dim)


class PReLU(Layer):
    """`LeakyReLU` with trained slopes: one in all, or one for each channel along axis 1."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25, *, dtype: Any = None) -> None:
        self.weight = Parameter(full(num_parameters, init), dtype=dtype)

    def forward(self, input: Any) -> Tensor:
        return functional.prelu(input, self.weight)
