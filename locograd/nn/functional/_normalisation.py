"""Normalisation functions. Statistics are those of the whole tensor, however it is chunked."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import ml_dtypes

from locograd._base.chunks import as_shape
from locograd._base.dtypes import FLOAT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.elementwise import maximum, sqrt, square, where
from locograd._functions.manipulation import broadcast_to
from locograd._ops.math.elementwise import add
from locograd._ops.math.singular import straight_through
from locograd._ops.movement.shape import along_axis
from locograd._tensor.composite import composite
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor, node_of
from locograd.linalg import norm
from locograd.nn._arguments import Size, as_number, as_sizes, to_working_dtype
from locograd.nn._windows import pad_axis, window_taps


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean along `axes`, `x` less that mean, and the variance."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return mean, centred, square(centred).mean(axes, keepdims=True)


def _inverse_root(variance: Tensor, eps: float) -> Tensor:
    return 1 / sqrt(variance + as_number(eps, variance.dtype))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _last_axes(name: str, x: Tensor, normalized_shape: Size) -> tuple[int, ...]:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: input {x.shape} does not end in normalized_shape {shape}")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _per_feature(name: str, value: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    if value is None:
        return None
    if (node := node_of(value, x.dtype)).shape != x.shape[axes[0] :]:
        raise ShapeError(f"{name}: a weight or bias of shape {node.shape} is not of shape {x.shape[axes[0] :]}")
    return Tensor(node)


def _one_per_channel(name: str, value: Any, x: Tensor) -> Tensor | None:
    if value is None:
        return None
    if (node := node_of(value, x.dtype)).shape != x.shape[1:2]:
        raise ShapeError(f"{name}: input {x.shape} has {x.shape[1]} channels, but the layer has {node.shape}")
    return Tensor(node)


def _as_channels(vector: Tensor, x: Tensor) -> Tensor:
    return Tensor(along_axis(vector._node, 1, x.ndim))


def _along_channels(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else _as_channels(vector, x)


def _per_channel(name: str, value: Any, x: Tensor) -> Tensor | None:
    return _along_channels(_one_per_channel(name, value, x), x)


def _need_channels(name: str, x: Tensor) -> None:
    if x.ndim < 2:
        raise ShapeError(f"{name}: input {x.shape} is not (batch, channels, ...)")


def layer_norm(input: Any, normalized_shape: Size, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Give the last axes, of `normalized_shape`, zero mean and unit variance; then scale and shift them."""
    x, dtype = to_working_dtype(input, weight)
    axes = _last_axes("layer_norm", x, normalized_shape)
    scale, shift = (_per_feature("layer_norm", value, x, axes) for value in (weight, bias))
    return composite("layer_norm", _layer_norm, x, axes, scale, shift, as_number(eps, x.dtype)).astype(dtype)


def _layer_norm(x: Tensor, axes: tuple[int, ...], scale: Tensor | None, shift: Tensor | None, eps: Any) -> Tensor:
    _, centred, variance = moments(x, axes)
    return _affine(centred * _inverse_root(variance, eps), scale, shift)


def rms_norm(input: Any, normalized_shape: Size, weight: Any = None, eps: float | None = None) -> Tensor:
    """Give the last axes a mean square of one, then scale them. `eps` defaults to that of float32 or float64."""
    x, dtype = to_working_dtype(input, weight)
    axes = _last_axes("rms_norm", x, normalized_shape)
    eps = float(ml_dtypes.finfo(x.dtype).eps) if eps is None else eps
    normalised = x * _inverse_root(square(x).mean(axes, keepdims=True), eps)
    return _affine(normalised, _per_feature("rms_norm", weight, x, axes), None).astype(dtype)


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each group of channels of each row; then scale and shift each channel."""
    x, dtype = to_working_dtype(input, weight)
    _need_channels("group_norm", x)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm: {num_groups} groups do not divide the channels of input {x.shape}")
    scale, shift = (_per_channel("group_norm", value, x) for value in (weight, bias))
    centred = x - _group_means(x, num_groups)
    factor = _inverse_root(_group_means(square(centred), num_groups), eps)
    return _affine(centred, factor if scale is None else factor * scale, shift).astype(dtype)


def _group_means(x: Tensor, groups: int) -> Tensor:
    """For each channel of each row, its group's mean. Only small arrays are reshaped, so `x` may lie in any order."""
    means = x.mean(tuple(range(2, x.ndim)), keepdims=True)
    grouped = means.reshape(x.shape[0], groups, x.shape[1] // groups)
    return broadcast_to(grouped.mean(2, keepdims=True), grouped.shape).reshape(means.shape)


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel, along axis 1; then scale and shift it.

    While `training`, the statistics are those of the whole batch on all locales, as with PyTorch's `SyncBatchNorm`,
    and the running ones, if given, move towards them in place by `momentum`. Otherwise the running ones are used.
    """
    x, dtype = to_working_dtype(input, running_mean if weight is None else weight)
    _need_channels("batch_norm", x)
    scale, shift, mean, variance = (
        _one_per_channel("batch_norm", value, x) for value in (weight, bias, running_mean, running_var)
    )
    if not training:
        if mean is None or variance is None:
            raise ArgumentError("batch_norm: outside training, running_mean and running_var are needed")
        return _normalise_by(x, mean, variance, scale, shift, eps).astype(dtype)
    if (count := x.shape[0] * prod(x.shape[2:])) == 1:
        raise ShapeError(
            f"batch_norm: input {x.shape} has one value for each channel, and training needs a variance; "
            "use eval(), or a loader with drop_last=True"
        )
    result = composite("batch_norm", _normalise_batch, x, scale, shift, as_number(eps, x.dtype))
    if count:
        _move_towards(running_mean, _batch_mean, x, momentum)
        _move_towards(running_var, _batch_variance, x, momentum)
    return result.astype(dtype)


def _normalise_by(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, shift: Tensor | None, eps: Any
) -> Tensor:
    factor = _affine(_inverse_root(_as_channels(variance, x), eps), _along_channels(scale, x), None)
    return _affine(x - _as_channels(mean, x), factor, _along_channels(shift, x))


def _normalise_batch(x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: Any) -> Tensor:
    centre, rest, variance = _batch_moments(x)
    factor = _affine(_inverse_root(variance, eps), _along_channels(scale, x), None)
    return (x - centre) * factor + _affine(-rest, factor, _along_channels(shift, x))


def _batch_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, as a constant and a small rest, and the variance. Locales exchange sums once in each direction.

    The formulas hold for any constant, so no gradient need go back through it, which would wait for another sum.
    Only float32 has exact sums in a wider type, so the variance of float64 waits for the mean.
    """
    axes, wide = (0, *range(2, x.ndim)), x.astype(FLOAT64)
    total, count = wide.sum(axes, keepdims=True), x.shape[0] * prod(x.shape[2:])
    centre = (total / count).detach().astype(x.dtype)
    wide_centre = centre.astype(FLOAT64)
    wide_rest = (total - wide_centre * count) / count
    rest = wide_rest.astype(x.dtype)
    variance = square(x - centre).mean(axes, keepdims=True) - square(rest)
    if x.dtype != FLOAT64:
        pairs = zip(_square_in_halves(wide), _square_in_halves(wide_centre), strict=True)
        high, low = (half.sum(axes, keepdims=True) - own * count for half, own in pairs)
        at_once = maximum((high + low) / count - wide_rest * (2 * wide_centre + wide_rest), 0)
        variance = Tensor(straight_through(at_once.astype(x.dtype)._node, variance._node))
    return centre, rest, variance


def _square_in_halves(wide: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms of 24 bits, by Veltkamp's split. Where the variance cancels, numbers are alike and such sums exact."""
    whole = square(wide)
    scaled = whole * (2.0**29 + 1)
    high = scaled - (scaled - whole)
    return high, whole - high


def _batch_mean(x: Tensor) -> Tensor:
    return _batch_moments(x)[0]


def _batch_variance(x: Tensor) -> Tensor:
    count = x.size // max(x.shape[1], 1)
    unbiased: Tensor = _batch_moments(x)[2] * (count / max(count - 1, 1))
    return unbiased


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each row over the remaining axes; then scale and shift each channel.

    The running statistics, if given, move towards the batch's means of the rows' statistics, in place. Without
    `use_input_stats`, they are used instead, as by `batch_norm`.
    """
    name = "instance_norm"
    x, dtype = to_working_dtype(input, weight)
    _need_channels(name, x)
    scale, shift, *running = (_per_channel(name, value, x) for value in (weight, bias, running_mean, running_var))
    if not use_input_stats:
        if any(value is None for value in running):
            raise ArgumentError(f"{name}: without use_input_stats, running_mean and running_var are needed")
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps).astype(dtype)
    if (count := prod(x.shape[2:])) == 1:
        raise ShapeError(f"{name}: input {x.shape} has one value for each channel of a row, which has no variance")
    mean, centred, variance = moments(x, tuple(range(2, x.ndim)))
    if x.size:
        _move_towards(running_mean, _mean_of_rows, mean, momentum)
        _move_towards(running_var, _mean_of_rows, variance * (count / (count - 1)), momentum)
    factor = _inverse_root(variance, eps)
    return _affine(centred, factor if scale is None else factor * scale, shift).astype(dtype)


def local_response_norm(input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`input` over ``(k + alpha * m) ** beta``, where ``m`` is the mean square of `size` neighbouring channels."""
    x, dtype = to_working_dtype(input)
    _need_channels("local_response_norm", x)
    (size,), channels = as_sizes("size", size, 1), x.shape[1]
    squares = window_taps(pad_axis(node_of(square(x)), 1, size // 2, channels + size - 1), 1, size, 1, 1, channels)
    scale, power, offset = (as_number(value, x.dtype) for value in (alpha, beta, k))
    divisor: Tensor = (Tensor(reduce(add, squares)) * (scale / size) + offset) ** power
    return (x / divisor).astype(dtype)


def _move_towards(running: Any, statistic: Callable[[Tensor], Tensor], x: Tensor, momentum: float | Tensor) -> None:
    if running is None:
        return
    if not isinstance(running, Tensor):
        raise ArgumentError(f"running statistics are updated in place, which {type(running)} cannot be")
    with no_grad():
        share = Tensor(node_of(as_number(momentum, x.dtype), x.dtype))  # an input, so a schedule needs no new plans
        running.copy_(composite("running_average", _moved, running, statistic, x, share))


def _moved(running: Tensor, statistic: Callable[[Tensor], Tensor], x: Tensor, share: Tensor) -> Tensor:
    """In the shape of the statistic, so that the kernel which computes that can do it."""
    value = statistic(x)
    moved: Tensor = running.astype(value.dtype).reshape(value.shape) * (1 - share) + value * share
    return moved.reshape(running.shape)


def _mean_of_rows(values: Tensor) -> Tensor:
    mean: Tensor = values.mean(0)
    return mean


def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """`input` divided by its `p`-norm along `dim`, or by `eps` where that is larger."""
    x, dtype = to_working_dtype(input)
    length = norm(x, p, dim, keepdims=True)
    least = as_number(eps, length.dtype)
    return (x / where(length < least, least, length)).astype(dtype)
