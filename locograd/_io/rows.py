"""Reads a batch's rows from a stored array, keeping the blocks of rows that later batches will need."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from locograd._backend import HOST, Array
from locograd._chunks import index_of, whole
from locograd._runtime import scratch

_lock = threading.Lock()


@dataclass(frozen=True)
class CachedRows:
    """`reader` has `shape`, `dtype`, `stored_chunks` and `read`. A block is one stored chunk's rows, whole."""

    reader: Any
    lease: scratch.Lease
    source: int  # which of the loader's arrays
    still_open: Array  # the first and last row of each stretch that later batches draw from

    def read_rows(self, rows: Array, trailing: Sequence[tuple[int, int]]) -> Array:
        shape, height = self.reader.shape, self.reader.stored_chunks[0]
        numbers = rows // height
        result = HOST.empty((len(rows), *shape[1:]), self.reader.dtype)
        bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
        with _lock:
            blocks = scratch.cache_for(self.lease.name).setdefault(self.source, {})
            needed = set(numbers[bounds[:-1]].tolist())
            self._close_finished(blocks, needed)
            for number in needed - set(blocks):
                span = (number * height, min((number + 1) * height, shape[0]))
                blocks[number] = self.reader.read((span, *whole(shape[1:])))
            for start, stop in pairwise(bounds):
                number = int(numbers[start])
                result[start:stop] = blocks[number][rows[start:stop] - number * height]
            self._close_finished(blocks, set())
        return result[index_of(((0, len(rows)), *trailing))]

    def _close_finished(self, blocks: dict[int, Array], needed: set[int]) -> None:
        first, last = (self.still_open // self.reader.stored_chunks[0]).T
        numbers = np.fromiter(blocks, np.int64)[:, None]
        for number in numbers[~((first <= numbers) & (numbers <= last)).any(axis=1), 0].tolist():
            if number not in needed:
                del blocks[number]
