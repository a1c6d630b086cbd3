"""Fused attention and its gradient, for one SIMD vector of queries at a time.

Scores are held in a *panel*, with a row for each key and a lane for each query, so the softmax needs no sums across
lanes. The backward kernel computes them again, so nothing is kept between the two.
"""

from collections.abc import Sequence
from itertools import product
from math import inf

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Place
from locograd._kernels.cpu.arrays import in_whole_vectors, padded_length, scratch
from locograd._kernels.cpu.compiler import call, helper
from locograd._kernels.cpu.gemm.small import BLOCK, matrix_at, multiply, transpose_square
from locograd._kernels.cpu.philox import scramble
from locograd._kernels.cpu.simd.functions import exp_flushed, if_less
from locograd._kernels.cpu.simd.intrinsics import (
    Matrix,
    advance,
    lane_numbers,
    lanes_of,
    load,
    pointer,
    prefetch,
    splat,
    store,
)
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.attention import Attention, AttentionBack, AttentionParams, empty_in_order_of
from locograd._ops.random import flat_indices

_MOST_QUERIES, _MOST_KEYS = 1 << 14, 1 << 16  # beyond these, the kernel's sums over them would be too long


def attention(op: Attention, xp: Namespace, place: Place, *operands: Array) -> Array:
    if op.params.scores[-1] > _MOST_KEYS or op.params.scores[-2] == 1:  # one query would leave the other lanes idle
        return op.forward(xp, place, *operands)
    query, *_ = op.params.split(op.params.named(operands).vectors)
    result = empty_in_order_of(xp, query, place.shape)
    _run(op.params, xp, place, operands, None, [result])
    # The last query sees every value that a later key's zero weight may have met.
    if op.params.causal and not is_finite(xp, result[..., -1:, :]):
        return op.forward(xp, place, *operands)
    return result


def attention_back(op: AttentionBack, xp: Namespace, place: Place, grad: Array, *operands: Array) -> Array:
    if op.params.scores[-2] > _MOST_QUERIES or op.params.scores[-1] > _MOST_KEYS:
        return op.forward(xp, place, grad, *operands)
    result, parts = op.allocate(xp, place, op.params.named(operands).vectors)
    _run(op.params, xp, place, operands, grad, [*parts])
    # The last query sees the most keys, and all queries see the first key, so whatever is not finite shows in these.
    if not (is_finite(xp, parts[0][..., -1:, :]) and is_finite(xp, parts[1][..., :1, :])):
        return op.forward(xp, place, grad, *operands)
    return result


def _run(
    params: AttentionParams, xp: Namespace, place: Place, operands: Sequence[Array], grad: Array, results: list[Array]
) -> None:
    vectors, bias, draw = params.named(operands)
    query, key, value = (in_whole_vectors(xp, array) for array in params.split(vectors))
    padded = [in_whole_vectors(xp, array) for array in results]
    dtype, leading, (queries, keys) = query.dtype, query.shape[:-2], params.scores[-2:]
    lanes, width = padded_length(1, dtype), max(key.shape[-1], value.shape[-1])
    corners = (*place.output[: len(leading)], (0, 1), (0, 1))
    arrays = [
        *(query, key, value, query if grad is None else in_whole_vectors(xp, grad)),
        *(padded * 3 if grad is None else padded),
        query if bias is None else xp.broadcast_to(xp.require(bias, requirements="A"), (*leading, queries, keys)),
        np.empty((*leading, 1, 1), np.uint64) if draw is None else flat_indices(xp, corners, params.scores),
    ]
    buffers = scratch(xp, (3, max(keys, width), lanes), dtype), scratch(xp, (4, keys, width), dtype)
    dropout = np.array([0, 0, 0] if draw is None else [*draw, params.threshold], np.uint64)
    options = (params.scale, 1 / (1 - params.dropout), params.causal, params.biased, grad is not None)
    for index in product(*map(range, leading[:-2])):  # the kernel takes four axes
        call(_attend, *(array[index + (None,) * (4 - array.ndim)] for array in arrays), *buffers, dropout, *options)
    for result, wide in zip(results, padded, strict=True):
        if wide is not result:
            result[...] = wide[..., : result.shape[-1]]


def _attend(
    query: Array,
    key: Array,
    value: Array,
    grad: Array,
    result: Array,
    in_key: Array,
    in_value: Array,
    bias: Array,
    first_indices: Array,
    panels: Array,
    copies: Array,
    dropout: Array,
    scale: float,
    kept_scale: float,
    causal: bool,
    biased: bool,
    back: bool,
) -> None:
    """`result` gets the weighted values or, going `back`, the gradient of the queries."""
    batch, heads, queries, depth = query.shape
    keys, width = value.shape[2:]
    lanes = panels.shape[2]
    transposed, scores, others = matrix_at(panels, 0), matrix_at(panels, 1), matrix_at(panels, 2)
    # Keys and values are copied, since rows that lie far apart would fight for cache sets.
    own_keys, own_values = matrix_at(copies, 0), matrix_at(copies, 1)
    key_sums, value_sums = matrix_at(copies, 2), matrix_at(copies, 3)
    bits = np.empty(keys * lanes if dropout[2] else 0, np.uint64)
    for n in range(batch * heads):
        b, h = divmod(n, heads)
        _copy(own_keys, _head(key, b, h, 0), keys, depth, scale)
        _copy(own_values, _head(value, b, h, 0), keys, width, 1.0)
        # The last queries see the most keys, so they go first, and set the sums that the others add to.
        for first in range((queries - 1) // lanes * lanes, -1, -lanes):
            rows, adds = min(lanes, queries - first), first + lanes < queries
            seen = min(first + rows, keys) if causal else keys
            own_queries, out = _head(query, b, h, first), _head(result, b, h, first)
            _transpose(transposed, own_queries, rows, depth, False)
            multiply(scores, own_keys, transposed, seen, depth, lanes, False)
            if biased:
                _transpose(scores, _head(bias, b, h, first), rows, seen, True)
            if n + 1 < batch * heads:  # the next head's rows lie too far apart for the processor to foresee
                b_next, h_next = divmod(n + 1, heads)
                _prefetch_rows(_head(query, b_next, h_next, first), rows, depth)
                _prefetch_rows(_head(key, b_next, h_next, first), min(rows, keys - first), depth)
                _prefetch_rows(_head(value, b_next, h_next, first), min(rows, keys - first), width)
                if back:
                    _prefetch_rows(_head(grad, b_next, h_next, first), rows, width)
            _softmax(scores[0], seen, first if causal else seen)
            if len(bits):
                _draw_bits(
                    bits[: seen * lanes], lanes, np.int64(first_indices[b, h, 0, 0]) + first * keys, keys, dropout
                )
            if not back:
                _drop(scores[0], bits[: seen * lanes], dropout[2], kept_scale)
                multiply(out, (scores[0], 1, lanes), own_values, rows, seen, width, False)
                continue
            given = _head(grad, b, h, first)
            _transpose(transposed, given, rows, width, False)
            multiply(others, own_values, transposed, seen, width, lanes, False)
            _drop(others[0], bits[: seen * lanes], dropout[2], kept_scale)
            _softmax_backward(others[0], scores[0], seen)
            _drop(scores[0], bits[: seen * lanes], dropout[2], kept_scale)
            multiply(value_sums, scores, given, seen, rows, width, adds)
            multiply(key_sums, others, own_queries, seen, rows, depth, adds)
            multiply(out, (others[0], 1, lanes), own_keys, rows, seen, depth, False)
        if back:
            _copy(_head(in_key, b, h, 0), key_sums, keys, depth, scale)
            _copy(_head(in_value, b, h, 0), value_sums, keys, width, 1.0)


@helper
def _head(array: Array, b: int, h: int, first_row: int) -> Matrix:
    steps, size = array.strides, array.itemsize
    start = (b * steps[0] + h * steps[1] + first_row * steps[2]) // size
    return advance(pointer(array), start), steps[2] // size, steps[3] // size


@helper
def _copy(target: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> None:
    for i in range(rows):
        for j in range(0, columns, lanes_of(target[0])):
            store(target[0], i * target[1] + j, load(source[0], i * source[1] + j) * factor)


@helper
def _prefetch_rows(source: Matrix, rows: int, columns: int) -> None:
    for i in range(rows):
        for j in range(0, columns, lanes_of(source[0])):
            prefetch(source[0], i * source[1] + j)


@helper
def _transpose(panel: Matrix, source: Matrix, rows: int, columns: int, adds: bool) -> None:
    """Each row of `source` goes to a lane. What the other lanes hold is never read back."""
    target, lanes = panel[0], lanes_of(panel[0])
    whole = columns - columns % lanes if source[2] == 1 else 0
    for j in range(0, whole, lanes):
        transpose_square(advance(target, j * lanes), lanes, advance(source[0], j), source[1], rows, adds)
    for i in range(rows if whole < columns else 0):
        for j in range(whole, columns):
            term = source[0][i * source[1] + j * source[2]]
            target[j * lanes + i] = target[j * lanes + i] + term if adds else term


@helper
def _softmax(panel: Array, keys: int, first_query: int) -> None:
    """Keys after a lane's query are masked."""
    lanes = lanes_of(panel)
    for j in range(first_query + 1, keys):
        store(panel, j * lanes, if_less(lane_numbers(panel), j - first_query, -inf, load(panel, j * lanes)))
    peak, total = splat(panel, -inf), splat(panel, 0)
    for j in range(keys):
        score = load(panel, j * lanes)
        peak = if_less(peak, score, score, peak)
    peak = if_less(-inf, peak, peak, 0)
    for first in range(0, keys, BLOCK):
        block = splat(panel, 0)
        for j in range(first, min(first + BLOCK, keys)):
            power = exp_flushed(load(panel, j * lanes) - peak)
            store(panel, j * lanes, power)
            block = block + power
        total = total + block
    share = 1 / if_less(total, 1, 1, total)  # the peak alone gives one, unless all is masked
    for j in range(keys):
        store(panel, j * lanes, load(panel, j * lanes) * share)


@helper
def _softmax_backward(grads: Array, softmax: Array, keys: int) -> None:
    lanes, mean = lanes_of(grads), splat(grads, 0)
    for first in range(0, keys, BLOCK):
        block = splat(grads, 0)
        for j in range(first, min(first + BLOCK, keys)):
            block = block + load(grads, j * lanes) * load(softmax, j * lanes)
        mean = mean + block
    for j in range(keys):
        store(grads, j * lanes, (load(grads, j * lanes) - mean) * load(softmax, j * lanes))


@helper
def _draw_bits(bits: Array, lanes: int, first_index: int, keys: int, dropout: Array) -> None:
    for j in range(len(bits) // lanes):
        for i in range(lanes):
            bits[j * lanes + i] = first_index + i * keys + j
    scramble(bits, dropout[0], dropout[1])


@helper
def _drop(panel: Array, bits: Array, threshold: Array, kept_scale: float) -> None:
    for i in range(len(bits)):
        panel[i] *= kept_scale if bits[i] >= threshold else 0.0
