"""A GPU locale's transfers through the host, for a process group that does not use NCCL."""

from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.transport.rounds import Round


class GpuExchange(Exchange):
    """An `Exchange` of arrays that are on a GPU."""

    def __init__(self, xp: CupyNamespace, worker: Worker, group: str, addresses: list[str], share_memory: bool) -> None:
        super().__init__(worker, group, addresses, share_memory)
        self._xp = xp

    def post(self, tag: int, round: Round) -> None:
        fetch = self._xp.fetch
        sends = [send._replace(arrays=list(fetch(dict(enumerate(send.arrays))).values())) for send in round.sends]
        super().post(tag, round._replace(sends=sends))

    def collect(self, tag: int, round: Round) -> list[list[Array]] | None:
        messages = super().collect(tag, round)
        return None if messages is None else [[self._xp.asarray(array) for array in arrays] for arrays in messages]
