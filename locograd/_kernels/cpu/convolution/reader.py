"""Says where a band of a convolution finds an operand's pixels, and copies them there if it must."""

from collections.abc import Sequence
from math import prod

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.bands import Axis, Images
from locograd._kernels.cpu.convolution.memory import copy_runs, fill, gather
from locograd._kernels.cpu.convolution.program import LINE_BYTES, Address, Program, Step, offsets_of, pairs
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

_CONFLICTING_BYTES = 1024  # pixels that are a multiple of this apart compete for a few cache sets


class Reader:
    """Where a band finds an operand's pixels: in place, or in a copy that has the padding and the channels last.

    `channels` are the offsets in the operand of the channels to be read. If they are to fill `vectors`, they are made
    consecutive. If those `overhang`, they are read from a copy. A plan that `skips` the padding needs none.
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
        skips: bool = False,
    ) -> None:
        size, count = dtype.itemsize, len(channels)
        self._dtype, self._array, self._axes = dtype, array, axes
        self._own_strides, self._own_channels = images.pixel_strides, channels
        self._is_consecutive = bool((np.diff(channels) == size).all())
        # A few channels, as of a photograph, are as well left first.
        stay_first = (
            not (self._is_consecutive or vectors) and 2 * count * size < VECTOR_BYTES and images.strides[-1] == size
        )
        is_padded = not skips and any(axis.is_padded for axis in axes)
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

    def positions(self, positions: Sequence[Array]) -> Array:
        return self.pixels([own * axis.source_step for own, axis in zip(positions, self._axes, strict=True)])

    def pixels(self, pixels: Sequence[Array]) -> Array:
        """The offsets of a box of pixels, given along each axis."""
        return offsets_of(*(own * stride for own, stride in zip(pixels, self.strides, strict=True)))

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
