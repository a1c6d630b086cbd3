"""A GPU locale's parcels: by NCCL if the team has joined it, otherwise through the host.

A broadcast, a reduce-scatter or an all-gather is in the plan as parcels between pairs of locales, whose sums are formed
in the plan's order. So NCCL only sends and receives. Each of those blocks its stream until the other side has come, and
they cannot wait for each other in a circle because every locale queues its own in the order of the plan.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._base.settings import setting
from locograd._runtime.common.locales import Locale
from locograd._runtime.transport.exchange import Exchange, Routes


def join_nccl_if_asked(locales: Sequence[Locale], call: Callable[..., list[Any]]) -> None:
    """On the client. `call` sends a verb to every worker of a team, and gives their answers."""
    if not setting("nccl") or len(locales) < 2:
        return
    gpus = {(locale.host, locale._gpu) for locale in locales if locale._gpu}
    if len(gpus) < len(locales):
        reason = "NCCL needs a GPU of its own for every locale"
    elif None in (tickets := call("offer_nccl")):
        reason = "a worker cannot load NCCL, which comes with the extras cuda12 and cuda13"
    else:
        call("join_nccl", tickets[0])
        return
    warnings.warn(f"locograd.nccl is set, but {reason}; parcels go through the host instead", stacklevel=2)


class DeviceExchange(Exchange):
    def __init__(self, xp: CupyNamespace, worker: Worker, team: str, addresses: list[str], share_memory: bool) -> None:
        super().__init__(worker, team, addresses, share_memory)
        self._xp = xp
        self.ticket: bytes | None = None  # names the team to NCCL
        self._nccl: Any = None
        self._communicator: Any = None
        self._aborting = threading.Lock()
        self._expected: deque[int] = deque()
        self._received: dict[int, dict[int, Array]] = {}

    def offer(self) -> bytes | None:
        """None without NCCL. The first locale's offer is the team's ticket."""
        self._xp.activate()
        self._nccl = self._xp.nccl()
        if self._nccl is None:
            return None
        return self._nccl.get_unique_id() if self.rank == 0 else b""

    def stop(self) -> None:
        super().stop()
        if self.ticket is not None:  # aborting waits for the device, and this may be the worker's event loop
            threading.Thread(target=self._abort, name="locograd-abort", daemon=True).start()

    def close(self) -> None:
        self._abort()
        self._received.clear()
        super().close()

    def begin(self, step: int, routes: Routes) -> None:
        super().begin(step, routes)
        if self.ticket is None:
            return
        if self._communicator is None:  # here, because joining waits for all the others
            self.check()
            self._communicator = self._nccl.NcclCommunicator(len(self._addresses), self.ticket, self.rank)
        self._expected = deque(number for number, task in enumerate(routes.plan.tasks) if task.destination == self.rank)

    def end(self) -> None:
        self._receive_up_to(len(self._routes.plan.tasks))
        self._received.clear()
        super().end()

    def send(self, parcel: int, pieces: Mapping[int, Array]) -> None:
        if self.ticket is None:
            return super().send(parcel, self._xp.fetch(pieces))
        self._receive_up_to(parcel)
        task = self._routes.plan.tasks[parcel]
        self._queue("send", [self._xp.contiguous(pieces[piece]) for piece in task.gives], task.destination)

    def receive(self, parcel: int) -> dict[int, Array]:
        if self.ticket is None:
            return {piece: self._xp.asarray(array) for piece, array in super().receive(parcel).items()}
        self._receive_up_to(parcel)
        return self._received.pop(parcel)

    def _receive_up_to(self, last: int) -> None:
        plan = self._routes.plan
        while self._expected and self._expected[0] <= last:
            task = plan.tasks[parcel := self._expected.popleft()]
            room = {piece: self._xp.empty(plan.pieces[piece].shape, plan.pieces[piece].dtype) for piece in task.gives}
            self._queue("recv", list(room.values()), task.locale)
            self._received[parcel] = room

    def _queue(self, verb: str, arrays: Sequence[Array], peer: int | None) -> None:
        """On the stream that computes, so an array may be dropped at once: its memory is reused in that order."""
        nccl, communicator = self._nccl, self._communicator
        self.check()
        stream = self._xp.cuda.get_current_stream().ptr
        try:
            nccl.groupStart()
            try:
                for array in (array for array in arrays if array.size):
                    getattr(communicator, verb)(array.data.ptr, array.nbytes, nccl.NCCL_UINT8, peer, stream)
            finally:
                nccl.groupEnd()
        except nccl.NcclError as error:
            self.check()
            raise LocaleLostError(f"NCCL could not reach locale number {peer} during a step: {error}") from error

    def _abort(self) -> None:
        """Frees a stream that waits for a dead peer."""
        with self._aborting:
            communicator, self._communicator = self._communicator, None
            if communicator is not None:
                communicator.abort()
