"""Activation functions. Half types are computed in float32."""

from typing import Any

from locograd._base.chunks import as_axis
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import elementwise
from locograd._functions.dispatch.labels import by_label, same_shape
from locograd._functions.elementwise import exp, expm1, isfinite, log, logaddexp, where
from locograd._functions.manipulation import split
from locograd._ops.math.elementwise import call
from locograd._ops.movement.shape import along_axis
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number, check_choice, to_working_dtype

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@by_label(same_shape)
def relu(input: Any, inplace: bool = False) -> Tensor:
    """``max(input, 0)``, with a gradient of zero at zero."""
    return Tensor(call("relu", node_of(input)))


@by_label(same_shape)
def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` clamped to ``[min_val, max_val]``, with a gradient of zero at the bounds."""
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    x, dtype = to_working_dtype(input)
    low, high = as_number(min_val, x.dtype), as_number(max_val, x.dtype)
    return where(x <= low, low, where(x >= high, high, x)).astype(dtype)


@by_label(same_shape)
def relu6(input: Any, inplace: bool = False) -> Tensor:
    """``min(max(input, 0), 6)``."""
    return hardtanh(input, 0, 6)


@by_label(same_shape)
def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input`, with its negative values multiplied by `negative_slope`."""
    x, dtype = to_working_dtype(input)
    return where(x > 0, x, x * as_number(negative_slope, x.dtype)).astype(dtype)


def prelu(input: Any, weight: Any) -> Tensor:
    """`leaky_relu` with a tensor of slopes: one in all, or one for each channel along axis 1."""
    x, dtype = to_working_dtype(input, weight)
    slopes = node_of(weight, x.dtype)
    if slopes.spec.size == 1:
        return where(x > 0, x, x * Tensor(slopes).reshape(())).astype(dtype)
    if slopes.shape != x.shape[1:2]:
        raise ShapeError(f"prelu: weight {slopes.shape} is not one slope, or one for each channel of {x.shape}")
    return where(x > 0, x, x * Tensor(along_axis(slopes, 1, x.ndim))).astype(dtype)


@by_label(same_shape)
def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else ``alpha * (exp(input) - 1)``."""
    x, dtype = to_working_dtype(input)
    return where(x > 0, x, as_number(alpha, x.dtype) * expm1(where(x > 0, 0, x))).astype(dtype)


@by_label(same_shape)
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, else ``alpha * (exp(input / alpha) - 1)``."""
    if alpha == 0:
        raise ArgumentError("celu: alpha must not be zero")
    x, dtype = to_working_dtype(input)
    scale = as_number(alpha, x.dtype)
    return where(x > 0, x, scale * expm1(where(x > 0, 0, x) / scale)).astype(dtype)


@by_label(same_shape)
def selu(input: Any, inplace: bool = False) -> Tensor:
    """`elu`, with the `alpha` and scale that keep a mean of zero and a variance of one."""
    x, dtype = to_working_dtype(input)
    return (elu(x, _SELU_ALPHA) * _SELU_SCALE).astype(dtype)


@by_label(same_shape)
def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`input` where it is above `threshold`, else `value`."""
    x, dtype = to_working_dtype(input)
    return where(x <= as_number(threshold, x.dtype), as_number(value, x.dtype), x).astype(dtype)


@by_label(same_shape)
def hardshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """`input`, with zero for the values within `lambd` of zero."""
    x, dtype = to_working_dtype(input)
    return where(abs(x) <= as_number(lambd, x.dtype), 0, x).astype(dtype)


@by_label(same_shape)
def softshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """`input` moved towards zero by `lambd`, but not beyond it."""
    if lambd < 0:
        raise ArgumentError(f"softshrink: lambd must not be negative, but is {lambd}")
    x, dtype = to_working_dtype(input)
    width = as_number(lambd, x.dtype)
    return where(abs(x) <= width, 0, where(x > 0, x - width, x + width)).astype(dtype)


@by_label(same_shape)
def tanhshrink(input: Any) -> Tensor:
    """``input - tanh(input)``."""
    x, dtype = to_working_dtype(input)
    return (x - tanh(x)).astype(dtype)


@by_label(same_shape)
def softsign(input: Any) -> Tensor:
    """``input / (1 + abs(input))``."""
    x, dtype = to_working_dtype(input)
    return (x / (1 + abs(x))).astype(dtype)


@by_label(same_shape)
def sigmoid(input: Any) -> Tensor:
    """``1 / (1 + exp(-input))``."""
    x, dtype = to_working_dtype(input)
    return Tensor(call("sigmoid", node_of(x))).astype(dtype)


@by_label(same_shape)
def logsigmoid(input: Any) -> Tensor:
    """The logarithm of `sigmoid`, without overflow."""
    x, dtype = to_working_dtype(input)
    return -softplus(-x, threshold=40).astype(dtype)  # beyond 40, not even float64 tells softplus from its input


@by_label(same_shape)
def tanh(input: Any) -> Tensor:
    """The hyperbolic tangent."""
    x, dtype = to_working_dtype(input)
    return elementwise.tanh(x).astype(dtype)


@by_label(same_shape)
def silu(input: Any, inplace: bool = False) -> Tensor:
    """``input * sigmoid(input)``."""
    x, dtype = to_working_dtype(input)
    return (x * sigmoid(x)).astype(dtype)


@by_label(same_shape)
def gelu(input: Any, approximate: str = "none") -> Tensor:
    """``input * Phi(input)``, where Phi is the Gaussian CDF or, with ``approximate="tanh"``, an estimate of it."""
    check_choice("gelu: approximate", approximate, ("none", "tanh"))
    x, dtype = to_working_dtype(input)
    return Tensor(call("gelu" if approximate == "none" else "tanh_gelu", node_of(x))).astype(dtype)


@by_label(same_shape)
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * input)) / beta``, or `input` itself where ``beta * input`` exceeds `threshold`."""
    x, dtype = to_working_dtype(input)
    beta = as_number(beta, x.dtype)
    is_plain = isinstance(beta, float) and beta == 1
    scaled = x if is_plain else x * beta
    linear = scaled > as_number(threshold, x.dtype)
    smooth = logaddexp(where(linear, 0, scaled), 0)
    return where(linear, x, smooth if is_plain else smooth / beta).astype(dtype)


@by_label(same_shape)
def mish(input: Any, inplace: bool = False) -> Tensor:
    """``input * tanh(softplus(input))``."""
    x, dtype = to_working_dtype(input)
    return (x * tanh(softplus(x))).astype(dtype)


@by_label(same_shape)
def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    """``relu6(input + 3) / 6``."""
    x, dtype = to_working_dtype(input)
    return (relu6(x + 3) / 6).astype(dtype)


@by_label(same_shape)
def hardswish(input: Any, inplace: bool = False) -> Tensor:
    """``input * hardsigmoid(input)``."""
    x, dtype = to_working_dtype(input)
    return (x * hardsigmoid(x)).astype(dtype)


def glu(input: Any, dim: int = -1) -> Tensor:
    """The first half of `input` along `dim`, times the `sigmoid` of the second."""
    x, dtype = to_working_dtype(input)
    if x.shape[as_axis(dim, x.ndim)] % 2:
        raise ShapeError(f"glu: axis {dim} of shape {x.shape} has no two equal halves")
    values, gates = split(x, 2, dim)
    return (values * sigmoid(gates)).astype(dtype)


@by_label(same_shape)
def softmax(input: Any, dim: int | None = -1, *, dtype: Any = None) -> Tensor:
    """``exp(input) / sum(exp(input))`` along `dim`. With `dtype`, the input is converted first.

    Unlike PyTorch's, it defaults to the last axis. ``dim=None`` makes PyTorch's guess, as `nn.Softmax` does.
    """
    x, result = to_working_dtype(input if dtype is None else Tensor(node_of(input)).astype(dtype))
    shifted, axis = _subtract_max(x, dim)
    terms = exp(shifted)
    return (terms / terms.sum(axis, keepdims=True)).astype(result)


@by_label(same_shape)
def log_softmax(input: Any, dim: int | None = -1, *, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow. Unlike PyTorch's, it defaults to the last axis."""
    x, result = to_working_dtype(input if dtype is None else Tensor(node_of(input)).astype(dtype))
    shifted, axis = _subtract_max(x, dim)
    return (shifted - log(exp(shifted).sum(axis, keepdims=True))).astype(result)


@by_label(same_shape)
def softmin(input: Any, dim: int | None = -1, *, dtype: Any = None) -> Tensor:
    """The `softmax` of ``-input``. Unlike PyTorch's, it defaults to the last axis."""
    x, result = to_working_dtype(input if dtype is None else Tensor(node_of(input)).astype(dtype))
    return softmax(-x, dim).astype(result)


def _subtract_max(x: Tensor, dim: int | None) -> tuple[Tensor, int | None]:
    """`x` less its maximum, and the axis. Subtracting a logsumexp would round the logarithm away beside a large one."""
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1  # PyTorch's guess
    axis = None if not x.ndim and dim in (0, -1) else as_axis(dim, x.ndim)
    if not x.size:
        return x, axis
    peak = x.detach().max(axis, keepdims=True)
    return x - where(isfinite(peak), peak, 0), axis
