"""Embedding layers."""

from typing import Any, Self

from locograd import random
from locograd._base.errors import ShapeError
from locograd._functions.creation import arange
from locograd._functions.elementwise import where
from locograd._tensor.tensor import Tensor
from locograd.nn._arguments import check_choice
from locograd.nn._layer import Layer
from locograd.nn._parameter import Parameter
from locograd.nn.functional._embedding import embedding, embedding_bag, padding_row


class Embedding(Layer):
    """A table of trained vectors, looked up by index. It starts standard normal, and may be sharded on either axis.

    The row `padding_idx` starts as zeros and gets no gradient. With `sparse`, the table is sharded over the locales,
    and `SparseAdam`, `Adagrad` and `SGD` update only the rows that were looked up. It has no `max_norm` or
    `scale_grad_by_freq`.
    """

    sparse = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        if sparse:
            self.sparse = True
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)
        table = random.normal(
            size=(num_embeddings, embedding_dim), dtype="float32", chunks=("auto" if sparse else -1, -1)
        )
        if self.padding_idx is not None:
            table = where(arange(num_embeddings, chunks=table.chunks[:1])[:, None] == self.padding_idx, 0, table)
        self.weight = Parameter(table, dtype=dtype)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None, *, sparse: bool = False
    ) -> Self:
        """An embedding with the given table, which keeps its chunks."""
        weight = Parameter(embeddings, requires_grad=not freeze)
        if weight.ndim != 2:
            raise ShapeError(f"Embedding: a table of shape {weight.shape} is not a matrix")
        layer = cls(weight.shape[0], weight.shape[1], padding_idx, sparse=sparse)
        layer.weight = weight
        return layer

    def forward(self, input: Any) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, sparse=self.sparse)


class ByteEmbedding(Embedding):
    """An `Embedding` of the 256 values of a byte, as vectors of `d_model`. PyTorch has no such layer."""

    def __init__(self, d_model: int, *, dtype: Any = None) -> None:
        super().__init__(256, d_model, dtype=dtype)

    def extra_repr(self) -> str:
        return str(self.embedding_dim)


class EmbeddingBag(Layer):
    """The "sum", "mean" or "max" of bags of an `Embedding`'s vectors; see `functional.embedding_bag`.

    It has no `max_norm` or `scale_grad_by_freq`, so its options are keyword-only.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: Any = None,
    ) -> None:
        check_choice("EmbeddingBag: mode", mode, ("sum", "mean", "max"))
        table = Embedding(num_embeddings, embedding_dim, padding_idx, sparse=sparse, dtype=dtype)
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, table.padding_idx
        self.mode, self.sparse, self.include_last_offset, self.weight = mode, sparse, include_last_offset, table.weight

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        *,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """Bags of the given table, which keeps its chunks."""
        weight = Embedding.from_pretrained(embeddings, freeze).weight
        layer = cls(
            *weight.shape, mode=mode, sparse=sparse, include_last_offset=include_last_offset, padding_idx=padding_idx
        )
        layer.weight = weight
        return layer

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
