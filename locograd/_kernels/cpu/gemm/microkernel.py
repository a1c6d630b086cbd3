"""The micro-kernel of the matrix product, which keeps a block of the result in registers.

It takes one *step* along the depth at a time: a term, or two of bfloat16, which together are as wide as their sum.
"""

from functools import cache, partial
from typing import NamedTuple

from locograd._base.dtypes import BOOL, INT64, DType, accumulator, bfloat16
from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.native import native_function
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.values import BYTE, INT32, VECTOR_BYTES, Pointer, Value, Variable, llvm_type

HAS_AVX512, HAS_BFLOAT16 = "+avx512f" in FEATURES, "+avx512bf16" in FEATURES
# The sums of a block fill most of the registers.
BLOCK_ROWS, BLOCK_BYTES = (8, 192) if HAS_AVX512 else (6, 64)


class _Variant(NamedTuple):
    """All that the code depends on."""

    dtype: DType  # of the operands
    is_packed: bool  # whether the left operand is in panels too. If not, it is contiguous along the depth
    width: int  # of a block, in vectors
    is_ragged: bool  # whether the last of them overhangs the result


class Strip(NamedTuple):
    """The arguments of the micro-kernel: a few rows, and `blocks` of columns. Addresses and strides are in bytes."""

    left: Value
    row_stride: Value
    row: Value  # the first, counted from `left`
    height: Value
    steps: Value
    panels: Value  # of the right operand, each one vector wide
    apart: Value  # from one panel to the next
    blocks: Value
    last: Value  # columns in a ragged vector
    sums: Value
    pitch: Value  # of the sums, in elements
    adds: Value  # whether to add to them
    rounded: Value  # if not zero, the sums are stored here instead, as bfloat16
    left_base: Value  # each block prefetches the next `pace` of some `hints`, which are offsets from a `base`
    left_hints: Value
    left_pace: Value
    right_base: Value
    right_hints: Value
    right_pace: Value


@cache
def microkernel(dtype: DType, is_packed: bool, width: int, is_ragged: bool) -> int:
    """The address of a function that takes the fields of a `Strip`."""
    variant = _Variant(dtype, is_packed, width, is_ragged)
    return native_function(partial(_multiply_strip, variant), len(Strip._fields), f"{__name__} {variant}")


def _multiply_strip(variant: _Variant, *arguments: Value) -> None:
    """A strip that is not high enough repeats its last row."""
    strip, wide = Strip(*arguments), accumulator(variant.dtype)
    code, size, lanes = strip.left.code, wide.itemsize, VECTOR_BYTES // wide.itemsize
    rows = [(strip.height > r).select(r, strip.height - 1) for r in range(BLOCK_ROWS)]

    def start_of(row: Value) -> Pointer:
        in_panels = (row >> lanes.bit_length() - 1) * strip.apart + (row & lanes - 1) * size
        return code.pointer(strip.left + (in_panels if variant.is_packed else row * strip.row_stride), wide)

    starts, sums = [start_of(strip.row + row) for row in rows], code.pointer(strip.sums, wide)
    is_rounded = strip.rounded > 0 if variant.dtype == bfloat16 else code.constant(False, BOOL)
    target, target_size = is_rounded.select(strip.rounded, strip.sums), is_rounded.select(strip.left.like(2), size)
    with code.loop(0, strip.blocks) as block:
        numbers = [block * variant.width + i for i in range(variant.width)]
        places = [row * strip.pitch + number * lanes for row in rows for number in numbers]
        for place in places:
            code.pointer(target + place * target_size, BYTE).prefetch()
        for base, hints, pace in strip[-6:-3], strip[-3:]:
            with code.loop(block * pace, (block + 1) * pace) as hint:
                code.pointer(base + code.pointer(hints, INT64).load(hint), BYTE).prefetch()
        panels = [code.pointer(strip.panels + number * strip.apart, wide) for number in numbers]
        counts = [strip.last if variant.is_ragged and n is numbers[-1] else None for _ in rows for n in numbers]
        cells = list(zip(_block_sums(variant, starts, panels, strip.steps), places, counts, strict=True))
        with code.when(strip.adds > 0):  # all before any is stored, since rows may repeat
            for total, place, count in cells:
                so_far = sums.load(place, lanes) if count is None else (sums + place).load_first(count, lanes)
                total.set(total.get() + so_far)
        if variant.dtype != bfloat16:
            _store(sums, cells)
        else:
            targets = code.pointer(strip.rounded, bfloat16), sums
            with code.builder.if_else(is_rounded.llvm) as branches:
                for branch, start in zip(branches, targets, strict=True):
                    with branch:
                        _store(start, cells)


def _store(start: Pointer, cells: list[tuple[Variable, Value, Value | None]]) -> None:
    """A cell is a vector of sums, its offset, and how many of them to store, unless all."""
    for total, place, count in cells:
        value = _round(total.get()) if start.dtype == bfloat16 else total.get()
        if count is None:
            start.store(value, place)
        else:
            (start + place).store_first(value, count)


def _block_sums(variant: _Variant, starts: list[Pointer], panels: list[Pointer], steps: Value) -> list[Variable]:
    code, dtype, lanes = steps.code, panels[0].dtype, panels[0].lanes
    sums = [[Variable(code.constant(0, dtype, lanes)) for _ in panels] for _ in starts]
    add_product = _add_pairs if variant.dtype == bfloat16 else multiply_add

    def take_step(k: Value) -> None:
        at, factors = k * lanes if variant.is_packed else k, [panel.load(k * lanes, lanes) for panel in panels]
        for start, row in zip(starts, sums, strict=True):
            element = start.load(at).splat(lanes)
            for factor, total in zip(factors, row, strict=True):
                total.set(add_product(element, factor, total.get()))

    unrolled = 4 if len(panels) < 3 else 2  # with more, the compiler would spill the widest block's sums
    whole = steps & -unrolled
    with code.loop(0, whole, unrolled) as k:
        for i in range(unrolled):
            take_step(k + i)
    with code.loop(whole, steps) as k:
        take_step(k)
    return [total for row in sums for total in row]


# These two have the types of LLVM 15, which later versions still read.
def _add_pairs(x: Value, y: Value, total: Value) -> Value:
    """In each lane, `total` plus the dot product of two pairs of bfloat16."""
    arguments = [total.llvm, y.view(INT32).llvm, x.view(INT32).llvm]
    result = total.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.llvm.type, arguments)
    return Value(total.code, result, total.dtype, total.lanes)


def _round(x: Value) -> Value:
    result = x.code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", llvm_type(bfloat16, x.lanes), [x.llvm])
    return Value(x.code, result, bfloat16, x.lanes)
