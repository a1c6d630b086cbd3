"""Splits a convolution into *bands*, boxes of positions whose pixels stay in cache, and pads a band's pixels.

The input's gradient is a convolution too. Its pixels that are a stride apart meet the same taps: they are a *phase*.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.memory import copy_runs, fill, gather
from locograd._kernels.cpu.convolution.product import even_share
from locograd._kernels.cpu.convolution.program import (
    IMAGES,
    LINE_BYTES,
    Address,
    Program,
    Step,
    offsets_of,
    pairs,
)
from locograd._kernels.cpu.simd.values import VECTOR_BYTES
from locograd._ops.nn.sliding import Sliding

_CONFLICTING_BYTES = 1024  # pixels that are a multiple of this apart compete for a few cache sets


class Phase(NamedTuple):
    start: int  # its first pixel in the target
    taps: Shape
    reach: Shape  # for each tap, the pixel of the source that it meets at position zero


class Axis(NamedTuple):
    """From one *position* to the next, the window moves by `source_step`, and each phase by `target_step`."""

    source: int
    target: int
    source_step: int = 1
    target_step: int = 1
    phases: tuple[Phase, ...] = (Phase(0, (0,), (0,)),)

    @property
    def positions(self) -> int:
        return -(-self.target // self.target_step)

    @property
    def reach(self) -> list[int]:
        return sorted({pixel for phase in self.phases for pixel in phase.reach}) or [0]

    def span(self, positions: int) -> int:
        """How many pixels of the source, padding included, lie under so many positions."""
        return (positions - 1) * self.source_step + self.reach[-1] - self.reach[0] + 1


class Images(NamedTuple):
    """The layout of an array of images."""

    shape: Shape
    strides: Shape

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def pixel_strides(self) -> Shape:
        return self.strides[0], *self.strides[2:]

    @property
    def channel_offsets(self) -> Array:
        return np.arange(self.channels) * self.strides[1]

    @staticmethod
    def channels_last(shape: Shape, dtype: DType) -> "Images":
        after = [shape[1] * prod(shape[axis:]) * dtype.itemsize for axis in range(2, len(shape) + 1)]
        return Images(shape, (after[0], dtype.itemsize, *after[1:]))


class Geometry(NamedTuple):
    """All that a plan depends on. For the weight's gradient, `target` is the result's gradient."""

    dtype: DType
    groups: int
    sliding: Sliding
    source: Images
    target: Images
    weight_strides: Shape
    is_transposed: bool = False  # for the input's gradient

    @property
    def axes(self) -> list[Axis]:
        """The batch, and the spatial axes."""
        axes, sliding = [Axis(self.source.shape[0], self.target.shape[0])], self.sliding
        along = sliding.kernel, sliding.stride, sliding.padding, sliding.dilation
        for *lengths, taps, stride, padding, gap in zip(
            self.source.shape[2:], self.target.shape[2:], *along, strict=True
        ):
            reach = np.arange(taps) * gap - padding
            if self.is_transposed:
                met = [np.flatnonzero((start - reach) % stride == 0) for start in range(min(stride, lengths[1]))]
                phases = [
                    Phase(i, (*own.tolist(),), (*((i - reach[own]) // stride).tolist(),)) for i, own in enumerate(met)
                ]
                axes.append(Axis(lengths[0], lengths[1], 1, stride, tuple(phases)))
            else:
                axes.append(Axis(lengths[0], lengths[1], stride, 1, (Phase(0, (*range(taps),), (*reach.tolist(),)),)))
        return axes

    @property
    def inward(self) -> int:
        """The source's channels in a group."""
        return self.source.channels // self.groups

    @property
    def outward(self) -> int:
        return self.target.channels // self.groups

    def weight_offsets(self) -> tuple[Array, Array]:
        """Those of the source's channels in a group, and those of all the target's channels."""
        first, second = self.weight_strides[:2]
        inward, outward, groups = np.arange(self.inward), np.arange(self.outward), np.arange(self.groups)
        if self.is_transposed:
            return inward * first, offsets_of(groups * self.inward * first, outward * second)
        return inward * second, np.arange(self.target.channels) * first


class Extent(NamedTuple):
    """A band along one axis."""

    positions: int
    targets: int  # pixels
    inside: range  # the source's pixels that are not padding, counted from the first under the band


class Bands(NamedTuple):
    """Bands that differ only in where they are."""

    extents: tuple[Extent, ...]
    shifts: Array  # for each, to its corner in the source, which may lie in the padding, and in the target
    hints: Array


def band_shape(axes: Sequence[Axis], source_bytes: int, target_bytes: int, budget: int, most: int) -> list[int]:
    """At `most` so many positions, whose pixels of so many bytes take about `budget`. Rows are split last."""
    shape = [axis.positions for axis in axes]

    def fits() -> bool:
        source = prod(min(axis.span(n), n * len(axis.reach)) for axis, n in zip(axes, shape, strict=True))
        target = prod(axis.target_step * n for axis, n in zip(axes, shape, strict=True))
        return prod(shape) <= most and source * source_bytes + target * target_bytes <= budget

    for i, axis in enumerate(axes):
        # In a band thinner than its halo, copying would outweigh the rest.
        thinnest = min(axis.positions, max(1, 2 * (axis.span(1) // axis.source_step - 1)))
        while shape[i] > thinnest and not fits():
            shape[i] = max(thinnest, shape[i] * 7 // 8)
        shape[i] = even_share(axis.positions, shape[i])
    return shape


def split(geometry: Geometry, axes: Sequence[Axis], shape: Sequence[int], target: int) -> Iterator[Bands]:
    """`target` is the number of the target's array."""
    source_strides, target_strides = geometry.source.pixel_strides, geometry.target.pixel_strides
    for kinds in product(*(_extents(axis, length).items() for axis, length in zip(axes, shape, strict=True))):
        extents, corners, places, read, written = [], [], [], [], []
        for axis, (extent, starts), across, along in zip(axes, kinds, source_strides, target_strides, strict=True):
            extents.append(extent)
            corners.append((np.array(starts) * axis.source_step + axis.reach[0]) * across)
            places.append(np.array(starts) * axis.target_step * along)
            met = np.zeros(axis.span(extent.positions), bool)
            for pixel in axis.reach:
                met[pixel - axis.reach[0] :: axis.source_step][: extent.positions] = True
            read.append((np.flatnonzero(met[extent.inside.start : extent.inside.stop]) + extent.inside.start) * across)
            written.append(np.arange(extent.targets) * along)
        shifts = np.zeros((prod(map(len, corners)), 3), np.int64)
        shifts[:, IMAGES], shifts[:, target] = offsets_of(*corners), offsets_of(*places)
        hints = _lines(geometry.source, read) + IMAGES, _lines(geometry.target, written) + target
        yield Bands(tuple(extents), shifts, np.concatenate(hints))


def _extents(axis: Axis, length: int) -> dict[Extent, list[int]]:
    """Each kind of band along an axis, with the positions where such ones start."""
    kinds: dict[Extent, list[int]] = {}
    low, window = axis.reach[0], axis.span(1)
    for start in range(0, axis.positions, length):
        count, corner = min(length, axis.positions - start), start * axis.source_step + low
        span = (count - 1) * axis.source_step + window
        inside = range(min(max(-corner, 0), span), max(min(axis.source - corner, span), 0))
        targets = min(count * axis.target_step, axis.target - start * axis.target_step)
        kinds.setdefault(Extent(count, targets, inside), []).append(start)
    return kinds


def _lines(images: Images, pixels: Sequence[Array]) -> Array:
    channels = np.unique(images.channel_offsets & -LINE_BYTES)
    return np.unique(offsets_of(*pixels, channels) & -LINE_BYTES)


class Reader:
    """Where a band finds an operand's pixels: in place, or in a copy that has the padding and the channels last.

    `channels` are the offsets in the operand of the channels to be read. If they are to fill `vectors`, they are made
    consecutive. If those `overhang`, they are read from a copy.
    """

    def __init__(
        self,
        program: Program,
        dtype: DType,
        array: int,
        images: Images,
        axes: Sequence[Axis],
        shape: Sequence[int],
        channels: Array,
        vectors: bool = False,
        overhang: bool = False,
    ) -> None:
        size, count = dtype.itemsize, len(channels)
        self._dtype, self._array, self._axes = dtype, array, axes
        self._own_strides, self._own_channels = images.pixel_strides, channels
        self._is_consecutive = bool((np.diff(channels) == size).all())
        # A few channels, as of a photograph, are as well left first.
        stay_first = (
            not (self._is_consecutive or vectors) and 2 * count * size < VECTOR_BYTES and images.strides[-1] == size
        )
        is_padded = any(axis.reach[0] < 0 or axis.reach[0] + axis.span(axis.positions) > axis.source for axis in axes)
        self.is_copied = is_padded or overhang or not (self._is_consecutive or stay_first)
        self.address, self.strides, self.channels = Address(array), images.pixel_strides, channels
        if self.is_copied:
            spans = [axis.span(length) for axis, length in zip(axes, shape, strict=True)]
            pixel = size if stay_first else count * size + LINE_BYTES * (count * size % _CONFLICTING_BYTES == 0)
            self.strides = tuple(pixel * prod(spans[i + 1 :]) for i in range(len(spans)))
            plane = prod(spans) * pixel + LINE_BYTES
            self.channels = np.arange(count) * (plane if stay_first else size)
            self._nbytes = plane * count if stay_first else plane
            self.address = program.allocate(self._nbytes)

    def positions(self, counts: Sequence[int]) -> Array:
        along = zip(self._axes, counts, self.strides, strict=True)
        return offsets_of(*(np.arange(count) * axis.source_step * stride for axis, count, stride in along))

    def taps(self, phases: Sequence[Phase]) -> Array:
        along = zip(self._axes, phases, self.strides, strict=True)
        return offsets_of(*((np.array(phase.reach) - axis.reach[0]) * stride for axis, phase, stride in along))

    def clear(self) -> list[Step]:
        """Once for all bands of a kind, which leave the same padding untouched."""
        return [fill(self._dtype, self.address, self._nbytes)] if self.is_copied else []

    def copy(self, inside: Sequence[range]) -> list[Step]:
        if not (self.is_copied and all(inside)):
            return []
        size, ends = self._dtype.itemsize, (Address(self._array), self.address)
        both = zip(inside, self._own_strides, self.strides, strict=True)
        *others, row = (np.outer(pixels, strides) for pixels, *strides in both)
        channels, steps = pairs(self._own_channels, self.channels), (self._own_strides[-1], self.strides[-1])
        if self._is_consecutive and steps == (len(channels) * size,) * 2:
            return [copy_runs(*ends, _joined(*others, row[:1]), len(row) * len(channels) * size)]
        if self._is_consecutive:
            return [copy_runs(*ends, _joined(*others, row), len(channels) * size)]
        if steps == (size, size):
            return [copy_runs(*ends, _joined(channels, *others, row[:1]), len(row) * size)]
        if len(channels) * size >= VECTOR_BYTES:
            return [gather(self._dtype, *ends, _joined(*others, row), channels)]
        return [gather(self._dtype, *ends, _joined(*others), _joined(row, channels))]


def _joined(*tables: Array) -> Array:
    return pairs(*(offsets_of(*(table[:, side] for table in tables)) for side in (0, 1)))
