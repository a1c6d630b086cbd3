"""Runs on a worker: keeps the pieces of decoded chunks that blocks of patches have yet to take."""

import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.errors import MemoryBudgetError
from locograd._data.spill import DISK_MARGIN, free_disk
from locograd._runtime.common import scratch


class _Spilled(NamedTuple):
    offset: int
    shape: Shape
    dtype: np.dtype[np.generic]


class PieceCache:
    """Holds arrays in up to `memory` bytes, and then in a temporary file. What fits in neither is dropped.

    Only slivers may fill either, since they save a read for the least room.
    """

    def __init__(self, memory: int) -> None:
        self._memory, self._in_memory = memory, 0
        self._disk: int | None = None  # the most that the file may take
        self._file: IO[bytes] | None = None
        self._end = 0
        self._gaps: dict[int, list[int]] = defaultdict(list)  # in the file, by their length, of which there are few
        self._pieces: dict[Hashable, Array | _Spilled] = {}
        self._lock = threading.Lock()

    def put(self, key: Hashable, piece: Array, *, is_sliver: bool) -> None:
        share = 1 if is_sliver else 2
        with self._lock:
            if key in self._pieces:
                return
            if self._in_memory + piece.nbytes <= self._memory // share:
                self._pieces[key] = piece.copy()
                self._in_memory += piece.nbytes
                return
            with suppress(OSError, MemoryBudgetError):  # without a disk, the chunk is read again
                self._spill(key, piece, share)

    def _spill(self, key: Hashable, piece: Array, share: int) -> None:
        if self._disk is None:
            self._disk = free_disk(0) // DISK_MARGIN
        gaps = self._gaps[piece.nbytes]
        if not gaps and self._end + piece.nbytes > self._disk // share:
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=scratch.folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(gaps.pop() if gaps else self._end)
        if self._file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data) == piece.nbytes:
            self._pieces[key] = _Spilled(offset, piece.shape, piece.dtype)
            self._end = max(self._end, offset + piece.nbytes)

    def pop(self, key: Hashable) -> Array | None:
        with self._lock:
            piece = self._pieces.pop(key, None)
            if not isinstance(piece, _Spilled):
                self._in_memory -= 0 if piece is None else piece.nbytes
                return piece
            assert self._file is not None
            values = np.empty(piece.shape, piece.dtype)
            self._gaps[values.nbytes].append(self._file.seek(piece.offset))
            is_whole = self._file.readinto(values.reshape(-1).view(np.uint8).data) == values.nbytes  # type: ignore[attr-defined]
            return values if is_whole else None
