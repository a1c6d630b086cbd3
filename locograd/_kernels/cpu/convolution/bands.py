"""Splits a convolution into *bands*, boxes of positions whose pixels stay in cache.

The input's gradient is a convolution too. Its pixels that are a stride apart meet the same taps: they are a *phase*.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.product import even_share
from locograd._kernels.cpu.convolution.program import (
    IMAGES,
    LINE_BYTES,
    offsets_of,
)
from locograd._ops.nn.sliding import Sliding

_MOST_WITH_HALO = 8  # times as many positions as are asked for, if the window is very wide


class Phase(NamedTuple):
    start: int  # its first pixel in the target
    taps: Shape
    reach: Shape  # for each tap, the pixel of the source that it meets at position zero


@dataclass(frozen=True)
class Axis:
    """From one *position* to the next, the window moves by `source_step`, and each phase by `target_step`."""

    source: int
    target: int
    source_step: int = 1
    target_step: int = 1
    phases: tuple[Phase, ...] = (Phase(0, (0,), (0,)),)

    @property
    def positions(self) -> int:
        return -(-self.target // self.target_step)

    @cached_property
    def reach(self) -> list[int]:
        """That of all phases, in order."""
        return sorted({pixel for phase in self.phases for pixel in phase.reach}) or [0]

    @property
    def is_padded(self) -> bool:
        return self.reach[0] < 0 or self.reach[0] + self.span(self.positions) > self.source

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
        return [Axis(self.source.shape[0], self.target.shape[0]), *map(self._axis, range(self.sliding.ndim))]

    def _axis(self, i: int) -> Axis:
        source, target, sliding = self.source.shape[2 + i], self.target.shape[2 + i], self.sliding
        stride = sliding.stride[i]
        reach = [tap * sliding.dilation[i] - sliding.padding[i] for tap in range(sliding.kernel[i])]
        if not self.is_transposed:
            return Axis(source, target, stride, 1, (Phase(0, tuple(range(len(reach))), tuple(reach)),))
        phases = []
        for start in range(min(stride, target)):
            taps = tuple(tap for tap, pixel in enumerate(reach) if (start - pixel) % stride == 0)
            phases.append(Phase(start, taps, tuple((start - reach[tap]) // stride for tap in taps)))
        return Axis(source, target, 1, stride, tuple(phases))

    @property
    def inward(self) -> int:
        """The source's channels in a group."""
        return self.source.channels // self.groups

    @property
    def outward(self) -> int:
        return self.target.channels // self.groups

    def tap_offsets(self) -> Array:
        """Those in the weight."""
        along = zip(self.sliding.kernel, self.weight_strides[2:], strict=True)
        return offsets_of(*(np.arange(taps) * stride for taps, stride in along))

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


class Box(NamedTuple):
    """Positions of a band and taps that all meet each other, so they make one product. A field has an array an axis."""

    positions: tuple[Array, ...]
    targets: tuple[Array, ...]  # the target's pixel for each position
    taps: tuple[Array, ...]
    reach: tuple[Array, ...]  # for each tap, from the first pixel under the window


def band_shape(axes: Sequence[Axis], source_bytes: int, target_bytes: int, budget: int, most: int) -> list[int]:
    """At `most` so many positions, whose pixels of so many bytes take about `budget`. Rows are split last."""
    shape = [axis.positions for axis in axes]

    def fits() -> bool:
        source = prod(min(axis.span(n), n * len(axis.reach)) for axis, n in zip(axes, shape, strict=True))
        target = prod(axis.target_step * n for axis, n in zip(axes, shape, strict=True))
        return prod(shape) <= most and source * source_bytes + target * target_bytes <= budget

    for i, axis in enumerate(axes):
        # In a band thinner than its halo, copying would outweigh the rest.
        thinnest = max(1, 2 * (axis.span(1) // axis.source_step - 1))
        while shape[i] > thinnest and not fits():
            shape[i] = max(thinnest, shape[i] * 7 // 8)
    while prod(shape) > _MOST_WITH_HALO * most:
        shape[shape.index(max(shape))] = -(-max(shape) // 2)
    return [even_share(axis.positions, length) for axis, length in zip(axes, shape, strict=True)]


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


def boxes(axes: Sequence[Axis], extents: Sequence[Extent], skips: bool, by_taps: bool) -> list[Box]:
    """Each pair of a position and a tap is in one box, unless it `skips` those that meet in the padding.

    Each position has just one box, or if they are `by_taps`, each tap has.
    """
    along = (_sides(axis, extent, skips, by_taps) for axis, extent in zip(axes, extents, strict=True))
    return [Box(*zip(*sides, strict=True)) for sides in product(*along)]


def count_boxes(axes: Sequence[Axis], extents: Sequence[Extent]) -> int:
    """About how many boxes it takes to skip the padding."""
    return prod(len(_sides(axis, extent, True, False)) for axis, extent in zip(axes, extents, strict=True))


def _sides(axis: Axis, extent: Extent, skips: bool, by_taps: bool) -> list[tuple[Array, ...]]:
    """The fields of `Box` along one axis."""
    sides, low = [], axis.reach[0]
    for phase in axis.phases:
        targets, taps = np.arange(phase.start, extent.targets, axis.target_step), np.array(phase.taps, int)
        positions, reach = np.arange(len(targets)), np.array(phase.reach, int) - low
        # For each tap, the range of positions at which it is inside the image.
        firsts, stops = (
            np.clip(-((reach - end) // axis.source_step), 0, len(targets))
            for end in (extent.inside.start, extent.inside.stop)
        )
        if not skips:
            parts = [(slice(None), np.arange(len(taps)))]
        elif by_taps:
            ranges = dict.fromkeys(zip(firsts.tolist(), stops.tolist(), strict=True))
            parts = [(slice(first, stop), (firsts == first) & (stops == stop)) for first, stop in ranges]
        else:
            edges = sorted({0, len(targets), *firsts.tolist(), *stops.tolist()})
            parts = [(slice(first, stop), (firsts <= first) & (stop <= stops)) for first, stop in pairwise(edges)]
        sides += [(positions[some], targets[some], taps[met], reach[met]) for some, met in parts if len(targets[some])]
    return sides
