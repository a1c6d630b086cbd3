"""Normalisation and dropout."""

from math import ceil

import numpy as np

from locograd import _functions
from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL, accumulator
from locograd.nn import functional
from locograd.nn.functional._normalisation import moments
from locograd.onnx._operators.reductions import norm
from locograd.onnx._registry import Context, Value, operator, scalar


def _wide(x: Value) -> Value:
    return x.astype(accumulator(x.dtype))


def by_channel(vector: Value, x: Value) -> Value:
    return vector.reshape((-1, *[1] * (x.ndim - 2)))


@operator("BatchNormalization", folds=False, since=7)
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    unbiased: bool = False,
    context: Context,
) -> Value:
    running = mean, variance
    if training_mode and context.training:
        own_mean, centred, own_variance = moments(_wide(x), (0, *range(2, x.ndim)))
        count = x.size // max(own_mean.size, 1)
        estimate = own_variance * (count / max(count - 1, 1)) if unbiased else own_variance
        running = tuple(
            (old * momentum + new.reshape(old.shape).detach() * (1 - momentum)).astype(old.dtype)
            for old, new in ((mean, own_mean), (variance, estimate))
        )
        variance = own_variance.reshape(-1)
    else:
        centred = _wide(x) - by_channel(mean, x)
    result = centred * by_channel(scale / np.sqrt(_wide(variance) + epsilon), x) + by_channel(bias, x)
    return result.astype(x.dtype), *running[: 2 * training_mode]


@operator("InstanceNormalization", folds=False)
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    _, centred, variance = moments(_wide(x), tuple(range(2, x.ndim)))
    return (centred / np.sqrt(variance + epsilon) * by_channel(scale, x) + by_channel(bias, x)).astype(x.dtype)


@operator("LayerNormalization", folds=False)
def layer_norm(
    x: Value, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    mean, centred, variance = moments(_wide(x), tuple(range(as_axis(axis, x.ndim), x.ndim)))
    factor = 1 / np.sqrt(variance + epsilon)
    result = centred * factor * scale
    return (result if bias is None else result + bias).astype(x.dtype), mean, factor


@operator("RMSNormalization", folds=False)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    squares = np.square(_wide(x)).mean(tuple(range(as_axis(axis, x.ndim), x.ndim)), keepdims=True)
    return (x / np.sqrt(squares + epsilon) * scale).astype(scale.dtype)


@operator("LpNormalization", folds=False)
def lp_normalise(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    length = norm(_wide(x), p, axis=axis, keepdims=True)
    return (x / np.where(length == 0, 1, length)).astype(x.dtype)


@operator("LRN", folds=False)
def local_response(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = _functions.pad(np.square(_wide(x)), {1: ((size - 1) // 2, ceil((size - 1) / 2))})
    sums = _functions.sliding_window_view(squares, size, 1).sum(-1)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)


@operator("Dropout", "ratio training_mode", folds=False, since=7)
def dropout(x: Value, ratio: Value = None, training_mode: Value = None, *, seed: int = 0, context: Context) -> Value:
    p = 0.5 if ratio is None else scalar(ratio)
    is_active = context.training and bool(scalar(training_mode))
    if not context.wants(1):
        return functional.dropout(x, p, is_active)
    factors = functional.dropout(_functions.ones_like(x), p, is_active)
    return x * factors, factors.astype(BOOL if context.opset >= 10 else x.dtype)
