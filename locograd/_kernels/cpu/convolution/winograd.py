"""Plans a 3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each 2x2 tile, in place of 36.

The 4x4 pixels under each of a few tiles are transformed into 16 *planes*, and each plane is multiplied by a matrix of
transformed weights. The transform turns an infinity into NaN, and lets a pixel's rounding error through a tap (a
position in the window) that is masked. So such taps, and a result that is not finite, are left to the direct way.

A volume is a stack of images, its *slices*, and an image a volume of one. The same few tiles are followed through a
band's depth, and the planes of the slices under the window are kept in a ring, so that each slice is transformed once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cpu.convolution.bands import Axis, Bands, Geometry, Images, Phase, band_shape, split
from locograd._kernels.cpu.convolution.memory import add_up, check, fill, gather
from locograd._kernels.cpu.convolution.product import ROWS, Panels, best_fold, even_share, multiply, whole_columns
from locograd._kernels.cpu.convolution.program import (
    ABSOLUTE,
    IMAGES,
    LINE_BYTES,
    NOT_FINITE,
    OTHER,
    RESULT,
    Address,
    Loop,
    Program,
    State,
    Step,
    Table,
    offsets_of,
    pairs,
    step,
)
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.values import VECTOR_BYTES, Pointer, Value, Variable

_PLANES = 16
_FEWEST_TILES = 128  # that repay transforming the weights
_MOST_PRODUCTS = 6  # for each pixel, with the tiles that overhang the image; the direct way takes 9
_FEW_TILES, _MANY_TILES = 16, 64  # at a time: few stay in L1, and many repay a pass over large weights or sums
_SMALL_WEIGHT_BYTES, _BAND_BYTES = 256 << 10, 128 << 10
_DEEPEST_BAND = 16  # slices
_OUTSIDE = -(1 << 62)  # in place of the offset of a pixel that is not in the image
_ALONG_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TAP_TRANSFORMS = {dtype: np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS).astype(dtype) for dtype in (FLOAT32, FLOAT64)}


def is_suitable(geometry: Geometry) -> bool:
    sliding, (batch, _, *slices, height, width) = geometry.sliding, geometry.target.shape
    tiles = -(-height // 2) * -(-width // 2)
    return (
        (geometry.groups, sliding.kernel[-2:], max(sliding.stride), max(sliding.dilation)) == (1, (3, 3), 1, 1)
        and not any(n * geometry.dtype.itemsize % VECTOR_BYTES for n in (geometry.inward, geometry.outward))
        and batch * prod(slices) * tiles >= _FEWEST_TILES
        and _PLANES * tiles <= _MOST_PRODUCTS * height * width
    )


def plan_convolution(geometry: Geometry) -> Program:
    """Also the input's gradient. It raises the flags of the weight first, and later `NOT_FINITE` for its result."""
    program, geometry = Program(), _as_volumes(geometry)
    dtype, inward, outward = geometry.dtype, geometry.inward, geometry.outward
    window, terms, columns = _weight_offsets(geometry)
    panels = Panels(dtype, 1, outward, len(terms), best_fold(dtype, inward, len(terms), outward))
    nbytes, apart = panels.nbytes, panels.nbytes + LINE_BYTES
    taps, weights = program.allocate(9 * nbytes), program.allocate(_PLANES * apart)
    packing = panels.pack(Address(OTHER), taps, terms, columns, pairs(window, np.arange(9) * nbytes))
    program.add([*packing, check(dtype, taps, 9 * nbytes)])
    program.add(_mix(_TAP_TRANSFORMS[dtype], taps, nbytes, weights, apart, nbytes))
    tiles = _Tiles(program, geometry, _FEW_TILES if _PLANES * nbytes <= _SMALL_WEIGHT_BYTES else _MANY_TILES)

    @cache
    def products(count: int, under: range, first_tap: int) -> list[Step]:
        operands, repeats = (tiles.ring, weights, tiles.planes), (_PLANES, tiles.in_plane, apart, tiles.out_plane)
        return list(panels.multiply(operands, tiles.offsets(count), tiles.channels(under, first_tap), repeats=repeats))

    for bands in split(geometry, tiles.axes, tiles.shape, RESULT):
        steps: list[Step] = []
        for transforms, shape, target, pixels in tiles.walk(bands, RESULT):
            steps += *transforms, *products(*shape), tiles.transform_target(_from_planes, target, pixels)
        program.add(steps, bands.shifts, bands.hints)
    return program


def plan_weight_grad(geometry: Geometry) -> Program:
    """It raises the flags of its result."""
    program, geometry = Program(), _as_volumes(geometry)
    dtype, tiles = geometry.dtype, _Tiles(program, geometry, _MANY_TILES)
    window, terms, columns = _weight_offsets(geometry)
    nbytes = len(terms) * tiles.out_bytes
    apart, loops = nbytes + LINE_BYTES, []
    taps, sums = program.allocate(9 * nbytes), program.allocate(_PLANES * apart)

    @cache
    def products(count: int, under: range, first_tap: int) -> list[Step]:
        operands, repeats = (tiles.ring, tiles.planes, sums), (_PLANES, tiles.in_plane, tiles.out_plane, apart)
        rows, steps = tiles.channels(under, first_tap) * (1, tiles.out_bytes), list[Step]()
        for some in whole_columns(dtype, np.arange(0, tiles.out_bytes, VECTOR_BYTES)[None]):
            steps += multiply(dtype, operands, rows, tiles.offsets(count), some, adds=True, repeats=repeats)
        return steps

    for bands in split(geometry, tiles.axes, tiles.shape, OTHER):
        steps, additions = list[Step](), 0
        for transforms, shape, grads, pixels in tiles.walk(bands, OTHER):
            if shape[1]:
                steps += *transforms, tiles.transform_target(_grads_to_planes, grads, pixels), *products(*shape)
                additions += 1
        loops.append((Loop(steps, bands.shifts, bands.hints), additions))
    add_up(program, dtype, sums, _PLANES * apart, loops)

    program.add(_mix(_TAP_TRANSFORMS[dtype].T, sums, apart, taps, nbytes, nbytes))
    outer = pairs(np.arange(0, 9 * nbytes, tiles.out_bytes), offsets_of(window, terms))
    inner = pairs(np.arange(len(columns)) * dtype.itemsize, columns)
    unpack = gather(dtype, taps, Address(RESULT), outer[outer[:, 1].argsort()], inner)
    program.add([unpack, check(dtype, Address(RESULT), 9 * nbytes)])
    return program


def _as_volumes(geometry: Geometry) -> Geometry:
    sliding = geometry.sliding
    if sliding.ndim == 3:
        return geometry
    source, target = (
        Images(_with_depth(shape, 1), _with_depth(strides, 0)) for shape, strides in (geometry.source, geometry.target)
    )
    sliding = replace(sliding, kernel=(1, 3, 3), stride=(1, 1, 1), padding=(0, *sliding.padding), dilation=(1, 1, 1))
    return geometry._replace(
        sliding=sliding, source=source, target=target, weight_strides=_with_depth(geometry.weight_strides, 0)
    )


def _with_depth(numbers: tuple[int, ...], number: int) -> tuple[int, ...]:
    return *numbers[:2], number, *numbers[2:]


def _weight_offsets(geometry: Geometry) -> tuple[Array, Array, Array]:
    """Those of a slice's taps, of each slice's channels, and of the target's. Taps are in the order of their pixels."""
    along = zip(geometry.sliding.kernel, geometry.weight_strides[2:], strict=True)
    slices, *others = (np.arange(taps)[:: -1 if geometry.is_transposed else 1] * stride for taps, stride in along)
    inward, outward = geometry.weight_offsets()
    return offsets_of(*others), offsets_of(slices, inward), outward


def _mix(matrix: Array, source: Address, across: int, target: Address, along: int, nbytes: int) -> list[Step]:
    """Multiply by `matrix` rows of `nbytes`, which are `across` bytes apart, into ones that are `along` bytes apart."""
    rows = np.outer(range(matrix.shape[0]), (matrix.strides[0], along))
    terms = np.outer(range(matrix.shape[1]), (matrix.strides[1], across))
    (columns,) = whole_columns(matrix.dtype, np.zeros((1, 1), np.int64))
    operands = Address(ABSOLUTE, matrix.ctypes.data), source, target
    repeats = nbytes // VECTOR_BYTES, 0, VECTOR_BYTES, VECTOR_BYTES
    return list(multiply(matrix.dtype, operands, rows, terms, columns, repeats=repeats))


class _Tiles:
    """Bands of tiles, and scratch memory for the planes of `most` tiles: the source's `ring`, and the target's."""

    def __init__(self, program: Program, geometry: Geometry, most: int) -> None:
        self._geometry, self._deep, size = geometry, geometry.sliding.kernel[0], geometry.dtype.itemsize
        self.in_bytes, self.out_bytes = geometry.inward * size, geometry.outward * size  # of a tile in a plane
        batch, depth, *others = geometry.axes
        tiled = [
            Axis(axis.source, axis.target, 2, 2, (Phase(0, (), (*range(axis.reach[0], axis.reach[0] + 4),)),))
            for axis in others
        ]
        slices = even_share(depth.target, _DEEPEST_BAND)
        budget = max(_BAND_BYTES // slices, 6 * most * (self.in_bytes + self.out_bytes))
        images, *area = band_shape([batch, *tiled], self.in_bytes, self.out_bytes, budget, 1 << 30)
        self.axes, self.shape, self._most = [batch, depth, *tiled], [images, slices, *area], most
        # The extra cache line keeps the planes from competing for cache sets.
        self.in_plane, self.out_plane = (
            (most + -most % ROWS) * nbytes + LINE_BYTES for nbytes in (self.in_bytes, self.out_bytes)
        )
        self.ring = program.allocate(self._deep * _PLANES * self.in_plane)
        self.planes = program.allocate(_PLANES * self.out_plane)
        self._zeros, self._spare = program.allocate(self.in_bytes), program.allocate(self.out_bytes)
        for start, nbytes in (self._zeros, self.in_bytes), (self._spare, self.out_bytes):
            program.add([fill(geometry.dtype, start, nbytes)])

    def offsets(self, count: int) -> Array:
        """Those of so many tiles, in a plane of the source and in one of the target."""
        return np.outer(range(count), (self.in_bytes, self.out_bytes))

    def channels(self, slices: range, first_tap: int) -> Array:
        """For each channel of each slice: its offset in the ring, and its number among the window's."""
        slots = [z % self._deep * _PLANES * self.in_plane for z in slices]
        offsets = offsets_of(slots, np.arange(0, self.in_bytes, self._geometry.dtype.itemsize))
        return pairs(offsets, first_tap * self._geometry.inward + np.arange(len(offsets)))

    def walk(self, bands: Bands, array: int) -> Iterator[tuple[list[Step], tuple[int, range, int], Address, Array]]:
        """For a few tiles of a slice of the target, which is `array`, at a time, it gives four things.

        The steps that bring the ring up to date. The number of tiles, the slices under the window, and the tap that
        meets the first. Where the target's slice is. And the offsets in that of each tile's pixels.
        """
        geometry, (images, depth, *area) = self._geometry, bands.extents
        source, target = geometry.source.pixel_strides, geometry.target.pixel_strides
        counts = [extent.positions for extent in (images, *area)]
        read = _pixels(counts, 4, [extent.inside for extent in area], source)
        written = _pixels(counts, 2, [range(extent.targets) for extent in area], target)
        count = even_share(len(read), self._most, ROWS)
        for first in range(0, len(read), count):
            done, some = 0, slice(first, first + count)
            for z in range(depth.positions):
                under = range(max(z, depth.inside.start), min(z + self._deep, depth.inside.stop))
                steps = [self._transform_source(new, source[1], read[some]) for new in under if new >= done]
                turns = under.start - under.start % self._deep  # of the ring, which change nothing
                done, slots = under.stop, range(under.start - turns, under.stop - turns)
                yield steps, (len(read[some]), slots, under.start - z), Address(array, z * target[1]), written[some]

    def transform_target(self, routine: Callable[..., None], start: Address, pixels: Array) -> Step:
        places = start, self._spare, self.planes
        return step(routine, self._geometry.dtype, *places, pixels, self.out_bytes, self.out_plane)

    def _transform_source(self, z: int, stride: int, pixels: Array) -> Step:
        places = Address(IMAGES, z * stride), self._zeros, self.ring.at(z % self._deep * _PLANES * self.in_plane)
        return step(_to_planes, self._geometry.dtype, *places, pixels, self.in_bytes, self.in_plane)


def _pixels(counts: Sequence[int], side: int, inside: Sequence[range], strides: Sequence[int]) -> Array:
    """For so many images, rows and columns of tiles: the offsets of a square of pixels from each tile's corner."""
    image, row, column, down, right = np.ix_(*map(range, (*counts, side, side)))
    y, x = 2 * row + down, 2 * column + right
    is_inside = (y >= inside[0].start) & (y < inside[0].stop) & (x >= inside[1].start) & (x < inside[1].stop)
    return np.where(is_inside, image * strides[0] + y * strides[2] + x * strides[3], _OUTSIDE).reshape(-1, side**2)


def _each_vector(
    dtype: DType,
    side: int,
    image: Pointer,
    outside: Pointer,
    planes: Pointer,
    tiles: Table,
    nbytes: Value,
    apart: Value,
) -> Iterator[tuple[list[Pointer], list[Pointer]]]:
    """Emits loops over tiles and vectors of channels, in which it yields once: where the pixels and the planes are."""
    code = nbytes.code
    with code.loop(0, tiles.length) as tile:
        offsets = [tiles.start.load(tile * side**2 + i) for i in range(side**2)]
        pixels = [offset.binary("==", _OUTSIDE).select(outside.address, image.address + offset) for offset in offsets]
        with code.loop(0, nbytes, VECTOR_BYTES) as channel:
            first = planes + (tile * nbytes + channel)
            places = [(first + apart * i).view(dtype) for i in range(_PLANES)]
            yield [code.pointer(pixel + channel, dtype) for pixel in pixels], places


def _along_both_axes(transform: Callable[..., Sequence[Value]], side: int, square: Sequence[Pointer]) -> list[Value]:
    rows = [transform(*(at.load(0, at.lanes) for at in square[i : i + side])) for i in range(0, side**2, side)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _to_planes(dtype: DType, state: State, *arguments: Any) -> None:
    for pixels, planes in _each_vector(dtype, 4, *arguments):
        values = _along_both_axes(lambda a, b, c, d: (a - c, b + c, c - b, b - d), 4, pixels)
        for plane, value in zip(planes, values, strict=True):
            plane.store(value)


def _from_planes(dtype: DType, state: State, *arguments: Any) -> None:
    flaws = Variable(state.words.code.constant(0, dtype, VECTOR_BYTES // dtype.itemsize))  # NaN unless all is finite
    for pixels, planes in _each_vector(dtype, 2, *arguments):
        values = _along_both_axes(lambda a, b, c, d: (a + b + c, b - c - d), 4, planes)
        for pixel, value in zip(pixels, values, strict=True):
            pixel.store(value)
        flaws.set(multiply_add((values[0] + values[1]) + (values[2] + values[3]), 0, flaws.get()))
    state.flag(NOT_FINITE, flaws.get().binary("!=", 0).any())


def _grads_to_planes(dtype: DType, state: State, *arguments: Any) -> None:
    """The adjoint of `_from_planes`."""
    for pixels, planes in _each_vector(dtype, 2, *arguments):
        for plane, value in zip(planes, _along_both_axes(lambda a, b: (a, a + b, a - b, -b), 2, pixels), strict=True):
            plane.store(value)
