"""Moves max pooling before a ReLU and a bias. This runs before differentiation, so gradients gain as well."""

from collections.abc import Collection

from locograd._graph import Node, apply, recording
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.nn.pooling import PoolWinners


def hoist_pooling(pooled: Node, known: Collection[Node]) -> Node:
    """Max pooling commutes with a ReLU and with adding a bias, which then see far fewer elements."""
    x, winners = pooled.inputs
    if not isinstance(winners.op, PoolWinners) or winners.inputs[0] is not x:
        return pooled
    moved = []
    while x not in known and x.tracked == pooled.tracked and _commutes_with_pooling(x, winners.op.sliding.ndim):
        moved.append(x)
        x = x.inputs[0]
    if not moved:
        return pooled
    with recording(track=pooled.tracked, origin=pooled.origin):
        result = apply(pooled.op, x, apply(winners.op, x))
    for node in reversed(moved):
        result = node.with_inputs([result, *node.inputs[1:]])
    return result


def _commutes_with_pooling(node: Node, axes: int) -> bool:
    if not isinstance(node.op, Elementwise) or node.dtype.kind != "f" or node.inputs[0].spec is not node.spec:
        return False
    if node.op.function == "add":
        return all(length == 1 for length in node.inputs[1].shape[-axes:])
    return node.op.function == "relu"
