"""Plans a convolution and its gradients as implicit GEMM: the windows of a band are read where they lie.

Vectors run along the channels of a group. Groups too small for that, as in a depthwise convolution, lie side by side in
a vector, and each lane multiplies its own pixels: *channelwise*.
"""

from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._kernels.cpu.convolution.bands import Axis, Geometry, Reader, band_shape, split
from locograd._kernels.cpu.convolution.memory import Sums, check, fill, gather
from locograd._kernels.cpu.convolution.product import CHANNELWISE, Panels, cost, lanes_of, multiply, whole_columns
from locograd._kernels.cpu.convolution.program import IMAGES, OTHER, RESULT, Address, Program, offsets_of, pairs
from locograd._kernels.cpu.simd.values import VECTOR_BYTES

_BAND_BYTES, _LARGEST_BAND_BYTES = 128 << 10, 512 << 10  # large weights want more pixels for each pass over them
_MOST_POSITIONS = 2048  # of a band
_MOST_CHANNELWISE = 8  # weights of a group for each tap
_DEEPEST = 256  # pixels that a weight's gradient adds one by one


def plan_convolution(geometry: Geometry) -> Program:
    """Also the input's gradient. It raises the flags of the weight before it does anything else."""
    program, axes, dtype, target = Program(), geometry.axes, geometry.dtype, geometry.target
    shape, is_channelwise = _band_shape(geometry, axes), _is_channelwise(geometry)
    source, channels, group_bytes = _source(program, geometry, axes, shape)
    groups, columns = (1, target.channels) if is_channelwise else (geometry.groups, geometry.outward)
    in_weight, out_weight = geometry.weight_offsets()
    phases = list(product(*(axis.phases for axis in axes)))
    terms = [offsets_of(source.taps(phase), channels) for phase in phases]
    fold = CHANNELWISE if is_channelwise else _best_fold(dtype, channels, sum(map(len, terms)) // len(terms), columns)
    layouts = [Panels(dtype, groups, columns, len(own), fold) for own in terms]
    starts = np.cumsum([0, *(panels.nbytes for panels in layouts)]).tolist()
    weights = program.allocate(starts[-1])

    steps = [fill(dtype, weights, starts[-1], 1)] if layouts[0].is_ragged else []  # spare lanes must raise no flag
    for phase, panels, start in zip(phases, layouts, starts, strict=False):
        taps = (
            np.multiply(own.taps, stride) for own, stride in zip(phase[1:], geometry.weight_strides[2:], strict=True)
        )
        steps += panels.pack(Address(OTHER), weights.at(start), offsets_of(*taps, in_weight), out_weight)
    program.add([*steps, check(dtype, weights, starts[-1])])

    for extents, shifts, hints in split(geometry, axes, shape, RESULT):
        steps = source.copy([extent.inside for extent in extents])
        for phase, own, panels, start in zip(phases, terms, layouts, starts, strict=False):
            along = zip(phase, extents, axes, target.pixel_strides, strict=True)
            pixels = [
                np.arange(p.start, extent.targets, axis.target_step) * stride for p, extent, axis, stride in along
            ]
            if all(map(len, pixels)):
                rows = pairs(source.positions(list(map(len, pixels))), offsets_of(*pixels))
                steps += panels.multiply((source.address, weights.at(start), Address(RESULT)), rows, own, group_bytes)
        program.add(source.clear())
        program.add(steps, shifts, hints)
    return program


def plan_weight_grad(geometry: Geometry) -> Program:
    """The terms of its products are pixels. It raises the flags of its result."""
    program, axes, dtype, target = Program(), geometry.axes, geometry.dtype, geometry.target
    shape, is_channelwise, lanes = _band_shape(geometry, axes), _is_channelwise(geometry), lanes_of(dtype)
    groups, outward = (1, target.channels) if is_channelwise else (geometry.groups, geometry.outward)
    source, channels, group_bytes = _source(program, geometry, axes, shape)
    overhang = outward % lanes > 0 if is_channelwise else outward < lanes
    pixels = [Axis(axis.target, axis.target) for axis in axes]
    grads = Reader(program, dtype, OTHER, target, pixels, shape, target.channel_offsets, True, overhang)

    # Each operand's offsets in a group and to each group, with those in the weight. The second one fills the vectors.
    in_weight, out_weight = geometry.weight_offsets()
    taps = (
        np.arange(n) * stride for n, stride in zip(geometry.sliding.kernel, geometry.weight_strides[2:], strict=True)
    )
    window = offsets_of(source.taps([axis.phases[0] for axis in axes]), channels)
    sides = [
        (source, window, np.arange(groups) * group_bytes, offsets_of(*taps, in_weight)),
        (grads, grads.channels[:outward], grads.channels[::outward], out_weight[:outward]),
    ]
    if not is_channelwise and (source.is_copied or np.ptp(window) >= VECTOR_BYTES - dtype.itemsize):
        costs = [cost(len(a[1]), _DEEPEST, len(_cover(dtype, b[1])[0])) for a, b in (sides, sides[::-1])]
        sides = sides[::-1] if costs[1] < 0.95 * costs[0] else sides
    (left, rows, left_groups, row_weight), (right, elements, right_groups, column_weight) = sides
    vectors, places = _cover(dtype, elements, is_channelwise)
    row_bytes, fold = groups * len(vectors) * VECTOR_BYTES, CHANNELWISE if is_channelwise else 1
    row_sums, sums = np.arange(len(rows)) * row_bytes, Sums(program, dtype, len(rows) * row_bytes)
    blocks = list(whole_columns(dtype, right_groups[:, None] + vectors, left_groups, fold))

    for extents, shifts, hints in split(geometry, axes, shape, OTHER):
        counts = [extent.positions for extent in extents]
        steps = source.copy([extent.inside for extent in extents]) + grads.copy(list(map(range, counts)))
        terms, operands = (
            pairs(left.positions(counts), right.positions(counts)),
            (left.address, right.address, sums.address),
        )
        for columns in blocks:
            steps += multiply(dtype, operands, pairs(rows, row_sums), terms, columns, fold, True, deepest=_DEEPEST)
        program.add(source.clear() + grads.clear())
        sums.add(steps, shifts, hints, -(-len(terms) // _DEEPEST))
    sums.finish()

    in_sums = offsets_of(np.arange(groups) * len(vectors) * VECTOR_BYTES, places)
    outer, inner = pairs(row_sums, row_weight), pairs(in_sums, offsets_of(out_weight[::outward], column_weight))
    unpack = gather(dtype, sums.address, Address(RESULT), *(table[table[:, 1].argsort()] for table in (outer, inner)))
    program.add([unpack, check(dtype, Address(RESULT), len(outer) * len(inner) * dtype.itemsize)])
    return program


def _is_channelwise(geometry: Geometry) -> bool:
    return geometry.groups > 1 and geometry.inward * geometry.outward <= _MOST_CHANNELWISE


def _band_shape(geometry: Geometry, axes: Sequence[Axis]) -> list[int]:
    size, source, target = geometry.dtype.itemsize, geometry.source, geometry.target
    weight_bytes = prod(geometry.sliding.kernel) * geometry.inward * target.channels * size
    budget = min(max(_BAND_BYTES, weight_bytes), _LARGEST_BAND_BYTES)
    return band_shape(axes, source.channels * size, target.channels * size, budget, _MOST_POSITIONS)


def _source(
    program: Program, geometry: Geometry, axes: Sequence[Axis], shape: Sequence[int]
) -> tuple[Reader, Array, int]:
    """With the offsets in it of a group's channels, and the bytes to the next group."""
    dtype, source, inward, columns = geometry.dtype, geometry.source, geometry.inward, geometry.target.channels
    if _is_channelwise(geometry):  # each of a group's channels is repeated in the lanes of all that group's results
        channels = source.channel_offsets.reshape(-1, inward).T.repeat(geometry.outward, 1).ravel()
        reader = Reader(program, dtype, IMAGES, source, axes, shape, channels, True, columns % lanes_of(dtype) > 0)
        return reader, reader.channels[::columns], 0
    reader = Reader(program, dtype, IMAGES, source, axes, shape, source.channel_offsets)
    return reader, reader.channels[:inward], int(reader.channels[inward % source.channels])


def _best_fold(dtype: DType, channels: Array, terms: int, columns: int) -> int:
    is_consecutive = (np.diff(channels) == dtype.itemsize).all()
    folds = [fold for fold in (1, 2, 4) if fold == 1 or (is_consecutive and len(channels) % fold == 0)]
    return min(folds, key=lambda fold: cost(1, terms, -(-columns // lanes_of(dtype, fold)), fold))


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
