"""Multi-head attention, and a transformer block."""

from functools import reduce
from typing import Any

from locograd import random
from locograd._base.chunks import Shape
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import arange, zeros
from locograd._functions.manipulation import broadcast_to, concatenate
from locograd._functions.padding import pad
from locograd._graph import Node
from locograd._ops.math.elementwise import add
from locograd._ops.movement.shape import reshape
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import init
from locograd.nn._arguments import check_probability
from locograd.nn._kv_cache import KVCache, as_cache
from locograd.nn._module import Module
from locograd.nn._modules._activation import GELU
from locograd.nn._modules._containers import Sequential
from locograd.nn._modules._linear import Linear
from locograd.nn._modules._normalisation import LayerNorm
from locograd.nn._parameter import Parameter
from locograd.nn.functional._attention import as_bias, attend
from locograd.nn.functional._dropout import dropout
from locograd.nn.functional._linear import linear


class MultiheadAttention(Module):
    """Attention with `num_heads` heads, between learned projections.

    Unlike in PyTorch, `is_causal` needs no `attn_mask` and can be combined with one, and a query that sees no key
    gives zeros, never NaN.

    Parameters
    ----------
    embed_dim : int
        The width of the queries and of the result.
    num_heads : int
    dropout : float
        The chance that a weight is dropped while training.
    bias : bool
        Whether the projections have biases.
    add_bias_kv, add_zero_attn : bool
        Give every query one more key and value to see: a learned pair, or zeros.
    kdim, vdim : int, optional
        The widths of the keys and values, if they are not `embed_dim`.
    batch_first : bool
        Sequences are ``(batch, length, width)`` instead of ``(length, batch, width)``.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ArgumentError(f"MultiheadAttention: {num_heads} heads do not divide a width of {embed_dim}")
        check_probability("MultiheadAttention: dropout", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def matrix(*shape: int) -> Parameter:
            return init.xavier_uniform_(Parameter(zeros(shape, chunks=-1), dtype=dtype))

        def extra() -> Parameter:
            return Parameter(random.normal(0, embed_dim**-0.5, (1, 1, embed_dim), dtype="float32"), dtype=dtype)

        alike = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = matrix(3 * embed_dim, embed_dim) if alike else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if alike else matrix(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim), dtype=dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)
        self.bias_k = extra() if add_bias_kv else None
        self.bias_v = extra() if add_bias_kv else None

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the attention weights, which cost nothing unless they are used.

        In both masks True hides a key, and floats are added to the scores. `key_padding_mask` is ``(batch, S)``;
        `attn_mask` is ``(L, S)`` or ``(batch * num_heads, L, S)``. `is_causal` needs no mask.
        """
        inputs = [Tensor(node_of(x)) for x in (query, key, value)]
        batched = inputs[0].ndim == 3
        query_first, key_first, _ = inputs = self._with_batch_first(inputs)
        (batch, queries, _), keys = query_first.shape, key_first.shape[1]
        extras = (self.bias_k is not None) + self.add_zero_attn
        future = None
        if extras and is_causal:  # the extra keys come last, yet all may see them
            future, is_causal = arange(keys) > arange(queries)[:, None], False
        bias = self._bias(attn_mask, key_padding_mask, future, batch if batched else None, queries, keys)
        if bias and extras:
            bias = pad(Tensor(bias), [(0, 0)] * (bias.ndim - 1) + [(0, extras)])._node
        if query is key is value and self.in_proj_weight is not None and not extras:
            projected = linear(query_first, self.in_proj_weight, self.in_proj_bias)
            vectors = [projected.reshape(batch, queries, 3, self.num_heads, self.head_dim).transpose(0, 3, 2, 1, 4)]
        else:
            vectors = [self._project(number, x) for number, x in enumerate(inputs)]
        nodes = [x._node for x in vectors]
        attended = attend(nodes, bias, self.dropout * self.training, is_causal, with_weights=need_weights)
        result = self.out_proj(Tensor(attended.values).swapaxes(1, 2).reshape(batch, queries, self.embed_dim))
        weights = None if attended.weights is None else Tensor(attended.weights)
        if weights is not None and average_attn_weights:
            weights = weights.mean(1)
        if not batched:
            return result[0], None if weights is None else weights[0]
        return result if self.batch_first else result.swapaxes(0, 1), weights

    def init_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty cache for `step`, with room for `capacity` tokens in each of `batch` rows."""
        return KVCache.empty(batch, self.num_heads, capacity, self.head_dim, dtype=self.out_proj.weight.dtype)

    def step(self, x: Any, cache: Any, key_padding_mask: Any = None) -> tuple[Tensor, KVCache]:
        """Causal self-attention of new tokens, to themselves and to those in `cache`: the result, and the next cache.

        `x` is a batch of sequences, as for `forward`: a prompt, or one token. `key_padding_mask` is of booleans, and
        for the new tokens only; the cache remembers it.
        """
        if self.in_proj_weight is None or self.bias_k is not None or self.add_zero_attn:
            raise ArgumentError("MultiheadAttention.step takes no kdim, vdim, add_bias_kv or add_zero_attn")
        x, cache = Tensor(node_of(x)), as_cache("MultiheadAttention.step", cache)
        if x.ndim != 3 or x.shape[2] != self.embed_dim:
            form = "batch, tokens" if self.batch_first else "tokens, batch"
            raise ShapeError(f"MultiheadAttention.step: input {x.shape} is not ({form}, {self.embed_dim})")
        x = x if self.batch_first else x.swapaxes(0, 1)
        (batch, tokens, _), projected = x.shape, linear(x, self.in_proj_weight, self.in_proj_bias)
        heads = projected.reshape(batch, tokens, 3 * self.num_heads, self.head_dim).swapaxes(1, 2)
        query, key, value = (heads[:, i * self.num_heads : (i + 1) * self.num_heads] for i in range(3))
        cache = cache.append(key, value, key_padding_mask)
        bias = as_bias("MultiheadAttention.step", cache.attn_mask(tokens), query.dtype, true_hides=False)
        vectors = [node_of(part, query.dtype) for part in (query, cache.keys, cache.values)]
        attended = Tensor(attend(vectors, bias, self.dropout * self.training, False).values)
        result = self.out_proj(attended.swapaxes(1, 2).reshape(batch, tokens, self.embed_dim))
        return result if self.batch_first else result.swapaxes(0, 1), cache

    def _with_batch_first(self, inputs: list[Tensor]) -> list[Tensor]:
        shapes = [x.shape for x in inputs]
        if {x.ndim for x in inputs} in ({2}, {3}):
            q, k, v = (x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1) for x in inputs)
            widths = (q.shape[2], k.shape[2], v.shape[2])
            if widths == (self.embed_dim, self.kdim, self.vdim) and len(q) == len(k) and k.shape[:2] == v.shape[:2]:
                return [q, k, v]
        form = "(batch, {}, {})" if self.batch_first else "({}, batch, {})"
        raise ShapeError(
            f"MultiheadAttention: query {shapes[0]}, key {shapes[1]} and value {shapes[2]} are not "
            f"{form.format('L', self.embed_dim)}, {form.format('S', self.kdim)} and {form.format('S', self.vdim)}"
        )

    def _bias(
        self, attn_mask: Any, padding: Any, future: Any, batch: int | None, queries: int, keys: int
    ) -> Node | None:
        rows, heads = 1 if batch is None else batch, self.num_heads
        pairs = (queries, keys)
        masks: list[tuple[str, Any, dict[Shape, Shape]]] = [
            ("attn_mask", attn_mask, {pairs: pairs, (rows * heads, *pairs): (rows, heads, *pairs)}),
            ("key_padding_mask", padding, {(keys,) if batch is None else (batch, keys): (rows, 1, 1, keys)}),
            ("is_causal", future, {pairs: pairs}),
        ]
        terms = []
        for name, mask, shapes in masks:
            if mask is not None:
                term = as_bias(f"MultiheadAttention: {name}", mask, self.out_proj.weight.dtype, true_hides=True)
                if term.shape not in shapes:
                    wanted = " or ".join(map(str, shapes))
                    raise ShapeError(f"MultiheadAttention: {name} has shape {term.shape} instead of {wanted}")
                terms.append(reshape(term, shapes[term.shape]))
        return reduce(add, terms) if terms else None

    def _project(self, number: int, x: Tensor) -> Tensor:
        """The queries, keys or values, as ``(batch, heads, length, head_dim)``."""
        rows = slice(number * self.embed_dim, (number + 1) * self.embed_dim)
        own = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[number]
        weight = own if self.in_proj_weight is None else self.in_proj_weight[rows]
        x = linear(x, weight, None if self.in_proj_bias is None else self.in_proj_bias[rows])
        if (extra := (None, self.bias_k, self.bias_v)[number]) is not None:
            x = concatenate([x, broadcast_to(extra, (len(x), 1, self.embed_dim))], 1)
        if number and self.add_zero_attn:
            x = pad(x, [(0, 0), (0, 1), (0, 0)])
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}" + ", batch_first=True" * self.batch_first


class TransformerBlock(Module):
    """A pre-norm transformer layer: ``x + attention(norm(x))``, then ``x + feed_forward(norm(x))``.

    It takes ``(batch, length, d_model)`` of any length. PyTorch's nearest is `TransformerEncoderLayer` with
    ``norm_first=True, batch_first=True``, whose arguments and parameter names differ.

    Parameters
    ----------
    d_model, n_heads : int
    d_ff : int, optional
        The width of the feed-forward layer, whose GELU is the "tanh" one; by default ``4 * d_model``.
    causal : bool
        Whether a position sees only those up to itself.
    dropout : float
        Of the attention weights, and of both terms that are added to `x`.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int = 1,
        d_ff: int | None = None,
        *,
        causal: bool = True,
        dropout: float = 0.0,
        dtype: Any = None,
    ) -> None:
        self.d_model, self.d_ff = d_model, 4 * d_model if d_ff is None else d_ff
        self.causal, self.dropout = causal, dropout
        self.attention_norm = LayerNorm(d_model, dtype=dtype)
        self.attention = MultiheadAttention(d_model, n_heads, dropout, batch_first=True, dtype=dtype)
        self.feed_forward_norm = LayerNorm(d_model, dtype=dtype)
        self.feed_forward = Sequential(
            Linear(d_model, self.d_ff, dtype=dtype), GELU("tanh"), Linear(self.d_ff, d_model, dtype=dtype)
        )

    def forward(self, x: Any, key_padding_mask: Any = None) -> Tensor:
        """Record the output. No position attends to one at which `key_padding_mask`, ``(batch, length)``, is True."""
        x = self._as_residual(x)
        normed = self.attention_norm(x)
        mixed, _ = self.attention(normed, normed, normed, key_padding_mask, need_weights=False, is_causal=self.causal)
        return self._after_attention(x, mixed)

    def init_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty cache for `step`, with room for `capacity` tokens in each of `batch` rows."""
        return self.attention.init_cache(batch, capacity)

    def step(self, x: Any, cache: Any, key_padding_mask: Any = None) -> tuple[Tensor, KVCache]:
        """The output for new tokens, ``(batch, tokens, d_model)``, that follow those in `cache`; and the next cache.

        `key_padding_mask` is for the new tokens only. In a loop, call it within `lg.jit`, or persist the cache.
        """
        if not self.causal:
            raise ArgumentError("TransformerBlock.step needs causal=True, or new tokens would change the earlier ones")
        x = self._as_residual(x)
        mixed, cache = self.attention.step(self.attention_norm(x), cache, key_padding_mask)
        return self._after_attention(x, mixed), cache

    def _as_residual(self, x: Any) -> Tensor:
        """The sum has the norms' dtype, which mixed precision leaves wide."""
        return Tensor(node_of(x, node_of(self.attention_norm.weight).dtype))

    def _after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + dropout(mixed, self.dropout, self.training)
        result: Tensor = x + dropout(self.feed_forward(self.feed_forward_norm(x)), self.dropout, self.training)
        return result

    def extra_repr(self) -> str:
        return f"causal={self.causal}" + f", dropout={self.dropout}" * bool(self.dropout)
