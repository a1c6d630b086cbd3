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
from locograd._kernels.cpu.gemm.blocking import Blocking, Operand, even_share, hints_for
from locograd._kernels.cpu.gemm.calls import NO_OFFSETS, Call
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.intrinsics import (
    address_of,
    advance,
    intrinsic,
    lanes_of,
    load,
    pointer,
    pointer_of,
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
    deepest, columns = even_share(blocking.steps, _DEEPEST), _PANELS * VECTOR_BYTES // blocking.size
    right = Operand(blocking.columns, blocking.column_stride, blocking.right_step)
    return blocking._replace(deepest=deepest, right_hints=hints_for(right, columns, deepest))


def run_skipping(call: Call, left: Array, right: Array, out: Array) -> bool:
    """Returns False, with `out` spoiled, if `right` is not finite: then the zeros count."""
    starts = call.left_start, call.right_start, call.out_start * out.itemsize
    kernel = _compiled(out.dtype)
    return bool(kernel(id(left), id(right), id(out), *starts, call.pitch, call.adds, call.blocking, out.dtype.type(0)))


@cache
def _compiled(dtype: DType) -> Any:
    fields: list[Any] = [NO_OFFSETS if name.endswith("hints") else 0 for name in Blocking._fields]
    kinds = numba.boolean, numba.typeof(Blocking(*fields)), numba.from_dtype(dtype)
    return entry_point(_product, [*[numba.int64] * 7, *kinds])


@intrinsic()
def _pack(packer: Any, panels: Any, source: Any, stride: Any, steps: Any, columns: Any) -> None:
    packer.call_at(panels.address, packer.like(_APART), source, stride, steps, columns)


def _product(
    left_id: Any,
    right_id: Any,
    out_id: Any,
    left_start: int,
    right_start: int,
    out_start: int,
    pitch: int,
    adds: bool,
    blocking: Blocking,
    number: Any,
) -> bool:
    like, hints, column_step = pointer_of(0, number), blocking.right_hints, blocking.column_stride
    left, right = data_address(left_id) + left_start, data_address(right_id) + right_start
    out = data_address(out_id) + out_start
    all_rows, all_depth, all_columns = blocking.rows, blocking.steps, blocking.columns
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
    ends, hint_at, row_bytes = pointer(counts), pointer(hints), pitch * size
    zero, is_finite = splat(like, 0), True

    for top in range(0, all_rows, most):
        height = min(most, all_rows - top)
        pace = len(hints) // height + 1
        for level in range(0, all_depth, blocking.deepest):
            depth, adding = min(blocking.deepest, all_depth - level), adds or level > 0
            _list_terms(blocking, left, top, height, level, depth, panels, values, offsets, ends)
            for column in range(0, all_columns, _PANELS * width):
                columns = min(_PANELS * width, all_columns - column)
                block = right + column * column_step + level * blocking.right_step
                _pack(blocking.pack_right, panels, block, blocking.right_packed_stride, depth, columns)
                is_finite = is_finite and _are_finite(panels, apart, depth, edge)
                following, corner = block + columns * column_step, out + column * size
                term = hinted = 0
                for row in range(height):
                    for hint in range(hinted, min(hinted + pace, len(hints))):
                        prefetch(pointer_to(following + hint_at[hint], like), 0)
                    hinted += pace
                    later = pointer_to(corner + min(top + row + _ROWS_AHEAD, all_rows - 1) * row_bytes, like)
                    for vector in range(_PANELS + 1):
                        prefetch(later, vector * width)
                    a = b = c = d = zero
                    while term < ends[row]:
                        value, factors = splat(like, values[term]), advance(panels, offsets[term])
                        a = multiply_add(value, load(factors, 0), a)
                        b = multiply_add(value, load(factors, apart), b)
                        c = multiply_add(value, load(factors, 2 * apart), c)
                        d = multiply_add(value, load(factors, 3 * apart), d)
                        term += 1
                    place = pointer_to(corner + (top + row) * row_bytes, like)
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
    width, count = lanes_of(panel), 0
    for row in range(height):
        start = left + (top + row) * blocking.row_stride + level * blocking.left_step
        source, stride = pointer_to(start, panel), 1
        if blocking.pack_left:  # or the numbers of a row would compete for a few cache sets
            if row % width == 0:
                _pack(blocking.pack_left, panel, start, blocking.left_packed_stride, depth, min(width, height - row))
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
