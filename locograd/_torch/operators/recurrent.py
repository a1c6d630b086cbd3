"""PyTorch's recurrent layers and cells, each of which is one operator."""

from functools import partial
from itertools import product
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd._torch.operators.registry import RULES
from locograd.nn import GRU, LSTM, RNN, RNNCell


def _recur(
    kind: Any,
    cell: str,
    input: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """Runs locograd's layer on these weights. Its constructor would draw others."""
    states, layer = hx if kind is LSTM else [hx], object.__new__(kind)
    hidden, projected = states[-1].shape[-1], states[0].shape[-1]
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * has_biases, *["weight_hr"] * (projected != hidden)]
    names = product(range(num_layers), ["", "_reverse"][: 1 + bidirectional], kinds)
    weights = {f"{name}_l{number}{direction}": x for (number, direction, name), x in zip(names, params, strict=True)}
    vars(layer).update(
        weights,
        _cell=cell,
        input_size=input.shape[-1],
        hidden_size=hidden,
        proj_size=projected * (projected != hidden),
        num_layers=num_layers,
        bias=has_biases,
        batch_first=batch_first,
        dropout=dropout,
        bidirectional=bidirectional,
        training=train,
    )
    output, last = layer._layers(input, states)
    return [output, *last]


def _step(cell: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Any:
    layer = object.__new__(RNNCell)
    weights = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    vars(layer).update(weights, _cell=cell, input_size=w_ih.shape[1])
    return layer._step(input, hx) if cell == "lstm" else layer._step(input, [hx])[0]


_LAYERS = {"lstm": (LSTM, "lstm"), "gru": (GRU, "gru"), "rnn_tanh": (RNN, "tanh"), "rnn_relu": (RNN, "relu")}
RULES |= {f"{name}.input": partial(_recur, *layer) for name, layer in _LAYERS.items()}
RULES |= {f"{name}_cell": partial(_step, cell) for name, (_, cell) in _LAYERS.items()}
