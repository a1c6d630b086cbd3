"""A recurrent layer's whole loop in one call, with its weight packed once instead of at each step."""

from collections.abc import Callable
from functools import cache

from locograd._backends.namespace import Array, Namespace
from locograd._kernels.cpu.gemm.small import call, helper, in_whole_vectors, multiply, padded_length, scratch
from locograd._kernels.cpu.simd import intrinsics
from locograd._kernels.cpu.simd.intrinsics import Matrix, lanes_of, load, pointer, shifted, store
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.recurrent import Recur, RecurBack
from locograd._ops.nn.rnn_cells import CELLS, Values


def recur(op: Recur, xp: Namespace, gates: Array, first: Array, weight: Array, bias: Array) -> Array:
    width = weight.shape[1]
    gates, first, bias, matrix = (_padded(xp, array, width) for array in (gates, first, bias, xp.contiguous(weight.T)))
    states = xp.empty((len(gates) + 1, *first.shape), gates.dtype)
    states[0] = first
    call(_loops(op.cell)[0], states, gates, _packed(xp, matrix), bias, scratch(xp, (1, *gates.shape[1:]), gates.dtype))
    return _unpadded(states, width)


def recur_back(
    op: RecurBack, xp: Namespace, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array
) -> Array:
    width, wide = weight.shape[1], padded_length(weight.shape[1], weight.dtype)
    if not is_finite(xp, weight):  # the kernel's products would lose a gradient's zeros
        return op.forward(xp, grad, gates, recurrent, states, weight)
    grad, gates, recurrent, states = (_padded(xp, array, width) for array in (grad, gates, recurrent, states))
    matrix = in_whole_vectors(xp, _padded(xp, weight.T, width).T if wide > width else weight)
    result = xp.empty((*states.shape[:2], CELLS[op.cell].gate_gradients * wide), grad.dtype)
    carried = scratch(xp, (1, *states.shape[1:]), grad.dtype)
    call(_loops(op.cell)[1], result, grad, gates, recurrent, states, _packed(xp, matrix), carried)
    result[-1] = 0
    result[-1, :, : states.shape[2]] = carried[0] + grad[0]
    return _unpadded(result, width)


def _padded(xp: Namespace, array: Array, width: int) -> Array:
    """Each gate or state along the last axis in whole vectors."""
    *rows, features = array.shape
    padded = in_whole_vectors(xp, array.reshape(*rows, features // width, width))
    return padded.reshape(*rows, features // width * padded.shape[-1])


def _unpadded(array: Array, width: int) -> Array:
    wide = padded_length(width, array.dtype)
    *rows, features = array.shape
    return array.reshape(*rows, features // wide, wide)[..., :width].reshape(*rows, features // wide * width)


def _packed(xp: Namespace, matrix: Array) -> Array:
    """Contiguous panels, each one vector wide."""
    panels = matrix.reshape(len(matrix), -1, padded_length(1, matrix.dtype)).swapaxes(0, 1)
    packed = scratch(xp, panels.shape, matrix.dtype)
    packed[...] = panels
    return packed


@cache
def _loops(name: str) -> tuple[Callable[..., None], Callable[..., None]]:
    gate_count, state_count, gradient_count, step, back = CELLS[name]
    helper(step)
    helper(back)

    def forwards(states: Array, gates: Array, weight: Array, bias: Array, room: Array) -> None:
        batch, width, recurrent = gates.shape[1], len(bias) // gate_count, _step(room, 0)
        for t in range(len(gates)):
            before, after, given = _step(states, t), _step(states, t + 1), _step(gates, t)
            _times(recurrent, before, weight, batch, False)
            for b in range(batch):
                for j in range(0, width, lanes_of(before[0])):
                    r, k = (
                        _four(recurrent, b, j, width, gate_count),
                        _four((pointer(bias), 0, 1), 0, j, width, gate_count),
                    )
                    r = (r[0] + k[0], r[1] + k[1], r[2] + k[2], r[3] + k[3])
                    x, s = _four(given, b, j, width, gate_count), _four(before, b, j, width, state_count)
                    _put(after, b, j, width, step(intrinsics, x, r, s))

    def backwards(
        result: Array, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array, room: Array
    ) -> None:
        batch, width, carried = gates.shape[1], gates.shape[2] // gate_count, _step(room, 0)
        for t in range(len(gates) - 1, -1, -1):
            out, own, before = _step(result, t), _step(grad, t + 1), _step(states, t)
            given, hidden = _step(gates, t), _step(recurrent, t)
            for b in range(batch):
                for j in range(0, width, lanes_of(before[0])):
                    g, k = _four(carried, b, j, width, state_count), _four(own, b, j, width, state_count)
                    x, r = _four(given, b, j, width, gate_count), _four(hidden, b, j, width, gate_count)
                    s = _four(before, b, j, width, state_count)
                    in_gates, in_states = back(intrinsics, x, r, s, (g[0] + k[0], g[1] + k[1]))
                    _put(out, b, j, width, in_gates)
                    _put(carried, b, j, width, in_states)
            _times(carried, (shifted(out[0], (gradient_count - gate_count) * width), out[1], 1), weight, batch, True)

    for loop in (forwards, backwards):
        loop.__qualname__ = f"{name}_{loop.__name__}"  # which names its files in numba's cache
    return forwards, backwards


@helper
def _step(array: Array, t: int) -> Matrix:
    return shifted(pointer(array), t * array.strides[0] // array.itemsize), array.strides[1] // array.itemsize, 1


@helper
def _times(result: Matrix, rows: Matrix, packed: Array, batch: int, adds: bool) -> None:
    panels, inner, lanes = packed.shape
    for p in range(panels):
        columns = (shifted(result[0], p * lanes), result[1], 1)
        multiply(columns, rows, _step(packed, p), batch, inner, lanes, adds)


@helper
def _four(matrix: Matrix, row: int, column: int, width: int, count: int) -> Values:
    """A vector of each of `count` gates. The last is repeated, since a tuple's length is part of its type."""
    start, last = shifted(matrix[0], row * matrix[1] + column), (count - 1) * width
    return load(start, 0), load(start, min(width, last)), load(start, min(2 * width, last)), load(start, last)


@helper
def _put(matrix: Matrix, row: int, column: int, width: int, values: Values) -> None:
    for k in range(len(values)):
        store(matrix[0], row * matrix[1] + column + k * width, values[k])
