"""Sends a step's messages, such as gradients, between workers: by shared memory on a host, else by the wire."""

import contextlib
import os
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future as Promise
from queue import Empty, SimpleQueue

import numpy as np
from distributed import Worker
from distributed.protocol.serialize import to_serialize

from locograd._backends.namespace import HOST, Array
from locograd._base.errors import LocaleLostError
from locograd._runtime.dask import adapter, sockets
from locograd._runtime.transport.rounds import MessageId, Round, arrays_in, length_of, write_into
from locograd._runtime.transport.shared_memory import POLL_SECONDS, SharedMemory, where_possible
from locograd._runtime.transport.wire import Wire

# Before a wait sleeps. An idle core is slow to wake, but only an idle one takes over a thread that holds up the peer.
_SPIN_SECONDS = 0.0005


class StepAborted(LocaleLostError):
    """The step's process group was destroyed."""

    def __init__(self, message: str = "the step was given up after a failure on another locale") -> None:
        super().__init__(message)


class Exchange:
    """One worker's sends and receives within a process group. Only `wait`, `begin` and `end` wait for messages."""

    in_order = False  # whether rounds must be posted in the order of the plan

    def __init__(self, worker: Worker, group: str, addresses: list[str], share_memory: bool) -> None:
        self.rank = addresses.index(worker.address)
        self.stopped = False
        self._worker, self._group, self._addresses = worker, group, addresses
        self._inbox: dict[MessageId, Array] = {}
        self._news: SimpleQueue[None] = SimpleQueue()
        self._late: set[int] = set()  # peers that a round waits for, as of the latest news
        self._by_socket = [sockets.has_socket(address) for address in addresses]
        may_share = share_memory and len(addresses) > 1
        self.shared = where_possible(SharedMemory, self.rank, self.check, self._inbox) if may_share else None
        self.wire = Wire(self._connect, self.deliver, self._wake)
        self._by_comms: dict[Promise[None], int] = {}

    def check(self) -> None:
        if self.stopped:
            raise StepAborted

    def stop(self) -> None:
        self.stopped = True
        self._wake()

    def close(self) -> None:
        self.wire.close()
        if self.shared:
            self.shared.close()
        self._inbox.clear()

    def begin(self, step: int) -> None:
        self._step = step
        if self.shared:
            self.shared.begin(step)
            while self.shared.is_read():
                self.wait()

    def end(self) -> None:
        while self.wire.is_sending() or self._by_comms:  # they may yet read a peer's shared memory
            self.wait()
        if self.shared:
            self.shared.end()

    def post(self, tag: int, round: Round) -> None:
        """Starts a round of the task whose number is `tag`."""
        for peers, label, arrays in round.sends:
            name = MessageId(self._step, self.rank, tag, label)
            if self.shared and self.shared.peers:
                near = [peer for peer in peers if peer in self.shared.peers]
                if near and self.shared.send(near, name, arrays):
                    peers = tuple([peer for peer in peers if peer not in near])
            by_wire = []
            for peer in peers:
                if self._by_socket[peer]:
                    by_wire.append(peer)
                else:
                    self._send_by_comms(peer, name, arrays)
            if by_wire:
                self.wire.send(by_wire, name, arrays)

    def collect(self, tag: int, round: Round) -> list[list[Array]] | None:
        """The arrays of each of a posted round's receives, if all have come."""
        step, inbox, is_whole = self._step, self._inbox, True
        for peer, label, _ in round.receives:
            error = self.wire.silent.get(peer)  # first, for the message may come just before the end
            if (step, peer, tag, label) not in inbox:
                if error:
                    raise self._lost(peer, error)
                self._late.add(peer)
                is_whole = False
        if not is_whole:
            return None
        return [arrays_in(inbox.pop(MessageId(step, peer, tag, label)), specs) for peer, label, specs in round.receives]

    def poll(self) -> bool:
        """Whether anything may have come since the last call. If so, all open rounds are to be collected again."""
        for peer in self._late:
            self.wire.read(peer)
        return self._has_news(0)

    def wait(self) -> None:
        self.wire.awaiting(self._late)
        spin_until = time.perf_counter() + (_SPIN_SECONDS if self.shared and self.shared.peers else 0)
        while not self._has_news(POLL_SECONDS if time.perf_counter() >= spin_until else 0):
            if self.shared:
                os.sched_yield()
        self.wire.awaiting(())

    def _has_news(self, seconds: float) -> bool:
        self.check()
        is_told = is_woken = False
        if self.shared and self.shared.peers:
            is_told = self.shared.listen(seconds if self._news.empty() else 0)
        elif seconds:
            with contextlib.suppress(Empty):
                is_woken = self._news.get(timeout=seconds) is None
        while not self._news.empty():
            is_woken = self._news.get() is None
        if is_woken:
            self._check_sends()
        if is_told or is_woken:
            self._late.clear()
        return is_told or is_woken

    def deliver(self, name: MessageId, message: Array) -> None:
        """Called on any thread, with a message that did not come by shared memory."""
        self._inbox[name] = message
        self._wake()

    def _wake(self) -> None:
        if not self._news.empty():  # ringing each time could fill the doorbell, and then block the peers
            return
        self._news.put(None)
        if self.shared and self.shared.peers:
            self.shared.wake()

    def _connect(self, peer: int) -> "Promise[socket.socket]":
        return sockets.open_to(self._worker, self._addresses[peer], group=self._group, sender=self.rank)

    def _send_by_comms(self, peer: int, name: MessageId, arrays: Sequence[Array]) -> None:
        """For Dask's protocols that have no socket, such as UCX and that between threads."""
        message = HOST.zeros((length_of(arrays),), np.uint8)
        write_into(message, arrays)
        call = adapter.peer(self._worker, self._addresses[peer]).locograd_deliver(
            group=self._group, name=tuple(name), message=to_serialize(message)
        )
        promise = adapter.start_on_loop(self._worker, call)
        self._by_comms[promise] = peer
        promise.add_done_callback(lambda _: self._wake())

    def _check_sends(self) -> None:
        for promise in [promise for promise in self._by_comms if promise.done()]:
            peer = self._by_comms.pop(promise)
            if error := promise.exception():
                raise self._lost(peer, error)
        for peer, failure in list(self.wire.unreachable.items()):
            raise self._lost(peer, failure)
        if self.wire.failure:
            raise self.wire.failure

    def _lost(self, peer: int, error: BaseException) -> LocaleLostError:
        return LocaleLostError(f"worker {self._addresses[peer]} could not be reached during a step: {error!r}")
