"""Code that is computed whether or not its result is used: a branch of `cond`, or the body of a loop that has ended."""

from contextvars import ContextVar
from functools import reduce as fold

from locograd._base.modes import ModeScope
from locograd._graph import Node
from locograd._ops.layout import detach
from locograd._ops.math.elementwise import call, where

_conditions: ContextVar[tuple[Node, ...]] = ContextVar("branches", default=())


def in_branch(is_taken: Node) -> ModeScope:
    """What is recorded within the block is used only if the scalar `is_taken` is true."""
    return ModeScope((_conditions, (*_conditions.get(), is_taken)))


def is_in_branch() -> bool:
    return bool(_conditions.get())


def and_taken(condition: Node) -> Node:
    return fold(lambda a, b: call("logical_and", a, b), _conditions.get(), condition)


def if_taken(x: Node, otherwise: Node) -> Node:
    """`x`, or in a branch that is not taken `otherwise`, with no gradient."""
    return fold(lambda value, is_taken: where(is_taken, value, detach(otherwise)), _conditions.get(), x)


def shielded(x: Node) -> Node:
    """`x` as the input of a user's rule, which may turn the zero gradient of a branch that is not taken into NaN."""
    return if_taken(x, x) if x.tracked else x
