"""Emits the FFT kernel. Each lane holds another line, so no shuffles are needed but to load and store."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple, cast

import numba

from locograd._base.dtypes import INT64, DType
from locograd._kernels.cpu.compiler import FEATURES, Kernel, define, entry_point
from locograd._kernels.cpu.fourier.butterflies import butterfly, plus_and_minus
from locograd._kernels.cpu.fourier.tables import RADICES, Tables
from locograd._kernels.cpu.simd.intrinsics import subroutine
from locograd._kernels.cpu.simd.pairs import Pair
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value

# Of one register, since a butterfly has sixteen vectors. The results do not depend on it.
CELL_BYTES = VECTOR_BYTES if "+avx512f" in FEATURES else VECTOR_BYTES // 2
_ROWS_AHEAD = 16  # that are prefetched where the rows are too far apart for the processor to do so


class Side(NamedTuple):
    """Where a stretch of every line lies: the result, or a shard of the input. Steps count reals."""

    address: Any
    before: Any  # the reals of a line that come before it
    reals: Any
    is_complex: Any
    stack_step: Any
    step: Any  # from line to line if a line is contiguous; otherwise from element to element


class Job(NamedTuple):
    """Integers, and in the kernel `Value`s. There are `stacks` of `lines` each."""

    stacks: Any
    lines: Any
    is_contiguous: Any  # whether each line is; otherwise neighbouring lines are next to each other
    mirrors_first: Any
    sources: Any  # the number of the input's shards
    zeroed: Any  # the lengths of those tables
    passes: Any
    mirrors: Any
    workspace: Any  # its address
    sides: Any  # the address of a table of the result's `Side`, and then those of the input


@cache
def compile_kernel(dtype: DType) -> Kernel:
    """It takes the fields of a `Job` and the addresses of the `Tables`, as one tuple."""

    @subroutine
    def loops(numbers: tuple[Value, ...]) -> None:
        job, addresses = Job(*numbers[: len(Job._fields)]), numbers[len(Job._fields) :]
        kinds = [dtype if name.endswith(("factors", "roots")) else INT64 for name in Tables._fields]
        _Emitter(job, Tables(*map(numbers[0].code.pointer, addresses, kinds)), dtype).run()

    count = len(Job._fields + Tables._fields)
    kernel = define("def kernel(numbers): loops(numbers)", f"fft {dtype}", loops=loops)
    return entry_point(kernel, [numba.types.UniTuple(numba.int64, count)], contracts=False)


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Swaps the off-diagonal blocks of each size in turn."""
    rows, lanes = list(rows), len(rows)
    for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
        low = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        for i in (i for i in range(lanes) if not i & size):
            x, y = rows[i], rows[i + size]
            rows[i], rows[i + size] = x.shuffle(y, low), x.shuffle(y, [lane + size for lane in low])
    return rows


class _Emitter:
    def __init__(self, job: Job, tables: Tables, dtype: DType) -> None:
        self.job, self.tables, self.dtype, self.code = job, tables, dtype, job.lines.code
        self.lanes, self.workspace = CELL_BYTES // dtype.itemsize, self.code.pointer(job.workspace, dtype)

    def run(self) -> None:
        job, tables = self.job, self.tables
        with self.code.loop(0, job.stacks) as stack, self._in_vectors(job.lines) as line:
            with self.code.loop(0, job.zeroed) as i:
                self.workspace.store(self.code.constant(0, self.dtype, self.lanes), tables.zeroed.load(i) * self.lanes)
            with self.code.loop(1, job.sources + 1) as number:
                self._load(*self._side(number, stack), line)
            with self.code.loop(0, job.lines.like(2)) as phase:
                with self._when(phase.binary("!=", job.mirrors_first)):
                    self._mirror()
                with self._when(phase < 1):
                    self._passes()
            self._store(*self._side(stack.like(0), stack), line)

    def _side(self, number: Value, stack: Value) -> tuple[Side, Pointer]:
        """With the place where `stack` starts."""
        row = self.code.pointer(self.job.sides, INT64) + number * len(Side._fields)
        side = Side(*map(row.load, range(len(Side._fields))))
        return side, self.code.pointer(side.address, self.dtype) + stack * side.stack_step

    @contextmanager
    def _in_vectors(self, count: Value) -> Iterator[Value]:
        """The last vector overlaps the one before it, and does some of its work again."""
        with self.code.loop(0, count, self.lanes) as start:
            yield (start < count - self.lanes).select(start, count - self.lanes)

    def _when(self, condition: Value) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], self.code.builder.if_then(condition.llvm))

    def _rows(self, side: Side, start: Pointer, line: Value) -> Iterator[tuple[Pointer, Value, int]]:
        """Emits a loop over the elements of lines that lie side by side, for real ones and for complex ones.

        Yields the place of the element, the number of its first real, and how many reals it has.
        """
        for width in (1, 2):
            is_this = (side.is_complex + 1).binary("==", width) & (self.job.is_contiguous < 1)
            with self._when(is_this), self.code.loop(0, side.reals >> (width - 1)) as element:
                row = start + line * width + element * side.step
                for offset in range(0, width * self.lanes + 1, self.workspace.lanes):
                    (row + side.step * _ROWS_AHEAD + offset).prefetch()
                yield row, element * width, width

    def _load(self, side: Side, start: Pointer, line: Value) -> None:
        lanes, tables = self.lanes, self.tables

        def put(first: Value, vectors: Sequence[Value]) -> None:
            cells, factors = tables.loaded + side.before + first, tables.load_factors + side.before + first
            for i, vector in enumerate(vectors):
                self.workspace.store(vector * factors.load(i).splat(lanes), cells.load(i) * lanes)

        with self._when(self.job.is_contiguous > 0), self._in_vectors(side.reals) as first:
            corner = start + line * side.step + first
            put(first, _transposed([corner.load(side.step * i, lanes) for i in range(lanes)]))
        for row, first, width in self._rows(side, start, line):
            both = row.load(0, width * lanes)
            put(first, [both.shuffle(both, range(part, width * lanes, width)) for part in range(width)])

    def _store(self, side: Side, start: Pointer, line: Value) -> None:
        lanes, tables = self.lanes, self.tables

        def take(first: Value, count: int) -> list[Value]:
            cells, factors = tables.stored + first, tables.store_factors + first
            vectors = [self.workspace.load(cells.load(i) * lanes, lanes) for i in range(count)]
            return [vector * factors.load(i).splat(lanes) for i, vector in enumerate(vectors)]

        with self._when(self.job.is_contiguous > 0), self._in_vectors(side.reals) as first:
            corner = start + line * side.step + first
            for i, vector in enumerate(_transposed(take(first, lanes))):
                corner.store(vector, side.step * i)
        for row, first, width in self._rows(side, start, line):
            parts, order = take(first, width), [lane + part * lanes for lane in range(lanes) for part in range(width)]
            row.store(parts[0].shuffle(parts[-1], order))

    def _get(self, slot: Value) -> Pair:
        place = self.workspace + slot * (2 * self.lanes)
        return Pair(place.load(0, self.lanes), place.load(self.lanes, self.lanes))

    def _set(self, slot: Value, value: Pair) -> None:
        place = self.workspace + slot * (2 * self.lanes)
        place.store(value.real)
        place.store(value.imag, self.lanes)

    def _turned(self, value: Pair, root: Pointer) -> Pair:
        return cast(Pair, value.binary("*", Pair(root.load(0), root.load(1)).splat(self.lanes)))

    def _passes(self) -> None:
        with self.code.loop(0, self.job.passes) as number:
            radix, start, stop, span, place = (self.tables.passes.load(number * 5 + i) for i in range(5))
            is_plain = radix.binary("==", RADICES[0]) & (span < 2)
            with self._when(is_plain), self.code.loop(start, stop, RADICES[0]) as first:
                self._butterfly([first + i for i in range(RADICES[0])], None)
            for count in RADICES:
                with (
                    self._when(is_plain.select(0, radix).binary("==", count)),
                    self.code.loop(0, (stop - start) / (span * count)) as group,
                    self.code.loop(0, span) as k,
                ):
                    slots = [start + (group * count + i) * span + k for i in range(count)]
                    self._butterfly(slots, self.tables.roots + (place + k * (count - 1)) * 2)

    def _butterfly(self, slots: Sequence[Value], roots: Pointer | None) -> None:
        terms = list(map(self._get, slots))
        if roots is not None:
            terms[1:] = [self._turned(term, roots + 2 * i) for i, term in enumerate(terms[1:])]
        for slot, result in zip(slots, butterfly(terms), strict=True):
            self._set(slot, result)

    def _mirror(self) -> None:
        """Goes between the spectrum of a real line and that of its pairs of neighbours, taken as complex numbers."""
        with self.code.loop(0, self.job.mirrors) as k:
            low, high, target = (self.tables.mirrors.load(k * 3 + i) for i in range(3))
            mirrored = self._get(high)
            even, odd = plus_and_minus(self._get(low), Pair(mirrored.real, -mirrored.imag))
            first, second = plus_and_minus(even, self._turned(odd, self.tables.mirror_roots + k * 2))
            self._set(low, first)
            self._set(target, Pair(second.real, -second.imag))
