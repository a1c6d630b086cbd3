"""Works out how a product runs on arrays of given shapes and strides: its blocks, and where all their numbers lie."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.gemm.microkernel import BLOCK_BYTES, BLOCK_ROWS, HAS_AVX512
from locograd._kernels.cpu.gemm.small import padded_length
from locograd._kernels.cpu.simd.intrinsics import VECTOR_BYTES

MOST_OFFSETS = 1 << 14  # in a list
GROUP = 8 * BLOCK_ROWS  # rows that are fetched, or packed, together; they fill whole panels
# Of a block, which stays in the second cache. Processors with AVX-512 have a larger one.
_WIDEST_BYTES, _PACKED_BYTES, _DEEPEST = (2304, 288 << 10, 512) if HAS_AVX512 else (1024, 128 << 10, 320)
_DEEPEST_TURNED = 128  # so that a group's packed rows stay in the first
_LINE_BYTES = 64  # of the cache


class Route(NamedTuple):
    """Arrays hold offsets in bytes."""

    like: Array  # empty, of the numbers' type
    rows: Array  # of the left operand, and some to spare
    places: Array  # of the result's rows
    steps: Array  # along the left operand's depth
    lines: Array  # along the right operand's depth
    left_hints: Array  # the lines of the cache that a group of rows takes, in one block's depth
    right_hints: Array  # those of a block
    packed_rows: Array  # in panels
    packed_steps: Array
    spare_rows: Array
    all_columns: int
    column_step: int
    widest: int  # a block's columns
    deepest: int
    apart: int  # bytes from one panel to the next
    is_turned: bool  # whether the left operand is a transposed matrix, whose rows are packed too
    room_bytes: int  # of the panels and the spare rows


@lru_cache(maxsize=256)
def route_for(shape: Shape, columns: int, left: Shape, right: Shape, out: Shape, dtype: DType) -> Route:
    """`shape` is the left operand's. `left`, `right` and `out` are strides."""
    size = dtype.itemsize
    rows, places = _offsets(shape[:3], left[:3]), _offsets(shape[:3], out[:3])
    steps, lines = _offsets(shape[3:], left[3:]), _offsets(shape[3:], right[:3])
    width, is_turned = VECTOR_BYTES // size, shape[2] == len(rows) > 1 and left[2] == size
    widest = min(_even_share(columns, _WIDEST_BYTES // size, BLOCK_BYTES // size), padded_length(columns, dtype))
    deepest = min(_DEEPEST_TURNED if is_turned else _DEEPEST, _PACKED_BYTES // size // widest)
    deepest = _even_share(len(steps), deepest, 1)
    apart = (deepest + 1) * VECTOR_BYTES  # the extra line keeps the panels from competing for cache sets
    return Route(
        np.empty(0, dtype),
        np.pad(rows, (0, BLOCK_ROWS)),
        places,
        steps,
        lines,
        _hints(rows[:GROUP], steps[:deepest]),
        _hints(np.arange(widest) * right[3], lines[:deepest]),
        np.arange(GROUP) // width * apart + np.arange(GROUP) % width * size,
        np.arange(deepest) * VECTOR_BYTES,
        np.arange(BLOCK_ROWS) * widest * size,
        columns,
        right[3],
        widest,
        deepest,
        apart,
        is_turned,
        (widest + GROUP) // width * apart + BLOCK_ROWS * widest * size + VECTOR_BYTES,
    )


def _offsets(lengths: Shape, strides: Shape) -> Array:
    first, second, third = (np.arange(length) * stride for length, stride in zip(lengths, strides, strict=True))
    return (first[:, None, None] + second[:, None] + third).ravel()


def _even_share(total: int, most: int, unit: int) -> int:
    """The length, in whole units, of the fewest equal parts of `total` that are no longer than `most`."""
    return -(-total // (-(-total // most) * unit)) * unit


def _hints(across: Array, along: Array) -> Array:
    """An array may start anywhere within a line."""
    lines = np.unique((across[:, None] + along) // _LINE_BYTES)
    return np.union1d(lines, lines + 1) * _LINE_BYTES
