"""Bundles: nodes that stand for whole subgraphs, which are built only when a plan is made.

A training step records its gradients and its update as a few such nodes. Once the plan is cached,
nothing but the forward pass is ever recorded again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakSet

from locograd._autodiff.hooks import any_hooks
from locograd._autodiff.reverse import gradients
from locograd._base.dtypes import INEXACT
from locograd._graph import Node, Spec, apply, in_recorded_order, recording
from locograd._graph.bundle import BUNDLE_SPEC, Bundle, Member
from locograd._graph.form import Form, form_of
from locograd._ops.layout import alias, layout_like
from locograd._ops.movement.shape import fill_with

Rebuild: TypeAlias = Callable[[Node, tuple[Node, ...]], Node]

# Scans, and their gradients, that the client runs in blocks before a plan is made. If none, no graph is searched.
LONG_SCANS: WeakSet[Node] = WeakSet()


def bundle_node(op: Bundle, inputs: Sequence[Node]) -> Node:
    bundle = apply(op, *inputs)
    bundle.tracked &= hasattr(op, "backward")
    if op.is_long_scan:
        LONG_SCANS.add(bundle)
    return bundle


def apply_bundle(op: Bundle, inputs: Sequence[Node], specs: Sequence[Spec]) -> list[Node]:
    """Nodes for the results of ``op.build(*inputs)``, which have `specs`."""
    bundle = bundle_node(op, inputs)
    return [
        Node(_member_form(position, spec), (bundle,), bundle.tracked and spec.dtype in INEXACT, bundle.origin)
        for position, spec in enumerate(specs)
    ]


@lru_cache(maxsize=1 << 14)
def _member_form(position: int, spec: Spec) -> Form:
    return form_of(Member(position, spec), (BUNDLE_SPEC,))


def defer(build: Callable[..., Sequence[Node]], inputs: Sequence[Node], specs: Sequence[Spec]) -> list[Node]:
    """Like `apply_bundle`, for results that no gradient flows through."""
    return apply_bundle(Bundle(build), inputs, specs)


def deferred_gradients(behind: Sequence[Node], seed: Node | None, wrt: Sequence[Node]) -> list[Node]:
    """Like `gradients`. `behind` lists the output's tracked ancestors, and then the output. The default seed is one."""
    output = behind[-1]
    build, inputs = (_from_one, [output, *wrt]) if seed is None else (_from_seed, [output, seed, *wrt])
    # The client must see the backward pass of a long loop, to run it, and that of users' code, which may change.
    is_users = any(node.form.op.is_users for node in behind) or any_hooks(behind)
    if is_users or (LONG_SCANS and any(node in LONG_SCANS for node in behind)):
        with recording(track=False):
            return [alias(node, tracked=False) for node in build(*inputs)]
    return defer(build, inputs, [node.spec for node in wrt])


def is_gradient(bundle: Bundle) -> bool:
    return bundle.build in (_from_one, _from_seed)


def _from_one(*inputs: Node) -> list[Node]:
    return gradients(inputs[0], fill_with(1, inputs[0].spec), inputs[1:])


def _from_seed(*inputs: Node) -> list[Node]:
    return gradients(inputs[0], inputs[1], inputs[2:])


def expand_bundles(outputs: Sequence[Node], rebuild: Rebuild, ends: Collection[Node] = ()) -> list[Node]:
    """A graph without bundles, made in recorded order by ``rebuild(node, new inputs)``. `ends` get no inputs."""
    return _expand(outputs, rebuild, ends, {})


def _expand(outputs: Sequence[Node], rebuild: Rebuild, ends: Collection[Node], done: Mapping[Node, Node]) -> list[Node]:
    new, built = dict(done), {}
    for node in in_recorded_order(outputs, lambda node: () if node in ends or node in done else node.inputs):
        op = node.op
        if node in done:
            continue
        with recording(track=False, origin=node.origin):
            if node in ends:
                new[node] = rebuild(node, ())
            elif isinstance(op, Bundle):
                inputs = [new[source] for source in node.inputs]
                built[node] = _expand(op.build(*inputs), rebuild, (), dict(zip(inputs, inputs, strict=True)))
            elif isinstance(op, Member):
                result = built[node.inputs[0]][op.position]
                fitted = layout_like(result, op.spec)
                new[node] = result if fitted is result else rebuild(fitted, (result,))
            else:
                new[node] = rebuild(node, tuple(new[source] for source in node.inputs))
    return [new[node] for node in outputs]
