"""Control connections between a client and its workers, which save a step four trips through Dask.

They carry only step requests and small, successful replies. When a reply is large, late or lost, or a worker hangs up,
the client asks through the scheduler, which knows of deaths and failures. A request may be lost too, so whatever goes
by the scheduler takes along those that have had no reply.
"""

import asyncio
import contextlib
import pickle
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_LENGTH = struct.Struct("<I")
_LARGEST = 1 << 16  # bytes of a message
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


class _End:
    """One end of a connection. It never waits: it hangs up for good if a message does not go at once."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._unread = connection, bytearray()
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _LARGEST)

    def send(self, message: bytes) -> bool:
        with contextlib.suppress(OSError):
            if self.connection.send(message) == len(message):
                return True
        self.hang_up()
        return False

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_WR)

    def receive(self) -> list[Any] | None:
        """The messages that have come, or None if no more will."""
        try:
            data = self.connection.recv(_LARGEST)
        except BlockingIOError:
            return []
        except OSError:
            return None
        self._unread += data
        return _decode(self._unread) if data else None


class WorkerControl:
    """A worker's end of its control connection. It calls `take` with each request, on the event loop that made it."""

    def __init__(self, connection: socket.socket, take: Callable[..., None]) -> None:
        self._end, self._take, self._loop = _End(connection), take, asyncio.get_running_loop()
        self._loop.add_reader(connection, self._listen)

    def reply(self, number: int, arrays: Mapping[int, Any]) -> None:
        is_small = sum([getattr(array, "nbytes", 0) for array in arrays.values()]) < _LARGEST
        if not is_small or len(message := _encode((number, arrays))) > _LARGEST:
            message = _encode((number, None))
        self._end.send(message)

    def close(self) -> None:
        """From the thread that replies."""
        self._end.hang_up()
        try:
            self._loop.call_soon_threadsafe(self._close)
        except RuntimeError:  # the loop has ended with its worker
            self._end.connection.close()

    def _listen(self) -> None:
        if (requests := self._end.receive()) is None:
            self._loop.remove_reader(self._end.connection)
        for request in requests or ():
            self._take(*request)

    def _close(self) -> None:
        self._loop.remove_reader(self._end.connection)
        self._end.connection.close()


class ClientControl:
    """The client's ends of the control connections to all the workers of a process group."""

    def __init__(self, connections: Mapping[str, socket.socket]) -> None:
        owned: list[Any] = [*connections.values()]
        weakref.finalize(self, _close_all, owned)  # not sooner, for another thread may be listening
        self._ends = {address: _End(connection) for address, connection in connections.items()}
        self._selector = selectors.DefaultSelector()
        owned.append(self._selector)
        for address, connection in connections.items():
            self._selector.register(connection, selectors.EVENT_READ, address)
        self._listening = threading.Lock()
        self._can_send = self._can_listen = True
        self._replies: dict[int, dict[str, Any]] = {}  # by step, for those that are awaited
        self._unconfirmed: dict[int, Mapping[str, Any]] = {}  # requests, by step
        self._answered: list[int] = []  # steps whose outcome the workers keep until the next request names them

    def send(self, number: int, messages: Mapping[str, Any]) -> bool:
        """False if they must go another way. Some workers may have got theirs nonetheless."""
        if not self._can_send:
            return False
        answered = self._answered[:]
        requests = {address: _encode((answered, *message)) for address, message in messages.items()}
        if max(map(len, requests.values())) > _LARGEST:
            return False
        self._replies[number] = {}
        if all(self._ends[address].send(request) for address, request in requests.items()):
            del self._answered[: len(answered)]
            self._unconfirmed[number] = messages
            return True
        del self._replies[number]
        self._can_send = False
        return False

    def take_unconfirmed(self) -> list[Mapping[str, Any]]:
        """The requests that some worker may lack. The caller must send them by the scheduler."""
        return [messages for number in list(self._unconfirmed) if (messages := self._unconfirmed.pop(number, None))]

    def receive(self, number: int) -> dict[str, Any] | None:
        """The workers' replies to a step, or None if the scheduler must ask for them."""
        deadline = time.monotonic() + _REPLY_TIMEOUT
        with self._listening:
            replies = self._replies.get(number, {})
            while len(replies) < len(self._ends) and self._can_listen and self._listen(deadline - time.monotonic()):
                pass
            self._replies.pop(number, None)
            self._can_send &= self._can_listen
        if len(replies) < len(self._ends):
            return None
        self._unconfirmed.pop(number, None)
        if any(reply is None for reply in replies.values()):
            return None
        self._answered.append(number)
        return replies

    def _listen(self, seconds: float) -> bool:
        """False once the time is up, or a worker has hung up."""
        ready = self._selector.select(max(seconds, 0))
        self._can_listen = False  # if Ctrl-C comes now, part of a message may be lost
        for key, _ in ready:
            if (messages := self._ends[key.data].receive()) is None:
                return False
            for number, reply in messages:
                self._replies.get(number, {})[key.data] = reply
        self._can_listen = True
        return bool(ready)


def _close_all(resources: Iterable[Any]) -> None:
    for resource in resources:
        resource.close()
