"""One step of a recurrent layer. The formulas are those of the layers, in `CELLS`."""

from collections.abc import Sequence
from typing import Any

from locograd._base.dtypes import accumulator
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions.creation import zeros_like
from locograd._functions.manipulation import split
from locograd._ops.nn.recurrent import NodeExpr
from locograd._ops.nn.rnn_cells import CELLS
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes, check_choice
from locograd.nn._layer import Layer, uniform_parameter
from locograd.nn.functional._linear import linear


class _Cell(Layer):
    """`_cell` names the cell in `CELLS`."""

    _cell: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = None) -> None:
        for argument, size in {"input_size": input_size, "hidden_size": hidden_size}.items():
            as_sizes(f"{type(self).__name__}: {argument}", size, 1)
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        gates = CELLS[self._cell].gates * hidden_size
        self.weight_ih = uniform_parameter((gates, input_size), hidden_size, dtype)
        self.weight_hh = uniform_parameter((gates, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform_parameter((gates,), hidden_size, dtype) if bias else None
        self.bias_hh = uniform_parameter((gates,), hidden_size, dtype) if bias else None

    def _step(self, input: Any, given: Sequence[Any] | None) -> list[Tensor]:
        name, cell, dtype = type(self).__name__, CELLS[self._cell], self.weight_ih.dtype
        x, wide = Tensor(node_of(input)), accumulator(dtype)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ShapeError(f"{name}: input {x.shape} is not (batch, {self.input_size}), with or without the batch")
        driven = split(linear(x, self.weight_ih.astype(wide), self.bias_ih), cell.gates, -1)
        states = [zeros_like(driven[0])] * cell.states if given is None else [Tensor(node_of(h, wide)) for h in given]
        for state in states:
            if state.shape != driven[0].shape:
                raise ShapeError(f"{name}: the state has shape {state.shape} instead of {driven[0].shape}")
        recalled = split(linear(states[0], self.weight_hh.astype(wide), self.bias_hh), cell.gates, -1)
        operands = (tuple(NodeExpr(part._node) for part in parts) for parts in (driven, recalled, states))
        return [Tensor(term.node).astype(dtype) for term in cell.step(NodeExpr, *operands)]


class _OneStateCell(_Cell):
    def forward(self, input: Any, hx: Any = None) -> Tensor:
        """The next state, ``(batch, hidden_size)``. Without `hx`, the last one is zeros."""
        return self._step(input, None if hx is None else [hx])[0]


class RNNCell(_OneStateCell):
    """One step of `RNN`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh", *, dtype: Any = None
    ) -> None:
        check_choice("RNNCell: nonlinearity", nonlinearity, ("tanh", "relu"))
        self._cell = nonlinearity
        super().__init__(input_size, hidden_size, bias, dtype=dtype)
        self.nonlinearity = nonlinearity


class GRUCell(_OneStateCell):
    """One step of `GRU`."""

    _cell = "gru"


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    _cell = "lstm"

    def forward(self, input: Any, hx: Any = None) -> tuple[Tensor, Tensor]:
        """The next ``(h, c)``, each ``(batch, hidden_size)``. Without `hx`, the last ones are zeros."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise UnsupportedTypeError(f"LSTMCell: the state is a pair (h, c), not this {type(hx).__name__}")
        hidden, memory = self._step(input, hx)
        return hidden, memory
