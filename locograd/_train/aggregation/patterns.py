"""Recognizes sums, means, casts and numbers in the graph of a loss."""

from locograd._base.dtypes import INEXACT
from locograd._graph import Node
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.movement.shape import Reshape


def is_sum(node: Node) -> bool:
    return node.op.reduces and node.form.signature.combine == "add"


def function_of(node: Node) -> str | None:
    return node.op.function if isinstance(node.op, Elementwise) else None


def is_widening(node: Node) -> bool:
    return function_of(node) == "cast" and node.dtype in INEXACT


def strip_views(node: Node) -> Node:
    """The node that differs from `node` only in shape, layout and floating type."""
    while ((node.op.identity or isinstance(node.op, Reshape)) and not node.owner) or is_widening(node):
        node = node.inputs[0]
    return node


def number_in(node: Node) -> float | None:
    """Its value, if it is a real number that the client gave."""
    if node.spec.size != 1 or not hasattr(node.payload, "item") or (number := node.payload.item()).imag:
        return None
    return float(number.real)


def is_mean(node: Node) -> bool:
    """Whether `mean` recorded it: that divides before it drops the axes."""
    if function_of(node) != "divide":
        return False
    total, count = node.inputs
    while is_widening(total):
        total = total.inputs[0]
    if not (total.op.linear and is_sum(total)) or (number := number_in(count)) is None:
        return False
    return bool(number == count.dtype.type(total.inputs[0].spec.size // max(total.spec.size, 1)))
