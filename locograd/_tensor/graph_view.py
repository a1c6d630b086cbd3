"""The graph as users see it in `Tensor.op`, `children` and `tree_height`: without its bookkeeping nodes."""

from locograd._autodiff.names import display_name
from locograd._graph import Node, topological
from locograd._graph.bundle import Member
from locograd._ops.layout import Alias, AsGiven


def visible_node(node: Node) -> Node:
    """Aliases are bookkeeping, except those that stand for leaves and new tensors."""
    while isinstance(node.op, Alias) and not (node.owner or isinstance(node.op, AsGiven)):
        node = node.inputs[0]
    return node


def _producer(node: Node) -> Node:
    """The node whose op to show: for one result of an op with several, the node of that op."""
    return node.inputs[0] if isinstance(node.op, Member) and node.inputs else node


def visible_inputs(node: Node) -> list[Node]:
    if isinstance(node.op, Alias):
        return []
    return [visible_node(x) for x in _producer(node).inputs if x.dtype.kind != "O"]  # a file's location is no tensor


def op_name(node: Node) -> str:
    op = _producer(visible_node(node)).op
    return "input" if isinstance(op, Alias) else display_name(op)


def height(top: Node) -> int:
    heights: dict[Node, int] = {}
    for node in topological([visible_node(top)], visible_inputs):
        heights[node] = 1 + max((heights[source] for source in visible_inputs(node)), default=0)
    return heights[node]
