"""Placement: decides which points of each stage are needed, and which locales compute them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from locograd._base.chunks import Edges, chunk_count
from locograd._base.ranges import Integers
from locograd._graph import Node
from locograd._ops.linalg.blocked import BlockedProduct
from locograd._plan.grid import Grid, dims_of
from locograd._plan.key import Machine
from locograd._plan.partition.stage import Fetched, Stage, Use
from locograd._plan.schedule.anchor import Reader, anchor_of
from locograd._plan.schedule.geometry import as_arrays, bounds_at, counts_of, distinct, ravel, touching, unravel

# Each locale's table of points, in running order. Only a replicated stage has a point on several locales.
Placement: TypeAlias = dict[int, Integers]


class _Placed(NamedTuple):
    """A stage's points, and the locale of each."""

    points: Integers
    homes: Integers

    def by_locale(self) -> Placement:
        order = self.homes.argsort(kind="stable")
        points, counts = self.points.take(order, 1), np.bincount(self.homes)
        spans = enumerate(pairwise([0, *counts.cumsum().tolist()]))
        return {locale: points[:, start:stop] for locale, (start, stop) in spans if start < stop}


def place(stages: Sequence[Stage], outputs: Sequence[Node], machine: Machine) -> dict[Stage, Placement]:
    number = {node: i for i, node in enumerate(outputs)}
    needed = _needed_points(stages, number)
    readers = {
        fetched.export: Reader(stage.grid, fetched.view)
        for stage in reversed(stages)
        for fetched in stage.fetched
        if fetched.export and not any(extent.window for extent in fetched.view)
    }
    chunked: dict[Stage, _Placed] = {}
    for stage in stages:
        if not stage.grid.is_replicated:
            chunked[stage] = _Placed(needed[stage], _homes_of_points(stage, needed[stage], chunked, readers, machine))

    placed = {stage: each.by_locale() for stage, each in chunked.items()}
    users: dict[Stage, set[int]] = defaultdict(set)
    for stage in reversed(stages):
        if stage.grid.is_replicated:
            locales = sorted(users[stage]) or [_home_of_output(stage, number, machine)]
            placed[stage] = dict.fromkeys(locales if needed[stage].shape[1] else (), needed[stage])
        for fetched in stage.fetched:
            if fetched.stage and fetched.stage.grid.is_replicated:
                users[fetched.stage].update(placed[stage])
    return placed


def edges_of_export(export: Use | Reader) -> tuple[Edges, ...]:
    return tuple(
        (0, length) if dim is None else _scaled(export.grid.dims[dim], length) for length, dim, _, _ in export.view
    )


def locales_of(machine: Machine, names: Sequence[str]) -> list[int]:
    """`Machine.locale` of each name, without a search for each."""
    known = dict(zip(machine.names, range(len(machine.names)), strict=True))
    return [known[name] if name in known else machine.locale(name) for name in names]


@lru_cache(maxsize=16)
def _scaled(edges: Edges, length: int) -> Edges:
    parts = edges[-1]
    return edges if length == parts else tuple([edge * length // parts for edge in edges])


def _in_blocks(numbers: Integers, count: int, locales: Integers) -> Integers:
    """The locales of some of `count` chunks. Neighbours share one, so that few halos cross between locales."""
    return locales[numbers if count <= len(locales) else numbers * len(locales) // count]


def _in_even_shares(grid: Grid, points: Integers, locales: Integers) -> Integers:
    """Like `_in_blocks`, by size. A product's blocks are few and take long, and their operands are anywhere."""
    sizes = np.prod([np.diff(edges)[along] / edges[-1] for edges, along in zip(grid.dims, points, strict=True)], 0)
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    shares: Integers = (middles * len(locales)).astype(np.int64).clip(0, len(locales) - 1)
    return locales[shares]


def _needed_points(stages: Sequence[Stage], outputs: dict[Node, int]) -> dict[Stage, Integers]:
    """A slice of a large array needs only some of its chunks."""
    everything = {stage for stage in stages if any(export.node in outputs for export in stage.exports)}
    some: dict[Stage, Integers] = defaultdict(lambda: np.arange(0))  # the points' numbers
    needed = {}
    for stage in reversed(stages):
        counts = counts_of(stage.grid.dims)
        points = unravel(np.arange(stage.grid.points) if stage in everything else some[stage], counts)
        if not stage.reduces and (partial := [use for use in stage.exports if use.node.form.is_partial]):
            # The terms of one chunk of a large result come together, so that it is soon complete.
            dims = sorted(dims_of(partial[0].view))
            points = points.take(ravel(points[dims], [counts[dim] for dim in dims]).argsort(kind="stable"), 1)
        needed[stage], is_whole = points, points.shape[1] == stage.grid.points
        for fetched in stage.fetched:
            export, maker = fetched.export, fetched.stage
            if export is None or maker is None or maker in everything:
                continue
            if is_whole and not any(extent.window for extent in fetched.view):
                everything.add(maker)
                continue
            _, chunks = touching(as_arrays(edges_of_export(export)), bounds_at(fetched.view, stage.grid, points))
            some[maker] = distinct(np.concatenate([some[maker], _points_making(export, chunks)]))
            if len(some[maker]) == maker.grid.points:
                everything.add(maker)
    return needed


def _first_point_making(export: Use, chunks: Integers) -> Integers:
    points = np.zeros((len(export.grid.dims), chunks.shape[1]), np.int64)
    for extent, index in zip(export.view, chunks, strict=True):
        if extent.dim is not None:
            points[extent.dim] = index
    return ravel(points, counts_of(export.grid.dims))


def _points_making(export: Use, chunks: Integers) -> Integers:
    numbers, counts = distinct(_first_point_making(export, chunks)), counts_of(export.grid.dims)
    for dim in set(range(len(counts))) - dims_of(export.view):
        numbers = np.add.outer(numbers, np.arange(counts[dim]) * prod(counts[dim + 1 :])).ravel()
    return numbers


def _homes_of_points(
    stage: Stage, points: Integers, placed: dict[Stage, _Placed], readers: dict[Use, Reader], machine: Machine
) -> Integers:
    """Work goes to where its largest input already is, or to where a still larger result will be needed."""
    pinned, count = stage.grid.locales, points.shape[1]
    locales = np.array(locales_of(machine, pinned)) if pinned else np.arange(len(machine.names))
    in_blocks = _in_blocks(np.arange(count), count, locales)
    leading = anchor_of(stage, readers, len(locales)) or (None if pinned else _leading_input(stage))
    if not leading and count > len(locales) and any(isinstance(use.node.op, BlockedProduct) for use in stage.operands):
        return _in_even_shares(stage.grid, points, locales)
    if not leading or len(locales) == 1:
        return in_blocks
    middles = bounds_at(leading.view, stage.grid, points)
    middles[::2] = (middles[::2] + middles[1::2]) // 2
    middles[1::2] = np.minimum(middles[::2] + 1, middles[1::2])
    if isinstance(leading, Use):
        which, wanted = _where_needed(readers[leading], middles, locales)
    else:
        which, wanted = _where_held(leading, middles, placed, locales, machine)
    homes = in_blocks.copy()
    homes[which] = np.where(np.isin(wanted, locales), wanted, homes[which]) if pinned else wanted
    # Slices of an unchunked value that fell to one locale when others left would otherwise stay together for good.
    is_sliced = isinstance(leading, Fetched) and not leading.export and not leading.node.spec.is_chunked
    return in_blocks if is_sliced and len(distinct(homes)) < min(count, len(locales)) else homes


def _where_held(
    fetched: Fetched, elements: Integers, placed: dict[Stage, _Placed], locales: Integers, machine: Machine
) -> tuple[Integers, Integers]:
    """Of regions of one element or none: the columns of the former, and the locales that have them."""
    export, maker = fetched.export, fetched.stage
    if export and maker and maker in placed:
        which, chunks = touching(as_arrays(edges_of_export(export)), elements)
        numbers = ravel(placed[maker].points, counts_of(maker.grid.dims))
        order = numbers.argsort()
        return which, placed[maker].homes[order[numbers[order].searchsorted(_first_point_making(export, chunks))]]
    edges, names = (not export and fetched.node.payload.arrangement) or (fetched.node.spec.edges, None)
    which, chunks = touching(as_arrays(edges), elements)
    numbers = ravel(chunks, counts_of(edges))
    if names:
        return which, np.array(locales_of(machine, names))[numbers]
    return which, _in_blocks(numbers, chunk_count(edges), locales)


def _where_needed(reader: Reader, elements: Integers, locales: Integers) -> tuple[Integers, Integers]:
    """Like `_where_held`. The reader is not placed yet, but its points will most likely be assigned in blocks."""
    edges = edges_of_export(reader)
    axes = [axis for _, axis in sorted((e.dim, axis) for axis, e in enumerate(reader.view) if e.dim is not None)]
    counts = [len(edges[axis]) - 1 for axis in axes]
    which, chunks = touching(as_arrays(edges), elements)
    return which, _in_blocks(ravel(chunks[axes], counts), prod(counts), locales)


def _leading_input(stage: Stage) -> Fetched | None:
    """The largest value fetched along all dimensions, if it has enough chunks to keep the locales busy."""

    def pieces(fetched: Fetched) -> int:
        if fetched.export:
            return 0 if fetched.node.form.is_partial else fetched.export.grid.points
        arrangement = fetched.node.payload.arrangement
        return chunk_count(arrangement.edges) if arrangement and arrangement.homes else 0

    candidates = [fetched for fetched in stage.fetched if len(dims_of(fetched.view)) == len(stage.grid.dims)]
    largest = max(candidates, key=lambda fetched: (fetched.node.spec.nbytes, pieces(fetched)), default=None)
    loaded = max((use.node.spec.nbytes for use in stage.operands if use.node.op.reads_storage), default=0)
    if largest is None or pieces(largest) < stage.grid.points or largest.node.spec.nbytes < loaded:
        return None
    # In an all-to-all, each point needs a part of every chunk, and is no better off on one locale than on another.
    edges = edges_of_export(largest.export) if largest.export else largest.node.payload.arrangement.edges
    followed = (extent.dim is not None or extent.window for extent in largest.view)
    return largest if any(follows and len(axis) > 2 for follows, axis in zip(followed, edges, strict=True)) else None


def _home_of_output(stage: Stage, number: dict[Node, int], machine: Machine) -> int:
    """Where its largest held input is; failing that, outputs take turns."""
    held = [
        (fetched.node.spec.nbytes, arrangement.homes[0])
        for fetched in stage.fetched
        if fetched.export is None and (arrangement := fetched.node.payload.arrangement) and arrangement.homes
    ]
    if held:
        return machine.locale(max(held)[1])
    return min((number[use.node] for use in stage.exports if use.node in number), default=0) % len(machine.names)
