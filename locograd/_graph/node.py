"""Graph nodes: recording them with `apply`, tracing them to the user's source line, and walking a graph."""

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any, TypeAlias, TypeVar

from locograd._base.chunks import Shape
from locograd._base.dtypes import INEXACT, DType
from locograd._base.modes import ModeScope
from locograd._graph.form import Form, form_of
from locograd._graph.op import Op
from locograd._graph.signature import Spec

# The user's file and line; inside the planner, the position of the user's node in the plan's key.
Origin: TypeAlias = tuple[str, int] | int
Vertex = TypeVar("Vertex")
Result = TypeVar("Result")

grad_mode: ContextVar[bool] = ContextVar("grad_mode", default=True)
_fixed_origin: ContextVar[Origin | None] = ContextVar("fixed_origin", default=None)
next_serial = itertools.count().__next__
_DEEPEST_GRAPH = 25_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Node:
    """An immutable value in the graph: an op applied to input nodes.

    `payload` is an input node's run-time value. Gradients flow only through `tracked` nodes, and end at those with an
    `owner`, a weak reference to a leaf tensor. `cached` holds the value if it is already known. `backward_pass` ties a
    loss to its gradients; a `shared` node lies inside some loss's graph, whose gradients may yet need its inputs.
    """

    __slots__ = (
        "__weakref__",
        "backward_pass",
        "cached",
        "depth",
        "form",
        "inputs",
        "origin",
        "owner",
        "payload",
        "serial",
        "shared",
        "tracked",
    )

    def __init__(
        self, form: Form, inputs: tuple["Node", ...], tracked: bool, origin: Origin, payload: Any = None
    ) -> None:
        self.form = form
        self.inputs = inputs
        self.tracked = tracked
        self.origin = origin
        self.payload = payload
        depth = 0
        for node in inputs:  # a step makes hundreds of nodes, and this is three times as fast as `max`
            if node.depth > depth:
                depth = node.depth
        self.depth: int = depth + 1
        self.owner: Callable[[], Any] | None = None
        self.cached: Any = None
        self.backward_pass: Any = None
        self.shared = False
        self.serial = next_serial()

    @property
    def op(self) -> Op:
        return self.form.op

    @property
    def spec(self) -> Spec:
        return self.form.spec

    @property
    def shape(self) -> Shape:
        return self.form.spec.shape

    @property
    def dtype(self) -> DType:
        return self.form.spec.dtype

    @property
    def ndim(self) -> int:
        return self.form.spec.ndim

    @property
    def is_known(self) -> bool:
        return self.cached is not None and self.cached.stands_for_its_graph()

    def with_inputs(self, inputs: Sequence["Node"]) -> "Node":
        form = form_of(self.op, tuple(node.spec for node in inputs))
        return Node(form, tuple(inputs), self.tracked, self.origin, self.payload)

    def become(self, value: "Node") -> None:
        """Turn into the equal input node `value`, so that references to this node no longer keep its graph alive."""
        self.form, self.inputs, self.payload = value.form, (), value.payload
        self.depth, self.cached, self.backward_pass = 1, None, None

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.spec}>"


class _BackwardSource(tuple[str, int]):
    __slots__ = ()


class _BackwardPosition(int):
    __slots__ = ()


def of_gradient(origin: Origin) -> Origin:
    """An equal origin, by which a profile can tell the ops of a node's gradient from the node."""
    return _BackwardPosition(origin) if isinstance(origin, int) else _BackwardSource(origin)


def is_backward(origin: Origin) -> bool:
    return isinstance(origin, _BackwardSource | _BackwardPosition)


def apply(op: Op, *inputs: Node) -> Node:
    """Record `op`. Shape and dtype errors are raised here."""
    specs, tracked = [], False
    for node in inputs:
        specs.append(node.form.spec)
        tracked |= node.tracked
    form, origin = form_of(op, tuple(specs)), _fixed_origin.get()
    tracked = tracked and grad_mode.get() and form.spec.dtype in INEXACT
    node = Node(form, inputs, tracked, _users_line() if origin is None else origin)
    if node.depth > _DEEPEST_GRAPH and not isinstance(origin, int):
        warn_once(
            f"a chain of over {_DEEPEST_GRAPH:,} ops is waiting to be computed. If it grows in a loop, as a running "
            "total does, add up loss.item() instead, or end it with t = t.detach().persist()"
        )
    return node


@cache
def warn_once(message: str) -> None:
    warn_user(message)


def warn_user(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, *_users_line())


def _users_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return ("<unknown>", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def recording(*, track: bool, origin: Origin | None = None) -> ModeScope:
    """Record with gradients on or off, and on behalf of the node that came from `origin`."""
    return ModeScope((grad_mode, track), (_fixed_origin, origin))


def from_one_line(function: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
    """Call a function of this package, searching the stack for the user's line once for all that it records."""
    if _fixed_origin.get() is not None:
        return function(*arguments, **options)
    try:  # every layer's call comes this way, and a `ModeScope` costs more
        _fixed_origin.set(_users_line())
        return function(*arguments, **options)
    finally:
        _fixed_origin.set(None)


def is_origin_fixed() -> bool:
    """Whether ops are being recorded for another, as by a gradient's rule or by the planner."""
    return _fixed_origin.get() is not None


def keeping_origin(*, track: bool) -> ModeScope:
    return ModeScope((grad_mode, track))


def in_recorded_order(
    outputs: Iterable[Node], inputs_of: Callable[[Node], Iterable[Node]] = attrgetter("inputs")
) -> list[Node]:
    """Like `topological`. A backward pass is recorded in an order that lets go of values early."""
    return sorted(topological(outputs, inputs_of), key=attrgetter("serial"))


def topological(
    outputs: Iterable[Vertex], inputs_of: Callable[[Vertex], Iterable[Vertex]] = attrgetter("inputs")
) -> list[Vertex]:
    """The nodes that `outputs` reach, each after its inputs. No depth of graph is too much."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    path: list[Vertex] = []
    pending = [iter(outputs)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if inputs := inputs_of(node):
                    path.append(node)
                    pending.append(iter(inputs))
                    break
                order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
