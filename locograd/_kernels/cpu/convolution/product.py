"""The matrix product that every convolution comes down to, on operands that tables of offsets locate.

An element of the left operand lies at the offset of its *row* plus that of its *term*, so windows are read in place. A
vector of the right one lies at the offset of its term plus that of its *column*. A block of sums stays in registers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.memory import gather
from locograd._kernels.cpu.convolution.program import Address, State, Step, Table, in_multiples, offsets_of, pairs, step
from locograd._kernels.cpu.gemm.microkernel import HAS_AVX512
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value, Variable

# A block's rows, another number of them for windows such as 3x3, and its most vectors.
ROWS, _ODD_ROWS, _WIDEST = (8, 9, 3) if HAS_AVX512 else (6, 5, 1)
_DEEPEST = 512  # terms that are added one by one
_RIGHT_BYTES = 256 << 10  # of the part of the right operand that all rows meet in turn, which stays in L2
_RUN = 4
CHANNELWISE = 0  # a `fold` by which each lane has its own element of the left operand


class _Block(NamedTuple):
    """All that the code of a product depends on."""

    dtype: DType
    rows: int
    width: int  # in vectors
    fold: int  # consecutive terms that share a vector, so that few columns fill it too
    run: int  # vectors' worth of terms for each entry of the table, if they are consecutive in both operands
    in_pairs: bool  # whether two rows share a load, for with one vector a block waits for its loads
    is_ragged: bool  # whether the last vector may overhang the result
    adds: bool


class Columns(NamedTuple):
    """Blocks of one width. Each has an entry in `left`, `out` and `last`, and a row in `right`."""

    left: Array  # a shift of the left operand, to the channels of the block's group
    right: Array  # the offset of each vector
    out: Array  # that of the first result
    last: Array  # how many results the last vector has


def lanes_of(dtype: DType, fold: int = 1) -> int:
    """How many columns a vector has."""
    return VECTOR_BYTES // dtype.itemsize // max(fold, 1)


def even_share(total: int, most: int, unit: int = 1) -> int:
    """The length, in whole units, of the fewest equal parts of `total` that are no longer than `most`."""
    return -(-total // (-(-total // most) * unit)) * unit


def segments(vectors: int, fold: int = 1) -> list[tuple[int, Array]]:
    """Splits so many vectors among blocks. Gives each width that it takes, with the first vector of each such block."""
    if fold == CHANNELWISE or 1 in (vectors, _WIDEST):
        return [(1, np.arange(vectors))]
    wide = vectors if vectors % 3 == 0 else 0 if vectors % 2 == 0 else vectors - 2 - 2 * (vectors % 3 == 1)
    return [(n, np.arange(start, stop, n)) for n, start, stop in ((3, 0, wide), (2, wide, vectors)) if start < stop]


def cost(rows: int, terms: int, vectors: int, fold: int = 1) -> float:
    """A product's time, in multiply-adds. A block of one vector waits for its loads, and folding needs shuffles."""
    slowdown = 1.4 if vectors == 1 < _WIDEST else 1
    return (rows + -rows % _rows_for(rows)) * vectors * (terms / fold * slowdown + {1: 2, 2: 3, 4: 10}[fold])


def best_fold(dtype: DType, together: int, terms: int, columns: int) -> int:
    """The left operand's terms come so many `together`."""
    folds = [fold for fold in (1, 2, 4) if together % fold == 0]
    return min(folds, key=lambda fold: cost(1, terms, -(-columns // lanes_of(dtype, fold)), fold))


def _rows_for(count: int) -> int:
    return _ODD_ROWS if 8 * (-count % ROWS - -count % _ODD_ROWS) > count else ROWS


def multiply(
    dtype: DType,
    operands: Sequence[Address],
    rows: Array,
    terms: Array,
    columns: Columns,
    fold: int = 1,
    adds: bool = False,
    repeats: Sequence[int] = (1, 0, 0, 0),
    deepest: int = _DEEPEST,
) -> Iterator[Step]:
    """`operands` are the left one, the right one and the result, to which the product is stored or added.

    `rows` has offsets in the left operand and the result, and `terms` in both operands. `repeats` is a count of such
    products, and the bytes from one to the next in each of the three.
    """
    width = columns.right.shape[1]
    in_pairs = (width, fold) == (1, 1) and _is_in_pairs(rows[:, 0], dtype.itemsize)
    height = 2 * ROWS if in_pairs else _rows_for(len(rows))
    run = _RUN if _is_in_runs(terms, columns.right, fold * dtype.itemsize) else 1
    block = _Block(dtype, height, width, fold, run, in_pairs, bool((columns.last < lanes_of(dtype, fold)).any()), adds)
    rows, table = in_multiples(rows, height), np.column_stack([columns.left, columns.out, columns.last, columns.right])
    depth = even_share(max(1, len(terms)), deepest, run)
    count = even_share(len(table), max(1, _RIGHT_BYTES // (depth * width * VECTOR_BYTES)))
    levels = [terms[level : level + depth : run].copy() for level in range(0, max(1, len(terms)), depth)]
    for first in range(0, len(table), count):
        some = table[first : first + count]
        blocks = repeats[0] * len(rows) // height * len(some)
        for i, level in enumerate(levels):
            variant = block._replace(adds=adds or i > 0)
            yield step(_multiply, variant, *operands, rows, level, some, *repeats, prefetches=blocks)


def _is_in_pairs(rows: Array, size: int) -> bool:
    """Whether they fill whole blocks with pairs of neighbours."""
    return HAS_AVX512 and len(rows) % (2 * ROWS) == 0 and bool((rows[1::2] - rows[::2] == size).all())


def _is_in_runs(terms: Array, vectors: Array, apart: int) -> bool:
    if len(terms) % _RUN or not apart or (np.diff(vectors) != VECTOR_BYTES).any():
        return False
    return bool((np.diff(terms.reshape(-1, _RUN, 2), axis=1) == (apart, vectors.shape[1] * VECTOR_BYTES)).all())


def _multiply(
    block: _Block,
    state: State,
    left: Pointer,
    right: Pointer,
    out: Pointer,
    rows: Table,
    terms: Table,
    columns: Table,
    repeats: Value,
    *apart: Value,
) -> None:
    code, lanes = repeats.code, lanes_of(block.dtype, block.fold)
    with code.loop(0, repeats) as i, rows.entries(2, block.rows) as row, columns.entries(3 + block.width) as column:
        state.prefetch()
        left, right, out = (start + i * nbytes for start, nbytes in zip((left, right, out), apart, strict=True))
        left += column.load(0)
        starts = [left + row.load(2 * r) for r in range(0, block.rows, 1 + block.in_pairs)]
        if block.run > 1:
            first = right + column.load(3)
            panels = [first + n * VECTOR_BYTES for n in range(block.width)]
        else:
            panels = [right + column.load(3 + n) for n in range(block.width)]
        out, last = out + column.load(1), column.load(2)
        for r in range(block.rows * block.adds):
            for n in range(block.width):
                ((out + row.load(2 * r + 1)).view(block.dtype) + n * lanes).prefetch()
        sums = _block_sums(block, starts, panels, terms)

        targets = [(out + row.load(2 * r + 1)).view(block.dtype) for r in range(block.rows)]
        results = []
        for target, own in zip(targets, sums, strict=True):
            for n, total in _folded(block, own):
                place, is_part = target + n * lanes, block.is_ragged and n == block.width - 1
                if block.adds:  # before any store, since a row may be repeated
                    total += place.load_first(last, lanes) if is_part else place.load(0, total.lanes)
                results.append((place, total, is_part))
        for place, total, is_part in results:
            if is_part:
                place.store_first(total, last)
            else:
                place.store(total)


def _block_sums(block: _Block, starts: list[Pointer], panels: list[Pointer], terms: Table) -> list[list[Value]]:
    dtype, fold, lanes = block.dtype, block.fold, lanes_of(block.dtype)
    zeros, count = terms.length.code.constant(0, dtype, lanes), 2 if block.in_pairs else fold or lanes
    sums = [[Variable(zeros) for _ in range(block.width + block.in_pairs)] for _ in starts]
    with terms.entries(2) as term:
        in_left, in_right = term.load(0), term.load(1)
        for k in range(block.run):
            factors = [(panel + in_right).view(dtype).load(k * block.width * lanes, lanes) for panel in panels]
            if block.in_pairs:  # the even columns and the odd ones, each twice
                factors = [factors[0].shuffle(zeros, [lane & -2 | odd for lane in range(lanes)]) for odd in (0, 1)]
            for start, row in zip(starts, sums, strict=True):
                element = _repeated((start + in_left).view(dtype) + k * fold, count, lanes)
                for factor, total in zip(factors, row, strict=True):
                    total.set(_in_order(multiply_add(element, factor, total.get())))
    if block.in_pairs:
        orders = [[lane & -2 | second | lane % 2 * lanes for lane in range(lanes)] for second in (0, 1)]
        return [[evens.get().shuffle(odds.get(), order)] for evens, odds in sums for order in orders]
    return [[total.get() for total in row] for row in sums]


def _in_order(total: Value) -> Value:
    """Empty assembly pins a sum to its place. LLVM would load all the rows first, and spill sums to make room."""
    if not HAS_AVX512:
        return total
    kind = ir.FunctionType(total.llvm.type, [total.llvm.type])
    return replace(total, llvm=total.code.builder.asm(kind, "", "=v,0", [total.llvm], side_effect=True))


def _repeated(start: Pointer, count: int, lanes: int) -> Value:
    some = start.load(0, count)
    return some.splat(lanes) if count in (1, lanes) else some.shuffle(some, [*range(count)] * (lanes // count))


def _folded(block: _Block, row: list[Value]) -> Iterator[tuple[int, Value]]:
    """Adds the terms that share a vector. Gives the results, each with the number of the first vector that it is from.

    Whole vectors are added, for a horizontal addition would confine the sums to half of AVX-512's registers.
    """
    lanes, paired = row[0].lanes, 2 * (block.fold == 2 and block.width - block.is_ragged >= 2)
    if paired:
        evens, odds = (_in_order(row[0].shuffle(row[1], range(first, 2 * lanes, 2))) for first in (0, 1))
        yield 0, evens + odds
    for n, total in enumerate(row[paired:], paired):
        for bit in range(block.fold.bit_length() - 1):
            total = _in_order(total + total.shuffle(total, [lane ^ 1 << bit for lane in range(lanes)]))
        yield n, total.shuffle(total, range(0, lanes, block.fold)) if block.fold > 1 else total


class Panels(NamedTuple):
    """The layout of packed weights: for each group and block of columns, its vectors for one term after another."""

    dtype: DType
    groups: int
    columns: int  # of a group
    terms: int
    fold: int = 1

    @property
    def nbytes(self) -> int:
        return self.groups * self._vectors * self._depth * VECTOR_BYTES

    @property
    def is_ragged(self) -> bool:
        return self.columns % lanes_of(self.dtype, self.fold) > 0

    @property
    def _vectors(self) -> int:
        return -(-self.columns // lanes_of(self.dtype, self.fold))

    @property
    def _depth(self) -> int:
        return self.terms // max(self.fold, 1)

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        """For each width: the first vector of each block of a group, and the offset of each vector of each group."""
        for width, firsts in segments(self._vectors, self.fold):
            starts = offsets_of(np.arange(self.groups) * self._vectors, firsts) * self._depth
            yield firsts, (starts[:, None] + np.arange(width)) * VECTOR_BYTES

    def pack(
        self, source: Address, target: Address, terms: Array, columns: Array, copies: Array = ((0, 0),)
    ) -> list[Step]:
        """`terms` and `columns`, of all groups, are offsets in `source`. `copies` are further ones on both sides."""
        steps, fold, size, lanes = [], max(self.fold, 1), self.dtype.itemsize, lanes_of(self.dtype, self.fold)
        level, lane = np.divmod(np.arange(self.terms), fold)
        for firsts, vectors in self._blocks():
            own = columns.reshape(self.groups, -1)[:, firsts[0] * lanes : (firsts[-1] + vectors.shape[1]) * lanes]
            places = offsets_of(vectors, np.arange(lanes) * fold * size).reshape(self.groups, -1)[:, : own.shape[1]]
            outer = pairs(terms, level * vectors.shape[1] * VECTOR_BYTES + lane * size)
            outer = (outer[:, None] + copies).reshape(-1, 2)
            inner = pairs(own.ravel(), places.ravel())
            steps.append(gather(self.dtype, source, target, outer[outer[:, 0].argsort(kind="stable")], inner))
        return steps

    def multiply(
        self,
        operands: Sequence[Address],
        rows: Array,
        terms: Array,
        group_bytes: int = 0,
        shifts: Array = 0,
        repeats: Sequence[int] = (1, 0, 0, 0),
    ) -> Iterator[Step]:
        """`terms` has the offset in the left operand and the number of each. The result's columns are consecutive.

        `shifts` say for each term how far on its panels lie, if there are several such layouts.
        """
        size, lanes, groups = self.dtype.itemsize, lanes_of(self.dtype, self.fold), np.arange(self.groups)
        offsets, numbers, shifts = np.array(np.broadcast_arrays(*terms.T, shifts))[:, :: max(self.fold, 1)]
        for firsts, vectors in self._blocks():
            width = vectors.shape[1]
            left = offsets_of(groups * group_bytes, firsts * VECTOR_BYTES * (self.fold == CHANNELWISE))
            out = offsets_of(groups * self.columns, firsts * lanes) * size
            last = np.tile(np.minimum(self.columns - (firsts + width - 1) * lanes, lanes), self.groups)
            both = pairs(offsets, shifts + numbers // max(self.fold, 1) * width * VECTOR_BYTES)
            columns = Columns(left, vectors, out, last)
            yield from multiply(self.dtype, operands, rows, both, columns, self.fold, repeats=repeats)


def whole_columns(dtype: DType, vectors: Array, shifts: Array = (0,), fold: int = 1) -> Iterator[Columns]:
    """For a right operand that is read in place, and a result in whole vectors.

    `vectors` has a row of offsets for each group, and `shifts` says where the group's left operand is.
    """
    groups, count = vectors.shape
    for width, firsts in segments(count, fold):
        left = offsets_of(shifts, firsts * VECTOR_BYTES * (fold == CHANNELWISE))
        right = vectors[:, firsts[:, None] + np.arange(width)].reshape(-1, width)
        out = offsets_of(np.arange(groups) * count, firsts) * VECTOR_BYTES
        yield Columns(left, right, out, np.full(len(out), lanes_of(dtype)))
