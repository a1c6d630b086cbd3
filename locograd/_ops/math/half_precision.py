"""Keeps the float32 values behind half-precision ones, which lose small terms: 1 + 0.001 is 1 in bfloat16."""

from locograd._base.dtypes import HALVES, accumulator
from locograd._graph import Node
from locograd._ops.math.elementwise import Elementwise, add, call, cast, where


def before_rounding(x: Node) -> Node:
    """`x`, or for a half type its value in float32: from before the rounding, if that was the last thing done to it."""
    if x.dtype not in HALVES:
        return x
    is_rounded = isinstance(x.op, Elementwise) and x.op.function == "cast"
    return cast(x.inputs[0] if is_rounded else x, accumulator(x.dtype))


def add_wide(total: Node, term: Node) -> Node:
    """``total + term``. A series of these additions is rounded to a half type only once."""
    if total.dtype not in HALVES:
        return add(total, term)
    return cast(add(before_rounding(total), cast(term, accumulator(total.dtype))), total.dtype)


def master_value(x: Node, master: Node) -> Node:
    """The `master` copy of `x` where it rounds to `x`. Elsewhere `x` was changed since, and counts instead."""
    return where(call("equal", cast(master, x.dtype), x), master, cast(x, master.dtype))
