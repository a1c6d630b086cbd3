"""Second derivatives at singular points, where a first derivative is only a convention: right or NaN, never wrong.

The gradient of ``sqrt(sum(x * x)) ** 2`` at 0 is 0 * inf * 0, which is taken to be zero. That is right, but the
derivative of that formula is zero as well, and should be 2. So a gradient that may be differentiated is recorded twice:
once for its value, and once, for its derivative, with NaN at the singular points that the result depends on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from locograd._graph import Node, Signature, Spec, apply
from locograd._ops.layout import Alias, detach, layout_like
from locograd._ops.math.elementwise import FUNCTIONS, Elementwise, add, call, multiply, where


@dataclass(frozen=True)
class StraightThrough(Alias):
    """The value of its first input, with the derivatives of its second. Plans drop the second."""

    def signature(self, x: Spec, *others: Spec) -> Signature:
        return Signature.for_spec(x, *[tuple(range(x.ndim))] * 2)

    def backward(self, grad: Node, out: Node, *inputs: Node) -> tuple[None, Node]:  # type: ignore[override]
        return None, grad


def straight_through(value: Node, formula: Node) -> Node:
    return apply(StraightThrough(), detach(value), layout_like(formula, value.spec))


def formula_of(gradient: Node) -> Node:
    """What `gradient` is differentiated as."""
    return gradient.inputs[1] if isinstance(gradient.op, StraightThrough) else gradient


def singular_points(node: Node, grad: Node) -> Node | None:
    """Where the rule of `node` cannot be differentiated; None if nowhere."""
    find = FUNCTIONS[node.op.function].singular if isinstance(node.op, Elementwise) else None
    return find(grad, node, *node.inputs) if find else None


def undefined_at(points: Node, grad: Node, parts: Sequence[Node | None], inputs: Sequence[Node]) -> list[Node | None]:
    """`parts` with NaN at `points`. Their slopes there are kept, unless they are a product with a zero `grad`."""
    is_flat = call("equal", grad, 0)
    nans = (where(points, multiply(where(is_flat, x, detach(x)), math.nan), 0) for x in inputs)
    return [part and add(part, nan) for part, nan in zip(parts, nans, strict=True)]


def with_derivatives_of(strict: Node, gradient: Node, x: Node) -> Node:
    """The `gradient` in `x`, to be differentiated as `strict` is, which has NaN from singular points."""
    # On the way from such a point, forward mode may meet a slope of zero before it meets the NaN.
    is_convention = call("logical_and", call("isnan", strict), call("isfinite", gradient))
    return straight_through(gradient, add(strict, where(is_convention, multiply(x, math.nan), 0)))
