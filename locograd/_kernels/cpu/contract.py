"""Runs the matrix products that BLAS is slow at.

Those are thin ones, where it waits for memory while it clears the result and packs, and those whose left operand is
mostly zeros. A gathered weight is read in its shards.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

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
_MOST_REUSE = 256 if "+avx2" in FEATURES else 0
_MAY_SKIP = "+avx2" in FEATURES and not HAS_AVX512
_FEWEST_SKIPPING = 256  # columns, which share the cost of listing the left operand's numbers
_THINNEST_SHARD = 128


class _Launch(NamedTuple):
    blocking: Blocking | None  # if it is thin
    skipping: Blocking | None  # if zeros may be skipped
    stored: Shape  # of the result
    rows: int


class _Part(NamedTuple):
    """One call of a kernel, for one shard of the right operand."""

    launch: _Launch
    left: tuple[slice, ...]  # the terms that the shard meets
    shard: int
    result: tuple[Any, ...]  # the columns from the shard's first on
    adds: bool


class _Product(NamedTuple):
    """Its calls, and which kernels can make all of them."""

    parts: list[_Part]
    is_thin: bool
    may_skip: bool
    stored: Shape  # of the result


_Layout: TypeAlias = tuple[Shape, Shape, Shape]  # of a shard: its first index, its shape and its strides


def contract(op: Contract, xp: Namespace, a: Array | Gathered, b: Array | Gathered) -> Array:
    left, right = (b, a) if op.layout.swap else (a, b)
    left = left[...]
    result = _multiply(op, xp, left, right.shards) if isinstance(right, Gathered) else None
    if result is None:
        result = _multiply(op, xp, left, [((0,) * len(right.shape), right[...])])
    return op.forward(xp, a[...], b[...]) if result is None else result


def _multiply(op: Contract, xp: Namespace, left: Array, shards: Sequence[tuple[Shape, Array]]) -> Array | None:
    """None if the shards must be joined, or the op's own `forward` is to do it."""
    layouts = tuple([(corner, shard.shape, shard.strides) for corner, shard in shards])
    if not (product := _product_for(op, left.dtype, left.shape, left.strides, layouts)):
        return None
    skips = product.may_skip and skipping.has_many_zeros(left)
    if not (skips or product.is_thin):
        return None
    result = xp.empty(product.stored, left.dtype)
    for launch, terms, number, columns, adds in product.parts:
        blocking = launch.skipping if skips else launch.blocking
        assert blocking
        operands = (blocking, left[terms], shards[number][1], result[columns], adds)
        if not skips:
            run_product(*operands)
        elif not skipping.run_skipping(*operands):
            return None
    if any(op.gradients) and not of_finite_operands(xp, result.reshape(product.parts[0].launch.rows, -1)):
        return None
    return result.transpose(op.layout.output_axes)


@lru_cache(maxsize=256)
def _product_for(
    op: Contract, dtype: DType, left: Shape, strides: Shape, shards: tuple[_Layout, ...]
) -> _Product | None:
    """Each shard of a matrix gives some of the result's columns, or some terms of all."""
    layout = op.layout
    if len(shards) == 1:
        if not (launch := _launch_for(op, dtype, left, strides, *shards[0][1:])):
            return None
        whole = _Part(launch, (), 0, (...,), False)
        return _Product([whole], bool(launch.blocking), bool(launch.skipping), launch.stored)
    shapes = [shape for _, shape, _ in shards]
    if len(shapes[0]) != 2 or layout.summed != 1 or layout.batch or min(map(min, shapes)) < _THINNEST_SHARD:
        return None
    summed, (depth_axis, column_axis) = layout.left_axes[-1], layout.right_axes
    columns = max(corner[column_axis] + shape[column_axis] for corner, shape, _ in shards)
    parts = []
    for number, (corner, shape, steps) in sorted(enumerate(shards), key=itemgetter(1)):
        start, depth = corner[depth_axis], shape[depth_axis]
        launch = _launch_for(op, dtype, (*left[:summed], depth, *left[summed + 1 :]), strides, shape, steps, columns)
        if launch is None:
            return None
        terms = (*[slice(None)] * summed, slice(start, start + depth))
        parts.append(_Part(launch, terms, number, (..., slice(corner[column_axis], None)), start > 0))
    stored = (*(left[axis] for axis in layout.left_axes[:-1]), columns)
    # Unless the whole product is thin too, BLAS makes up for the joining.
    is_thin = all(part.launch.blocking for part in parts) and _is_thin(parts[0].launch.rows, left[summed], columns)
    return _Product(parts, is_thin, all(part.launch.skipping for part in parts), stored)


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
