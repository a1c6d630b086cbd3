"""The op that calls a traced function. Its gradient is another call, so it has derivatives of every order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from locograd._autodiff.deferred import apply_bundle
from locograd._autodiff.loop import Loop, While
from locograd._autodiff.reverse import pull_back
from locograd._graph import Node, apply, keeping_origin
from locograd._graph.bundle import Bundle, Member, ScanBuilder, has_custom_rule
from locograd._ops.layout import Same, alias


@dataclass(frozen=True)
class Recompute(Same):
    """An identity that the planner cannot see through, so what is built on it is computed again (rematerialised)."""


@dataclass(frozen=True)
class Pullback(ScanBuilder):
    """The VJP of `build`: from its inputs, and gradients of its results `seeded`, those of its inputs `wanted`."""

    build: Callable[..., Sequence[Node]]
    seeded: tuple[int, ...]
    wanted: tuple[int, ...]
    recomputes: bool = False

    @property
    def is_long_scan(self) -> bool:
        return isinstance(innermost(self), While) or (isinstance(self.build, Loop) and self.build.is_long_scan)

    @property
    def has_custom_rule(self) -> bool:
        return has_custom_rule(self.build)

    def __call__(self, *nodes: Node) -> list[Node]:
        count = len(nodes) - len(self.seeded)
        with keeping_origin(track=True):
            inputs = [apply(Recompute(), node) if self.recomputes and node.ndim else node for node in nodes[:count]]
            for position in self.wanted:
                inputs[position] = alias(inputs[position], tracked=True)
            results = self.build(*inputs)
            seeds = [(results[position], seed) for position, seed in zip(self.seeded, nodes[count:], strict=True)]
        with keeping_origin(track=any(node.tracked for node in nodes)):
            return pull_back(seeds, [inputs[position] for position in self.wanted])


def innermost(build: Callable[..., Sequence[Node]]) -> Callable[..., Sequence[Node]]:
    """What `build` is a derivative of, of any order."""
    return innermost(build.build) if isinstance(build, Pullback) else build


@dataclass(frozen=True)
class Call(Bundle):
    """A differentiable bundle. With `recomputes`, the backward pass computes its inner values again (`checkpoint`)."""

    recomputes: bool = False

    def backward(self, grads: Mapping[Member, Node], out: Node, *inputs: Node) -> list[Node | None]:
        seeded = sorted(grads, key=lambda member: member.position)
        wanted = tuple(position for position, node in enumerate(inputs) if node.tracked)
        pullback = Pullback(self.build, tuple(member.position for member in seeded), wanted, self.recomputes)
        seeds = [grads[member] for member in seeded]
        results = apply_bundle(Call(pullback), [*inputs, *seeds], [inputs[i].spec for i in wanted])
        by_position = dict(zip(wanted, results, strict=True))
        return [by_position.get(position) for position in range(len(inputs))]
