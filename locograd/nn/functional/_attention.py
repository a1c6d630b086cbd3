"""Scaled dot-product attention: checks the arguments, and records one fused op."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

from locograd._base.chunks import Shape
from locograd._base.dtypes import BOOL, FLOATS, DType, accumulator
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._graph import Node, apply
from locograd._ops.linalg.contract import matmul
from locograd._ops.math.elementwise import broadcast_axes, cast, multiply, where
from locograd._ops.movement.shape import broadcast, reshape
from locograd._ops.nn.attention import Attention, AttentionParams
from locograd._ops.sources import literal
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_number, check_probability

_NAME = "scaled_dot_product_attention"


class AttentionResult(NamedTuple):
    """The weighted sums of the values, and the attention weights if they were asked for."""

    values: Node
    weights: Node | None


def as_bias(name: str, mask: Any, dtype: DType, *, true_hides: bool) -> Node:
    """The term that `mask` adds to the scores. PyTorch's layer and function disagree on what True means."""
    node, wide = node_of(mask), accumulator(dtype)
    if node.dtype == BOOL:
        hidden, shown = literal(-inf, wide), literal(0, wide)
        return where(node, hidden, shown) if true_hides else where(node, shown, hidden)
    if node.dtype not in FLOATS:
        raise UnsupportedTypeError(f"{name} is of booleans or floats, not {node.dtype}")
    return cast(node, wide)


def attend(
    vectors: Sequence[Node],
    bias: Node | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    with_weights: bool = False,
) -> AttentionResult:
    """Record attention. `vectors` are queries, keys and values with the same leading axes, or one stack of them."""
    stacked, dtype, (*leading, queries, depth) = len(vectors) == 1, vectors[0].dtype, vectors[0].shape
    scores = (*leading[: len(leading) - stacked], queries, vectors[-1].shape[-2])
    operands = [cast(node, accumulator(dtype)) for node in vectors]
    if bias:
        operands.append(reshape(bias, (1,) * (len(scores) - bias.ndim) + bias.shape))
    if 0 < dropout < 1:
        operands += STREAM.bits(scores).inputs
    scale = max(depth, 1) ** -0.5 if scale is None else float(scale)
    params = AttentionParams(scores, scale, bool(causal), float(dropout % 1), stacked, bias is not None)
    if scores[-1]:
        values = apply(Attention(params), *operands)
        weights = params.dropped(params.softmax(operands), operands) if with_weights else None
    else:
        weights = broadcast(literal(0, operands[0].dtype), scores)
        values = matmul(weights, params.unstacked(operands[: len(vectors)])[-1])
    if dropout == 1:
        values, weights = multiply(values, 0), weights and multiply(weights, 0)
    return AttentionResult(cast(values, dtype), weights and cast(weights, dtype))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.mT * scale + mask) @ value``, fused so that the scores never exist whole.

    Unlike in PyTorch, `is_causal` can be combined with a mask, and `scale` may be a tensor.

    Parameters
    ----------
    query, key, value : Tensor
        Of shapes ``(..., L, E)``, ``(..., S, E)`` and ``(..., S, V)``. The leading axes broadcast, and may be chunked.
    attn_mask : Tensor, optional
        Broadcasts to ``(..., L, S)``. True lets a query see a key; floats are added to the scores. A query that
        sees no key gives zeros.
    dropout_p : float
        The chance that a weight is dropped, whether or not a model is training.
    is_causal : bool
        Query ``i`` sees only keys up to ``i``. It may be combined with a mask.
    scale : float or Tensor, optional
        By default ``E ** -0.5``.
    enable_gqa : bool
        Keys and values have fewer heads, along axis -3, each shared by a group of the queries' heads.
    """
    vectors = [node_of(query), node_of(key), node_of(value)]
    check_probability(f"{_NAME}: dropout_p", dropout_p)
    if vectors[0].dtype not in FLOATS or len({node.dtype for node in vectors}) > 1:
        listed = ", ".join(str(node.dtype) for node in vectors)
        raise UnsupportedTypeError(f"{_NAME}: query, key and value are floats of one type, not {listed}")
    q, k, v = (node.shape for node in vectors)
    if min(map(len, (q, k, v))) < 2 + enable_gqa or q[-1] != k[-1] or k[-2] != v[-2]:
        heads = "heads, " * enable_gqa
        raise ShapeError(
            f"{_NAME}: query {q}, key {k} and value {v} are not "
            f"(..., {heads}L, E), (..., {heads}S, E) and (..., {heads}S, V)"
        )
    if isinstance(scale, Tensor):  # a learnt temperature
        vectors[0], scale = node_of(Tensor(vectors[0]) * as_number(scale, vectors[0].dtype)), 1.0
    if enable_gqa:
        vectors[1:] = [_repeat_heads(node, q[-3]) for node in vectors[1:]]
    leading, _ = broadcast_axes(_NAME, [node.shape[:-2] for node in vectors])
    bias = None
    if attn_mask is not None:
        bias = as_bias(f"{_NAME}: attn_mask", attn_mask, vectors[0].dtype, true_hides=False)
        if not _broadcasts(bias.shape, scores := (*leading, q[-2], k[-2])):
            raise ShapeError(f"{_NAME}: attn_mask {bias.shape} does not broadcast to the scores' shape {scores}")
    vectors = [broadcast(node, leading + node.shape[-2:]) for node in vectors]
    return Tensor(attend(vectors, bias, dropout_p, is_causal, scale).values)


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def _repeat_heads(x: Node, heads: int) -> Node:
    *leading, own, length, depth = x.shape
    if not own or heads % own:
        raise ShapeError(f"{_NAME}: the {own} heads of {x.shape} do not divide the query's {heads}")
    repeated = broadcast(reshape(x, (*leading, own, 1, length, depth)), (*leading, own, heads // own, length, depth))
    return reshape(repeated, (*leading, heads, length, depth))
