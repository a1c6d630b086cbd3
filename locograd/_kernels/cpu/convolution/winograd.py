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
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.bands import Axis, Bands, Geometry, Images, Phase, band_shape, split
from locograd._kernels.cpu.convolution.memory import Sums, check, fill, gather
from locograd._kernels.cpu.convolution.product import ROWS, Panels, even_share, multiply, whole_columns
from locograd._kernels.cpu.convolution.program import (
    ABSOLUTE,
    IMAGES,
    LINE_BYTES,
    NOT_FINITE,
    OTHER,
    RESULT,
    Address,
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
    dtype, deep, size = geometry.dtype, geometry.sliding.kernel[0], geometry.dtype.itemsize
    panels, (in_weight, out_weight) = (
        Panels(dtype, 1, geometry.outward, deep * geometry.inward),
        geometry.weight_offsets(),
    )
    apart = panels.nbytes + LINE_BYTES
    taps, weights = program.allocate(9 * panels.nbytes), program.allocate(_PLANES * apart)
    slices, window = _tap_offsets(geometry)
    steps = panels.pack(
        Address(OTHER), taps, offsets_of(slices, in_weight), out_weight, pairs(window, np.arange(9) * panels.nbytes)
    )
    program.add([*steps, check(dtype, taps, 9 * panels.nbytes)])
    program.add(_mix(dtype, False, taps, panels.nbytes, weights, apart, panels.nbytes))

    tiles = _Tiles(program, geometry, _FEW_TILES if _PLANES * panels.nbytes <= _SMALL_WEIGHT_BYTES else _MANY_TILES)
    for bands in split(geometry, tiles.axes, tiles.shape, RESULT):
        steps, products = list[Step](), dict[Any, list[Step]]()
        for transforms, under, first_tap, target, pixels in tiles.walk(bands, RESULT):
            if (key := (len(pixels), first_tap, *under)) not in products:
                rows = np.outer(range(len(pixels)), (tiles.in_bytes, tiles.out_bytes))
                terms = offsets_of(under, np.arange(geometry.inward) * size)
                repeats = _PLANES, tiles.in_plane, apart, tiles.out_plane
                operands = tiles.ring, weights, tiles.planes
                products[key] = list(panels.multiply(operands, rows, terms, 0, first_tap * geometry.inward, repeats))
            steps += *transforms, *products[key], tiles.transform_target(_from_planes, target, pixels)
        program.add(steps, bands.shifts, bands.hints)
    return program


def plan_weight_grad(geometry: Geometry) -> Program:
    """It raises the flags of its result."""
    program, geometry = Program(), _as_volumes(geometry)
    dtype, deep, size, inward = geometry.dtype, geometry.sliding.kernel[0], geometry.dtype.itemsize, geometry.inward
    tiles = _Tiles(program, geometry, _MANY_TILES)
    nbytes = deep * inward * tiles.out_bytes
    apart = nbytes + LINE_BYTES
    sums = Sums(program, dtype, _PLANES * apart)
    blocks = list(whole_columns(dtype, np.arange(0, tiles.out_bytes, VECTOR_BYTES)[None]))
    for bands in split(geometry, tiles.axes, tiles.shape, OTHER):
        steps, products, additions = list[Step](), dict[Any, list[Step]](), 0
        for transforms, under, first_tap, grads, pixels in tiles.walk(bands, OTHER):
            if under and (key := (len(pixels), first_tap, *under)) not in products:
                channels = offsets_of(under, np.arange(inward) * size)
                rows = pairs(channels, (first_tap * inward + np.arange(len(channels))) * tiles.out_bytes)
                terms = np.outer(range(len(pixels)), (tiles.in_bytes, tiles.out_bytes))
                operands, repeats = (
                    (tiles.ring, tiles.planes, sums.address),
                    (_PLANES, tiles.in_plane, tiles.out_plane, apart),
                )
                products[key] = [
                    one for own in blocks for one in multiply(dtype, operands, rows, terms, own, 1, True, repeats)
                ]
            if under:
                steps += *transforms, tiles.transform_target(_grads_to_planes, grads, pixels), *products[key]
                additions += 1
        sums.add(steps, bands.shifts, bands.hints, additions)
    sums.finish()

    taps, (slices, window), (in_weight, out_weight) = (
        program.allocate(9 * nbytes),
        _tap_offsets(geometry),
        geometry.weight_offsets(),
    )
    in_taps = offsets_of(np.arange(9) * nbytes, np.arange(deep * inward) * tiles.out_bytes)
    outer, inner = (
        pairs(in_taps, offsets_of(window, slices, in_weight)),
        pairs(np.arange(geometry.outward) * size, out_weight),
    )
    unpack = gather(dtype, taps, Address(RESULT), outer[outer[:, 1].argsort()], inner)
    program.add(
        [
            *_mix(dtype, True, sums.address, apart, taps, nbytes, nbytes),
            unpack,
            check(dtype, Address(RESULT), 9 * nbytes),
        ]
    )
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


def _tap_offsets(geometry: Geometry) -> tuple[Array, Array]:
    """Those in the weight of the window's slices and of a slice's taps, in the order of the pixels that they meet."""
    along = zip(geometry.sliding.kernel, geometry.weight_strides[2:], strict=True)
    slices, *others = (np.arange(taps)[:: -1 if geometry.is_transposed else 1] * stride for taps, stride in along)
    return slices, offsets_of(*others)


@cache
def _tap_transform(dtype: DType) -> Array:
    """From taps to planes. Programs hold its address, so it is never freed."""
    return np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS).astype(dtype)


def _mix(
    dtype: DType, is_adjoint: bool, source: Address, across: int, target: Address, along: int, nbytes: int
) -> list[Step]:
    """Transform taps, `across` bytes apart, into planes, `along` bytes apart; or planes into taps."""
    matrix = _tap_transform(dtype).T if is_adjoint else _tap_transform(dtype)
    rows = np.outer(range(matrix.shape[0]), (matrix.strides[0], along))
    terms = np.outer(range(matrix.shape[1]), (matrix.strides[1], across))
    (columns,) = whole_columns(dtype, np.zeros((1, 1), np.int64))
    operands, repeats = (
        (Address(ABSOLUTE, matrix.ctypes.data), source, target),
        (nbytes // VECTOR_BYTES, 0, *[VECTOR_BYTES] * 2),
    )
    return list(multiply(dtype, operands, rows, terms, columns, repeats=repeats))


class _Tiles:
    """Bands of tiles, and scratch memory for the planes of `most` tiles: the source's `ring`, and the target's."""

    def __init__(self, program: Program, geometry: Geometry, most: int) -> None:
        self._geometry, self._deep, size = geometry, geometry.sliding.kernel[0], geometry.dtype.itemsize
        self.in_bytes, self.out_bytes = geometry.inward * size, geometry.outward * size  # of a tile in a plane
        batch, depth, *others = geometry.axes
        tiled = [Axis(*axis[:2], 2, 2, (Phase(0, (), (*range(axis.reach[0], axis.reach[0] + 4),)),)) for axis in others]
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
        program.add(
            [fill(geometry.dtype, self._zeros, self.in_bytes), fill(geometry.dtype, self._spare, self.out_bytes)]
        )

    def walk(self, bands: Bands, array: int) -> Iterator[tuple[list[Step], list[int], int, Address, Array]]:
        """For a few tiles of a slice of the target, which is `array`, at a time, it gives:

        the steps that bring the ring up to date; the offsets in it of the slices under the window; the tap that meets
        the first of those; where the target's slice is; and the offsets in that of each tile's pixels.
        """
        geometry, (images, depth, *area) = self._geometry, bands.extents
        source, target = geometry.source.pixel_strides, geometry.target.pixel_strides
        counts = [extent.positions for extent in (images, *area)]
        read = _pixels(counts, 4, [extent.inside for extent in area], source)
        written = _pixels(counts, 2, [range(extent.targets) for extent in area], target)
        count, slot = even_share(len(read), self._most, ROWS), _PLANES * self.in_plane
        for first in range(0, len(read), count):
            done = 0
            for z in range(depth.positions):
                under = range(max(z, depth.inside.start), min(z + self._deep, depth.inside.stop))
                steps = []
                for new in range(max(done, under.start), under.stop):
                    ends = Address(IMAGES, new * source[1]), self._zeros, self.ring.at(new % self._deep * slot)
                    steps.append(
                        step(
                            _to_planes, geometry.dtype, *ends, read[first : first + count], self.in_bytes, self.in_plane
                        )
                    )
                done, slots = under.stop, [seen % self._deep * slot for seen in under]
                yield steps, slots, under.start - z, Address(array, z * target[1]), written[first : first + count]

    def transform_target(self, routine: Callable[..., None], start: Address, pixels: Array) -> Step:
        return step(
            routine, self._geometry.dtype, start, self._spare, self.planes, pixels, self.out_bytes, self.out_plane
        )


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
