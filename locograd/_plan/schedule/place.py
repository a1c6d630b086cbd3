"""Placement: decides which points of each stage are needed, and which locales compute them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from math import prod
from typing import TypeAlias

import numpy as np

from locograd._base.chunks import ChunkIndex, Edges, chunk_indices, chunks_touching
from locograd._graph import Node
from locograd._plan.grid import dims_of, region_at
from locograd._plan.key import Machine
from locograd._plan.partition.stage import Fetched, Stage, Use
from locograd._plan.schedule.anchor import Reader, anchor_of

Placement: TypeAlias = dict[ChunkIndex, list[int]]  # only a replicated stage has a point on several locales
Homes: TypeAlias = tuple[tuple[Edges, ...], Callable[[ChunkIndex], int]]  # a value's edges, and each chunk's locale


def place(stages: Sequence[Stage], outputs: Sequence[Node], machine: Machine) -> dict[Stage, Placement]:
    number = {node: i for i, node in enumerate(outputs)}
    needed = _needed_points(stages, number)
    readers = {
        fetched.export: Reader(stage.grid, fetched.view)
        for stage in reversed(stages)
        for fetched in stage.fetched
        if fetched.export and not any(extent.window for extent in fetched.view)
    }
    placed: dict[Stage, Placement] = {}
    for stage in stages:
        if not stage.grid.is_replicated:
            placed[stage] = _place_points(stage, needed[stage], placed, readers, machine)

    users: dict[Stage, set[int]] = defaultdict(set)
    for stage in reversed(stages):
        if stage.grid.is_replicated:
            locales = sorted(users[stage]) or [_home_of_output(stage, number, machine)]
            placed[stage] = dict.fromkeys(needed[stage], locales)
        for fetched in stage.fetched:
            if fetched.stage and fetched.stage.grid.is_replicated:
                users[fetched.stage].update(*placed[stage].values())
    return placed


def edges_of_export(export: Use | Reader) -> tuple[Edges, ...]:
    dims = export.grid.dims
    return tuple(
        (0, length) if dim is None else tuple(edge * length // dims[dim][-1] for edge in dims[dim])
        for length, dim, _, _ in export.view
    )


def in_blocks(count: int, locales: Sequence[int]) -> list[int]:
    """Neighbours share a locale, so that few halos cross between locales."""
    if count <= len(locales):
        return list(locales[:count])
    return [locales[i * len(locales) // count] for i in range(count)]


def _needed_points(stages: Sequence[Stage], outputs: dict[Node, int]) -> dict[Stage, list[ChunkIndex]]:
    """A slice of a large array needs only some of its chunks."""
    everything = {stage for stage in stages if any(export.node in outputs for export in stage.exports)}
    some: dict[Stage, set[ChunkIndex]] = defaultdict(set)
    needed = {}
    for stage in reversed(stages):
        points = needed[stage] = list(chunk_indices(stage.grid.dims)) if stage in everything else sorted(some[stage])
        if not stage.reduces and (partial := [use for use in stage.exports if use.node.form.is_partial]):
            # The terms of one chunk of a large result come together, so that it is soon complete.
            points.sort(key=lambda point: [point[dim] for dim in sorted(dims_of(partial[0].view))])
        for fetched in stage.fetched:
            if fetched.export is None or fetched.stage is None or fetched.stage in everything:
                continue
            if len(points) == stage.grid.points and not any(extent.window for extent in fetched.view):
                everything.add(fetched.stage)
                continue
            edges = edges_of_export(fetched.export)
            regions = {region_at(fetched.view, stage.grid.spot(point)) for point in points}
            for index in {index for region in regions for index in chunks_touching(edges, region)}:
                some[fetched.stage].update(_points_making(fetched.export, index))
    return needed


def _points_making(export: Use, index: ChunkIndex) -> Iterable[ChunkIndex]:
    fixed = {extent.dim: (i,) for extent, i in zip(export.view, index, strict=True)}
    return product(*(fixed.get(dim, range(len(edges) - 1)) for dim, edges in enumerate(export.grid.dims)))


def _place_points(
    stage: Stage, points: list[ChunkIndex], placed: dict[Stage, Placement], readers: dict[Use, Reader], machine: Machine
) -> Placement:
    """Work goes to where its largest input already is, or to where a still larger result will be needed."""
    pinned = stage.grid.locales
    locales = [machine.locale(name) for name in pinned] if pinned else range(len(machine.names))
    homes = in_blocks(len(points), locales)
    leading = anchor_of(stage, readers, len(locales)) or (None if pinned else _leading_input(stage))
    if leading and len(locales) > 1:
        if isinstance(leading, Use):
            edges, home_of = _where_needed(readers[leading], locales)
        else:
            edges, home_of = _where_held(leading, placed, locales, machine)
        for i, point in enumerate(points):
            region = region_at(leading.view, stage.grid.spot(point))
            middle = tuple(((a + b) // 2, min((a + b) // 2 + 1, b)) for a, b in region)
            for index in chunks_touching(edges, middle):
                homes[i] = home if (home := home_of(index)) in locales else homes[i]
        # Slices of an unchunked value that fell to one locale when others left would otherwise stay together for good.
        is_sliced = isinstance(leading, Fetched) and not leading.export and not leading.node.spec.is_chunked
        if is_sliced and len(set(homes)) < min(len(points), len(locales)):
            homes = in_blocks(len(points), locales)
    return {point: [home] for point, home in zip(points, homes, strict=True)}


def _where_held(fetched: Fetched, placed: dict[Stage, Placement], locales: Sequence[int], machine: Machine) -> Homes:
    export, maker = fetched.export, fetched.stage
    if export and maker and maker in placed:
        return edges_of_export(export), lambda index: placed[maker][next(iter(_points_making(export, index)))][0]
    edges, names = (not export and fetched.node.payload.arrangement) or (fetched.node.spec.edges, None)
    counts = [len(axis) - 1 for axis in edges]
    homes = [machine.locale(name) for name in names] if names else in_blocks(prod(counts), locales)
    return edges, lambda index: homes[np.ravel_multi_index(index, counts)]


def _where_needed(reader: Reader, locales: Sequence[int]) -> Homes:
    """The reader is not placed yet, but its points will most likely be assigned in blocks."""
    edges = edges_of_export(reader)
    axes = [axis for _, axis in sorted((e.dim, axis) for axis, e in enumerate(reader.view) if e.dim is not None)]
    counts = [len(edges[axis]) - 1 for axis in axes]
    homes = in_blocks(prod(counts), locales)
    return edges, lambda index: homes[np.ravel_multi_index([index[axis] for axis in axes], counts)]


def _leading_input(stage: Stage) -> Fetched | None:
    """The largest value fetched along all dimensions, if it has enough chunks to keep the locales busy."""

    def pieces(fetched: Fetched) -> int:
        if fetched.export:
            return 0 if fetched.node.form.is_partial else fetched.export.grid.points
        arrangement = fetched.node.payload.arrangement
        return prod(len(axis) - 1 for axis in arrangement.edges) if arrangement and arrangement.homes else 0

    candidates = [fetched for fetched in stage.fetched if len(dims_of(fetched.view)) == len(stage.grid.dims)]
    largest = max(candidates, key=lambda fetched: (fetched.node.spec.nbytes, pieces(fetched)), default=None)
    loaded = max((use.node.spec.nbytes for use in stage.operands if use.node.op.reads_storage), default=0)
    if largest is None or pieces(largest) < stage.grid.points or largest.node.spec.nbytes < loaded:
        return None
    return largest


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
