"""Runs matrix products that are too thin for BLAS, which waits for memory while it clears the result and packs."""

from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.fused.launch import Storage
from locograd._kernels.cpu.gemm.blocking import MOST_OFFSETS, Blocking, blocking_for
from locograd._kernels.cpu.gemm.microkernel import HAS_AVX512
from locograd._kernels.cpu.gemm.strided import run_product
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.matrices import of_finite_operands

_FEWEST_TERMS = 1 << 22
_SHORTEST_SIDE = 32
# Terms for each number of the three matrices, up to which this beats OpenBLAS. Other processors have not been timed.
_MOST_REUSE = 256 if HAS_AVX512 else 128 if "+avx2" in FEATURES else 0


class _Launch(NamedTuple):
    blocking: Blocking
    result: Storage
    rows: int


def contract(op: Contract, xp: Namespace, a: Array, b: Array) -> Array:
    left, right = (b, a) if op.layout.swap else (a, b)
    launch = _launch_for(op, left.dtype, left.shape, left.strides, right.shape, right.strides)
    if launch is None:
        return op.forward(xp, a, b)
    result = xp.empty(launch.result.stored, left.dtype)
    run_product(launch.blocking, left, right, result)
    if any(op.gradients) and not of_finite_operands(xp, result.reshape(launch.rows, -1)):
        return op.forward(xp, a, b)
    return result.transpose(launch.result.back)


@lru_cache(maxsize=256)
def _launch_for(
    op: Contract, dtype: DType, left: Shape, left_strides: Shape, right: Shape, right_strides: Shape
) -> _Launch | None:
    """None if BLAS is to do it."""
    layout, size = op.layout, dtype.itemsize
    left_axes = [(left[axis], left_strides[axis]) for axis in layout.left_axes]
    right_axes = [(right[axis], right_strides[axis]) for axis in layout.right_axes]
    free = len(left) - layout.summed
    sides = (left_axes[:free], left_axes[free:], right_axes[: layout.summed], right_axes[layout.summed :])
    rows, depth, _, columns = (prod(length for length, _ in side) for side in sides)
    strides = [stride for side in sides if (stride := _stride_of(side)) is not None and stride % size == 0]
    if layout.batch or not _is_thin(rows, depth, columns) or len(strides) < len(sides) or size not in strides[2:]:
        return None
    row, step, right_step, column = strides
    steps = ((0, 0, row, 0, 0, step), (0, 0, right_step, column), (0, 0, columns * size, size))
    result = Storage(tuple(length for length, _ in sides[0] + sides[3]), layout.output_axes, dtype)
    return _Launch(blocking_for((1, 1, rows, 1, 1, depth), columns, *steps, dtype), result, rows)


def _stride_of(axes: list[tuple[int, int]]) -> int | None:
    """Of these lengths and strides as one axis, if they make one."""
    axes = [(length, stride) for length, stride in axes if length > 1]
    is_even = all(outer == length * inner for (_, outer), (length, inner) in pairwise(axes))
    return axes[-1][1] if axes and is_even else None


def _is_thin(*sides: int) -> bool:
    is_large = min(sides) >= _SHORTEST_SIDE and prod(sides) >= _FEWEST_TERMS
    return is_large and max(sides) <= MOST_OFFSETS and sum(_MOST_REUSE / side for side in sides) >= 1
