"""Binds instructions to the one point at which they will run again and again, on the host."""

from collections.abc import Callable, Iterable
from typing import Any

from locograd._backends.namespace import HOST
from locograd._graph import Op, Place
from locograd._kernels import ShiftedKernel
from locograd._ops.sources import Constant
from locograd._plan.data import Instruction
from locograd._plan.grid import Spot, region_at


def bound_to(spot: Spot, instructions: Iterable[Instruction]) -> tuple[Instruction, ...]:
    """Equal instructions that take no place: it has been worked out, with all that follows from it."""
    return tuple(_with_value(item) if item.views is None else _bound(spot, item) for item in instructions)


def op_of(call: Callable[..., Any]) -> Op | None:
    """The op whose plain `forward` it is."""
    op = getattr(call, "__self__", None)
    return op if isinstance(op, Op) and call == op.forward else None


def _with_value(item: Instruction) -> Instruction:
    if not isinstance(op := op_of(item.call), Constant):
        return item
    value = op.forward(HOST)  # which is read-only
    return item._replace(call=lambda xp: value)


def _bound(spot: Spot, item: Instruction) -> Instruction:
    first, *others = (region_at(view, spot) for view in item.views or ())
    call, place = item.call, Place(first, tuple(others))
    if owner := call if isinstance(call, ShiftedKernel) else op_of(call):
        return item._replace(call=owner.forward_at(place), views=None)
    return item._replace(call=lambda xp, *operands: call(xp, place, *operands), views=None)
