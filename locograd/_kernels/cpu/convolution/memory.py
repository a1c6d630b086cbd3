"""The steps of a convolution that multiply nothing: copying, filling, checking numbers, and adding up in float64."""

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cpu.convolution.program import (
    HAS_ZERO,
    NOT_FINITE,
    Address,
    Program,
    State,
    Step,
    Table,
    in_multiples,
    step,
)
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value, Variable

_TOGETHER = 16  # elements that are gathered at a time: a cache line on one side, and few lines on the other
MOST_ADDITIONS = 128  # of partial sums in float32, before their total joins one in float64


def gather(dtype: DType, source: Address, target: Address, outer: Array, inner: Array) -> Step:
    """Copy an element for each entry of `outer` plus each of `inner`. An entry has the offsets on both sides."""
    return step(_gather, np.dtype(f"i{dtype.itemsize}"), source, target, outer, in_multiples(inner, _TOGETHER))


def _gather(dtype: DType, state: State, source: Pointer, target: Pointer, outer: Table, inner: Table) -> None:
    with inner.entries(2, _TOGETHER) as some, outer.entries(2) as entry:
        start, place = source + entry.load(0), target + entry.load(1)
        for i in range(_TOGETHER):
            (place + some.load(2 * i + 1)).view(dtype).store((start + some.load(2 * i)).view(dtype).load())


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


class Sums:
    """Scratch memory that the loops of a program add to. In float32 it is emptied into float64 now and then."""

    def __init__(self, program: Program, dtype: DType, nbytes: int) -> None:
        self._program, self._dtype, self._nbytes = program, dtype, nbytes
        self._additions, self._totals = 0, list[Address]()
        self.address = program.allocate(nbytes)
        program.add([fill(dtype, self.address, nbytes)])

    def add(self, steps: list[Step], shifts: Array, hints: Array, additions: int) -> None:
        """Like `Program.add`, for steps that add to each sum so many times."""
        most = max(1, MOST_ADDITIONS // max(1, additions)) if self._dtype == FLOAT32 else len(shifts)
        for start in range(0, len(shifts), most):
            some = shifts[start : start + most]
            if self._dtype == FLOAT32 and self._additions and self._additions + len(some) * additions > MOST_ADDITIONS:
                self._carry(is_last=False)
            self._program.add(steps, some, hints)
            self._additions += len(some) * additions

    def finish(self) -> None:
        if self._totals:
            self._carry(is_last=True)

    def _carry(self, is_last: bool) -> None:
        if not self._totals:
            self._totals.append(self._program.allocate(2 * self._nbytes))
            self._program.add([fill(FLOAT32, self._totals[0], 2 * self._nbytes)])
        self._program.add([step(_carry, FLOAT32, self.address, self._totals[0], self._nbytes, is_last)])
        self._additions = 0


def _carry(dtype: DType, state: State, sums: Pointer, totals: Pointer, nbytes: Value, is_last: Value) -> None:
    lanes = sums.view(dtype).lanes
    with nbytes.code.loop(0, nbytes, VECTOR_BYTES) as i:
        narrow, wide = (sums + i).view(dtype), (totals + i * 2).view(FLOAT64)
        total = wide.load(0, lanes) + narrow.load(0, lanes).astype(FLOAT64)
        wide.store(total)
        narrow.store((is_last > 0).select(total.astype(dtype), 0))
