"""Sends a step's transfers, such as gradients, between workers: by shared memory on a host, else by Dask's comms."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future as Promise
from concurrent.futures import wait

import numpy as np
from distributed import Worker
from distributed.protocol.serialize import to_serialize

from locograd._backends.namespace import HOST, Array
from locograd._base.errors import LocaleLostError
from locograd._plan.data import Plan
from locograd._runtime.dask import adapter
from locograd._runtime.transport.shared_memory import POLL_SECONDS, SharedMemory, where_possible

_LARGEST_OUTBOX = 256 << 20


class StepAborted(LocaleLostError):
    """The step's process group was destroyed."""

    def __init__(self, message: str = "the step was given up after a failure on another locale") -> None:
        super().__init__(message)


class OutboxLayout:
    """The offset of each piece in its sender's shared memory. Every worker derives the same from the plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.offsets: dict[int, int] = {}
        self.sizes: dict[int, int] = defaultdict(int)
        first: dict[tuple[int, str], int] = {}  # a slice that goes to several locales is written once
        for task in plan.tasks:
            for piece, index, new in task.sends:
                if (piece, repr(index)) not in first:
                    first[piece, repr(index)] = self.sizes[task.locale]
                    self.sizes[task.locale] += -(-plan.pieces[new].nbytes // 64) * 64
                self.offsets[new] = first[piece, repr(index)]


class Exchange:
    """One worker's sends and receives within a process group.

    A transfer is a task of the plan that has a destination, and is known by its position among the tasks.
    """

    def __init__(self, worker: Worker, group: str, addresses: list[str], share_memory: bool) -> None:
        self.rank = addresses.index(worker.address)
        self.stopped = False
        self._worker, self._group, self._addresses = worker, group, addresses
        may_share = share_memory and len(addresses) > 1
        self.shared = where_possible(SharedMemory, self.rank, self.check) if may_share else None
        self._inbox: dict[tuple[int, int], list[Array]] = {}
        self._arrived = threading.Condition()
        self._sending: dict[Promise[None], str] = {}
        self._written: set[int] = set()

    def check(self) -> None:
        if self.stopped:
            raise StepAborted

    def stop(self) -> None:
        with self._arrived:
            self.stopped = True
            self._arrived.notify()

    def close(self) -> None:
        if self.shared:
            self.shared.close()
        self._inbox.clear()

    def begin(self, step: int, layout: OutboxLayout) -> None:
        self._step, self._layout = step, layout
        self._written.clear()
        if self.shared:
            self.shared.begin(step)

    def end(self) -> None:
        if self.shared:
            self.shared.end()
        while self._sending:  # a send uses its arrays until it is answered
            self.check()
            wait(self._sending, timeout=POLL_SECONDS)
            self._check_sends()

    def send(self, transfer: int, pieces: Mapping[int, Array]) -> None:
        """Starts sending `pieces` to the transfer's destination, without waiting for it."""
        layout, destination = self._layout, self._layout.plan.tasks[transfer].destination
        assert destination is not None
        if shared := self._shared_with(self.rank, destination):
            outbox = shared.outbox(layout.sizes[self.rank])
            for piece, array in pieces.items():
                if layout.offsets[piece] not in self._written:
                    self._written.add(layout.offsets[piece])
                    self._view_as_piece(outbox[layout.offsets[piece] :], piece)[...] = array
            shared.announce(destination, transfer)
            return
        raw = [HOST.contiguous(array).reshape(-1).view(np.uint8) for array in pieces.values()]
        address = self._addresses[destination]
        call = adapter.peer(self._worker, address).locograd_deliver(
            group=self._group, step=self._step, transfer=transfer, arrays=to_serialize(raw)
        )
        self._sending[adapter.start_on_loop(self._worker, call)] = address

    def receive(self, transfer: int) -> dict[int, Array]:
        """Waits for a transfer, and returns its pieces."""
        layout, task = self._layout, self._layout.plan.tasks[transfer]
        if shared := self._shared_with(task.locale, task.locale):
            inbox = shared.await_transfer(task.locale, transfer, layout.sizes[task.locale])
            return {piece: self._view_as_piece(inbox[layout.offsets[piece] :], piece) for piece in task.gives}
        with self._arrived:
            while (self._step, transfer) not in self._inbox:
                self.check()
                self._check_sends()
                self._arrived.wait(POLL_SECONDS)
            raw = self._inbox.pop((self._step, transfer))
        return {piece: self._view_as_piece(data, piece) for piece, data in zip(task.gives, raw, strict=True)}

    def deliver(self, step: int, transfer: int, arrays: list[Array]) -> None:
        """Called on the event loop, when a transfer arrives by Dask's comms."""
        with self._arrived:
            self._inbox[step, transfer] = arrays
            self._arrived.notify()

    def _shared_with(self, sender: int, peer: int) -> SharedMemory | None:
        usable = self.shared and peer in self.shared.peers and self._layout.sizes[sender] <= _LARGEST_OUTBOX
        return self.shared if usable else None

    def _view_as_piece(self, raw: Array, piece: int) -> Array:
        _, shape, dtype, nbytes = self._layout.plan.pieces[piece]
        return raw[:nbytes].view(dtype).reshape(shape)

    def _check_sends(self) -> None:
        for promise in [promise for promise in self._sending if promise.done()]:
            address = self._sending.pop(promise)
            if error := promise.exception():
                raise LocaleLostError(f"worker {address} could not be reached during a step: {error!r}")
