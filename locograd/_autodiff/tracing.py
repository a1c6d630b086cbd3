"""Traces a function once, on placeholders, into a `Body` that can be replayed on other nodes, like a jaxpr."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property

from locograd._autodiff.hooks import any_hooks, mark_bypassed
from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INEXACT
from locograd._base.errors import GradientError
from locograd._base.modes import ModeScope
from locograd._graph import Node, Op, Signature, Spec, apply, grad_mode, in_recorded_order, topological
from locograd._graph.bundle import Bundle, has_custom_rule
from locograd._graph.node import next_serial

is_tracing: ContextVar[bool] = ContextVar("in_placeholders", default=False)


class PlaceholderError(GradientError):
    """A traced function asked for the value of one of its arguments."""


@dataclass(frozen=True)
class Placeholder(Op):
    """An argument of a function that is being traced. It has a spec but no value."""

    spec: Spec

    def signature(self) -> Signature:
        return Signature.for_spec(self.spec)

    def forward(self, xp: Namespace) -> Array:
        raise PlaceholderError(
            "a function given to scan, vmap, map_blocks or the like is recorded once, on placeholders, so its "
            "arguments have no values to compute or branch on; use lg.where, and return what you want to see"
        )


class LateInput(Op):
    """The base of ops that stand for a value from outside, even if they are recorded inside a traced function."""


@dataclass(frozen=True)
class Body:
    """A traced function, as a list of ops. Values are numbered: arguments, captured nodes, then the ops' results."""

    steps: tuple[tuple[Op, tuple[int, ...], bool], ...]  # the op, its inputs, and whether gradients pass
    outputs: tuple[int, ...]

    def __call__(self, *inputs: Node) -> list[Node]:
        values = list(inputs)
        for op, sources, tracked in self.steps:
            values.append(apply(op, *(values[source] for source in sources)))
            values[-1].tracked &= tracked
        return [values[position] for position in self.outputs]

    @cached_property
    def has_custom_rule(self) -> bool:
        return any(has_custom_rule(op) for op, _, _ in self.steps)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Body, (self.steps, self.outputs)

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))


@dataclass(frozen=True)
class Trace:
    """The result of tracing: the function's body, and the nodes from outside that it captured as further inputs."""

    body: Body
    captured: list[Node]
    specs: list[Spec]  # of the results
    nbytes: int  # of all that it computes


def depends_on_placeholder(node: Node) -> bool:
    return any(isinstance(source.op, Placeholder) for source in topological([node]))


def trace(function: Callable[..., Sequence[Node]], specs: Sequence[Spec], hoist_up_to: int = 0) -> Trace:
    """Records `function` on placeholders. Loop-invariant values of up to `hoist_up_to` bytes are captured."""
    placeholders = [apply(Placeholder(spec)) for spec in specs]
    for node in placeholders:
        node.tracked = grad_mode.get() and node.dtype in INEXACT
    begun = next_serial()
    with ModeScope((is_tracing, is_tracing.get() or bool(specs))):
        outputs = function(*placeholders)
    hoisted: set[Node] = set()

    def is_outside(node: Node) -> bool:
        if node in hoisted or isinstance(node.op, LateInput):
            return True
        # Run-time values stay outside, so that they are not part of any plan's key.
        return node.serial < begun or node.payload is not None or node.owner is not None or node.cached is not None

    def inner_nodes() -> list[Node]:
        return in_recorded_order(outputs, lambda node: () if is_outside(node) else node.inputs)

    order = inner_nodes()
    if hoist_up_to:
        varying = set(placeholders)
        for node in order:
            if not varying.isdisjoint(node.inputs):
                varying.add(node)
            elif (
                node not in varying
                and node.spec.nbytes <= hoist_up_to
                and not (node.op.cheap or isinstance(node.op, Bundle))
            ):
                hoisted.add(node)
        order = inner_nodes()
    captured = [node for node in order if is_outside(node) and node not in placeholders]
    inside = [node for node in order if not is_outside(node)]
    if any_hooks(inside):
        raise GradientError(
            "a function given to checkpoint is replayed without its Python, so a backward hook or retain_grad in it "
            "would be lost; do without checkpoint there, or use lg.custom_vjp"
        )
    for node in inside:
        if node.tracked:
            mark_bypassed(node)
    number = {node: i for i, node in enumerate([*placeholders, *captured, *inside])}
    steps = tuple((node.op, tuple(number[source] for source in node.inputs), node.tracked) for node in inside)
    nbytes = sum(node.spec.nbytes for node in inside if not node.op.cheap)
    return Trace(Body(steps, tuple(number[node] for node in outputs)), captured, [n.spec for n in outputs], nbytes)
