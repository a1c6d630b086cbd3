"""A caching allocator for the host's large arrays."""

import mmap
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from locograd._base.chunks import Shape

_SMALLEST_POOLED = 128 << 10
_SMALLEST_IN_HUGE_PAGES = 4 << 20
_SIZE_BITS = 4  # eight size classes between two powers of two
_DTYPE_CLASSES = frozenset(type(np.dtype(code)) for code in "?bBilqfd")


def _size_class(nbytes: int) -> int:
    """Rounded up, so that arrays whose sizes depend on the data, as in a sort, find each other's buffers."""
    unit = 1 << nbytes.bit_length() - _SIZE_BITS
    return -(-nbytes // unit) * unit


def fresh_memory(nbytes: int, offset: int = 0) -> memoryview:
    """Pages of its own: on malloc's heap, one live buffer would keep all below it from the system."""
    pages = mmap.mmap(-1, offset + nbytes, access=mmap.ACCESS_COPY)
    if nbytes >= _SMALLEST_IN_HUGE_PAGES:
        with suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)[offset:]


class _Buffer:
    """Memory that goes back on its `shelf` when the array that it was lent to is gone."""

    __slots__ = ("memory", "pool", "shelf", "watch")
    watch: "weakref.ref[Any]"

    def __init__(self, pool: "BufferPool", shelf: "_Shelf", memory: memoryview) -> None:
        self.pool, self.shelf, self.memory = pool, shelf, memory

    def give_back(self, _: object) -> None:
        pool, shelf = self.pool, self.shelf
        pool._lent.discard(self)
        shelf.idle.append(self)
        shelf.turn = pool._turn = pool._turn + 1
        pool._idle_bytes += shelf.nbytes
        if pool._idle_bytes > pool.limit:
            pool._trim(pool.limit)


@dataclass(slots=True)
class _Shelf:
    """The idle buffers of one size class."""

    nbytes: int
    idle: list[_Buffer] = field(default_factory=list)
    turn: int = 0  # when one last came back


class BufferPool:
    """Hands out arrays whose memory comes back when the last view of them is gone.

    Fresh memory costs a page fault every 4 KiB, which is more than most ops spend on it. Since only
    unreachable arrays come back, a buffer that a tensor or a user still holds is never reused.

    It takes no lock, since the collector may give a buffer back at any point. Whoever pops one off a list owns it.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._shelves: dict[int, _Shelf] = {}
        self._lent: set[_Buffer] = set()  # or their watches would be collected
        self._idle_bytes = self._turn = 0
        self._offsets = cycle(range(0, 4096, 320))  # so that a kernel's operands do not compete for cache sets

    def empty(self, shape: Shape, dtype: Any) -> Any:
        nbytes = prod(shape) * (dtype if type(dtype) in _DTYPE_CLASSES else np.dtype(dtype)).itemsize
        if not _SMALLEST_POOLED <= nbytes <= self.limit:
            return np.empty(shape, dtype)
        size = _size_class(nbytes)
        shelf = self._shelves.get(size) or self._shelves.setdefault(size, _Shelf(size))
        try:
            buffer = shelf.idle.pop()
            self._idle_bytes -= size
        except IndexError:
            buffer = _Buffer(self, shelf, fresh_memory(size, next(self._offsets)))
        # NumPy makes every later view refer to `owner`, because its base is not an array.
        owner = np.ndarray(shape, dtype, buffer.memory[:nbytes])
        buffer.watch = weakref.ref(owner, buffer.give_back)
        self._lent.add(buffer)
        return owner

    def clear(self) -> None:
        self._trim(0)

    def _trim(self, most: int) -> None:
        """Frees the sizes that have gone unused for longest."""
        shelves = sorted(self._shelves.values(), key=attrgetter("turn"))
        self._idle_bytes = sum([shelf.nbytes * len(shelf.idle) for shelf in shelves])
        for shelf in shelves:
            with suppress(IndexError):
                while self._idle_bytes > most:
                    shelf.idle.pop()
                    self._idle_bytes -= shelf.nbytes
