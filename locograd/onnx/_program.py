"""The interpreter of ONNX graphs. It records lazy tensors, and folds shape arithmetic with NumPy on the client."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from locograd._base.dtypes import DType
from locograd._base.errors import FormatError, LocogradError
from locograd._base.modes import in_context_copy
from locograd._functions.creation import tensor
from locograd._tensor.tensor import Tensor
from locograd.onnx._file import array_of
from locograd.onnx._registry import LARGEST_FOLDED, OPERATORS, Context, Value
from locograd.onnx._types import Known, Proto, import_onnx

READS_NO_VALUES = frozenset({"Shape", "Size", "SequenceLength"})


@dataclass(eq=False)
class OnnxNode:
    """A node of the graph, with its attributes as Python values. The passes of `load` change it in place."""

    kind: str
    name: str
    inputs: tuple[str, ...]  # one that is left out has no name
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    notes: dict[str, str] = field(default_factory=dict)  # the exporter's metadata

    def programs(self) -> list["Program"]:
        return [value for value in self.attributes.values() if isinstance(value, Program)]


@dataclass(frozen=True)
class Mode:
    """The state of the module that operators depend on: train or eval, and what `astype` made of each dtype."""

    training: bool
    floats: Mapping[DType, DType]


@dataclass
class Program:
    """A graph, or a subgraph, as its nodes in topological order."""

    opset: int
    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]
    constants: dict[str, Known]
    for_shapes: set[str] = field(default_factory=set)  # the values that must be known on the client
    _tensors: dict[tuple[str, DType], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, graph: Proto, opset: int) -> "Program":
        constants = {initializer.name: array_of(initializer) for initializer in graph.initializer}
        nodes = []
        for node in graph.node:
            attributes = {attribute.name: _attribute(attribute, opset) for attribute in node.attribute}
            if node.op_type == "Constant":
                constants[node.output[0]] = OPERATORS["Constant"].function(**attributes)
            else:
                notes = {entry.key: entry.value for entry in node.metadata_props}
                nodes.append(
                    OnnxNode(node.op_type, node.name, tuple(node.input), tuple(node.output), attributes, notes)
                )
        inputs = [value.name for value in graph.input if value.name not in constants]
        program = cls(opset, inputs, [value.name for value in graph.output], nodes, constants)
        program.mark(())
        return program

    def mark(self, wanted: Iterable[str]) -> set[str]:
        """Add to `for_shapes` what static inputs, and the values `wanted`, are computed from."""
        marked = self.for_shapes
        marked.update(wanted)
        for node in reversed(self.nodes):
            is_wanted = not marked.isdisjoint(node.outputs)
            marked.update(name for i, name in enumerate(node.inputs) if OPERATORS[node.kind].is_static(i))
            if is_wanted and node.kind not in READS_NO_VALUES:
                marked.update(node.inputs[:1] if node.kind == "CastLike" else node.inputs)
            for inner in node.programs():
                marked.update(inner.mark(inner.outputs if is_wanted else ()))
            marked.discard("")
        return marked

    @in_context_copy
    def run(self, given: Mapping[str, Value], mode: Mode) -> MutableMapping[str, Value]:
        """Every value in the graph, by name. `given` has the inputs, and the values of any enclosing graph."""
        values = ChainMap({}, self.constants, given)  # type: ignore[arg-type]
        for node in self.nodes:
            try:
                results = self._results(node, values, mode)
                if any(node.outputs[len(results) :]):
                    raise FormatError(f"{node.kind} gives {len(results)} outputs, not {len(node.outputs)}")
            except LocogradError as error:
                error.add_note(f"in the ONNX graph's {node.kind} node {node.name or node.outputs[0]!r}")
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                shapes = [getattr(values.get(name), "shape", None) for name in node.inputs]
                about = f"the {node.kind} node {node.name or node.outputs[0]!r}"
                raise FormatError(f"{about} does not fit its inputs, of shapes {shapes}: {error}") from error
            values.update(zip(node.outputs, results, strict=False))
        return values

    def _results(self, node: OnnxNode, values: Mapping[str, Value], mode: Mode) -> Sequence[Value]:
        operator = OPERATORS[node.kind]
        names = node.inputs if operator.variadic else node.inputs[: len(operator.inputs)]
        inputs = tuple(values[name] if name else None for name in names)
        for_a_shape = not self.for_shapes.isdisjoint(node.outputs)
        data = [value for i, value in enumerate(inputs) if value is not None and not operator.is_static(i)]
        as_they_are = node.kind in READS_NO_VALUES or (operator.folds and _are_known(data, for_a_shape))
        arguments = []
        for position, (name, value) in enumerate(zip(names, inputs, strict=True)):
            if value is not None and operator.is_static(position):
                value = require_known(value, f"its {operator.inputs[position]} input, {name!r},").tolist()
            elif value is not None and not as_they_are:
                value = self.as_tensor(name, value, mode)
            arguments.append(value)
        options = {
            name: Body(value, values, mode) if isinstance(value, Program) else value
            for name, value in node.attributes.items()
        }
        if "context" in operator.attributes:
            options["context"] = Context(self.opset, node.outputs, inputs, mode.training, mode.floats, for_a_shape)
        with np.errstate(all="ignore"):
            results = operator.function(*arguments, **options)
        results = results if isinstance(results, tuple) else (results,)
        return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]

    def as_tensor(self, name: str, value: Value, mode: Mode) -> Value:
        if isinstance(value, list):
            return [self.as_tensor("", item, mode) for item in value]
        if isinstance(value, Tensor):
            return value
        dtype = mode.floats.get(value.dtype, value.dtype)
        if value is not self.constants.get(name):
            return tensor(value, dtype)
        if (name, dtype) not in self._tensors:  # so that it goes to the workers once
            self._tensors[name, dtype] = tensor(value, dtype)
        return self._tensors[name, dtype]


@dataclass(frozen=True)
class Body:
    """A branch or a loop's body as a function: a subgraph, closed over the values of the enclosing graph."""

    program: Program
    around: Mapping[str, Value]
    mode: Mode

    def __call__(self, *inputs: Value) -> list[Value]:
        given = ChainMap(dict(zip(self.program.inputs, inputs, strict=True)), self.around)  # type: ignore[arg-type]
        values = self.program.run(given, self.mode)
        return [values[name] for name in self.program.outputs]


def require_known(value: Value, about: str) -> Known:
    if not isinstance(value, np.ndarray):
        raise FormatError(
            f"{about} must be known when the graph is recorded, but depends on the values of a tensor. "
            "If it comes from an input of the model, give that as a NumPy array"
        )
    return value


def _are_known(values: Iterable[Value], of_any_size: bool) -> bool:
    return all(
        _are_known(value, of_any_size)
        if isinstance(value, list)
        else isinstance(value, np.ndarray) and (of_any_size or value.size <= LARGEST_FOLDED)
        for value in values
    )


def _attribute(attribute: Proto, opset: int) -> Any:
    if attribute.type == attribute.GRAPH:
        return Program.of(attribute.g, opset)
    if attribute.type == attribute.TENSOR:
        return array_of(attribute.t)
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if attribute.ref_attr_name:
        raise FormatError(f"attribute {attribute.name} refers to a function's, outside any function")
    return import_onnx().helper.get_attribute_value(attribute)
