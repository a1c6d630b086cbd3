"""Readers whose rows are cut from a stored grid: by `Patches`, or by a reshape that splits its rows."""

import threading
from collections.abc import Iterable
from copy import copy
from math import prod
from typing import Self

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import (
    Region,
    chunks_touching,
    edges_of,
    overlap,
    region_of,
    region_shape,
    region_size,
    region_slices,
    sizes_of,
)
from locograd._base.ranges import Ranges, pack_chunks, unpack_chunks
from locograd._data.grids.expression import ExpressionReader
from locograd._data.grids.pieces import PieceCache
from locograd._data.sources import SLIVER, CompositeReader
from locograd._graph import Node
from locograd._ops.layout import Rechunk
from locograd._ops.movement.patches.layout import PatchLayout
from locograd._ops.movement.patches.ops import ExtractPatches
from locograd._ops.movement.rechunking import boxes, chunk_bytes, refined_sizes
from locograd._ops.movement.shape import Reshape

# A loader's shuffled order depends on these two.
_LARGEST_HELD = 128 << 20  # bytes of a reshape that is computed whole
_LARGEST_BLOCK = 32 << 20  # bytes of its rows that are read at once, unless a chunk is larger
_LOCKS = 64


class PatchReader(CompositeReader):
    """Reads patches by the block. With `keeping`, a chunk that several blocks reach into is decoded once."""

    def __init__(self, node: Node, op: ExtractPatches, expression: ExpressionReader) -> None:
        grid, layout = node.inputs[0].spec, op.layout
        self.shape, self.dtype, self.parts, self._op = node.shape, node.dtype, [expression], op
        edges, channels = layout.split(grid.edges)
        self._chunks, self._channels = pack_chunks(tuple(map(sizes_of, edges))), tuple((0, e[-1]) for e in channels)
        extents = [np.array([axis.extent(*span) for span in axis.block_spans()]) for axis in layout.axes]
        is_shared = [not np.isin(each, e).all() for each, e in zip(extents, edges, strict=True)]
        depth = prod(region_shape(self._channels)) * self.dtype.itemsize
        # While it reads, it holds a chunk and a block's extent.
        self.working = depth * (prod(max(sizes_of(e)) for e in edges) + prod(int(np.ptp(e, 1).max()) for e in extents))
        self.shared_bytes = grid.nbytes if any(is_shared) else 0
        # How many blocks apart two that share a chunk usually are.
        self.reach = prod(layout.block_counts[is_shared.index(True) + 1 :]) if any(is_shared) else 0
        self._cache: _ChunkSharing | None = None

    @property
    def row_edges(self) -> Array:
        return self._op.layout.row_edges

    def keeping(self, starts: Array, stops: Array, memory: int) -> Self:
        marks = np.zeros(len(self.row_edges), np.int64)
        np.add.at(marks, self.row_edges.searchsorted(starts, "right") - 1, 1)
        np.add.at(marks, self.row_edges.searchsorted(stops), -1)
        result = copy(self)
        result._cache = _ChunkSharing(self, np.cumsum(marks) > 0, memory) if self.shared_bytes else None
        return result

    def read(self, region: Region) -> Array:
        (start, stop), layout, pieces = region[0], self._op.layout, []
        for block in layout.blocks_of(start, stop):
            low, high = self.row_edges[block : block + 2].tolist()
            extent = layout.extent(block)
            x = self._cache.read(block, extent) if self._cache else self.read_grid(extent)
            pieces.append(self._op.cut(HOST, x, extent, (max(start, low), min(stop, high))))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def read_grid(self, region: Region) -> Array:
        """All channels of a region of the batch and spatial axes."""
        return self.parts[0].read(self._op.layout.join(region, self._channels))


class _ChunkSharing:
    """Whichever block first needs a chunk decodes it, and keeps the pieces for the other `unread` ones."""

    def __init__(self, reader: PatchReader, unread: Array, memory: int) -> None:
        self._reader, self._layout, self._unread = reader, reader._op.layout, unread
        self._edges = list(map(edges_of, unpack_chunks(reader._chunks)))
        self._pieces, self._locks = PieceCache(memory), [threading.Lock() for _ in range(_LOCKS)]

    def read(self, block: int, extent: Region) -> Array:
        indices = list(chunks_touching(self._edges, extent))
        result = np.empty(region_shape(self._layout.join(extent, self._reader._channels)), self._reader.dtype)
        for index in indices:
            chunk = region_of(self._edges, index)
            with self._locks[hash(index) % _LOCKS]:
                if (piece := self._pieces.pop((block, index))) is None:
                    values = self._reader.read_grid(chunk)
                    piece = self._part(values, overlap(chunk, extent), chunk)
                    for other, part in self._layout.parts(chunk):
                        if other != block and self._unread[other]:
                            is_sliver = region_size(part) * SLIVER <= region_size(chunk)
                            self._pieces.put((other, index), self._part(values, part, chunk), is_sliver=is_sliver)
            self._part(result, overlap(chunk, extent), extent)[...] = piece
        self._unread[block] = False
        for index in indices:  # another block may have decoded it again meanwhile
            self._pieces.pop((block, index))
        return result

    def _part(self, values: Array, part: Region, held: Region) -> Array:
        channels = self._reader._channels
        return values[region_slices(self._layout.join(part, channels), self._layout.join(held, channels))]


class ReshapeReader(CompositeReader):
    """Reads a reshape that splits rows. A block is the least stretch of its input that is made of whole chunks."""

    def __init__(self, node: Node, source: Node, expression: ExpressionReader) -> None:
        self.shape, self.dtype, self.parts = node.shape, node.dtype, [expression]
        shape, row = source.shape, prod(node.shape[1:])
        axis = next((i for i, sizes in enumerate(source.spec.chunks) if max(sizes) > 1), source.ndim - 1)
        starts = np.add.outer(np.arange(prod(shape[:axis])) * shape[axis], source.spec.edges[axis]).ravel()
        sizes = np.diff(np.unique(starts * prod(shape[axis + 1 :]) // row)).tolist()
        largest = max(_LARGEST_BLOCK, chunk_bytes(source.spec))
        self._sizes = Ranges(refined_sizes(sizes, max(1, largest // (row * self.dtype.itemsize))))
        self.working = int(self._sizes.array().max()) * row * self.dtype.itemsize

    @property
    def row_edges(self) -> Array:
        return np.append(0, np.cumsum(self._sizes.array()))

    def read(self, region: Region) -> Array:
        (start, stop), row, (source,) = region[0], prod(self.shape[1:]), self.parts
        flat, done = np.empty((stop - start) * row, self.dtype), 0
        for box in boxes(source.shape, start * row, stop * row):
            flat[done : done + region_size(box)].reshape(region_shape(box))[...] = source.read(box)
            done += region_size(box)
        return flat.reshape(stop - start, *self.shape[1:])


def grid_reader(node: Node) -> CompositeReader | None:
    """What reads the rows of `node`, if they are cut from stored arrays and need no gradient."""
    op = node.op
    if not isinstance(op, ExtractPatches | Reshape) or node.tracked or node.cached is not None:
        return None
    (source,) = node.inputs
    if isinstance(op, ExtractPatches):
        return PatchReader(node, op, reader) if (reader := ExpressionReader(source)).reads_storage else None
    if node.spec.nbytes <= _LARGEST_HELD or not source.ndim or source.shape[0] % node.shape[0] == 0:
        return None
    while isinstance(source.op, Rechunk) and source.cached is None:
        (source,) = source.inputs
    return ReshapeReader(node, source, reader) if (reader := ExpressionReader(source)).reads_storage else None


def differ_in_numbering(nodes: Iterable[Node], *layouts: PatchLayout) -> bool:
    """Whether the same patches have other numbers in two of `nodes` and `layouts`, which follow other chunks."""
    found = {*layouts, *(node.op.layout for node in nodes if isinstance(node.op, ExtractPatches))}
    numberings = {(tuple(axis.total for axis in each.axes), each.numbering) for each in found}
    return len({totals for totals, _ in numberings}) < len(numberings)
