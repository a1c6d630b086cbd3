"""The steps of a convolution that multiply nothing: copying, filling, checking numbers, and adding up in float64."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, INT64, DType
from locograd._kernels.cpu.convolution.program import (
    HAS_ZERO,
    NOT_FINITE,
    Address,
    Loop,
    Program,
    State,
    Step,
    Table,
    in_multiples,
    step,
)
from locograd._kernels.cpu.gemm.microkernel import HAS_AVX512
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value, Variable

_TOGETHER = 16  # elements that are gathered at a time: a cache line on one side, and few lines on the other
_REGISTER_BYTES = 64 if HAS_AVX512 else 32
_FEWEST_TRANSPOSED = 1 << 12  # elements, that repay compiling another routine
MOST_ADDITIONS = 128  # of partial sums in float32, before their total joins one in float64


def gather(dtype: DType, source: Address, target: Address, outer: Array, inner: Array) -> Step:
    """Copy an element for each entry of `outer` plus each of `inner`. An entry has the offsets on both sides."""
    side = _REGISTER_BYTES // dtype.itemsize
    if len(outer) * len(inner) >= _FEWEST_TRANSPOSED:
        for read in (0, 1):  # which of the two runs along the source
            runs = [_runs(table, i ^ read, dtype.itemsize, side) for i, table in enumerate((outer, inner))]
            if 4 * len(outer) * len(inner) >= len(runs[0]) * len(runs[1]) * side**2:
                is_ragged = any((own[:, 1] < side).any() for own in runs)
                return step(_transpose, (dtype, read, is_ragged), source, target, *runs)
    return step(_gather, np.dtype(f"i{dtype.itemsize}"), source, target, outer, in_multiples(inner, _TOGETHER))


def _gather(dtype: DType, state: State, source: Pointer, target: Pointer, outer: Table, inner: Table) -> None:
    with inner.entries(2, _TOGETHER) as some, outer.entries(2) as entry:
        start, place = source + entry.load(0), target + entry.load(1)
        for i in range(_TOGETHER):
            (place + some.load(2 * i + 1)).view(dtype).store((start + some.load(2 * i)).view(dtype).load())


def _runs(table: Array, along: int, size: int, most: int) -> Array:
    """Joins at `most` so many entries that are consecutive `along` one side.

    Each run has its offset on that side, its length, and its offsets on the other side, of which the last is repeated.
    """
    table = table[table[:, along].argsort(kind="stable")]
    index = np.arange(len(table))
    is_first = np.diff(table[:, along], prepend=table[0, along]) != size
    firsts = np.flatnonzero((index - np.maximum.accumulate(index * is_first)) % most == 0)
    lengths = np.diff(firsts, append=len(table))
    members = firsts[:, None] + np.minimum(np.arange(most), lengths[:, None] - 1)
    return np.column_stack([table[firsts, along], lengths, table[members, 1 - along]])


def _transpose(
    variant: tuple[DType, int, bool], state: State, source: Pointer, target: Pointer, outer: Table, inner: Table
) -> None:
    dtype, read, is_ragged = variant
    side = _REGISTER_BYTES // dtype.itemsize
    half = side // 2
    zips = [[start + i + other for i in range(half) for other in (0, side)] for start in (0, half)]
    with inner.entries(2 + side) as second, outer.entries(2 + side) as first:
        across, down = (second, first) if read else (first, second)
        starts = [(source + across.load(0) + down.load(2 + i)).view(dtype) for i in range(side)]
        rows = [start.load_first(across.load(1), side) if is_ragged else start.load(0, side) for start in starts]
        for _ in range(side.bit_length() - 1):
            rows = [rows[i].shuffle(rows[half + i], lanes) for i in range(half) for lanes in zips]
        corner, length = target + down.load(0), down.load(1)
        for i in reversed(range(side)):  # so a short run's last row replaces those after it
            place = (corner + across.load(2 + i)).view(dtype)
            if is_ragged:
                place.store_first(rows[i], length)
            else:
                place.store(rows[i])


def copy_runs(source: Address, target: Address, runs: Array, nbytes: int) -> Step:
    """Copy `nbytes` for each entry of `runs`, which has the offsets on both sides."""
    return step(_copy_runs, FLOAT32, source, target, runs, nbytes // FLOAT32.itemsize)


def _copy_runs(dtype: DType, state: State, source: Pointer, target: Pointer, runs: Table, length: Value) -> None:
    code, lanes = length.code, source.view(dtype).lanes
    whole = length & -lanes
    with runs.entries(2) as run:
        start, place = (source + run.load(0)).view(dtype), (target + run.load(1)).view(dtype)
        with code.loop(0, whole, lanes) as i:
            place.store(start.load(i, lanes), i)
        with code.when(whole < length):
            (place + whole).store_first((start + whole).load_first(length - whole, lanes), length - whole)


def fill(dtype: DType, target: Address, nbytes: int, number: int = 0) -> Step:
    """It writes whole vectors."""
    return step(_fill, dtype, target, nbytes, number)


def _fill(dtype: DType, state: State, target: Pointer, nbytes: Value, number: Value) -> None:
    vector = number.astype(dtype).splat(target.view(dtype).lanes)
    with nbytes.code.loop(0, nbytes, VECTOR_BYTES) as i:
        (target + i).view(dtype).store(vector)


def check(dtype: DType, start: Address, nbytes: int) -> Step:
    """Raise the flags that these numbers call for."""
    return step(_check, dtype, start, nbytes // dtype.itemsize)


def _check(dtype: DType, state: State, start: Pointer, length: Value) -> None:
    code, numbers = length.code, start.view(dtype)
    done = length.like(0)
    for lanes in (numbers.lanes, 1):
        # Magnitudes are ordered as their bits are, with NaN above infinity.
        infinity, stop = code.constant(np.inf, dtype, lanes).bits(), length & -lanes
        least, most = Variable(infinity), Variable(infinity.like(0))
        with code.loop(done, stop, lanes) as i:
            bits = abs(numbers.load(i, lanes)).bits()
            least.set((bits < least.get()).select(bits, least.get()))
            most.set((bits > most.get()).select(bits, most.get()))
        state.flag(HAS_ZERO, (least.get() < 1).any())
        state.flag(NOT_FINITE, (most.get() > infinity - 1).any())
        done = stop


def add_up(program: Program, dtype: DType, sums: Address, nbytes: int, loops: Sequence[tuple[Loop, int]]) -> None:
    """Give `program` loops that add to `sums`, each with how often an iteration adds to any one of them.

    In float32, the sums are emptied into float64 now and then.
    """
    program.add([fill(dtype, sums, nbytes)])
    if dtype != FLOAT32 or sum(len(loop.shifts) * additions for loop, additions in loops) <= MOST_ADDITIONS:
        for loop, _ in loops:
            program.add(*loop)
        return
    counter = program.allocate(VECTOR_BYTES + 2 * nbytes)
    carry = partial(step, _carry, dtype, sums, counter.at(VECTOR_BYTES), counter, nbytes, MOST_ADDITIONS)
    program.add([fill(dtype, counter, VECTOR_BYTES + 2 * nbytes)])
    for loop, additions in loops:
        program.add([*loop.steps, carry(additions, False)], loop.shifts, loop.hints)
    program.add([carry(MOST_ADDITIONS, True)])


def _carry(dtype: DType, state: State, sums: Pointer, totals: Pointer, counter: Pointer, *numbers: Value) -> None:
    nbytes, most, additions, is_last = numbers
    code, lanes, count = nbytes.code, sums.view(dtype).lanes, counter.view(INT64).load() + additions
    counter.view(INT64).store((count < most).select(count, 0))
    with code.loop(0, (count < most).select(0, nbytes), VECTOR_BYTES) as i:
        narrow, wide = (sums + i).view(dtype), (totals + i * 2).view(FLOAT64)
        total = wide.load(0, lanes) + narrow.load(0, lanes).astype(FLOAT64)
        wide.store(total)
        narrow.store((is_last > 0).select(total.astype(dtype), 0))
