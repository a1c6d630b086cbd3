"""The array namespace that ops compute with, and the pool that its large arrays come from."""

import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import cycle
from math import prod
from typing import Any, TypeAlias, TypeVar

import numpy as np

from locograd._base.chunks import Shape

Array: TypeAlias = Any  # an array of the namespace in use
Key = TypeVar("Key")

_SMALLEST_POOLED = 128 << 10
_SMALLEST_IN_HUGE_PAGES = 4 << 20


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
        self._lent: dict[int, tuple[weakref.ref[Array], memoryview]] = {}
        self._returned: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._offsets = cycle(range(0, 4096, 320))  # so that a kernel's operands do not compete for cache sets

    def empty(self, shape: Shape, dtype: Any) -> Array:
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        if not _SMALLEST_POOLED <= nbytes <= self.limit:
            return np.empty(shape, dtype)
        with self._lock:
            if self._returned:
                self._shelve()
            buffer = self._take(nbytes)
        # NumPy makes every later view refer to `owner`, because its base is not an array.
        owner = np.ndarray(shape, dtype, buffer)
        watch = weakref.ref(owner, self._give_back)
        self._lent[id(watch)] = (watch, buffer)
        return owner

    def clear(self) -> None:
        with self._lock:
            self._shelve()
            self._idle.clear()
            self._idle_bytes = 0

    def _take(self, nbytes: int) -> memoryview:
        shelf = self._idle.get(nbytes)
        if not shelf:
            return _fresh_buffer(nbytes, next(self._offsets))
        self._idle_bytes -= nbytes
        if len(shelf) == 1:
            del self._idle[nbytes]
        return shelf.pop()

    def _give_back(self, watch: "weakref.ref[Array]") -> None:
        self._returned.append(self._lent.pop(id(watch))[1])
        # The collector may call this while this very thread holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                self._shelve()
            finally:
                self._lock.release()

    def _shelve(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            # Reinserting keeps the sizes in order of last use.
            shelf = self._idle[len(buffer)] = self._idle.pop(len(buffer), [])
            shelf.append(buffer)
            self._idle_bytes += len(buffer)
        while self._idle_bytes > self.limit and self._idle:
            self._take(next(iter(self._idle)))


class Namespace:
    """NumPy's functions, with `empty` and `zeros` served from a pool. A GPU's is in `_device`."""

    on_device = False

    def __init__(self, pool: BufferPool) -> None:
        self.pool = pool
        self.empty = pool.empty

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        result = self.empty(shape, dtype)
        result.fill(0)
        return result

    def contiguous(self, array: Array) -> Array:
        """`array` in C order, aligned; copied only if it is not."""
        return array if array.flags.c_contiguous and array.flags.aligned else self.copied(array)

    def copied(self, array: Array) -> Array:
        result = self.empty(array.shape, array.dtype)
        result[...] = array
        return result

    def add_at(self, totals: Array, indices: Array, values: Array) -> None:
        """``totals[indices] += values`` on vectors, where indices may repeat."""
        np.add.at(totals, indices, values)

    def multiply_scaled(self, x: Array, y: Array, out: Array) -> Array:
        """The product of numbers held as a mantissa and an exponent, side by side on a last axis."""
        mantissa, carry = self.frexp(x[..., 0] * y[..., 0])
        out[..., 1] = x[..., 1] + y[..., 1] + carry
        out[..., 0] = mantissa
        return out

    def refuse(self, bad: Array, values: Array, error_for: Callable[[Any], Exception]) -> None:
        """Raise the error for the first of `values` that is `bad`. A GPU does so later, to save a wait."""
        if bad.any():
            raise error_for(values[bad][0])

    def fetch(self, arrays: Mapping[Key, Array]) -> dict[Key, Array]:
        """`arrays` as NumPy's."""
        return dict(arrays)

    def run(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """An op's `forward`, or a kernel; a GPU may have its own way to the same result."""
        return call(self, *operands)

    def stopwatch(self) -> Callable[[], float]:
        """A function that gives the seconds of work since now."""
        began = time.perf_counter()
        return lambda: time.perf_counter() - began

    def __getattr__(self, name: str) -> Any:
        value = getattr(np, name)
        setattr(self, name, value)
        return value


HOST = Namespace(BufferPool(limit=256 << 20))
