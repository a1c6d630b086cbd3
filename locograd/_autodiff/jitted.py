"""The ops of `jit`, and what the layers below it must know while it traces a function."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakSet

from locograd._autodiff.call import Call
from locograd._autodiff.tracing import Body, LateInput
from locograd._backends.namespace import Array, Namespace
from locograd._base.errors import LocogradError
from locograd._graph import Node, Signature, Spec, topological
from locograd._graph.node import next_serial

_NO_VALUE = (
    "a jitted function is recorded once, on tracers that have a shape but no value, so Python cannot read, branch on "
    "or persist what depends on its arguments, on closed-over tensors or on random draws. Use lg.where, return what "
    "you want to see, or name the argument in static_argnums"
)


class TracerError(LocogradError, TypeError):
    """A jitted function did something that its recording could not repeat."""


@dataclass(frozen=True)
class Tracer(LateInput):
    """Stands for an input of a function that `jit` is tracing."""

    spec: Spec

    def signature(self) -> Signature:
        return Signature.for_spec(self.spec)

    def forward(self, xp: Namespace) -> Array:
        raise TracerError(_NO_VALUE)


@dataclass(frozen=True, eq=False)
class JittedBody(Body):
    shown_as: ClassVar[str] = "jit"


@dataclass(frozen=True)
class JittedCall(Call):
    """A call that the planner replaces by its body before it differentiates, so its plan is the unjitted one."""


@dataclass
class JitTrace:
    """What a function does as it is traced, besides recording ops."""

    begun: int = field(default_factory=next_serial)  # older nodes are not its own
    keys: dict[int, Node] = field(default_factory=dict)  # tracers for the keys of its random draws, by their order
    constants: set[Node] = field(default_factory=set)  # of the recordings that it replays, which may be older
    uses_grads: bool = False  # whether it has read or set some tensor's `grad`


jit_trace: ContextVar[JitTrace | None] = ContextVar("jit_trace", default=None)
# Whether calls are recorded op by op, and stay lazy, for the sake of a caller that looks into the graph.
inlines_calls: ContextVar[bool] = ContextVar("inlines_calls", default=False)
# A node of each call that is alive. Work that includes one will come again, so it runs resident.
JITTED: WeakSet[Node] = WeakSet()


def refuse_traced(nodes: Iterable[Node]) -> None:
    if jit_trace.get() and any(isinstance(node.op, Tracer) for node in topological(nodes)):
        raise TracerError(_NO_VALUE)


def refuse_in_jit(action: str) -> None:
    if jit_trace.get():
        raise TracerError(f"a jitted function is recorded only once, so it cannot {action}")


def refuse_unseen(node: Node) -> None:
    if (trace := jit_trace.get()) and node.serial < trace.begun and node not in trace.constants:
        raise TracerError(
            f"a jitted function uses a {node.spec} tensor that jit cannot find in its arguments, its closure, its "
            "globals or their attributes, so it would not see it change; pass it as an argument"
        )


def has_jitted_call(nodes: Iterable[Node]) -> bool:
    return bool(JITTED) and any(node in JITTED for node in topological(nodes, _unknown_inputs))


def _unknown_inputs(node: Node) -> tuple[Node, ...]:
    return node.inputs if node.cached is None else ()
