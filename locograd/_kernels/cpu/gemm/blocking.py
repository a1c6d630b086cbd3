"""Plans a matrix product on arrays of given shapes and strides: its cache blocks, routines and prefetching."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType, accumulator
from locograd._kernels.cpu.gemm.microkernel import BLOCK_BYTES, BLOCK_ROWS, HAS_AVX512, microkernel
from locograd._kernels.cpu.gemm.packing import packer
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

GROUP = 8 * BLOCK_ROWS  # rows that are fetched, or packed, together; they fill whole panels
# Of a block, which stays in L2. Processors with AVX-512 have a larger one.
_WIDEST_BYTES, _PACKED_BYTES, _DEEPEST = (2304, 288 << 10, 512) if HAS_AVX512 else (1280, 160 << 10, 320)
_DEEPEST_TRANSPOSED = 128  # so that a group's packed rows stay in L1
# With AVX2, prefetching a left operand costs more than it saves if that is small, and each row meets many panels.
_CACHED_BYTES, _MANY_PANELS = 1 << 20, 16
_CACHE_LINE_BYTES = 64


class Operand(NamedTuple):
    """How the left operand's rows, or the right one's columns, lie. One of the strides is the size of a number."""

    length: int
    stride: int
    depth_stride: int


class Blocking(NamedTuple):
    """One product, as the driver reads it. Strides are in bytes, and the depth is in the micro-kernel's steps."""

    rows: int
    steps: int
    columns: int
    row_stride: int
    left_step: int
    column_stride: int
    right_step: int
    size: int  # of a sum
    widest: int  # columns of the right operand that are packed together
    deepest: int
    apart: int  # from one panel to the next
    scratch_bytes: int
    pack_left: int  # the address of a packer, unless it is read in place
    left_packed_stride: int  # what that takes
    pack_right: int
    right_packed_stride: int
    multiply: int  # the address of the micro-kernel for whole blocks
    multiply_rest: int  # and for the columns after the last of them
    left_hints: Array  # the offsets of the cache lines that a group of rows takes, in one block's depth
    left_pace: int  # how many of them the micro-kernel prefetches at a time, for a burst would hold it up
    right_hints: Array  # those of what is packed together
    right_pace: int


@lru_cache(maxsize=256)
def blocking_for(left: Operand, depth: int, right: Operand, dtype: DType) -> Blocking:
    size = accumulator(dtype).itemsize
    terms, lanes, block = size // dtype.itemsize, VECTOR_BYTES // size, BLOCK_BYTES // size
    (rows, row_stride, _), (columns, column_stride, _), steps = left, right, depth // terms
    is_transposed, is_along_depth = left.depth_stride != dtype.itemsize, column_stride != dtype.itemsize
    widest = even_share(columns, _WIDEST_BYTES // size, block)
    deepest = even_share(
        steps, min(_DEEPEST_TRANSPOSED if is_transposed else _DEEPEST, _PACKED_BYTES // size // widest)
    )
    apart = (deepest + 1) * VECTOR_BYTES  # the extra cache line keeps the panels from competing for cache sets
    is_at_hand = not HAS_AVX512 and widest >= _MANY_PANELS * lanes and rows * steps * size <= _CACHED_BYTES

    def hints(operand: Operand, count: int, height: int) -> tuple[Array, int]:
        """They are spread over `height` rows. The last strip that prefetches may overrun them by a strip's share."""
        lines, blocks = hints_for(operand, min(count, operand.length), deepest * terms), widest // block
        pace = -(-len(lines) // (-(-height // BLOCK_ROWS) * blocks))
        return np.pad(lines, (0, pace * blocks), "edge") if pace else lines, pace

    rest = columns % block
    return Blocking(
        *(rows, steps, columns, row_stride, left.depth_stride * terms, column_stride, right.depth_stride * terms),
        *(size, widest, deepest, apart, (widest + GROUP) // lanes * apart + VECTOR_BYTES),
        *(packer(dtype, False) if is_transposed else 0, left.depth_stride),
        *(packer(dtype, is_along_depth), column_stride if is_along_depth else right.depth_stride),
        microkernel(dtype, is_transposed, block // lanes, False) if columns >= block else 0,
        microkernel(dtype, is_transposed, -(-rest // lanes), rest % lanes > 0) if rest else 0,
        *hints(left, 0 if is_at_hand else GROUP, min(GROUP, rows)),
        *hints(right, widest, rows),
    )


def even_share(total: int, most: int, unit: int = 1) -> int:
    """The length, in whole units, of the fewest equal parts of `total` that are no longer than `most`."""
    return -(-total // (-(-total // most) * unit)) * unit


def hints_for(operand: Operand, count: int, depth: int) -> Array:
    """The cache lines of a corner of an operand, which may start anywhere within one."""
    across, along = (
        np.unique(np.append(np.arange(0, length, max(1, _CACHE_LINE_BYTES // max(abs(stride), 1))), length - 1))
        * stride
        for length, stride in ((count, operand.stride), (depth, operand.depth_stride))
    )
    lines = np.unique((across[:, None] + along)[:count] // _CACHE_LINE_BYTES)
    return np.union1d(lines, lines + 1) * _CACHE_LINE_BYTES
