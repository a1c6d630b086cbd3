"""Loss functions. A mean is over the whole batch, however it is chunked."""

import inspect
from collections.abc import Callable
from typing import Any

from locograd._base.dtypes import FLOAT32, FLOATS, DType, accumulator
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import by_label, same_shape, without_dims
from locograd._functions.elementwise import exp, isfinite, log, log1p, square, where
from locograd._functions.manipulation import expand_dims
from locograd._functions.reductions import logsumexp
from locograd._graph import apply
from locograd._ops.check import assert_where
from locograd._ops.indexing.gather import CheckLabels, Take, TakeAlong
from locograd._ops.math.elementwise import broadcast_axes, promoted
from locograd._ops.movement.shape import along_axis, broadcast, reshape
from locograd._tensor.labels import align_all, is_labelled
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number, check_choice, to_working_dtype
from locograd.nn.functional._activation import log_softmax, logsigmoid

# PyTorch's guards for probabilities of zero and one.
_LOWEST_LOGARITHM, _LEAST_VARIANCE = -100.0, 1e-12


def reduce_losses(losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
    """Apply `reduction`. A mean divides by the sum of `shares`, if given, and otherwise by the number of losses."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if shares is None:
        return losses.mean()
    wide = accumulator(losses.dtype)
    return (losses.sum(dtype=wide) / shares.sum().astype(wide)).astype(losses.dtype)


def _times_or_zero(shares: Tensor, losses: Tensor) -> Tensor:
    """The product, in which a share of zero leaves out even a loss that is not finite."""
    return shares * where((shares != 0) | isfinite(losses), losses, 0)


@by_label(same_shape)
def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The squared error. With a `weight` for each element, a mean divides by their sum.

    Unlike PyTorch's, it does not broadcast: the shapes may differ only by axes of length one, as ``(N, 1)`` and
    ``(N,)`` do, or the target is one number. A weight of zero leaves out even an infinite or NaN term.
    """
    errors, dtype = _errors("mse_loss", input, target)
    losses, weights = _apply_weight("mse_loss", square(errors), weight)
    return reduce_losses(losses, reduction, weights).astype(dtype)


@by_label(same_shape)
def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Tensor:
    """The absolute error. Shapes and `weight` are as for `mse_loss`, which unlike PyTorch's does not broadcast."""
    errors, dtype = _errors("l1_loss", input, target)
    losses, weights = _apply_weight("l1_loss", abs(errors), weight)
    return reduce_losses(losses, reduction, weights).astype(dtype)


@by_label(same_shape)
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off to a parabola within `beta` of zero. Like `mse_loss`, it does not broadcast."""
    if beta < 0:
        raise ArgumentError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    losses = _smooth_l1(errors, as_number(beta, errors.dtype)) if beta else abs(errors)
    return reduce_losses(losses, reduction).astype(dtype)


@by_label(same_shape)
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error within `delta` of zero, and linear beyond. Like `mse_loss`, it does not broadcast."""
    if delta <= 0:
        raise ArgumentError(f"huber_loss: delta must be positive, but is {delta}")
    errors, dtype = _errors("huber_loss", input, target)
    width = as_number(delta, errors.dtype)
    return reduce_losses(_smooth_l1(errors, width) * width, reduction).astype(dtype)


@by_label(same_shape)
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, no logarithm is below -100, so the loss is finite."""
    name = "binary_cross_entropy"
    p, y, dtype = same_shape_operands(name, input, target)
    complaint = f"{name}: the input must lie between 0 and 1; for logits, use {name}_with_logits"
    p = Tensor(assert_where(node_of(p), node_of(~((p < 0) | (p > 1))), complaint))
    fixed = p.detach()
    saturated = fixed * (1 - fixed) < _LEAST_VARIANCE
    inner = where(saturated, fixed, p)
    yes, no = (where(x < _LOWEST_LOGARITHM, _LOWEST_LOGARITHM, x) for x in (log(inner), log1p(-inner)))
    # This term is zero. It gives saturated probabilities a gradient that is finite, and not zero.
    pull = where(saturated, (p - fixed) * (fixed - y.detach()) / _LEAST_VARIANCE, 0)
    return reduce_losses(_apply_weight(name, pull - y * yes - (1 - y) * no, weight)[0], reduction).astype(dtype)


@by_label(same_shape)
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """`binary_cross_entropy` of ``sigmoid(input)``, without overflow. `pos_weight` scales the positives' term."""
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = same_shape_operands(name, input, target)
    yes = y if pos_weight is None else y * broadcast_option(name, "pos_weight", pos_weight, x)
    # Each side of zero has its own form, in which no infinite logit is taken from another.
    above = x > 0
    logarithm = logsigmoid(where(above, x, -x))
    losses = _times_or_zero(where(above, 1 - y, -yes), x) - (
        logarithm if pos_weight is None else (1 - y + yes) * logarithm
    )
    return reduce_losses(_apply_weight(name, losses, weight)[0], reduction).astype(dtype)


@by_label(same_shape)
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The KL divergence of `target`, of the same shape, and log-probabilities. "batchmean" divides by the rows."""
    check_choice("kl_div: reduction", reduction, ("batchmean", "mean", "sum", "none"))
    x, y, dtype = same_shape_operands("kl_div", input, target)
    mass = exp(y) if log_target else y
    losses = where(mass == 0, 0, mass * ((y if log_target else log(y)) - x))
    if reduction == "batchmean":
        return (losses.sum() / (x.shape[0] if x.ndim else 1)).astype(dtype)
    return reduce_losses(losses, reduction).astype(dtype)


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


def same_shape_operands(name: str, input: Any, target: Any) -> tuple[Tensor, Tensor, DType]:
    x, dtype = to_working_dtype(input)
    y = Tensor(node_of(target, x.dtype))
    if x.shape != y.shape:
        raise ShapeError(f"{name}: input {x.shape} and target {y.shape} differ")
    return x, y, dtype


def _smooth_l1(errors: Tensor, width: Tensor | float) -> Tensor:
    return where(abs(errors) < width, square(errors) * (0.5 / width), abs(errors) - 0.5 * width)


def broadcast_option(name: str, argument: str, value: Any, like: Tensor) -> Tensor:
    node = node_of(value, like.dtype)
    if broadcast_axes(f"{name}: {argument}", [node.shape, like.shape])[0] != like.shape:
        raise ShapeError(f"{name}: {argument} {node.shape} does not broadcast to the input's shape {like.shape}")
    return Tensor(broadcast(node, like.shape))


def _apply_weight(name: str, losses: Tensor, weight: Any) -> tuple[Tensor, Tensor | None]:
    if weight is None:
        return losses, None
    weights = broadcast_option(name, "weight", weight, losses)
    return _times_or_zero(weights, losses), weights


def _align_classes(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Align xarray targets and weights with the input, whose second dimension holds the classes."""
    name, given = function.__name__, inspect.signature(function).bind(*arguments, **options).arguments
    input = given["input"]
    if not is_labelled(input):
        return function(**given)
    _, target, weight = align_all(name, input, given["target"], given.get("weight"))
    classes = input.dims[:2][-1:]
    is_misplaced = is_labelled(target) and target.dims != input.dims and set(classes) <= set(target.dims)
    if is_misplaced or (is_labelled(weight) and weight.dims != classes):
        raise ShapeError(f"{name}: the classes must be the second of the input's dimensions {input.dims}; transpose it")
    result = function(**given | {"target": target, "weight": weight})
    return without_dims(input, classes, result) if result.ndim else result


@by_label(_align_classes)
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, whose classes lie along axis 1.

    Unlike in PyTorch, a weight or a soft label of zero leaves out even an infinite or NaN term.

    Parameters
    ----------
    input : Tensor
        Of shape ``(batch, classes, ...)``, or ``(classes,)``.
    target : Tensor
        Labels of any integer type, shaped like `input` without the classes; or probabilities shaped like it.
    weight : array_like, optional
        One for each class.
    ignore_index : int
        Rows with this label add nothing to the loss, its gradient, or the count that a mean divides by.
    reduction : {"mean", "sum", "none"}
    label_smoothing : float
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing lies between 0 and 1, which {label_smoothing} does not")
    scores, labels = Scores("cross_entropy", input, weight), Tensor(node_of(target))
    logits, axis = scores.values, scores.axis
    smoothing = as_number(label_smoothing, logits.dtype)
    even_share = smoothing / max(scores.classes, 1)

    def against(probabilities: Any) -> Tensor:
        shares = Tensor(node_of(probabilities, logits.dtype))
        if scores.weights is not None:
            shares = shares * Tensor(along_axis(scores.weights, axis, logits.ndim))
        return _times_or_zero(shares, -log_softmax(logits, axis)).sum(axis)

    if labels.dtype in FLOATS and labels.shape == logits.shape:
        return reduce_losses(against(labels.astype(logits.dtype) * (1 - smoothing) + even_share), reduction)
    labels = scores.check_labels(labels, ignore_index)
    losses = (logsumexp(logits, axis, keepdims=True) - scores.at_labels(labels)).squeeze(axis)
    counted = labels != int(ignore_index)
    losses, shares = scores.apply_weights(losses, labels, counted)
    if isinstance(smoothing, Tensor) or smoothing:
        losses = losses * (1 - smoothing) + against(even_share)
    return reduce_losses(where(counted, losses, 0), reduction, shares)


@by_label(_align_classes)
def nll_loss(
    input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood: `cross_entropy` of labels and log-probabilities, such as those of `log_softmax`."""
    scores = Scores("nll_loss", input, weight)
    labels = scores.check_labels(Tensor(node_of(target)), ignore_index)
    counted = labels != int(ignore_index)
    losses, shares = scores.apply_weights(-scores.at_labels(labels).squeeze(scores.axis), labels, counted)
    return reduce_losses(where(counted, losses, 0), reduction, shares)


class Scores:
    """A classifier's checked output, with its classes along `axis`, and the classes' weights."""

    def __init__(self, name: str, input: Any, weight: Any) -> None:
        values = Tensor(node_of(input))
        if values.dtype not in FLOATS or not values.ndim:
            raise UnsupportedTypeError(f"{name}: the input is floats along an axis, not {values._node.spec}")
        self.name, self.values, self.axis = name, values, min(1, values.ndim - 1)
        self.classes = values.shape[self.axis]
        self.weights = None if weight is None else node_of(weight, values.dtype)
        if self.weights is not None and self.weights.shape != (self.classes,):
            raise ShapeError(f"{name}: weight {self.weights.shape} and input {values.shape} disagree on the classes")

    def check_labels(self, labels: Tensor, ignore_index: int) -> Tensor:
        shape = self.values.shape
        if labels.shape != (rows := shape[: self.axis] + shape[self.axis + 1 :]):
            hint = "; the classes lie along axis 1" * (labels.shape == shape[:-1])
            raise ShapeError(f"{self.name}: input {shape} needs labels of shape {rows}, not {labels.shape}{hint}")
        if labels.dtype in FLOATS:
            raise UnsupportedTypeError(f"{self.name}: labels are integers, not {labels.dtype}; use astype('int64')")
        return Tensor(apply(CheckLabels(self.classes, int(ignore_index)), labels._node))

    def at_labels(self, labels: Tensor) -> Tensor:
        return Tensor(apply(TakeAlong(self.axis), self.values._node, expand_dims(labels, self.axis)._node))

    def apply_weights(self, losses: Tensor, labels: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The losses times their classes' weights, and each row's share of a mean."""
        if self.weights is None:
            return losses, counted
        shares = where(counted, Tensor(apply(Take(0), self.weights, labels._node)), 0)
        return _times_or_zero(shares, losses), shares
