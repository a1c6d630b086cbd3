"""A GPU locale's transfers: by NCCL if the process group has joined it, otherwise through the host.

NCCL only sends and receives, for its own collectives would choose the order of addition. Each round blocks its stream
until the other sides have come. They cannot deadlock, because every locale queues its own in the order of the plan.
"""

import threading
from typing import Any

from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.transport.rounds import Round


class GpuExchange(Exchange):
    """An `Exchange` of arrays that are on a GPU."""

    def __init__(self, xp: CupyNamespace, worker: Worker, group: str, addresses: list[str], share_memory: bool) -> None:
        super().__init__(worker, group, addresses, share_memory)
        self._xp = xp
        self.nccl_id: bytes | None = None  # None unless the group uses NCCL
        self._nccl: Any = None
        self._communicator: Any = None
        self._aborting = threading.Lock()
        self._received: list[list[Array]] = []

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

    def begin(self, step: int) -> None:
        super().begin(step)
        self.overlaps = self.nccl_id is None
        if self.nccl_id is not None and self._communicator is None:  # here, because joining waits for all the others
            self.check()
            self._communicator = self._nccl.NcclCommunicator(len(self._addresses), self.nccl_id, self.rank)

    def post(self, tag: int, round: Round) -> None:
        xp = self._xp
        if self.nccl_id is None:
            sends = [
                send._replace(arrays=list(xp.fetch(dict(enumerate(send.arrays))).values())) for send in round.sends
            ]
            return super().post(tag, round._replace(sends=sends))
        sent = [(send.peers, xp.contiguous(array)) for send in round.sends for array in send.arrays]
        self._received = [[xp.empty(*spec) for spec in receive.specs] for receive in round.receives]
        calls = [("send", array, peer) for peers, array in sent for peer in peers]
        for receive, arrays in zip(round.receives, self._received, strict=True):
            calls += [("recv", array, receive.peer) for array in arrays]
        self._queue(calls)

    def collect(self, tag: int, round: Round) -> list[list[Array]] | None:
        if self.nccl_id is not None:
            received, self._received = self._received, []
            return received
        messages = super().collect(tag, round)
        return None if messages is None else [[self._xp.asarray(array) for array in arrays] for arrays in messages]

    def _queue(self, calls: list[tuple[str, Array, int]]) -> None:
        """On the stream that computes, so an array may be dropped at once: its memory is reused in that order."""
        nccl, communicator = self._nccl, self._communicator
        self.check()
        stream = self._xp.cuda.get_current_stream().ptr
        try:
            nccl.groupStart()
            try:
                for verb, array, peer in calls:
                    if array.size:
                        getattr(communicator, verb)(array.data.ptr, array.nbytes, nccl.NCCL_UINT8, peer, stream)
            finally:
                nccl.groupEnd()
        except nccl.NcclError as error:
            self.check()
            peers = ", ".join(map(str, sorted({peer for _, _, peer in calls})))
            raise LocaleLostError(f"NCCL could not reach locale number {peers} during a step: {error}") from error

    def _abort(self) -> None:
        """Frees a stream that waits for a dead peer."""
        with self._aborting:
            communicator, self._communicator = self._communicator, None
            if communicator is not None:
                communicator.abort()
