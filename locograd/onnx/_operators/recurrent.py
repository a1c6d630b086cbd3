"""RNN, GRU and LSTM. Each direction is one scan, whatever the length."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from locograd import _functions
from locograd._base.errors import FormatError
from locograd._transforms.control_flow import scan
from locograd.nn.functional import linear
from locograd.onnx._operators.indexing import reverse_sequence
from locograd.onnx._registry import OPERATORS, Value, operator

Activation = Callable[[Value], Value]
# From the activations, the recurrent weight and bias, peepholes, the input's share of the gates and the states
# to the next states.
Cell = Callable[..., tuple[Value, ...]]

_ACTIVATIONS = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Iterator[Activation]:
    """The named activation functions. Those with parameters take them from `alphas` and `betas` in turn."""
    waiting = {"alpha": list(alphas), "beta": list(betas)}
    known = {name.lower(): OPERATORS[name] for name in _ACTIVATIONS.split()}
    for name in names:
        if name.lower() not in known:
            raise FormatError(f"the activation {name} is not one of {_ACTIVATIONS}")
        found = known[name.lower()]
        yield partial(
            found.function, **{key: own.pop(0) for key, own in waiting.items() if own and key in found.attributes}
        )


def _with_clip(function: Activation, bound: float | None) -> Activation:
    return function if bound is None else lambda x: function(np.clip(x, -bound, bound))


def _one_direction(cell: Cell, drives: Value, states: tuple[Value, ...], lengths: Value) -> tuple[Value, ...]:
    """The outputs and the last states. A row keeps its states, and gives zeros, once its length is reached."""

    def step(old: tuple[Value, ...], now: tuple[Value, Value]) -> tuple[tuple[Value, ...], Value]:
        new = cell(now[0], *old)
        if lengths is None:
            return new, new[0]
        runs = (now[1] < lengths)[:, None]
        return tuple(np.where(runs, *pair) for pair in zip(new, old, strict=True)), np.where(runs, new[0], 0)

    last, outputs = scan(step, states, (drives, _functions.arange(len(drives))))
    return outputs, *last


def _recurrent(
    cell: Cell,
    states: int,
    defaults: list[str],
    x: Value,
    weights: Value,
    recurrent: Value,
    biases: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    memory: Value = None,
    peepholes: Value = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    """Runs `cell` in each direction. The parameters after `defaults` are the operators' inputs and attributes."""
    initial: Sequence[Value] = (hidden, memory)[:states]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = activations or defaults * len(backwards)
    given = _activations(names, activation_alpha, activation_beta)
    functions, count = [_with_clip(function, clip) for function in given], len(defaults)
    if layout:
        x, *initial = (value if value is None else np.swapaxes(value, 0, 1) for value in (x, *initial))
    zeros = _functions.zeros((x.shape[1], recurrent.shape[-1]), x.dtype, chunks=(x.chunks[1], -1))
    results = []
    for number, is_backwards in enumerate(backwards):

        def ordered(values: Value, is_backwards: bool = is_backwards) -> Value:
            return (
                values if not is_backwards else values[::-1] if lengths is None else reverse_sequence(values, lengths)
            )

        inward, own_bias = (None, None) if biases is None else np.split(biases[number], 2)
        own = functions[number * count : (number + 1) * count]
        step = partial(cell, own, recurrent[number], own_bias, None if peepholes is None else peepholes[number])
        starts = tuple(zeros if state is None else zeros + state[number] for state in initial)
        outputs, *last = _one_direction(step, linear(ordered(x), weights[number], inward), starts, lengths)
        results.append((ordered(outputs), *last))
    outputs, *last = (np.stack(values, int(bool(layout))) for values in zip(*results, strict=True))
    return np.moveaxis(outputs, (0, 1, 2), (1, 2, 0) if layout else (1, 0, 2)), *last


@operator("RNN", folds=False, since=7, passes_to=_recurrent)
def rnn(*inputs: Value, **options: Any) -> Value:
    def cell(f: list[Activation], weight: Value, bias: Value, _: None, drive: Value, h: Value) -> tuple[Value]:
        return (f[0](drive + linear(h, weight, bias)),)

    return _recurrent(cell, 1, ["Tanh"], *inputs, **options)


@operator("GRU", folds=False, since=7, passes_to=_recurrent)
def gru(*inputs: Value, linear_before_reset: int = 0, **options: Any) -> Value:
    def cell(f: list[Activation], weight: Value, bias: Value, _: None, drive: Value, h: Value) -> tuple[Value]:
        driven, recalled = np.split(drive, 3, 1), np.split(linear(h, weight, bias), 3, 1)
        update, reset = (f[0](driven[gate] + recalled[gate]) for gate in (0, 1))
        past = reset * recalled[2] if linear_before_reset else np.split(linear(reset * h, weight, bias), 3, 1)[2]
        return ((1 - update) * f[1](driven[2] + past) + update * h,)

    return _recurrent(cell, 1, ["Sigmoid", "Tanh"], *inputs, **options)


@operator("LSTM", folds=False, since=7, passes_to=_recurrent)
def lstm(*inputs: Value, input_forget: int = 0, **options: Any) -> Value:
    def cell(f: list[Activation], weight: Value, bias: Value, peeps: Value, drive: Value, h: Value, c: Value) -> Value:
        *gates, candidate = np.split(drive + linear(h, weight, bias), 4, 1)

        def gate(number: int, c: Value) -> Value:
            return f[0](gates[number] if peeps is None else gates[number] + np.split(peeps, 3)[number] * c)

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * f[1](candidate)
        return gate(1, c) * f[2](c), c

    return _recurrent(cell, 2, ["Sigmoid", "Tanh", "Tanh"], *inputs, **options)
