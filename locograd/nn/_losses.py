"""Losses. A mean is over the whole batch, however it is cut."""

import warnings
from typing import Any

from locograd._dtypes import FLOATS, accumulator
from locograd._errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.elementwise import square, where
from locograd._functions.manipulation import expand_dims
from locograd._functions.reductions import logsumexp
from locograd._graph import apply
from locograd._ops.gather import CheckLabels, Take, TakeAlong
from locograd._ops.shape import along_axis
from locograd._tensor import Tensor, node_of
from locograd.nn._activations import log_softmax


def _reduced(losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
    """A mean divides by the sum of `shares`, if given."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if shares is None:
        return losses.mean()
    wide = accumulator(losses.dtype)
    return (losses.sum(dtype=wide) / shares.sum().astype(wide)).astype(losses.dtype)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    x, y = Tensor(node_of(input)), Tensor(node_of(target))
    errors = x - y
    if x.shape != y.shape:
        message = f"mse_loss: input {x.shape} and target {y.shape} differ, so they are broadcast to {errors.shape}"
        warnings.warn(message, stacklevel=2)
    return _reduced(square(errors), reduction)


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
    logits, labels = Tensor(node_of(input)), Tensor(node_of(target))
    if logits.dtype not in FLOATS or not logits.ndim:
        raise UnsupportedTypeError(f"cross_entropy: logits are floats along an axis, not {logits._node.spec}")
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing lies between 0 and 1, which {label_smoothing} does not")
    axis = min(1, logits.ndim - 1)
    classes, rows = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    weights = None if weight is None else node_of(weight, logits.dtype)
    if weights is not None and weights.shape != (classes,):
        raise ShapeError(f"cross_entropy: weight {weights.shape} and logits {logits.shape} disagree on the classes")

    def against(probabilities: Tensor | float) -> Tensor:
        terms = -log_softmax(logits, axis) * probabilities
        return (terms if weights is None else terms * Tensor(along_axis(weights, axis, logits.ndim))).sum(axis)

    if labels.dtype in FLOATS and labels.shape == logits.shape:
        return _reduced(
            against(labels.astype(logits.dtype) * (1 - label_smoothing) + label_smoothing / classes),
            reduction,
        )
    if labels.shape != rows:
        raise ShapeError(f"cross_entropy: logits {logits.shape} need labels of shape {rows}, not {labels.shape}")
    if labels.dtype in FLOATS:
        raise UnsupportedTypeError(f"cross_entropy: labels are integers, not {labels.dtype}; use astype('int64')")

    labels = Tensor(apply(CheckLabels(classes, int(ignore_index)), labels._node))
    chosen = Tensor(apply(TakeAlong(axis), logits._node, expand_dims(labels, axis)._node))
    losses = (logsumexp(logits, axis, keepdims=True) - chosen).squeeze(axis)
    counted = shares = labels != int(ignore_index)
    if weights is not None:
        shares = where(counted, Tensor(apply(Take(0), weights, labels._node)), 0)
        losses = losses * shares
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + against(label_smoothing / classes)
    return _reduced(where(counted, losses, 0), reduction, shares)
