"""Steers the system's page cache for a file of fragments, so that a fast disk leaves little of the file in memory.

Left alone, the cache grows to the size of the data. That pushes out other programs' files, and new memory can be slower
than the disk: a virtual machine's host has to supply each page. All this is advice, and never changes what is read.
"""

import errno
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from locograd._backends.namespace import Array

_WRITE_BEHIND = 32 << 20  # bytes that gather before they are flushed
_FAST_DISK = 500e6  # bytes a second. Reading back from a slower disk would cost more than the memory does
_GRACE = 0.25  # seconds by which a fast disk may fall behind that
_READ_AHEAD = 64 << 20  # bytes, for each reader
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16 << 10, 1 << 20


def _advise(descriptor: int, start: int, nbytes: int, advice: str) -> None:
    with suppress(AttributeError, OSError):  # not every system takes advice
        os.posix_fadvise(descriptor, start, nbytes, getattr(os, f"POSIX_FADV_{advice}"))


def _can_evict(descriptor: int) -> bool:
    """Only from a block device. A network file system has none, and is slow at small reads however fast it writes."""
    return hasattr(os, "posix_fadvise") and os.major(os.fstat(descriptor).st_dev) != 0


class WriteBehind:
    """Flushes what has been written and evicts it, on a thread of its own, for as long as the disk proves fast.

    It closes the file, once nothing refers to it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)  # only then, or a thread that flushes or reads might find another file
        self._is_wanted = _can_evict(self._descriptor)
        self._flushing = threading.Lock()
        self._seconds = 0.0
        self._error: tuple[object, ...] = ()
        self.evicted = 0  # the offset before which nothing is meant to be in memory

    def wrote(self, end: int) -> None:
        if self._is_wanted and end - self.evicted >= _WRITE_BEHIND and self._flushing.acquire(blocking=False):
            try:
                threading.Thread(target=self._flush, args=(end,), daemon=True).start()
            except RuntimeError:  # the process may have no more threads
                self._is_wanted = False
                self._flushing.release()

    def check(self) -> None:
        """After a failed flush, the system may give other bytes than were written."""
        if self._error:
            raise OSError(*self._error)

    def _flush(self, end: int) -> None:
        started = time.perf_counter()
        try:
            os.fdatasync(self._descriptor)
            self._seconds += time.perf_counter() - started
            self._is_wanted = self._seconds < _GRACE + end / _FAST_DISK
            if self._is_wanted:
                _advise(self._descriptor, 0, end, "DONTNEED")
                self.evicted = end
        except OSError as error:
            self._is_wanted = False
            if error.errno != errno.EINVAL:  # which means that this file system cannot flush
                self._error = error.args  # its traceback would keep the file open
        finally:
            self._flushing.release()


class ReadAhead:
    """Readers move through all `streams` of a file at once. Each has its fragments in the order of the targets.

    The system's own read-ahead waits for a miss, and then a reader would stand still for one fragment after another.
    """

    def __init__(self, descriptor: int, nbytes: int, streams: int, evicted: int) -> None:
        self._descriptor = descriptor
        share = min(max(_READ_AHEAD // streams, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._block = share - share % _SMALLEST_BLOCK  # only whole pages can be evicted
        self._is_asked = np.zeros(nbytes // self._block + 2, bool)
        self._may_evict = np.arange(len(self._is_asked)) < evicted // self._block

    def fetch(self, starts: Array, ends: Array) -> None:
        """Asks for the blocks of these fragments, and for the one after each.

        A miss would start the system's own read-ahead, whose units are too large to be evicted block by block.
        """
        firsts, lasts = starts // self._block, ends // self._block + 1
        new = ~(self._is_asked[firsts] & self._is_asked[lasts])
        for first, last in zip(firsts[new].tolist(), lasts[new].tolist(), strict=True):
            for block in range(first, last + 1):
                if not self._is_asked[block]:
                    self._is_asked[block] = True
                    _advise(self._descriptor, block * self._block, self._block, "WILLNEED")

    def evict_passed(self, starts: Array, ends: Array) -> None:
        """Evicts the blocks that end within the fragments, which have been read. One that is read again stays."""
        firsts, stops = starts // self._block, ends // self._block
        passed = (firsts < stops) & self._may_evict[firsts]
        for first, stop in zip(firsts[passed].tolist(), stops[passed].tolist(), strict=True):
            _advise(self._descriptor, first * self._block, (stop - first) * self._block, "DONTNEED")
            self._is_asked[first:stop] = self._may_evict[first:stop] = False
