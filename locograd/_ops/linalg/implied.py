"""Gradients that follow from what a result is, and not from the steps that computed it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from locograd._graph import Node, Op, apply, grad_mode
from locograd._graph.bundle import Bundle, Leading, Member
from locograd._ops.math.elementwise import conj

# Takes the results' gradients (None where one is unused), the results and the operands; gives the operands' gradients.
# Unlike an op's `backward` it is the adjoint, with conjugates, as the formulas of matrix calculus are written.
Rule: TypeAlias = Callable[..., Sequence[Node | None]]


@dataclass(frozen=True)
class Implied(Bundle):
    """Its inputs are its `results`, computed from detached operands, and then those operands. All share one stack."""

    results: int
    rule: Rule

    def backward(self, grads: Mapping[Member, Node], out: Node, *inputs: Node) -> list[Node | None]:
        given = {member.position: conj(grad) for member, grad in grads.items()}
        seeds = [given.get(i) for i in range(self.results)]
        parts = self.rule(*seeds, *_members(out, self.results), *inputs[self.results :])
        return [*[None] * self.results, *(part and conj(part) for part in parts)]


@dataclass(frozen=True)
class RuleOf:
    """The rule for a result that equals that of `op`."""

    op: Op

    def __call__(self, grad: Node, out: Node, *operands: Node) -> list[Node]:
        return [conj(part) for part in self.op.backward(conj(grad), out, *operands)]


def _members(bundle: Node, count: int) -> list[Node]:
    return [apply(Member(i, node.spec), bundle) for i, node in enumerate(bundle.inputs[:count])]


def needs_gradient(x: Node) -> bool:
    return x.tracked and grad_mode.get()


def with_rule(name: str, rule: Rule, results: Sequence[Node], *operands: Node) -> list[Node]:
    """`results`, with gradients in `operands` by `rule`. That may use the results, so every order follows."""
    if not any(map(needs_gradient, operands)):
        return list(results)
    count = len(results)
    return _members(apply(Implied(Leading(count, name), count, rule), *results, *operands), count)
