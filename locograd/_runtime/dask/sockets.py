"""Takes sockets over from Dask's comms, once Dask has connected them and, on a TLS cluster, authenticated both ends."""

import contextlib
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future as Promise
from concurrent.futures import InvalidStateError
from types import SimpleNamespace
from typing import Any

from distributed import Client, Worker
from distributed.comm.addressing import parse_address, parse_host_port
from distributed.comm.core import connect
from distributed.core import Status

from locograd._runtime.dask import adapter, private_api


def has_socket(address: str) -> bool:
    return address.startswith(("tcp://", "tls://"))


def open_to(worker: Worker, address: str, **greeting: Any) -> "Promise[socket.socket]":
    """Starts to connect to the worker at `address`, which `accept`s it or not on seeing `greeting`."""
    promise: Promise[socket.socket] = Promise()

    async def run() -> None:
        connection = await _open(worker, address, greeting)
        try:
            promise.set_result(connection)
        except InvalidStateError:  # cancelled just now
            connection.close()

    def pass_on_failure(running: "Promise[None]") -> None:
        with contextlib.suppress(InvalidStateError):  # it has its socket, or was cancelled
            promise.set_exception(ConnectionAbortedError() if running.cancelled() else running.exception())

    running = adapter.start_on_loop(worker, run())
    running.add_done_callback(pass_on_failure)
    promise.add_done_callback(lambda _: promise.cancelled() and running.cancel())
    return promise


async def _open(owner: Client | Worker, address: str, greeting: dict[str, Any]) -> socket.socket:
    comm = await connect(address, **owner.connection_args)
    try:
        private_api.refuse_if_any(private_api.missing_from(comm, private_api.COMM), "a connection")
        await comm.write({"op": "locograd_connect", **greeting})
        if (reply := await comm.read()) is not True:
            raise ConnectionRefusedError(reply or "it has left the process group")
        return _take_over(comm)
    finally:
        comm.abort()


async def open_from_client(client: Client, addresses: Sequence[str], **greeting: Any) -> list[socket.socket] | None:
    """Plain TCP connections to all these workers, or None if the client may not or cannot make them."""
    if client.direct_to_workers is False or not all(address.startswith("tcp://") for address in addresses):
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        # From anywhere else, as through an ssh tunnel, a worker's address may be that of some other machine.
        if client.direct_to_workers or await _is_on_schedulers_host(client):
            opened = [on_failure.enter_context(await _open(client, address, greeting)) for address in addresses]
            on_failure.pop_all()
            return opened
    return None


async def _is_on_schedulers_host(client: Client) -> bool:
    """Whether a connection to it has one host at both ends, and the scheduler sees the same ends."""
    if not has_socket(address := adapter.scheduler_rpc(client).address):
        return False
    comm: Any = await connect(address, **client.connection_args)
    try:
        near, far = comm.stream.socket.getsockname()[:2], comm.stream.socket.getpeername()[:2]
        await comm.write({"op": "locograd_ends"})
        seen = [parse_host_port(parse_address(end)[1]) for end in await comm.read()]
        return near[0] == far[0] and seen == [far, near]
    finally:
        comm.abort()


def accept(worker: Worker, find_taker: Callable[..., Callable[[socket.socket], None] | None]) -> None:
    """Has the worker answer `open_to`. `find_taker` is called with the greeting, and returns None to refuse."""

    async def answer(comm: Any, **greeting: Any) -> Status | bool:
        if not (take := find_taker(**greeting)):
            return False
        await comm.write(True)
        take(_take_over(comm))  # nothing is awaited in between, so Dask reads none of what follows the answer
        return Status.dont_reply

    worker.handlers["locograd_connect"] = answer


def _take_over(comm: Any) -> socket.socket:
    """The socket, which does not block, and keeps the timeouts that Dask gave it. The comm is closed."""
    stream = comm.stream
    connection: socket.socket = stream.socket
    stream.socket = SimpleNamespace(fileno=connection.fileno, close=lambda: None)
    comm.abort()
    return connection
