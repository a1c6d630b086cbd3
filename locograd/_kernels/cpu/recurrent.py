"""Runs a recurrent layer's whole time loop in one call, with its weight packed once instead of at each step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import add
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.arrays import aligned_empty, in_whole_vectors, padded_length, scratch
from locograd._kernels.cpu.compiler import Kernel, call, helper, wrap_closure
from locograd._kernels.cpu.gemm.small import WIDTHS, matrix_at, multiply_and_prefetch, transpose_square
from locograd._kernels.cpu.simd import functions
from locograd._kernels.cpu.simd.intrinsics import Matrix, advance, intrinsic, lanes_of, load, pointer, store
from locograd._kernels.cpu.simd.values import Pointer, Value
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.nn.rnn_cells import CELLS, Values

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
    call(_loops(op.cell)[0], states, hidden, gates, matrix, bias, _empty_panels(xp, matrix.T))
    return _unpad(result, width)


def recur_back(
    op: RecurBack, xp: Namespace, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array
) -> Array:
    width, matrix, given = weight.shape[1], _pad_weight(xp, weight), (grad, gates, recurrent, states)
    grad, gates, recurrent, states = (_pad(xp, array, width) for array in given)
    result = _empty_rows(xp, (*states.shape[:2], CELLS[op.cell].gate_gradients * matrix.shape[1]), grad.dtype)
    carried = scratch(xp, (1, *states.shape[1:]), grad.dtype)
    call(_loops(op.cell)[1], result, grad, gates, recurrent, states, matrix, _empty_panels(xp, matrix), carried)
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
    columns = WIDTHS[0] * padded_length(1, matrix.dtype)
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
            hidden.store(r)
            after.store(step(functions, given.load(gate_count), r, before.load(state_count)))

    @intrinsic()
    def apply_back(batch: Value, width: Value, matrices: Sequence[Matrix]) -> None:
        with _each_vector(batch, width, matrices) as (out, carried, own, before, given, hidden):
            g = tuple(map(add, carried.load(state_count), own.load(state_count)))
            x, r, s = given.load(gate_count), hidden.load(gate_count), before.load(state_count)
            in_gates, in_states = back(functions, x, r, s, g)
            out.store(in_gates)
            carried.store(in_states)

    def forwards(states: Array, hidden: Array, gates: Array, weight: Array, bias: Array, panels: Array) -> None:
        batch, (count, width) = gates.shape[1], weight.shape
        _pack(panels, weight, True)
        for t in range(len(gates)):
            before, after, made = matrix_at(states, t), matrix_at(states, t + 1), matrix_at(hidden, t)
            _multiply_packed(made, before, panels, batch, count, False, t)
            apply_step(batch, width, (after, before, matrix_at(gates, t), made, (pointer(bias), 0, 1)))

    def backwards(
        result: Array,
        grad: Array,
        gates: Array,
        recurrent: Array,
        states: Array,
        weight: Array,
        panels: Array,
        buffer: Array,
    ) -> None:
        batch, width, carried = gates.shape[1], weight.shape[1], matrix_at(buffer, 0)
        _pack(panels, weight, False)
        for t in range(len(gates) - 1, -1, -1):
            out, own, before = matrix_at(result, t), matrix_at(grad, t + 1), matrix_at(states, t)
            apply_back(batch, width, (out, carried, own, before, matrix_at(gates, t), matrix_at(recurrent, t)))
            in_hidden = advance(out[0], (gradient_count - gate_count) * width), out[1], 1
            _multiply_packed(carried, in_hidden, panels, batch, width, True, t)

    return wrap_closure(forwards, f"{name} forwards"), wrap_closure(backwards, f"{name} backwards")


@helper
def _pack(panels: Array, weight: Array, transposes: bool) -> None:
    source, step, (_, inner, wide) = pointer(weight), weight.strides[0] // weight.itemsize, panels.shape
    lanes = lanes_of(source)
    for j in range(0, len(weight) if transposes else weight.shape[1], lanes):
        target = advance(matrix_at(panels, j // wide)[0], j % wide)
        for k in range(0, inner, lanes if transposes else 1):
            if transposes:
                transpose_square(advance(target, k * wide), wide, advance(source, j * step + k), step, lanes, False)
            else:
                store(target, k * wide, load(source, k * step + j))


@helper
def _multiply_packed(result: Matrix, rows: Matrix, panels: Array, batch: int, columns: int, adds: bool, t: int) -> None:
    """Every other step goes backwards through the panels, and so begins with those that are still in cache."""
    count, inner, wide = panels.shape
    for i in range(count):
        p, direction = (count - 1 - i, -1) if t % 2 else (i, 1)
        own, ahead = (advance(result[0], p * wide), result[1], 1), matrix_at(panels, p + direction)[0]
        multiply_and_prefetch(own, rows, matrix_at(panels, p), batch, inner, min(wide, columns - p * wide), adds, ahead)
