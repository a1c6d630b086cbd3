"""A matrix product that skips the zeros of its left operand, such as a ReLU leaves in activations and gradients.

For each block of the depth, the other numbers of each row are listed. A row then meets a narrow block of the right
operand, which stays in L1.
"""

from functools import cache
from typing import Any

import numba
import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cpu.compiler import entry_point, helper
from locograd._kernels.cpu.gemm.blocking import Blocking, blocking_for, even_share, hints_for
from locograd._kernels.cpu.gemm.calls import Call
from locograd._kernels.cpu.gemm.strided import pack
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.intrinsics import (
    address_of,
    advance,
    lanes_of,
    load,
    pointer,
    pointer_to,
    prefetch,
    splat,
    store,
)
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, data_address

_DEEPEST = 128  # of a block
_PANELS = 4  # of a block, each one vector wide
_APART = (_DEEPEST + 1) * VECTOR_BYTES
_MOST_ROWS = 1024  # that are listed at a time
_ROWS_AHEAD = 3  # whose results are prefetched
FEWEST_ZEROS = 0.45  # the share at which it is as fast as BLAS, or a little faster


def for_skipping(blocking: Blocking) -> Blocking:
    """Of the blocking of `strided`, it keeps the tables of offsets."""
    deepest = even_share(len(blocking.steps), _DEEPEST, 1)
    columns = np.arange(_PANELS * VECTOR_BYTES // blocking.like.itemsize) * blocking.column_step
    return blocking._replace(deepest=deepest, right_hints=hints_for(columns, blocking.right_steps[:deepest]))


def run_skipping(call: Call, left: Array, right: Array, out: Array) -> bool:
    """Returns False, with `out` spoiled, if `right` is not finite: then the zeros count."""
    starts = call.left_start, call.right_start, call.out_start
    return bool(_compiled(out.dtype)(id(left), id(right), id(out), *starts, call.adds, call.blocking))


@cache
def _compiled(dtype: DType) -> Any:
    kind = numba.typeof(blocking_for((1,) * 6, 1, (0,) * 6, (0,) * 4, (0,) * 4, dtype))
    return entry_point(_product, [*[numba.int64] * 6, numba.boolean, kind])


def _product(
    left_id: Any,
    right_id: Any,
    out_id: Any,
    left_start: int,
    right_start: int,
    out_start: int,
    adds: bool,
    blocking: Blocking,
) -> bool:
    like, hints, column_step = pointer(blocking.like), blocking.right_hints, blocking.column_step
    left, right, out = (
        data_address(left_id) + left_start,
        data_address(right_id) + right_start,
        data_address(out_id) + out_start,
    )
    all_rows, all_depth, all_columns = len(blocking.places), len(blocking.steps), blocking.all_columns
    width = lanes_of(like)
    size, most = VECTOR_BYTES // width, min(all_rows, _MOST_ROWS)
    scratch = np.zeros(_PANELS * (_APART + VECTOR_BYTES) + VECTOR_BYTES, np.uint8)
    listed = np.empty((most * _DEEPEST + 1) * (size + 2), np.uint8)
    counts = np.empty(most + 1, np.int64)
    panels = pointer_to((address_of(scratch) + VECTOR_BYTES - 1) & -VECTOR_BYTES, like)
    apart = _APART // size
    edge = advance(panels, _PANELS * apart)
    values = pointer_to(address_of(listed), like)
    offsets = pointer_to(address_of(listed) + (most * _DEEPEST + 1) * size, pointer(np.empty(0, np.uint16)))
    ends, hint_at, places = pointer(counts), pointer(hints), pointer(blocking.places)
    zero, is_finite = splat(like, 0), True

    for top in range(0, all_rows, most):
        height = min(most, all_rows - top)
        pace = len(hints) // height + 1
        for level in range(0, all_depth, blocking.deepest):
            depth, adding = min(blocking.deepest, all_depth - level), adds or level > 0
            _list_terms(blocking, left, top, height, level, depth, panels, values, offsets, ends)
            right_at = advance(pointer(blocking.right_steps), level)
            for column in range(0, all_columns, _PANELS * width):
                columns, block = min(_PANELS * width, all_columns - column), right + column * column_step
                pack(panels, _APART, block, right_at, depth, columns, column_step)
                is_finite = is_finite and _are_finite(panels, apart, depth, edge)
                following, corner = block + columns * column_step + right_at[0], out + column * size
                term = hinted = 0
                for row in range(height):
                    for hint in range(hinted, min(hinted + pace, len(hints))):
                        prefetch(pointer_to(following + hint_at[hint], like), 0)
                    hinted += pace
                    later = pointer_to(corner + places[min(top + row + _ROWS_AHEAD, all_rows - 1)], like)
                    for number in range(_PANELS + 1):
                        prefetch(later, number * width)
                    a = b = c = d = zero
                    while term < ends[row]:
                        value, factors = splat(like, values[term]), advance(panels, offsets[term])
                        a = multiply_add(value, load(factors, 0), a)
                        b = multiply_add(value, load(factors, apart), b)
                        c = multiply_add(value, load(factors, 2 * apart), c)
                        d = multiply_add(value, load(factors, 3 * apart), d)
                        term += 1
                    place = pointer_to(corner + places[top + row], like)
                    is_whole = columns == _PANELS * width
                    if adding and is_whole:
                        a, b = a + load(place, 0), b + load(place, width)
                        c, d = c + load(place, 2 * width), d + load(place, 3 * width)
                    target = place if is_whole else edge
                    store(target, 0, a)
                    store(target, width, b)
                    store(target, 2 * width, c)
                    store(target, 3 * width, d)
                    for i in range(0 if is_whole else columns):
                        place[i] = place[i] + edge[i] if adding else edge[i]
    scratch[0] = listed[0] = counts[0] = 0  # numba would free them after their last mention
    return is_finite


@helper
def _list_terms(
    blocking: Blocking,
    left: Any,
    top: int,
    height: int,
    level: int,
    depth: int,
    panel: Array,
    values: Array,
    offsets: Array,
    ends: Array,
) -> None:
    """Lists the numbers of some rows that are not zero, each with its offset in a panel. `panel` is scratch."""
    rows, steps, width = advance(pointer(blocking.rows), top), advance(pointer(blocking.steps), level), lanes_of(panel)
    size, count = VECTOR_BYTES // width, 0
    for row in range(height):
        source, stride = pointer_to(left + rows[row] + steps[0], panel), (steps[min(1, depth - 1)] - steps[0]) // size
        if blocking.is_transposed:  # or the numbers of a row would compete for a few cache sets
            if row % width == 0:
                pack(panel, _APART, left + rows[row], steps, depth, min(width, height - row), size)
            source, stride = advance(panel, row % width), width
        for k in range(depth):
            value = source[k * stride]
            values[count], offsets[count] = value, k * width
            count += value != 0  # a branch would be mispredicted half the time
        ends[row] = count


@helper
def _are_finite(panels: Array, apart: int, depth: int, scratch: Array) -> bool:
    width, zero = lanes_of(panels), splat(panels, 0)
    a = b = zero
    for at in range(0, depth * width, width):
        a = a + multiply_add(load(panels, at), zero, load(panels, apart + at) * zero)
        b = b + multiply_add(load(panels, 2 * apart + at), zero, load(panels, 3 * apart + at) * zero)
    store(scratch, 0, a + b)
    total = 0.0
    for i in range(width):
        total += scratch[i]
    return total == 0
