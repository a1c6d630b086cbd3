"""Says where Winograd's method pays, and plans a convolution and its gradients by it."""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._kernels.cpu.convolution.bands import Axis, Geometry, Images, split
from locograd._kernels.cpu.convolution.memory import add_up, check, fill, gather
from locograd._kernels.cpu.convolution.product import Panels, best_fold, multiply, whole_columns
from locograd._kernels.cpu.convolution.program import (
    LINE_BYTES,
    OTHER,
    RESULT,
    Address,
    Loop,
    Program,
    Step,
    offsets_of,
    pairs,
)
from locograd._kernels.cpu.convolution.winograd.tiles import Pieces, Tiles, Turn, phases_of, runs_of
from locograd._kernels.cpu.convolution.winograd.transforms import (
    PLANES,
    from_planes,
    grads_to_planes,
    planes_of,
    transform_taps,
)
from locograd._kernels.cpu.simd.values import VECTOR_BYTES
from locograd._ops.nn.sliding import Sliding

_FEWEST_TILES = 128  # that repay transforming the weights
_MOST_PRODUCTS = 0.75  # for each of the direct way's, which skips the padding and has no tiles that overhang
_LONGEST_SIDE = 9  # of a window; each piece takes memory for its planes
_FEW_TILES, _MANY_TILES = 16, 64  # at a time: few stay in L1, and many repay a pass over large weights or sums
_SMALL_WEIGHT_BYTES = 256 << 10


def is_suitable(geometry: Geometry) -> bool:
    sliding, (batch, _, *slices, _, _) = geometry.sliding, geometry.target.shape
    if (
        geometry.groups > 1
        or max(*sliding.dilation, *sliding.stride[:-2]) > 1
        or max(sliding.kernel[-2:]) > _LONGEST_SIDE
        or min(geometry.inward, geometry.outward) * geometry.dtype.itemsize < VECTOR_BYTES
    ):
        return False
    tiles, share = batch * prod(slices), 1.0
    for axis in geometry.axes[-2:]:
        runs = [runs_of(axis, phase) for phase in axis.phases]
        lengths, count = [len(run.taps) for own in runs for run in own], -(-axis.positions // 2)
        if not all(runs) or min(lengths) < 2:
            return False
        tiles *= count
        share *= count * (sum(lengths) + len(lengths)) / max(1, _count_terms(axis))
    return tiles >= _FEWEST_TILES and share <= _MOST_PRODUCTS


def plan_convolution(geometry: Geometry) -> Program:
    """Also the input's gradient. It raises the flags of the weight first, and later `NOT_FINITE` for its result."""
    program, geometry = Program(), _as_volumes(geometry)
    dtype, outward, phases = geometry.dtype, geometry.outward, phases_of(geometry.axes[2:])
    window, terms, columns = _weight_offsets(geometry)
    fold = best_fold(dtype, geometry.inward, len(terms) * len(phases[0].pieces), outward)
    panels = Panels(dtype, 1, outward, len(terms), fold)
    nbytes, apart, planes = panels.nbytes, panels.nbytes + LINE_BYTES, _count_planes(phases)
    taps, weights = program.allocate(len(window) * nbytes), program.allocate(planes * apart)
    packing = [fill(dtype, taps, len(window) * nbytes, 1)] if panels.is_ragged else []  # spare lanes raise no flag
    packing += panels.pack(Address(OTHER), taps, terms, columns, pairs(window, np.arange(len(window)) * nbytes))
    program.add([*packing, check(dtype, taps, len(window) * nbytes)])
    program.add(_transform_weights(geometry, phases, (taps, weights), nbytes, False))
    tiles = Tiles(program, geometry, phases, _FEW_TILES if planes * nbytes <= _SMALL_WEIGHT_BYTES else _MANY_TILES)
    strides = tiles.in_plane, apart, tiles.out_plane

    @cache
    def products(turn: Turn) -> list[Step]:
        steps: list[Step] = []
        for first, count, places in turn.phase.by_planes():
            offsets, numbers, pieces = tiles.channels(turn, places)
            operands, terms = _at_plane((tiles.ring, weights, tiles.planes), strides, first), pairs(offsets, numbers)
            rows, shifts = tiles.offsets(turn.tiles), pieces * PLANES * apart
            steps += panels.multiply(operands, rows, terms, shifts=shifts, repeats=(count, *strides))
        return steps

    for bands in split(geometry, tiles.axes, tiles.shape, RESULT):
        turns = tiles.walk(bands, RESULT, from_planes)
        steps = [one for before, turn, after in turns for one in (*before, *products(turn), after)]
        program.add(steps, bands.shifts, bands.hints)
    return program


def plan_weight_grad(geometry: Geometry) -> Program:
    """It raises the flags of its result."""
    program, geometry = Program(), _as_volumes(geometry)
    dtype, phases = geometry.dtype, phases_of(geometry.axes[2:])
    tiles, (window, terms, columns) = Tiles(program, geometry, phases, _MANY_TILES), _weight_offsets(geometry)
    nbytes = len(terms) * tiles.out_tile
    apart, planes, loops = nbytes + LINE_BYTES, _count_planes(phases), []
    taps, sums = program.allocate(len(window) * nbytes), program.allocate(planes * apart)
    strides = tiles.in_plane, tiles.out_plane, apart

    @cache
    def products(turn: Turn) -> list[Step]:
        steps: list[Step] = []
        for first, count, places in turn.phase.by_planes():
            offsets, numbers, pieces = tiles.channels(turn, places)
            rows = pairs(offsets, pieces * PLANES * apart + numbers * tiles.out_tile)
            operands, terms = _at_plane((tiles.ring, tiles.planes, sums), strides, first), tiles.offsets(turn.tiles)
            for some in whole_columns(dtype, np.arange(0, tiles.out_tile, VECTOR_BYTES)[None]):
                steps += multiply(dtype, operands, rows, terms, some, adds=True, repeats=(count, *strides))
        return steps

    for bands in split(geometry, tiles.axes, tiles.shape, OTHER):
        turns = [each for each in tiles.walk(bands, OTHER, grads_to_planes) if each[1].slots]
        steps = [one for before, turn, grads in turns for one in (*before, grads, *products(turn))]
        loops.append((Loop(steps, bands.shifts, bands.hints), len(turns)))
    add_up(program, dtype, sums, planes * apart, loops)

    program.add(_transform_weights(geometry, phases, (taps, sums), nbytes, True))
    outer = pairs(np.arange(len(window) * len(terms)) * tiles.out_tile, offsets_of(window, terms))
    inner = pairs(np.arange(len(columns)) * dtype.itemsize, columns)
    unpack = gather(dtype, taps, Address(RESULT), outer[outer[:, 1].argsort()], inner)
    program.add([unpack, check(dtype, Address(RESULT), len(outer) * len(inner) * dtype.itemsize)])
    return program


def _count_terms(axis: Axis) -> int:
    """How often a tap meets a pixel inside the image."""
    total, step = 0, axis.source_step
    for phase in axis.phases:
        positions = len(range(phase.start, axis.target, axis.target_step))
        for pixel in phase.reach:
            total += len(range(max(0, -(pixel // step)), min(positions, -((pixel - axis.source) // step))))
    return total


def _as_volumes(geometry: Geometry) -> Geometry:
    if (old := geometry.sliding).ndim == 3:
        return geometry
    return geometry._replace(
        sliding=Sliding((1, *old.kernel), (1, *old.stride), (0, *old.padding), (1, 1, 1)),
        source=Images(_with_depth(geometry.source.shape, 1), _with_depth(geometry.source.strides, 0)),
        target=Images(_with_depth(geometry.target.shape, 1), _with_depth(geometry.target.strides, 0)),
        weight_strides=_with_depth(geometry.weight_strides, 0),
    )


def _with_depth(numbers: Shape, number: int) -> Shape:
    return *numbers[:2], number, *numbers[2:]


def _weight_offsets(geometry: Geometry) -> tuple[Array, Array, Array]:
    """Those of a slice's taps, of each slice's channels, and of the target's. Slices are in the source's order."""
    taps, (inward, outward) = geometry.tap_offsets().reshape(geometry.sliding.kernel[0], -1), geometry.weight_offsets()
    return taps[0], offsets_of(taps[:: -1 if geometry.is_transposed else 1, 0], inward), outward


def _count_planes(phases: Sequence[Pieces]) -> int:
    """Each piece has room for all, whether it has them or not."""
    return PLANES * sum(len(phase.pieces) for phase in phases)


def _at_plane(starts: Sequence[Address], strides: Sequence[int], plane: int) -> list[Address]:
    return [start.at(plane * stride) for start, stride in zip(starts, strides, strict=True)]


def _transform_weights(
    geometry: Geometry, phases: Sequence[Pieces], ends: tuple[Address, Address], nbytes: int, is_adjoint: bool
) -> list[Step]:
    """A tap takes `nbytes`, and a plane a cache line more."""
    steps: list[Step] = []
    for piece in (piece for phase in phases for piece in phase.pieces):
        down, across = (np.array(run.taps) for run in piece.runs)
        taps = offsets_of(down * geometry.sliding.kernel[-1], across) * nbytes
        planes = (piece.number * PLANES + np.array(planes_of(piece.sides))) * (nbytes + LINE_BYTES)
        steps += transform_taps(geometry.dtype, piece.sides, ends, taps, planes, nbytes, is_adjoint)
    return steps
