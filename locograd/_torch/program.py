"""A PyTorch graph as plain data, and the interpreter that records it on tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._base.errors import LocogradError, ShapeError
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor
from locograd._torch.aliases import Variable, View
from locograd._torch.operators import RULES, SIZE_FUNCTIONS

_STATISTICS = ("running_mean", "running_var")  # which rules update in place
_LIBRARIES: dict[str, Any] = {"math": math, "torch": SimpleNamespace(**SIZE_FUNCTIONS)}  # as conditions name them


@dataclass(frozen=True)
class Reference:
    """Stands for the result of an instruction, or for an input."""

    name: str


class Instruction(NamedTuple):
    result: str
    rule: str  # a key of `RULES`, or of `SIZE_FUNCTIONS` if the arguments are a list
    arguments: Any
    is_tracked: bool  # false under no_grad
    is_in_place: bool  # on its first argument
    is_view: bool  # of its first argument
    place: str  # in the user's terms


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of each leaf of nested tuples, lists and dicts."""
    if isinstance(tree, Mapping):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [mapped(function, item) for item in tree]
        return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
    return function(tree)


@dataclass
class Program:
    """A module's `forward` in one mode. Lengths and conditions are Python expressions of symbols such as ``s0``."""

    inputs: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the shape of each
    conditions: list[str] = field(default_factory=list)  # under which `forward` takes the path that was captured
    state: dict[str, str] = field(default_factory=dict)  # the dotted name of each parameter and buffer
    constants: dict[str, Tensor] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: Any = None
    assigned: dict[str, Reference] = field(default_factory=dict)  # buffers, by dotted name

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        named = dict(zip(self.inputs, shapes, strict=True))
        axes = [(own, n) for name, shape in named.items() for own, n in zip(self.inputs[name], shape, strict=False)]
        symbols = _LIBRARIES | {own: length for own, length in reversed(axes) if own.isidentifier()}
        given = ", ".join(f"{name} {shape}" for name, shape in named.items())
        wanted = ", ".join(f"{name} ({', '.join(shape)})" for name, shape in self.inputs.items())
        if [len(shape) for shape in shapes] != [len(shape) for shape in self.inputs.values()] or any(
            eval(own, symbols) != length for own, length in axes
        ):
            raise ShapeError(
                f"the module was imported for inputs {wanted}, not {given}. A length is fixed if its forward needs "
                "that one, or reads it by len() or int() rather than from the shape"
            )
        if failed := next((condition for condition in self.conditions if not eval(condition, symbols)), None):
            raise ShapeError(
                f"the module was imported for inputs {wanted} where {failed}, not for {given}. Its forward may take "
                "another path for these, so import it with examples of such a size"
            )

    def run(
        self, inputs: Sequence[Tensor], state: Mapping[str, Tensor], dtypes: Mapping[DType, DType]
    ) -> tuple[Any, dict[str, Tensor]]:
        """The outputs, and the state that has changed. `dtypes` take the place of those that the graph names."""
        variables = {id(value): Variable(value) for value in state.values()}  # tied weights have one
        values: dict[str, Any] = {name: variables[id(state[dotted])] for name, dotted in self.state.items()}
        values |= {name: Variable(x) for name, x in (*zip(self.inputs, inputs, strict=True), *self.constants.items())}

        def read(leaf: Any) -> Any:
            if type(leaf) is Reference:
                return mapped(read, values[leaf.name])
            if isinstance(leaf, Variable):
                return leaf.read()
            return dtypes.get(leaf, leaf) if isinstance(leaf, np.dtype) else leaf

        for instruction in self.instructions:
            try:
                values[instruction.result] = _execute(instruction, values, read)
            except LocogradError as error:
                raise type(error)(f"{error} (in {instruction.rule}, {instruction.place})") from error
        changed = {name: own.read() for name, value in state.items() if (own := variables[id(value)]).is_written}
        results = mapped(read, self.outputs), changed | mapped(read, self.assigned)
        # Any of these may be a buffer or an input itself, and must not follow later writes to that.
        outputs, changed = mapped(lambda x: x.copy() if isinstance(x, Tensor) else x, results)
        return outputs, changed


def _execute(instruction: Instruction, values: Mapping[str, Any], read: Callable[[Any], Any]) -> Any:
    _, name, given, is_tracked, is_in_place, is_view, _ = instruction
    if isinstance(given, list):  # these only pass variables on
        return SIZE_FUNCTIONS[name](*mapped(lambda x: values[x.name] if type(x) is Reference else x, given))
    arguments = mapped(read, given)
    statistics = {key: arguments[key].copy() for key in _STATISTICS if arguments.get(key) is not None}
    before = {key: value._node for key, value in statistics.items()}
    result = _call(name, arguments | statistics, is_tracked)
    for key, value in statistics.items():
        if value._node is not before[key]:
            values[given[key].name].write(value, False)
    if not (is_in_place or is_view):
        return mapped(lambda x: Variable(x) if isinstance(x, Tensor) else x, result)
    key, first = next(iter(given.items()))
    if isinstance(first, list):  # as in broadcast_tensors, each result is a view of its own argument

        def select_from(index: int, source: Tensor) -> Any:
            sources = [source if i == index else x for i, x in enumerate(arguments[key])]
            return _call(name, arguments | {key: sources}, is_tracked)[index]

        return [View(view, values[first[i].name], partial(select_from, i), is_tracked) for i, view in enumerate(result)]
    base, is_tracked = values[first.name], is_tracked and name != "detach"
    if is_in_place:
        base.write(result.astype(arguments[key].dtype), is_tracked)
        return base

    def select(index: int | None, source: Tensor) -> Any:
        views = _call(name, arguments | {key: source}, is_tracked)
        return views if index is None else views[index]

    if isinstance(result, list):
        return [View(view, base, partial(select, i), is_tracked) for i, view in enumerate(result)]
    return View(result, base, partial(select, None), is_tracked)


def _call(name: str, arguments: Mapping[str, Any], is_tracked: bool) -> Any:
    with nullcontext() if is_tracked else no_grad():
        result = RULES[name](**arguments)
    return result if is_tracked else mapped(lambda x: x.detach(copy=True) if isinstance(x, Tensor) else x, result)
