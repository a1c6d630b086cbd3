"""A caching allocator for the host's large arrays."""

import mmap
import threading
import weakref
from collections import deque
from contextlib import suppress
from itertools import cycle
from math import prod
from typing import Any

import numpy as np

from locograd._base.chunks import Shape

_SMALLEST_POOLED = 128 << 10
_SMALLEST_IN_HUGE_PAGES = 4 << 20
_SIZE_BITS = 4  # eight size classes between two powers of two


def _size_class(nbytes: int) -> int:
    """Rounded up, so that arrays whose sizes depend on the data, as in a sort, find each other's buffers."""
    unit = 1 << nbytes.bit_length() - _SIZE_BITS
    return -(-nbytes // unit) * unit


def _fresh_buffer(nbytes: int, offset: int) -> memoryview:
    """Pages of its own: on malloc's heap, one live buffer would keep all below it from the system."""
    pages = mmap.mmap(-1, offset + nbytes, access=mmap.ACCESS_COPY)
    if nbytes >= _SMALLEST_IN_HUGE_PAGES:
        with suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[offset:]


class BufferPool:
    """Hands out arrays whose memory comes back when the last view of them is gone.

    Fresh memory costs a page fault every 4 KiB, which is more than most ops spend on it. Since only
    unreachable arrays come back, a buffer that a tensor or a user still holds is never reused.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._idle: dict[int, list[memoryview]] = {}
        self._idle_bytes = 0
        self._lent: dict[int, tuple[weakref.ref[Any], memoryview]] = {}
        self._returned: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._offsets = cycle(range(0, 4096, 320))  # so that a kernel's operands do not compete for cache sets

    def empty(self, shape: Shape, dtype: Any) -> Any:
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        if not _SMALLEST_POOLED <= nbytes <= self.limit:
            return np.empty(shape, dtype)
        with self._lock:
            if self._returned:
                self._collect_returned()
            buffer = self._take(_size_class(nbytes))
        # NumPy makes every later view refer to `owner`, because its base is not an array.
        owner = np.ndarray(shape, dtype, buffer[:nbytes])
        watch = weakref.ref(owner, self._give_back)
        self._lent[id(watch)] = (watch, buffer)
        return owner

    def clear(self) -> None:
        with self._lock:
            self._collect_returned()
            self._idle.clear()
            self._idle_bytes = 0

    def _take(self, nbytes: int) -> memoryview:
        buffers = self._idle.get(nbytes)
        if not buffers:
            return _fresh_buffer(nbytes, next(self._offsets))
        self._idle_bytes -= nbytes
        if len(buffers) == 1:
            del self._idle[nbytes]
        return buffers.pop()

    def _give_back(self, watch: "weakref.ref[Any]") -> None:
        self._returned.append(self._lent.pop(id(watch))[1])
        # The collector may call this while this very thread holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._collect_returned()
            finally:
                self._lock.release()

    def _collect_returned(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            # Reinserting keeps the sizes in order of last use.
            buffers = self._idle[len(buffer)] = self._idle.pop(len(buffer), [])
            buffers.append(buffer)
            self._idle_bytes += len(buffer)
        while self._idle_bytes > self.limit and self._idle:
            self._take(next(iter(self._idle)))
