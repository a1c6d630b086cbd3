"""From a key to the graph to run: deferred nodes built, known values used, repeated work removed."""

from typing import NamedTuple

from locograd._deferred import Bundle, Member
from locograd._graph import Node, apply, recording, topological
from locograd._graph.form import form_of
from locograd._ops.layout import Alias, laid_out_like
from locograd._ops.shape import broadcast
from locograd._ops.sources import Constant, Input, given, small
from locograd._plan.key import Arrangement, PlanKey
from locograd._plan.rewrite import rewritten


class Slot(NamedTuple):
    """The payload of a planned input: which run-time value it is. Without an arrangement it is an argument."""

    position: int
    arrangement: Arrangement | None


def simplified(key: PlanKey) -> list[Node]:
    """One fresh alias node for each output. A node's origin is now a position in the key."""
    outputs, known = _expanded(key)
    canonical = _Canonical()
    for node in topological(outputs, lambda node: () if node in known else node.inputs):
        canonical.add(node, known.get(node))
    return [Node(form_of(Alias(), (node.spec,)), (canonical.nodes[node],), False, node.origin) for node in outputs]


def _expanded(key: PlanKey) -> tuple[list[Node], dict[Node, Slot]]:
    nodes: list[Node] = []
    known: dict[Node, Slot] = {}
    bundles: dict[Node, list[Node]] = {}
    for position, (form, sources, tracked, arrangement) in enumerate(key.structure.entries):
        node = Node(form, tuple(nodes[source] for source in sources), tracked, position)
        op = form.op
        if arrangement is not None or isinstance(op, Input):
            known[node] = Slot(position, arrangement)
        elif isinstance(op, Bundle):
            with recording(track=False, origin=position):
                bundles[node] = list(op.build(*node.inputs))
        elif isinstance(op, Member):
            with recording(track=False, origin=position):
                node = laid_out_like(bundles[node.inputs[0]][op.position], op.spec)
        else:
            node = rewritten(node, known)
        nodes.append(node)
    return [nodes[position] for position in key.structure.outputs], known


class _Canonical:
    """Maps nodes to nodes of which no two compute the same thing."""

    def __init__(self) -> None:
        self.nodes: dict[Node, Node] = {}
        self._by_recipe: dict[object, Node] = {}

    def add(self, node: Node, slot: Slot | None) -> None:
        with recording(track=False, origin=node.origin):
            if node.spec.size == 0:
                result = broadcast(self._constant(small(0, node.dtype)), node.shape)
            elif slot is not None:
                result = given(slot, node.spec)
            elif node.payload is not None:
                result = self._constant(node)
            elif isinstance(node.op, Alias):
                result = self.nodes[node.inputs[0]]
            else:
                inputs = tuple(self.nodes[source] for source in node.inputs)
                result = self._shared(Node(node.form, inputs, False, node.origin))
        self.nodes[node] = result

    def _constant(self, scalar: Node) -> Node:
        """A number that a backward or an update rule wrote is the same on every run."""
        return self._shared(apply(Constant(scalar.payload.tobytes(), scalar.dtype)))

    def _shared(self, node: Node) -> Node:
        return self._by_recipe.setdefault((node.op, node.inputs), node)
