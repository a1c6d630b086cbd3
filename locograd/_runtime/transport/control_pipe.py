"""Control pipes between a client and the workers of its Linux host, which save a step four trips through Dask.

They carry only step requests and small, successful replies. When a reply is large, late or lost, or a worker closes its
end, the client asks through the scheduler, which knows of deaths and failures.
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
from collections.abc import Callable, Mapping
from typing import Any

from locograd._runtime.transport.shared_memory import Endpoint, anonymous_file, close_all, where_possible

_LENGTH = struct.Struct("I")
_LARGEST_READ = 1 << 16
_LARGEST_REPLY = 4096  # PIPE_BUF: so much is written whole or not at all
_REPLY_TIMEOUT = 0.25


def _encode(message: Any) -> bytes:
    body = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(body)) + body


def _decode(data: bytearray) -> list[Any]:
    """Removes the complete messages from the start of `data`, and returns them."""
    messages = []
    while len(data) >= _LENGTH.size and len(data) >= (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
        messages.append(pickle.loads(data[_LENGTH.size : end]))
        del data[:end]
    return messages


class WorkerPipes:
    """A worker's end of its control pipes. It calls `take` with each request, on the event loop that made it."""

    def __init__(self, take: Callable[..., None]) -> None:
        self._take, self._loop, self._unread = take, asyncio.get_running_loop(), bytearray()
        token = anonymous_file()  # a pipe's name is not unique among hosts
        self._requests, request_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        reply_reader, self._replies = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._descriptors = (request_writer, reply_reader, token, self._requests)
        self.endpoint = Endpoint.of(self._descriptors[:3])
        self._loop.add_reader(self._requests, self._listen)

    def reply(self, number: int, arrays: Mapping[int, Any]) -> None:
        is_small = sum(getattr(array, "nbytes", 0) for array in arrays.values()) < _LARGEST_REPLY
        if not is_small or len(message := _encode((number, arrays))) > _LARGEST_REPLY:
            message = _encode((number, None))
        with contextlib.suppress(BlockingIOError):
            os.write(self._replies, message)

    def close(self) -> None:
        """From the thread that replies."""
        os.close(self._replies)
        with contextlib.suppress(RuntimeError):  # the loop has ended with its worker
            self._loop.call_soon_threadsafe(self._stop_listening)

    def _listen(self) -> None:
        self._unread += os.read(self._requests, _LARGEST_READ)
        for request in _decode(self._unread):
            self._take(*request)

    def _stop_listening(self) -> None:
        self._loop.remove_reader(self._requests)
        close_all(self._descriptors)


class ClientPipes:
    """The client's end of the control pipes to all the workers of a process group."""

    def __init__(self, ends: Mapping[str, Endpoint]) -> None:
        import fcntl  # not on Windows

        descriptors: list[int] = []
        weakref.finalize(self, close_all, descriptors)  # not sooner, for another thread may be listening
        for end in ends.values():
            for path, mode in zip(end.paths, (os.O_WRONLY, os.O_RDONLY), strict=False):
                descriptors.append(os.open(path, mode | os.O_NONBLOCK))
        self._requests = dict(zip(ends, descriptors[::2], strict=True))
        self._senders = dict(zip(descriptors[1::2], ends, strict=True))
        self._capacity = min(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) for pipe in self._requests.values())
        self._poll = select.poll()
        for pipe in self._senders:
            self._poll.register(pipe, select.POLLIN)
        self._listening = threading.Lock()
        self._replies: dict[int, dict[str, Any]] = {}  # by step, for those that are awaited
        self._answered: list[int] = []  # steps whose outcome the workers keep until the next request names them

    @staticmethod
    def connect(ends: Mapping[str, Endpoint | None]) -> "ClientPipes | None":
        """None unless all the workers are on this host."""
        near = {address: end for address, end in ends.items() if end and end.is_here()}
        return where_possible(ClientPipes, near) if len(near) == len(ends) else None

    def send(self, number: int, messages: Mapping[str, Any]) -> bool:
        """False if they must go another way. Only an empty pipe is sure to take a message whole, and at once."""
        answered = self._answered[:]
        requests = {address: _encode((answered, *message)) for address, message in messages.items()}
        if any(
            len(request) > self._capacity or _has_unread(self._requests[address])
            for address, request in requests.items()
        ):
            return False
        del self._answered[: len(answered)]
        self._replies[number] = {}
        for address, request in requests.items():
            with contextlib.suppress(BrokenPipeError):  # it has hung up, as `receive` will find
                os.write(self._requests[address], request)
        return True

    def receive(self, number: int) -> dict[str, Any] | None:
        """The workers' replies to a step, or None if the scheduler must ask for them."""
        deadline = time.monotonic() + _REPLY_TIMEOUT
        with self._listening:
            replies = self._replies.get(number, {})
            while len(replies) < len(self._requests) and self._listen(deadline - time.monotonic()):
                pass
            self._replies.pop(number, None)
        if len(replies) < len(self._requests) or any(reply is None for reply in replies.values()):
            return None
        self._answered.append(number)
        return replies

    def _listen(self, seconds: float) -> bool:
        """False once the time is up, or a worker has hung up."""
        ready = self._poll.poll(max(seconds, 0) * 1000)
        for pipe, _ in ready:
            if not (data := bytearray(os.read(pipe, _LARGEST_READ))):
                return False
            for number, reply in _decode(data):
                self._replies.get(number, {})[self._senders[pipe]] = reply
        return bool(ready)


def _has_unread(pipe: int) -> bool:
    import fcntl
    import termios

    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
