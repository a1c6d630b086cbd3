"""The ops of a fused kernel as plain data, and the test of which ops may be in one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locograd._base.chunks import Shape
from locograd._base.dtypes import COMPLEXES, DType, accumulator
from locograd._graph import Op
from locograd._ops.math.elementwise import Elementwise

DEAREST_REPEAT = 20  # plain ops that take about as long as writing a value to memory and reading it back
_REDUCTIONS = ("add", "maximum", "minimum")  # those that `identity_of` knows


class FusedOp(NamedTuple):
    """One op in a fused kernel: a function of the elementwise table, applied to earlier values.

    Values are numbered: first the kernel's inputs, then its ops. With `axes` the op is a reduction, which folds those
    axes of its one operand with the function and keeps them with length one. That operand has the whole shape that
    the kernel's values broadcast to. The reductions that other ops read all have the same axes, the *row*; any other
    reduces all of the row's axes or none.
    """

    function: str
    dtype: DType
    operands: tuple[int, ...]
    axes: tuple[int, ...] = ()


def can_compile(op: Op, operands: Sequence[DType], on_gpu: bool = False) -> bool:
    """Whether `op` may join a fused kernel. Only listed dtypes and reductions may.

    On a GPU, maps of half types may too, but nothing complex.
    """
    role, function, *_ = op.fusion
    if on_gpu and not COMPLEXES.isdisjoint([*operands, getattr(op, "dtype", None)]):
        return False
    if on_gpu and isinstance(op, Elementwise):
        result, *operands = map(accumulator, (op.dtype, *operands))
        op = Elementwise(function, result)
    return (role == "map" or (role == "reduce" and function in _REDUCTIONS)) and op.kernel_takes(operands)


def to_fused_op(op: Op, dtype: DType, operands: tuple[int, ...]) -> FusedOp:
    return FusedOp(op.fusion.function, dtype, operands, op.fusion.axes)


def row_axes(ops: Sequence[FusedOp], inputs: int) -> tuple[int, ...]:
    """The axes of the reductions whose results other ops read."""
    read = {operand for op in ops for operand in op.operands}
    return next((op.axes for i, op in enumerate(ops, inputs) if op.axes and i in read), ())


def shapes_of(ops: Sequence[FusedOp], inputs: Sequence[Shape]) -> list[Shape]:
    """The shape of every value, padded to the largest number of axes."""
    ndim = max(map(len, inputs))
    shapes = [(1,) * (ndim - len(shape)) + shape for shape in inputs]
    for op in ops:
        shape = np.broadcast_shapes(*(shapes[i] for i in op.operands))
        shapes.append(tuple(1 if axis in op.axes else length for axis, length in enumerate(shape)))
    return shapes


def identity_of(function: str, dtype: DType) -> float:
    """What a reduction starts from."""
    if function == "add":
        return 0
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if function == "maximum" else high
