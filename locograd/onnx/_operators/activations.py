"""Activation operators, with Softmax, LogSoftmax and Hardmax."""

from collections.abc import Callable
from functools import wraps
from math import prod

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import HALVES, accumulator
from locograd.nn import functional
from locograd.onnx._registry import Context, Value, operator


def activation(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Like `operator`, for a function that takes half types in float32."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @wraps(function)
        def widened(x: Value, *others: Value, **attributes: Value) -> Value:
            return function(x.astype(accumulator(x.dtype)), *others, **attributes).astype(x.dtype)

        return operator(name, folds=False)(widened)

    return register


operator("Relu")(lambda x: np.maximum(x, 0) if isinstance(x, np.ndarray) else functional.relu(x))
activation("Sigmoid")(lambda x: functional.sigmoid(x))
activation("Softplus")(lambda x: np.logaddexp(x, 0))
activation("Softsign")(lambda x: x / (1 + abs(x)))
activation("Mish")(lambda x: x * np.tanh(np.logaddexp(x, 0)))
activation("HardSwish")(lambda x: x * np.clip(x / 6 + 0.5, 0, 1))
activation("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1))
activation("Swish")(lambda x, *, alpha=1.0: x * functional.sigmoid(x if alpha == 1 else alpha * x))
activation("Gelu")(lambda x, *, approximate="none": functional.gelu(x, approximate=approximate))
activation("LeakyRelu")(lambda x, *, alpha=0.01: np.where(x > 0, x, alpha * x))
activation("PRelu")(lambda x, slope: np.where(x > 0, x, slope * x))
activation("ThresholdedRelu")(lambda x, *, alpha=1.0: np.where(x > alpha, x, 0))
activation("Elu")(lambda x, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)))
activation("Celu")(lambda x, *, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)))


@activation("Selu")
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * np.where(x > 0, x, alpha * np.expm1(x))


@activation("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _along_an_axis(name: str, function: Callable[[Value, int], Value]) -> None:
    @operator(name, folds=False)
    def along(x: Value, *, axis: int | None = None, context: Context) -> Value:
        if context.opset >= 13:
            return function(x, as_axis(-1 if axis is None else axis, x.ndim))
        axis = as_axis(1 if axis is None else axis, x.ndim)  # older opsets join all axes from this one on
        return function(x.reshape((*x.shape[:axis], prod(x.shape[axis:]))), axis).reshape(x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    return (np.argmax(x, axis, keepdims=True) == positions).astype(x.dtype)


def _softmax(x: Value, axis: int) -> Value:
    if x.dtype not in HALVES or not x.size:
        return functional.softmax(x, axis)
    terms = np.exp(x - x.detach().max(axis, keepdims=True))  # ONNX defines it with each step rounded to the dtype
    return terms / terms.sum(axis, keepdims=True)


def _log_softmax(x: Value, axis: int) -> Value:
    """ONNX wants a logarithm near zero to be relatively precise, so the peak's own term stays out of the sum."""
    if not x.size:
        return x
    shifted = x.astype(accumulator(x.dtype)) - x.detach().max(axis, keepdims=True)
    is_peak = (shifted == 0).astype(shifted.dtype)
    others = (np.exp(shifted) - is_peak).sum(axis, keepdims=True) + (is_peak.sum(axis, keepdims=True) - 1)
    return (shifted - np.log1p(others)).astype(x.dtype)


_along_an_axis("Softmax", _softmax)
_along_an_axis("LogSoftmax", _log_softmax)
_along_an_axis("Hardmax", _hardmax)
