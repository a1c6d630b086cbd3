"""A blocked matrix product (GEMM) whose rows and depth each run over three strided axes, to need no im2col.

A block of the right operand is packed into panels. A few rows of the left one at a time meet all of them, while the
rows and the block that come next are prefetched.
"""

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import Any

import numba
import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64, DType
from locograd._kernels.cpu.compiler import helper, jit
from locograd._kernels.cpu.gemm.blocking import GROUP, MOST_OFFSETS, Blocking, blocking_for
from locograd._kernels.cpu.gemm.microkernel import BLOCK_ROWS, SQUARE_BYTES, multiply_strip, transpose_squares
from locograd._kernels.cpu.simd.intrinsics import address_of, advance, lanes_of, load, pointer, pointer_to, store
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, data_address


def strided_product(left: Array, right: Array, out: Array, *, adds: bool = False) -> None:
    """``out[a, b, c, n]`` becomes, or grows by, the sum of ``left[a, b, c, i, j, k] * right[i, j, k, n]``.

    The last axis of `out` must be contiguous. So must that of `right`, or else its `k`, with `i` and `j` of length one.
    All three must be aligned, and none empty.
    """
    shape = left.shape
    if prod(shape[:3]) > MOST_OFFSETS:
        for part in _parts(shape[:3]):
            strided_product(left[part], right, out[part], adds=adds)
    elif prod(shape[3:]) > MOST_OFFSETS:
        total = out.astype(FLOAT64) if adds else np.zeros(out.shape)
        for part in _parts(shape[3:]):
            strided_product(left[:, :, :, *part], right[part], out)
            total += out
        out[...] = total
    else:
        blocking = blocking_for(shape, out.shape[3], left.strides, right.strides, out.strides, out.dtype)
        run_product(blocking, left, right, out, adds)


def _parts(lengths: Shape) -> Iterator[tuple[slice, ...]]:
    """Indices that split the first axis longer than one, so that the parts' offsets fit in a list if they can."""
    axis = next(axis for axis in range(3) if lengths[axis] > 1)
    step = max(1, lengths[axis] * MOST_OFFSETS // prod(lengths))
    return ((*[slice(None)] * axis, slice(start, start + step)) for start in range(0, lengths[axis], step))


def run_product(blocking: Blocking, left: Array, right: Array, out: Array, adds: bool = False) -> None:
    """Run a planned product. Of the arrays, only where they start counts."""
    _entry_point(out.dtype)(id(left), id(right), id(out), adds, blocking)


@cache
def _entry_point(dtype: DType) -> Any:
    """Past numba's dispatcher, which takes as long as a small product to find the type of a `Blocking`."""
    kind = numba.typeof(blocking_for((1,) * 6, 1, (0,) * 6, (0,) * 4, (0,) * 4, dtype))
    return jit(_product).compile((*[numba.int64] * 3, numba.boolean, kind))  # type: ignore[attr-defined]


def _product(left_id: Any, right_id: Any, out_id: Any, adds: bool, blocking: Blocking) -> None:
    like, rows, places, steps = pointer(blocking.like), blocking.rows, blocking.places, blocking.steps
    left_hints, right_hints, apart = blocking.left_hints, blocking.right_hints, blocking.apart
    all_columns, column_step, widest = blocking.all_columns, blocking.column_step, blocking.widest
    left, right, out = data_address(left_id), data_address(right_id), data_address(out_id)
    scratch, width = np.empty(blocking.scratch_bytes, np.uint8), lanes_of(like)
    size, all_rows, all_depth = VECTOR_BYTES // width, len(places), len(steps)
    panels = (address_of(scratch) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    transposed = panels + widest // width * apart
    edge = transposed + GROUP // width * apart
    row_at, step_at, right_at = pointer(rows), pointer(steps), pointer(blocking.right_steps)
    # Fetching is spread evenly over the blocks, for a burst would hold them up.
    left_pace = len(left_hints) * BLOCK_ROWS * width // (min(GROUP, all_rows) * widest) + 1
    right_pace = len(right_hints) * BLOCK_ROWS * width // (all_rows * widest) + 1

    column = level = 0
    while column < all_columns:
        columns, depth = min(widest, all_columns - column), min(blocking.deepest, all_depth - level)
        count, corner, adding = (columns + width - 1) // width, out + column * size, adds or level > 0
        block = right + column * column_step
        pack(pointer_to(panels, like), apart, block, advance(right_at, level), depth, columns, column_step)
        next_column, next_level = (column, level + depth) if level + depth < all_depth else (column + widest, 0)
        next_block = right + next_column * column_step + right_at[next_level]
        right_hinted = 0 if next_column < all_columns else len(right_hints)
        for row in range(0, all_rows, GROUP):
            height = min(GROUP, all_rows - row)
            next_rows = row_at[row + GROUP] + step_at[level] if row + GROUP < all_rows else step_at[next_level]
            base, offsets, along, left_hinted = left, advance(row_at, row), advance(step_at, level), 0
            if blocking.is_transposed:
                pack(pointer_to(transposed, like), apart, base + offsets[0], along, depth, height, size)
                base, offsets, along = transposed, pointer(blocking.packed_rows), pointer(blocking.packed_steps)
            for first in range(0, height, BLOCK_ROWS):
                sources, own_places = (base, advance(offsets, first)), advance(pointer(places), row + first)
                left_share = min(left_pace, (len(left_hints) - left_hinted) // count)
                right_share = min(right_pace, (len(right_hints) - right_hinted) // count)
                hints = (
                    (left + next_rows, advance(pointer(left_hints), left_hinted), left_share),
                    (next_block, advance(pointer(right_hints), right_hinted), right_share),
                )
                left_hinted, right_hinted = left_hinted + left_share * count, right_hinted + right_share * count
                # What overhangs `out` is made in the edge rows, and copied.
                whole = columns // width if first + BLOCK_ROWS <= height else 0
                for start, stop, targets, is_inside in (
                    (0, whole, (corner, own_places), True),
                    (whole, count, (edge, pointer(blocking.edge_rows)), False),
                ):
                    if start < stop:
                        some = pointer_to(panels + start * apart, like), apart, stop - start
                        multiply_strip(sources, (along, depth), some, targets, adding and is_inside, hints)
                for r in range(min(BLOCK_ROWS, height - first) if whole < count else 0):
                    made = pointer_to(edge + pointer(blocking.edge_rows)[r], like)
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
