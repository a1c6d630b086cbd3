"""A matrix product whose rows and depth each run over three strided axes, so that windows need no unfolding."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from locograd._backend import Array
from locograd._dtypes import DType
from locograd._kernels.compiler import jit
from locograd._kernels.vectors import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    VECTOR_BYTES,
    lanes_of,
    load,
    multiply_block,
    pointer,
    pointer_to,
    shifted,
    store,
)

_ROWS = 48 * BLOCK_ROWS  # that share one packing of a panel
_PANEL_BYTES = 20 << 10  # a panel stays in the first cache


def strided_product(left: Array, right: Array, out: Array, *, adds: bool = False) -> None:
    """``out[a, b, c, n]`` becomes, or grows by, the sum of ``left[a, b, c, i, j, k] * right[i, j, k, n]``.

    The last axis of `right` and of `out` must be contiguous. All three must be aligned, and none empty.
    """
    _compiled(out.dtype)(left, right, out, adds)


@cache
def _compiled(dtype: DType) -> Callable[..., None]:
    number = numba.from_dtype(dtype)
    left, right, out = (numba.types.Array(number, n, "A", readonly=True) for n in (6, 4, 4))
    return jit(_product, numba.void(left, right, out, numba.boolean))


@jit
def _walk(table: Array, first: int, lengths: tuple[int, ...], strides: tuple[int, ...], start: int) -> None:
    """Fills `table` with the addresses of positions `first` and up of three axes."""
    i, j, k = first // (lengths[1] * lengths[2]), first // lengths[2] % lengths[1], first % lengths[2]
    for at in range(len(table)):
        table[at] = start + i * strides[0] + j * strides[1] + k * strides[2]
        k += 1
        if k == lengths[2]:
            j, k = j + 1, 0
            if j == lengths[1]:
                i, j = i + 1, 0


def _product(left: Array, right: Array, out: Array, adds: bool) -> None:
    size, columns = out.itemsize, out.shape[3]
    all_rows, all_depth = out.size // columns, right.size // columns
    width, deepest = BLOCK_BYTES // size, _PANEL_BYTES // BLOCK_BYTES
    space = np.empty((deepest + BLOCK_ROWS + 1) * width, out.dtype)
    panel = space[-np.int64(space.ctypes.data) % BLOCK_BYTES // size :]
    spare = np.int64(panel.ctypes.data) + deepest * BLOCK_BYTES  # takes the blocks that overhang `out`
    tables = np.empty((5, max(_ROWS, deepest)), np.int64)
    rows, places, targets, steps, lines = tables[0], tables[1], tables[2], tables[3], tables[4]

    for row in range(0, all_rows, _ROWS):
        height = min(_ROWS, all_rows - row)
        _walk(rows[:height], row, left.shape[:3], left.strides[:3], np.int64(left.ctypes.data))
        _walk(places[:height], row, left.shape[:3], out.strides[:3], np.int64(out.ctypes.data))
        for r in range(height, min(_ROWS, height + BLOCK_ROWS)):
            rows[r] = rows[0]
        for level in range(0, all_depth, deepest):
            depth, adding = min(deepest, all_depth - level), adds or level > 0
            _walk(steps[:depth], level, right.shape[:3], left.strides[3:], 0)
            _walk(lines[:depth], level, right.shape[:3], right.strides[:3], np.int64(right.ctypes.data))
            for column in range(0, columns, width):
                used = min(width, columns - column)
                for k in range(depth):
                    line = pointer_to(lines[k] + column * size, panel)
                    if used == width:
                        for n in range(BLOCK_BYTES // VECTOR_BYTES):
                            store(pointer(panel), k * width + n * lanes_of(line), load(line, n * lanes_of(line)))
                    else:
                        for n in range(width):
                            panel[k * width + n] = line[n] if n < used else 0
                for first in range(0, height, BLOCK_ROWS):
                    whole = used == width and first + BLOCK_ROWS <= height
                    for r in range(BLOCK_ROWS):
                        at = np.uint64(first + r)
                        targets[at] = places[at] + column * size if whole else spare + r * BLOCK_BYTES
                    sources, sinks = shifted(pointer(rows), first), shifted(pointer(targets), first)
                    multiply_block(sources, pointer(steps), depth, pointer(panel), sinks, adding and whole)
                    for r in range(first, first if whole else min(height, first + BLOCK_ROWS)):
                        made, place = pointer_to(targets[r], panel), pointer_to(places[r] + column * size, panel)
                        for n in range(used):
                            place[n] = place[n] + made[n] if adding else made[n]
