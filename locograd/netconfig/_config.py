"""Builds a network's description, an operator at a time."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._io.common.atomic import atomic_write, make_folders
from locograd.netconfig._operators import OPERATORS


class NetConfig:
    """Builds the JSON description of a network, one operator at a time, for `load`.

    Examples
    --------
    >>> config = lg.netconfig.NetConfig()
    >>> config.add_input("data", [8, 4])
    'data'
    >>> config.add("InnerProduct", options={"outputs": 3})
    'InnerProduct_0'
    >>> lg.netconfig.load(config)(lg.ones((5, 4))).shape
    (5, 3)
    """

    def __init__(self) -> None:
        self._inputs: list[dict[str, Any]] = []
        self._operators: list[dict[str, Any]] = []
        self._outputs: list[Any] | None = None

    def add_input(self, name: str, shape: Sequence[int], dtype: Any = "float") -> str:
        """Declare the next input, and give its name."""
        dtype = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
        self._inputs.append({"name": name, "shape": [int(length) for length in shape], "dtype": dtype})
        return name

    def add(
        self,
        op: str,
        name: str | None = None,
        inputs: str | Sequence[str] | None = None,
        outputs: str | Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        params: Sequence[str] | None = None,
        frozen: bool = False,
    ) -> str:
        """Append an operator of type `op`, and give the name of its output.

        By default it reads the previous operator's output, or the first input, and its output is named as it is.
        """
        if op not in OPERATORS:
            raise ArgumentError(f"{op!r} is not an operator; there are {', '.join(OPERATORS)}")
        taken = {operator["name"] for operator in self._operators}
        if name in taken:
            raise ArgumentError(f"there already is an operator called {name!r}")
        name = name or next(free for i in range(len(taken) + 1) if (free := f"{op}_{i}") not in taken)
        if inputs is None:
            inputs = [] if op == "Parameter" else self._latest()
        written = _names(outputs or name)
        operator = {"name": name, "type": op, "inputs": _names(inputs), "outputs": written}
        extras = {"options": dict(options or {}), "params": _names(params or ()), "frozen": frozen}
        self._operators.append(operator | {key: value for key, value in extras.items() if value})
        return str(written[0])

    def set_outputs(self, outputs: str | Sequence[str | Mapping[str, Any]]) -> None:
        """Choose the outputs: names, or ``{"name": ..., "loss_weight": ...}``. The default is the last operator's."""
        self._outputs = _names(outputs)

    def to_json(self) -> str:
        """The description as JSON text."""
        outputs = self._latest() if self._outputs is None else self._outputs
        return as_json({"inputs": self._inputs, "outputs": outputs, "operators": self._operators})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the description to a JSON file, whole or not at all."""
        target = Path(path).expanduser()
        make_folders(target.parent)
        with atomic_write(target) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    def _latest(self) -> list[str]:
        if not (self._operators or self._inputs):
            raise ArgumentError("the network has no input yet; call add_input first")
        return list(self._operators[-1]["outputs"]) if self._operators else [self._inputs[0]["name"]]


def _names(names: str | Sequence[Any]) -> list[Any]:
    return [names] if isinstance(names, str) else list(names)


def as_json(document: Any) -> str:
    return json.dumps(document, indent=2, default=_plain) + "\n"


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ArgumentError(f"JSON cannot hold the option {value!r}")
    return value.tolist()
