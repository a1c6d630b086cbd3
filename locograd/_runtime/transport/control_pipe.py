"""Pipes between a client and the workers of its own Linux host, which spare a step four trips through Dask's comms.

A line carries only steps and their small, good replies. When a reply is large, late or lost, or a worker hangs up, the
client asks through the scheduler, which knows of deaths and failures.
"""

import asyncio
import contextlib
import os
import pickle
import select
import struct
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from locograd._runtime.transport.shared_memory import Endpoint, anonymous_file, where_possible

_LENGTH = struct.Struct("I")
_LARGEST_READ = 1 << 16
_LARGEST_REPLY = 4096  # PIPE_BUF: so much is written whole or not at all
_SECONDS_TO_ASK = 0.25


def _framed(message: Any) -> bytes:
    body = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(body)) + body


def _unframed(data: bytearray) -> list[Any]:
    """Takes the whole messages from the start of `data`."""
    messages = []
    while len(data) >= _LENGTH.size and len(data) >= (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
        messages.append(pickle.loads(data[_LENGTH.size : end]))
        del data[:end]
    return messages


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class WorkerEnd:
    """Calls `take` with each order, on the event loop on which it is made."""

    def __init__(self, take: Callable[..., None]) -> None:
        self._take, self._loop, self._unread = take, asyncio.get_running_loop(), bytearray()
        token = anonymous_file()  # a pipe's name is not unique among hosts
        self._orders, order_inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        reply_outlet, self._replies = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._descriptors = (order_inlet, reply_outlet, token, self._orders)
        self.endpoint = Endpoint.of(self._descriptors[:3])
        self._loop.add_reader(self._orders, self._listen)

    def reply(self, number: int, arrays: Mapping[int, Any]) -> None:
        is_small = sum(getattr(array, "nbytes", 0) for array in arrays.values()) < _LARGEST_REPLY
        if not is_small or len(message := _framed((number, arrays))) > _LARGEST_REPLY:
            message = _framed((number, None))
        with contextlib.suppress(BlockingIOError):
            os.write(self._replies, message)

    def close(self) -> None:
        """From the thread that replies."""
        os.close(self._replies)
        with contextlib.suppress(RuntimeError):  # the loop has ended with its worker
            self._loop.call_soon_threadsafe(self._stop_listening)

    def _listen(self) -> None:
        self._unread += os.read(self._orders, _LARGEST_READ)
        for order in _unframed(self._unread):
            self._take(*order)

    def _stop_listening(self) -> None:
        self._loop.remove_reader(self._orders)
        _close(self._descriptors)


class Line:
    """The client's end, to all the workers of a team."""

    def __init__(self, ends: Mapping[str, Endpoint]) -> None:
        import fcntl  # not on Windows

        descriptors: list[int] = []
        weakref.finalize(self, _close, descriptors)  # not sooner, for another thread may be listening
        for end in ends.values():
            for path, mode in zip(end.paths, (os.O_WRONLY, os.O_RDONLY), strict=False):
                descriptors.append(os.open(path, mode | os.O_NONBLOCK))
        self._orders = dict(zip(ends, descriptors[::2], strict=True))
        self._senders = dict(zip(descriptors[1::2], ends, strict=True))
        self._room = min(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) for pipe in self._orders.values())
        self._poll = select.poll()
        for pipe in self._senders:
            self._poll.register(pipe, select.POLLIN)
        self._listening = threading.Lock()
        self._heard: dict[int, dict[str, Any]] = {}  # by step, for those that are awaited
        self._answered: list[int] = []  # steps whose outcome the workers keep until the next order names them

    @staticmethod
    def to(ends: Mapping[str, Endpoint | None]) -> "Line | None":
        near = {address: end for address, end in ends.items() if end and end.is_here()}
        return where_possible(Line, near) if len(near) == len(ends) else None

    def send(self, number: int, messages: Mapping[str, Any]) -> bool:
        """False if they must go another way. Only an empty pipe is sure to take a message whole, and at once."""
        answered = self._answered[:]
        orders = {address: _framed((answered, *message)) for address, message in messages.items()}
        if any(len(order) > self._room or _has_unread(self._orders[address]) for address, order in orders.items()):
            return False
        del self._answered[: len(answered)]
        self._heard[number] = {}
        for address, order in orders.items():
            with contextlib.suppress(BrokenPipeError):  # it has hung up, as `receive` will find
                os.write(self._orders[address], order)
        return True

    def receive(self, number: int) -> dict[str, Any] | None:
        """The workers' replies to a step, or None if the scheduler must ask for them."""
        deadline = time.monotonic() + _SECONDS_TO_ASK
        with self._listening:
            replies = self._heard.get(number, {})
            while len(replies) < len(self._orders) and self._listen(deadline - time.monotonic()):
                pass
            self._heard.pop(number, None)
        if len(replies) < len(self._orders) or any(reply is None for reply in replies.values()):
            return None
        self._answered.append(number)
        return replies

    def _listen(self, seconds: float) -> bool:
        """False once the time is up, or a worker has hung up."""
        ready = self._poll.poll(max(seconds, 0) * 1000)
        for pipe, _ in ready:
            if not (data := bytearray(os.read(pipe, _LARGEST_READ))):
                return False
            for number, reply in _unframed(data):
                self._heard.get(number, {})[self._senders[pipe]] = reply
        return bool(ready)


def _has_unread(pipe: int) -> bool:
    import fcntl
    import termios

    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
