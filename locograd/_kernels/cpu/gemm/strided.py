"""A matrix product whose rows and depth each run over three strided axes, so that windows need no unfolding.

A block of the right operand is packed into panels. A few rows of the left one at a time meet all of them, while the
rows and the block that come next are fetched from memory.
"""

from collections.abc import Callable, Iterator
from functools import cache
from math import prod

import numba
import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64, DType
from locograd._kernels.cpu.compiler import jit
from locograd._kernels.cpu.fused.loops import DATA_FIELD
from locograd._kernels.cpu.gemm.blocking import GROUP, MOST_OFFSETS, Route, route_for
from locograd._kernels.cpu.gemm.microkernel import BLOCK_ROWS, SQUARE_BYTES, multiply_strip, turn_squares
from locograd._kernels.cpu.gemm.small import helper
from locograd._kernels.cpu.simd.intrinsics import (
    VECTOR_BYTES,
    address_of,
    lanes_of,
    load,
    pointer,
    pointer_to,
    shifted,
    store,
)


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
        route = route_for(shape, out.shape[3], left.strides, right.strides, out.strides, out.dtype)
        follow(route, left, right, out, adds)


def _parts(lengths: Shape) -> Iterator[tuple[slice, ...]]:
    """Indices that cut the first axis that can be cut, so that the parts' offsets fit in a list if they can."""
    axis = next(axis for axis in range(3) if lengths[axis] > 1)
    step = max(1, lengths[axis] * MOST_OFFSETS // prod(lengths))
    return ((*[slice(None)] * axis, slice(start, start + step)) for start in range(0, lengths[axis], step))


def follow(route: Route, left: Array, right: Array, out: Array, adds: bool = False) -> None:
    """Of the arrays, only where they start counts."""
    _compiled(out.dtype)(id(left), id(right), id(out), adds, *route)


@cache
def _compiled(dtype: DType) -> Callable[..., None]:
    number, whole = numba.from_dtype(dtype), numba.int64
    route = (number[::1], *[whole[::1]] * 9, *[whole] * 5, numba.boolean, whole)
    return jit(_product, numba.void(whole, whole, whole, numba.boolean, *route))


def _product(
    left_id: int,
    right_id: int,
    out_id: int,
    adds: bool,
    like: Array,
    rows: Array,
    places: Array,
    steps: Array,
    lines: Array,
    left_hints: Array,
    right_hints: Array,
    packed_rows: Array,
    packed_steps: Array,
    spare_rows: Array,
    all_columns: int,
    column_step: int,
    widest: int,
    deepest: int,
    apart: int,
    is_turned: bool,
    room_bytes: int,
) -> None:
    left, right, out = _start_of(left_id, rows), _start_of(right_id, rows), _start_of(out_id, rows)
    room, width = np.empty(room_bytes, np.uint8), lanes_of(pointer(like))
    size, all_rows, all_depth = VECTOR_BYTES // width, len(places), len(steps)
    panels = (address_of(room) + VECTOR_BYTES - 1) & -VECTOR_BYTES
    turned = panels + widest // width * apart
    spare = turned + GROUP // width * apart
    row_at, step_at, line_at = pointer(rows), pointer(steps), pointer(lines)
    # Fetching is spread evenly over the blocks, for a burst would hold them up.
    left_pace = len(left_hints) * BLOCK_ROWS * width // (min(GROUP, all_rows) * widest) + 1
    right_pace = len(right_hints) * BLOCK_ROWS * width // (all_rows * widest) + 1

    column = level = 0
    while column < all_columns:
        columns, depth, adding = min(widest, all_columns - column), min(deepest, all_depth - level), adds or level > 0
        count, corner = (columns + width - 1) // width, out + column * size
        block = right + column * column_step
        _pack(pointer_to(panels, like), apart, block, shifted(line_at, level), depth, columns, column_step)
        next_column, next_level = (column, level + depth) if level + depth < all_depth else (column + widest, 0)
        next_block = right + next_column * column_step + line_at[next_level]
        right_hinted = 0 if next_column < all_columns else len(right_hints)
        for row in range(0, all_rows, GROUP):
            height = min(GROUP, all_rows - row)
            next_rows = row_at[row + GROUP] + step_at[level] if row + GROUP < all_rows else step_at[next_level]
            base, offsets, along, left_hinted = left, shifted(row_at, row), shifted(step_at, level), 0
            if is_turned:
                _pack(pointer_to(turned, like), apart, base + offsets[0], along, depth, height, size)
                base, offsets, along = turned, pointer(packed_rows), pointer(packed_steps)
            for first in range(0, height, BLOCK_ROWS):
                sources, own_places = (base, shifted(offsets, first)), shifted(pointer(places), row + first)
                left_share = min(left_pace, (len(left_hints) - left_hinted) // count)
                right_share = min(right_pace, (len(right_hints) - right_hinted) // count)
                hints = (
                    (left + next_rows, shifted(pointer(left_hints), left_hinted), left_share),
                    (next_block, shifted(pointer(right_hints), right_hinted), right_share),
                )
                left_hinted, right_hinted = left_hinted + left_share * count, right_hinted + right_share * count
                # What overhangs `out` is made in the spare rows, and copied.
                whole = columns // width if first + BLOCK_ROWS <= height else 0
                for start, stop, targets, is_inside in (
                    (0, whole, (corner, own_places), True),
                    (whole, count, (spare, pointer(spare_rows)), False),
                ):
                    if start < stop:
                        some = pointer_to(panels + start * apart, like), apart, stop - start
                        multiply_strip(sources, (along, depth), some, targets, adding and is_inside, hints)
                for r in range(min(BLOCK_ROWS, height - first) if whole < count else 0):
                    made = pointer_to(spare + pointer(spare_rows)[r], like)
                    place = shifted(pointer_to(corner + own_places[r], like), whole * width)
                    for i in range(columns - whole * width):
                        place[i] = place[i] + made[i] if adding else made[i]
        column, level = next_column, next_level
    room[0] = 0  # numba would free it after its last mention


@helper
def _start_of(identity: int, wholes: Array) -> int:
    start: int = pointer_to(identity + DATA_FIELD, wholes)[0]
    return start


@helper
def _pack(panels: Array, apart: int, base: int, lines: Array, depth: int, columns: int, step: int) -> None:
    """Deals out the columns, `step` bytes apart, of the lines at offsets from `base`. Zeros fill the last panel."""
    width = lanes_of(panels)
    size = VECTOR_BYTES // width
    side, apart, step = SQUARE_BYTES // size, apart // size, step // size
    full, packed = columns // width, depth
    if step == 1:
        for k in range(depth):
            line = pointer_to(base + lines[k], panels)
            for number in range(full):
                store(panels, number * apart + k * width, load(line, number * width))
    else:
        packed, source = depth // side * side, pointer_to(base + lines[0], panels)
        for n in range(0, full * width, 2 * side):
            panel = shifted(panels, n // width * apart + n % width)
            for k in range(0, packed, side):
                turn_squares(shifted(panel, k * width), shifted(source, n * step + k), step)
    for first in range(0, columns, width):
        for k in range(packed if first < full * width else 0, depth):
            line, place = pointer_to(base + lines[k], panels), shifted(panels, first // width * apart + k * width)
            for n in range(width):
                place[n] = line[(first + n) * step] if first + n < columns else 0
