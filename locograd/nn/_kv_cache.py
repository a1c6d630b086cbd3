"""`KVCache`: the keys and values of the tokens so far, for generating with attention."""

from typing import Any, NamedTuple

from locograd._base.dtypes import BOOL, FLOAT32, INT64
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.creation import arange, zeros
from locograd._functions.elementwise import where
from locograd._graph import apply
from locograd._ops.check import assert_where
from locograd._ops.indexing.gather import Take
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes


class KVCache(NamedTuple):
    """The keys and values that one attention layer has seen, in tensors of a fixed capacity.

    It is a tuple of tensors, and never changes: `append` gives a new cache of the same shapes. So one plan serves all
    tokens, and an older cache stays valid. Make one with a layer's ``init_cache``, or with `empty`.

    Examples
    --------
    >>> q = k = v = lg.ones((1, 2, 3, 4), "float32")  # batch, heads, tokens, depth
    >>> cache = lg.nn.KVCache.empty(1, 2, 16, 4).append(k, v)
    >>> y = lg.nn.functional.scaled_dot_product_attention(q, cache.keys, cache.values, cache.attn_mask(3))
    >>> y.shape, cache.length.item()
    ((1, 2, 3, 4), 3)
    """

    keys: Tensor
    """``(batch, heads, capacity, head_dim)``."""
    values: Tensor
    """``(batch, heads, capacity, value_dim)``."""
    padding: Tensor
    """``(batch, capacity)``: True for the tokens that were appended as padding."""
    length: Tensor
    """The number of tokens so far, padding included, and so the position of the next."""

    @classmethod
    def empty(
        cls, batch: int, heads: int, capacity: int, head_dim: int, value_dim: int | None = None, *, dtype: Any = None
    ) -> "KVCache":
        """A cache with room for `capacity` tokens in each row. By default `value_dim` is `head_dim`, in float32."""
        sizes = (batch, heads, capacity, head_dim, head_dim if value_dim is None else value_dim)
        *shape, head_dim, value_dim = as_sizes("KVCache: the batch, heads, capacity and widths", sizes, len(sizes))
        dtype = FLOAT32 if dtype is None else dtype
        keys, values = (zeros((*shape, width), dtype, chunks=-1) for width in (head_dim, value_dim))
        return cls(keys, values, zeros((batch, capacity), BOOL, chunks=-1), Tensor(node_of(0, INT64)))

    @property
    def capacity(self) -> int:
        """The most tokens that a row can hold."""
        return self.keys.shape[2]

    def append(self, key: Any, value: Any, key_padding_mask: Any = None) -> "KVCache":
        """This cache with more tokens, whose `key` and `value` are ``(batch, heads, tokens, width)``.

        No query will see a token at which `key_padding_mask`, ``(batch, tokens)``, is True. If the tokens do not
        fit, computing the new cache raises an error.
        """
        key, value = Tensor(node_of(key, self.keys.dtype)), Tensor(node_of(value, self.values.dtype))
        (batch, heads, capacity, _), count = self.keys.shape, key.shape[2] if key.ndim == 4 else 0
        widths = (self.keys.shape[3], self.values.shape[3])
        if [key.shape, value.shape] != [(batch, heads, count, width) for width in widths] or not count:
            wanted = " and ".join(f"({batch}, {heads}, tokens, {width})" for width in widths)
            raise ShapeError(f"KVCache: key {key.shape} and value {value.shape} are not {wanted}, with a token or more")
        full = f"KVCache: the tokens exceed its capacity of {capacity}; make it with a larger one"
        if count > capacity:
            raise ArgumentError(full)
        start = Tensor(assert_where(self.length._node, (self.length <= capacity - count)._node, full))
        places = arange(capacity, chunks=-1) - start  # among the new tokens
        is_new = places == 0 if count == 1 else (places >= 0) & (places < count)

        def written(old: Tensor, new: Tensor, axis: int) -> Tensor:
            spread = new if count == 1 else Tensor(apply(Take(axis), new._node, places._node))
            return where(is_new[:, None] if axis == 2 else is_new, spread, old)

        padding = self.padding
        if key_padding_mask is not None:
            padding = written(padding, _as_padding(key_padding_mask, (batch, count)), 1)
        return KVCache(written(self.keys, key, 2), written(self.values, value, 2), padding, start + count)

    def attn_mask(self, queries: int) -> Tensor:
        """What the last `queries` tokens may see: booleans of the shape ``(batch, 1, queries, capacity)``.

        Give it to `scaled_dot_product_attention`, without `is_causal`: it is causal already.
        """
        (queries,) = as_sizes("KVCache: queries", queries, 1)
        slots = arange(self.capacity, chunks=-1)
        is_seen = slots < self.length if queries == 1 else slots <= self.length - arange(queries, 0, -1)[:, None]
        return is_seen & ~self.padding[:, None, None]

    def select(self, rows: Any) -> "KVCache":
        """The cache of these rows of the batch, which may repeat, as a search's beams do; or of a mask's rows."""
        rows = Tensor(node_of(rows))
        if rows.ndim != 1:
            raise ShapeError(f"KVCache: rows must have one dimension, not the shape {rows.shape}")
        keys, values, padding = (part[rows] for part in self[:3])
        return KVCache(keys, values, padding, self.length)


def _as_padding(mask: Any, shape: tuple[int, int]) -> Tensor:
    padding = Tensor(node_of(mask))
    if padding.dtype != BOOL:
        raise UnsupportedTypeError(f"KVCache: key_padding_mask is of booleans, not {padding.dtype}")
    if padding.shape != shape:
        raise ShapeError(f"KVCache: key_padding_mask has shape {padding.shape} instead of {shape}, of the new tokens")
    return padding


def as_cache(name: str, cache: Any) -> KVCache:
    """A cache may come as a plain sequence of its tensors, as from `lg.persist`."""
    if isinstance(cache, tuple | list) and [getattr(part, "ndim", None) for part in cache] == [4, 4, 2, 0]:
        return KVCache(*(Tensor(node_of(part)) for part in cache))
    raise UnsupportedTypeError(f"{name} takes a KVCache, as from init_cache(), not a {type(cache).__name__} like this")
