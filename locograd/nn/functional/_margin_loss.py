"""Losses that compare scores, or the distances of vectors, against a margin."""

import inspect
from collections.abc import Callable
from typing import Any

from locograd._base.dtypes import DType
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.operands import as_integers, positions_along, required
from locograd._functions.dispatch.labels import by_label, paired, positional, same_shape
from locograd._functions.elementwise import minimum, sqrt, square, where
from locograd._functions.manipulation import broadcast_arrays
from locograd._graph import apply
from locograd._ops.indexing.gather import CheckIndices, TakeAlong
from locograd._tensor.tensor import Tensor, node_of
from locograd.linalg import norm
from locograd.nn._arguments import as_number, check_choice, to_working_dtype
from locograd.nn.functional._activation import logsigmoid, relu
from locograd.nn.functional._loss import Scores, binary_cross_entropy_with_logits, reduce_losses, same_shape_operands
from locograd.nn.functional._normalisation import normalize

_LEAST_SQUARED_LENGTH = 1e-12  # PyTorch's guard for the cosine of a vector of zeros


def _align_operands(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`paired`, also for operands that are given by keyword."""
    call = inspect.signature(function).bind(*arguments, **options)
    call.apply_defaults()
    return paired(function, call.args, call.kwargs)


def _hinge(x: Tensor) -> Tensor:
    """``max(x, 0)``. Unlike `relu`, and as in PyTorch's losses, it passes the gradient at zero."""
    return where(x < 0, 0, x)


@by_label(_align_operands)
def pairwise_distance(x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of ``x1 - x2 + eps`` along the last axis."""
    x, dtype = to_working_dtype(x1)
    differences = x - Tensor(node_of(x2, x.dtype)) + as_number(eps, x.dtype)
    return norm(differences, p, -1, keepdims=keepdim).astype(dtype)


@by_label(_align_operands)
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length below `eps` counts as `eps`."""
    x, dtype = to_working_dtype(x1)
    x, y = broadcast_arrays(x, Tensor(node_of(x2, x.dtype)))
    return (normalize(x, 2, dim, eps) * normalize(y, 2, dim, eps)).sum(dim).astype(dtype)


@by_label(same_shape)
def soft_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The logistic loss, ``log(1 + exp(-target * input))``, for targets of 1 and -1."""
    x, y, dtype = same_shape_operands("soft_margin_loss", input, target)
    return reduce_losses(-logsigmoid(x * y), reduction).astype(dtype)


@by_label(same_shape)
def hinge_embedding_loss(input: Any, target: Any, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """`input` where the target is 1, and ``max(margin - input, 0)`` where it is -1."""
    x, y, dtype = same_shape_operands("hinge_embedding_loss", input, target)
    losses = where(y != 1, _hinge(as_number(margin, x.dtype) - x), 0) + where(y != -1, x, 0)
    return reduce_losses(losses, reduction).astype(dtype)


@by_label(same_shape)
def margin_ranking_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """``max(margin - target * (input1 - input2), 0)``: a target of 1 wants `input1` higher, and -1 lower."""
    first, y, dtype = same_shape_operands("margin_ranking_loss", input1, target)
    second = same_shape_operands("margin_ranking_loss", input2, target)[0].astype(first.dtype)
    return reduce_losses(_hinge(as_number(margin, y.dtype) - y * (first - second)), reduction).astype(dtype)


@by_label(_align_operands)
def cosine_embedding_loss(
    input1: Any, input2: Any, target: Any, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """For each pair of rows, ``1 - cosine`` if the target is 1, and ``max(cosine - margin, 0)`` if it is -1."""
    a, dtype = to_working_dtype(input1)
    b, y = Tensor(node_of(input2, a.dtype)), Tensor(node_of(target))
    if a.ndim not in (1, 2) or a.shape != b.shape or y.shape not in (a.shape[:-1], (1,) * (a.ndim - 1)):
        raise ShapeError(
            f"cosine_embedding_loss: inputs {a.shape} and {b.shape} and target {y.shape} are not "
            "(N, D), (N, D) and (N,)"
        )
    first, second = (square(x).sum(-1) + _LEAST_SQUARED_LENGTH for x in (a, b))
    cosine = (a * b).sum(-1) / sqrt(first * second)
    losses = where(y == 1, 1 - cosine, 0) + where(y == -1, _hinge(cosine - as_number(margin, a.dtype)), 0)
    return reduce_losses(losses, reduction).astype(dtype)


@by_label(_align_operands)
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """``max(d(anchor, positive) - d(anchor, negative) + margin, 0)``, where ``d`` is `pairwise_distance`.

    With `swap`, the negative's distance is that to the nearer of the other two.
    """
    if margin <= 0:
        raise ArgumentError(f"triplet_margin_loss: margin must be positive, but is {margin}")
    x, dtype = to_working_dtype(anchor)
    near, far = (Tensor(node_of(other, x.dtype)) for other in (positive, negative))
    if not x.shape == near.shape == far.shape:
        raise ShapeError(
            f"triplet_margin_loss: anchor {x.shape}, positive {near.shape} and negative {far.shape} differ"
        )
    apart = pairwise_distance(x, far, p, eps)
    if swap:
        apart = minimum(apart, pairwise_distance(near, far, p, eps))
    losses = _hinge(as_number(margin, x.dtype) + pairwise_distance(x, near, p, eps) - apart)
    return reduce_losses(losses, reduction).astype(dtype)


def _rows_of_scores(name: str, input: Any) -> tuple[Tensor, DType]:
    x, dtype = to_working_dtype(input)
    if x.ndim not in (1, 2) or not x.shape[-1]:
        raise ShapeError(f"{name}: input {x.shape} is not (batch, classes), with or without the batch")
    return x, dtype


@by_label(positional)
def multi_margin_loss(
    input: Any, target: Any, p: int = 1, margin: float = 1.0, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    """The hinge loss of labels: the mean over classes of ``max(margin - input[label] + input[other], 0) ** p``."""
    name = "multi_margin_loss"
    check_choice(f"{name}: p", p, (1, 2))
    (x, dtype), labels = _rows_of_scores(name, input), Tensor(node_of(target))
    x = x[None] if x.ndim == 1 and labels.shape == (1,) else x
    scores = Scores(name, x, weight)
    labels = scores.check_labels(Tensor(apply(CheckIndices(scores.classes, from_the_end=False), labels._node)), -1)
    excess = relu(as_number(margin, x.dtype) - scores.at_labels(labels) + x)
    others = where(positions_along(x, -1) == labels[..., None], 0, excess if p == 1 else square(excess))
    losses, _ = scores.apply_weights(others.mean(-1), labels, labels >= 0)
    return reduce_losses(losses, reduction).astype(dtype)


@by_label(positional)
def multilabel_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The hinge loss of each of a row's labels against each other class, divided by the number of classes.

    `target` has the shape of `input`. A row of it lists the labels, and the first -1 ends the list.
    """
    name = "multilabel_margin_loss"
    (x, dtype), labels = _rows_of_scores(name, input), as_integers(name, target)
    if labels.shape != x.shape:
        raise ShapeError(f"{name}: input {x.shape} and target {labels.shape} differ")
    classes = x.shape[-1]
    labels = required(labels, (labels >= -1) & (labels < classes), f"{name}: a label is not -1 or below {classes}")
    listed = (labels < 0).cumsum(-1) == 0
    is_label = ((labels[..., None] == positions_along(x, -1)) & listed[..., None]).any(-2)
    own = Tensor(apply(TakeAlong(x.ndim - 1), node_of(x), node_of(where(listed, labels, 0))))
    terms = where(listed[..., None] & ~is_label[..., None, :], relu(1 - own[..., None] + x[..., None, :]), 0)
    return reduce_losses(terms.sum((-2, -1)) / classes, reduction).astype(dtype)


@by_label(_align_operands)
def multilabel_soft_margin_loss(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Tensor:
    """Each row's mean, along the last axis, of `binary_cross_entropy_with_logits`."""
    x, y, dtype = same_shape_operands("multilabel_soft_margin_loss", input, target)
    return reduce_losses(binary_cross_entropy_with_logits(x, y, weight, reduction="none").mean(-1), reduction).astype(
        dtype
    )
