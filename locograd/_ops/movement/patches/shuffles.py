"""Extracting and merging patches by way of a shuffle, for a grid of which even a slab is too large for memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import (
    Edges,
    Region,
    chunk_count,
    chunks_touching,
    overlap,
    region_of,
    region_shape,
    region_size,
    region_slices,
    single_chunk,
    whole,
)
from locograd._base.dtypes import INT64
from locograd._graph import Node, Spec
from locograd._ops.layout import with_layout
from locograd._ops.movement.patches.ops import ExtractPatches, MergePatches
from locograd._ops.movement.shuffle import Batch, Chunk, Inbox, receive, send


def extracted(op: ExtractPatches, x: Node, spec: Spec) -> Node:
    """Each chunk of `x` sends the blocks what they cover of it."""
    (chunks, _), (_, channels) = op.layout.split(x.spec.chunks), op.layout.split(x.shape)
    x = with_layout(x, op.layout.join(chunks, single_chunk(channels)), x.spec.locales)
    return receive(_CutBlock(op, x.spec), spec, [send(_SplitChunk(op), len(spec.chunks[0]), [x])])


def merged(op: MergePatches, patches: Node, spec: Spec) -> Node:
    """Each block sends the chunks of the result its part of them."""
    rows = tuple(np.diff(op.layout.row_edges).tolist())
    patches = with_layout(patches, (rows, *single_chunk(patches.shape[1:])), patches.spec.locales)
    return receive(_AddBlocks(op, spec), spec, [send(_SplitBlock(op, spec), chunk_count(spec.edges), [patches])])


def _batch(x: Array, held: Region, parts: Sequence[tuple[int, Region]], targets: int) -> Batch:
    """The `parts` of an array that holds `held`, each for the target with its number."""
    counts, flat, start = np.zeros(targets, INT64), HOST.empty((sum(region_size(r) for _, r in parts),), x.dtype), 0
    for target, region in parts:
        counts[target] = size = region_size(region)
        flat[start : start + size].reshape(region_shape(region))[...] = x[region_slices(region, held)]
        start += size
    return counts, (flat,)


def _chunk_parts(edges: Sequence[Edges], region: Region) -> list[tuple[int, Region]]:
    """In order, the number of each chunk that has some of `region`, and what it has."""
    counts = [len(axis) - 1 for axis in edges]
    indices = chunks_touching(edges, region)
    return [(int(np.ravel_multi_index(index, counts)), overlap(region_of(edges, index), region)) for index in indices]


def _filled(inbox: Inbox, parts: dict[int, Region], held: Region, result: Array, *, add: bool) -> Array:
    """`result`, which holds `held`, with each source's fragment at its part."""
    for source, (values,) in inbox.fragments():
        if len(values):
            target = result[region_slices(parts[source], held)]
            target[...] = target + values.reshape(target.shape) if add else values.reshape(target.shape)
    return result


@dataclass(frozen=True)
class _SplitChunk:
    op: ExtractPatches

    def __call__(self, chunk: Chunk, x: Array) -> Iterator[Batch]:
        layout = self.op.layout
        own, channels = layout.split(chunk.region)
        parts = [(block, layout.join(part, channels)) for block, part in layout.parts(own)]
        yield _batch(x, chunk.region, parts, len(layout.row_edges) - 1)


@dataclass(frozen=True)
class _CutBlock:
    op: ExtractPatches
    grid: Spec

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        layout, extent = self.op.layout, self.op.layout.extent(chunk.number)
        held = layout.join(extent, layout.split(whole(self.grid.shape))[1])
        x = HOST.empty(region_shape(held), self.grid.dtype)
        _filled(inbox, dict(_chunk_parts(self.grid.edges, held)), held, x, add=False)
        return self.op.cut(HOST, x, extent, chunk.region[0])


@dataclass(frozen=True)
class _SplitBlock:
    op: MergePatches
    grid: Spec

    def __call__(self, chunk: Chunk, patches: Array) -> Iterator[Batch]:
        layout, edges = self.op.layout, self.grid.edges
        held = layout.join(layout.extent(chunk.number), layout.split(whole(self.grid.shape))[1])
        yield _batch(self.op.merged(HOST, patches, chunk.number), held, _chunk_parts(edges, held), chunk_count(edges))


@dataclass(frozen=True)
class _AddBlocks:
    op: MergePatches
    grid: Spec

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        layout = self.op.layout
        own, channels = layout.split(chunk.region)
        parts = {block: layout.join(part, channels) for block, part in layout.parts(own)}
        return _filled(inbox, parts, chunk.region, HOST.zeros(region_shape(chunk.region), self.grid.dtype), add=True)
