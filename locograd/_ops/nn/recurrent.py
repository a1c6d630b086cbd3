"""A recurrent layer's loop over time, and its gradient: one op each, whatever the length.

Arrays are ``[time, batch, features]``, with an RNN cell's gates or states side by side. Only the batch is chunked.
"""

from dataclasses import dataclass
from typing import Any

from locograd._backends.namespace import Array, Namespace
from locograd._graph import KERNEL_FLOATS, Node, Op, Signature, Spec, apply
from locograd._ops.linalg.contract import contract, matmul
from locograd._ops.linalg.matrices import FIRST, matrix_product
from locograd._ops.math.elementwise import Elementwise, add, call, mul_no_nan, where
from locograd._ops.movement.shape import reshape
from locograd._ops.movement.slicing import concatenate, slice_axis, zero_pad
from locograd._ops.nn.rnn_cells import CELLS, Values

_SEQUENCE = (None, "batch", None)


@dataclass(frozen=True)
class Recur(Op):
    """Runs an RNN cell over a sequence. Gives the first state, and the state after each step.

    Its inputs are the gates from the layer's input, the first state ``[batch, states]``, and the weight and bias that
    give the gates from the hidden state. If it `keeps_gates`, as only a plan asks, each state is followed by those
    gates, and the last by zeros.
    """

    cell: str
    keeps_gates: bool = False
    handwritten = True
    kernel_dtypes = KERNEL_FLOATS
    real_only = True

    def signature(self, gates: Spec, first: Spec, weight: Spec, bias: Spec) -> Signature:
        inputs = (_SEQUENCE, _SEQUENCE[1:], (None, None), (None,))
        steps, batch, count = gates.shape
        return Signature(inputs, _SEQUENCE, (steps + 1, batch, first.shape[1] + count * self.keeps_gates), gates.dtype)

    def forward(self, xp: Namespace, gates: Array, first: Array, weight: Array, bias: Array) -> Array:
        step, functions, width = CELLS[self.cell].step, _OnArrays(xp), weight.shape[1]
        (steps, batch, count), size, matrix = gates.shape, first.shape[1], xp.contiguous(weight.T)
        result = xp.empty((steps + 1, batch, size + count * self.keeps_gates), gates.dtype)
        states, kept = result[..., :size], result[..., size:]
        states[0], kept[-1] = first, 0
        for t in range(len(gates)):
            recurrent = xp.gemm(states[t, :, :width], matrix) + bias
            parts = (_split(array, width) for array in (gates[t], recurrent, states[t]))
            xp.concatenate(step(functions, *parts), 1, out=states[t + 1])
            if self.keeps_gates:
                kept[t] = recurrent
        return result

    def backward(self, grad: Node, out: Node, gates: Node, first: Node, weight: Node, bias: Node) -> tuple[Node, ...]:
        steps, (count, width) = gates.shape[0], weight.shape
        hidden = _part(out, range(steps), range(width))
        back = apply(RecurBack(self.cell), grad, gates, apply(HiddenGates(), out, weight, bias), out, weight)
        in_recurrent = _part(back, range(steps), range(back.shape[2])[-count:])
        return (
            _part(back, range(steps), range(count)),
            reshape(_part(back, range(steps, steps + 1), range(first.shape[1])), first.shape),
            contract(in_recurrent, (0, 1, 3), hidden, (0, 1, 2), (3, 2), FIRST),
            in_recurrent,
        )


@dataclass(frozen=True)
class HiddenGates(Op):
    """The gates that each step of a `Recur` got from the hidden state. A plan that runs the loop keeps them instead."""

    real_only = True

    def signature(self, states: Spec, weight: Spec, bias: Spec) -> Signature:
        shape = (states.shape[0] - 1, states.shape[1], weight.shape[0])
        return Signature((_SEQUENCE, (None, None), (None,)), _SEQUENCE, shape, states.dtype)

    def forward(self, xp: Namespace, states: Array, weight: Array, bias: Array) -> Array:
        return xp.matmul(states[:-1, :, : weight.shape[1]], weight.T) + bias

    def decomposed(self, states: Node, weight: Node, bias: Node) -> Node:
        hidden = _part(states, range(states.shape[0] - 1), range(weight.shape[1]))
        return add(contract(hidden, (0, 1, 2), weight, (3, 2), (0, 1, 3)), bias)


@dataclass(frozen=True)
class RecurBack(Op):
    """Backpropagation through time: each step's gate gradients, then the first state's gradient, padded with zeros."""

    cell: str
    handwritten = True
    kernel_dtypes = KERNEL_FLOATS
    real_only = True

    def signature(self, grad: Spec, gates: Spec, recurrent: Spec, states: Spec, weight: Spec) -> Signature:
        shape = (*states.shape[:2], CELLS[self.cell].gate_gradients * weight.shape[1])
        return Signature((*[_SEQUENCE] * 4, (None, None)), _SEQUENCE, shape, grad.dtype)

    def forward(
        self, xp: Namespace, grad: Array, gates: Array, recurrent: Array, states: Array, weight: Array
    ) -> Array:
        cell, functions, (count, width) = CELLS[self.cell], _OnArrays(xp), weight.shape
        result, carried = xp.empty((*states.shape[:2], cell.gate_gradients * width), grad.dtype), grad[-1]
        for t in reversed(range(len(gates))):
            parts = (_split(array, width) for array in (gates[t], recurrent[t], states[t], carried))
            in_gates, in_states = cell.back(functions, *parts)
            xp.concatenate(in_gates, 1, out=result[t])
            carried = xp.concatenate(in_states, 1) + grad[t]
            carried[:, :width] += matrix_product(xp, result[t, :, -count:], weight, FIRST)
        result[-1] = 0
        result[-1, :, : carried.shape[1]] = carried
        return result

    def decomposed(self, grad: Node, gates: Node, recurrent: Node, states: Node, weight: Node) -> Node:
        """The loop unrolled, which only second derivatives need."""
        cell, steps, (count, width) = CELLS[self.cell], gates.shape[0], weight.shape

        def at(x: Node, t: int) -> Values:
            return tuple(NodeExpr(_part(x, range(t, t + 1), range(i, i + width))) for i in range(0, x.shape[2], width))

        rows, carried = [], at(grad, steps)
        for t in reversed(range(steps)):
            in_gates, (direct, *others) = cell.back(NodeExpr, at(gates, t), at(recurrent, t), at(states, t), carried)
            rows.append(concatenate([term.node for term in in_gates], 2))
            through = matmul(slice_axis(rows[-1], 2, range(rows[-1].shape[2])[-count:]), weight, FIRST)
            carried = tuple(a + b for a, b in zip((direct + NodeExpr(through), *others), at(grad, t), strict=True))
        last = concatenate([term.node for term in carried], 2)
        return concatenate([*rows[::-1], zero_pad(last, 2, range(last.shape[2]), (cell.gate_gradients * width,))], 0)


def _split(array: Array, width: int) -> Values:
    return tuple(array[:, start : start + width] for start in range(0, array.shape[1], width))


def _part(x: Node, steps: range, features: range) -> Node:
    return slice_axis(slice_axis(x, 0, steps), 2, features)


class _OnArrays:
    def __init__(self, xp: Namespace) -> None:
        self.xp, self.tanh = xp, xp.tanh

    def sigmoid(self, x: Array) -> Array:
        return 1 / (1 + self.xp.exp(-x))

    def mul_no_nan(self, grad: Array, derivative: Array) -> Array:
        return self.xp.run(Elementwise("mul_no_nan", grad.dtype).forward, (grad, derivative))  # one kernel on a GPU

    def if_less(self, x: Array, y: Array, then: Array, otherwise: Array) -> Array:
        return self.xp.where(x < y, then, otherwise)


@dataclass(frozen=True)
class NodeExpr:
    """Wraps a node in the operators and functions that the formulas of `rnn_cells` use."""

    node: Node

    def __add__(self, other: Any) -> "NodeExpr":
        return NodeExpr(call("add", self.node, _plain(other)))

    def __sub__(self, other: Any) -> "NodeExpr":
        return NodeExpr(call("subtract", self.node, _plain(other)))

    def __rsub__(self, other: Any) -> "NodeExpr":
        return NodeExpr(call("subtract", other, self.node))

    def __mul__(self, other: Any) -> "NodeExpr":
        return NodeExpr(call("multiply", self.node, _plain(other)))

    def tanh(self) -> "NodeExpr":
        return NodeExpr(call("tanh", self.node))

    def sigmoid(self) -> "NodeExpr":
        return NodeExpr(call("sigmoid", self.node))

    def mul_no_nan(self, derivative: "NodeExpr") -> "NodeExpr":
        return NodeExpr(mul_no_nan(self.node, derivative.node))

    @staticmethod
    def if_less(x: Any, y: Any, then: Any, otherwise: Any) -> "NodeExpr":
        return NodeExpr(where(call("less", _plain(x), _plain(y)), _plain(then), _plain(otherwise)))


def _plain(value: Any) -> Any:
    return value.node if isinstance(value, NodeExpr) else value
