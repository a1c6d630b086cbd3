"""Runs the matrix products that BLAS is slow at.

Those are thin ones, where it waits for memory while it clears the result and packs, and those whose left operand is
mostly zeros. A gathered weight is read in its shards.
"""

from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.gemm import skipping
from locograd._kernels.cpu.gemm.blocking import MOST_OFFSETS, Blocking, blocking_for
from locograd._kernels.cpu.gemm.microkernel import HAS_AVX512
from locograd._kernels.cpu.gemm.strided import run_product
from locograd._kernels.gathered import Gathered
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.matrices import of_finite_operands

_FEWEST_TERMS = 1 << 22
_SHORTEST_SIDE = 32
# Terms for each number of the three matrices, up to which this beats OpenBLAS. Other processors have not been timed.
_MOST_REUSE = 256 if HAS_AVX512 else 128 if "+avx2" in FEATURES else 0
_MAY_SKIP = "+avx2" in FEATURES and not HAS_AVX512
_FEWEST_SKIPPING = 256  # columns, which share the cost of listing the left operand's numbers
_THINNEST_SHARD = 128


class _Launch(NamedTuple):
    blocking: Blocking | None  # if it is thin
    skipping: Blocking | None  # if zeros may be skipped
    stored: Shape  # of the result
    rows: int


class _Part(NamedTuple):
    """One call of a kernel."""

    launch: _Launch
    left: Array
    right: Array
    corner: int  # the result's column at which it begins
    adds: bool


def contract(op: Contract, xp: Namespace, a: Array | Gathered, b: Array | Gathered) -> Array:
    left, right = (b, a) if op.layout.swap else (a, b)
    left = left[...]
    result = _by_shards(op, xp, left, right) if isinstance(right, Gathered) else None
    if result is None:
        result = _whole(op, xp, left, right[...])
    return op.forward(xp, a[...], b[...]) if result is None else result


def _whole(op: Contract, xp: Namespace, left: Array, right: Array) -> Array | None:
    launch = _launch_for(op, left.dtype, left.shape, left.strides, right.shape, right.strides)
    return launch and _run(op, xp, left, [_Part(launch, left, right, 0, False)], launch.stored)


def _by_shards(op: Contract, xp: Namespace, left: Array, right: Gathered) -> Array | None:
    """Of a matrix. Each of its shards gives some of the result's columns, or some terms of all."""
    layout, shapes = op.layout, [shard.shape for _, shard in right.shards]
    if len(right.shape) != 2 or layout.summed != 1 or layout.batch or min(map(min, shapes)) < _THINNEST_SHARD:
        return None
    depth_axis, column_axis = layout.right_axes
    stored = (*(left.shape[axis] for axis in layout.left_axes[:-1]), right.shape[column_axis])
    parts = []
    for corner, shard in sorted(right.shards, key=lambda item: item[0]):
        start, before = corner[depth_axis], (slice(None),) * layout.left_axes[-1]
        some = left[(*before, slice(start, start + shard.shape[depth_axis]))]
        launch = _launch_for(op, left.dtype, some.shape, some.strides, shard.shape, shard.strides, stored[-1])
        if launch is None:
            return None
        if not _is_thin(launch.rows, *right.shape):  # then BLAS makes up for the joining
            launch = launch._replace(blocking=None)
        parts.append(_Part(launch, some, shard, corner[column_axis], start > 0))
    return _run(op, xp, left, parts, stored)


def _run(op: Contract, xp: Namespace, left: Array, parts: list[_Part], stored: Shape) -> Array | None:
    """None if the op's own `forward` is to do it."""
    thin = [blocking for part in parts if (blocking := part.launch.blocking)]
    sparse = [blocking for part in parts if (blocking := part.launch.skipping)]
    skips = len(sparse) == len(parts) and skipping.has_many_zeros(left)
    if not skips and len(thin) < len(parts):
        return None
    result = xp.empty(stored, left.dtype)
    for blocking, part in zip(sparse if skips else thin, parts, strict=True):
        operands = (blocking, part.left, part.right, result[..., part.corner :], part.adds)
        if not skips:
            run_product(*operands)
        elif not skipping.run_skipping(*operands):
            return None
    if any(op.gradients) and not of_finite_operands(xp, result.reshape(parts[0].launch.rows, -1)):
        return None
    return result.transpose(op.layout.output_axes)


@lru_cache(maxsize=256)
def _launch_for(
    op: Contract, dtype: DType, left: Shape, left_strides: Shape, right: Shape, right_strides: Shape, pitch: int = 0
) -> _Launch | None:
    """None if BLAS is to do it. `pitch` is the length of the result's rows, if this gives only a part of them."""
    layout, size = op.layout, dtype.itemsize
    left_axes = [(left[axis], left_strides[axis]) for axis in layout.left_axes]
    right_axes = [(right[axis], right_strides[axis]) for axis in layout.right_axes]
    free = len(left) - layout.summed
    sides = (left_axes[:free], left_axes[free:], right_axes[: layout.summed], right_axes[layout.summed :])
    rows, depth, _, columns = (prod(length for length, _ in side) for side in sides)
    strides = [stride for side in sides if (stride := _stride_of(side)) is not None and stride % size == 0]
    is_thin, may_skip = _is_thin(rows, depth, columns), _may_skip(rows, depth, columns)
    if layout.batch or not (is_thin or may_skip) or len(strides) < len(sides) or size not in strides[2:]:
        return None
    row, step, right_step, column = strides
    steps = ((0, 0, row, 0, 0, step), (0, 0, right_step, column), (0, 0, (pitch or columns) * size, size))
    stored = tuple(length for length, _ in sides[0] + sides[3])
    blocking = blocking_for((1, 1, rows, 1, 1, depth), columns, *steps, dtype)
    return _Launch(blocking if is_thin else None, skipping.for_skipping(blocking) if may_skip else None, stored, rows)


def _stride_of(axes: list[tuple[int, int]]) -> int | None:
    """Of these lengths and strides as one axis, if they make one."""
    axes = [(length, stride) for length, stride in axes if length > 1]
    is_even = all(outer == length * inner for (_, outer), (length, inner) in pairwise(axes))
    return axes[-1][1] if axes and is_even else None


def _is_large(*sides: int) -> bool:
    return min(sides) >= _SHORTEST_SIDE and prod(sides) >= _FEWEST_TERMS and max(sides) <= MOST_OFFSETS


def _is_thin(*sides: int) -> bool:
    return _is_large(*sides) and sum(_MOST_REUSE / side for side in sides) >= 1


def _may_skip(rows: int, depth: int, columns: int) -> bool:
    return _MAY_SKIP and columns >= _FEWEST_SKIPPING and _is_large(rows, depth, columns)
