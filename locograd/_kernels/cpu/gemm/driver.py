"""The loops of the blocked matrix product (GEMM), in native code that is the same for every dtype and layout.

A block of the right operand is packed into panels. A few rows of the left one at a time meet all of them, while the
rows and the block that come next are prefetched.
"""

from functools import cache

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import INT64
from locograd._kernels.cpu.gemm.blocking import GROUP
from locograd._kernels.cpu.gemm.calls import DONE, FIELDS, MANY_ZEROS, NO_MEMORY, NOT_FINITE
from locograd._kernels.cpu.gemm.microkernel import BLOCK_BYTES, BLOCK_ROWS, Strip
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Operand, Pointer, Value, Variable, data_address, items_of
from locograd._kernels.cpu.threads.pool import Tables, run_tables

_UINT16 = np.dtype("uint16")


def run_calls(calls: Tables, *arrays: Array) -> int:
    """Takes the left operand, the sums, the result and the right operand's shards. Only where they start counts.

    The sums are the result, unless that is rounded.
    """
    ending = run_tables(_driver(), calls, arrays)
    if ending == NO_MEMORY:
        raise MemoryError("a matrix product could not allocate its scratch")
    return ending


@cache
def _driver() -> TableKernel:
    return native_table_kernel(_emit_calls, __name__)


class _Record:
    """The fields of one call."""

    def __init__(self, words: Pointer) -> None:
        vars(self).update({name: words.load(i) for i, name in enumerate(FIELDS)})

    def __getattr__(self, name: str) -> Value:
        raise AttributeError(name)


def _emit_calls(count: Value, table: Value, tuple_id: Value) -> Value:
    code, ids, ending = count.code, items_of(tuple_id), Variable(count.like(DONE))
    left, sums, result = (data_address(ids.load(i)) for i in range(3))

    def record(number: Value) -> _Record:
        return _Record(code.pointer(table, INT64) + number * len(FIELDS))

    def right_of(call: _Record) -> Value:
        return data_address(ids.load(call.shard + 3)) + call.right_start

    with code.loop(0, count) as number, code.when(ending.get().binary("==", DONE)):
        call = record(number)
        is_sparse = (call.n_sample > 0) & (
            _count_like(left, call.sample, call.n_sample, 0x7FFF, 0) + 1 > call.many_zeros
        )
        ending.set(is_sparse.select(count.like(MANY_ZEROS), DONE))
        with code.when((call.shard > -1) & ending.get().binary("==", DONE)):
            has_next = number + 1 < count
            following = has_next.select(right_of(record(has_next.select(number + 1, number))), 0)
            memory = Value(code, code.call("malloc", count.llvm.type, [call.scratch_bytes.llvm]), INT64)
            ending.set(memory.binary("==", 0).select(count.like(NO_MEMORY), DONE))
            with code.when(memory.binary("!=", 0)):
                scratch = (memory + (VECTOR_BYTES - 1)) & -VECTOR_BYTES
                _emit_product(call, left + call.left_start, right_of(call), following, sums, result, scratch)
                code.call("free", count.llvm.type, [memory.llvm])
                flaws = _count_like(result, call.checked, call.n_checked, call.exponent, call.exponent)
                ending.set((flaws > 0).select(count.like(NOT_FINITE), DONE))
    return ending.get()


def _count_like(start: Value, offsets: Value, count: Value, mask: Value | int, bits: Value | int) -> Value:
    """How many of the 16-bit words at some offsets have these `bits` under the `mask`."""
    code, total = count.code, Variable(count.like(0))
    with code.loop(0, count) as i:
        word = code.pointer(start + code.pointer(offsets, INT64).load(i), _UINT16).load().astype(INT64)
        total.set(total.get() + (word & mask).binary("==", bits).astype(INT64))
    return total.get()


def _at_most(value: Value, limit: Operand) -> Value:
    return (value < limit).select(value, limit)


def _emit_product(
    call: _Record, left: Value, right: Value, following: Value, sums: Value, result: Value, panels: Value
) -> None:
    """It takes addresses. The shard at `following`, if there is one, is prefetched as if it lay like this one."""
    code, block, lanes = left.code, BLOCK_BYTES / call.size, VECTOR_BYTES / call.size
    packed_rows, is_packed = panels + call.widest / lanes * call.apart, call.pack_left > 0
    with code.loop(0, call.columns, call.widest) as column, code.loop(0, call.steps, call.deepest) as level:
        columns, steps = _at_most(call.columns - column, call.widest), _at_most(call.steps - level, call.deepest)
        blocks, corner = columns / block, right + column * call.column_stride + level * call.right_step
        rest = columns - blocks * block
        call.pack_right.call_at(panels, call.apart, corner, call.right_packed_stride, steps, columns)
        goes_on = level + steps < call.steps
        next_level, beside = goes_on.select(level + steps, 0), right + (column + columns) * call.column_stride
        next_corner = (column + columns < call.columns).select(beside, following)
        next_corner = goes_on.select(corner + steps * call.right_step, next_corner)
        adds = ((call.adds > 0) | (level > 0)).astype(INT64)
        rounds = (call.rounds > 0) & goes_on.binary("==", False)
        right_hints = _Hints(next_corner, call.right_hints, call.n_right_hints, call.right_pace, call.widest / block)
        with code.loop(0, call.rows, GROUP) as row:
            height, rows = _at_most(call.rows - row, GROUP), left + row * call.row_stride + level * call.left_step
            next_rows = (row + GROUP < call.rows).select(
                rows + GROUP * call.row_stride, left + next_level * call.left_step
            )
            left_hints = _Hints(next_rows, call.left_hints, call.n_left_hints, call.left_pace, call.widest / block)
            with code.when(is_packed):
                call.pack_left.call_at(packed_rows, call.apart, rows, call.left_packed_stride, steps, height)
            with code.loop(0, height, BLOCK_ROWS) as first:
                for routine, count, start in (
                    (call.multiply, blocks, left.like(0)),
                    (call.multiply_rest, _at_most(rest, 1), blocks * block),
                ):
                    with code.when(count > 0):
                        place = call.out_start + (row + first) * call.pitch + column + start
                        strip = Strip(
                            *(is_packed.select(packed_rows, rows), call.row_stride, first, height - first, steps),
                            *(panels + start / lanes * call.apart, call.apart, count, rest & lanes - 1),
                            *(sums + place * call.size, call.pitch, adds, rounds.select(result + place * 2, 0)),
                            *left_hints.take(count),
                            *right_hints.take(count),
                        )
                        routine.call_at(*strip)


class _Hints:
    """What is still to be prefetched from `base`, if that is not zero. The table is padded with one strip's share."""

    def __init__(self, base: Value, table: Value, length: Value, pace: Value, blocks: Value) -> None:
        self._base, self._pace, self._next = base, pace, Variable(table)
        self._end = (base > 0).select(table + (length - pace * blocks) * 8, table)

    def take(self, blocks: Value) -> tuple[Value, Value, Value]:
        first = self._next.get()
        pace = (first < self._end).select(self._pace, 0)
        self._next.set(first + pace * blocks * 8)
        return self._base, first, pace
