"""Works out the inputs of many points at once, as tables of integers, which are then stored as ranges.

It finds the same assemblies as `Ledger.assembly` does for one point, which is quicker when there are few.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from locograd._base.chunks import in_batches
from locograd._base.ranges import Integers, Ranges
from locograd._plan.data import Assembly
from locograd._plan.grid import Grid
from locograd._plan.partition.stage import Fetched
from locograd._plan.ranged import Assemblies, Points, regions_in
from locograd._plan.schedule.geometry import (
    bounds_at,
    bounds_of,
    counts_of,
    distinct,
    ravel,
    relative,
    spots_at,
    spread,
    touching,
)
from locograd._plan.schedule.ledger import Ledger, value_of

_POINTS_AT_ONCE = 4096  # enough to hide the cost of NumPy's calls, and few enough for the tables to stay in cache


class _Reading(NamedTuple):
    """What the points read of one input: their regions, and a column for each chunk that a region touches."""

    bounds: Integers
    points: Integers
    chunks: Integers
    numbers: Integers  # of the chunks


class _Holders(NamedTuple):
    """The pieces of some chunks of a value."""

    numbers: Integers  # of the chunks, in order
    counts: Integers  # of each chunk's pieces
    pieces: Integers
    is_remote: np.ndarray[tuple[int], np.dtype[np.bool_]]


def tabulate(
    ledger: Ledger,
    grid: Grid,
    inputs: Mapping[Fetched, Assembly | None],
    works: Sequence[Integers],
    locale: int,
    repeated: bool,
) -> Iterator[tuple[Points, list[int]]]:
    """For the points of each of `works`: their ranged form, and the pieces that they take.

    `inputs` has the assemblies of those that are the same at every point.
    """
    varying = [item for item, assembly in inputs.items() if assembly is None]
    common = np.array([part.piece for assembly in inputs.values() if assembly for part in assembly.parts], np.int64)
    for batch in in_batches({i: work.shape[1] for i, work in enumerate(works)}, _POINTS_AT_ONCE):
        points, lengths = np.concatenate([works[i] for i in batch], 1), np.array([works[i].shape[1] for i in batch])
        readings = {item: _reading(ledger, item, grid, points) for item in varying}
        holders, spots = _holders(ledger, readings, locale), spots_at(grid, points)
        work_of, position = spread(lengths)
        joined = np.zeros(points.shape[1], np.int64)
        tables = {}
        for item, reading in readings.items():
            parts = _parts(ledger, item, reading, holders[value_of(item)], work_of, locale)
            shapes = reading.bounds[1::2] - reading.bounds[::2]
            joined += (np.bincount(parts[0], minlength=len(joined)) > 1) * shapes.prod(0) * item.node.dtype.itemsize
            cuts = work_of[parts[0]].searchsorted(np.arange(len(batch) + 1)).tolist()
            parts[0] = position[parts[0]]
            tables[item] = (shapes, parts, cuts)

        for i, (start, stop) in enumerate(pairwise([0, *lengths.cumsum().tolist()])):
            ranged, takes = {}, [common]
            for item, (shapes, parts, cuts) in tables.items():
                own = parts[:, cuts[i] : cuts[i + 1]]
                about = (item.node.ndim, item.node.dtype, ledger.combine_of(item))
                ranged[item] = Assemblies(*about, Ranges(shapes[:, start:stop]), Ranges(own))
                takes.append(own[1])
            each = tuple(assembly or ranged[item] for item, assembly in inputs.items())
            most_joined = int(joined[start:stop].max())
            yield (
                Points(stop - start, Ranges(spots[:, start:stop]), each, most_joined, repeated),
                distinct(np.concatenate(takes)).tolist(),
            )


def _reading(ledger: Ledger, fetched: Fetched, grid: Grid, points: Integers) -> _Reading:
    edges, bounds = ledger.arrays_of(fetched), bounds_at(fetched.view, grid, points)
    readers, chunks = touching(edges, bounds)
    return _Reading(bounds, readers, chunks, ravel(chunks, counts_of(edges)))


def _holders(ledger: Ledger, readings: Mapping[Fetched, _Reading], locale: int) -> dict[Hashable, _Holders]:
    """By value: a stencil reads one through many windows."""
    views = defaultdict(list)
    for item in readings:
        views[value_of(item)].append(item)
    found = {}
    for value, items in views.items():
        numbers = distinct(np.concatenate([readings[item].numbers for item in items]))
        counts, pieces = ledger.pieces_at_each(items[0], numbers, locale)
        homes = np.array([ledger.pieces[piece].locale for piece in pieces.tolist()], np.int64)
        found[value] = _Holders(numbers, counts, pieces, homes != locale)
    return found


def _parts(
    ledger: Ledger, fetched: Fetched, reading: _Reading, holders: _Holders, work_of: Integers, locale: int
) -> Integers:
    """The table of `Assemblies.parts`, work by work. It has the pieces that are on other locales transferred."""
    at = holders.numbers.searchsorted(reading.numbers)
    columns, term = spread(holders.counts[at])
    points = reading.points[columns]

    # Each point's first part, then each one's second, and so on: those are what step regularly.
    _, turn = spread(np.bincount(points))
    order = (work_of[points] * (turn.max(initial=0) + 1) + turn).argsort(kind="stable")
    columns, term, points = columns[order], term[order], points[order]

    holder = (holders.counts.cumsum() - holders.counts)[at[columns]] + term
    pieces, wanted = holders.pieces[holder], reading.bounds.take(points, 1)
    held = bounds_of(ledger.arrays_of(fetched), reading.chunks.take(columns, 1))
    shared = np.maximum(held, wanted)
    shared[1::2] = np.minimum(held[1::2], wanted[1::2])
    sources = relative(shared, held)
    if len(remote := holders.is_remote[holder].nonzero()[0]):
        sent = sources.take(remote, 1)
        pieces[remote] = ledger.transfer(pieces[remote].tolist(), regions_in(sent), locale)
        sources[:, remote] = relative(sent, sent)
    return np.vstack([points, pieces, term > 0, sources, relative(shared, wanted)])
