"""The formulas for one time step of the RNN, GRU and LSTM cells, and their gradients.

They are written once for arrays, nodes and a kernel's vectors: `m` has the functions, and the arguments are tuples of
gates from the input (`x`), of gates from the hidden state (`r`), and of states (`s`), the hidden one first. A gradient
meets other values only in `mul_no_nan`, so that steps which the loss leaves out may hold NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = tuple[Any, ...]


class Cell(NamedTuple):
    """One kind of RNN cell: its numbers of gates and states, its `step`, and that step's gradient, `back`.

    `back` also takes the new states' gradients. It gives those of `x`, and then of `r` if they differ; and those of
    `s`, apart from what passes through `r`.
    """

    gates: int
    states: int
    gate_gradients: int
    step: Callable[[Any, Values, Values, Values], Values]
    back: Callable[[Any, Values, Values, Values, Values], tuple[Values, Values]]


def _tanh(m: Any, x: Values, r: Values, s: Values) -> Values:
    return (m.tanh(x[0] + r[0]),)


def _tanh_back(m: Any, x: Values, r: Values, s: Values, g: Values) -> tuple[Values, Values]:
    new = m.tanh(x[0] + r[0])
    return (m.mul_no_nan(g[0], 1 - new * new),), (g[0] * 0,)


def _relu(m: Any, x: Values, r: Values, s: Values) -> Values:
    total = x[0] + r[0]
    return (m.if_less(total, 0, 0, total),)


def _relu_back(m: Any, x: Values, r: Values, s: Values, g: Values) -> tuple[Values, Values]:
    total = x[0] + r[0]
    return (m.if_less(0, total, g[0], m.if_less(total, 1, 0, g[0])),), (g[0] * 0,)  # NaN lets it pass, as in relu


def _gru(m: Any, x: Values, r: Values, s: Values) -> Values:
    reset, keep = m.sigmoid(x[0] + r[0]), m.sigmoid(x[1] + r[1])
    new = m.tanh(x[2] + reset * r[2])
    return (new + keep * (s[0] - new),)


def _gru_back(m: Any, x: Values, r: Values, s: Values, g: Values) -> tuple[Values, Values]:
    reset, keep = m.sigmoid(x[0] + r[0]), m.sigmoid(x[1] + r[1])
    new = m.tanh(x[2] + reset * r[2])
    in_new = m.mul_no_nan(g[0], (1 - keep) * (1 - new * new))
    in_reset = m.mul_no_nan(in_new, r[2] * reset * (1 - reset))
    in_keep = m.mul_no_nan(g[0], (s[0] - new) * keep * (1 - keep))
    return (in_reset, in_keep, in_new, in_reset, in_keep, m.mul_no_nan(in_new, reset)), (m.mul_no_nan(g[0], keep),)


def _lstm(m: Any, x: Values, r: Values, s: Values) -> Values:
    write, keep, read = m.sigmoid(x[0] + r[0]), m.sigmoid(x[1] + r[1]), m.sigmoid(x[3] + r[3])
    memory = keep * s[1] + write * m.tanh(x[2] + r[2])
    return read * m.tanh(memory), memory


def _lstm_back(m: Any, x: Values, r: Values, s: Values, g: Values) -> tuple[Values, Values]:
    write, keep, read = m.sigmoid(x[0] + r[0]), m.sigmoid(x[1] + r[1]), m.sigmoid(x[3] + r[3])
    new = m.tanh(x[2] + r[2])
    shown = m.tanh(keep * s[1] + write * new)
    in_memory = g[1] + m.mul_no_nan(g[0], read * (1 - shown * shown))
    gates = (
        m.mul_no_nan(in_memory, new * write * (1 - write)),
        m.mul_no_nan(in_memory, s[1] * keep * (1 - keep)),
        m.mul_no_nan(in_memory, write * (1 - new * new)),
        m.mul_no_nan(g[0], shown * read * (1 - read)),
    )
    return gates, (g[0] * 0, m.mul_no_nan(in_memory, keep))


CELLS = {
    "tanh": Cell(1, 1, 1, _tanh, _tanh_back),
    "relu": Cell(1, 1, 1, _relu, _relu_back),
    "gru": Cell(3, 1, 6, _gru, _gru_back),
    "lstm": Cell(4, 2, 4, _lstm, _lstm_back),
}
