"""Turns a network's description into a module."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from locograd._errors import ArgumentError, FormatError, LocogradError, MissingDataError
from locograd._functions.creation import zeros
from locograd._tensor import Tensor, node_of
from locograd.netconfig._config import NetConfig, as_json
from locograd.netconfig._fields import Fields
from locograd.netconfig._operators import OPERATORS
from locograd.netconfig._parameters import Parameters
from locograd.nn import Module

_RESTATED_SIZES = ("inputs", "channels_in", "features")


class _Operator:
    def __init__(self, description: Any, number: int) -> None:
        fields = Fields(description, f"operator {number}")
        self.name = fields.text("name")
        fields.place = f"operator {self.name!r}"
        self.function, arity = OPERATORS[kind := fields.choice("type", OPERATORS)]
        self.inputs, outputs = fields.names("inputs", []), fields.names("outputs")
        if len(outputs) != 1 or (not self.inputs if arity is None else len(self.inputs) != arity):
            raise FormatError(
                f"{fields.place} has {len(self.inputs)} inputs and {len(outputs)} outputs, "
                f"but {kind} has {'one or more' if arity is None else arity} and 1"
            )
        self.output, self.options = outputs[0], fields.inner("options")
        self.parameter_names, self.frozen = fields.names("params", []), fields.flag("frozen", False)


class Network(Module):
    """A network made by `load`. Called with its inputs in order, it gives its one output or a tuple of them.

    Attributes
    ----------
    input_names, output_names : tuple of str
    loss_weights : dict
        Of the outputs that are losses.
    """

    def __init__(self, document: Any) -> None:
        fields = Fields(document, "the network")
        inputs = [Fields(item, f"input {number}") for number, item in enumerate(fields.items("inputs"))]
        self.input_names = tuple(item.text("name", "data") for item in inputs)
        if len(set(self.input_names)) < len(inputs):
            raise FormatError(f"two inputs have one name: {', '.join(self.input_names)}")
        self._operators = [_Operator(item, number) for number, item in enumerate(fields.items("operators"))]
        outputs = [
            Fields({"name": item} if isinstance(item, str) else item, "an output") for item in fields.items("outputs")
        ]
        self.output_names = tuple(item.text("name") for item in outputs)
        self.loss_weights = {
            name: item.number("loss_weight", 1)
            for name, item in zip(self.output_names, outputs, strict=True)
            if "loss_weight" in item or name.startswith("loss")
        }
        self._check_names()
        self._is_built = False
        examples = [zeros(item.integers("shape", 0), item.dtype(), chunks=-1) for item in inputs]
        self._run(examples, training=False)
        self._is_built = True
        self._warn_of_unknown_options()

    def forward(self, *inputs: Any) -> Any:
        tensors = self.tensors(*inputs)
        outputs = tuple(tensors[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def tensors(self, *inputs: Any) -> dict[str, Tensor]:
        """Every input, intermediate tensor and output by its name. A name that is used again has its last value."""
        if len(inputs) != len(self.input_names):
            raise ArgumentError(f"the network takes {', '.join(self.input_names)}, but got {len(inputs)} inputs")
        return self._run([x if isinstance(x, Tensor) else Tensor(node_of(x)) for x in inputs], self.training)

    def loss(self, *inputs: Any) -> Tensor:
        """The weighted sum of the outputs that are losses."""
        if not self.loss_weights:
            raise ArgumentError("no output is a loss: none has a loss_weight, or a name that starts with 'loss'")
        tensors = self.tensors(*inputs)
        first, *others = (tensors[name].sum() * weight for name, weight in self.loss_weights.items())
        return sum(others, first)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}; {len(self._operators)} operators"

    def _run(self, inputs: list[Tensor], training: bool) -> dict[str, Tensor]:
        tensors = dict(zip(self.input_names, inputs, strict=True))
        for operator in self._operators:
            operands = [tensors[name] for name in operator.inputs]
            freezes = operator.frozen and not self._is_built
            parameters = Parameters(self, operator.name, operator.parameter_names, freezes, training)
            try:
                result = operator.function(operator.options, parameters, *operands)
            except FormatError:
                raise
            except (LocogradError, OverflowError) as error:
                raise (type(error) if self._is_built else FormatError)(f"operator {operator.name!r}: {error}") from None
            tensors[operator.output] = result
        return tensors

    def _check_names(self) -> None:
        known, operators = set(self.input_names), set()
        for operator in self._operators:
            if operator.name in operators:
                raise FormatError(f"two operators are called {operator.name!r}")
            if missing := [name for name in operator.inputs if name not in known]:
                raise FormatError(f"operator {operator.name!r} reads {missing[0]!r}, which nothing before it gives")
            known.add(operator.output)
            operators.add(operator.name)
        if missing := [name for name in self.output_names if name not in known]:
            raise FormatError(f"no operator gives the output {missing[0]!r}")
        if not self.output_names:
            raise FormatError("the network has no outputs")

    def _warn_of_unknown_options(self) -> None:
        unknown = [
            f"{key!r} of {operator.name}"
            for operator in self._operators
            for key in operator.options.unread()
            if key not in _RESTATED_SIZES and not key.endswith("_algo")
        ]
        if unknown:
            warnings.warn(f"these options are unknown, and ignored: {', '.join(unknown)}", stacklevel=4)


def load(path_or_dict: str | os.PathLike[str] | Mapping[str, Any] | NetConfig) -> Network:
    """A module with fresh weights, from a JSON file, its parsed content, or a `NetConfig`."""
    if isinstance(path_or_dict, NetConfig):
        return Network(json.loads(path_or_dict.to_json()))
    if isinstance(path_or_dict, Mapping):
        return Network(json.loads(as_json(dict(path_or_dict))))
    path = Path(path_or_dict).expanduser()
    if not path.is_file():
        raise MissingDataError(f"there is no file {path}")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}") from None
    return Network(document)
