"""The op that calls a traced function. Its gradient is another call, so it has derivatives of every order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from locograd._autodiff.deferred import apply_bundle
from locograd._autodiff.loop import Loop, While
from locograd._autodiff.reverse import pull_back
from locograd._autodiff.tangent_loop import tangent_loop
from locograd._graph import Node, apply, keeping_origin
from locograd._graph.bundle import Bundle, Member, ScanBuilder, has_custom_rule
from locograd._ops.layout import Same, alias
from locograd._ops.math.singular import formula_of
from locograd._ops.movement.shape import fill_with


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
            results = _call(self.build, inputs) if _is_scans_gradient(self.build) else self.build(*inputs)
            seeds = [(results[position], seed) for position, seed in zip(self.seeded, nodes[count:], strict=True)]
        with keeping_origin(track=any(node.tracked for node in nodes)):
            return pull_back(seeds, [inputs[position] for position in self.wanted])


@dataclass(frozen=True)
class Pushforward:
    """The JVP of `build`: from its inputs, and tangents of those `moved`, the tangents of its results `followed`."""

    build: Callable[..., Sequence[Node]]
    moved: tuple[int, ...]
    followed: tuple[int, ...]

    @property
    def has_custom_rule(self) -> bool:
        return has_custom_rule(self.build)

    def __call__(self, *nodes: Node) -> list[Node]:
        count = len(nodes) - len(self.moved)
        # A pullback is linear in its seeds, and this is its own pullback.
        with keeping_origin(track=True):
            inputs = [alias(node, tracked=i in self.moved) for i, node in enumerate(nodes[:count])]
            results = self.build(*inputs)
            seeds = [alias(fill_with(0, results[i].spec), tracked=True) for i in self.followed]
            seeded = [(results[i], seed) for i, seed in zip(self.followed, seeds, strict=True)]
            pulled = pull_back(seeded, [inputs[i] for i in self.moved])
        with keeping_origin(track=False):
            return pull_back(list(zip(pulled, nodes[count:], strict=True)), seeds)


@dataclass(frozen=True)
class _Strict:
    """`pullback`, with NaN where its value is only a convention. So earlier steps learn of a singular point."""

    pullback: Pullback

    def __call__(self, *nodes: Node) -> list[Node]:
        count = len(nodes) - len(self.pullback.seeded)
        found = self.pullback(*nodes[:count], *(alias(seed, tracked=True) for seed in nodes[count:]))
        return list(map(formula_of, found))


def innermost(build: Callable[..., Sequence[Node]]) -> Callable[..., Sequence[Node]]:
    """What `build` is a derivative of, of any order."""
    return innermost(build.build) if isinstance(build, Pullback) else build


@dataclass(frozen=True)
class Call(Bundle):
    """A differentiable bundle. With `recomputes`, the backward pass computes its inner values again (`checkpoint`)."""

    recomputes: bool = False

    def backward(self, grads: Mapping[Member, Node], out: Node, *inputs: Node) -> list[Node | None]:
        seeds = {member.position: grads[member] for member in sorted(grads, key=lambda member: member.position)}
        if _is_scans_gradient(self.build):
            return _through_scans_gradient(self.build, seeds, inputs)
        if isinstance(self.build, Pushforward):
            return _through_pushforward(self.build, seeds, inputs)
        wanted = [position for position, node in enumerate(inputs) if node.tracked]
        found = _gradients(self.build, inputs, seeds, wanted, self.recomputes)
        return [found.get(position) for position in range(len(inputs))]


def _call(pullback: Pullback, inputs: Sequence[Node]) -> list[Node]:
    return apply_bundle(Call(pullback), inputs, [inputs[i].spec for i in pullback.wanted])


def _gradients(
    build: Callable[..., Sequence[Node]],
    inputs: Sequence[Node],
    seeds: Mapping[int, Node],
    wanted: Sequence[int],
    recomputes: bool = False,
) -> dict[int, Node]:
    pullback = Pullback(build, tuple(seeds), tuple(wanted), recomputes)
    return dict(zip(wanted, _call(pullback, [*inputs, *seeds.values()]), strict=True))


def _is_scans_gradient(build: Callable[..., Sequence[Node]]) -> TypeGuard[Pullback]:
    return isinstance(build, Pullback) and isinstance(build.build, Loop) and build.build.is_long_scan


def _through_scans_gradient(pullback: Pullback, grads: Mapping[int, Node], nodes: Sequence[Node]) -> list[Node | None]:
    """The rule for a scan's gradient, ``seeds @ J(inputs)``, in terms of a scan and its gradient again.

    ``J(inputs) @ grads`` is a scan. It is the gradient in the seeds, and its own gradient is that in the inputs.
    """
    assert isinstance(pullback.build, Loop)
    inputs, seeds = nodes[: -len(pullback.seeded)], nodes[-len(pullback.seeded) :]
    directions = {pullback.wanted[position]: grad for position, grad in grads.items()}
    tangent = tangent_loop(pullback.build, inputs, directions, pullback.seeded, lambda *of: Call(Pushforward(*of)))
    seed_of = {tangent.result_at[i]: seed for i, seed in zip(pullback.seeded, seeds, strict=True)}
    specs = [*tangent.loop.carried, *(seed.spec for at, seed in seed_of.items() if at >= len(tangent.loop.carried))]
    slopes = apply_bundle(Call(tangent.loop), tangent.inputs, specs)
    wanted = [at for at, node in zip(tangent.primal_at, inputs, strict=True) if node.tracked]
    found = _gradients(tangent.loop, tangent.inputs, seed_of, wanted)
    return [*(found.get(at) for at in tangent.primal_at), *(slopes[at] for at in seed_of)]


def _through_pushforward(push: Pushforward, grads: Mapping[int, Node], nodes: Sequence[Node]) -> list[Node | None]:
    """``grads @ J(inputs) @ directions`` is differentiated as a second derivative is, which knows singular points."""
    inputs, directions = nodes[: len(nodes) - len(push.moved)], nodes[len(nodes) - len(push.moved) :]
    if not directions:
        return [None] * len(nodes)
    pullback = Pullback(push.build, tuple(push.followed[position] for position in grads), push.moved)
    given = [*inputs, *grads.values()]
    wanted = [i for i, node in enumerate(given) if node.tracked or i >= len(inputs)]  # even a seed of zero may vary
    found = _gradients(pullback, given, dict(enumerate(directions)), wanted)
    pulled = apply_bundle(Call(_Strict(pullback)), given, [inputs[i].spec for i in push.moved])
    return [*(found.get(i) for i in range(len(inputs))), *pulled]
