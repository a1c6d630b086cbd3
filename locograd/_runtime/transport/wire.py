"""Carries messages between hosts, as raw frames on connections that were taken over from Dask.

A connection goes one way, and is opened to the receiver's own Dask port with the cluster's security settings. A frame
is a header and the arrays' bytes: nothing that arrives is unpickled. One thread serves all of a group's connections,
so they make progress while the step computes.
"""

import contextlib
import platform
import re
import selectors
import socket
import ssl
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future as Promise
from functools import partial

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._runtime.transport.rounds import MessageId, aligned, length_of

_HEADER = struct.Struct("<qqqq")  # step, tag, label, bytes that follow
_SMALLEST_APART = 64 << 10  # bytes; a smaller array is copied to its neighbours, to save a system call
_LONGEST_CALL = 1 << 30  # bytes; OpenSSL and Windows count in 32 bits
_WAKING_BYTES = 2 << 20  # that may gather before the thread is woken to read them
# An older kernel may never report that so many have come, once its buffer is full of fewer.
_MAY_GATHER = sys.platform == "linux" and [int(part) for part in re.findall(r"\d+", platform.release())[:2]] >= [5, 12]
_MAY_JOIN, _MOST_JOINED = sys.platform == "linux", 16  # parts in one system call
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def _frame(name: MessageId, arrays: Sequence[Array]) -> list[memoryview]:
    parts, small = [], bytearray(_HEADER.pack(name.step, name.tag, name.label, length_of(arrays)))
    for array in arrays:
        if (nbytes := array.nbytes) < _SMALLEST_APART:
            small += array.tobytes()
        else:
            parts += [memoryview(small)] if small else []
            parts.append(np.ndarray(nbytes, np.uint8, HOST.contiguous(array)).data)
            small = bytearray()
        small += bytes(aligned(nbytes) - nbytes)
    return [*parts, memoryview(small)] if small else parts


class _Outbound:
    """The connection to one peer. While `is_busy`, only the wire's thread writes to it."""

    connection: socket.socket

    def __init__(self) -> None:
        self.queue: deque[memoryview] = deque()
        self.is_busy = True  # at first, until it is connected
        self.lock = threading.Lock()

    def write(self) -> None:
        """As much as the system takes without waiting."""
        queue, connection = self.queue, self.connection
        try:
            while queue:
                if _MAY_JOIN and type(connection) is socket.socket:
                    count = connection.sendmsg([queue[i] for i in range(min(len(queue), _MOST_JOINED))])
                else:
                    count = connection.send(queue[0][:_LONGEST_CALL])
                while count and count >= len(queue[0]):
                    count -= len(queue.popleft())
                if count:
                    queue[0] = queue[0][count:]
        except _WOULD_BLOCK:
            pass


class _Inbound:
    """The connection from one peer. It reads each message straight into a buffer of the pool.

    Waking the wire's thread takes the core and the caches from a kernel. So where the system can, bytes gather until
    the step reads them itself, unless it is waiting for them or there are very many.
    """

    def __init__(self, connection: socket.socket, sender: int, deliver: Callable[[MessageId, Array], None]) -> None:
        self._connection, self._sender, self._deliver = connection, sender, deliver
        self._header = bytearray(_HEADER.size)
        self._unread = memoryview(self._header)
        self._message: tuple[MessageId, Array] | None = None
        self._lock = threading.Lock()
        self.gathers = _MAY_GATHER and not isinstance(connection, ssl.SSLSocket)
        self._low_water = 1

    def read(self, is_awaited: Callable[[int], bool]) -> None:
        """All that has come: TLS may hold bytes that the selector does not know of."""
        with self._lock:
            try:
                while True:
                    if not (count := self._connection.recv_into(self._unread[:_LONGEST_CALL])):
                        raise ConnectionResetError("it closed the connection")
                    self._unread = self._unread[count:]
                    if self._unread and self.gathers:
                        break
                    while not self._unread:
                        self._unread = self._next_buffer()
            except _WOULD_BLOCK:
                pass
            wanted = min(len(self._unread), _WAKING_BYTES) if is_awaited(self._sender) else _WAKING_BYTES
            if self.gathers and wanted != self._low_water:
                self._low_water = wanted
                with contextlib.suppress(OSError):
                    self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)

    def _next_buffer(self) -> memoryview:
        if self._message:
            self._deliver(*self._message)
            self._message = None
            return memoryview(self._header)
        step, tag, label, length = _HEADER.unpack(self._header)
        self._message = (MessageId(step, self._sender, tag, label), HOST.empty((length,), np.uint8))
        return memoryview(self._message[1])


class Wire:
    """One worker's connections within a process group. Only one thread may call `send`, `read`, `awaiting` and `close`.

    `connect` starts to open a connection to a rank. `deliver` is called with each message that comes, and `wake`
    whenever anything else has changed.
    """

    def __init__(
        self,
        connect: Callable[[int], "Promise[socket.socket]"],
        deliver: Callable[[MessageId, Array], None],
        wake: Callable[[], None],
    ) -> None:
        self._connect, self._deliver, self._wake = connect, deliver, wake
        self.unreachable: dict[int, BaseException] = {}  # peers that did not get what was sent to them
        self.silent: dict[int, BaseException] = {}  # peers from which nothing more will come
        self.failure: Exception | None = None  # that ended its thread
        self._outbound: dict[int, _Outbound] = {}
        self._inbound: dict[int, _Inbound] = {}
        self._awaited: set[int] = set()
        self._opening: list[Promise[socket.socket]] = []
        self._sockets: list[socket.socket] = []
        self._calls: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def send(self, peers: Sequence[int], name: MessageId, arrays: Sequence[Array]) -> None:
        parts = _frame(name, arrays)
        for peer in peers:
            if peer not in self._outbound:
                self._outbound[peer] = _Outbound()
                self._opening.append(self._connect(peer))
                self._opening[-1].add_done_callback(partial(self._opened, peer))
            outbound = self._outbound[peer]
            with outbound.lock:
                outbound.queue.extend(parts)
                if outbound.is_busy:
                    continue
                try:
                    outbound.write()
                except OSError as error:
                    self.unreachable[peer] = error
                outbound.is_busy = bool(outbound.queue)
            if outbound.is_busy:
                self._call_soon(partial(self._watch, peer))

    def is_sending(self) -> bool:
        return any(outbound.queue for outbound in self._outbound.values())

    def read(self, sender: int) -> None:
        """Delivers what has gathered from `sender`."""
        if (inbound := self._inbound.get(sender)) and inbound.gathers and sender not in self.silent:
            self._read(sender, inbound)

    def awaiting(self, senders: Collection[int]) -> None:
        """From now on, the messages of just these are delivered as they come."""
        self._awaited.clear()
        self._awaited.update(senders)
        for sender in senders:
            self.read(sender)

    def adopt(self, sender: int, connection: socket.socket) -> None:
        """Takes a connection on which `sender` will write."""
        read = partial(self._read_or_drop, sender, connection, _Inbound(connection, sender, self._deliver))
        try:
            self._call_soon(partial(self._register, connection, selectors.EVENT_READ, read), connection)
        except (OSError, RuntimeError) as error:  # out of descriptors, or of threads
            self.silent[sender] = error
            self._wake()

    def close(self) -> None:
        self._call_soon(None)
        for opening in self._opening:
            opening.cancel()
        if self._thread:
            self._thread.join()
            self._selector.close()
        while self._sockets:
            self._sockets.pop().close()
        self._outbound.clear()
        self._inbound.clear()
        self._calls.clear()

    def _read(self, sender: int, inbound: _Inbound) -> None:
        try:
            inbound.read(self._awaited.__contains__)
        except (OSError, MemoryError, OverflowError, ValueError) as error:  # the last three, of an absurd length
            self.silent.setdefault(sender, error)
            self._wake()

    def _opened(self, peer: int, opening: "Promise[socket.socket]") -> None:
        if opening.cancelled():
            return
        try:
            self._call_soon(partial(self._watch, peer, opening.result()), opening.result())
        except Exception as error:
            self.unreachable[peer] = error
            self._wake()

    def _call_soon(self, call: Callable[[], None] | None, connection: socket.socket | None = None) -> None:
        """On the wire's thread, which starts at the first call and ends at None. The wire now owns `connection`."""
        with self._lock:
            if self._is_closed:
                return connection.close() if connection else None
            self._is_closed = call is None
            self._sockets += [connection] if connection else []
            if call:
                self._calls.append(call)
                self._thread = self._thread or self._start()
            if self._thread:
                with contextlib.suppress(BlockingIOError):
                    self._bell.send(b"!")

    def _start(self) -> threading.Thread:
        self._selector = selectors.DefaultSelector()
        self._bell, heard = pair = socket.socketpair()
        self._sockets += pair
        for end in pair:
            end.setblocking(False)
        self._selector.register(heard, selectors.EVENT_READ, partial(self._make_calls, heard))
        thread = threading.Thread(target=self._serve, name="locograd-wire", daemon=True)
        thread.start()
        return thread

    # On the wire's thread

    def _serve(self) -> None:
        try:
            while not self._is_closed:
                for key, _ in self._selector.select():
                    key.data()
        except Exception as error:  # as when the system will watch no more sockets
            self.failure = error
            self._wake()

    def _make_calls(self, heard: socket.socket) -> None:
        heard.recv(4096)
        while self._calls:
            self._calls.popleft()()

    def _register(self, connection: socket.socket, event: int, serve: Callable[[], None]) -> None:
        self._selector.register(connection, event, serve)
        serve()

    def _watch(self, peer: int, connection: socket.socket | None = None) -> None:
        outbound = self._outbound[peer]
        outbound.connection = connection or outbound.connection
        self._register(outbound.connection, selectors.EVENT_WRITE, partial(self._write, peer, outbound))

    def _write(self, peer: int, outbound: _Outbound) -> None:
        try:
            outbound.write()
        except OSError as error:
            self.unreachable[peer] = error
        else:
            with outbound.lock:
                if outbound.queue:
                    return
                outbound.is_busy = False
        self._selector.unregister(outbound.connection)
        self._wake()

    def _read_or_drop(self, sender: int, connection: socket.socket, inbound: _Inbound) -> None:
        self._inbound[sender] = inbound
        if sender not in self.silent:
            self._read(sender, inbound)
        if sender in self.silent:
            self._selector.unregister(connection)
