"""A classifier's last layer and its loss in one, so that the logits of a large batch need never exist whole."""

import re
from dataclasses import dataclass
from math import prod
from typing import Any

from locograd._base.dtypes import FLOATS, accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.dispatch.labels import by_label, positional
from locograd._ops.movement.rechunking import refined_sizes
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes
from locograd.nn.functional._linear import linear
from locograd.nn.functional._loss import cross_entropy


@dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """How `LinearCrossEntropyLoss` chunks its batch.

    Parameters
    ----------
    allow_retain_graph : bool
        It makes no difference.
    batch_chunk_size : int, optional
        The most rows in a chunk.
    chunking_method : str or None
        Without `batch_chunk_size`: "auto" and "aspect_ratio" make a chunk of the logits about as large as the whole
        input, "aspect_ratio:N" makes it N times smaller, and None keeps the input's chunks.
    acc_policy : str
        It makes no difference.
    acc_dtype : optional
        The dtype of the logits. By default it is the weight's, or float32 for a half type.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: Any = None

    def __post_init__(self) -> None:
        if self.batch_chunk_size is not None:
            as_sizes("batch_chunk_size", self.batch_chunk_size, 1)
        method = self.chunking_method
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:[1-9]\d*)?", method):
            raise ArgumentError(f"chunking_method is 'auto', 'aspect_ratio', 'aspect_ratio:N' or None, not {method!r}")


def _most_rows(options: LinearCrossEntropyOptions, rows: int, features: int, logits: int) -> int:
    if options.batch_chunk_size is not None or options.chunking_method is None:
        return options.batch_chunk_size or rows
    return max(rows * features // max(logits * int(options.chunking_method.partition(":")[2] or 1), 1), 1)


@by_label(positional)
def linear_cross_entropy(
    input: Any,
    linear_weight: Any,
    target: Any,
    *,
    linear_bias: Any = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """The `cross_entropy` of ``linear(input, linear_weight, linear_bias)``, in chunks of rows if `options` are given.

    `input` is ``(batch, features)`` or ``(features,)``, and `linear_weight` is ``(classes, ..., features)``.
    """
    name, x, matrix = "linear_cross_entropy", Tensor(node_of(input)), Tensor(node_of(linear_weight))
    if x.ndim not in (1, 2) or matrix.ndim < 2 or x.shape[-1] != matrix.shape[-1] or (x.ndim == 1 and matrix.ndim > 2):
        raise ShapeError(
            f"{name}: input {x.shape} and linear_weight {matrix.shape} are not (batch, features) and "
            "(classes, ..., features), nor (features,) and (classes, features)"
        )
    *outputs, features = matrix.shape
    dtype, width, labels = matrix.dtype, prod(outputs), Tensor(node_of(target))
    bias = None if linear_bias is None else Tensor(node_of(linear_bias))
    if bias is not None and bias.shape != tuple(outputs):
        raise ShapeError(f"{name}: linear_bias {bias.shape} does not fit linear_weight {matrix.shape}")
    if ignore_index is not None and labels.dtype in FLOATS:
        raise ArgumentError(f"{name}: ignore_index is for labels, not for targets of {labels.dtype}")
    if options is not None:
        matrix = matrix.astype(accumulator(dtype) if options.acc_dtype is None else options.acc_dtype)
        if x.ndim == 2 and len(x):
            x = x.rechunk({0: refined_sizes(x.chunks[0], _most_rows(options, len(x), features, width))})
    logits = linear(x, matrix.reshape(width, features), None if bias is None else bias.reshape(width))
    return cross_entropy(
        logits.reshape(*x.shape[:-1], *outputs),
        labels,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    ).astype(dtype)
