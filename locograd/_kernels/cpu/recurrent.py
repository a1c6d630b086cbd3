"""Runs a recurrent layer's whole time loop in one call, with its weight packed once instead of at each step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import add
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._kernels.cpu.arrays import in_whole_vectors, padded_length, scratch
from locograd._kernels.cpu.compiler import Kernel, call, helper, wrap_closure
from locograd._kernels.cpu.gemm.small import matrix_at, multiply
from locograd._kernels.cpu.simd import functions
from locograd._kernels.cpu.simd.intrinsics import Matrix, advance, intrinsic, pointer
from locograd._kernels.cpu.simd.values import Pointer, Value
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.nn.rnn_cells import CELLS, Values


def recur(op: Recur, xp: Namespace, gates: Array, first: Array, weight: Array, bias: Array) -> Array:
    width = weight.shape[1]
    gates, first, bias, matrix = (_pad(xp, array, width) for array in (gates, first, bias, xp.contiguous(weight.T)))
    states = xp.empty((len(gates) + 1, *first.shape), gates.dtype)
    states[0] = first
    call(_loops(op.cell)[0], states, gates, _pack(xp, matrix), bias, scratch(xp, (1, *gates.shape[1:]), gates.dtype))
    return _unpad(states, width)


def recur_back(
    op: RecurBack, xp: Namespace, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array
) -> Array:
    width, wide = weight.shape[1], padded_length(weight.shape[1], weight.dtype)
    if not is_finite(xp, weight):  # the kernel's products would lose a gradient's zeros
        return op.forward(xp, grad, gates, recurrent, states, weight)
    grad, gates, recurrent, states = (_pad(xp, array, width) for array in (grad, gates, recurrent, states))
    matrix = in_whole_vectors(xp, _pad(xp, weight.T, width).T if wide > width else weight)
    result = xp.empty((*states.shape[:2], CELLS[op.cell].gate_gradients * wide), grad.dtype)
    carried = scratch(xp, (1, *states.shape[1:]), grad.dtype)
    call(_loops(op.cell)[1], result, grad, gates, recurrent, states, _pack(xp, matrix), carried)
    result[-1] = 0
    result[-1, :, : states.shape[2]] = carried[0] + grad[0]
    return _unpad(result, width)


def _pad(xp: Namespace, array: Array, width: int) -> Array:
    """Each gate or state along the last axis in whole vectors."""
    *rows, features = array.shape
    padded = in_whole_vectors(xp, array.reshape(*rows, features // width, width))
    return padded.reshape(*rows, features // width * padded.shape[-1])


def _unpad(array: Array, width: int) -> Array:
    wide = padded_length(width, array.dtype)
    *rows, features = array.shape
    return array.reshape(*rows, features // wide, wide)[..., :width].reshape(*rows, features // wide * width)


def _pack(xp: Namespace, matrix: Array) -> Array:
    """Contiguous panels, each one vector wide."""
    panels = matrix.reshape(len(matrix), -1, padded_length(1, matrix.dtype)).swapaxes(0, 1)
    packed = scratch(xp, panels.shape, matrix.dtype)
    packed[...] = panels
    return packed


class _Gates(NamedTuple):
    """One vector of each of a row's gates, or of its states. They lie `width` apart."""

    start: Pointer
    width: Value

    def load(self, count: int) -> Values:
        return tuple(self.start.load(self.width * k, self.start.lanes) for k in range(count))

    def store(self, vectors: Values) -> None:
        for k, vector in enumerate(vectors):
            self.start.store(vector, self.width * k)


@contextmanager
def _each_vector(batch: Value, width: Value, matrices: Sequence[Matrix]) -> Iterator[list[_Gates]]:
    with batch.code.loop(0, batch) as row, batch.code.loop(0, width, matrices[0][0].lanes) as column:
        yield [_Gates(start + (row * row_step + column), width) for start, row_step, _ in matrices]


@cache
def _loops(name: str) -> tuple[Kernel, Kernel]:
    """The forward and backward kernels of a cell. Its own formulas emit their vector code, given `functions`."""
    gate_count, state_count, gradient_count, step, back = CELLS[name]

    @intrinsic()
    def apply_step(batch: Value, width: Value, matrices: Sequence[Matrix]) -> None:
        with _each_vector(batch, width, matrices) as (after, before, given, hidden, bias):
            r = tuple(map(add, hidden.load(gate_count), bias.load(gate_count)))
            after.store(step(functions, given.load(gate_count), r, before.load(state_count)))

    @intrinsic()
    def apply_back(batch: Value, width: Value, matrices: Sequence[Matrix]) -> None:
        with _each_vector(batch, width, matrices) as (out, carried, own, before, given, hidden):
            g = tuple(map(add, carried.load(state_count), own.load(state_count)))
            x, r, s = given.load(gate_count), hidden.load(gate_count), before.load(state_count)
            in_gates, in_states = back(functions, x, r, s, g)
            out.store(in_gates)
            carried.store(in_states)

    def forwards(states: Array, gates: Array, weight: Array, bias: Array, buffer: Array) -> None:
        batch, width, hidden = gates.shape[1], len(bias) // gate_count, matrix_at(buffer, 0)
        for t in range(len(gates)):
            before, after = matrix_at(states, t), matrix_at(states, t + 1)
            _multiply_packed(hidden, before, weight, batch, False)
            apply_step(batch, width, (after, before, matrix_at(gates, t), hidden, (pointer(bias), 0, 1)))

    def backwards(
        result: Array, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array, buffer: Array
    ) -> None:
        batch, width, carried = gates.shape[1], gates.shape[2] // gate_count, matrix_at(buffer, 0)
        for t in range(len(gates) - 1, -1, -1):
            out, own, before = matrix_at(result, t), matrix_at(grad, t + 1), matrix_at(states, t)
            apply_back(batch, width, (out, carried, own, before, matrix_at(gates, t), matrix_at(recurrent, t)))
            in_hidden = advance(out[0], (gradient_count - gate_count) * width), out[1], 1
            _multiply_packed(carried, in_hidden, weight, batch, True)

    return wrap_closure(forwards, f"{name} forwards"), wrap_closure(backwards, f"{name} backwards")


@helper
def _multiply_packed(result: Matrix, rows: Matrix, packed: Array, batch: int, adds: bool) -> None:
    panels, inner, lanes = packed.shape
    for p in range(panels):
        columns = (advance(result[0], p * lanes), result[1], 1)
        multiply(columns, rows, matrix_at(packed, p), batch, inner, lanes, adds)
