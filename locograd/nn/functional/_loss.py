"""Losses that compare element with element. A mean is over the whole batch, however it is cut."""

from typing import Any

from locograd._base.dtypes import FLOAT32, FLOATS, DType, accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import by_label, same_shape
from locograd._functions.elementwise import exp, isfinite, log, log1p, square, where
from locograd._ops.check import assert_where
from locograd._ops.math.elementwise import broadcast_axes, promoted
from locograd._ops.movement.shape import broadcast, reshape
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number, check_choice, to_working_dtype
from locograd.nn.functional._activation import logsigmoid

# PyTorch's guards for probabilities of zero and one.
_LOWEST_LOGARITHM, _LEAST_VARIANCE = -100.0, 1e-12


def reduced(losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
    """A mean divides by the sum of `shares`, if given."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if shares is None:
        return losses.mean()
    wide = accumulator(losses.dtype)
    return (losses.sum(dtype=wide) / shares.sum().astype(wide)).astype(losses.dtype)


def times(shares: Tensor, losses: Tensor) -> Tensor:
    """The product, in which a share of zero leaves out even a loss that is not finite."""
    return shares * where((shares != 0) | isfinite(losses), losses, 0)


@by_label(same_shape)
def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The squared error. With a `weight` for each element, a mean divides by their sum."""
    errors, dtype = _errors("mse_loss", input, target)
    losses, weights = _weighted("mse_loss", square(errors), weight)
    return reduced(losses, reduction, weights).astype(dtype)


@by_label(same_shape)
def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The absolute error. With a `weight` for each element, a mean divides by their sum."""
    errors, dtype = _errors("l1_loss", input, target)
    losses, weights = _weighted("l1_loss", abs(errors), weight)
    return reduced(losses, reduction, weights).astype(dtype)


@by_label(same_shape)
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off to a parabola within `beta` of zero."""
    if beta < 0:
        raise ArgumentError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    losses = _rounded_off(errors, as_number(beta, errors.dtype)) if beta else abs(errors)
    return reduced(losses, reduction).astype(dtype)


@by_label(same_shape)
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error within `delta` of zero, and straight beyond."""
    if delta <= 0:
        raise ArgumentError(f"huber_loss: delta must be positive, but is {delta}")
    errors, dtype = _errors("huber_loss", input, target)
    width = as_number(delta, errors.dtype)
    return reduced(_rounded_off(errors, width) * width, reduction).astype(dtype)


@by_label(same_shape)
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, no logarithm is below -100, so the loss is finite."""
    name = "binary_cross_entropy"
    p, y, dtype = _alike(name, input, target)
    complaint = f"{name}: the input must lie between 0 and 1; for logits, use {name}_with_logits"
    p = Tensor(assert_where(node_of(p), node_of(~((p < 0) | (p > 1))), complaint))
    fixed = p.detach()
    saturated = fixed * (1 - fixed) < _LEAST_VARIANCE
    inner = where(saturated, fixed, p)
    yes, no = (where(x < _LOWEST_LOGARITHM, _LOWEST_LOGARITHM, x) for x in (log(inner), log1p(-inner)))
    # This term is zero. It gives saturated probabilities a gradient that is finite, and not zero.
    pull = where(saturated, (p - fixed) * (fixed - y.detach()) / _LEAST_VARIANCE, 0)
    return reduced(_weighted(name, pull - y * yes - (1 - y) * no, weight)[0], reduction).astype(dtype)


@by_label(same_shape)
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """`binary_cross_entropy` of ``sigmoid(input)``, without overflow. `pos_weight` scales the positives' term."""
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _alike(name, input, target)
    yes = y if pos_weight is None else y * _spread(name, "pos_weight", pos_weight, x)
    # Each side of zero has its own form, in which no infinite logit is taken from another.
    above = x > 0
    logarithm = logsigmoid(where(above, x, -x))
    losses = times(where(above, 1 - y, -yes), x) - (logarithm if pos_weight is None else (1 - y + yes) * logarithm)
    return reduced(_weighted(name, losses, weight)[0], reduction).astype(dtype)


@by_label(same_shape)
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence of log-probabilities from `target`. "batchmean" divides by the rows."""
    check_choice("kl_div: reduction", reduction, ("batchmean", "mean", "sum", "none"))
    x, y, dtype = _alike("kl_div", input, target)
    mass = exp(y) if log_target else y
    losses = where(mass == 0, 0, mass * ((y if log_target else log(y)) - x))
    if reduction == "batchmean":
        return (losses.sum() / (x.shape[0] if x.ndim else 1)).astype(dtype)
    return reduced(losses, reduction).astype(dtype)


def _errors(name: str, input: Any, target: Any) -> tuple[Tensor, DType]:
    """``input - target`` in a dtype in which neither it nor its square wraps or overflows, and the loss's dtype."""
    x, y = node_of(input), node_of(target)
    floats = [node for node in (x, y) if node.dtype in FLOATS]
    dtype = promoted(floats[0], floats[-1]) if floats else FLOAT32
    if x.shape != y.shape and y.ndim:
        if [n for n in x.shape if n != 1] != [n for n in y.shape if n != 1]:
            raise ShapeError(
                f"{name}: input {x.shape} and target {y.shape} differ; if each target is meant for several inputs, "
                "say so with lg.broadcast_to"
            )
        y = reshape(y, x.shape)
    return Tensor(x).astype(accumulator(dtype)) - Tensor(y).astype(accumulator(dtype)), dtype


def _alike(name: str, input: Any, target: Any) -> tuple[Tensor, Tensor, DType]:
    x, dtype = to_working_dtype(input)
    y = Tensor(node_of(target, x.dtype))
    if x.shape != y.shape:
        raise ShapeError(f"{name}: input {x.shape} and target {y.shape} differ")
    return x, y, dtype


def _rounded_off(errors: Tensor, width: Tensor | float) -> Tensor:
    return where(abs(errors) < width, square(errors) * (0.5 / width), abs(errors) - 0.5 * width)


def _spread(name: str, argument: str, value: Any, like: Tensor) -> Tensor:
    node = node_of(value, like.dtype)
    if broadcast_axes(f"{name}: {argument}", [node.shape, like.shape])[0] != like.shape:
        raise ShapeError(f"{name}: {argument} {node.shape} does not broadcast to the input's shape {like.shape}")
    return Tensor(broadcast(node, like.shape))


def _weighted(name: str, losses: Tensor, weight: Any) -> tuple[Tensor, Tensor | None]:
    if weight is None:
        return losses, None
    weights = _spread(name, "weight", weight, losses)
    return times(weights, losses), weights
