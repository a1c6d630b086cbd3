"""A GPU locale's transfers by NCCL, on a stream of their own, so that they go on beside the computing.

The host never waits for a message. Where a step needs one, the stream that computes is made to wait for it instead.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil

from locograd._backends.cuda import CupyNamespace
from locograd._backends.cuda.nccl import Call, Communicator, NcclError
from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32
from locograd._base.errors import LocaleLostError
from locograd._runtime.transport.rounds import Round

_POLL_SECONDS = 2e-5


class _Posted(NamedTuple):
    done: Any  # a CUDA event
    received: list[list[Array]]
    calls: list[Call]  # their arrays must not be reused by the stream that computes, until that has waited


def use_interface_of(ip: str) -> None:
    """By itself NCCL would listen on some outer interface, even for a cluster that is on loopback."""
    ip = socket.getaddrinfo(ip, None)[0][4][0]  # type: ignore[assignment]
    names = [name for name, own in psutil.net_if_addrs().items() if any(each.address == ip for each in own)]
    if ip_address(ip).is_loopback:
        os.environ.update(NCCL_SOCKET_IFNAME=f"={names[0] if names else 'lo'}", NCCL_IB_DISABLE="1")
    elif names:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={names[0]}")


class NcclExchange:
    """Takes the place of an `Exchange` in a step. `check` raises once the process group is destroyed."""

    in_order = True  # NCCL matches calls by their order

    def __init__(self, xp: CupyNamespace, rank: int, ranks: int, check: Callable[[], None]) -> None:
        self._xp, self.rank, self.ranks, self.check = xp, rank, ranks, check
        self.communicator = Communicator()
        self._posted: dict[int, _Posted] = {}
        self._arrived: dict[int, list[list[Array]]] = {}

    def join(self, group_id: bytes) -> None:
        """Waits for the other ranks. NCCL connects on first use, so a sum shows whether it can."""
        xp = self._xp
        xp.activate()
        self._stream = xp.cuda.Stream(non_blocking=True)
        self.communicator.join(group_id, self.rank, self.ranks)
        self._enqueue(0, [Call("AllReduce", xp.zeros((1,), FLOAT32), xp.empty((1,), FLOAT32))], [])
        self._wait_until_idle()
        self._posted.clear()

    def post(self, tag: int, round: Round) -> None:
        xp, calls = self._xp, list(round.calls)
        for peers, _, arrays in round.sends:
            sent = [xp.contiguous(array) for array in arrays if array.size]
            calls += [Call("Send", array, None, peer) for peer in peers for array in sent]
        received = [[xp.empty(*spec) for spec in receive.specs] for receive in round.receives]
        for receive, own in zip(round.receives, received, strict=True):
            calls += [Call("Recv", None, array, receive.peer) for array in own if array.size]
        with self._as_loss():
            self._enqueue(tag, calls, received)

    def collect(self, tag: int, round: Round) -> list[list[Array]] | None:
        return self._arrived.pop(tag, None)

    def poll(self) -> bool:
        while self._posted and next(iter(self._posted.values())).done.done:
            self.wait()
        return bool(self._arrived)

    def wait(self) -> None:
        """For the oldest round."""
        self.check()
        if self._posted:
            done, received, _ = self._posted[tag := next(iter(self._posted))]
            self._xp.cuda.get_current_stream().wait_event(done)
            self._arrived[tag] = received
            del self._posted[tag]

    def end(self) -> None:
        """Waiting for the device would never end if a connection has failed."""
        with self._as_loss():
            self._wait_until_idle()

    def abort(self) -> None:
        """From any thread."""
        self._xp.activate()
        self.communicator.abort()

    def _enqueue(self, tag: int, calls: list[Call], received: list[list[Array]]) -> None:
        self._stream.wait_event(self._xp.cuda.get_current_stream().record())
        try:
            self.communicator.enqueue(calls, self._stream.ptr)
        finally:
            self._posted[tag] = _Posted(self._stream.record(), received, calls)

    def _wait_until_idle(self) -> None:
        while self.communicator.is_busy() or not self._stream.done:
            self.check()
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def _as_loss(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except NcclError as error:
            self.check()
            raise LocaleLostError(f"NCCL could not reach another locale during a step: {error}") from error
