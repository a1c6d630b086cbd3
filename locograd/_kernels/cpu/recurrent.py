"""Runs a recurrent layer's whole time loop in one call, with its weight packed once instead of at each step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import add
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import INT64, DType
from locograd._kernels.cpu.arrays import aligned_empty, in_whole_vectors, padded_length, scratch
from locograd._kernels.cpu.gemm.small import WIDEST, Matrix, least, multiply, transposed_square
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd import functions
from locograd._kernels.cpu.simd.values import Operand, Pointer, Value, Variable, data_address, items_of
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.nn.rnn_cells import CELLS, Cell, Values

_CROWDED_BYTES = 1024


def recur(op: Recur, xp: Namespace, gates: Array, first: Array, weight: Array, bias: Array) -> Array:
    width = weight.shape[1]
    gates, first, bias = (_pad(xp, array, width) for array in (gates, first, bias))
    (steps, batch, count), size = gates.shape, first.shape[1]
    result = _empty_rows(xp, (steps + 1, batch, size + count * op.keeps_gates), gates.dtype)
    states, hidden = result[..., :size], result[..., size:]
    states[0], hidden[-1] = first, 0
    if not op.keeps_gates:
        hidden = np.broadcast_to(_empty_rows(xp, (batch, count), gates.dtype), gates.shape)
    matrix = _pad_weight(xp, weight)
    _run(op.cell, False, matrix, _empty_panels(xp, matrix.T), gates, states, hidden, np.broadcast_to(bias, gates.shape))
    return _unpad(result, width)


def recur_back(
    op: RecurBack, xp: Namespace, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array
) -> Array:
    width, matrix, given = weight.shape[1], _pad_weight(xp, weight), (grad, gates, recurrent, states)
    grad, gates, recurrent, states = (_pad(xp, array, width) for array in given)
    result = _empty_rows(xp, (*states.shape[:2], CELLS[op.cell].gate_gradients * matrix.shape[1]), grad.dtype)
    carried = scratch(xp, (1, *states.shape[1:]), grad.dtype)
    _run(op.cell, True, matrix, _empty_panels(xp, matrix), gates, recurrent, states, grad, result, carried)
    # A weight that is not finite shows here, and then the kernel's products may have lost a gradient's zeros.
    if not is_finite(xp, carried) and not is_finite(xp, weight):
        return op.forward(xp, *given, weight)
    result[-1] = 0
    result[-1, :, : states.shape[2]] = carried[0] + grad[0]
    return _unpad(result, width)


def _empty_rows(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """Rows that lie a power of two apart would fight for cache sets, so those get an unused vector."""
    gap = padded_length(1, dtype) * (shape[-1] * dtype.itemsize % _CROWDED_BYTES == 0)
    return aligned_empty(xp, (*shape[:-1], shape[-1] + gap), dtype)[..., : shape[-1]]


def _empty_panels(xp: Namespace, matrix: Array) -> Array:
    """Room for its columns in contiguous panels, each as wide as a block of the product."""
    columns = WIDEST * padded_length(1, matrix.dtype)
    return aligned_empty(xp, (-(-matrix.shape[1] // columns), len(matrix), columns), matrix.dtype)


def _pad_weight(xp: Namespace, weight: Array) -> Array:
    width = weight.shape[1]
    return in_whole_vectors(xp, _pad(xp, weight.T, width).T if padded_length(width, weight.dtype) > width else weight)


def _pad(xp: Namespace, array: Array, width: int) -> Array:
    """Each gate or state along the last axis in whole vectors."""
    *rows, features = array.shape
    padded = in_whole_vectors(xp, array.reshape(*rows, features // width, width))
    return padded.reshape(*rows, features // width * padded.shape[-1])


def _unpad(array: Array, width: int) -> Array:
    wide = padded_length(width, array.dtype)
    *rows, features = array.shape
    return array.reshape(*rows, features // wide, wide)[..., :width].reshape(*rows, features // wide * width)


def _run(cell: str, back: bool, weight: Array, panels: Array, *sequences: Array) -> None:
    """Each of the `sequences` is [time, batch, features], and the first has a row for each step."""
    arrays = (weight[None], *sequences)
    steps = [step // array.itemsize for array in arrays for step in array.strides[:2]]
    everything = (np.array([*sequences[0].shape[:2], *steps]), panels, *arrays)
    _compile(cell, back, weight.shape[1], weight.dtype).call(0, 0, id(everything))


@cache
def _compile(cell: str, back: bool, width: int, dtype: DType) -> TableKernel:
    def emit(_: Value, __: Value, tuple_id: Value) -> None:
        writer = _Writer(CELLS[cell], width, dtype, items_of(tuple_id))
        writer.backwards() if back else writer.forwards()

    return native_table_kernel(emit, f"{__name__} {cell} {back} {width} {dtype}")


class _Gates(NamedTuple):
    """One vector of each of a row's gates, or of its states. They lie `width` apart."""

    start: Pointer
    width: int

    def load(self, count: int) -> Values:
        return tuple(self.start.load(self.width * k, self.start.lanes) for k in range(count))

    def store(self, vectors: Values) -> None:
        for k, vector in enumerate(vectors):
            self.start.store(vector, self.width * k)


class _Writer:
    """Emits a kernel, given the arrays that `_run` lists. The cell's own formulas emit their vector code."""

    def __init__(self, cell: Cell, width: int, dtype: DType, ids: Pointer) -> None:
        self._cell, self._width, self._dtype, self._ids, self._code = cell, width, dtype, ids, ids.code
        self._numbers, self._panels = self._array(0, INT64), self._array(1, dtype)
        self._steps, self._batch = self._numbers.load(0), self._numbers.load(1)
        self._lanes = self._panels.lanes
        self._wide = WIDEST * self._lanes

    def _array(self, position: int, dtype: DType) -> Pointer:
        return self._code.pointer(data_address(self._ids.load(position)), dtype)

    def _sequences(self, count: int) -> list[Callable[[Operand], Matrix]]:
        """The weight and the sequences, each as a function of the time."""

        def sequence(i: int) -> Callable[[Operand], Matrix]:
            start, step, row = self._array(2 + i, self._dtype), *(self._numbers.load(2 * i + k) for k in (2, 3))
            return lambda t: Matrix(start + step * t, row)

        return [sequence(i) for i in range(count)]

    def forwards(self) -> None:
        (gate_count, state_count, _, step, _), width = self._cell, self._width
        weight, gates, states, hidden, bias = self._sequences(5)
        with self._each_panel_vector(width, gate_count * width, self._lanes) as (place, k, j):
            for i, vector in enumerate(transposed_square(weight(0).corner(j, k))):
                place.store(vector, i * self._wide)
        with self._code.loop(0, self._steps) as t:
            self._multiply(hidden(t), states(t), width, gate_count * width, t, adds=False)
            with self._each_vector(states(t + 1), states(t), gates(t), hidden(t), bias(0)) as parts:
                after, before, given, made, offsets = parts
                made.store(r := tuple(map(add, made.load(gate_count), offsets.load(gate_count))))
                after.store(step(functions, given.load(gate_count), r, before.load(state_count)))

    def backwards(self) -> None:
        (gate_count, state_count, gradient_count, _, back), width = self._cell, self._width
        weight, gates, hidden, states, grad, result, carried = self._sequences(7)
        with self._each_panel_vector(gate_count * width, width, 1) as (place, k, j):
            place.store(weight(0).at(k, j).load(0, self._lanes))
        with self._code.loop(0, self._steps) as done:
            t = self._steps - 1 - done
            with self._each_vector(result(t), carried(0), grad(t + 1), states(t), gates(t), hidden(t)) as parts:
                out, so_far, own, before, given, made = parts
                g = tuple(map(add, so_far.load(state_count), own.load(state_count)))
                x, r, s = given.load(gate_count), made.load(gate_count), before.load(state_count)
                in_gates, in_states = back(functions, x, r, s, g)
                out.store(in_gates)
                so_far.store(in_states)
            in_hidden = result(t).corner(0, (gradient_count - gate_count) * width)
            self._multiply(carried(0), in_hidden, gate_count * width, width, t, adds=True)

    @contextmanager
    def _each_vector(self, *matrices: Matrix) -> Iterator[list[_Gates]]:
        code = self._code
        with code.loop(0, self._batch) as row, code.loop(0, row.like(self._width), self._lanes) as column:
            yield [_Gates(matrix.at(row, column), self._width) for matrix in matrices]

    @contextmanager
    def _each_panel_vector(self, inner: int, columns: int, step: int) -> Iterator[tuple[Pointer, Value, Value]]:
        """Where each vector of every `step`th row of the packed matrix lies, with its row and column."""
        code, like, wide = self._code, self._batch.like, self._wide
        with (
            code.loop(0, like(inner), self._lanes) as band,
            code.loop(0, like(columns), self._lanes) as j,
            code.loop(band, band + self._lanes, step) as k,
        ):
            yield self._panels + (j / wide * inner + k) * wide + (j & wide - 1), k, j

    def _multiply(self, result: Matrix, rows: Matrix, inner: int, columns: int, t: Value, adds: bool) -> None:
        """Every other step goes backwards through the panels, and so begins with those that are still in cache."""
        wide, is_odd = self._wide, (t & 1) > 0
        count, rest = divmod(columns, wide)
        panels = Matrix(self._panels, inner * wide)
        with self._code.loop(0, t.like(count)) as i:
            p, fetched = is_odd.select(count - 1 - i, i), Variable(t.like(0))
            following = panels.at(is_odd.select(p - 1, p + 1))

            def prefetch() -> None:
                (following + least(fetched.get(), inner * wide)).prefetch()
                fetched.set(fetched.get() + self._lanes)

            sides = self._batch, inner, wide
            multiply(result.corner(0, p * wide), rows, Matrix(panels.at(p), wide), sides, adds, each_term=prefetch)
        if rest:
            multiply(
                result.corner(0, count * wide), rows, Matrix(panels.at(count), wide), (self._batch, inner, rest), adds
            )
