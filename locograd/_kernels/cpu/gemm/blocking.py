"""Plans a matrix product on arrays of given shapes and strides: its cache blocks, and tables of offsets."""

from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.arrays import padded_length
from locograd._kernels.cpu.gemm.microkernel import BLOCK_BYTES, BLOCK_ROWS, HAS_AVX512
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

MOST_OFFSETS = 1 << 14  # in a list
GROUP = 8 * BLOCK_ROWS  # rows that are fetched, or packed, together; they fill whole panels
# Of a block, which stays in L2. Processors with AVX-512 have a larger one.
_WIDEST_BYTES, _PACKED_BYTES, _DEEPEST = (2304, 288 << 10, 512) if HAS_AVX512 else (1280, 160 << 10, 320)
_DEEPEST_TRANSPOSED = 128  # so that a group's packed rows stay in L1
# With AVX2, prefetching a left operand costs more than it saves if that is small, and each row meets many panels.
_CACHED_BYTES, _MANY_PANELS = 1 << 20, 16
_CACHE_LINE_BYTES = 64


class Blocking(NamedTuple):
    """The block sizes and offset tables of one product. Offsets are in bytes; *hints* are those to prefetch."""

    like: Array  # empty, of the numbers' type
    rows: Array  # of the left operand, padded to a whole block
    places: Array  # of the result's rows
    steps: Array  # along the left operand's depth
    right_steps: Array  # along the right operand's depth
    left_hints: Array  # the cache lines that a group of rows takes, in one block's depth
    right_hints: Array  # those of a block
    packed_rows: Array  # in panels
    packed_steps: Array
    edge_rows: Array  # in scratch, for a block that overhangs the result
    all_columns: int
    column_step: int
    widest: int  # a block's columns
    deepest: int
    apart: int  # bytes from one panel to the next
    is_transposed: bool  # whether the left operand is a transposed matrix, whose rows are packed too
    is_contiguous: bool  # whether it is so along its depth
    scratch_bytes: int  # of the panels and the edge rows


@lru_cache(maxsize=256)
def blocking_for(shape: Shape, columns: int, left: Shape, right: Shape, out: Shape, dtype: DType) -> Blocking:
    """`shape` is the left operand's. `left`, `right` and `out` are strides."""
    size, free = dtype.itemsize, len(out) - 1
    rows, places = _offsets(shape[:free], left[:free]), _offsets(shape[:free], out[:-1])
    steps, right_steps = _offsets(shape[free:], left[free:]), _offsets(shape[free:], right[:-1])
    width, is_transposed = VECTOR_BYTES // size, shape[free - 1] == len(rows) > 1 and left[free - 1] == size
    widest = min(even_share(columns, _WIDEST_BYTES // size, BLOCK_BYTES // size), padded_length(columns, dtype))
    deepest = min(_DEEPEST_TRANSPOSED if is_transposed else _DEEPEST, _PACKED_BYTES // size // widest)
    deepest = even_share(len(steps), deepest, 1)
    apart = (deepest + 1) * VECTOR_BYTES  # the extra cache line keeps the panels from competing for cache sets
    is_at_hand = not HAS_AVX512 and widest >= _MANY_PANELS * width and len(rows) * len(steps) * size <= _CACHED_BYTES
    return Blocking(
        like=np.empty(0, dtype),
        rows=np.pad(rows, (0, BLOCK_ROWS)),
        places=places,
        steps=steps,
        right_steps=right_steps,
        left_hints=hints_for(rows[: 0 if is_at_hand else GROUP], steps[:deepest]),
        right_hints=hints_for(np.arange(widest) * right[-1], right_steps[:deepest]),
        packed_rows=np.arange(GROUP) // width * apart + np.arange(GROUP) % width * size,
        packed_steps=np.arange(deepest) * VECTOR_BYTES,
        edge_rows=np.arange(BLOCK_ROWS) * widest * size,
        all_columns=columns,
        column_step=right[-1],
        widest=widest,
        deepest=deepest,
        apart=apart,
        is_transposed=is_transposed,
        is_contiguous=bool((np.diff(steps) == size).all()),
        scratch_bytes=(widest + GROUP) // width * apart + BLOCK_ROWS * widest * size + VECTOR_BYTES,
    )


def _offsets(lengths: Shape, strides: Shape) -> Array:
    along = [np.arange(length) * stride for length, stride in zip(lengths, strides, strict=True)]
    return reduce(np.add.outer, along).ravel()


def even_share(total: int, most: int, unit: int) -> int:
    """The length, in whole units, of the fewest equal parts of `total` that are no longer than `most`."""
    return -(-total // (-(-total // most) * unit)) * unit


def hints_for(across: Array, along: Array) -> Array:
    """An array may start anywhere within a cache line."""
    cache_lines = np.unique((across[:, None] + along) // _CACHE_LINE_BYTES)
    return np.union1d(cache_lines, cache_lines + 1) * _CACHE_LINE_BYTES
