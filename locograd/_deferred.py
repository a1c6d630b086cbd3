"""Nodes that stand for whole subgraphs, which are built only when a plan is made.

A training step records its gradients and its update as a few such nodes. Once the plan is cached,
nothing but the forward pass is ever recorded again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from locograd._autodiff import gradients
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._ops.shape import filled


@dataclass(frozen=True)
class Bundle(Op):
    """The results of ``build(*inputs)``. `build` is pure, and equal builders give equal graphs."""

    build: Callable[..., Sequence[Node]]

    def signature(self, *inputs: Spec) -> Signature:
        return Signature(tuple((None,) * spec.ndim for spec in inputs), (), (), inputs[0].dtype)


@dataclass(frozen=True)
class Member(Op):
    """One result of a bundle."""

    position: int
    spec: Spec

    def signature(self, bundle: Spec) -> Signature:
        return Signature.giving(self.spec, ())


def deferred(build: Callable[..., Sequence[Node]], inputs: Sequence[Node], specs: Sequence[Spec]) -> list[Node]:
    """Untracked nodes for the results of ``build(*inputs)``, which have `specs`."""
    bundle = apply(Bundle(build), *inputs)
    bundle.tracked = False
    return [apply(Member(position, spec), bundle) for position, spec in enumerate(specs)]


def deferred_gradients(output: Node, seed: Node | None, wrt: Sequence[Node]) -> list[Node]:
    """Like `gradients`; without a seed, it is one."""
    specs = [node.spec for node in wrt]
    if seed is None:
        return deferred(_gradients_from_one, [output, *wrt], specs)
    return deferred(_gradients_from_seed, [output, seed, *wrt], specs)


def _gradients_from_one(output: Node, *wrt: Node) -> list[Node]:
    return gradients(output, filled(1, output.spec), wrt)


def _gradients_from_seed(output: Node, seed: Node, *wrt: Node) -> list[Node]:
    return gradients(output, seed, wrt)
