"""Runs the matrix products that BLAS is slow at.

Those are thin ones, where it waits for memory while it clears the result and packs, and those whose left operand is
mostly zeros, and those in bfloat16, which it lacks. A gathered weight is read in its shards.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from math import ceil, prod
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape, even_sizes
from locograd._base.dtypes import FLOAT32, DType, accumulator, bfloat16
from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.gemm import skipping
from locograd._kernels.cpu.gemm.blocking import Operand, blocking_for
from locograd._kernels.cpu.gemm.calls import MANY_ZEROS, NOT_FINITE, Call, tabulate
from locograd._kernels.cpu.gemm.driver import run_calls
from locograd._kernels.cpu.gemm.microkernel import BLOCK_ROWS, HAS_AVX512, HAS_BFLOAT16
from locograd._kernels.cpu.gemm.samples import exponent_bits, first_row_and_column, spread_over
from locograd._kernels.cpu.simd.values import VECTOR_BYTES
from locograd._kernels.cpu.threads.pool import Tables, run_functions
from locograd._kernels.gathered import Gathered
from locograd._ops.linalg.contract import Contract, HalfContract, MatmulLayout
from locograd._ops.linalg.matrices import of_finite_operands

_FEWEST_TERMS = 1 << 18
_DEEPEST = 1 << 14  # a longer sum is formed in float64
_FEWEST_SHARED_TERMS = 1 << 20  # for each thread
_SHORTEST_SIDE = 8
# Terms for each number of the three matrices, up to which this beats OpenBLAS. Other processors have not been timed.
_MOST_REUSE = 256 if "+avx2" in FEATURES else 0
_MAY_SKIP = "+avx2" in FEATURES and not HAS_AVX512
_FEWEST_SKIPPING = 256  # columns, which share the cost of listing the left operand's numbers
_THINNEST_SHARD = 128


class _Product(NamedTuple):
    """For each thread, a call for each shard of the right operand, in either kernel."""

    dense: Tables  # they only look for zeros, unless it is thin
    is_thin: bool
    in_stages: bool  # whether sums are stored before they are rounded
    skipping: list[list[Call]]
    stored: Shape  # of the result
    rows: int
    back: tuple[int, ...] | None  # the transpose from that


class _Part(NamedTuple):
    """What one shard of the right operand adds to the product."""

    left: Operand
    depth: int
    right: Operand
    shard: int = 0
    level: int = 0  # its first term
    column: int = 0  # its first

    @property
    def sides(self) -> tuple[int, int, int]:
        return self.left.length, self.depth, self.right.length


_Layout: TypeAlias = tuple[Shape, Shape, Shape]  # of a shard: its first index, its shape and its strides
_Layouts: TypeAlias = tuple[_Layout, ...]
_Block: TypeAlias = tuple[range, range]  # rows and columns of the result


def contract(
    op: Contract, xp: Namespace, a: Array, b: Array, threads: int = 1, otherwise: Callable[..., Array] | None = None
) -> Array:
    """Either operand may be a `Gathered`. `otherwise` takes the place of the op's `forward`."""
    layout, dtype = op.layout, op.dtype if isinstance(op, HalfContract) else a.dtype
    left, right = (b, a) if layout.swap else (a, b)
    if type(left) is Gathered:
        left = left[...]
    result = None
    if type(right) is Gathered:
        result = _multiply(layout, threads, dtype, xp, left, right.layouts, *right.shards)
        right = right[...] if result is None else right
    if result is None:
        result = _multiply(layout, threads, dtype, xp, left, (((), right.shape, right.strides),), right)
    return (otherwise or op.forward)(xp, a[...], b[...]) if result is None else result


def _multiply(
    layout: MatmulLayout, threads: int, dtype: DType, xp: Namespace, left: Array, layouts: _Layouts, *shards: Array
) -> Array:
    """None if the shards must be joined, or the op's own `forward` is to do it."""
    if not (product := _product_for(layout, threads, dtype, left.dtype, left.shape, left.strides, layouts)):
        return None
    dense, is_thin, in_stages, sparse, stored, rows, back = product
    result = xp.empty(stored, dtype) if is_thin else left  # which a mere sample does not write to
    ending = run_calls(dense, left, xp.empty(stored, FLOAT32) if in_stages else result, result, *shards)
    if ending == MANY_ZEROS:
        result = result if is_thin else xp.empty(stored, dtype)
        first, *others = each = [partial(_skip_zeros, calls, left, shards, result) for calls in sparse]
        if not (all(run_functions(each)) if others else first()):
            return None
        if any(layout.gradients) and not of_finite_operands(xp, result.reshape(rows, -1)):
            return None
    elif ending == NOT_FINITE or not is_thin:
        return None
    return result.transpose(back) if back else result


def _skip_zeros(calls: Sequence[Call], left: Array, shards: Sequence[Array], result: Array) -> bool:
    return all(skipping.run_skipping(call, left, shards[call.shard], result) for call in calls)


@lru_cache(maxsize=256)
def _product_for(
    layout: MatmulLayout, threads: int, result: DType, dtype: DType, left: Shape, strides: Shape, shards: _Layouts
) -> _Product | None:
    if not (parts := _parts_for(layout, dtype, left, strides, shards)):
        return None
    stored = (*(left[axis] for axis in layout.left_axes[: len(left) - layout.summed]), *_columns_of(layout, shards))
    rows, is_half = parts[0].left.length, dtype == bfloat16
    depth, columns = prod(left) // rows, prod(stored) // rows
    # Unless the whole product is thin too, BLAS makes up for the joining.
    is_thin = is_half or (all(_is_thin(*part.sides) for part in parts) and _is_thin(rows, depth, columns))
    may_skip = not is_half and all(_may_skip(*part.sides) for part in parts)
    if not (is_thin or may_skip):
        return None
    dense, sparse, in_stages = [], [], False
    for block in _blocks_for(rows, depth, columns, threads, dtype):
        own = [(part, call) for part in parts if (call := _call_for(part, block, columns, dtype))]
        calls = [call._replace(rounds=result == bfloat16 and part.level + part.depth == depth) for part, call in own]
        in_stages |= result == bfloat16 and any(call.blocking.deepest * 2 < depth for call in calls)
        sparse.append([call._replace(blocking=skipping.for_skipping(call.blocking)) for call in calls if may_skip])
        dense.append(calls := calls if is_thin else [calls[0]._replace(shard=-1)])
        if may_skip:
            sample = spread_over(left, strides, dtype)
            calls[0] = calls[0]._replace(sample=sample, many_zeros=ceil(skipping.FEWEST_ZEROS * len(sample)))
        if is_thin and any(layout.gradients):
            checked = first_row_and_column(*block, columns, result)
            calls[-1] = calls[-1]._replace(checked=checked, exponent=exponent_bits(result))
    back = layout.output_axes if list(layout.output_axes) != sorted(layout.output_axes) else None
    return _Product(tabulate(*(dense if is_thin else dense[:1])), is_thin, in_stages, sparse, stored, rows, back)


def _blocks_for(rows: int, depth: int, columns: int, threads: int, dtype: DType) -> list[_Block]:
    """One for each thread. Each reads all of the operands that it meets, so they are as square as can be."""
    threads = max(1, min(threads, rows * depth * columns // _FEWEST_SHARED_TERMS))
    counts = [count for count in range(threads, 0, -1) if threads % count == 0]
    down = min(counts, key=lambda count: rows / count + columns * count / threads)
    across = _spans(columns, threads // down, VECTOR_BYTES // accumulator(dtype).itemsize)
    return [(some, others) for some in _spans(rows, down, BLOCK_ROWS) for others in across]


def _spans(length: int, parts: int, unit: int) -> list[range]:
    edges = accumulate(even_sizes(-(-length // unit), parts), initial=0)
    return [range(start * unit, min(stop * unit, length)) for start, stop in pairwise(edges)]


def _call_for(part: _Part, block: _Block, pitch: int, dtype: DType) -> Call | None:
    """None if the part has none of the block's columns. `pitch` is the length of the result's rows."""
    left, right, (rows, columns) = part.left, part.right, block
    first, stop = max(columns.start, part.column), min(columns.stop, part.column + right.length)
    if first >= stop:
        return None
    blocking = blocking_for(left._replace(length=len(rows)), part.depth, right._replace(length=stop - first), dtype)
    starts = rows.start * left.stride + part.level * left.depth_stride, (first - part.column) * right.stride
    return Call(blocking, part.shard, part.level > 0, *starts, rows.start * pitch + first, pitch)


def _columns_of(layout: MatmulLayout, shards: Sequence[_Layout]) -> Shape:
    axes = layout.right_axes[layout.summed :]
    return tuple(max((corner[axis] if corner else 0) + shape[axis] for corner, shape, _ in shards) for axis in axes)


def _parts_for(
    layout: MatmulLayout, dtype: DType, left: Shape, strides: Shape, shards: Sequence[_Layout]
) -> list[_Part]:
    """No parts if BLAS is to do it. Each shard of a matrix gives some of the result's columns, or some terms of all."""
    shapes = [shape for _, shape, _ in shards]
    if layout.batch:
        return []
    if len(shards) == 1:
        return [part] if (part := _part_for(layout, dtype, left, strides, *shards[0][1:])) else []
    if len(shapes[0]) != 2 or layout.summed != 1 or min(map(min, shapes)) < _THINNEST_SHARD:
        return []
    summed, (depth_axis, column_axis), parts = layout.left_axes[-1], layout.right_axes, []
    for number, (corner, shape, steps) in sorted(enumerate(shards), key=itemgetter(1)):
        terms = (*left[:summed], shape[depth_axis], *left[summed + 1 :])
        if not (part := _part_for(layout, dtype, terms, strides, shape, steps)):
            return []
        parts.append(part._replace(shard=number, level=corner[depth_axis], column=corner[column_axis]))
    return parts


def _part_for(
    layout: MatmulLayout, dtype: DType, left: Shape, left_strides: Shape, right: Shape, right_strides: Shape
) -> _Part | None:
    size = dtype.itemsize
    left_axes = [(left[axis], left_strides[axis]) for axis in layout.left_axes]
    right_axes = [(right[axis], right_strides[axis]) for axis in layout.right_axes]
    free = len(left) - layout.summed
    sides = (left_axes[:free], left_axes[free:], right_axes[: layout.summed], right_axes[layout.summed :])
    rows, depth, _, columns = (prod(length for length, _ in side) for side in sides)
    strides = [stride for side in sides if (stride := _stride_of(side)) is not None and stride % size == 0]
    if dtype == bfloat16:
        pays = HAS_BFLOAT16 and depth % 2 == 0 and _is_large(rows, depth, columns)
    else:
        pays = _is_thin(rows, depth, columns) or _may_skip(rows, depth, columns)
    if not pays or len(strides) < len(sides) or size not in strides[:2] or size not in strides[2:]:
        return None
    row, step, right_step, column = strides
    return _Part(Operand(rows, row, step), depth, Operand(columns, column, right_step))


def _stride_of(axes: list[tuple[int, int]]) -> int | None:
    """Of these lengths and strides as one axis, if they make one."""
    axes = [(length, stride) for length, stride in axes if length > 1]
    is_even = all(outer == length * inner for (_, outer), (length, inner) in pairwise(axes))
    return axes[-1][1] if axes and is_even else None


def _is_large(*sides: int) -> bool:
    return min(sides) >= _SHORTEST_SIDE and prod(sides) >= _FEWEST_TERMS and sides[1] <= _DEEPEST


def _is_thin(*sides: int) -> bool:
    return _is_large(*sides) and sum(_MOST_REUSE / side for side in sides) >= 1


def _may_skip(rows: int, depth: int, columns: int) -> bool:
    return _MAY_SKIP and columns >= _FEWEST_SKIPPING and min(rows, depth) >= 32 and _is_large(rows, depth, columns)
