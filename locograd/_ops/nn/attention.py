"""Scaled dot-product attention and its gradient, a block of queries at a time, so the scores never exist whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import inf, prod
from typing import Generic, NamedTuple, TypeVar

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._graph import KERNEL_FLOATS, Axis, Node, Op, Place, Signature, Spec, apply, trait
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.matrices import FIRST, NEITHER, Gradients, matrix_product
from locograd._ops.math.elementwise import add, broadcast_axes, call, divide, mul_no_nan, multiply, subtract, where
from locograd._ops.movement.shape import reshape, swap_last
from locograd._ops.movement.slicing import concatenate, slice_axis
from locograd._ops.random import UINT64, RandomBits, bits_for, flat_indices
from locograd._ops.reductions.reduce import reduce
from locograd._ops.sources import iota, literal

_SCORES_AT_ONCE = 1 << 20
_FEWEST_QUERIES = 16
_MOST_CAUSAL_QUERIES = 128  # only keys after a block's last query are skipped

Value = TypeVar("Value")


class Operands(NamedTuple, Generic[Value]):
    """Attention's inputs by name: queries, keys and values (or one stack of them), the bias, and dropout's key."""

    vectors: Sequence[Value]
    bias: Value | None
    draw: Value | None


@dataclass(frozen=True)
class AttentionParams:
    """The static parameters of attention from queries ``[..., L, E]`` to keys ``[..., S, E]`` and their values.

    The operands are those three or, if `stacked`, one of shape ``[..., 3, L, E]``, as a single projection gives them;
    then, if `biased`, a term that broadcasts to the shape `scores`; then, if there is `dropout`, a random key. A query
    that may see no key gives zeros. If `causal`, not even a NaN passes between a query and a later key.
    """

    scores: Shape
    scale: float
    causal: bool = False
    dropout: float = 0.0
    stacked: bool = False
    biased: bool = False

    def named(self, operands: Sequence[Value]) -> Operands[Value]:
        count = 1 if self.stacked else 3
        return Operands(
            operands[:count], operands[count] if self.biased else None, operands[-1] if self.dropout else None
        )

    def axes(self, operands: Sequence[Spec]) -> tuple[tuple[Axis, ...], ...]:
        """The operands' labels. Only the leading axes may be chunked."""
        vectors, bias, draw = self.named(operands)
        axes: list[tuple[Axis, ...]] = [(*self.leading, *[None] * (spec.ndim - len(self.leading))) for spec in vectors]
        if bias:
            _, (labels, _) = broadcast_axes("attention", [bias.shape[:-2], self.scores[:-2]])
            axes.append((*labels, None, None))
        return (*axes, (None,)) if draw else tuple(axes)

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(range(len(self.scores) - 2))

    @property
    def threshold(self) -> int:
        """A weight is dropped if its random bits are below this."""
        return int(self.dropout * 2**64)

    @property
    def masking(self) -> Gradients:
        """For the product of weights and values. Zero weights of later keys act as a gradient's zeros do."""
        return FIRST if self.causal else NEITHER

    # On chunks

    def fill_later(self, xp: Namespace, block: Array, start: int, value: float) -> None:
        """In a block of scores whose first query is `start`, sets those of the keys after each query."""
        if self.causal:
            queries, keys = block.shape[-2:]
            xp.copyto(
                block[..., start:], value, where=xp.arange(start, keys) > xp.arange(start, start + queries)[:, None]
            )

    def split(self, vectors: Sequence[Array]) -> Sequence[Array]:
        return [vectors[0][..., i, :, :] for i in range(3)] if self.stacked else vectors

    def blocks(
        self, xp: Namespace, place: Place, operands: Sequence[Array]
    ) -> Iterator[tuple[Array, Array, Array, Array]]:
        """For each block: the index of its queries, that of the keys they see, their softmax, and dropout's factors."""
        vectors, bias, draw = self.named(operands)
        query, key, _ = self.split(vectors)
        *_, queries, keys = self.scores
        step = max(_FEWEST_QUERIES, _SCORES_AT_ONCE // max(1, prod(query.shape[:-2]) * keys))
        step = min(step, _MOST_CAUSAL_QUERIES) if self.causal else step
        for start in range(0, queries, step):
            stop = min(start + step, queries)
            seen = min(stop, keys) if self.causal else keys
            rows, columns = (..., slice(start, stop), slice(None)), (..., slice(seen), slice(None))
            scores = xp.gemm(query[rows] * self.scale, key[columns].swapaxes(-1, -2))
            if bias is not None:
                scores += xp.broadcast_to(bias, (*bias.shape[:-2], queries, keys))[..., start:stop, :seen]
            self.fill_later(xp, scores, start, -inf)
            peak = scores.max(-1, keepdims=True)
            scores -= xp.where(peak == -inf, 0, peak)
            xp.exp(scores, out=scores)
            scores /= xp.maximum(scores.sum(-1, keepdims=True), 1)  # the peak alone gives one, unless all is masked
            self.fill_later(xp, scores, start, 0)  # a NaN has spread along its row
            factors = None
            if draw is not None:
                indices = flat_indices(xp, (*place.output[: len(self.leading)], (start, stop), (0, seen)), self.scores)
                kept = bits_for(xp, indices, draw) >= self.threshold
                factors = kept.astype(scores.dtype) / (1 - self.dropout)
            yield rows, columns, scores, factors

    # As ordinary ops, which hold all the scores

    def unstacked(self, vectors: Sequence[Node]) -> Sequence[Node]:
        if not self.stacked:
            return vectors
        shape = vectors[0].shape
        return [
            reshape(slice_axis(vectors[0], len(shape) - 3, range(i, i + 1)), shape[:-3] + shape[-2:]) for i in range(3)
        ]

    def later_filled(self, scores: Node, value: float) -> Node:
        if not self.causal:
            return scores
        *_, queries, keys = self.scores
        return where(call("greater", iota(keys), reshape(iota(queries), (queries, 1))), value, scores)

    def softmax(self, operands: Sequence[Node]) -> Node:
        vectors, bias, _ = self.named(operands)
        query, key, _ = self.unstacked(vectors)
        scores, last = matmul(multiply(query, self.scale), swap_last(key)), (query.ndim - 1,)
        if bias:
            scores = add(scores, bias)
        scores = self.later_filled(scores, -inf)
        peak = reduce("maximum", detach(scores), last)
        masked = call("equal", peak, -inf)
        powers = call("exp", subtract(scores, where(masked, 0, peak)))
        return divide(powers, where(masked, 1, reduce("add", powers, last)))

    def dropped(self, weights: Node, operands: Sequence[Node]) -> Node:
        if not self.dropout:
            return weights
        kept = call("greater_equal", apply(RandomBits(self.scores), operands[-1]), literal(self.threshold, UINT64))
        return where(kept, divide(weights, 1 - self.dropout), 0)

    def in_scores(self, grad: Node, softmax: Node, operands: Sequence[Node]) -> Node:
        """The gradient of the scores, from that of the result."""
        *_, value = self.unstacked(self.named(operands).vectors)
        in_weights = self.later_filled(matmul(grad, swap_last(value), FIRST), 0)
        terms = mul_no_nan(self.dropped(in_weights, operands), softmax)
        return self.later_filled(subtract(terms, mul_no_nan(reduce("add", terms, (terms.ndim - 1,)), softmax)), 0)


@dataclass(frozen=True)
class _AttentionOp(Op):
    params: AttentionParams
    positional = handwritten = True
    kernel_dtypes = KERNEL_FLOATS
    real_only = True

    @trait
    def random(self) -> bool:
        return bool(self.params.dropout)


@dataclass(frozen=True)
class Attention(_AttentionOp):
    def signature(self, *operands: Spec) -> Signature:
        params = self.params
        value = params.named(operands).vectors[-1]
        shape = (*params.scores[:-1], value.shape[-1])
        return Signature(params.axes(operands), (*params.leading, None, None), shape, value.dtype)

    def resized(self, shape: Shape) -> Op:
        return Attention(replace(self.params, scores=(*shape[:-1], self.params.scores[-1])))

    def forward(self, xp: Namespace, place: Place, *operands: Array) -> Array:
        query, _, value = self.params.split(self.params.named(operands).vectors)
        result = empty_in_order_of(xp, query, place.shape)
        for rows, columns, softmax, factors in self.params.blocks(xp, place, operands):
            weights = softmax if factors is None else softmax * factors
            result[rows] = matrix_product(xp, weights, value[columns], self.params.masking)
        return result

    def backward(self, grad: Node, out: Node, *operands: Node) -> list[Node | None]:
        params = self.params
        vectors, bias, draw = params.named(operands)
        packed = apply(AttentionBack(params), grad, *operands)
        parts: list[Node | None] = [packed]
        if not params.stacked:
            spans = _spans([node.shape for node in vectors])
            parts = [
                reshape(slice_axis(packed, packed.ndim - 1, s), n.shape) for s, n in zip(spans, vectors, strict=True)
            ]
        if bias:
            parts.append(params.in_scores(grad, params.softmax(operands), operands) if bias.tracked else None)
        return parts + [None] * bool(draw)

    def decomposed(self, *operands: Node) -> Node:
        params = self.params
        *_, value = params.unstacked(params.named(operands).vectors)
        return matmul(params.dropped(params.softmax(operands), operands), value, params.masking)


@dataclass(frozen=True)
class AttentionBack(_AttentionOp):
    """The gradients of the queries, keys and values in one array: stacked if they are, or else flat and end to end."""

    def signature(self, grad: Spec, *operands: Spec) -> Signature:
        params = self.params
        shapes = [spec.shape for spec in params.named(operands).vectors]
        rest = shapes[0][-3:] if params.stacked else (_spans(shapes)[-1].stop,)
        inputs = ((*params.leading, None, None), *params.axes(operands))
        return Signature(inputs, (*params.leading, *[None] * len(rest)), (*grad.shape[:-2], *rest), grad.dtype)

    def allocate(self, xp: Namespace, place: Place, vectors: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        """An empty result, and its three parts."""
        if self.params.stacked:
            result = empty_in_order_of(xp, vectors[0], place.shape)
            return result, self.params.split([result])
        result, spans = xp.empty(place.shape, vectors[0].dtype), _spans([array.shape for array in vectors])
        return result, [result[..., s.start : s.stop].reshape(a.shape) for s, a in zip(spans, vectors, strict=True)]

    def forward(self, xp: Namespace, place: Place, grad: Array, *operands: Array) -> Array:
        vectors, scale = self.params.named(operands).vectors, self.params.scale
        query, key, value = self.params.split(vectors)
        result, (in_query, in_key, in_value) = self.allocate(xp, place, vectors)
        result.fill(0)
        for rows, columns, softmax, factors in self.params.blocks(xp, place, operands):
            given, start = grad[rows], rows[1].start
            xp.copyto(softmax, 0, where=~given.any(-1, keepdims=True))  # a query that the loss left out may hold NaN
            weights = softmax if factors is None else softmax * factors
            in_value[columns] += matrix_product(xp, weights.swapaxes(-1, -2), given, (self.params.causal, True))
            in_scores = matrix_product(xp, given, value[columns].swapaxes(-1, -2), FIRST)
            self.params.fill_later(xp, in_scores, start, 0)
            in_scores *= weights
            in_scores -= softmax * in_scores.sum(-1, keepdims=True)
            self.params.fill_later(xp, in_scores, start, 0)
            in_query[rows] = matrix_product(xp, in_scores, key[columns], FIRST) * scale
            in_key[columns] += matrix_product(xp, in_scores.swapaxes(-1, -2), query[rows] * scale, FIRST)
        return result

    def decomposed(self, grad: Node, *operands: Node) -> Node:
        params, softmax = self.params, self.params.softmax(operands)
        query, key, _ = params.unstacked(params.named(operands).vectors)
        in_scores = multiply(params.in_scores(grad, softmax, operands), params.scale)
        weights, leading = params.dropped(params.later_filled(softmax, 0), operands), grad.shape[:-2]
        parts = [
            matmul(in_scores, key, FIRST),
            matmul(swap_last(in_scores), query, FIRST),
            matmul(swap_last(weights), grad, (params.causal, True)),
        ]
        rests = [(1, *part.shape[-2:]) if params.stacked else (prod(part.shape[-2:]),) for part in parts]
        return concatenate([reshape(p, leading + rest) for p, rest in zip(parts, rests, strict=True)], len(leading))


def empty_in_order_of(xp: Namespace, model: Array, shape: Shape) -> Array:
    """Its axes lie in memory as those of `model` do, so that joining the heads again copies nothing."""
    order = [*sorted(range(model.ndim - 1), key=lambda axis: -abs(model.strides[axis])), model.ndim - 1]
    array = xp.empty(tuple(shape[axis] for axis in order), model.dtype)
    return array.transpose([order.index(axis) for axis in range(model.ndim)])


def _spans(shapes: Sequence[Shape]) -> list[range]:
    sizes = [prod(shape[-2:]) for shape in shapes]
    return [range(stop - size, stop) for size, stop in zip(sizes, accumulate(sizes), strict=True)]
