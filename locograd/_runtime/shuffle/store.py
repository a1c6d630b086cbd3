"""Keeps the fragments that one process writes during one computation, in scratch files.

The files have no names, so that not even a killed process leaves one behind. The system's page cache is their buffer.
"""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._base.errors import LocaleLostError, MemoryBudgetError
from locograd._ops.movement.shuffle import Batch
from locograd._runtime.common import scratch
from locograd._runtime.shuffle.page_cache import ReadAhead, WriteBehind

_FRAGMENT = np.dtype([("target", "u4"), ("batch", "u4"), ("start", "i8"), ("rows", "i8")])
_ROOM = 8  # times its files that a process wants free, for other workers may share the disk
_HAS_POSITIONED_IO = hasattr(os, "preadv")  # Windows has none, so there threads take turns
_stores: "weakref.WeakValueDictionary[str, FragmentStore]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@dataclass
class Page:
    """Some of one process's fragments for one target. Dask sends the arrays' memory without a copy."""

    formats: list[tuple[DType, Shape]]  # of a row of each column; none if the process has written nothing
    sources: list[int]
    rows: list[int]
    columns: list[Array]  # as bytes
    rest: int | None  # the cursor of the next page, if there is one


class _File:
    """One shuffle's batches, one after another, and an index of the fragments in them."""

    def __init__(self) -> None:
        with _reporting_disk_errors():
            os.makedirs(scratch.folder(), exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=scratch.folder())  # noqa: SIM115
        self._write_behind = WriteBehind(self._file)
        self._lock = threading.Lock()
        self.nbytes = 0
        self._is_emptied = False
        self._formats: list[tuple[DType, Shape]] = []
        self._sources: set[int] = set()
        self._batches: list[tuple[int, int, int]] = []  # the source, the offset and the rows of each
        self._unsorted: list[Array] = []
        self._index: tuple[Array, Array, Array] = (np.empty(0, _FRAGMENT), np.empty(0, "u4"), np.empty((0, 3), "i8"))
        self._read_ahead = ReadAhead(self._file.fileno(), 0, 1, 0)

    def write(self, source: int, batches: Iterable[Batch], cached: float = 0) -> None:
        """A source's fragments appear all at once, and only the first time that it is written.

        A file of up to `cached` bytes is left in the page cache.
        """
        written = []
        for counts, columns in batches:
            if source not in self._sources:
                fragments = np.empty(len(targets := np.flatnonzero(counts)), _FRAGMENT)
                fragments["target"], fragments["rows"] = targets, counts[targets]
                fragments["start"] = np.cumsum(counts[targets]) - counts[targets]
                self._formats = [(column.dtype, column.shape[1:]) for column in columns]
                written.append((fragments, self._append(columns, cached), len(columns[0])))
        with self._lock:
            for fragments, offset, rows in written if source not in self._sources else ():
                fragments["batch"] = len(self._batches)
                self._batches.append((source, offset, rows))
                self._unsorted.append(fragments)
            self._sources.add(source)

    def _append(self, columns: Iterable[Array], cached: float) -> int:
        parts = [np.ascontiguousarray(column).reshape(-1).view(np.uint8) for column in columns]
        with self._lock:
            start = offset = self.nbytes
            self.nbytes += sum(map(len, parts))
        with _reporting_disk_errors():
            for part in parts:
                while len(part):
                    done = self._write_at(part, offset)
                    part, offset = part[done:], offset + done
        if offset > cached:
            self._write_behind.wrote(offset)
        return start

    def _write_at(self, data: Array, offset: int) -> int:
        if _HAS_POSITIONED_IO:
            return os.pwrite(self._file.fileno(), data, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.write(data)

    def _seek_and_read(self, buffers: list[memoryview], offset: int) -> int:
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(*buffers)

    def _sorted_index(self) -> tuple[Array, Array, Array]:
        """The fragments by target and then by source, their targets, and the batches."""
        with self._lock:
            if self._unsorted:
                fragments, self._unsorted = np.concatenate([self._index[0], *self._unsorted]), []
                batches = np.array(self._batches, np.int64)
                fragments = fragments[np.lexsort((batches[fragments["batch"], 0], fragments["target"]))]
                self._index = fragments, fragments["target"].copy(), batches
                streams = len(batches) * len(self._formats)
                self._read_ahead = ReadAhead(self._file.fileno(), self.nbytes, streams, self._write_behind.evicted)
            return self._index

    def page(self, target: int, cursor: int, nbytes: int) -> Page:
        """The cursor names a source and a batch. A count would shift if a source were written between two pages."""
        (fragments, targets, batches), formats = self._sorted_index(), self._formats
        low, high = np.searchsorted(targets, np.array([target, target + 1], targets.dtype))
        cursors = batches[numbers := fragments["batch"][low:high], 0] << 32 | numbers
        left = fragments[low + (skipped := int(np.searchsorted(cursors, cursor))) : high]
        widths = [dtype.itemsize * prod(shape) for dtype, shape in formats]
        taken = left[: max(1, int(np.searchsorted(np.cumsum(left["rows"]) * sum(widths), nbytes, "right")))]
        sources, offsets, lengths = batches[taken["batch"]].T
        starts, rows = taken["start"], taken["rows"]
        columns = []
        for width in widths:
            columns.append(self._read(offsets + starts * width, rows * width))
            offsets = offsets + lengths * width
        if self._is_emptied:  # a late write may since have put zeros in their place
            raise _gone()
        with _reporting_disk_errors():
            self._write_behind.check()
        rest = int(cursors[skipped + len(taken)]) if len(taken) < len(left) else None
        return Page(formats, sources.tolist(), rows.tolist(), columns, rest)

    def _read(self, offsets: Array, sizes: Array) -> Array:
        result, read_ahead = HOST.empty((int(sizes.sum()),), np.uint8), self._read_ahead
        read_ahead.fetch(offsets, offsets + sizes)
        view, start = memoryview(result), 0
        read = partial(os.preadv, self._file.fileno()) if _HAS_POSITIONED_IO else self._seek_and_read
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            stop = start + size
            while start < stop:
                if not (done := read([view[start:stop]], offset)):
                    raise _gone()
                start, offset = start + done, offset + done
        read_ahead.evict_passed(offsets, offsets + sizes)
        return result

    def empty(self) -> None:
        """Frees the disk now, even if a traceback still refers to this."""
        self._is_emptied = True
        self._file.truncate(0)


class FragmentStore:
    """The shuffles of one computation. It is there from `open_store` until it is closed, or its opener drops it."""

    def __init__(self) -> None:
        self._files: dict[int, _File] | None = {}
        self._spent: set[int] = set()
        self.lost: set[str] = set()  # workers that a reader must not wait for

    def file(self, shuffle: int) -> _File:
        with _lock:
            if self._files is None:
                raise _gone()
            if shuffle not in self._files:
                self._files[shuffle] = _File()
            return self._files[shuffle]

    def note_spent(self, shuffles: Iterable[int]) -> None:
        """Nothing will read these again, unless a worker is lost."""
        with _lock:
            self._spent.update(shuffles)

    def make_room(self) -> None:
        """Drops the spent shuffles if the disk is getting short."""
        with _lock:
            files = self._files or {}
            if not (spent := self._spent & files.keys()):
                return
            if shutil.disk_usage(scratch.folder()).free > _ROOM * sum(file.nbytes for file in files.values()):
                return
            dropped = [files.pop(shuffle) for shuffle in spent]
        for file in dropped:
            file.empty()

    def close(self) -> None:
        with _lock:
            files, self._files = self._files or {}, None
        for file in files.values():
            file.empty()


def open_store(name: str) -> FragmentStore:
    """Workers that are threads of one process share one."""
    with _lock:
        return _stores.setdefault(name, FragmentStore())


def find_store(name: str) -> FragmentStore:
    """A task that outlasts its computation finds none, and so cannot leave a file behind."""
    if (store := _stores.get(name)) is None:
        raise _gone()
    return store


def note_lost(name: str, addresses: set[str]) -> None:
    find_store(name).lost = addresses


def _gone() -> LocaleLostError:
    return LocaleLostError("a worker no longer has its fragments of a shuffle")


@contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MemoryBudgetError(
            f"a shuffle cannot keep its fragments in {scratch.folder()}: {error}. Name a larger disk with the workers' "
            "local_directory, or Dask's temporary-directory setting"
        ) from None
