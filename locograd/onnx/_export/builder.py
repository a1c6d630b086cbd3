"""Translates a graph of op records into ONNX nodes, by a rule for each class of op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from locograd._autodiff.tracing import Placeholder
from locograd._base.dtypes import INT64, DType
from locograd._base.errors import LocogradError
from locograd._graph import Node, Op, Spec, apply, topological
from locograd._graph.node import Origin
from locograd._tensor.evaluation import evaluate
from locograd.onnx._types import CODES, Known

OPSET = 18

# From a builder, an op, its node and its inputs to the result's name, or to an equal node of simpler ops.
Rule: TypeAlias = Callable[..., "str | Node"]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[type[Op], Rule] = {}


class ExportError(LocogradError, NotImplementedError):
    """A module that does what ONNX cannot express."""


class Inexpressible(Exception):
    """Raised by a rule that has no translation for this use of its op."""


def rule(*ops: type[Op]) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Port(NamedTuple):
    """An input or an output of a graph. An axis of any length is a name, or None."""

    name: str
    dtype: DType
    shape: Sequence[int | str | None]


class Subgraph(NamedTuple):
    """The body of a Scan."""

    inputs: list[Port]
    outputs: list[Port]
    onnx_nodes: list["NodeSpec"]


class NodeSpec(NamedTuple):
    """An ONNX node as plain data, so that two recordings can be compared."""

    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


def new_placeholder(shape: Sequence[int], dtype: DType) -> Node:
    return apply(Placeholder(Spec.of(tuple(shape), dtype)))


def describe_node(node: Node) -> str:
    origin: Origin = node.origin
    return f"{node.op.name} (at {origin[0]}:{origin[1]})" if isinstance(origin, tuple) else node.op.name


@dataclass
class GraphBuilder:
    """Builds the ONNX graph for one recording. Each length becomes a constant, which `batching` may generalise."""

    names: dict[Node, str]  # at first those of the inputs and the weights
    begun: int  # nodes with a lower serial number were there before `forward` was called
    fetched: dict[Node, Known]  # the values of such nodes, shared by all builders
    onnx_nodes: list[NodeSpec] = field(default_factory=list)
    constants: dict[str, Known] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # it matters only if an output needs the value
    members: dict[Node, list[str]] = field(default_factory=dict)
    made_by: dict[str, str] = field(default_factory=dict)
    _current: Node | None = None
    _numbers: "count[int]" = field(default_factory=count)

    def new_name(self, stem: str) -> str:
        name = f"/{stem}_{next(self._numbers)}"
        self.made_by[name] = describe_node(self._current) if self._current else stem
        return name

    def constant(self, value: Any, dtype: DType | None = INT64) -> str:
        name = self.new_name("Constant")
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_several(self, results: int, kind: str, *inputs: str | Node, **attributes: Any) -> list[str]:
        sources, names = tuple(map(self.name, inputs)), [self.new_name(kind) for _ in range(results)]
        self.onnx_nodes.append(NodeSpec(kind, sources, tuple(names), attributes))
        return names

    def add(self, kind: str, *inputs: str | Node, **attributes: Any) -> str:
        return self.add_several(1, kind, *inputs, **attributes)[0]

    def cast(self, x: str | Node, dtype: DType) -> str:
        return self.name(x) if isinstance(x, Node) and x.dtype == dtype else self.add("Cast", x, to=CODES[dtype])

    def _is_given(self, node: Node) -> bool:
        return node.payload is not None or node.serial < self.begun

    def _sources(self, node: Node) -> Sequence[Node]:
        return () if node in self.names or self._is_given(node) else node.inputs

    def value(self, node: Node) -> Known | None:
        """The value of a node that does not depend on the module's inputs or ops; otherwise None."""
        if isinstance(node.payload, np.ndarray):
            return node.payload
        if not self._is_given(node) or node.dtype.kind == "O":
            return None
        if node not in self.fetched:
            self.fetched[node] = evaluate([node])[0][0]
        return self.fetched[node]

    def name(self, wanted: str | Node) -> str:
        """The name of a value, which is translated now if need be."""
        if isinstance(wanted, str):
            return wanted
        caller = self._current
        for node in topological([wanted], self._sources):
            if node not in self.names:
                self._current = caller or node  # what a rule records stands for the user's node
                self.names[node] = self._translate(node)
        self._current = caller
        return self.names[wanted]

    def _translate(self, node: Node) -> str:
        if (value := self.value(node)) is not None:
            return self.constant(value, None)
        op: Any = node.op
        try:
            for kind in type(op).__mro__:
                if kind in RULES:
                    return self.name(RULES[kind](self, op, node, *node.inputs))
            if not hasattr(op, "decomposed"):
                raise Inexpressible
            return self.name(op.decomposed(*node.inputs))
        except Inexpressible:
            name = self.new_name("Refused")
            self.refused[name] = describe_node(node)
            return name

    def scan(
        self, body: Callable[..., Sequence[Node]], carried: Sequence[Node], scanned: Sequence[Node], **attributes: Any
    ) -> list[str]:
        """Adds a Scan and names its outputs. ``body(*states, *rows)`` returns the new states, then what to stack."""
        arguments = [new_placeholder(x.shape, x.dtype) for x in carried] + [
            new_placeholder(x.shape[1:], x.dtype) for x in scanned
        ]
        self.names.update({node: self.new_name("Argument") for node in arguments})
        results, varying = body(*arguments), set(arguments)
        for node in topological(results, self._sources):
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
            elif node not in varying:
                self.name(node)  # outside the loop
        outer, self.onnx_nodes = self.onnx_nodes, []
        outputs = [Port(self.add("Identity", node), node.dtype, [None] * node.ndim) for node in results]
        inner = Subgraph(
            [Port(self.names[node], node.dtype, [None] * node.ndim) for node in arguments], outputs, self.onnx_nodes
        )
        self.onnx_nodes = outer
        return self.add_several(
            len(results), "Scan", *carried, *scanned, body=inner, num_scan_inputs=len(scanned), **attributes
        )

    def finish(self, outputs: Sequence[str]) -> set[str]:
        """Drops what `outputs` do not need, and returns the names that they do. Raises if a refused op is needed."""
        needed = set(outputs)
        _prune(self.onnx_nodes, needed)
        if refused := dict.fromkeys(about for name, about in self.refused.items() if name in needed):
            raise ExportError(f"export: ONNX has no counterpart of {', '.join(refused)}")
        self.constants = {name: value for name, value in self.constants.items() if name in needed}
        return needed


def _prune(onnx_nodes: list[NodeSpec], needed: set[str]) -> None:
    kept = []
    for onnx_node in reversed(onnx_nodes):
        if not needed.isdisjoint(onnx_node.outputs):
            kept.append(onnx_node)
            needed.update(onnx_node.inputs)
            if body := onnx_node.attributes.get("body"):
                needed.update(port.name for port in body.outputs)
                _prune(body.onnx_nodes, needed)
    onnx_nodes[:] = reversed(kept)
