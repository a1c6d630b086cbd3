"""A GPU locale's transfers: by NCCL if the process group has joined it, otherwise through the host.

Collectives are in the plan as transfers between pairs of locales, whose sums are formed in the plan's order. So NCCL
only sends and receives. Each of those blocks its stream until the other side has come, and they cannot deadlock because
every locale queues its own in the order of the plan.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._runtime.transport.exchange import Exchange, OutboxLayout


class GpuExchange(Exchange):
    """An `Exchange` of arrays that are on a GPU."""

    def __init__(self, xp: CupyNamespace, worker: Worker, group: str, addresses: list[str], share_memory: bool) -> None:
        super().__init__(worker, group, addresses, share_memory)
        self._xp = xp
        self.nccl_id: bytes | None = None  # None unless the group uses NCCL
        self._nccl: Any = None
        self._communicator: Any = None
        self._aborting = threading.Lock()
        self._expected: deque[int] = deque()
        self._received: dict[int, dict[int, Array]] = {}

    def load_nccl(self) -> bytes | None:
        """Loads NCCL, and returns None if it cannot. Rank 0 returns the group's NCCL id."""
        self._xp.activate()
        self._nccl = self._xp.nccl()
        if self._nccl is None:
            return None
        return self._nccl.get_unique_id() if self.rank == 0 else b""

    def stop(self) -> None:
        super().stop()
        if self.nccl_id is not None:  # aborting waits for the device, and this may be the worker's event loop
            threading.Thread(target=self._abort, name="locograd-abort", daemon=True).start()

    def close(self) -> None:
        self._abort()
        self._received.clear()
        super().close()

    def begin(self, step: int, layout: OutboxLayout) -> None:
        super().begin(step, layout)
        if self.nccl_id is None:
            return
        if self._communicator is None:  # here, because joining waits for all the others
            self.check()
            self._communicator = self._nccl.NcclCommunicator(len(self._addresses), self.nccl_id, self.rank)
        self._expected = deque(number for number, task in enumerate(layout.plan.tasks) if task.destination == self.rank)

    def end(self) -> None:
        self._receive_up_to(len(self._layout.plan.tasks))
        self._received.clear()
        super().end()

    def send(self, transfer: int, pieces: Mapping[int, Array]) -> None:
        if self.nccl_id is None:
            return super().send(transfer, self._xp.fetch(pieces))
        self._receive_up_to(transfer)
        task = self._layout.plan.tasks[transfer]
        self._queue("send", [self._xp.contiguous(pieces[piece]) for piece in task.gives], task.destination)

    def receive(self, transfer: int) -> dict[int, Array]:
        if self.nccl_id is None:
            return {piece: self._xp.asarray(array) for piece, array in super().receive(transfer).items()}
        self._receive_up_to(transfer)
        return self._received.pop(transfer)

    def _receive_up_to(self, last: int) -> None:
        plan = self._layout.plan
        while self._expected and self._expected[0] <= last:
            task = plan.tasks[transfer := self._expected.popleft()]
            arrays = {piece: self._xp.empty(plan.pieces[piece].shape, plan.pieces[piece].dtype) for piece in task.gives}
            self._queue("recv", list(arrays.values()), task.locale)
            self._received[transfer] = arrays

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
