"""Looking up rows of a table, and one-hot vectors."""

from typing import Any, Self

from locograd import random
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError
from locograd._functions.creation import arange
from locograd._functions.elementwise import where
from locograd._functions.gather import take_node
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import CheckIndices
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._layer import Layer
from locograd.nn._parameter import Parameter


def _checked(indices: Any, count: int) -> Node:
    return apply(CheckIndices(count, from_the_end=False), node_of(indices))


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"embedding: padding_idx {padding_idx} is not one of the table's {rows} rows")
    return int(padding_idx) % rows


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at the integers `input`. The row `padding_idx` gets no gradient."""
    table = node_of(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: weight {table.shape} is not a matrix")
    indices = _checked(input, table.shape[0])
    rows = Tensor(take_node(table, indices, 0))
    if padding_idx is None:
        return rows
    return where(Tensor(indices)[..., None] == _padding_row(padding_idx, table.shape[0]), rows.detach(), rows)


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """int64 vectors along a new last axis. Without `num_classes`, the largest label is computed at once."""
    labels = Tensor(node_of(tensor))
    if num_classes == -1 and labels.size:
        num_classes = max(int(labels.max()), 0) + 1
    if num_classes < 1:
        raise ArgumentError(f"one_hot: labels of shape {labels.shape} need a positive num_classes, not {num_classes}")
    return (Tensor(_checked(labels, num_classes))[..., None] == arange(num_classes)).astype(INT64)


class Embedding(Layer):
    """A table of vectors, at first standard normal. The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None, *, dtype: Any = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else _padding_row(padding_idx, num_embeddings)
        table = random.normal(size=(num_embeddings, embedding_dim), dtype="float32", chunks=-1)
        if self.padding_idx is not None:
            table = where(arange(num_embeddings, chunks=-1)[:, None] == self.padding_idx, 0, table)
        self.weight = Parameter(table, dtype=dtype)

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """An embedding with the given table, in its chunks."""
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ShapeError(f"Embedding: a table of shape {weight.shape} is not a matrix")
        layer = cls(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def forward(self, x: Any) -> Tensor:
        return embedding(x, self.weight, self.padding_idx)
