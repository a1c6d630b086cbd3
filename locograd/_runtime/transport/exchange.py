"""Moves a step's parcels between workers: through shared memory on one host, otherwise through Dask's comms."""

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
from locograd._runtime.transport.shared_memory import POLL_SECONDS, Endpoint, SharedMemory, where_possible

_LARGEST_OUTBOX = 256 << 20


class Disbanded(LocaleLostError):
    def __init__(self, message: str = "the step was given up after a failure on another locale") -> None:
        super().__init__(message)


class Routes:
    """Where each piece lies in its sender's outbox. Every worker derives the same from the plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.offsets: dict[int, int] = {}
        self.sizes: dict[int, int] = defaultdict(int)
        first: dict[tuple[int, str], int] = {}  # a cutting that goes to several locales is written once
        for task in plan.tasks:
            for piece, index, new in task.sends:
                if (piece, repr(index)) not in first:
                    first[piece, repr(index)] = self.sizes[task.locale]
                    self.sizes[task.locale] += -(-plan.pieces[new].nbytes // 64) * 64
                self.offsets[new] = first[piece, repr(index)]


class Exchange:
    def __init__(self, worker: Worker, team: str, addresses: list[str], share_memory: bool) -> None:
        self.rank = addresses.index(worker.address)
        self.stopped = False
        self._worker, self._team, self._addresses = worker, team, addresses
        may_share = share_memory and len(addresses) > 1
        self._shared = where_possible(SharedMemory, self.rank, self.check) if may_share else None
        self._mail: dict[tuple[int, int], list[Array]] = {}
        self._arrived = threading.Condition()
        self._sending: dict[Promise[None], str] = {}
        self._written: set[int] = set()

    def endpoint(self) -> Endpoint | None:
        return self._shared.endpoint if self._shared else None

    def meet(self, ends: list[Endpoint | None]) -> set[int]:
        """The ranks whose memory this worker can reach."""
        return self._shared.attach(ends) if self._shared else set()

    def agree(self, reach: list[set[int]]) -> None:
        if self._shared:
            self._shared.keep_only({peer for peer in reach[self.rank] if self.rank in reach[peer]})

    def check(self) -> None:
        if self.stopped:
            raise Disbanded

    def stop(self) -> None:
        with self._arrived:
            self.stopped = True
            self._arrived.notify()

    def close(self) -> None:
        if self._shared:
            self._shared.close()
        self._mail.clear()

    def begin(self, step: int, routes: Routes) -> None:
        self._step, self._routes = step, routes
        self._written.clear()
        if self._shared:
            self._shared.begin(step)

    def end(self) -> None:
        if self._shared:
            self._shared.end()
        while self._sending:  # a send uses its arrays until it is answered
            self.check()
            wait(self._sending, timeout=POLL_SECONDS)
            self._reap()

    def send(self, parcel: int, pieces: Mapping[int, Array]) -> None:
        routes, destination = self._routes, self._routes.plan.tasks[parcel].destination
        assert destination is not None
        if shared := self._shares(self.rank, destination):
            outbox = shared.outbox(routes.sizes[self.rank])
            for piece, array in pieces.items():
                if routes.offsets[piece] not in self._written:
                    self._written.add(routes.offsets[piece])
                    self._piece_in(outbox[routes.offsets[piece] :], piece)[...] = array
            shared.announce(destination, parcel)
            return
        raw = [HOST.contiguous(array).reshape(-1).view(np.uint8) for array in pieces.values()]
        address = self._addresses[destination]
        call = adapter.deliver(
            self._worker, address, team=self._team, step=self._step, parcel=parcel, arrays=to_serialize(raw)
        )
        self._sending[adapter.start_on_loop(self._worker, call)] = address

    def receive(self, parcel: int) -> dict[int, Array]:
        routes, task = self._routes, self._routes.plan.tasks[parcel]
        if shared := self._shares(task.locale, task.locale):
            inbox = shared.await_parcel(task.locale, parcel, routes.sizes[task.locale])
            return {piece: self._piece_in(inbox[routes.offsets[piece] :], piece) for piece in task.gives}
        with self._arrived:
            while (self._step, parcel) not in self._mail:
                self.check()
                self._reap()
                self._arrived.wait(POLL_SECONDS)
            raw = self._mail.pop((self._step, parcel))
        return {piece: self._piece_in(data, piece) for piece, data in zip(task.gives, raw, strict=True)}

    def deliver(self, step: int, parcel: int, arrays: list[Array]) -> None:
        with self._arrived:
            self._mail[step, parcel] = arrays
            self._arrived.notify()

    def _shares(self, sender: int, peer: int) -> SharedMemory | None:
        usable = self._shared and peer in self._shared.peers and self._routes.sizes[sender] <= _LARGEST_OUTBOX
        return self._shared if usable else None

    def _piece_in(self, raw: Array, piece: int) -> Array:
        _, shape, dtype, nbytes = self._routes.plan.pieces[piece]
        return raw[:nbytes].view(dtype).reshape(shape)

    def _reap(self) -> None:
        for promise in [promise for promise in self._sending if promise.done()]:
            address = self._sending.pop(promise)
            if error := promise.exception():
                raise LocaleLostError(f"worker {address} could not be reached during a step: {error!r}")
