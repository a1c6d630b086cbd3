"""Runs on a worker: caches the decoded chunks that a `DataLoader`'s batches draw from, and reads ahead."""

import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import whole
from locograd._data.sources import SLIVER, CompositeReader, RowSource, SegmentGroups, Segments, block_edges
from locograd._data.spill import DISK_MARGIN, SpilledRows, free_disk
from locograd._runtime.common.progress_counter import count_chunks

READING_THREADS = 4
_POLL_SECONDS = 0.1


@cache
def _reader_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(READING_THREADS, "locograd-read-ahead")


class CacheBudget(NamedTuple):
    """What a `PrefetchCache` may use, in bytes but for `readers`."""

    open: int  # for the groups that a batch draws from
    ahead: int  # for those that come next
    leftover: int  # for rows that were read along with one segment, and belong to a later one
    readers: int  # segments that may be read at once
    memory: int  # all that it takes, with what is in transit
    on_disk: bool  # whether the groups are spilled
    is_scattered: bool  # whether rows come in any order, so that any group may be needed again
    pieces: int  # for parts of a grid's chunks that were read along with one block, and belong to others


class PrefetchCache:
    """A worker's cache of one stored input. It never changes a result, only how often a chunk is read.

    `groups` has each segment's group, and `mine` marks the segments that this locale expects to serve.
    """

    def __init__(self, source: RowSource, segments: Segments, groups: Array, mine: Array, budget: CacheBudget) -> None:
        self._source, self._segments, self._leftover_limit = source, segments, budget.leftover
        self._on_disk, self._is_scattered = budget.on_disk, budget.is_scattered
        self._capacity = budget.open + budget.ahead
        if self._on_disk and free_disk(budget.open) < DISK_MARGIN * self._capacity:
            self._capacity = budget.open
        self._blocks = block_edges(source.reader)
        self._low, self._high = source.regions(segments)
        self._reader = source.reader
        if isinstance(self._reader, CompositeReader):
            self._reader = self._reader.keeping(self._low[mine], self._high[mine], budget.pieces)
        self._groups = SegmentGroups(groups, self._low, self._high)
        self._sizes = (self._groups.lengths * source.row_bytes).tolist()
        self._mine = np.bincount(groups, mine) > 0
        self._taps = np.asarray(source.taps)
        self._unread = mine.copy()
        self.open_groups: dict[int, Future[Array]] = {}
        self._leftovers: dict[tuple[int, int], Array] = {}  # by segment and block
        self._leftover_bytes = 0
        self._serving = threading.Lock()
        # With leftovers there is one reader, or neighbours would both read what they share.
        self._reading = threading.Semaphore(1 if self._leftover_limit else budget.readers)

    def fill(self, result: Array, rows: Array, upcoming: Array, only: Array | None) -> None:
        """Put the taps of each of `rows` in `result`, or zeros if its segment is not among those marked in `only`.

        Then keep just the `upcoming` groups, or if rows are scattered all that fit, and start to read them.
        """
        places = np.argsort(rows) if self._is_scattered else None  # brings the rows of each group together
        rows = rows if places is None else rows[places]
        segments = self._segments.containing(rows)
        numbers = self._groups.numbers[segments]
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        spans = zip(numbers[bounds[:-1]].tolist(), pairwise(bounds), strict=True)
        wanted = {n: span for n, span in spans if self._sizes[n] and (only is None or only[segments[span[0]]])}
        if len(wanted) < len(bounds) - 1:
            result[...] = 0 if result.dtype.kind in "biu" else -0.0  # adding +0 would lose the sign of a zero
        low, high = self._low[segments, None], self._high[segments, None]
        # A row outside the bounds belongs to another part of a concatenation, so any value will do.
        positions = np.minimum(np.maximum(self._source.step * rows[:, None] + self._taps, low), high - 1) - low
        positions = np.maximum(positions + self._groups.offsets[segments, None], 0)
        kept, ahead = set(upcoming.tolist()), upcoming[self._mine[upcoming]].tolist()
        with self._serving:
            if places is None:
                for number in self.open_groups.keys() - kept - wanted.keys():
                    self.open_groups.pop(number).cancel()
            else:
                self._make_room({*wanted, *ahead})
            self._read_ahead(wanted)
            fitting = set(self.open_groups)
            for number, (start, stop) in wanted.items():
                values = self._group(number)[positions[start:stop]]
                result[slice(start, stop) if places is None else places[start:stop]] = values
                if number not in (kept if places is None else fitting):
                    del self.open_groups[number]
            self._read_ahead(ahead)

    def _make_room(self, needed: set[int]) -> None:
        """Drop other groups, the least recently used first, until the `needed` ones fit."""
        excess = sum(self._sizes[number] for number in self.open_groups.keys() | needed) - self._capacity
        for number in [number for number in self.open_groups if number not in needed] if excess > 0 else ():
            self.open_groups.pop(number).cancel()
            if (excess := excess - self._sizes[number]) <= 0:
                return

    def _read_ahead(self, numbers: Iterable[int]) -> None:
        missing = [number for number in numbers if number not in self.open_groups and self._sizes[number]]
        free = self._capacity - sum(self._sizes[number] for number in self.open_groups) if missing else 0
        for number in missing:
            if (free := free - self._sizes[number]) < 0:
                return
            self.open_groups[number] = _reader_pool().submit(_load_group, weakref.ref(self), number)

    def _group(self, number: int) -> Array:
        future = self.open_groups.pop(number, None)  # so that a failed read is tried again
        if future is None or future.cancel():  # it need not wait behind what is less urgent
            future = Future()
            future.set_result(_load_group(weakref.ref(self), number))
        while not future.done():
            _stop_if_cancelled()
            wait([future], _POLL_SECONDS)
        values = future.result()
        self.open_groups[number] = future
        return values

    def _append_segment(self, values: Array, segment: int) -> Array:
        """The `values` of a group with those of its next segment. For its first, they are None."""
        groups, reader = self._groups, self._source.reader
        length, offset = groups.lengths[groups.numbers[segment]], groups.offsets[segment]
        with self._reading:
            rows = self._read(segment)
            if self._on_disk:
                values = SpilledRows(reader.shape[1:], reader.dtype) if values is None else values
                values.append(rows)
            elif len(rows) == length:
                values = rows
            else:
                values = np.empty((length, *reader.shape[1:]), reader.dtype) if values is None else values
                values[offset : offset + len(rows)] = rows
        return values

    def _read(self, number: int) -> Array:
        low, high, reader = int(self._low[number]), int(self._high[number]), self._reader
        pieces = []
        self._unread[number] = False
        for is_left, span in groupby(self._blocks_of(low, high), lambda block: (number, block) in self._leftovers):
            blocks = list(span)
            if is_left:
                pieces += [self._leftovers.pop((number, block)) for block in blocks]
                self._leftover_bytes -= sum(piece.nbytes for piece in pieces[-len(blocks) :])
                continue
            start, stop = int(self._blocks[blocks[0]]), int(self._blocks[blocks[-1] + 1])
            if not self._leftover_limit:
                start, stop = max(start, low), min(stop, high)
            values = reader.read(((start, stop), *whole(reader.shape[1:])))
            if self._leftover_limit:
                self._keep_leftovers(values, start, stop)
            piece = values[max(low - start, 0) : high - start]
            pieces.append(piece if len(piece) == len(values) else piece.copy())  # a view would pin the rest
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _keep_leftovers(self, values: Array, start: int, stop: int) -> None:
        """Of the stored rows from `start` to `stop`, keep those that unread segments will need."""
        for other in np.flatnonzero(self._unread & (self._low < stop) & (self._high > start)).tolist():
            low, high = max(self._low[other], start), min(self._high[other], stop)
            for block in self._blocks_of(low, high):
                piece = values[max(low, self._blocks[block]) - start : min(high, self._blocks[block + 1]) - start]
                is_sliver = len(piece) * SLIVER <= self._blocks[block + 1] - self._blocks[block]
                limit = self._leftover_limit if is_sliver else self._leftover_limit // 2
                if (other, block) not in self._leftovers and self._leftover_bytes + piece.nbytes <= limit:
                    self._leftovers[other, block] = piece.copy()
                    self._leftover_bytes += piece.nbytes

    def _blocks_of(self, low: int, high: int) -> range:
        return range(np.searchsorted(self._blocks, low, "right") - 1, np.searchsorted(self._blocks, high))


def _load_group(cache_ref: "weakref.ref[PrefetchCache]", number: int) -> Array:
    """A group's rows. The cache is held only while a segment is read, so an abandoned epoch reads no more."""
    if (alive := cache_ref()) is None:
        return None
    groups, values = alive._groups, None
    for segment in groups.members(number).tolist():
        del alive
        _stop_if_cancelled()
        if (alive := cache_ref()) is None:
            return None
        if groups.starts[segment] < groups.stops[segment]:
            values = alive._append_segment(values, segment)
    return values


def _stop_if_cancelled() -> None:
    """A group may take minutes to read, all within one chunk of the plan."""
    next(count_chunks([None]))  # which counts nothing until it is asked for more
