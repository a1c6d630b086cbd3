"""One recording of a module as ONNX nodes. Every length in it is a constant, so that recordings can be compared."""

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

# From a draft, an op, its node and its inputs to the result's name, or to an equal node of simpler ops.
Rule: TypeAlias = Callable[..., "str | Node"]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[type[Op], Rule] = {}


class ExportError(LocogradError, NotImplementedError):
    """A module that does what ONNX cannot express."""


class Inexpressible(Exception):
    """Raised by a rule that has no translation for this use of its op."""


def rule(*ops: type[Op]) -> Callable[[AnyRule], AnyRule]:
    def enter(function: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return enter


class BodyPort(NamedTuple):
    """An input or an output of a loop's body."""

    name: str
    dtype: DType
    ndim: int


class Subgraph(NamedTuple):
    inputs: list[BodyPort]
    outputs: list[BodyPort]
    steps: list["NodeSpec"]


class NodeSpec(NamedTuple):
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
    names: dict[Node, str]  # at first those of the inputs and the weights
    begun: int  # nodes with a lower serial number were there before `forward` was called
    fetched: dict[Node, Known]  # the values of such nodes, which all drafts share
    steps: list[NodeSpec] = field(default_factory=list)
    constants: dict[str, Known] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)  # it matters only if an output needs the value
    members: dict[Node, list[str]] = field(default_factory=dict)
    made_by: dict[str, str] = field(default_factory=dict)
    _current: Node | None = None
    _numbers: "count[int]" = field(default_factory=count)

    def fresh(self, stem: str) -> str:
        name = f"/{stem}_{next(self._numbers)}"
        self.made_by[name] = describe_node(self._current) if self._current else stem
        return name

    def constant(self, value: Any, dtype: DType | None = INT64) -> str:
        name = self.fresh("Constant")
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_several(self, results: int, kind: str, *inputs: str | Node, **attributes: Any) -> list[str]:
        sources, names = tuple(map(self.name, inputs)), [self.fresh(kind) for _ in range(results)]
        self.steps.append(NodeSpec(kind, sources, tuple(names), attributes))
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
        """That of a node that is plain data."""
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
                self.names[node] = self._translated(node)
        self._current = caller
        return self.names[wanted]

    def _translated(self, node: Node) -> str:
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
            name = self.fresh("Refused")
            self.refused[name] = describe_node(node)
            return name

    def scan(
        self, body: Callable[..., Sequence[Node]], carried: Sequence[Node], scanned: Sequence[Node], **attributes: Any
    ) -> list[str]:
        """The last states and the stacked results of ``body(*states, *rows)``, which gives one after the other."""
        arguments = [new_placeholder(x.shape, x.dtype) for x in carried] + [
            new_placeholder(x.shape[1:], x.dtype) for x in scanned
        ]
        self.names.update({node: self.fresh("Argument") for node in arguments})
        results, varying = body(*arguments), set(arguments)
        for node in topological(results, self._sources):
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
            elif node not in varying:
                self.name(node)  # outside the loop
        outer, self.steps = self.steps, []
        outputs = [BodyPort(self.add("Identity", node), node.dtype, node.ndim) for node in results]
        inner = Subgraph([BodyPort(self.names[node], node.dtype, node.ndim) for node in arguments], outputs, self.steps)
        self.steps = outer
        return self.add_several(
            len(results), "Scan", *carried, *scanned, body=inner, num_scan_inputs=len(scanned), **attributes
        )

    def finish(self, outputs: Sequence[str]) -> set[str]:
        """Drop what `outputs` do not need, and give the names that they do."""
        needed = set(outputs)
        _prune(self.steps, needed)
        if refused := dict.fromkeys(about for name, about in self.refused.items() if name in needed):
            raise ExportError(f"export: ONNX has no counterpart of {', '.join(refused)}")
        self.constants = {name: value for name, value in self.constants.items() if name in needed}
        return needed


def _prune(steps: list[NodeSpec], needed: set[str]) -> None:
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
            if body := step.attributes.get("body"):
                needed.update(end.name for end in body.outputs)
                _prune(body.steps, needed)
    steps[:] = reversed(kept)
