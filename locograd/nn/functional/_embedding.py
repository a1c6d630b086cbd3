"""Looking up rows of a table, and one-hot vectors."""

from typing import Any

from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError
from locograd._functions.creation import arange
from locograd._functions.elementwise import where
from locograd._functions.gather import take_node
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import CheckIndices
from locograd._tensor.tensor import Tensor, node_of


def _check_indices(indices: Any, count: int) -> Node:
    return apply(CheckIndices(count, from_the_end=False), node_of(indices))


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"embedding: padding_idx {padding_idx} is not one of the table's {rows} rows")
    return int(padding_idx) % rows


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the indices `input`. The row `padding_idx` gets no gradient.

    An index outside the table raises when it is computed. There is no `max_norm`, `scale_grad_by_freq` or `sparse`.
    """
    table = node_of(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: weight {table.shape} is not a matrix")
    indices = _check_indices(input, table.shape[0])
    rows = Tensor(take_node(table, indices, 0))
    if padding_idx is None:
        return rows
    return where(Tensor(indices)[..., None] == padding_row(padding_idx, table.shape[0]), rows.detach(), rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """One-hot int64 vectors along a new last axis. Without `num_classes`, the largest label is computed at once."""
    labels = Tensor(node_of(tensor))
    if num_classes == -1 and labels.size:
        num_classes = max(int(labels.max()), 0) + 1
    if num_classes < 1:
        raise ArgumentError(f"one_hot: labels of shape {labels.shape} need a positive num_classes, not {num_classes}")
    return (Tensor(_check_indices(labels, num_classes))[..., None] == arange(num_classes)).astype(INT64)
