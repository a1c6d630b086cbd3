"""Losses of scores for classes."""

import inspect
from collections.abc import Callable
from typing import Any

from locograd._base.dtypes import FLOATS
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import align_all, by_label, is_labelled, without_dims
from locograd._functions.elementwise import where
from locograd._functions.manipulation import expand_dims
from locograd._functions.reductions import logsumexp
from locograd._graph import apply
from locograd._ops.indexing.gather import CheckLabels, Take, TakeAlong
from locograd._ops.movement.shape import along_axis
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number
from locograd.nn.functional._activation import log_softmax
from locograd.nn.functional._loss import reduced, times


def _by_class(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Aligns labelled targets and weights with the input, whose second dimension holds the classes."""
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


@by_label(_by_class)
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
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: label_smoothing lies between 0 and 1, which {label_smoothing} does not")
    scores, labels = _Scores("cross_entropy", input, weight), Tensor(node_of(target))
    logits, axis = scores.values, scores.axis
    smoothing = as_number(label_smoothing, logits.dtype)
    even_share = smoothing / max(scores.classes, 1)

    def against(probabilities: Any) -> Tensor:
        shares = Tensor(node_of(probabilities, logits.dtype))
        if scores.weights is not None:
            shares = shares * Tensor(along_axis(scores.weights, axis, logits.ndim))
        return times(shares, -log_softmax(logits, axis)).sum(axis)

    if labels.dtype in FLOATS and labels.shape == logits.shape:
        return reduced(against(labels.astype(logits.dtype) * (1 - smoothing) + even_share), reduction)
    labels = scores.checked(labels, ignore_index)
    losses = (logsumexp(logits, axis, keepdims=True) - scores.chosen(labels)).squeeze(axis)
    counted = labels != int(ignore_index)
    losses, shares = scores.weighted(losses, labels, counted)
    if isinstance(smoothing, Tensor) or smoothing:
        losses = losses * (1 - smoothing) + against(even_share)
    return reduced(where(counted, losses, 0), reduction, shares)


@by_label(_by_class)
def nll_loss(
    input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy` of labels and log-probabilities, such as those of `log_softmax`."""
    scores = _Scores("nll_loss", input, weight)
    labels = scores.checked(Tensor(node_of(target)), ignore_index)
    counted = labels != int(ignore_index)
    losses, shares = scores.weighted(-scores.chosen(labels).squeeze(scores.axis), labels, counted)
    return reduced(where(counted, losses, 0), reduction, shares)


class _Scores:
    """A model's output with its classes along `axis`, and their weights."""

    def __init__(self, name: str, input: Any, weight: Any) -> None:
        values = Tensor(node_of(input))
        if values.dtype not in FLOATS or not values.ndim:
            raise UnsupportedTypeError(f"{name}: the input is floats along an axis, not {values._node.spec}")
        self.name, self.values, self.axis = name, values, min(1, values.ndim - 1)
        self.classes = values.shape[self.axis]
        self.weights = None if weight is None else node_of(weight, values.dtype)
        if self.weights is not None and self.weights.shape != (self.classes,):
            raise ShapeError(f"{name}: weight {self.weights.shape} and input {values.shape} disagree on the classes")

    def checked(self, labels: Tensor, ignore_index: int) -> Tensor:
        shape = self.values.shape
        if labels.shape != (rows := shape[: self.axis] + shape[self.axis + 1 :]):
            hint = "; the classes lie along axis 1" * (labels.shape == shape[:-1])
            raise ShapeError(f"{self.name}: input {shape} needs labels of shape {rows}, not {labels.shape}{hint}")
        if labels.dtype in FLOATS:
            raise UnsupportedTypeError(f"{self.name}: labels are integers, not {labels.dtype}; use astype('int64')")
        return Tensor(apply(CheckLabels(self.classes, int(ignore_index)), labels._node))

    def chosen(self, labels: Tensor) -> Tensor:
        return Tensor(apply(TakeAlong(self.axis), self.values._node, expand_dims(labels, self.axis)._node))

    def weighted(self, losses: Tensor, labels: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The losses times their classes' weights, and each row's share of a mean."""
        if self.weights is None:
            return losses, counted
        shares = where(counted, Tensor(apply(Take(0), self.weights, labels._node)), 0)
        return times(shares, losses), shares
