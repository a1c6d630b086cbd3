"""A fused group of ops as plain data. Each back end makes its own source of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locograd._base.chunks import Shape
from locograd._base.dtypes import HALVES, DType
from locograd._graph import Op
from locograd._ops.math.elementwise import FUNCTIONS, Elementwise
from locograd._ops.reductions.reduce import Reduce


class FusedOp(NamedTuple):
    """A function of the table. Values are numbered: first the chain's inputs, then its links.

    With `axes` it is a reduction, which folds those axes of its one operand with the function and keeps them
    with length one. Its operand has the whole shape that the chain's values broadcast to. The reductions that
    other links read all have the same axes, the *row*; any other reduces all of the row's axes or none.
    """

    function: str
    dtype: DType
    operands: tuple[int, ...]
    axes: tuple[int, ...] = ()


def can_compile(op: Op, operands: Sequence[DType]) -> bool:
    if isinstance(op, Reduce):
        return op.combine in ("add", "maximum", "minimum") and operands[0].kind != "b" and operands[0] not in HALVES
    if not isinstance(op, Elementwise) or HALVES & {op.dtype, *operands}:
        return False
    # Signed and unsigned 64-bit integers are compared as they are, with no type that holds both.
    return FUNCTIONS[op.function].expression is not None and (op.function == "where" or len(set(operands)) == 1)


def to_fused_op(op: Op, dtype: DType, operands: tuple[int, ...]) -> FusedOp:
    return (
        FusedOp(op.combine, dtype, operands, op.axes) if isinstance(op, Reduce) else FusedOp(op.name, dtype, operands)
    )


def row_axes(links: Sequence[FusedOp], inputs: int) -> tuple[int, ...]:
    read = {operand for link in links for operand in link.operands}
    return next((link.axes for i, link in enumerate(links, inputs) if link.axes and i in read), ())


def shapes_of(links: Sequence[FusedOp], inputs: Sequence[Shape]) -> list[Shape]:
    """The shape of every value, padded to the largest number of axes."""
    ndim = max(map(len, inputs))
    shapes = [(1,) * (ndim - len(shape)) + shape for shape in inputs]
    for link in links:
        shape = np.broadcast_shapes(*(shapes[i] for i in link.operands))
        shapes.append(tuple(1 if axis in link.axes else length for axis, length in enumerate(shape)))
    return shapes


def identity_of(function: str, dtype: DType) -> float:
    """What a reduction starts from."""
    if function == "add":
        return 0
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if function == "maximum" else high
