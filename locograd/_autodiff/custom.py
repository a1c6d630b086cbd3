"""The op behind `lg.custom_vjp`: values that are already recorded, with a traced function as their gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from locograd._autodiff.deferred import LONG_SCANS
from locograd._graph import Node, topological
from locograd._graph.bundle import Bundle, Member
from locograd._graph.node import next_serial
from locograd._ops.movement.shape import fill_with


def seeds_for(grads: Mapping[Member, Node], results: Sequence[Node]) -> list[Node]:
    """A gradient for each of a bundle's results: zeros where it has none."""
    given = {member.position: grad for member, grad in grads.items()}
    return [given.get(i) or fill_with(0, result.spec) for i, result in enumerate(results)]


def with_loops_noted(build: Callable[..., Sequence[Node]], inputs: Sequence[Node]) -> Sequence[Node]:
    """``build(*inputs)``, whose long loops the client will run, as it does those that a user records."""
    begun = next_serial()
    results = build(*inputs)
    made = topological(results, lambda node: node.inputs if node.serial > begun else ())
    LONG_SCANS.update(node for node in made if node.op.is_long_scan)
    return results


@dataclass(frozen=True)
class CustomGradient(Bundle):
    """Its inputs are its `results`, detached; the `arguments` that get gradients; and what `rule` captured.

    `rule` takes the results' gradients and what it captured, and gives the arguments' gradients.
    """

    results: int
    arguments: int
    rule: Callable[..., Sequence[Node]]
    is_users = True  # the client must see the loops in its rule
    has_custom_rule = True

    def backward(self, grads: Mapping[Member, Node], out: Node, *inputs: Node) -> list[Node | None]:
        captured = inputs[self.results + self.arguments :]
        parts = with_loops_noted(self.rule, [*seeds_for(grads, inputs[: self.results]), *captured])
        return [*[None] * self.results, *parts, *[None] * len(captured)]
