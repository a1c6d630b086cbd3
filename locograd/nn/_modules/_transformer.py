"""PyTorch's transformer: the encoder and decoder layers, their stacks, and the whole."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from math import inf
from typing import Any, TypeAlias

from locograd._base.dtypes import FLOAT32
from locograd._base.errors import ArgumentError
from locograd._functions.creation import arange
from locograd._functions.elementwise import where
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import init
from locograd.nn._arguments import as_sizes, check_choice
from locograd.nn._kv_cache import KVCache
from locograd.nn._module import Module
from locograd.nn._modules._attention import MultiheadAttention
from locograd.nn._modules._containers import ModuleList
from locograd.nn._modules._dropout import Dropout
from locograd.nn._modules._linear import ACTIVATIONS, Linear
from locograd.nn._modules._normalisation import LayerNorm

Activation: TypeAlias = str | Callable[[Any], Tensor]


class _TransformerLayer(Module):
    """A residual block for each of `_ATTENTIONS`, and one for the feed-forward network."""

    _ATTENTIONS: tuple[str, ...]
    self_attn: MultiheadAttention
    norm1: LayerNorm

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if not callable(activation):
            check_choice(f"{type(self).__name__}: activation, unless a function,", activation, ACTIVATIONS)
        for name in self._ATTENTIONS:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype))
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm_first = norm_first
        blocks = range(1, len(self._ATTENTIONS) + 2)
        for number in blocks:
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
        for number in blocks:
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.activation = activation if callable(activation) else ACTIVATIONS[activation]

    def init_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty cache for `step`, with room for `capacity` tokens in each of `batch` rows."""
        return self.self_attn.init_cache(batch, capacity)

    def _cached_attention(self, x: Any, cache: Any, padding: Any) -> tuple[Tensor, KVCache]:
        def block(x: Tensor) -> Tensor:
            nonlocal cache
            mixed, cache = self.self_attn.step(x, cache, padding)
            return mixed

        return self._residual(1, x, block), cache

    def _residual(self, number: int, x: Any, block: Callable[[Tensor], Tensor]) -> Tensor:
        norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
        # The sum has the norms' dtype, which mixed precision leaves wide.
        x = Tensor(node_of(x, node_of(self.norm1.weight).dtype))
        result: Tensor = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return result

    def _feed_forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return result


def _attending(
    attention: MultiheadAttention, mask: Any, padding: Any, is_causal: bool, memory: Any = None
) -> Callable[[Tensor], Tensor]:
    """The block that attends to `memory`, or without one to its own input."""

    def block(x: Tensor) -> Tensor:
        seen = x if memory is None else memory
        options = {"key_padding_mask": padding, "attn_mask": mask, "is_causal": is_causal}
        result: Tensor = attention(x, seen, seen, need_weights=False, **options)[0]
        return result

    return block


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then a feed-forward network, each with a residual connection and a `LayerNorm`.

    Parameters
    ----------
    d_model, nhead, dim_feedforward : int
    dropout : float
    activation : {"relu", "gelu"} or callable
    layer_norm_eps : float
    batch_first : bool
        Sequences are ``(batch, length, d_model)`` instead of ``(length, batch, d_model)``.
    norm_first : bool
        Normalise the input of each block, instead of the sum after it.
    bias : bool
    """

    _ATTENTIONS = ("self_attn",)

    def forward(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
    ) -> Tensor:
        """Record the output. The masks are those of `MultiheadAttention`; `is_causal` needs none."""
        x = self._residual(1, src, _attending(self.self_attn, src_mask, src_key_padding_mask, is_causal))
        return self._residual(2, x, self._feed_forward)

    def step(self, src: Any, cache: Any, src_key_padding_mask: Any = None) -> tuple[Tensor, KVCache]:
        """The causal output for new tokens, and the next cache. See `MultiheadAttention.step`."""
        x, cache = self._cached_attention(src, cache, src_key_padding_mask)
        return self._residual(2, x, self._feed_forward), cache


class TransformerDecoderLayer(_TransformerLayer):
    """A `TransformerEncoderLayer` that, after its self-attention, also attends to an encoder's output."""

    _ATTENTIONS = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Record the output. The masks are those of `MultiheadAttention`; being causal needs none."""
        memory = Tensor(node_of(memory))
        x = self._residual(1, tgt, _attending(self.self_attn, tgt_mask, tgt_key_padding_mask, tgt_is_causal))
        x = self._residual(
            2, x, _attending(self.multihead_attn, memory_mask, memory_key_padding_mask, memory_is_causal, memory)
        )
        return self._residual(3, x, self._feed_forward)

    def step(
        self, tgt: Any, cache: Any, memory: Any, tgt_key_padding_mask: Any = None, memory_key_padding_mask: Any = None
    ) -> tuple[Tensor, KVCache]:
        """The causal output for new tokens, and the next cache. The keys and values of `memory` are not cached."""
        memory = Tensor(node_of(memory))
        x, cache = self._cached_attention(tgt, cache, tgt_key_padding_mask)
        x = self._residual(2, x, _attending(self.multihead_attn, None, memory_key_padding_mask, False, memory))
        return self._residual(3, x, self._feed_forward), cache


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        (self.num_layers,) = as_sizes(f"{type(self).__name__}: num_layers", num_layers, 1, least=0)
        self.layers = ModuleList(deepcopy(layer) for _ in range(num_layers))
        self.norm = norm

    def init_cache(self, batch: int, capacity: int) -> list[KVCache]:
        """An empty cache for each layer, for `step`."""
        return [layer.init_cache(batch, capacity) for layer in self.layers]

    def _step_layers(self, x: Any, caches: Sequence[Any], *inputs: Any) -> tuple[Tensor, list[KVCache]]:
        if not isinstance(caches, tuple | list) or isinstance(caches, KVCache) or len(caches) != len(self.layers):
            raise ArgumentError(f"{type(self).__name__}.step takes a list of {len(self.layers)} caches, one a layer")
        caches = list(caches)
        for number, layer in enumerate(self.layers):
            x, caches[number] = layer.step(x, caches[number], *inputs)
        return x if self.norm is None else self.norm(x), caches

    def _through_layers(self, x: Any, *inputs: Any, **options: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *inputs, **options)
        result: Tensor = x if self.norm is None else self.norm(x)
        return result


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, which start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` make no difference: padded positions are computed as in training.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Tensor:
        """Record the output. Every layer is given the masks."""
        return self._through_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )

    def step(self, src: Any, caches: Sequence[Any], src_key_padding_mask: Any = None) -> tuple[Tensor, list[KVCache]]:
        """The causal output for new tokens, and the next cache of each layer."""
        return self._step_layers(src, caches, src_key_padding_mask)


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, which start with its weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Record the output. Every layer is given `memory` and the masks."""
        return self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )

    def step(
        self,
        tgt: Any,
        caches: Sequence[Any],
        memory: Any,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
    ) -> tuple[Tensor, list[KVCache]]:
        """The causal output for new tokens, and the next cache of each layer."""
        return self._step_layers(tgt, caches, memory, tgt_key_padding_mask, memory_key_padding_mask)


class Transformer(Module):
    """An encoder and a decoder, each ending in a `LayerNorm`. See `TransformerEncoderLayer` for the options.

    All matrices start from `init.xavier_uniform_`, those of a custom encoder or decoder too.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        def stack(kind: Callable[..., Module], of: type[_TransformerLayer], count: int) -> Module:
            options = (dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias)
            layer = of(d_model, nhead, *options, dtype=dtype)
            return kind(layer, count, LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Record the decoder's output for `tgt`, given the encoder's for `src`."""
        result: Tensor = self.decoder(
            tgt,
            self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal),
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return result

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: Any = None) -> Tensor:
        """The mask that hides later positions: ``-inf`` above the diagonal, and zero elsewhere."""
        return where(arange(sz) > arange(sz)[:, None], -inf, 0.0).astype(FLOAT32 if dtype is None else dtype)
