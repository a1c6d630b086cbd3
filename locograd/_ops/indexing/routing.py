"""Gathers and scatters as shuffles, with work in proportion to the indices.

A *point* is a position on the leading axes of a table, and stands for the row there. A gather sends each point to the
chunk that has it, which sends back the row. A scatter sends the row along with the point. Chunks read what they are
sent in batches, so memory is bounded even if all points fall in one of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Edges, Region, chunk_count, region_shape, sizes_of
from locograd._base.dtypes import INT64, DType
from locograd._graph import Node, Spec
from locograd._ops.indexing.gather import negative_zeros
from locograd._ops.indexing.sorting import stable_order
from locograd._ops.movement.shuffle import Batch, Chunk, Inbox, receive, send
from locograd._ops.summation import batches, empty_totals, total_dtype


def gather_rows(table: Node, indices: Sequence[Node], along: int | None, batch: int) -> Node:
    """``table[*indices]``, or ``take_along_axis`` of an axis `along`. About `batch` elements are handled at a time."""
    router, points = _Router.of(table.spec, indices, along, batch), indices[0].spec
    chunks = points.chunks + table.spec.chunks[len(router.edges) :]
    spec = Spec.of(tuple(map(sum, chunks)), table.dtype, chunks)
    requests = send(_Request(router), chunk_count(table.spec.edges), indices)
    replies = send(_Reply(router), chunk_count(spec.edges), [table], inboxes=[requests])
    return receive(_Place(router, points.ndim, table.dtype), spec, [replies])


def scatter_rows(
    table: Spec, values: Node, indices: Sequence[Node], along: int | None, batch: int, combine: str
) -> Node:
    """The adjoint of `gather_rows`. Values are combined chunk after chunk, and within one in C order."""
    router = _Router.of(table, indices, along, batch)
    sent = send(_Scatter(router), chunk_count(table.edges), [values, *indices])
    return receive(_Combine(router, combine, table.dtype), table, [sent])


@dataclass(frozen=True)
class _Router:
    """Finds the table's chunk for each point. A point's *address* counts the points of earlier chunks first."""

    edges: tuple[Edges, ...]  # of the leading axes
    columns: int  # the chunks that a row is in
    width: int  # the most elements of a row that one of those has
    along: int | None  # the one axis that has indices, if on the others each element stays where it is
    batch: int

    @staticmethod
    def of(table: Spec, indices: Sequence[Node], along: int | None, batch: int) -> "_Router":
        leading = len(indices) if along is None else table.ndim
        width = prod(map(max, table.chunks[leading:]))
        return _Router(table.edges[:leading], chunk_count(table.edges[leading:]), width, along, batch)

    @cached_property
    def _starts(self) -> Array:
        """The first address of each chunk, and the end."""
        sizes = prod(np.ix_(*(np.array(sizes_of(edges), INT64) for edges in self.edges)))
        return np.concatenate([[0], np.ravel(sizes).cumsum()])

    def route(self, region: Region, indices: Sequence[Array], step: int) -> Iterator[tuple[Array, Array, Array]]:
        """For each `step` points: how many each chunk has, and chunk by chunk their offsets there and in `indices`.

        Points outside the table are left out.
        """
        shape, starts = indices[0].shape, self._starts
        flat = [index.reshape(-1) for index in indices]
        for start in range(0, prod(shape), step):
            points = [index[start : start + step] for index in flat]
            if self.along is not None and len(shape) > 1:
                own = np.unravel_index(np.arange(start, start + len(points[0])), shape)
                points = [points[0] if i == self.along else own[i] + region[i][0] for i in range(len(shape))]
            order, addresses = stable_order(self._addresses(points))
            cuts = addresses.searchsorted(starts)
            inside, counts = slice(cuts[0], cuts[-1]), np.diff(cuts)
            offsets = addresses[inside] - starts[:-1].repeat(counts)
            yield counts, _narrow(offsets, np.diff(starts).max()), _narrow(order[inside] + start, prod(shape))

    def _addresses(self, points: Sequence[Array]) -> Array:
        if len(points) == 1:
            return points[0].astype(INT64, copy=False)
        number: Array = 0
        offset: Array = 0
        inside: Array = True
        is_in_rows = all(len(edges) == 2 for edges in self.edges[1:])  # then the addresses are in C order
        for index, edges in zip(points, map(np.array, self.edges), strict=True):
            block = _blocks_of(index, edges) if len(edges) > 2 and not is_in_rows else 0
            lengths = edges[-1:] if is_in_rows else np.diff(edges)
            number = number * len(lengths) + block
            offset = offset * lengths[block] + (index - edges[block])
            inside = inside & (index >= 0) & (index < edges[-1])
        return np.where(inside, self._starts[number] + offset, -1)

    @property
    def rows(self) -> int:
        """In a batch."""
        return max(1, self.batch // self.width)

    def take(self, rows: Array, chosen: Array) -> Array:
        """Narrow rows are padded, since all those of a shuffle have one shape."""
        taken = rows.take(chosen, 0)
        return taken if rows.shape[1] == self.width else np.pad(taken, [(0, 0), (0, self.width - rows.shape[1])])

    def in_column(self, counts: Array, column: int) -> Array:
        """Counts for all chunks, from those for the chunks of one column."""
        result = np.zeros((len(counts), self.columns), INT64)
        result[:, column] = counts
        return result.reshape(-1)


def _blocks_of(index: Array, edges: Array) -> Array:
    """The chunk of each index along an axis, or the nearest. A search is slower, and the more so with many chunks."""
    if (np.diff(edges[:-1]) == edges[1]).all():
        return (index.astype(INT64, copy=False) // edges[1]).clip(0, len(edges) - 2)
    return edges[1:-1].searchsorted(index, "right")


def _narrow(offsets: Array, length: int) -> Array:
    return offsets.astype(np.int32) if length <= 1 << 31 else offsets


def _as_rows(x: Array, leading: int) -> Array:
    return x.reshape(prod(x.shape[:leading]), -1)


@dataclass(frozen=True)
class _Request:
    router: _Router

    def __call__(self, chunk: Chunk, *indices: Array) -> Iterator[Batch]:
        for counts, offsets, origins in self.router.route(chunk.region, indices, self.router.batch):
            for column in range(self.router.columns):
                yield self.router.in_column(counts, column), (offsets, origins)


@dataclass(frozen=True)
class _Reply:
    router: _Router

    def __call__(self, chunk: Chunk, requests: Inbox, table: Array) -> Iterator[Batch]:
        router = self.router
        rows = _as_rows(table, len(router.edges))
        for counts, (offsets, origins) in requests.batches(router.rows):
            yield router.in_column(counts, chunk.number % router.columns), (origins, router.take(rows, offsets))


@dataclass(frozen=True)
class _Place:
    router: _Router
    leading: int
    dtype: DType

    def __call__(self, chunk: Chunk, replies: Inbox) -> Array:
        result = negative_zeros(HOST, region_shape(chunk.region), self.dtype)
        rows = _as_rows(result, self.leading)
        for _, (origins, values) in replies.batches(self.router.rows):
            rows[origins] = values[:, : rows.shape[1]]
        return result


@dataclass(frozen=True)
class _Scatter:
    router: _Router

    def __call__(self, chunk: Chunk, values: Array, *indices: Array) -> Iterator[Batch]:
        router, rows = self.router, _as_rows(values, indices[0].ndim)
        for counts, offsets, origins in router.route(chunk.region, indices, router.rows):
            yield router.in_column(counts, chunk.number % router.columns), (offsets, router.take(rows, origins))


@dataclass(frozen=True)
class _Combine:
    router: _Router
    combine: str
    dtype: DType

    def __call__(self, chunk: Chunk, inbox: Inbox) -> Array:
        shape = region_shape(chunk.region)
        dtype = total_dtype(self.dtype, inbox.rows)
        totals, width = empty_totals(HOST, self.combine, shape, dtype), prod(shape[len(self.router.edges) :])
        for _, (offsets, values) in inbox.batches(self.router.rows):
            for some in batches(len(offsets), width):
                flat = offsets[some, None] * np.int64(width) + np.arange(width)  # `at` is fast only in one dimension
                terms = values[some, :width].astype(dtype, copy=False)
                HOST.combine_at(self.combine, totals.reshape(-1), flat.reshape(-1), terms.reshape(-1))
        return totals.astype(self.dtype, copy=False)
