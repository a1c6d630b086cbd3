"""Fused attention and its gradient, for one SIMD vector of queries at a time.

Scores are held in a *panel*, with a row for each key and a lane for each query, so the softmax needs no sums across
lanes. The backward kernel computes them again, so nothing is kept between the two.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise, product
from math import inf, prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import even_sizes
from locograd._base.dtypes import FLOAT64, INT64, DType
from locograd._graph import Place
from locograd._kernels.cpu.arrays import aligned_empty, in_whole_vectors, padded_length
from locograd._kernels.cpu.gemm.small import BLOCK, Matrix, least, multiply, transposed_square
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.philox import philox
from locograd._kernels.cpu.simd.functions import exp_flushed, if_less
from locograd._kernels.cpu.simd.values import Pointer, Value, Variable, data_address, items_of
from locograd._kernels.cpu.threads.pool import Tables, run_tables
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.attention import Attention, AttentionBack, AttentionParams, empty_in_order_of
from locograd._ops.random import UINT64, flat_indices

_MOST_QUERIES, _MOST_KEYS = 1 << 14, 1 << 16  # beyond these, the kernel's sums over them would be too long
_FEWEST_SHARED_TERMS = 1 << 19  # of the scores, for each thread
_LARGEST_PREFETCHED = 256 << 10  # bytes of a head; a larger one would evict this one, and has less to gain


class _Variant(NamedTuple):
    """All that a kernel's code depends on. The `depth` of keys and the `width` of values are whole vectors."""

    dtype: DType
    depth: int
    width: int
    causal: bool
    biased: bool
    drops: bool
    back: bool


def attention(op: Attention, xp: Namespace, place: Place, *operands: Array, threads: int = 1) -> Array:
    if op.params.scores[-1] > _MOST_KEYS or op.params.scores[-2] == 1:  # one query would leave the other lanes idle
        return op.forward(xp, place, *operands)
    query, *_ = op.params.split(op.params.named(operands).vectors)
    result = empty_in_order_of(xp, query, place.shape)
    _run(op.params, xp, place, operands, None, [result], threads)
    # The last query sees every value that a later key's zero weight may have met.
    if op.params.causal and not is_finite(xp, result[..., -1:, :]):
        return op.forward(xp, place, *operands)
    return result


def attention_back(
    op: AttentionBack, xp: Namespace, place: Place, grad: Array, *operands: Array, threads: int = 1
) -> Array:
    if op.params.scores[-2] > _MOST_QUERIES or op.params.scores[-1] > _MOST_KEYS:
        return op.forward(xp, place, grad, *operands)
    result, parts = op.allocate(xp, place, op.params.named(operands).vectors)
    _run(op.params, xp, place, operands, grad, [*parts], threads)
    # The last query sees the most keys, and all queries see the first key, so whatever is not finite shows in these.
    if not (is_finite(xp, parts[0][..., -1:, :]) and is_finite(xp, parts[1][..., :1, :])):
        return op.forward(xp, place, grad, *operands)
    return result


def _run(
    params: AttentionParams,
    xp: Namespace,
    place: Place,
    operands: Sequence[Array],
    grad: Array,
    results: list[Array],
    threads: int,
) -> None:
    vectors, bias, draw = params.named(operands)
    query, key, value = (in_whole_vectors(xp, array) for array in params.split(vectors))
    padded, back = [in_whole_vectors(xp, array) for array in results], grad is not None
    dtype, leading, (queries, keys) = query.dtype, query.shape[:-2], params.scores[-2:]
    lanes, depth, width = padded_length(1, dtype), key.shape[-1], value.shape[-1]
    arrays = [query, key, value, *padded, *([in_whole_vectors(xp, grad)] if back else [])]
    is_small = len(arrays) * max(queries, keys) * max(depth, width) * dtype.itemsize <= _LARGEST_PREFETCHED
    blocks = -(-queries // lanes) * (keys // lanes + 1) * (4 if back else 1) // (1 + params.causal)
    pace = is_small * -(-max(queries, keys) // max(blocks, 1))
    if bias is not None:
        arrays.append(xp.broadcast_to(xp.require(bias, requirements="A"), (*leading, queries, keys)))
    if draw is not None:
        arrays.append(flat_indices(xp, (*place.output[: len(leading)], (0, 1), (0, 1)), params.scores))
    heads, room = prod(leading[-2:]), lanes * (max(depth, width) + 3 * keys) + 2 * keys * (depth + width)
    tables = _shares(heads, min(threads, heads * queries * keys * depth // _FEWEST_SHARED_TERMS), room)
    scratch = aligned_empty(xp, (tables.parts, room), dtype)
    scales = np.array([params.scale, 1 / (1 - params.dropout)])
    dropout = np.array([0, 0, 0] if draw is None else [*draw, params.threshold], UINT64)
    kernel = _compile(_Variant(dtype, depth, width, params.causal, params.biased, draw is not None, back))
    for index in product(*map(range, leading[:-2])):  # the kernel takes four axes
        views = [array[index + (None,) * (4 - array.ndim)] for array in arrays]
        steps = [step // view.itemsize for view in views for step in view.strides]
        everything = (np.array([*views[0].shape[1:3], keys, pace, *steps]), scales, dropout, scratch, *views)
        run_tables(kernel, tables, everything)
    for result, wide in zip(results, padded, strict=True):
        if wide is not result:
            result[...] = wide[..., : result.shape[-1]]


@lru_cache(maxsize=256)
def _shares(heads: int, threads: int, room: int) -> Tables:
    """For each thread, its first head, the one after its last, and where its scratch starts."""
    spans = pairwise(accumulate(even_sizes(heads, threads), initial=0))
    return Tables.of([np.array([[*span, part * room]], INT64) for part, span in enumerate(spans)])


@cache
def _compile(variant: _Variant) -> TableKernel:
    def emit(_: Value, share: Value, tuple_id: Value) -> None:
        _Writer(variant, share.code.pointer(share, INT64), items_of(tuple_id)).write()

    return native_table_kernel(emit, f"{__name__} {variant}")


class _Writer:
    """Emits a kernel. It is given the arrays that `_run` lists."""

    def __init__(self, variant: _Variant, share: Pointer, ids: Pointer) -> None:
        dtype, depth, width = variant[:3]
        self._variant, self._ids, self._code = variant, ids, ids.code
        self._numbers, scales, self._dropout, scratch = map(self._array, range(4), (INT64, FLOAT64, UINT64, dtype))
        self._heads, self._queries, self._keys, self._pace = (self._numbers.load(i) for i in range(4))
        self._first, self._stop, scratch = share.load(0), share.load(1), scratch + share.load(2)
        self._lanes = lanes = scratch.lanes
        self._scale, self._kept_scale = (scales.load(i).astype(dtype).splat(lanes) for i in range(2))
        self._names = ["query", "key", "value", "result", *["in_key", "in_value", "grad"] * variant.back]
        self._names += ["bias"] * variant.biased + ["first_index"] * variant.drops

        self._turned, scratch, parts = Matrix(scratch, lanes), scratch + max(depth, width) * lanes, []
        for columns in (lanes, lanes, lanes, depth, width, depth, width):
            parts.append(Matrix(scratch, columns))
            scratch += self._keys * columns
        self._scores, self._in_scores, self._factors = parts[:3]
        # Keys and values are copied, since rows that lie far apart would fight for cache sets.
        self._own_keys, self._own_values, self._key_sums, self._value_sums = parts[3:]

    def _array(self, position: int, dtype: DType) -> Pointer:
        return self._code.pointer(data_address(self._ids.load(position)), dtype)

    def _head(self, n: Value) -> dict[str, Matrix]:
        """The matrices of the `n`th head of all."""
        b, matrices = n / self._heads, {}
        for i, name in enumerate(self._names):
            outer, inner, row, column = (self._numbers.load(4 + 4 * i + axis) for axis in range(4))
            start = self._array(4 + i, UINT64 if name == "first_index" else self._variant.dtype)
            matrices[name] = Matrix(
                start + b * outer + (n - b * self._heads) * inner, row, column if name == "bias" else 1
            )
        return matrices

    def write(self) -> None:
        variant, lanes = self._variant, self._lanes
        with self._code.loop(self._first, self._stop) as n:
            head, fetched = self._head(n), Variable((n + 1 < self._stop).select(n.like(0), _MOST_KEYS))
            self._multiply = partial(multiply, each_block=partial(self._prefetch, self._head(n + 1), fetched))
            self._copy(self._own_keys, head["key"], variant.depth, self._scale)
            self._copy(self._own_values, head["value"], variant.width)
            if variant.back:  # the sums of keys that no query sees
                unseen = self._queries if variant.causal else (self._queries > 0).select(self._keys, 0)
                self._clear(self._key_sums, unseen, variant.depth)
                self._clear(self._value_sums, unseen, variant.width)
            # The last queries see the most keys, so they go first, and set the sums that the others add to.
            with self._code.loop(0, self._queries, lanes) as done:
                first = (self._queries - 1) / lanes * lanes - done
                rows = least(self._queries - first, lanes)
                seen = least(first + rows, self._keys) if variant.causal else self._keys
                share = self._powers(head, first, rows, seen)
                if variant.drops:
                    self._draw_factors(head["first_index"].start.load(), first, seen)
                if variant.back:
                    self._gradients(head, first, rows, seen, share, done > 0)
                else:
                    self._weighted_values(head["result"].corner(first), rows, seen, share)
            if variant.back:
                self._copy(head["in_key"], self._key_sums, variant.depth, self._scale)
                self._copy(head["in_value"], self._value_sums, variant.width)

    def _prefetch(self, head: dict[str, Matrix], fetched: Variable) -> None:
        """Some rows of the next head, which lie too far apart for the processor to foresee."""
        (_, depth, width, *_, back), rows = self._variant, if_less(self._queries, self._keys, self._keys, self._queries)
        columns = {"query": depth, "key": depth, "value": width, "result": depth if back else width}
        columns |= {"in_key": depth, "in_value": width, "grad": width} if back else {}
        with self._code.loop(fetched.get(), least(fetched.get() + self._pace, rows)) as row:
            for name, length in columns.items():
                start = head[name].at(row)
                for j in range(0, min(length, 8 * self._lanes), self._lanes):
                    (start + j).prefetch()
        fetched.set(fetched.get() + self._pace)

    def _copy(self, target: Matrix, source: Matrix, columns: int, factor: Value | None = None) -> None:
        with self._code.loop(0, self._keys) as i, self._code.loop(0, i.like(columns), self._lanes) as j:
            vector = source.at(i).load(j, self._lanes)
            target.at(i).store(vector * factor if factor else vector, j)

    def _clear(self, sums: Matrix, first: Value, columns: int) -> None:
        with self._code.loop(first, self._keys) as i, self._code.loop(0, i.like(columns), self._lanes) as j:
            sums.at(i).store(self._scale.like(0), j)

    def _vector(self, panel: Matrix, key: Value) -> Value:
        return panel.at(key).load(0, self._lanes)

    def _score(self, panel: Matrix, left: Matrix, right: Matrix, rows: Value, seen: Value) -> None:
        """``panel = left @ right.T``. What the lanes beyond `rows` hold is never read back."""
        columns = left.row_step
        assert isinstance(columns, int)
        with self._code.loop(0, rows.like(columns), self._lanes) as j:
            turned = self._turned.corner(j)
            for k, vector in enumerate(transposed_square(right.corner(0, j), rows)):
                turned.at(k).store(vector)
        self._multiply(panel, left, self._turned, (seen, columns, self._lanes))

    def _add_bias(self, bias: Matrix, rows: Value, seen: Value) -> None:
        assert isinstance(bias.column_step, Value)
        code, whole = self._code, bias.column_step.binary("==", 1).select(seen & -self._lanes, 0)
        with code.loop(0, whole, self._lanes) as j:
            for k, vector in enumerate(transposed_square(bias.corner(0, j), rows)):
                self._scores.at(j + k).store(self._vector(self._scores, j + k) + vector)
        with code.loop(0, rows) as i, code.loop(whole, seen) as j:
            self._scores.at(j, i).store(self._scores.at(j, i).load() + bias.at(i, j).load())

    def _powers(self, head: dict[str, Matrix], first: Value, rows: Value, seen: Value) -> Value:
        """Leaves the softmax's numerators in the scores' panel, and gives the reciprocal of their sum."""
        code, scores, lanes, zero = self._code, self._scores, self._lanes, self._scale.like(0)
        self._score(scores, self._own_keys, head["query"].corner(first), rows, seen)
        if self._variant.biased:
            self._add_bias(head["bias"].corner(first), rows, seen)
        if self._variant.causal:
            with code.loop(first + 1, seen) as j:
                is_later = code.lane_numbers(lanes).astype(INT64) < (j - first).splat(lanes)
                scores.at(j).store(is_later.select(-inf, self._vector(scores, j)))
        peaks = [Variable(zero.like(-inf)) for _ in range(2)]  # each waits for its own last step only
        with code.loop(0, seen, 2) as j:
            for each, key in zip(peaks, (j, least(j + 1, seen - 1)), strict=True):
                each.set(if_less(each.get(), score := self._vector(scores, key), score, each.get()))
        peak = if_less(peaks[0].get(), peaks[1].get(), peaks[1].get(), peaks[0].get())
        peak = if_less(-inf, peak, peak, 0)

        def add_power(j: Value, total: Value) -> Value:
            scores.at(j).store(power := exp_flushed(self._vector(scores, j) - peak, may_overflow=False))
            return total + power

        total = self._sum(seen, add_power)
        return 1 / if_less(total, 1, 1, total)  # the peak alone gives one, unless all is masked

    def _sum(self, seen: Value, add_term: Callable[[Value, Value], Value]) -> Value:
        total = Variable(zero := self._scale.like(0))
        with self._code.loop(0, seen, BLOCK) as start:
            block = Variable(zero)
            with self._code.loop(start, least(start + BLOCK, seen)) as j:
                block.set(add_term(j, block.get()))
            total.set(total.get() + block.get())
        return total.get()

    def _draw_factors(self, first_index: Value, first: Value, seen: Value) -> None:
        lanes = self._lanes
        seed, draw, threshold = (self._dropout.load(i).splat(lanes) for i in range(3))
        queries = self._code.lane_numbers(lanes).astype(INT64) + first.splat(lanes)
        starts = (queries * self._keys.splat(lanes)).astype(UINT64) + first_index.splat(lanes)
        with self._code.loop(0, seen) as j:
            bits = philox(starts + j.astype(UINT64).splat(lanes), seed, draw)
            self._factors.at(j).store(if_less(bits, threshold, 0, self._kept_scale))

    def _dropped(self, vector: Value, key: Value) -> Value:
        return vector * self._vector(self._factors, key) if self._variant.drops else vector

    def _weighted_values(self, result: Matrix, rows: Value, seen: Value, share: Value) -> None:
        with self._code.loop(0, seen) as j:
            self._scores.at(j).store(self._dropped(self._vector(self._scores, j) * share, j))
        self._multiply(result, self._scores.transposed, self._own_values, (rows, seen, self._variant.width))

    def _gradients(
        self, head: dict[str, Matrix], first: Value, rows: Value, seen: Value, share: Value, adds: Value
    ) -> None:
        (_, depth, width, *_), scores, in_scores = self._variant, self._scores, self._in_scores
        query, grad, in_query = (head[name].corner(first) for name in ("query", "grad", "result"))
        self._score(in_scores, self._own_values, grad, rows, seen)

        def terms(j: Value) -> tuple[Value, Value]:
            return self._dropped(self._vector(in_scores, j), j), self._vector(scores, j) * share

        mean = self._sum(seen, lambda j, total: total + Value.__mul__(*terms(j)))
        with self._code.loop(0, seen) as j:
            in_weight, weight = terms(j)
            in_scores.at(j).store((in_weight - mean) * weight)
            scores.at(j).store(self._dropped(weight, j))
        self._multiply(self._value_sums, scores, grad, (seen, rows, width), adds)
        self._multiply(self._key_sums, in_scores, query, (seen, rows, depth), adds)
        self._multiply(in_query, in_scores.transposed, self._own_keys, (rows, seen, depth))
