"""Turns a network's description into a module."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from locograd._base.errors import ArgumentError, FormatError, LocogradError, MissingDataError
from locograd._functions.creation import zeros
from locograd._io.common.nesting import TOO_DEEP, parse_json
from locograd._tensor.tensor import Tensor, node_of
from locograd.netconfig._config import NetConfig, as_json
from locograd.netconfig._fields import Fields
from locograd.netconfig._operators import OPERATORS
from locograd.netconfig._parameters import Parameters
from locograd.nn import Module

_WITHOUT_EFFECT = ("inputs", "channels_in", "features", "*_algo")  # they restate a size, or choose an algorithm
_LARGEST_FILE = 16 << 20


class _Operator:
    """One checked entry of a description's "operators": its function, the names of its operands, and its options."""

    def __init__(self, description: Any, number: int) -> None:
        self.fields = fields = Fields(description, f"operator {number}")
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
    """The module that `load` returns. Called with its inputs in order, it gives its one output or a tuple of them.

    Attributes
    ----------
    input_names, output_names : tuple of str
    loss_weights : dict
        Of the outputs that are losses.
    """

    def __init__(self, document: Any, ignore: str | Iterable[str] = ()) -> None:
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
        self._record(examples, training=False)
        self._is_built = True
        self._check_keys([*inputs, *outputs], [ignore] if isinstance(ignore, str) else list(ignore))

    def forward(self, *inputs: Any) -> Any:
        tensors = self.tensors(*inputs)
        outputs = tuple(tensors[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def tensors(self, *inputs: Any) -> dict[str, Tensor]:
        """Every input, intermediate tensor and output by its name. A name that is used again has its last value."""
        if len(inputs) != len(self.input_names):
            raise ArgumentError(f"the network takes {', '.join(self.input_names)}, but got {len(inputs)} inputs")
        return self._record([x if isinstance(x, Tensor) else Tensor(node_of(x)) for x in inputs], self.training)

    def loss(self, *inputs: Any) -> Tensor:
        """The weighted sum of the outputs that are losses."""
        if not self.loss_weights:
            raise ArgumentError("no output is a loss: none has a loss_weight, or a name that starts with 'loss'")
        tensors = self.tensors(*inputs)
        first, *others = (tensors[name].sum() * weight for name, weight in self.loss_weights.items())
        return sum(others, first)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}; {len(self._operators)} operators"

    def _record(self, inputs: list[Tensor], training: bool) -> dict[str, Tensor]:
        tensors = dict(zip(self.input_names, inputs, strict=True))
        for operator in self._operators:
            operands = [tensors[name] for name in operator.inputs]
            freezes = operator.frozen and not self._is_built
            parameters = Parameters(self, operator.name, operator.parameter_names, freezes, training)
            try:
                tensors[operator.output] = operator.function(operator.options, parameters, *operands)
            except FormatError:
                raise
            except (LocogradError, OverflowError) as error:
                raise (type(error) if self._is_built else FormatError)(f"operator {operator.name!r}: {error}") from None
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

    def _check_keys(self, others: list[Fields], ignore: list[str]) -> None:
        """A misspelt key would silently leave its default in force. Which are known shows once the operators ran."""
        unknown = [complaint for fields in others for complaint in fields.unknown(ignore)]
        for operator in self._operators:
            unknown += operator.fields.unknown(ignore) + operator.options.unknown([*_WITHOUT_EFFECT, *ignore])
        if unknown:
            raise FormatError(f"{'; '.join(unknown):.1000}. Correct that, or name what has no effect in ignore=[...]")


def load(
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any] | NetConfig, *, ignore: str | Iterable[str] = ()
) -> Network:
    """Make a module with fresh weights from a description: a JSON file, its parsed content, or a `NetConfig`.

    Unknown keys are refused, except those that `ignore` gives as names or globs.
    """
    if isinstance(path_or_dict, NetConfig | Mapping):
        try:
            text = path_or_dict.to_json() if isinstance(path_or_dict, NetConfig) else as_json(dict(path_or_dict))
        except RecursionError:
            raise FormatError(f"the network cannot be read: {TOO_DEEP}") from None
        return Network(_parse(text, "the network"), ignore)
    path = Path(path_or_dict).expanduser()
    if not path.is_file():
        raise MissingDataError(f"there is no file {path}")
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise FormatError(f"{path} has {size:,} bytes, and the limit for a network is {_LARGEST_FILE >> 20} MiB")
    document = _parse(path.read_bytes(), str(path))
    try:
        return Network(document, ignore)
    except FormatError as error:
        raise FormatError(f"cannot load {path}: {error}") from None


def _parse(content: str | bytes, name: str) -> Any:
    try:
        return parse_json(content, object_pairs_hook=_refuse_repeated_keys)
    except ValueError as error:
        raise FormatError(f"{name} is not JSON that can be read: {error}") from None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            raise ValueError(f"{key!r:.60} is given twice, with different values")
    return values
