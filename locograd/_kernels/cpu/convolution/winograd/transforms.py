"""Winograd's transforms: of pixels to planes and back, and of taps to planes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cpu.convolution.product import multiply, whole_columns
from locograd._kernels.cpu.convolution.program import ABSOLUTE, NOT_FINITE, Address, State, Step, Table, pairs
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value, Variable

Sides: TypeAlias = tuple[int, int]  # how many taps a piece has, down and across
_Transform: TypeAlias = Callable[..., Sequence[Value]]

PLANES = 16
OUTSIDE = -(1 << 62)  # in place of the offset of a pixel that is not in the image
# Each of these is along one axis, for each number of taps. The plane that two taps do without comes last.
_TAPS: dict[int, Any] = {2: [[1, 0], [1, 1], [0, 1]], 3: [[1, 0, 0], [0.5, 0.5, 0.5], [0, 0, 1], [0.5, -0.5, 0.5]]}
_TO_PLANES: dict[int, _Transform] = {
    2: lambda a, b, c: (a - b, b, b - c),
    3: lambda a, b, c, d: (a - c, b + c, b - d, c - b),
}
_FROM_PLANES: dict[int, _Transform] = {
    2: lambda a, b, c: (a + b, b - c),
    3: lambda a, b, c, d: (a + b + d, b - d - c),
}
_ADJOINTS: dict[int, _Transform] = {2: lambda a, b: (a, a + b, -b), 3: lambda a, b: (a, a + b, -b, a - b)}
_MATRICES = {
    (dtype, (down, across)): np.kron(_TAPS[down], _TAPS[across]).astype(dtype)
    for dtype, down, across in product((FLOAT32, FLOAT64), _TAPS, _TAPS)
}
_ORDER = sorted(product(range(4), repeat=2), key=lambda at: (at[0] == 3, at[1] == 3))  # keeps like planes together


def planes_of(sides: Sides) -> list[int]:
    """The numbers of those that a piece has, row by row."""
    return [_ORDER.index(at) for at in product(range(sides[0] + 1), range(sides[1] + 1))]


def transform_taps(
    dtype: DType, sides: Sides, ends: tuple[Address, Address], taps: Array, planes: Array, nbytes: int, is_adjoint: bool
) -> list[Step]:
    """From the taps at the first of `ends` to the planes at the second, or back. Each has an offset and `nbytes`."""
    matrix, (start, target) = _MATRICES[dtype, sides], ends
    if is_adjoint:
        matrix, start, target, taps, planes = matrix.T, target, start, planes, taps
    rows = pairs(np.arange(len(planes)) * matrix.strides[0], planes)
    terms = pairs(np.arange(len(taps)) * matrix.strides[1], taps)
    (columns,) = whole_columns(dtype, np.zeros((1, 1), np.int64))
    operands = Address(ABSOLUTE, matrix.ctypes.data), start, target
    repeats = nbytes // VECTOR_BYTES, 0, VECTOR_BYTES, VECTOR_BYTES
    return list(multiply(dtype, operands, rows, terms, columns, repeats=repeats))


def to_planes(variant: tuple[DType, Sides], state: State, *arguments: Any) -> None:
    dtype, sides = variant
    for pixels, planes in _each_vector(dtype, sides, (sides[0] + 1) * (sides[1] + 1), *arguments):
        _transform(_TO_PLANES, sides, pixels, sides[1] + 1, planes)


def from_planes(variant: tuple[DType, Sides], state: State, *arguments: Any) -> None:
    """It raises `NOT_FINITE` for its results."""
    dtype, sides = variant
    flaws = Variable(state.words.code.constant(0, dtype, VECTOR_BYTES // dtype.itemsize))  # NaN unless all is finite
    for pixels, planes in _each_vector(dtype, sides, 4, *arguments):
        a, b, c, d = _transform(_FROM_PLANES, sides, planes, sides[1] + 1, pixels)
        flaws.set(multiply_add((a + b) + (c + d), 0, flaws.get()))
    state.flag(NOT_FINITE, flaws.get().binary("!=", 0).any())


def grads_to_planes(variant: tuple[DType, Sides], state: State, *arguments: Any) -> None:
    """The adjoint of `from_planes`."""
    dtype, sides = variant
    for pixels, planes in _each_vector(dtype, sides, 4, *arguments):
        _transform(_ADJOINTS, sides, pixels, 2, planes)


def _each_vector(
    dtype: DType,
    sides: Sides,
    count: int,
    image: Pointer,
    outside: Pointer,
    planes: Pointer,
    tiles: Table,
    *sizes: Value,
) -> Iterator[tuple[list[Pointer], list[Pointer]]]:
    """Emits loops over tiles of `count` pixels and over vectors, and in them yields where the pixels and planes are.

    `sizes` are the bytes of a pixel, and those to the next tile and plane. The last vector may overlap another.
    """
    code, (nbytes, pitch, apart) = image.code, sizes
    last = nbytes - VECTOR_BYTES
    with code.loop(0, tiles.length) as tile:
        offsets = [tiles.start.load(tile * count + i) for i in range(count)]
        pixels = [offset.binary("==", OUTSIDE).select(outside.address, image.address + offset) for offset in offsets]
        with code.loop(0, nbytes, VECTOR_BYTES) as start:
            channel = (start < last).select(start, last)
            first = planes + (tile * pitch + channel)
            places = [(first + apart * i).view(dtype) for i in planes_of(sides)]
            yield [code.pointer(pixel + channel, dtype) for pixel in pixels], places


def _transform(
    transforms: dict[int, _Transform], sides: Sides, sources: Sequence[Pointer], width: int, targets: Sequence[Pointer]
) -> list[Value]:
    """Along both axes of `sources`, which are in rows of `width`."""
    down, across = (transforms[taps] for taps in sides)
    rows = [across(*(at.load(0, at.lanes) for at in sources[i : i + width])) for i in range(0, len(sources), width)]
    columns = [down(*column) for column in zip(*rows, strict=True)]
    values = [value for row in zip(*columns, strict=True) for value in row]
    for target, value in zip(targets, values, strict=True):
        target.store(value)
    return values
