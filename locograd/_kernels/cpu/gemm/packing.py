"""Copies a block of a matrix into *panels*: each has one vector of columns for each step along the depth."""

from functools import cache, partial

import numpy as np

from locograd._base.dtypes import DType, accumulator, bfloat16
from locograd._kernels.cpu.native import native_function
from locograd._kernels.cpu.simd.values import INT32, VECTOR_BYTES, Pointer, Value

_SQUARE_BYTES = 16  # within so many, shuffles are cheap
_UINT16 = np.dtype("uint16")


@cache
def packer(dtype: DType, is_along_depth: bool) -> int:
    """The address of ``pack(panels, apart, source, stride, steps, columns)``, for a matrix with one contiguous axis.

    `stride` is that of the other, in bytes. What pads the last panel is zeros, or copies of the last column.
    """
    emit = partial(_transpose, accumulator(dtype)) if is_along_depth else partial(_copy, dtype)
    return native_function(emit, 6, f"{__name__} {emit.func.__name__} {emit.args}")


def _copy(
    dtype: DType, panels: Value, apart: Value, source: Value, stride: Value, steps: Value, columns: Value
) -> None:
    code, terms = panels.code, accumulator(dtype).itemsize // dtype.itemsize
    lanes = VECTOR_BYTES // accumulator(dtype).itemsize
    whole = columns >> lanes.bit_length() - 1
    with code.loop(0, steps) as k:
        rows = [code.pointer(source + (k * terms + i) * stride, dtype) for i in range(terms)]

        def put(number: Value, vectors: list[Value]) -> None:
            vector = vectors[0]
            if dtype == bfloat16:
                first, second = (each.view(_UINT16).astype(INT32) for each in vectors)
                vector = first | second << 16
            code.pointer(panels + number * apart + k * VECTOR_BYTES, vector.dtype).store(vector)

        with code.loop(0, whole) as number:
            put(number, [row.load(number * lanes, lanes) for row in rows])
        with code.when((rest := columns & lanes - 1) > 0):
            put(whole, [(row + whole * lanes).load_first(rest, lanes) for row in rows])


def _transpose(
    dtype: DType, panels: Value, apart: Value, source: Value, stride: Value, steps: Value, columns: Value
) -> None:
    code, lanes, side = panels.code, VECTOR_BYTES // dtype.itemsize, _SQUARE_BYTES // dtype.itemsize
    whole = steps & -side
    with code.loop(0, (columns + (lanes - 1)) & -lanes, 2 * side) as first:
        numbers = [(first + i < columns).select(first + i, columns - 1) for i in range(2 * side)]
        lines = [code.pointer(source + number * stride, dtype) for number in numbers]
        panel = code.pointer(panels + (first >> lanes.bit_length() - 1) * apart, dtype) + (first & lanes - 1)
        with code.loop(0, whole, side) as k:
            _transpose_squares(panel + k * lanes, [line.load(k, side) for line in lines])
        with code.loop(whole, steps) as k:
            for i, line in enumerate(lines):
                panel.store(line.load(k), k * lanes + i)


def _transpose_squares(panel: Pointer, lines: list[Value]) -> None:
    """Transposes two squares, one below the other, into the start of some rows of `panel`."""
    side = lines[0].lanes
    half = side // 2
    pairs = [lines[r].shuffle(lines[side + r], range(2 * side)) for r in range(side)]
    zips = [
        [square + start + i + other for square in (0, side) for i in range(half) for other in (0, 2 * side)]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = [pairs[r].shuffle(pairs[half + r], lanes) for r in range(half) for lanes in zips]
    for k, pair in enumerate(pairs):
        panel.store(pair, k * panel.lanes)
