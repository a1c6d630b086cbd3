"""The micro-kernel of the matrix product, which keeps a block of the result in registers, and the packing transpose."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.intrinsics import Intrinsic, intrinsic, subroutine
from locograd._kernels.cpu.simd.values import BYTE, VECTOR_BYTES, Operand, Pointer, Value, Variable

HAS_AVX512 = "+avx512f" in FEATURES
# The sums of a block fill most of the registers.
BLOCK_ROWS, BLOCK_BYTES = (8, 192) if HAS_AVX512 else (6, 64)
SQUARE_BYTES = 16  # within so many, shuffles are cheap

_Table: TypeAlias = tuple[Any, ...]  # an address, a pointer to offsets from it in bytes, and perhaps more


def _multiply_strip(
    stride: Callable[[Pointer], int] | None,
    rows: _Table,
    steps: tuple[Pointer, Value],
    panels: tuple[Pointer, Value, Value],
    targets: _Table,
    adds: Value,
    hints: tuple[_Table, ...],
) -> None:
    """Multiply `BLOCK_ROWS` rows by some panels, each one vector wide, and as many at a time as fill a block.

    `rows` and `targets` locate the rows of the left operand and of the result. `steps` has the offsets of a row's
    elements, and their count. `panels` has the first panel, the bytes to the next, and their count. With `adds`, the
    product is added to what is there. Each of `hints` ends with how many of its addresses to prefetch for each panel.
    If a row's elements are known to be evenly spaced, `stride` gives the bytes between them.
    """
    start, apart, count = panels
    code, dtype, lanes, done = start.code, start.dtype, start.lanes, count.like(0)
    offsets, depth = steps
    starts = [_entry(rows, r) + (offsets.load(0) if stride else 0) for r in range(BLOCK_ROWS)]

    def offset_of(k: Value) -> Value:
        return k * stride(start) if stride else offsets.load(k)

    def places(numbers: Sequence[Value]) -> list[Pointer]:
        target_rows = (_entry(targets, r).view(dtype) for r in range(BLOCK_ROWS))
        return [row + number * lanes for row in target_rows for number in numbers]

    for width in range(BLOCK_BYTES // VECTOR_BYTES, 0, -1):  # narrower blocks take what is left
        stop = done + (count - done) / width * width
        with code.loop(done, stop, width) as first:
            numbers = [first + i for i in range(width)]
            for place in places(numbers):
                place.prefetch()
            for table in hints:
                with code.loop(0, table[2] * width) as hint:
                    _entry(table, first * table[2] + hint).prefetch()
            sums = _block_sums(starts, [(start.view(BYTE) + n * apart).view(dtype) for n in numbers], offset_of, depth)
            with code.builder.if_else(adds.llvm) as branches:
                for branch, adding in zip(branches, (True, False), strict=True):
                    with branch:
                        for place, total in zip(places(numbers), sums, strict=True):
                            place.store(total + place.load(0, lanes) if adding else total)
        done = stop


def _strip_with(stride: Callable[[Pointer], int] | None) -> Intrinsic:
    @subroutine
    def strip(rows: Any, steps: Any, panels: Any, targets: Any, adds: Any, hints: Any) -> None:
        _multiply_strip(stride, rows, steps, panels, targets, adds, hints)

    return strip


# A known stride saves one instruction in twenty, which counts when the core's other thread is busy.
multiply_strip = _strip_with(None)
multiply_contiguous_strip = _strip_with(lambda panel: panel.dtype.itemsize)
multiply_packed_strip = _strip_with(lambda panel: VECTOR_BYTES)


def _entry(table: _Table, number: Operand) -> Pointer:
    base, offsets = table[:2]
    entry: Pointer = base.code.pointer(base, BYTE) + offsets.load(number)
    return entry


def _block_sums(
    starts: list[Pointer], panels: list[Pointer], offset_of: Callable[[Value], Value], depth: Value
) -> list[Value]:
    code, dtype, lanes = depth.code, panels[0].dtype, panels[0].lanes
    sums = [[Variable(code.constant(0, dtype, lanes)) for _ in panels] for _ in starts]

    def add_terms(k: Value) -> None:
        step, factors = offset_of(k), [panel.load(k * lanes, lanes) for panel in panels]
        for start, row in zip(starts, sums, strict=True):
            element = (start + step).view(dtype).load().splat(lanes)
            for factor, total in zip(factors, row, strict=True):
                total.set(multiply_add(element, factor, total.get()))

    unrolled = 4 if len(panels) < 3 else 2  # with more, the compiler would spill the widest block's sums
    whole = depth & -unrolled
    with code.loop(0, whole, unrolled) as k:
        for i in range(unrolled):
            add_terms(k + i)
    with code.loop(whole, depth) as k:
        add_terms(k)
    return [total.get() for row in sums for total in row]


@intrinsic()
def transpose_squares(panel: Pointer, source: Pointer, row_step: Value) -> None:
    """Transpose two squares that lie one below the other at `source` into the start of some rows of `panel`."""
    side = SQUARE_BYTES // panel.dtype.itemsize
    half = side // 2
    rows = [source.load(row_step * r, side) for r in range(2 * side)]
    pairs = [rows[r].shuffle(rows[side + r], range(2 * side)) for r in range(side)]
    zips = [
        [square + start + i + other for square in (0, side) for i in range(half) for other in (0, 2 * side)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = [pairs[r].shuffle(pairs[half + r], lanes) for r in range(half) for lanes in zips]
    for k, pair in enumerate(pairs):
        panel.store(pair, k * panel.lanes)
