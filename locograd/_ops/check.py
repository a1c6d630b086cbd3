"""An assertion on values, which is checked when they are computed."""

from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.errors import ArgumentError
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._ops.movement.shape import broadcast


@dataclass(frozen=True)
class Require(Op):
    """Gives its first input, or raises `ArgumentError` unless the second is true everywhere."""

    complaint: str

    def signature(self, x: Spec, condition: Spec) -> Signature:
        labels = tuple(range(x.ndim))
        return Signature((labels, labels), labels, x.shape, x.dtype)

    def forward(self, xp: Namespace, x: Array, condition: Array) -> Array:
        xp.refuse(xp.logical_not(condition), condition, lambda _: ArgumentError(self.complaint))
        return x

    def backward(self, grad: Node, out: Node, x: Node, condition: Node) -> tuple[Node, None]:
        return grad, None


def assert_where(x: Node, condition: Node, complaint: str) -> Node:
    return apply(Require(complaint), x, broadcast(condition, x.shape))
