"""The loops of a chain's kernel.

A kernel runs over *boxes* of its shape, each a nest of loops. Along the innermost loop, the row, an array is
contiguous or constant; all other strides are run-time numbers, so one kernel serves many shapes and views.
A row is passed over once, and once more after each reduction whose result the chain reads.

Its arguments are the count of boxes and the addresses of two tables of 64-bit integers. The first has, for each
box, the loops' lengths and then, for each operand, its array's number, its offset and its outer strides. The
second has each array's `id`: asking NumPy for the address of the data would cost more than a small kernel does.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import NamedTuple

from locograd._base.dtypes import FLOAT64, INT64, DType
from locograd._kernels.cpu.fused.expressions import applied
from locograd._kernels.cpu.simd.values import Code, Row, Value, Variable
from locograd._kernels.fusion.fused_op import FusedOp, identity_of

DATA_FIELD = object.__basicsize__  # NumPy's C interface fixes the pointer to the data as an array's first field
_BLOCK = 256  # elements that are added up in their own precision, before their sum joins one in float64


class Port(NamedTuple):
    """An input or an output, as it is stored."""

    dtype: DType
    moves: bool  # along the row
    gathers: bool = False  # a reduction that several rows, or every element of one, add to in place


class Nest(NamedTuple):
    links: tuple[FusedOp, ...]
    outputs: tuple[int, ...]
    ports: tuple[Port, ...]  # the inputs, then the outputs
    depth: int
    lanes: int
    ragged: bool  # whether a row may end in less than a vector


@lru_cache(maxsize=1024)
def assembly_of(nest: Nest) -> str:
    code, depth = Code(3), nest.depth
    count, table, addresses = code.parameters
    with ExitStack() as loops:
        box = loops.enter_context(code.loop(0, count))
        width = depth + len(nest.ports) * (depth + 1)
        numbers = code.row(table + box * (8 * width), INT64)
        lengths = [numbers.load(k) for k in range(depth)]
        firsts = range(depth, width, depth + 1)
        objects = [code.row(addresses, INT64).load(numbers.load(at)) for at in firsts]
        starts = [
            code.row(array + DATA_FIELD, INT64).load() + numbers.load(at + 1)
            for array, at in zip(objects, firsts, strict=True)
        ]
        for k in range(depth - 1):
            index = loops.enter_context(code.loop(0, lengths[k]))
            starts = [start + index * numbers.load(at + 2 + k) for start, at in zip(starts, firsts, strict=True)]
        rows = [code.row(start, port.dtype) for start, port in zip(starts, nest.ports, strict=True)]
        _RowWriter(nest, rows, lengths[-1]).write()
    return code.text()


def _combined(link: FusedOp, so_far: Value, more: Value) -> Value:
    return applied(link.function, so_far.dtype, [so_far, more.astype(so_far.dtype)])


class _Total:
    """A reduction along a row. Each lane has a total of its own, and they are folded in a fixed order."""

    def __init__(self, link: FusedOp, code: Code, lanes: int) -> None:
        self._link, self._code, self._lanes = link, code, lanes
        self._wide = FLOAT64 if link.function == "add" and link.dtype.kind == "f" else link.dtype
        self._whole = self._fresh(self._wide, 1)
        self._block = self._fresh(link.dtype, lanes)

    def _start(self, dtype: DType, lanes: int) -> Value:
        return self._code.constant(identity_of(self._link.function, dtype), dtype, lanes)

    def _fresh(self, dtype: DType, lanes: int) -> Variable:
        return Variable(self._start(dtype, lanes))

    def add(self, value: Value) -> None:
        total = self._block if value.lanes > 1 else self._whole
        total.set(_combined(self._link, total.get(), value))

    def end_block(self) -> None:
        value = self._block.get()
        while value.lanes > 1:
            value = _combined(self._link, *value.halves())
        self.add(value)
        self._block.set(self._start(self._link.dtype, self._lanes))

    def result(self) -> Value:
        return self._whole.get()


class _RowWriter:
    """Writes what happens to one row. What a later pass needs is read back if it is an output, or computed again."""

    def __init__(self, nest: Nest, rows: Sequence[Row], length: Value) -> None:
        self._nest, self._length, self._code = nest, length, length.code
        inputs = len(nest.ports) - len(nest.outputs)
        self._links = dict(enumerate(nest.links, inputs))
        numbers = [*range(inputs), *nest.outputs]
        self._ports, self._rows = dict(zip(numbers, nest.ports, strict=True)), dict(zip(numbers, rows, strict=True))
        self._stored = {i for i in range(inputs) if nest.ports[i].moves}
        self._constants = {i: rows[i].load() for i in range(inputs) if i not in self._stored}

    def write(self) -> None:
        links, ports = self._links, self._ports
        ready = dict.fromkeys(ports.keys() - links.keys(), 0)  # how many passes come before each value
        for i, link in links.items():
            ready[i] = max(ready[operand] for operand in link.operands) + self._folds_row(i)
        for number in range(max(ready.values()) + 1):
            now = [i for i in links if ready[i] == number]
            for i in now:
                link = links[i]
                if not link.axes and all(operand in self._constants for operand in link.operands):
                    self._constants[i] = applied(link.function, link.dtype, [self._constants[j] for j in link.operands])
                if i in ports and not ports[i].moves and not ports[i].gathers:
                    self._rows[i].store(self._constants[i])
            written = [i for i in now if i in ports and ports[i].moves]
            folded = [i for i in links if self._folds_row(i) and ready[i] == number + 1]
            if written or folded:
                self._pass(written, folded)

    def _folds_row(self, i: int) -> bool:
        return bool(self._links[i].axes) and not (i in self._ports and self._ports[i].moves)

    def _pass(self, written: Sequence[int], folded: Sequence[int]) -> None:
        code, lanes = self._code, self._nest.lanes
        totals = {i: _Total(self._links[i], code, lanes) for i in folded}
        whole = self._length & -lanes
        if totals:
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
            if i in self._ports and self._ports[i].gathers:
                self._rows[i].store(_combined(self._links[i], self._rows[i].load(), total.result()))
            else:
                self._constants[i] = total.result().astype(self._links[i].dtype)
        self._stored.update(written)

    def _step(self, index: Value, lanes: int, written: Sequence[int], totals: dict[int, _Total]) -> None:
        values: dict[int, Value] = {}

        def value_of(i: int) -> Value:
            if i in values:
                return values[i]
            if i in self._constants:
                values[i] = self._constants[i].spread(lanes)
            elif i in self._stored:
                values[i] = self._rows[i].load(index, lanes)
            else:
                link = self._links[i]
                values[i] = applied(link.function, link.dtype, [value_of(j) for j in link.operands])
            return values[i]

        for i, total in totals.items():
            total.add(value_of(self._links[i].operands[0]))
        for i in written:
            link, row = self._links[i], self._rows[i]
            value = _combined(link, row.load(index, lanes), value_of(link.operands[0])) if link.axes else value_of(i)
            row.store(value, index)
