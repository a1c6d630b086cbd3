"""Chunk arithmetic for many points at once. A table has a column for each point, region or chunk.

A table of points or of chunks has a row for each dimension; one of *bounds* has starts and stops for each axis in turn.
"""

from collections.abc import Sequence
from math import gcd

import numpy as np

from locograd._base.chunks import ChunkIndex, Edges
from locograd._base.ranges import Integers
from locograd._graph import Window
from locograd._plan.grid import Grid, View


def as_arrays(edges: Sequence[Edges]) -> list[Integers]:
    return [np.array(axis, np.int64) for axis in edges]


def counts_of(edges: Sequence[Edges] | Sequence[Integers]) -> list[int]:
    return [len(axis) - 1 for axis in edges]


def ravel(indices: Integers, counts: Sequence[int]) -> Integers:
    """The number of each chunk or point, in C order."""
    numbers = np.zeros(indices.shape[1], np.int64)
    for row, count in zip(indices, counts, strict=True):
        if count > 1:
            numbers = numbers * count + row
    return numbers


def unravel(numbers: Integers, counts: Sequence[int]) -> Integers:
    indices = np.zeros((len(counts), len(numbers)), np.int64)
    for axis in reversed(range(len(counts))):
        if counts[axis] > 1:
            numbers, indices[axis] = np.divmod(numbers, counts[axis])
    return indices


def indices_in(table: Integers) -> list[ChunkIndex]:
    return list(map(tuple, table.T.tolist()))


def distinct(numbers: Integers) -> Integers:
    """In increasing order. `np.unique` hashes, which is many times slower for numbers that are nearly in order."""
    numbers = np.sort(numbers)
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


def spread(counts: Integers) -> tuple[Integers, Integers]:
    """For items that have `counts` members each: every member's item, and its position in that."""
    items = np.arange(len(counts))
    if (counts == 1).all():
        return items, np.zeros_like(items)
    items = items.repeat(counts)
    return items, np.arange(len(items)) - (counts.cumsum() - counts)[items]


def spots_at(grid: Grid, points: Integers) -> Integers:
    """`Grid.spot` of each point, in three rows for each dimension."""
    spots = np.empty((len(points), 3, points.shape[1]), np.int64)
    for rows, edges, index in zip(spots, grid.arrays, points, strict=True):
        rows[0], rows[1], rows[2] = edges[index], edges[index + 1], edges[-1]
    return spots.reshape(-1, points.shape[1])


def bounds_at(view: View, grid: Grid, points: Integers) -> Integers:
    """`region_at` each point."""
    bounds = np.zeros((2 * len(view), points.shape[1]), np.int64)
    for axis, (length, dim, window, span) in enumerate(view):
        full, rows = span if window else length, bounds[2 * axis : 2 * axis + 2]
        if dim is None:
            rows[1] = full
        else:
            edges, parts = grid.arrays[dim], grid.dims[dim][-1]
            rows[0], rows[1] = edges[points[dim]], edges[points[dim] + 1]
            if full != parts:
                common = gcd(full, parts)  # or the product could overflow
                rows[...] = rows * (full // common) // (parts // common)
        if window:
            rows[0], rows[1] = _reach(window, rows[0], rows[1], length)
    return bounds


def _reach(window: Window, starts: Integers, stops: Integers, length: int) -> tuple[Integers, Integers]:
    """`Window.reach` of each range."""
    if type(window) is not Window:  # a subclass has a rule of its own
        pairs = zip(starts.tolist(), stops.tolist(), strict=True)
        low, high = np.array([window.reach(*pair, length) for pair in pairs], np.int64).reshape(-1, 2).T
        return low, high
    step, offset, extent = window.step, window.offset, window.extent
    if window.inverse:
        low, high = -((offset + extent - 1 - starts) // step), (stops - 1 - offset) // step + 1
    else:
        ends = (starts * step + offset, (stops - 1) * step + offset)
        low, high = np.minimum(*ends), np.maximum(*ends) + extent
    low = np.minimum(np.maximum(low, 0), length)
    return low, np.minimum(np.maximum(high, low), length)


def touching(edges: Sequence[Integers], bounds: Integers) -> tuple[Integers, Integers]:
    """`chunks_touching` each region, one region after another: the region's column, and the chunk."""
    filled = np.flatnonzero((bounds[::2] < bounds[1::2]).all(0))
    bounds = bounds.take(filled, 1)
    first, counts = np.zeros((len(edges), len(filled)), np.int64), np.ones((len(edges), len(filled)), np.int64)
    for axis, cuts in enumerate(edges):
        if len(cuts) > 2:
            first[axis] = cuts.searchsorted(bounds[2 * axis], "right") - 1
            counts[axis] = cuts.searchsorted(bounds[2 * axis + 1]) - first[axis]
    regions, position = spread(counts.prod(0))
    chunks = first.take(regions, 1)
    for axis in reversed(range(len(edges))):
        if counts[axis].max(initial=1) > 1:
            position, offset = np.divmod(position, counts[axis][regions])
            chunks[axis] += offset
    return filled[regions], chunks


def bounds_of(edges: Sequence[Integers], chunks: Integers) -> Integers:
    """`region_of` each chunk."""
    bounds = np.empty((2 * len(edges), chunks.shape[1]), np.int64)
    for axis, (cuts, index) in enumerate(zip(edges, chunks, strict=True)):
        bounds[2 * axis], bounds[2 * axis + 1] = cuts[index], cuts[index + 1]
    return bounds


def relative(bounds: Integers, within: Integers) -> Integers:
    """`bounds`, counted from the starts of `within`."""
    return bounds - within[::2].repeat(2, 0)
