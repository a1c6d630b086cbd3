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
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from locograd._backends.namespace import Array

POLL_SECONDS = 0.05  # how soon a wait notices that its step was given up
_SPIN_SECONDS = 0.01  # before a wait sleeps: a virtual machine may be slow to get back a core that it let go idle
_NOTICE = struct.Struct("qqq")  # sender, step, transfer
_FINISHED = -1  # in place of a transfer: the sender has finished the step, and reads none of its transfers again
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


def close_all(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def anonymous_file() -> int:
    """By way of the C library, because conda's Pythons are built without `os.memfd_create`."""
    name = f"locograd-{uuid.uuid4().hex}"
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


class _Segment:
    """An anonymous file, mapped into memory and grown on demand."""

    def __init__(self, descriptor: int, access: int) -> None:
        self.descriptor, self._access = descriptor, access
        self._bytes: Array = np.empty(0, np.uint8)

    def view(self, size: int) -> Array:
        if len(self._bytes) < size:
            if self._access == mmap.ACCESS_WRITE:
                os.posix_fallocate(self.descriptor, 0, size)  # lack of memory is an error here, not a SIGBUS later
            self._bytes = np.frombuffer(mmap.mmap(self.descriptor, size, access=self._access), np.uint8)
        return self._bytes


class SharedMemory:
    """One worker's outboxes and doorbell, and those of its peers. `check` raises if the step is aborted."""

    def __init__(self, rank: int, check: Callable[[], None]) -> None:
        self._rank, self._check = rank, check
        self._outboxes = [_Segment(anonymous_file(), mmap.ACCESS_WRITE) for _ in range(2)]
        self._doorbell, self._doorbell_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.endpoint = Endpoint.of((self._doorbell_writer, *(segment.descriptor for segment in self._outboxes)))
        self.peers: dict[int, tuple[int, list[_Segment]]] = {}  # by rank: its doorbell and its outboxes
        self._poll = select.poll()
        self._poll.register(self._doorbell, select.POLLIN)
        self._announced: set[tuple[int, int]] = set()
        self._finished: dict[int, int] = {}
        self._step = 0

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
            close_all([doorbell, *(segment.descriptor for segment in segments)])

    def close(self) -> None:
        self.keep_only(set())
        if self._outboxes:
            close_all([self._doorbell, self._doorbell_writer, *(segment.descriptor for segment in self._outboxes)])
        self._outboxes = []

    def begin(self, step: int) -> None:
        """Waits until nobody reads the outbox that this step writes to."""
        self._step = step
        self._listen_until(lambda: all(self._finished.get(peer, -1) >= step - 2 for peer in self.peers))

    def end(self) -> None:
        for peer in self.peers:
            self.announce(peer, _FINISHED)

    def outbox(self, size: int) -> Array:
        return self._outboxes[self._step % 2].view(size)

    def announce(self, peer: int, transfer: int) -> None:
        while True:
            try:
                os.write(self.peers[peer][0], _NOTICE.pack(self._rank, self._step, transfer))
                return
            except BlockingIOError:
                self._listen(POLL_SECONDS)  # the peer may itself be stuck on our doorbell
            except BrokenPipeError:
                return  # it has died or failed, which the client hears of at first hand

    def await_transfer(self, sender: int, transfer: int, size: int) -> Array:
        """The sender's outbox, read-only, once `transfer` is in it."""
        self._listen_until(lambda: (self._step, transfer) in self._announced)
        self._announced.remove((self._step, transfer))
        return self.peers[sender][1][self._step % 2].view(size)

    def _listen_until(self, has_happened: Callable[[], bool]) -> None:
        spin_until = time.perf_counter() + _SPIN_SECONDS
        while not has_happened():
            if not self._listen(POLL_SECONDS if time.perf_counter() > spin_until else 0):
                os.sched_yield()

    def _listen(self, seconds: float) -> bool:
        self._check()
        if not self._poll.poll(seconds * 1000):
            return False
        for sender, step, transfer in _NOTICE.iter_unpack(os.read(self._doorbell, _NOTICE.size * 1024)):
            if transfer == _FINISHED:
                self._finished[sender] = step
            else:
                self._announced.add((step, transfer))
        return True
