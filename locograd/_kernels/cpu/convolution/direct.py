"""Plans a convolution and its gradients as implicit GEMM: the windows of a band are read where they lie.

Vectors run along the channels of a group. Groups too small for that, as in a depthwise convolution, lie side by side in
a vector, and each lane multiplies its own pixels: *channelwise*.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.bands import Axis, Bands, Box, Geometry, band_shape, boxes, count_boxes, split
from locograd._kernels.cpu.convolution.memory import add_up, check, fill, gather
from locograd._kernels.cpu.convolution.product import (
    CHANNELWISE,
    ROWS,
    Panels,
    best_fold,
    cost,
    lanes_of,
    multiply,
    whole_columns,
)
from locograd._kernels.cpu.convolution.program import IMAGES, OTHER, RESULT, Address, Loop, Program, offsets_of, pairs
from locograd._kernels.cpu.convolution.reader import Reader
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

_BAND_BYTES, _LARGEST_BAND_BYTES = 128 << 10, 512 << 10  # large weights want more pixels for each pass over them
_MOST_POSITIONS = 2048  # of a band
_MOST_CHANNELWISE = 8  # weights of a group for each tap
_MOST_BOXES, _LONGEST_SKIPPING = 256, 16  # of all kinds of bands, and taps along an axis: each takes time to plan
_COPY_COST = 6  # of a vector, in multiply-adds
# Pixels that a weight's gradient adds one by one. With few sums, short blocks spread the prefetching more evenly.
_DEEPEST, _SHALLOW, _SMALL_SUMS_BYTES = 256, 64, 32 << 10


class _Side(NamedTuple):
    """An operand of the weight's gradient."""

    reader: Reader
    elements: Array  # the offsets of a group's, from a position
    groups: Array  # the offset of each group
    in_weight: Array  # the offset that each element contributes


def plan_convolution(geometry: Geometry) -> Program:
    """Also the input's gradient. It raises the flags of the weight before it does anything else."""
    plan, dtype = _Planner(geometry, RESULT), geometry.dtype
    program, source, (in_weight, out_weight) = plan.program, plan.source, geometry.weight_offsets()
    terms = offsets_of(geometry.tap_offsets(), in_weight)
    depth = len(terms) // prod(len(axis.phases) for axis in plan.axes)
    together = len(plan.channels) if (np.diff(plan.channels) == dtype.itemsize).all() else 1
    fold = CHANNELWISE if plan.is_channelwise else best_fold(dtype, together, depth, plan.columns)
    panels = Panels(dtype, plan.groups, plan.columns, len(terms), fold)
    weights = program.allocate(panels.nbytes)
    steps = [fill(dtype, weights, panels.nbytes, 1)] if panels.is_ragged else []  # spare lanes must raise no flag
    steps += panels.pack(Address(OTHER), weights, terms, out_weight)
    program.add([*steps, check(dtype, weights, panels.nbytes)])

    operands = source.address, weights, Address(RESULT)
    for bands in plan.bands:
        steps = source.copy([extent.inside for extent in bands.extents])
        for box in plan.boxes(bands, plan.skips):
            along = zip(box.targets, geometry.target.pixel_strides, strict=True)
            rows = pairs(source.positions(box.positions), offsets_of(*(pixels * stride for pixels, stride in along)))
            terms = pairs(offsets_of(source.pixels(box.reach), plan.channels), plan.term_numbers(box))
            steps += panels.multiply(operands, rows, terms, plan.group_bytes)
        program.add(source.clear())
        program.add(steps, bands.shifts, bands.hints)
    return program


def plan_weight_grad(geometry: Geometry) -> Program:
    """The terms of its products are pixels. It raises the flags of its result."""
    plan, dtype, target = _Planner(geometry, OTHER), geometry.dtype, geometry.target
    program, source, (in_weight, out_weight) = plan.program, plan.source, geometry.weight_offsets()
    pixels, columns = [Axis(axis.target, axis.target) for axis in plan.axes], plan.columns
    overhang = plan.overhang or columns < lanes_of(dtype)
    grads = Reader(program, dtype, OTHER, target, pixels, plan.shape, target.channel_offsets, True, overhang)
    window = offsets_of(source.pixels([np.subtract(axis.reach, axis.reach[0]) for axis in plan.axes]), plan.channels)
    groups = np.arange(plan.groups) * plan.group_bytes
    left = _Side(source, window, groups, offsets_of(geometry.tap_offsets(), in_weight))
    right = _Side(grads, grads.channels[:columns], grads.channels[::columns], out_weight[:columns])
    is_readable = source.is_copied or np.ptp(window) >= VECTOR_BYTES - dtype.itemsize
    may_swap = is_readable and not (plan.is_channelwise or plan.skips)
    if may_swap and _cost(dtype, right, left) < 0.95 * _cost(dtype, left, right):
        left, right = right, left

    vectors, places = _cover(dtype, right.elements, plan.is_channelwise)
    row_bytes, fold = plan.groups * len(vectors) * VECTOR_BYTES, CHANNELWISE if plan.is_channelwise else 1
    rows = pairs(left.elements, np.arange(len(left.elements)) * row_bytes)
    nbytes, loops = len(rows) * row_bytes, list[tuple[Loop, int]]()
    sums, deepest = program.allocate(nbytes), _DEEPEST if nbytes > _SMALL_SUMS_BYTES else _SHALLOW
    blocks = list(whole_columns(dtype, right.groups[:, None] + vectors, left.groups, fold))
    operands = left.reader.address, right.reader.address, sums
    for bands in plan.bands:
        steps = source.copy([extent.inside for extent in bands.extents])
        steps += grads.copy([range(extent.positions) for extent in bands.extents])
        additions = np.zeros(len(rows), int)
        for box in plan.boxes(bands, plan.skips):
            terms = pairs(left.reader.positions(box.positions), right.reader.positions(box.positions))
            met = plan.term_numbers(box) if plan.skips else slice(None)
            additions[met] += -(-len(terms) // deepest)
            for some in blocks:
                steps += multiply(dtype, operands, rows[met], terms, some, fold, True, deepest=deepest)
        loops += (Loop(source.clear() + grads.clear()), 0), (Loop(steps, bands.shifts, bands.hints), additions.max())
    add_up(program, dtype, sums, nbytes, loops)

    in_sums = offsets_of(np.arange(plan.groups) * len(vectors) * VECTOR_BYTES, places)
    tables = pairs(rows[:, 1], left.in_weight), pairs(in_sums, offsets_of(out_weight[::columns], right.in_weight))
    unpack = gather(dtype, sums, Address(RESULT), *(table[table[:, 1].argsort()] for table in tables))
    program.add([unpack, check(dtype, Address(RESULT), prod(map(len, tables)) * dtype.itemsize)])
    return program


class _Planner:
    """What both plans start from: the bands, how they are read, and the columns of the products.

    `target` is the number of the target's array. If the plan `skips` the padding, it copies nothing: pixels near an
    edge have products of their own, with fewer taps.
    """

    def __init__(self, geometry: Geometry, target: int) -> None:
        dtype, source, inward, all_columns = geometry.dtype, geometry.source, geometry.inward, geometry.target.channels
        self._geometry, self._is_weight_grad, size = geometry, target == OTHER, dtype.itemsize
        self._weight_bytes = prod(geometry.sliding.kernel) * inward * all_columns * size
        budget = min(max(_BAND_BYTES, self._weight_bytes), _LARGEST_BAND_BYTES)
        self.program, self.axes = Program(), geometry.axes
        self.shape = band_shape(self.axes, source.channels * size, all_columns * size, budget, _MOST_POSITIONS)
        self.bands = list(split(geometry, self.axes, self.shape, target))

        self.is_channelwise = geometry.groups > 1 and inward * geometry.outward <= _MOST_CHANNELWISE
        self.groups, self.columns = (1, all_columns) if self.is_channelwise else (geometry.groups, geometry.outward)
        self.overhang = self.is_channelwise and all_columns % lanes_of(dtype) > 0
        channels = source.channel_offsets
        if self.is_channelwise:  # each of a group's channels is repeated in the lanes of all that group's results
            channels = channels.reshape(-1, inward).T.repeat(geometry.outward, 1).ravel()
        self.skips = not self.overhang and bool((np.diff(channels) == size).all()) and self._skipping_pays()
        options = self.is_channelwise, self.overhang, self.skips
        self.source = Reader(self.program, dtype, IMAGES, source, self.axes, self.shape, channels, *options)
        # The offsets of a group's channels, and the bytes to the next group.
        self.channels = self.source.channels[::all_columns] if self.is_channelwise else self.source.channels[:inward]
        self.group_bytes = int(self.source.channels[inward]) if self.groups > 1 else 0

    def boxes(self, bands: Bands, skips: bool) -> list[Box]:
        """A weight's gradient wants long sums, so each tap has one box, unless a block needs several taps as rows."""
        found = boxes(self.axes, bands.extents, skips, self._is_weight_grad and not self.is_channelwise)
        return [box for box in found if all(map(len, box.taps)) or not self._is_weight_grad]

    def term_numbers(self, box: Box) -> Array:
        """Counts each channel of each tap."""
        lengths = (*self._geometry.sliding.kernel, self._geometry.inward)
        return offsets_of(*(taps * prod(lengths[i:]) for i, taps in enumerate(box.taps)), np.arange(lengths[-1]))

    def _skipping_pays(self) -> bool:
        lanes = lanes_of(self._geometry.dtype)
        # A weight's gradient with few or ragged columns may do better with its vectors along the window.
        if self._is_weight_grad and not self.is_channelwise and (self.columns % lanes or self.columns == lanes):
            return False
        if not any(axis.is_padded for axis in self.axes) or max(self._geometry.sliding.kernel) > _LONGEST_SKIPPING:
            return False
        if sum(count_boxes(self.axes, bands.extents) for bands in self.bands) > _MOST_BOXES:
            return False
        source = self._geometry.source
        return self._cost(True) < self._cost(False) + prod(source.shape) / lanes * _COPY_COST

    def _cost(self, skips: bool) -> float:
        vectors, total = -(-self.columns // lanes_of(self._geometry.dtype)), 0.0
        fetching = ROWS * (self._weight_bytes > _LARGEST_BAND_BYTES)  # from beyond L2, as if for so many more pixels
        for bands in self.bands:
            for box in self.boxes(bands, skips):
                pixels, terms = prod(map(len, box.positions)), prod(map(len, box.taps)) * self._geometry.inward
                sides = (terms, pixels + fetching) if self._is_weight_grad else (pixels + fetching, terms)
                total += len(bands.shifts) * self.groups * cost(*sides, vectors)
        return total


def _cost(dtype: DType, left: _Side, right: _Side) -> float:
    return cost(len(left.elements), _DEEPEST, len(_cover(dtype, right.elements)[0]))


def _cover(dtype: DType, offsets: Array, overhangs: bool = False) -> tuple[Array, Array]:
    """The offsets of few vectors that hold all these elements, and each element's place in those laid end to end.

    Unless it `overhangs`, or is the only one, the last vector ends with the last element.
    """
    starts: list[int] = []
    numbers, size = np.empty(len(offsets), np.int64), dtype.itemsize
    for i, offset in sorted(enumerate(offsets.tolist()), key=lambda item: item[1]):
        if not starts or offset - starts[-1] >= VECTOR_BYTES:
            starts.append(offset)
        numbers[i] = len(starts) - 1
    if not overhangs and len(starts) > 1:
        starts[-1] = offsets.max() + size - VECTOR_BYTES
    vectors = np.array(starts)
    return vectors, numbers * VECTOR_BYTES + offsets - vectors[numbers]
