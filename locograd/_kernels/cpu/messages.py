"""Gathers and scatter-adds of rows, alone or round an elementwise formula, as one generated loop over the edges.

Rows are added in the order of the edges. Those that the next edges will need are prefetched, since they lie anywhere.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT32, FLOAT64, INT64, DType
from locograd._graph import Place
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd.functions import call_by_name
from locograd._kernels.cpu.simd.values import BYTE, VECTOR_BYTES, Pointer, Value, Variable, data_address, items_of
from locograd._kernels.fusion.expressions import evaluate
from locograd._ops.indexing.gather import ScatterAdd, Take, negative_zeros
from locograd._ops.indexing.messages import Message, ScatterMessages, SumMessages
from locograd._ops.indexing.points import ScatterPoints
from locograd._ops.math.elementwise import FUNCTIONS
from locograd._ops.summation import FEW_TERMS, empty_totals

_AHEAD = 12  # edges
_MOST_PREFETCHED = 1024  # bytes of a row, after which the processor follows by itself
_MOST_LANES = 16
_CACHED_BYTES = 1 << 20
_FEWEST_TAKEN = 1 << 18  # elements; with fewer, NumPy is as quick


class _Loop(NamedTuple):
    """All that a kernel's code depends on. A row has two axes here, and `varies` is along the last."""

    kind: Literal["add", "maximum", "sum", "store"]  # the first two scatter
    message: Message
    operands: tuple[tuple[DType, bool], ...]


def take(op: Take, xp: Namespace, place: Place, x: Array, indices: Array) -> Array:
    if prod(place.shape) < _FEWEST_TAKEN or prod(x.shape[: op.axis]) > 1 or not (x.size and x.flags.c_contiguous):
        return op.forward(xp, place, x, indices)
    table, result = x.reshape(x.shape[op.axis], -1), xp.empty(place.shape, x.dtype)
    rows = _from_start(indices, place.inputs[0][op.axis][0])
    _run("store", Message(1, (0,), (), table.shape[1:], x.dtype), xp, [rows, table], result)
    return result


def scatter_add(op: ScatterAdd, xp: Namespace, place: Place, values: Array, indices: Array) -> Array:
    axis, shape = op.axis, place.shape
    row = prod(shape[:axis]), prod(shape[axis + 1 :])
    if not values.size or not shape[axis]:
        return op.forward(xp, place, values, indices)
    inputs = _from_start(indices, place.output[axis][0]), values.reshape(row[0], -1, row[1]).swapaxes(0, 1)
    totals = scatter_messages(ScatterMessages(Message(1, (None,), (), row, values.dtype), shape[axis]), xp, *inputs)
    return xp.contiguous(totals.swapaxes(0, 1)).reshape(shape)


def scatter_points(op: ScatterPoints, xp: Namespace, place: Place, values: Array, *indices: Array) -> Array:
    if len(indices) > 1 or not values.size or not place.shape[0]:
        return op.forward(xp, place, values, *indices)
    inputs = _from_start(indices[0], place.output[0][0]), values.reshape(indices[0].size, -1)
    message = Message(1, (None,), (), inputs[1].shape[1:], values.dtype)
    return scatter_messages(ScatterMessages(message, place.shape[0], op.combine), xp, *inputs).reshape(place.shape)


def scatter_messages(op: ScatterMessages, xp: Namespace, *inputs: Array) -> Array:
    """Rows that get many terms in float32 are added up apart, in float64."""
    message = op.message
    result, most = empty_totals(xp, op.combine, (op.rows, *message.row), message.dtype), len(inputs[0]) // FEW_TERMS
    counts, long, wide = xp.zeros((op.rows,), INT64), np.full(most, -1), np.zeros((most, *message.row))
    is_worth_sorting = len(inputs[0]) > op.rows and result.nbytes > max(_CACHED_BYTES, op.rows * VECTOR_BYTES)
    order = _by_row(xp, inputs[0], op.rows) if is_worth_sorting else None
    _run(op.combine, message, xp, inputs, result, counts, long, wide, order=order)
    if count := np.count_nonzero(long >= 0):
        result[long[:count]] = wide[:count]
    return result


def sum_messages(op: SumMessages, xp: Namespace, *inputs: Array) -> Array:
    result = xp.empty((len(inputs[0]), *op.message.row[:-1], 1), op.message.dtype)
    _run("sum", op.message, xp, inputs, result)
    return result


def _by_row(xp: Namespace, targets: Array, rows: int) -> Array:
    """The edges in a stable order of their targets, in which the result is passed over once. No sum changes by it."""
    order, ends = xp.empty(targets.shape, INT64), xp.zeros((rows + 1,), INT64)
    arrays = order, ends, np.ascontiguousarray(targets, INT64)
    _counting_sort().call(len(targets), rows, id(arrays))
    return order[: ends[-1]]


@cache
def _counting_sort() -> TableKernel:
    def emit(edges: Value, rows: Value, tuple_id: Value) -> None:
        code = edges.code
        order, ends, targets = (code.pointer(data_address(items_of(tuple_id).load(i)), INT64) for i in range(3))
        with code.loop(0, edges) as edge, code.builder.if_then(_is_within(row := targets.load(edge), rows).llvm):
            ends.store(ends.load(row + 1) + 1, row + 1)
        with code.loop(0, rows) as row:
            ends.store(ends.load(row) + ends.load(row + 1), row + 1)
        with code.loop(0, edges) as edge, code.builder.if_then(_is_within(row := targets.load(edge), rows).llvm):
            order.store(edge, place := ends.load(row))
            ends.store(place + 1, row)

    return native_table_kernel(emit, f"{__name__} sort")


def _from_start(indices: Array, start: int) -> Array:
    return (indices.astype(INT64, copy=False) - start if start else indices).reshape(-1)


def _run(
    kind: Any, message: Message, xp: Namespace, inputs: Sequence[Array], *results: Array, order: Array = None
) -> None:
    arrays = [np.ascontiguousarray(vector, INT64) for vector in inputs[: message.indices]]
    shape, operands = (len(arrays[0]), *(1, 1, *message.row)[-2:]), []
    numbers = [*shape, len(results[0]), *((0, shape[0]) if order is None else (order.ctypes.data, len(order)))]
    for x, lookup in zip(inputs[message.indices :], message.lookups, strict=True):
        if lookup is None:
            x = np.asarray(x)
            x = x if x.ndim == 0 or x.shape[-1] == 1 or x.strides[-1] in (0, x.itemsize) else xp.copy_of(x)
            x = np.broadcast_to(x, (shape[0], *message.row)).reshape(shape)
            arrays += x, x
        else:
            x = xp.contiguous(x).reshape(len(x), *shape[1:])
            arrays += x, negative_zeros(xp, shape[1:], x.dtype)  # for an index outside the table
        numbers += len(x), *x.strides[:2]
        operands.append((x.dtype, lookup is not None or (shape[2] > 1 and x.strides[2] != 0)))
    table, everything = np.array(numbers), (*arrays, *results)
    _compile(_Loop(kind, message._replace(row=()), tuple(operands))).call(0, table.ctypes.data, id(everything))


@lru_cache(maxsize=256)
def _compile(loop: _Loop) -> TableKernel:
    def emit(_: Value, table: Value, tuple_id: Value) -> None:
        _Writer(loop, table.code.pointer(table, INT64), items_of(tuple_id)).write()

    expressions = [FUNCTIONS[op.function].expression for op, _ in loop.message.formula]
    return native_table_kernel(emit, f"{__name__} {loop} {expressions}")


def _is_within(index: Value, length: Value) -> Value:
    return (index > -1) & (index < length)


def _apply(function: str, dtype: DType, operands: Sequence[Value]) -> Value:
    constant = partial(operands[0].code.constant, lanes=operands[0].lanes)
    result: Value = evaluate(function, dtype, operands, constant, call_by_name)
    return result


class _Operand(NamedTuple):
    """Addresses and strides are in bytes."""

    start: Value
    outside: Value
    length: Value
    row_step: Value
    middle_step: Value
    lookup: Pointer | None
    dtype: DType
    varies: bool

    def row(self, edge: Value) -> Value:
        if self.lookup is None:
            return self.start + edge * self.row_step
        number = self.lookup.load(edge)
        return _is_within(number, self.length).select(self.start + number * self.row_step, self.outside)


class _Writer:
    """Emits a loop. It is given the numbers and the arrays that `_run` lists."""

    def __init__(self, loop: _Loop, numbers: Pointer, ids: Pointer) -> None:
        message, code = loop.message, numbers.code
        self._kind, self._formula, self._dtype, self._code = loop.kind, message.formula, message.dtype, code
        self._edges, self._middle, self._last, self._rows = (numbers.load(i) for i in range(4))
        self._order, self._visits = numbers.load(4), numbers.load(5)
        self._scatters, self._widens = loop.kind in ("add", "maximum"), loop.kind == "add" and message.dtype == FLOAT32
        count = message.indices + 2 * len(loop.operands)
        addresses = [data_address(ids.load(i)) for i in range(count + (4 if self._scatters else 1))]
        self._indices = [code.pointer(address, INT64) for address in addresses[: message.indices]]
        self._operands = [
            _Operand(
                addresses[message.indices + 2 * i],
                addresses[message.indices + 2 * i + 1],
                numbers.load(6 + 3 * i),
                numbers.load(7 + 3 * i),
                numbers.load(8 + 3 * i),
                None if lookup is None else self._indices[lookup],
                *operand,
            )
            for i, (lookup, operand) in enumerate(zip(message.lookups, loop.operands, strict=True))
        ]
        dtypes = (message.dtype, INT64, INT64, FLOAT64)
        self._result, *self._scratch = (code.pointer(*pair) for pair in zip(addresses[count:], dtypes, strict=False))
        self._size = self._middle * self._last

    def write(self) -> None:
        code, last, size = self._code, self._visits - 1, self._size
        if self._widens:
            self._find_long_rows()
        with code.loop(0, self._visits) as i:
            edge, later, latest = (self._edge((i + k < last).select(i + k, last)) for k in (0, _AHEAD, 2 * _AHEAD))
            for index in self._indices:
                (index + latest).prefetch()
            for operand in self._operands:
                row = code.pointer(operand.row(later), operand.dtype)
                self._prefetch(row) if operand.varies else row.prefetch()
            if self._scatters:
                self._prefetch(self._result + self._indices[0].load(later) * size)
                self._scatter(edge)
            elif self._kind == "sum":
                self._sum(edge)
            else:
                self._write_row(edge, self._result + edge * size)

    def _edge(self, visit: Value) -> Value:
        edge = Variable(visit)
        with self._code.builder.if_then(self._order.binary("!=", 0).llvm):
            edge.set(self._code.pointer(self._order, INT64).load(visit))
        return edge.get()

    def _find_long_rows(self) -> None:
        """Counts each row's terms. A long row's count becomes its place among the long ones, less than zero."""
        (counts, long, _), code = self._scratch, self._code
        found = Variable(self._edges.like(0))
        with code.loop(0, self._edges) as edge:
            row = self._indices[0].load(edge)
            with code.builder.if_then(_is_within(row, self._rows).llvm):
                count = counts.load(row)
                counts.store(count + (count > -1).astype(INT64), row)
                with code.rarely(count.binary("==", FEW_TERMS)):
                    long.store(row, found.get())
                    found.set(found.get() + 1)
                    counts.store(-found.get(), row)

    def _prefetch(self, row: Pointer) -> None:
        nbytes = self._size * row.dtype.itemsize
        with self._code.loop(0, (nbytes < _MOST_PREFETCHED).select(nbytes, _MOST_PREFETCHED), VECTOR_BYTES) as offset:
            (row.view(BYTE) + offset).prefetch()

    def _scatter(self, edge: Value) -> None:
        (counts, _, wide), builder, row = self._scratch, self._code.builder, self._indices[0].load(edge)
        with builder.if_then(_is_within(row, self._rows).llvm):
            if not self._widens:
                self._write_row(edge, self._result + row * self._size)
                return
            with builder.if_else(((count := counts.load(row)) < 0).llvm) as (if_long, otherwise):
                with if_long:
                    self._write_row(edge, wide + (-1 - count) * self._size)
                with otherwise:
                    self._write_row(edge, self._result + row * self._size)

    def _write_row(self, edge: Value, row: Pointer) -> None:
        def write(offset: Value, value: Value) -> None:
            place = row + (middle * self._last + offset)
            if self._scatters:
                value = _apply(self._kind, row.dtype, [place.load(0, value.lanes), value.astype(row.dtype)])
            place.store(value)

        rows = [operand.row(edge) for operand in self._operands]
        with self._code.loop(0, self._middle) as middle:
            self._along_last_axis(rows, middle, write)

    def _sum(self, edge: Value) -> None:
        code, rows = self._code, [operand.row(edge) for operand in self._operands]
        with code.loop(0, self._middle) as middle:
            sums = {lanes: Variable(code.constant(0, self._dtype, lanes)) for lanes in self._widths()}
            self._along_last_axis(rows, middle, lambda _, value: sums[value.lanes].set(sums[value.lanes].get() + value))
            total = sums[lanes := self._result.lanes].get()
            while (lanes := lanes // 2) > 0:
                total = Value.__add__(*total.halves())
                total = total + sums[lanes].get() if lanes in sums else total
            self._result.store(total, edge * self._middle + middle)

    def _widths(self) -> tuple[int, ...]:
        """The lanes that are taken at a time. Rows are often short, so a narrow vector comes before single numbers."""
        lanes = min(self._result.lanes, _MOST_LANES)
        return lanes, lanes // 4, 1

    def _along_last_axis(self, rows: Sequence[Value], middle: Value, use: Callable[[Value, Value], None]) -> None:
        code, done = self._code, self._last.like(0)
        starts = [
            code.pointer(row + middle * x.middle_step, x.dtype) for row, x in zip(rows, self._operands, strict=True)
        ]
        fixed = [None if x.varies else start.load() for start, x in zip(starts, self._operands, strict=True)]
        for lanes in self._widths():
            with code.loop(done, self._last & -lanes, lanes) as offset:
                values = [
                    start.load(offset, lanes) if value is None else value.splat(lanes)
                    for start, value in zip(starts, fixed, strict=True)
                ]
                for op, operands in self._formula:
                    values.append(_apply(op.function, op.dtype, [values[i] for i in operands]))
                use(offset, values[-1])
            done = self._last & -lanes
