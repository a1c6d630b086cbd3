"""Emits and compiles the loops of a fused kernel.

A kernel runs one loop nest over each *box*, a rectangular part of its shape. Along the innermost loop, the *row*,
an array is contiguous or constant; all other strides are run-time numbers, so one kernel serves many shapes and views.
A row is passed over once, and once more after each reduction whose result another op reads. Short rows, such as
the channels of a pixel, are instead taken in bands, column by column.

Its arguments are two tables of 64-bit integers. The first has, for each box, the loops' lengths and then, for each
operand, its array's number, its offset and its outer strides. The second is the items of a tuple of the arrays, which
are their `id`s: asking NumPy for the address of the data would cost more than a small kernel does.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from locograd._base.dtypes import COMPLEXES, INEXACT, INT64, DType, accumulator, bfloat16, double_of
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd import pairs
from locograd._kernels.cpu.simd.functions import call_by_name
from locograd._kernels.cpu.simd.values import BYTE, INT32, Code, Pointer, Value, data_address, items_of
from locograd._kernels.fusion.expressions import evaluate
from locograd._kernels.fusion.fused_op import FusedOp, identity_of
from locograd._ops.math.elementwise import FUNCTIONS

Element: TypeAlias = Any  # a `Value`, or a `Pair` of them if it is complex

_BLOCK = 256  # elements that are added up in their own precision, before their sum joins one in float64
_BAND = 16  # rows


class Buffer(NamedTuple):
    """How an input or an output is stored."""

    dtype: DType
    varies: bool  # along the row
    accumulates: bool = False  # a reduction that several rows, or every element of one, add to in place
    repeats: bool = False  # from one row to the next; known only if the loops go by columns


class LoopNest(NamedTuple):
    """All that a kernel's code depends on."""

    ops: tuple[FusedOp, ...]
    outputs: tuple[int, ...]
    buffers: tuple[Buffer, ...]  # the inputs, then the outputs
    depth: int
    lanes: int
    ragged: bool  # whether a row may end in less than a vector
    by_columns: bool = False  # then every output varies along the row, and repeats if it accumulates


@lru_cache(maxsize=1024)
def compile_loops(nest: LoopNest) -> TableKernel:
    """Its table has the boxes."""

    def loops(count: Value, boxes: Value, tuple_id: Value) -> None:
        _emit_loops(nest, count, boxes.code.pointer(boxes, INT64), items_of(tuple_id))

    return native_table_kernel(loops, f"{nest} {[FUNCTIONS[op.function].expression for op in nest.ops]}")


def _emit_loops(nest: LoopNest, count: Value, boxes: Pointer, ids: Pointer) -> None:
    code, depth = count.code, nest.depth
    with ExitStack() as loops:
        box = loops.enter_context(code.loop(0, count))
        width = depth + len(nest.buffers) * (depth + 1)
        numbers = boxes + box * width
        lengths = [numbers.load(k) for k in range(depth)]
        firsts = range(depth, width, depth + 1)
        starts = [data_address(ids.load(numbers.load(at))) + numbers.load(at + 1) for at in firsts]
        for k in range(depth - 1 - nest.by_columns):
            index = loops.enter_context(code.loop(0, lengths[k]))
            starts = [start + index * numbers.load(at + 2 + k) for start, at in zip(starts, firsts, strict=True)]
        if nest.by_columns:
            _ColumnWriter(nest, starts, [numbers.load(at + depth) for at in firsts]).write(*lengths[-2:])
        else:
            rows = [pairs.pointer(start, buffer.dtype) for start, buffer in zip(starts, nest.buffers, strict=True)]
            _RowWriter(nest, rows, lengths[-1]).write()


def _apply(op: FusedOp, dtype: DType, operands: list[Element]) -> Element:
    if dtype == bfloat16 or any(operand.dtype == bfloat16 for operand in operands):  # each op rounds, as NumPy's does
        return _apply(op, accumulator(dtype), [x.astype(accumulator(x.dtype)) for x in operands]).astype(dtype)
    is_complex = dtype in COMPLEXES or operands[-1].dtype in COMPLEXES
    if is_complex and (result := pairs.apply_own_rule(op.function, dtype, operands)):
        return result
    constant = partial(pairs.constant, operands[0].code, lanes=operands[0].lanes)
    return evaluate(op.function, dtype, operands, constant, call_by_name)


def _combine(op: FusedOp, so_far: Element, more: Element) -> Element:
    return _apply(op, so_far.dtype, [so_far, more.astype(so_far.dtype)])


class _ColumnWriter:
    """Emits the loops over a matrix in bands of rows. Down a band, sums and what repeats stay in registers."""

    def __init__(self, nest: LoopNest, starts: Sequence[Value], steps: Sequence[Value]) -> None:
        inputs = len(nest.buffers) - len(nest.outputs)
        self._nest, self._code, self._ops = nest, steps[0].code, dict(enumerate(nest.ops, inputs))
        self._inputs, numbers = range(inputs), [*range(inputs), *nest.outputs]
        self._buffers = dict(zip(numbers, nest.buffers, strict=True))
        self._places = dict(zip(numbers, zip(starts, steps, strict=True), strict=True))

    def write(self, height: Value, length: Value) -> None:
        code, lanes = self._code, self._nest.lanes
        whole = length & -lanes
        with code.loop(0, height, _BAND) as first:
            stop = (first + _BAND < height).select(first + _BAND, height)
            with code.loop(0, whole, lanes) as column:
                self._column(first, stop, column, lanes)
            if self._nest.ragged:
                with code.loop(whole, length) as column:
                    self._column(first, stop, column, 1)

    def _row(self, i: int, row: Value) -> Any:
        (start, step), buffer = self._places[i], self._buffers[i]
        return pairs.pointer(start if buffer.repeats else start + row * step, buffer.dtype)

    def _column(self, first: Value, stop: Value, column: Value, lanes: int) -> None:
        ops, buffers, code = self._ops, self._buffers, self._code

        def load(i: int, row: Value) -> Element:
            place = self._row(i, row)
            return place.load(column, lanes) if buffers[i].varies else place.load().splat(lanes)

        def compute(values: dict[int, Element]) -> None:
            for i, op in ops.items():
                if i not in values and not op.axes and all(j in values for j in op.operands):
                    values[i] = _apply(op, op.dtype, [values[j] for j in op.operands])

        compute(repeated := {i: load(i, first) for i in self._inputs if buffers[i].repeats})
        totals = {
            i: pairs.variable(pairs.constant(code, identity_of(op.function, op.dtype), op.dtype, lanes))
            for i, op in ops.items()
            if op.axes
        }
        with code.loop(first, stop) as row:
            for i, (start, step) in self._places.items():  # the processor foresees only reads in order
                if buffers[i].varies and not buffers[i].repeats and lanes > 1:
                    ahead = start + (row + _BAND) * step + column * buffers[i].dtype.itemsize
                    code.pointer(ahead, BYTE).prefetch()
            compute(values := repeated | {i: load(i, row) for i in self._inputs if i not in repeated})
            for i in self._nest.outputs:
                if i in totals:
                    totals[i].set(_combine(ops[i], totals[i].get(), values[ops[i].operands[0]]))
                else:
                    self._row(i, row).store(values[i], column)
        for i, total in totals.items():
            self._row(i, first).store(_combine(ops[i], load(i, first), total.get()), column)


class _RowReduction:
    """A reduction along a row. Each lane has a total of its own, and they are folded in a fixed order."""

    def __init__(self, op: FusedOp, code: Code, lanes: int) -> None:
        self._op, self._code, self._lanes = op, code, lanes
        self._wide = double_of(op.dtype) if op.function == "add" and op.dtype in INEXACT else op.dtype
        self.whole = pairs.variable(self._start(self._wide, 1))
        self._block = pairs.variable(self._start(op.dtype, lanes))

    def _start(self, dtype: DType, lanes: int) -> Element:
        return pairs.constant(self._code, identity_of(self._op.function, dtype), dtype, lanes)

    def add(self, value: Element) -> None:
        total = self._block if value.lanes > 1 else self.whole
        total.set(_combine(self._op, total.get(), value))

    def end_block(self) -> None:
        value = self._block.get()
        while value.lanes > 1:
            value = _combine(self._op, *value.halves())
        self.add(value)
        self._block.set(self._start(self._op.dtype, self._lanes))


class _RowWriter:
    """Emits the passes over one row. What a later pass needs is read back if it is an output, or computed again."""

    def __init__(self, nest: LoopNest, rows: Sequence[Any], length: Value) -> None:
        self._nest, self._length, self._code = nest, length, length.code
        inputs = len(nest.buffers) - len(nest.outputs)
        self._ops = dict(enumerate(nest.ops, inputs))
        numbers = [*range(inputs), *nest.outputs]
        self._buffers, self._rows = dict(zip(numbers, nest.buffers, strict=True)), dict(zip(numbers, rows, strict=True))
        self._stored = {i for i in range(inputs) if nest.buffers[i].varies}
        self._constants = {i: rows[i].load() for i in range(inputs) if i not in self._stored}

    def write(self) -> None:
        ops, buffers = self._ops, self._buffers
        ready = dict.fromkeys(buffers.keys() - ops.keys(), 0)  # how many passes come before each value
        for i, op in ops.items():
            ready[i] = max(ready[operand] for operand in op.operands) + self._folds_row(i)
        for number in range(max(ready.values()) + 1):
            now = [i for i in ops if ready[i] == number]
            for i in now:
                op = ops[i]
                if not op.axes and all(operand in self._constants for operand in op.operands):
                    self._constants[i] = _apply(op, op.dtype, [self._constants[j] for j in op.operands])
                if i in buffers and not buffers[i].varies and not buffers[i].accumulates:
                    self._rows[i].store(self._constants[i])
            written = [i for i in now if i in buffers and buffers[i].varies]
            folded = [i for i in ops if self._folds_row(i) and ready[i] == number + 1]
            if written or folded:
                self._pass(written, folded)

    def _folds_row(self, i: int) -> bool:
        return bool(self._ops[i].axes) and not (i in self._buffers and self._buffers[i].varies)

    def _pass(self, written: Sequence[int], folded: Sequence[int]) -> None:
        code, lanes = self._code, self._nest.lanes
        totals = {i: _RowReduction(self._ops[i], code, lanes) for i in folded}
        whole = self._length & -lanes
        if self._nest.ragged and not totals and not any(self._ops[i].dtype in COMPLEXES for i in written):
            # The last vector overlaps the one before, so only rows shorter than a vector go element by element.
            whole, last = (self._length < lanes).select(0, self._length), self._length - lanes
            with code.loop(0, whole, lanes) as start:
                index = (start < last).select(start, last)
                self._step(index, lanes, written, totals, start - index)
        elif totals:
            with code.loop(0, whole, _BLOCK) as start:
                stop = start + _BLOCK
                with code.loop(start, (stop < whole).select(stop, whole), lanes) as index:
                    self._step(index, lanes, written, totals)
                for total in totals.values():
                    total.end_block()
        else:
            with code.loop(0, whole, lanes) as index:
                self._step(index, lanes, written, totals)
        if self._nest.ragged:
            with code.loop(whole, self._length) as index:
                self._step(index, 1, written, totals)
        for i, total in totals.items():
            if i in self._buffers and self._buffers[i].accumulates:
                self._rows[i].store(_combine(self._ops[i], self._rows[i].load(), total.whole.get()))
            else:
                self._constants[i] = total.whole.get().astype(self._ops[i].dtype)
        self._stored.update(written)

    def _step(
        self,
        index: Value,
        lanes: int,
        written: Sequence[int],
        totals: dict[int, _RowReduction],
        done: Value | None = None,
    ) -> None:
        """The first `done` lanes have been through an earlier step."""
        values: dict[int, Element] = {}

        def value_of(i: int) -> Element:
            if i in values:
                return values[i]
            if i in self._constants:
                values[i] = self._constants[i].splat(lanes)
            elif i in self._stored:
                values[i] = self._rows[i].load(index, lanes)
            else:
                op = self._ops[i]
                values[i] = _apply(op, op.dtype, [value_of(j) for j in op.operands])
            return values[i]

        for i, total in totals.items():
            total.add(value_of(self._ops[i].operands[0]))
        for i in written:
            op, row = self._ops[i], self._rows[i]
            if not op.axes:
                row.store(value_of(i), index)
                continue
            value = _combine(op, so_far := row.load(index, lanes), value_of(op.operands[0]))
            if done is not None:
                value = (self._code.lane_numbers(lanes) < done.astype(INT32).splat(lanes)).select(so_far, value)
            row.store(value, index)
