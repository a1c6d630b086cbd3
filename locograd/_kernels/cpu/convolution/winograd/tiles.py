"""Splits a window into pieces and a band into tiles, and lays out the tiles' planes.

A volume is a stack of images, its *slices*, and an image a volume of one. The same few tiles are followed through a
band's depth, and the planes of the slices under the window are kept in a ring, so that each slice is transformed once.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._kernels.cpu.convolution.bands import Axis, Bands, Geometry, Phase, band_shape
from locograd._kernels.cpu.convolution.memory import fill
from locograd._kernels.cpu.convolution.product import ROWS, even_share
from locograd._kernels.cpu.convolution.program import IMAGES, LINE_BYTES, Address, Program, Step, offsets_of, step
from locograd._kernels.cpu.convolution.winograd.transforms import OUTSIDE, PLANES, Sides, planes_of, to_planes
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

_BAND_BYTES = 128 << 10
_DEEPEST_BAND = 16  # slices


class Run(NamedTuple):
    """A piece along one axis: taps that meet pixels a position apart, in their order."""

    taps: Shape
    pixels: Shape  # under the first tile


class Piece(NamedTuple):
    number: int  # among those of all phases
    runs: tuple[Run, ...]

    @property
    def sides(self) -> Sides:
        return len(self.runs[0].taps), len(self.runs[1].taps)


class Pieces(NamedTuple):
    """Those of one phase."""

    starts: Shape  # the phase's first pixel in the target
    pieces: tuple[Piece, ...]

    @property
    def sides(self) -> Sides:
        return max(piece.sides[0] for piece in self.pieces), max(piece.sides[1] for piece in self.pieces)

    def by_planes(self) -> Iterator[tuple[int, int, list[int]]]:
        """Stretches of planes: the first, how many, and the places in `pieces` of those that have them."""
        planes = [planes_of(piece.sides) for piece in self.pieces]
        for having, stretch in groupby(
            range(PLANES), lambda plane: [i for i, own in enumerate(planes) if plane in own]
        ):
            first, *others = stretch
            if having:
                yield first, 1 + len(others), having


class Turn(NamedTuple):
    """What the products for a few tiles of one slice of the target depend on."""

    tiles: int
    phase: Pieces
    slots: range  # of the ring, which hold the slices under the window; they wrap around
    first_tap: int  # that meets the first of those


def runs_of(axis: Axis, phase: Phase) -> list[Run]:
    """As few and as even as can be. A tap that has no neighbour, as with a dilation, is alone."""
    step, taps, runs = axis.source_step, dict(zip(phase.reach, phase.taps, strict=True)), []
    for first in sorted(pixel for pixel in taps if pixel - step not in taps):
        length = next(n for n in range(len(taps) + 1) if first + n * step not in taps)
        for some in np.array_split(first + np.arange(length) * step, -(-length // 3)):
            pixels = some.tolist()
            runs.append(Run(tuple(taps[pixel] for pixel in pixels), (*pixels, pixels[-1] + step)))
    return runs


def phases_of(axes: Sequence[Axis]) -> list[Pieces]:
    """`axes` are the last two."""
    phases, count = [], 0
    for both in product(*(axis.phases for axis in axes)):
        pieces = tuple(Piece(*numbered) for numbered in enumerate(product(*map(runs_of, axes, both)), count))
        phases.append(Pieces(tuple(phase.start for phase in both), pieces))
        count += len(pieces)
    return phases


class Tiles:
    """Bands of tiles, and scratch memory for the planes of `most` tiles: the source's `ring`, and the target's."""

    def __init__(self, program: Program, geometry: Geometry, phases: Sequence[Pieces], most: int) -> None:
        self._geometry, self._phases, self._most, dtype = geometry, phases, most, geometry.dtype
        self._deep, self._pieces = geometry.sliding.kernel[0], max(len(phase.pieces) for phase in phases)
        batch, depth, *self._area = geometry.axes
        tiled = []
        for axis in self._area:
            pixels = tuple(pixel for phase in axis.phases for run in runs_of(axis, phase) for pixel in run.pixels)
            steps = 2 * axis.source_step, 2 * axis.target_step
            tiled.append(Axis(axis.source, axis.target, *steps, (Phase(0, (), pixels),)))
        self._bytes = geometry.inward * dtype.itemsize, geometry.outward * dtype.itemsize  # of a pixel
        slices = even_share(depth.target, _DEEPEST_BAND)
        budget = max(_BAND_BYTES // slices, 6 * most * (self._bytes[0] * self._pieces + self._bytes[1] * len(phases)))
        images, *area = band_shape([batch, *tiled], *self._bytes, budget, 1 << 30)
        self.axes, self.shape = [batch, depth, *tiled], [images, slices, *area]

        # The bytes to the next tile and the next plane. A cache line more keeps planes from competing for cache sets.
        self.in_tile, self.out_tile = pitches = [nbytes + -nbytes % VECTOR_BYTES for nbytes in self._bytes]
        self.in_plane, self.out_plane = ((most + -most % ROWS) * pitch + LINE_BYTES for pitch in pitches)
        self.ring = program.allocate(self._deep * self._pieces * PLANES * self.in_plane)
        self.planes = program.allocate(PLANES * self.out_plane)
        self._zeros, self._spare = map(program.allocate, pitches)
        program.add([fill(dtype, self._zeros, self.in_tile), fill(dtype, self._spare, self.out_tile)])
        if self.out_tile > self._bytes[1]:  # spare lanes are multiplied too, and subnormal ones would be slow
            program.add([fill(dtype, self.planes, PLANES * self.out_plane)])

    def offsets(self, count: int) -> Array:
        """Those of so many tiles, in a plane of the source and in one of the target."""
        return np.outer(range(count), (self.in_tile, self.out_tile))

    def channels(self, turn: Turn, places: Sequence[int]) -> tuple[Array, Array, Array]:
        """For each channel of each slice of some pieces: its offset in the ring, its number, and its piece's."""
        slots = [self._slot(z, place) for place in places for z in turn.slots]
        offsets = offsets_of(slots, np.arange(0, self._bytes[0], self._geometry.dtype.itemsize))
        piece, number = np.divmod(np.arange(len(offsets)), max(1, len(offsets) // len(places)))
        pieces = np.array([turn.phase.pieces[place].number for place in places])
        return offsets, turn.first_tap * self._geometry.inward + number, pieces[piece]

    def walk(self, bands: Bands, array: int, routine: Callable[..., None]) -> Iterator[tuple[list[Step], Turn, Step]]:
        """Each turn, with the steps that update the ring, and that of `routine` on the target, which is `array`."""
        geometry, depth = self._geometry, bands.extents[1]
        for phase in self._phases:
            read = [self._read(bands, piece) for piece in phase.pieces]
            written = self._written(bands, phase)
            count = even_share(len(written), self._most, ROWS)
            for first in range(0, len(written), count):
                done, some = 0, slice(first, first + count)
                for z in range(depth.positions):
                    under = range(max(z, depth.inside.start), min(z + self._deep, depth.inside.stop))
                    new = product(range(max(done, under.start), under.stop), enumerate(phase.pieces))
                    steps = [self._transform(seen, place, piece, read[place][some]) for seen, (place, piece) in new]
                    done, laps = under.stop, under.start - under.start % self._deep
                    turn = Turn(len(written[some]), phase, range(under.start - laps, done - laps), under.start - z)
                    places = Address(array, z * geometry.target.pixel_strides[1]), self._spare, self.planes
                    sizes = self._bytes[1], self.out_tile, self.out_plane
                    yield steps, turn, step(routine, (geometry.dtype, phase.sides), *places, written[some], *sizes)

    def _slot(self, z: int, place: int) -> int:
        return (z % self._deep * self._pieces + place) * PLANES * self.in_plane

    def _transform(self, z: int, place: int, piece: Piece, pixels: Array) -> Step:
        start = Address(IMAGES, z * self._geometry.source.pixel_strides[1])
        places = start, self._zeros, self.ring.at(self._slot(z, place))
        sizes = self._bytes[0], self.in_tile, self.in_plane
        return step(to_planes, (self._geometry.dtype, piece.sides), *places, pixels, *sizes)

    def _read(self, bands: Bands, piece: Piece) -> Array:
        along = []
        for axis, extent, run in zip(self.axes[2:], bands.extents[2:], piece.runs, strict=True):
            pixels = np.add.outer(np.arange(extent.positions) * axis.source_step, run.pixels) - axis.reach[0]
            along.append((pixels, (pixels >= extent.inside.start) & (pixels < extent.inside.stop)))
        return _pixel_offsets(bands.extents[0].positions, along, self._geometry.source.pixel_strides)

    def _written(self, bands: Bands, phase: Pieces) -> Array:
        along = []
        for axis, extent, start in zip(self._area, bands.extents[2:], phase.starts, strict=True):
            pixels = start + np.arange(2 * extent.positions).reshape(-1, 2) * axis.target_step
            along.append((pixels, pixels < extent.targets))
        return _pixel_offsets(bands.extents[0].positions, along, self._geometry.target.pixel_strides)


def _pixel_offsets(images: int, along: Sequence[tuple[Array, Array]], strides: Shape) -> Array:
    """A row for each tile. `along` each axis are the pixels of each tile, and whether they are inside the image."""
    (y, is_row), (x, is_column) = along
    offsets = (y * strides[2])[:, None, :, None] + (x * strides[3])[:, None, :]
    offsets = np.add.outer(np.arange(images) * strides[0], offsets)
    is_inside = is_row[:, None, :, None] & is_column[:, None, :]
    return np.where(is_inside, offsets, OUTSIDE).reshape(-1, y.shape[1] * x.shape[1])
