"""Rebuilds the graph from a plan's key: expands deferred nodes, uses known values, merges common subexpressions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from locograd._autodiff.deferred import expand_bundles
from locograd._autodiff.jitted import JittedCall
from locograd._base.errors import GradientError
from locograd._graph import Node, Spec, apply, recording, topological
from locograd._graph.bundle import Bundle, Member
from locograd._graph.form import form_of
from locograd._ops.composite import Composite
from locograd._ops.layout import Alias, layout_like
from locograd._ops.movement.shape import broadcast
from locograd._ops.nn.pooling import PoolTake
from locograd._ops.sources import Constant, Input, input_node, literal, object_input
from locograd._plan.key import Arrangement, PlanKey
from locograd._plan.rewrite.lower import lower_node
from locograd._plan.rewrite.messages import pass_messages
from locograd._plan.rewrite.pooling import hoist_pooling
from locograd._plan.rewrite.projections import project_tables
from locograd._plan.rewrite.recurrence import keep_gates
from locograd._plan.rewrite.sparse import SparseLowering, as_sharded
from locograd._plan.rewrite.streaming import add_shuffles, bind_shuffles, may_stream, stream_node
from locograd._plan.rewrite.tensor_cores import use_bfloat16_products, use_tensor_cores


class Slot(NamedTuple):
    """The payload of an input while planning: which run-time value it is. Without an arrangement it is an argument."""

    position: int
    arrangement: Arrangement | None


def simplify_graph(key: PlanKey) -> list[Node]:
    """One fresh alias node for each output. A node's origin is now a position in the key."""
    outputs, known = _expand(key)
    lower_sparse = SparseLowering(key.machine)

    def lower(node: Node) -> Node:
        return lower_node(node) if (result := lower_sparse(node)) is node else result

    outputs = expand_bundles(outputs, _Canonical(known, lower).equal_of, ends=known)
    order = topological(outputs)
    # These change a node by what reads it, so they need the whole graph.
    for rewrite in (keep_gates, partial(project_tables, key=key), partial(pass_messages, key=key)):
        if rewritten := rewrite(outputs, order):
            outputs = expand_bundles(rewritten, _Canonical({}, lambda node: node).equal_of)
            order = topological(outputs)
    outputs = _stream(as_sharded(outputs), key)
    if key.machine.only_gpus:
        outputs = use_tensor_cores(outputs, key.machine.tf32)
    elif key.repeated:
        outputs = use_bfloat16_products(outputs)
    return [Node(form_of(Alias(), (node.spec,)), (node,), False, node.origin) for node in outputs]


def _stream(outputs: list[Node], key: PlanKey) -> list[Node]:
    """The handle on the shuffles' fragments is one more run-time value, after those of the key."""
    nodes = topological(outputs)
    if not any(may_stream(node, key) for node in nodes):
        return outputs
    known = {node: node.payload for node in nodes if node.payload is not None}
    outputs = expand_bundles(outputs, _Canonical(known, partial(stream_node, key=key)).equal_of, ends=known)
    return bind_shuffles(add_shuffles(outputs, key), object_input(Slot(len(key.structure.entries), None)))


def _expand(key: PlanKey) -> tuple[list[Node], dict[Node, Slot]]:
    nodes: list[Node] = []
    known: dict[Node, Slot] = {}
    bundles: dict[Node, list[Node]] = {}
    for position, (form, sources, tracked, arrangement) in enumerate(key.structure.entries):
        node = Node(form, tuple(nodes[source] for source in sources), tracked, position)
        op = form.op
        if arrangement is not None or isinstance(op, Input):
            known[node] = Slot(position, arrangement)
        elif isinstance(op, Bundle) and not hasattr(op, "backward"):  # calls wait until they are differentiated
            with recording(track=False, origin=position):
                bundles[node] = list(op.build(*node.inputs))
        elif isinstance(op, JittedCall):
            with recording(track=True, origin=position):
                bundles[node] = list(op.build(*node.inputs))
        elif isinstance(op, Member) and node.inputs[0] in bundles:
            with recording(track=tracked, origin=position):
                node = layout_like(bundles[node.inputs[0]][op.position], op.spec)
        elif isinstance(op, Composite):
            with recording(track=tracked, origin=position):
                node = op.decomposed(*node.inputs)
        elif isinstance(op, PoolTake):
            node = hoist_pooling(node, known)
        nodes.append(node)
    return [nodes[position] for position in key.structure.outputs], known


class _Canonical:
    """Common-subexpression elimination: maps each node to a lowered one, and no two of those compute the same."""

    def __init__(self, known: dict[Node, Slot], lower: Callable[[Node], Node]) -> None:
        self._known, self._lower = known, lower
        self._interned: dict[object, Node] = {}

    def equal_of(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.spec.size == 0:
            return broadcast(self._constant(literal(0, node.dtype)), node.shape)
        if node in self._known:
            return input_node(self._known[node], node.spec)
        if node.payload is not None:  # a bundle that looks behind its inputs leads back to canonical nodes
            return node if isinstance(node.payload, Slot) else self._constant(node)
        if node.op.alias:
            return inputs[0]
        fresh = Node(node.form, inputs, False, node.origin)
        if (node.op, inputs) not in self._interned:
            with recording(track=False, origin=node.origin):
                lower = self._lower(fresh)
            if lower is not fresh and lower.spec is fresh.spec:
                self._interned[node.op, inputs] = self._adopt(lower, fresh.serial)
        return self._intern(fresh)

    def _adopt(self, result: Node, begun: int) -> Node:
        """`result`, with all that was recorded for it since `begun` made canonical."""
        new: dict[Node, Node] = {}
        for node in topological([result], lambda node: node.inputs if node.serial > begun else ()):
            new[node] = self.equal_of(node, tuple(new[x] for x in node.inputs)) if node.serial > begun else node
        return new[result]

    def _constant(self, node: Node) -> Node:
        """A number, or an array, that a backward or an update rule wrote is the same on every run."""
        value, spec = node.payload, node.spec
        arrays = [value] if isinstance(value, np.ndarray) else list((getattr(value, "arrays", None) or {}).values())
        if len(arrays) != 1:
            raise GradientError(
                "a backward may use its arguments and NumPy arrays; make other tensors inputs of the op"
            )
        return layout_like(
            self._intern(apply(Constant(np.asarray(arrays[0]).tobytes(), Spec.of(spec.shape, spec.dtype)))), spec
        )

    def _intern(self, node: Node) -> Node:
        return self._interned.setdefault((node.op, node.inputs), node)
