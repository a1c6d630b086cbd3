"""The stand-in's memory, streams and graphs. Work runs at once, unless a stream is capturing it."""

import ctypes
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import numpy as np

# Copies "up" and "down" and their bytes; "waits", the times that the host would wait for the device; "launches" by
# the host, of which a graph is one; and the calls of each library.
COUNTS = Counter()
MEMORY = SimpleNamespace(total=2 << 30, used=0)
STREAMS = weakref.WeakValueDictionary()
_PINNED = weakref.WeakValueDictionary()
_ALLOCATIONS = {}


class _Current(threading.local):
    gpu = stream = allocator = None


CURRENT = _Current()


def like(real, **members):
    """An object with these members, each of which CuPy's `real` has too."""
    assert not [name for name in members if not hasattr(real, name)]
    return SimpleNamespace(**members)


def view_of(pointer, shape, strides, dtype):
    """The memory that a library is given as an address, with strides in elements."""
    dtype = np.dtype(dtype)
    nbytes = dtype.itemsize * (1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)))
    raw = (ctypes.c_char * nbytes).from_address(getattr(pointer, "value", pointer))
    return np.ndarray(shape, dtype, raw, 0, [stride * dtype.itemsize for stride in strides])


# Memory


class Memory:
    def __init__(self, size):
        if MEMORY.used + size > MEMORY.total:
            raise cupy.cuda.memory.OutOfMemoryError(size, MEMORY.used)
        self.size = size
        MEMORY.used += size
        weakref.finalize(self, lambda: setattr(MEMORY, "used", MEMORY.used - size))


class MemoryPool:
    """It only counts: NumPy has the memory."""

    def __init__(self, allocator):
        self._allocator, self._free = allocator, 0

    def malloc(self, size):
        if size > self._free:
            self._allocator(size)
            self._free += size
        self._free -= size
        weakref.finalize(block := Memory(0), lambda: setattr(self, "_free", self._free + size))
        return block


def get_allocator():
    return CURRENT.allocator or Memory


@contextmanager
def using_allocator(allocator):
    before, CURRENT.allocator = CURRENT.allocator, allocator
    try:
        yield
    finally:
        CURRENT.allocator = before


def allocate(array):
    """Charges the memory behind a NumPy array to the current allocator, unless that has been done."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if array.base is None and id(array) not in _ALLOCATIONS:
        _ALLOCATIONS[id(array)] = get_allocator()(array.nbytes)
        weakref.finalize(array, _ALLOCATIONS.pop, id(array))
    if capture := current_stream().capture:
        capture.arrays.append(array.view())


def empty_pinned(shape, dtype):
    raw = np.full(shape[0] + 512, 0x7F, dtype)
    array = raw[-raw.ctypes.data % 512 :][: shape[0]]
    _PINNED[array.ctypes.data] = array
    return array


def copy_from_pinned(target, source, nbytes):
    assert nbytes <= _PINNED[source].nbytes
    COUNTS.update({"up": 1, "bytes up": nbytes})
    launch(lambda: ctypes.memmove(target, source, nbytes), None)


# Streams


class Graph:
    def __init__(self):
        self.calls, self.arrays = [], []

    def launch(self):
        COUNTS.update(["launches", "graphs"])
        for call in self.calls:
            call()


class Event:
    """One that follows a call of NCCL is done when that has met its peers, which it does only if it is waited for."""

    def __init__(self):
        self.waiting = []

    def record(self):
        self.at = time.perf_counter()

    def synchronize(self):
        COUNTS["waits for events"] += 1

    @property
    def done(self):
        return all(work.is_done for work in self.waiting)


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.capture, self.is_blocking, self.queued = id(self) * non_blocking, None, not non_blocking, []
        STREAMS[self.ptr] = self

    def __enter__(self):
        self._before, CURRENT.stream = CURRENT.stream, self
        return self

    def __exit__(self, *error):
        CURRENT.stream = self._before

    def begin_capture(self, mode):
        assert not self.is_blocking and mode == cupy.cuda.runtime.streamCaptureModeRelaxed
        self.capture = Graph()

    def end_capture(self):
        graph, self.capture = self.capture, None
        return graph

    def record(self):
        self.queued = [work for work in self.queued if not work.is_done]
        event = Event()
        event.waiting = list(self.queued)
        return event

    def wait_event(self, event):
        for work in event.waiting:
            work.finish()

    def synchronize(self):
        wait("waits for events")

    @property
    def done(self):
        self.wait_event(self.record())
        return True


_DEFAULT = Stream()


def current_stream():
    return CURRENT.stream or _DEFAULT


def launch(call, counted="launches", stream=None):
    """`stream` is what a library was told to use."""
    assert stream in (None, current_stream().ptr), "a library was left on another stream"
    if capture := current_stream().capture:
        capture.calls.append(call)
    else:
        COUNTS.update([counted] if counted else [])
        call()


def wait(counted="waits"):
    if current_stream().capture:
        raise RuntimeError("the current stream is capturing, so the host cannot wait for it")
    COUNTS[counted] += 1
