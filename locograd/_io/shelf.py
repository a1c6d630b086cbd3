"""What one locale holds of a loader's stored array: open stretches, those read ahead, and leftovers."""

import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import groupby, pairwise

import numpy as np

from locograd._backend import Array
from locograd._chunks import whole
from locograd._io.rows import Source, block_edges

_READING_THREADS = 4
_SLIVER = 4  # a leftover this many times smaller than its chunk saves most, so only it may fill all their room


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_READING_THREADS, "locograd-read-ahead")


class Shelf:
    """Serves rows by the stretch. What it holds never changes a result, only how often a chunk is read.

    `mine` marks the stretches that this locale expects to serve. It reads ahead while it holds less than `room`
    bytes. A chunk may have rows of other stretches too; up to `spare` bytes of those wait for their turn.
    """

    def __init__(self, source: Source, edges: Array, mine: Array, room: int, spare: int) -> None:
        self._source, self._edges, self._mine, self._room, self._spare = source, edges, mine, room, spare
        self._blocks = block_edges(source.reader)
        self._low, self._high = source.regions(edges)
        self._sizes = ((self._high - self._low) * source.row_bytes).tolist()
        self._taps = np.asarray(source.taps)
        self._awaited = mine.copy()  # and not loaded yet
        self.held: dict[int, Future[Array]] = {}
        self._leftovers: dict[tuple[int, int], Array] = {}  # by stretch and block
        self._leftover_bytes = 0
        self._serving = threading.Lock()
        self._loading = threading.Lock() if spare else nullcontext()  # neighbours would both read what they share

    def fill(self, result: Array, rows: Array, upcoming: Array, only: Array | None) -> None:
        """Put the taps of each of `rows` in `result`, or zeros if its stretch is not among those marked in `only`.

        Then keep just the `upcoming` stretches, and start to read them.
        """
        numbers: Array = np.searchsorted(self._edges, rows, "right") - 1
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        runs = zip(numbers[bounds[:-1]].tolist(), pairwise(bounds), strict=True)
        wanted = {n: run for n, run in runs if self._sizes[n] and (only is None or only[n])}
        if len(wanted) < len(bounds) - 1:
            result[...] = 0 if result.dtype.kind in "biu" else -0.0  # adding +0 would lose the sign of a zero
        low, high = self._low[numbers, None], self._high[numbers, None]
        # A row outside the bounds belongs to another part of a concatenation, so any value will do.
        positions = np.minimum(np.maximum(self._source.step * rows[:, None] + self._taps, low), high - 1) - low
        kept = set(upcoming.tolist())
        with self._serving:
            for number in self.held.keys() - kept - wanted.keys():
                self.held.pop(number).cancel()
            self._read_ahead(wanted)
            for number, (start, stop) in wanted.items():
                result[start:stop] = self._stretch(number)[positions[start:stop]]
                if number not in kept:
                    del self.held[number]
            self._read_ahead(upcoming[self._mine[upcoming]].tolist())

    def _read_ahead(self, numbers: Iterable[int]) -> None:
        missing = [number for number in numbers if number not in self.held and self._sizes[number]]
        free = self._room - sum(self._sizes[number] for number in self.held) if missing else 0
        for number in missing:
            if (free := free - self._sizes[number]) < 0:
                return
            self.held[number] = _background().submit(_load_if_alive, weakref.ref(self), number)

    def _stretch(self, number: int) -> Array:
        future = self.held.pop(number, None)  # so that a failed read is tried again
        if future is None or future.cancel():  # it need not wait behind what is less urgent
            future = Future()
            future.set_result(self._load(number))
        values = future.result()
        self.held[number] = future
        return values

    def _load(self, number: int) -> Array:
        low, high, reader = int(self._low[number]), int(self._high[number]), self._source.reader
        pieces = []
        with self._loading:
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


def _load_if_alive(shelf: "weakref.ref[Shelf]", number: int) -> Array:
    """An epoch that was broken off reads no further."""
    alive = shelf()
    return alive._load(number) if alive else None
