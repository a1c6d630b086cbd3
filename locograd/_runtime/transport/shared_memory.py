"""Shared memory between the workers of one Linux host.

Each worker writes to two outboxes of its own, in alternate steps, and is notified through a pipe, its doorbell. All are
anonymous and reached through ``/proc``, so nothing has a name that a killed worker could leave behind, and a small
``/dev/shm`` does not matter. The pipes' system calls also order the memory accesses.
"""

import contextlib
import ctypes
import mmap
import os
import select
import struct
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from locograd._backends.namespace import Array
from locograd._runtime.transport.rounds import MessageId, length_of, write_into

POLL_SECONDS = 0.05  # how soon a wait notices that its step was given up
_LARGEST_OUTBOX = 256 << 20
_MAPPINGS = (4 << 20, 16 << 20, 64 << 20, _LARGEST_OUTBOX)  # few, for each holds a descriptor while a message uses it
_NOTICE = struct.Struct("qqqqqq")  # a `MessageId`, and where the message starts and stops in its sender's outbox
_FINISHED = -1  # in place of a tag: the sender has finished the step, and reads none of its messages again
_WAKING = -2  # in place of a tag: a notice to oneself, which says nothing
_CLOSE_ON_EXEC = 1

_Made = TypeVar("_Made")


class Endpoint(NamedTuple):
    """How another process opens some of this one's files: their paths in ``/proc``, and what those must link to."""

    paths: tuple[str, ...]
    targets: tuple[str, ...]

    @staticmethod
    def of(descriptors: Iterable[int]) -> "Endpoint":
        paths = tuple(f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors)
        return Endpoint(paths, tuple(map(os.readlink, paths)))

    def is_here(self) -> bool:
        """On another host, or in another container, the paths are missing or lead somewhere else."""
        try:
            return tuple(map(os.readlink, self.paths)) == self.targets
        except OSError:
            return False


def where_possible(make: Callable[..., _Made], *arguments: Any) -> _Made | None:
    """``make(*arguments)``, or None on a system that lacks what that needs."""
    try:
        return make(*arguments)
    except (AttributeError, ImportError, OSError, TypeError):  # not Linux, or no /proc
        return None


def _close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _anonymous_file() -> int:
    """By way of the C library, because conda's Pythons are built without `os.memfd_create`."""
    name = f"locograd-{uuid.uuid4().hex}"
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


class _Segment:
    """An anonymous file, mapped into memory and grown on demand. It takes memory only as far as it is written."""

    def __init__(self, descriptor: int, access: int) -> None:
        self.descriptor, self._access = descriptor, access
        self._bytes: Array = np.empty(0, np.uint8)
        self._allocated = 0

    def view(self, size: int) -> Array:
        writes = self._access == mmap.ACCESS_WRITE
        if len(self._bytes) < size:
            length = next(length for length in _MAPPINGS if length >= size)
            if writes:
                os.ftruncate(self.descriptor, length)
            self._bytes = np.frombuffer(mmap.mmap(self.descriptor, length, access=self._access), np.uint8)
        if writes and self._allocated < size:  # lack of memory is an error here, not a SIGBUS later
            os.posix_fallocate(self.descriptor, self._allocated, size - self._allocated)
            self._allocated = size
        return self._bytes


class SharedMemory:
    """One worker's outboxes and doorbell, and those of its peers. `check` raises if the step is aborted.

    The messages that it hears of are put in `inbox`, as read-only views of their senders' outboxes.
    """

    def __init__(self, rank: int, check: Callable[[], None], inbox: dict[MessageId, Array]) -> None:
        self._rank, self._check, self._inbox = rank, check, inbox
        self._outboxes = [_Segment(_anonymous_file(), mmap.ACCESS_WRITE) for _ in range(2)]
        self._doorbell, self._doorbell_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.endpoint = Endpoint.of((self._doorbell_writer, *(segment.descriptor for segment in self._outboxes)))
        self.peers: dict[int, tuple[int, list[_Segment]]] = {}  # by rank: its doorbell and its outboxes
        self._poll = select.poll()
        self._poll.register(self._doorbell, select.POLLIN)
        self._finished: dict[int, int] = {}
        self._step = self._written = 0
        self._has_heard = False
        self._closing = threading.Lock()

    def attach(self, ends: list[Endpoint | None]) -> set[int]:
        """Opens the files of the workers that are on this host, and returns their ranks."""
        for rank, end in enumerate(ends):
            with contextlib.suppress(OSError):
                if end and rank != self._rank and end.is_here():
                    doorbell = os.open(end.paths[0], os.O_WRONLY | os.O_NONBLOCK)
                    segments = [_Segment(os.open(path, os.O_RDONLY), mmap.ACCESS_READ) for path in end.paths[1:]]
                    self.peers[rank] = (doorbell, segments)
        return set(self.peers)

    def keep_only(self, ranks: set[int]) -> None:
        for rank in set(self.peers) - ranks:
            doorbell, segments = self.peers.pop(rank)
            _close_all([doorbell, *(segment.descriptor for segment in segments)])

    def close(self) -> None:
        self.keep_only(set())
        with self._closing:
            if self._outboxes:
                _close_all([self._doorbell, self._doorbell_writer, *(segment.descriptor for segment in self._outboxes)])
            self._outboxes = []

    def begin(self, step: int) -> None:
        self._step, self._written = step, 0

    def is_read(self) -> bool:
        """Whether a peer may still read the outbox that this step writes to."""
        return any(self._finished.get(peer, -1) < self._step - 2 for peer in self.peers)

    def end(self) -> None:
        for peer in self.peers:
            self._ring(peer, _NOTICE.pack(self._step, self._rank, _FINISHED, 0, 0, 0))

    def send(self, peers: Sequence[int], name: MessageId, arrays: Sequence[Array]) -> bool:
        """Writes a message once for all of `peers`, unless the outbox is full."""
        start, stop = self._written, self._written + length_of(arrays)
        if stop > _LARGEST_OUTBOX:
            return False
        write_into(self._outboxes[self._step % 2].view(stop)[start:stop], arrays)
        self._written = stop
        for peer in peers:
            self._ring(peer, _NOTICE.pack(*name, start, stop))
        return True

    def wake(self) -> None:
        """Ends a `listen` on another thread."""
        with self._closing, contextlib.suppress(BlockingIOError):
            if self._outboxes:
                os.write(self._doorbell_writer, _NOTICE.pack(0, self._rank, _WAKING, 0, 0, 0))

    def listen(self, seconds: float) -> bool:
        """Waits up to `seconds` for a notice. Returns whether any has come since the last call."""
        self._read_notices(0 if self._has_heard else seconds)
        has_heard, self._has_heard = self._has_heard, False
        return has_heard

    def _ring(self, peer: int, notice: bytes) -> None:
        while True:
            try:
                os.write(self.peers[peer][0], notice)
                return
            except BlockingIOError:
                self._check()
                self._read_notices(POLL_SECONDS)  # the peer may itself be stuck on our doorbell
            except BrokenPipeError:
                return  # it has died or failed, which the client hears of at first hand

    def _read_notices(self, seconds: float) -> None:
        if not self._poll.poll(seconds * 1000):
            return
        self._has_heard = True
        for step, sender, tag, label, start, stop in _NOTICE.iter_unpack(os.read(self._doorbell, _NOTICE.size * 1024)):
            if tag == _FINISHED:
                self._finished[sender] = step
            elif tag != _WAKING:
                outbox = self.peers[sender][1][step % 2]
                self._inbox[MessageId(step, sender, tag, label)] = outbox.view(stop)[start:stop]
