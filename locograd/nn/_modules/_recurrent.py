"""RNN, GRU and LSTM. Each layer and direction is one large product for its inputs, and one op for its time loop."""

from collections.abc import Sequence
from typing import Any

from locograd._base.dtypes import DType, accumulator
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.arranging.operands import positions_along
from locograd._functions.manipulation import concatenate, stack
from locograd._graph import apply
from locograd._ops.movement.shape import broadcast
from locograd._ops.nn.recurrent import Recur
from locograd._ops.nn.rnn_cells import CELLS
from locograd._ops.sources import literal
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import as_sizes, check_choice, check_probability
from locograd.nn._layer import uniform_parameter
from locograd.nn._module import Module
from locograd.nn._packed import PackedSequence, padded_with, steps_at
from locograd.nn._sharding import move_inputs
from locograd.nn.functional._dropout import dropout
from locograd.nn.functional._linear import linear


class _Recurrent(Module):
    """A stack of recurrent layers, with PyTorch's parameter names. `_cell` names the cell in `CELLS`."""

    _cell: str
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        for argument, size in {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}.items():
            as_sizes(f"{name}: {argument}", size, 1)
        check_probability(f"{name}: dropout", dropout)
        self.input_size, self.hidden_size, self.num_layers, self.bias = input_size, hidden_size, num_layers, bias
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        gates, width = CELLS[self._cell].gates * hidden_size, self.proj_size or hidden_size
        for layer in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (gates, width * len(self._directions) if layer else input_size),
                "weight_hh": (gates, width),
                **({"bias_ih": (gates,), "bias_hh": (gates,)} if bias else {}),
                **({"weight_hr": (width, hidden_size)} if self.proj_size else {}),
            }
            for direction in self._directions:
                for kind, shape in shapes.items():
                    setattr(self, f"{kind}_l{layer}{direction}", uniform_parameter(shape, hidden_size, dtype))

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse")[: 1 + bool(self.bidirectional)]

    def _layers(self, input: Any, first: Sequence[Any] | None) -> tuple[Any, list[Tensor]]:
        """Run the stack. Returns the last layer's output, and the final states of all layers and directions."""
        weight = self._parameter("weight_ih", "l0")
        dtype: DType = weight.dtype
        if isinstance(input, PackedSequence):
            x, lengths = input._padded, input._lengths
            if x.shape[2:] != (self.input_size,):
                raise ShapeError(
                    f"{type(self).__name__}: packed steps of shape {x.shape[2:]} are not ({self.input_size},)"
                )
            if locales := weight._node.spec.locales:
                x, lengths = move_inputs((x, lengths), locales)
            x, ends = self._stack(x.astype(accumulator(dtype)), first, True, lengths)
            return input._with_padded(x.astype(dtype)), [end.astype(dtype) for end in ends]
        x = Tensor(node_of(input, accumulator(dtype)))
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ShapeError(f"{type(self).__name__}: input {x.shape} is not ({axes}, {self.input_size})")
        batched = x.ndim == 3
        x = x[:, None] if not batched else x.swapaxes(0, 1) if self.batch_first else x
        x, ends = self._stack(x, first, batched)
        ends = [end.astype(dtype) for end in ends]
        if not batched:
            return x[:, 0].astype(dtype), [end[:, 0] for end in ends]
        return (x.swapaxes(0, 1) if self.batch_first else x).astype(dtype), ends

    def _stack(
        self, x: Tensor, first: Sequence[Any] | None, batched: bool, lengths: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """With `lengths`, the loops run on over the padding, which affects nothing, since it comes last."""
        states = None if first is None else self._check_states(first, x, batched)
        lasts: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout, self.training and layer > 0), []
            for direction in self._directions:
                own = states and [state[len(lasts)] for state in states]
                output, last = self._loop(
                    f"l{layer}{direction}", _reversed(x, lengths) if direction else x, own, lengths
                )
                outputs.append(_reversed(output, lengths) if direction else output)
                lasts.append(last)
            x = concatenate(outputs, 2) if self.bidirectional else outputs[0]
            x = x if lengths is None else padded_with(x, lengths, 0)
        return x, [stack(kind) for kind in zip(*lasts, strict=True)]

    def _parameter(self, kind: str, suffix: str) -> Any:
        return getattr(self, f"{kind}_{suffix}", None)

    def _check_states(self, first: Sequence[Any], x: Tensor, batched: bool) -> list[Tensor]:
        states = [Tensor(node_of(state, x.dtype)) for state in first]
        for state, width in zip(states, (self.proj_size or self.hidden_size, self.hidden_size), strict=False):
            shape = (self.num_layers * len(self._directions), *[x.shape[1]] * batched, width)
            if state.shape != shape:
                raise ShapeError(f"{type(self).__name__}: the initial state has shape {state.shape} instead of {shape}")
        return states if batched else [state[:, None] for state in states]

    def _loop(
        self, suffix: str, x: Tensor, first: list[Tensor] | None, lengths: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """Run one layer in one direction, from the states `first`. Returns its output and its final states."""

        def parameter(kind: str) -> Any:
            value = self._parameter(kind, suffix)
            return None if value is None else value.astype(x.dtype)

        def zeros(*shape: int) -> Tensor:
            return Tensor(broadcast(literal(0, x.dtype), shape))

        if not len(x):
            raise ShapeError(f"{type(self).__name__}: the input has a length of zero")
        cell, weight, projection = CELLS[self._cell], parameter("weight_hh"), parameter("weight_hr")
        input_bias, bias = parameter("bias_ih"), parameter("bias_hh") if self.bias else zeros(len(weight))
        if self.bias and cell.gate_gradients == cell.gates:  # it only adds its two kinds of gates, so one bias will do
            input_bias, bias = None, input_bias + bias
        gates = linear(x, parameter("weight_ih"), input_bias)
        batch, width, count = x.shape[1], self.hidden_size, cell.states
        if projection is not None:
            # The loop carries the state from before the projection. The given one has none, so it joins the input.
            if first:
                gates = concatenate([gates[:1] + linear(first[0], weight), gates[1:]])
                first = [zeros(batch, width), first[1]]
            weight = weight @ projection
        start = concatenate(first, 1) if first else zeros(batch, count * width)
        states = Tensor(apply(Recur(self._cell), gates._node, start._node, weight._node, bias._node))
        output = states[1:, :, :width] if projection is None else linear(states[1:, :, :width], projection)
        if lengths is None:
            return output, [output[-1], *[states[-1, :, width:]] * (count - 1)]
        last = steps_at(states, lengths[None])[0]
        hidden = last[:, :width] if projection is None else linear(last[:, :width], projection)
        return output, [hidden, *[last[:, width:]] * (count - 1)]

    def flatten_parameters(self) -> None:
        """Do nothing: unlike cuDNN's, these parameters have no layout to restore."""

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}
        defaults["proj_size"] = 0
        changed = (f", {name}={value}" for name, usual in defaults.items() if (value := getattr(self, name)) != usual)
        return f"{self.input_size}, {self.hidden_size}{''.join(changed)}"


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sequence from its end to its start. Its padding stays behind it."""
    if lengths is None:
        return x[::-1]
    return steps_at(x, (lengths - 1 - positions_along(x)[:, None]) % len(x))


class _OneState(_Recurrent):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Tensor]:
        """The last layer's state at each step, and the last state of each layer and direction."""
        output, (last,) = self._layers(input, None if hx is None else [hx])
        return output, last


class RNN(_OneState):
    """Elman layers, ``h = tanh(W_ih x + b_ih + W_hh h + b_hh)`` or with "relu". See `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = None,
    ) -> None:
        check_choice("RNN: nonlinearity", nonlinearity, ("tanh", "relu"))
        self._cell = self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)


class GRU(_OneState):
    """Layers of gated recurrent units. Given a `utils.rnn.PackedSequence`, it gives one.

    Parameters
    ----------
    input_size, hidden_size, num_layers : int
    bias : bool
    batch_first : bool
        Sequences are ``(batch, length, features)`` instead of ``(length, batch, features)``. States are
        ``(num_layers * directions, batch, hidden_size)`` either way, and start as zeros unless given.
    dropout : float
        Between the layers, while training.
    bidirectional : bool
        Each layer also runs backwards in time, and the two outputs are joined.
    """

    _cell = "gru"


class LSTM(_Recurrent):
    """Layers of long short-term memory, whose state is a pair ``(h, c)``. The arguments are those of `GRU`.

    With a `proj_size`, each ``h`` is projected down to that width.
    """

    _cell = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = None,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise ArgumentError(f"LSTM: proj_size lies between 0 and hidden_size, which {proj_size} does not")
        self.proj_size = proj_size
        super().__init__(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, dtype=dtype)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The last layer's ``h`` at each step, and the last ``(h, c)`` of each layer and direction."""
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise UnsupportedTypeError(f"LSTM: the initial state is a pair (h, c), not this {type(hx).__name__}")
        output, (hidden, memory) = self._layers(input, hx)
        return output, (hidden, memory)
