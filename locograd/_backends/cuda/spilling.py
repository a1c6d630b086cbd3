"""Keeps computed chunks on a GPU, and spills those that were used longest ago to the host when its memory is short."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, SupportsIndex
from weakref import ref

import numpy as np

from locograd._backends.namespace import Array


class SpillableChunk:
    """A chunk that is on a GPU, on the host, or on both. It is pickled as a NumPy array, so it can go anywhere."""

    __slots__ = ("__weakref__", "device", "dtype", "host", "nbytes", "shape", "store")

    def __init__(self, store: "ChunkStore", array: Array) -> None:
        self.store, self.shape, self.dtype, self.nbytes = store, array.shape, array.dtype, array.nbytes
        self.host: Array = array if isinstance(array, np.ndarray) else None
        self.device: Array = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        device, host = self.device, self.host  # in this order, for another thread may be spilling it
        if host is None:
            return np.asarray(self.store.download(device), dtype)
        return np.asarray(host, dtype, copy=copy)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __sizeof__(self) -> int:
        """Dask counts it against the host's memory, where it may come to be."""
        return int(self.nbytes)


def on_host(chunk: Any) -> Array:
    return np.asarray(chunk) if type(chunk) is SpillableChunk else chunk


def where_it_is(chunk: Any) -> Array:
    if type(chunk) is not SpillableChunk:
        return chunk
    return chunk.host if (array := chunk.device) is None else array


class ChunkStore:
    """The spillable chunks that are on one GPU. Together they take at most `limit` bytes."""

    def __init__(self, upload: Callable[[Array], Array], download: Callable[[Array], Array], limit: int) -> None:
        self._upload, self.download, self.limit = upload, download, limit
        self._nbytes = 0
        self._sizes: OrderedDict[ref[SpillableChunk], int] = OrderedDict()  # in order of last use
        self._dropped: deque[ref[SpillableChunk]] = deque()
        self._lock = threading.RLock()

    def keep(self, array: Array) -> SpillableChunk:
        """An array of the device must be in C order, as it would be after a spill: sums follow the order in memory."""
        chunk = SpillableChunk(self, array)
        if chunk.host is None:
            with self._lock:
                self._add(chunk, array)
        return chunk

    def load(self, chunk: SpillableChunk) -> Array:
        """Its array on this GPU."""
        if chunk.store is not self:
            return self._upload(np.asarray(chunk))
        with self._lock:
            if (array := chunk.device) is None:
                self._add(chunk, array := self._upload(chunk.host))
            else:
                self._sizes.move_to_end(ref(chunk))
            return array

    def spill(self, nbytes: int) -> bool:
        """Moves about that many bytes to the host. False if nothing was left to move."""
        with self._lock:
            self._forget_dropped()
            had_any, goal = bool(self._sizes), self._nbytes - nbytes
            while self._sizes and self._nbytes > goal:
                oldest = next(iter(self._sizes))
                if (chunk := oldest()) is not None:
                    chunk.host = np.asarray(chunk)
                    chunk.device = None
                self._nbytes -= self._sizes.pop(oldest)
            return had_any

    def _add(self, chunk: SpillableChunk, array: Array) -> None:
        self._forget_dropped()
        self._sizes[ref(chunk, self._dropped.append)] = chunk.nbytes
        self._nbytes += chunk.nbytes
        chunk.device = array
        if self._nbytes > self.limit:
            self.spill(self._nbytes - self.limit)

    def _forget_dropped(self) -> None:
        while self._dropped:
            self._nbytes -= self._sizes.pop(self._dropped.popleft(), 0)
