"""A blocked matrix product (GEMM) whose rows and depth each run over several strided axes, to need no im2col.

A block of the right operand is packed into panels. A few rows of the left one at a time meet all of them, while the
rows and the block that come next are prefetched.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np
from numba.np.numpy_support import carray

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64, DType
from locograd._kernels.cpu.compiler import helper, inlined, table_kernel
from locograd._kernels.cpu.gemm.blocking import GROUP, MOST_OFFSETS, blocking_for
from locograd._kernels.cpu.gemm.calls import DONE, MANY_ZEROS, NOT_FINITE, RECORD, Call, Calls
from locograd._kernels.cpu.gemm.microkernel import (
    BLOCK_ROWS,
    HAS_AVX512,
    SQUARE_BYTES,
    multiply_contiguous_strip,
    multiply_packed_strip,
    multiply_strip,
    transpose_squares,
)
from locograd._kernels.cpu.gemm.samples import count_zeros_and_finite
from locograd._kernels.cpu.native import TableKernel
from locograd._kernels.cpu.simd.intrinsics import (
    address_of,
    advance,
    lanes_of,
    load,
    pointer_of,
    pointer_to,
    store,
    untyped,
)
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, data_address, items_of
from locograd._kernels.cpu.threads.pool import run_tables

_USES_STRIDES = not HAS_AVX512  # whose blocks take twice the time for each offset, and three times as long to compile


def strided_product(left: Array, right: Array, out: Array, *, adds: bool = False) -> None:
    """``out[a, b, c, n]`` becomes, or grows by, the sum of ``left[a, b, c, i, j, k] * right[i, j, k, n]``.

    There may be more axes of rows, like `a`, and more of depth, like `i`.
    The last axis of `out` must be contiguous. So must that of `right`, or else its `k`, with `i` and `j` of length one.
    All three must be aligned, and none empty.
    """
    shape, free = left.shape, out.ndim - 1
    if prod(shape[:free]) > MOST_OFFSETS:
        for part in _parts(shape[:free]):
            strided_product(left[part], right, out[part], adds=adds)
    elif prod(shape[free:]) > MOST_OFFSETS:
        total = out.astype(FLOAT64) if adds else np.zeros(out.shape)
        for part in _parts(shape[free:]):
            strided_product(left[*[slice(None)] * free, *part], right[part], out)
            total += out
        out[...] = total
    else:
        calls = _calls_for(shape, out.shape[-1], left.strides, right.strides, out.strides, out.dtype, adds)
        run_calls(calls, left, out, right)


def _parts(lengths: Shape) -> Iterator[tuple[slice, ...]]:
    """Indices that split the first axis longer than one, so that the parts' offsets fit in a list if they can."""
    axis = next(axis for axis, length in enumerate(lengths) if length > 1)
    step = max(1, lengths[axis] * MOST_OFFSETS // prod(lengths))
    return ((*[slice(None)] * axis, slice(start, start + step)) for start in range(0, lengths[axis], step))


@lru_cache(maxsize=256)
def _calls_for(shape: Shape, columns: int, left: Shape, right: Shape, out: Shape, dtype: DType, adds: bool) -> Calls:
    return Calls.of([Call(blocking_for(shape, columns, left, right, out, dtype), adds=adds)])


def run_calls(calls: Calls, *arrays: Array) -> int:
    """Takes the left operand, the result and the right operand's shards, of which only where they start counts."""
    dtype, length, address, shared, _ = calls
    kernel = _compiled(dtype)
    return run_tables(kernel, shared, arrays) if shared else kernel.call(length, address, id(arrays))


@cache
def _compiled(dtype: DType) -> TableKernel:
    return table_kernel(_run_doubles if dtype == FLOAT64 else _run_singles)


def _run_singles(length: int, table: Any, arrays_id: Any) -> int:
    return _run_calls(carray(untyped(table), length, RECORD), pointer_of(0, np.float32(0)), arrays_id)


def _run_doubles(length: int, table: Any, arrays_id: Any) -> int:
    return _run_calls(carray(untyped(table), length, RECORD), pointer_of(0, np.float64(0)), arrays_id)


@inlined
def _run_calls(records: Array, numbers: Array, arrays_id: Any) -> int:
    ids: Array = items_of(arrays_id)
    left, out = data_address(ids[0]), data_address(ids[1])
    for number in range(len(records)):
        call = records[number]
        zeros, _ = count_zeros_and_finite(left, pointer_to(call.sample, ids), call.n_sample, numbers)
        if call.n_sample and zeros >= call.many_zeros:
            return MANY_ZEROS
        if call.shard >= 0:
            right = data_address(ids[2 + call.shard]) + call.right_start
            following = 0
            if number + 1 < len(records):
                following = data_address(ids[2 + records[number + 1].shard]) + records[number + 1].right_start
            _product(left + call.left_start, right, out + call.out_start, following, call, numbers, ids)
        if count_zeros_and_finite(out, pointer_to(call.checked, ids), call.n_checked, numbers)[1] < call.n_checked:
            return NOT_FINITE
    return DONE


@helper
def _product(left: Any, right: Any, out: Any, following: Any, call: Any, like: Array, integers: Array) -> None:
    """It takes addresses. The shard at `following`, if there is one, is prefetched as if it lay like this one."""
    row_at, places = pointer_to(call.rows, integers), pointer_to(call.places, integers)
    step_at, right_at = pointer_to(call.steps, integers), pointer_to(call.right_steps, integers)
    left_hints, right_hints = pointer_to(call.left_hints, integers), pointer_to(call.right_hints, integers)
    packed_rows, packed_steps = pointer_to(call.packed_rows, integers), pointer_to(call.packed_steps, integers)
    edge_rows, adds = pointer_to(call.edge_rows, integers), call.adds != 0
    all_columns, column_step, widest, apart = call.all_columns, call.column_step, call.widest, call.apart
    scratch, width = np.empty(call.scratch_bytes, np.uint8), lanes_of(like)
    size, all_rows, all_depth = VECTOR_BYTES // width, call.n_places, call.n_steps
    panels = (address_of(scratch) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    transposed = panels + widest // width * apart
    edge = transposed + GROUP // width * apart
    # Fetching is spread evenly over the blocks, for a burst would hold them up.
    left_pace = call.n_left_hints * BLOCK_ROWS * width // (min(GROUP, all_rows) * widest) + 1
    right_pace = call.n_right_hints * BLOCK_ROWS * width // (all_rows * widest) + 1

    column = level = 0
    while column < all_columns:
        columns, depth = min(widest, all_columns - column), min(call.deepest, all_depth - level)
        count, corner, adding = (columns + width - 1) // width, out + column * size, adds or level > 0
        block = right + column * column_step
        pack(pointer_to(panels, like), apart, block, advance(right_at, level), depth, columns, column_step)
        next_column, next_level = (column, level + depth) if level + depth < all_depth else (column + widest, 0)
        next_block = (
            right + next_column * column_step + right_at[next_level] if next_column < all_columns else following
        )
        right_hinted = 0 if next_block else call.n_right_hints
        for row in range(0, all_rows, GROUP):
            height = min(GROUP, all_rows - row)
            next_rows = row_at[row + GROUP] + step_at[level] if row + GROUP < all_rows else step_at[next_level]
            base, offsets, along, left_hinted = left, advance(row_at, row), advance(step_at, level), 0
            if call.is_transposed:
                pack(pointer_to(transposed, like), apart, base + offsets[0], along, depth, height, size)
                base, offsets, along = transposed, packed_rows, packed_steps
            for first in range(0, height, BLOCK_ROWS):
                sources, own_places = (base, advance(offsets, first)), advance(places, row + first)
                left_share = min(left_pace, (call.n_left_hints - left_hinted) // count)
                right_share = min(right_pace, (call.n_right_hints - right_hinted) // count)
                hints = (
                    (left + next_rows, advance(left_hints, left_hinted), left_share),
                    (next_block, advance(right_hints, right_hinted), right_share),
                )
                left_hinted, right_hinted = left_hinted + left_share * count, right_hinted + right_share * count
                # What overhangs `out` is made in the edge rows, and copied.
                whole = columns // width if first + BLOCK_ROWS <= height else 0
                for start, stop, targets, is_inside in (
                    (0, whole, (corner, own_places), True),
                    (whole, count, (edge, edge_rows), False),
                ):
                    if start < stop:
                        some = pointer_to(panels + start * apart, like), apart, stop - start
                        grows = adding and is_inside
                        if _USES_STRIDES and call.is_transposed:
                            multiply_packed_strip(sources, (along, depth), some, targets, grows, hints)
                        elif _USES_STRIDES and call.is_contiguous:
                            multiply_contiguous_strip(sources, (along, depth), some, targets, grows, hints)
                        else:
                            multiply_strip(sources, (along, depth), some, targets, grows, hints)
                for r in range(min(BLOCK_ROWS, height - first) if whole < count else 0):
                    made = pointer_to(edge + edge_rows[r], like)
                    place = advance(pointer_to(corner + own_places[r], like), whole * width)
                    for i in range(columns - whole * width):
                        place[i] = place[i] + made[i] if adding else made[i]
        column, level = next_column, next_level
    scratch[0] = 0  # numba would free it after its last mention


@helper
def pack(panels: Array, apart: int, base: Any, rows: Array, depth: int, columns: int, step: int) -> None:
    """Copy into panels the columns, `step` bytes apart, of the rows at offsets from `base`. Zeros pad the last."""
    width = lanes_of(panels)
    size = VECTOR_BYTES // width
    side, apart, step = SQUARE_BYTES // size, apart // size, step // size
    full, packed = columns // width, depth
    if step == 1:
        for k in range(depth):
            source_row = pointer_to(base + rows[k], panels)
            for number in range(full):
                store(panels, number * apart + k * width, load(source_row, number * width))
    else:
        packed, source = depth // side * side, pointer_to(base + rows[0], panels)
        for n in range(0, full * width, 2 * side):
            panel = advance(panels, n // width * apart + n % width)
            for k in range(0, packed, side):
                transpose_squares(advance(panel, k * width), advance(source, n * step + k), step)
    for first in range(0, columns, width):
        for k in range(packed if first < full * width else 0, depth):
            source_row, place = pointer_to(base + rows[k], panels), advance(panels, first // width * apart + k * width)
            for n in range(width):
                place[n] = source_row[(first + n) * step] if first + n < columns else 0
