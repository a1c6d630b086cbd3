"""What one locale holds of a loader's stored array: open groups of stretches, those read ahead, and leftovers."""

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
from locograd._data.sources import Groups, Source, block_edges
from locograd._data.spill import SpilledRows, free_disk
from locograd._runtime.common.progress_counter import count_chunks

READING_THREADS = 4
_POLL_SECONDS = 0.1
_DISK_MARGIN = 8  # reading ahead may take one such part of the free disk, which other locales may share
_SLIVER = 4  # a leftover this many times smaller than its chunk saves most, so only it may fill all their room


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(READING_THREADS, "locograd-read-ahead")


class Allowance(NamedTuple):
    """What a shelf may use, in bytes but for `readers`."""

    open: int  # for the groups that a batch draws from
    ahead: int  # for those that come next
    spare: int  # for rows that a chunk has of other stretches, which wait for their turn
    readers: int  # stretches that may be read at once
    on_disk: bool  # whether the groups are


class PrefetchCache:
    """Serves rows by the group of stretches. What it holds never changes a result, only how often a chunk is read.

    `groups` has each stretch's group, and `mine` marks the stretches that this locale expects to serve.
    """

    def __init__(self, source: Source, edges: Array, groups: Array, mine: Array, allowance: Allowance) -> None:
        self._source, self._edges, self._spare, self._on_disk = source, edges, allowance.spare, allowance.on_disk
        self._room = allowance.open + allowance.ahead
        if self._on_disk and free_disk(allowance.open) < _DISK_MARGIN * self._room:
            self._room = allowance.open
        self._blocks = block_edges(source.reader)
        self._low, self._high = source.regions(edges)
        self._groups = Groups(groups, self._low, self._high)
        self._sizes = (self._groups.lengths * source.row_bytes).tolist()
        self._mine = np.bincount(groups, mine) > 0
        self._taps = np.asarray(source.taps)
        self._awaited = mine.copy()  # and not loaded yet
        self.held: dict[int, Future[Array]] = {}
        self._leftovers: dict[tuple[int, int], Array] = {}  # by stretch and block
        self._leftover_bytes = 0
        self._serving = threading.Lock()
        # With leftovers there is one reader, or neighbours would both read what they share.
        self._reading = threading.Semaphore(1 if self._spare else allowance.readers)

    def fill(self, result: Array, rows: Array, upcoming: Array, only: Array | None) -> None:
        """Put the taps of each of `rows` in `result`, or zeros if its stretch is not among those marked in `only`.

        Then keep just the `upcoming` groups, and start to read them.
        """
        stretches: Array = np.searchsorted(self._edges, rows, "right") - 1
        numbers = self._groups.numbers[stretches]
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        runs = zip(numbers[bounds[:-1]].tolist(), pairwise(bounds), strict=True)
        wanted = {n: run for n, run in runs if self._sizes[n] and (only is None or only[stretches[run[0]]])}
        if len(wanted) < len(bounds) - 1:
            result[...] = 0 if result.dtype.kind in "biu" else -0.0  # adding +0 would lose the sign of a zero
        low, high = self._low[stretches, None], self._high[stretches, None]
        # A row outside the bounds belongs to another part of a concatenation, so any value will do.
        positions = np.minimum(np.maximum(self._source.step * rows[:, None] + self._taps, low), high - 1) - low
        positions = np.maximum(positions + self._groups.offsets[stretches, None], 0)
        kept = set(upcoming.tolist())
        with self._serving:
            for number in self.held.keys() - kept - wanted.keys():
                self.held.pop(number).cancel()
            self._read_ahead(wanted)
            for number, (start, stop) in wanted.items():
                result[start:stop] = self._group(number)[positions[start:stop]]
                if number not in kept:
                    del self.held[number]
            self._read_ahead(upcoming[self._mine[upcoming]].tolist())

    def _read_ahead(self, numbers: Iterable[int]) -> None:
        missing = [number for number in numbers if number not in self.held and self._sizes[number]]
        free = self._room - sum(self._sizes[number] for number in self.held) if missing else 0
        for number in missing:
            if (free := free - self._sizes[number]) < 0:
                return
            self.held[number] = _background().submit(_loaded, weakref.ref(self), number)

    def _group(self, number: int) -> Array:
        future = self.held.pop(number, None)  # so that a failed read is tried again
        if future is None or future.cancel():  # it need not wait behind what is less urgent
            future = Future()
            future.set_result(_loaded(weakref.ref(self), number))
        while not future.done():
            _stop_if_cancelled()
            wait([future], _POLL_SECONDS)
        values = future.result()
        self.held[number] = future
        return values

    def _added(self, values: Array, stretch: int) -> Array:
        """The `values` of a group with those of its next stretch. For its first, they are None."""
        groups, reader = self._groups, self._source.reader
        length, offset = groups.lengths[groups.numbers[stretch]], groups.offsets[stretch]
        with self._reading:
            rows = self._read(stretch)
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
        low, high, reader = int(self._low[number]), int(self._high[number]), self._source.reader
        pieces = []
        self._awaited[number] = False
        for is_left, run in groupby(self._blocks_of(low, high), lambda block: (number, block) in self._leftovers):
            blocks = list(run)
            if is_left:
                pieces += [self._leftovers.pop((number, block)) for block in blocks]
                self._leftover_bytes -= sum(piece.nbytes for piece in pieces[-len(blocks) :])
                continue
            start, stop = int(self._blocks[blocks[0]]), int(self._blocks[blocks[-1] + 1])
            if not self._spare:
                start, stop = max(start, low), min(stop, high)
            values = reader.read(((start, stop), *whole(reader.shape[1:])))
            if self._spare:
                self._put_by(values, start, stop)
            piece = values[max(low - start, 0) : high - start]
            pieces.append(piece if len(piece) == len(values) else piece.copy())  # a view would pin the rest
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _put_by(self, values: Array, start: int, stop: int) -> None:
        """Keep, of the stored rows from `start` to `stop`, what stretches yet to come will need."""
        for other in np.flatnonzero(self._awaited & (self._low < stop) & (self._high > start)).tolist():
            low, high = max(self._low[other], start), min(self._high[other], stop)
            for block in self._blocks_of(low, high):
                piece = values[max(low, self._blocks[block]) - start : min(high, self._blocks[block + 1]) - start]
                is_sliver = len(piece) * _SLIVER <= self._blocks[block + 1] - self._blocks[block]
                limit = self._spare if is_sliver else self._spare // 2
                if (other, block) not in self._leftovers and self._leftover_bytes + piece.nbytes <= limit:
                    self._leftovers[other, block] = piece.copy()
                    self._leftover_bytes += piece.nbytes

    def _blocks_of(self, low: int, high: int) -> range:
        return range(np.searchsorted(self._blocks, low, "right") - 1, np.searchsorted(self._blocks, high))


def _loaded(shelf: "weakref.ref[PrefetchCache]", number: int) -> Array:
    """A group's rows. The shelf is held only while a stretch is read, so an epoch that was broken off reads no more."""
    if (alive := shelf()) is None:
        return None
    groups, values = alive._groups, None
    for stretch in groups.members(number).tolist():
        del alive
        _stop_if_cancelled()
        if (alive := shelf()) is None:
            return None
        if groups.starts[stretch] < groups.stops[stretch]:
            values = alive._added(values, stretch)
    return values


def _stop_if_cancelled() -> None:
    """A group may take minutes to read, all within one chunk of the plan."""
    next(count_chunks([None]))  # which counts nothing until it is asked for more
