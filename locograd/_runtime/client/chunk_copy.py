"""Copies chunks to the workers that a step needs them on, or that are to hold their replicas."""

import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Session
from locograd._runtime.common.messages import ResidentId
from locograd._runtime.worker.tasks import make_resident

Wanted = Mapping[tuple[DistributedArray, ChunkIndex, str], ResidentId]  # new names for chunks on given workers


class ChunkCopy:
    """Makes chunks resident on workers. Copies from worker to worker go on in the background, while steps run."""

    def __init__(self, session: Session, wanted: Wanted) -> None:
        self._session, self._wanted = session, wanted
        try:
            self._promise = self._start()
        except BaseException:
            self.cancel()
            raise

    def _start(self) -> Any:
        session = self._session
        uploads: dict[str, dict[ResidentId, Array]] = defaultdict(dict)
        pulls: dict[str, dict[str, dict[ResidentId, ResidentId]]] = defaultdict(lambda: defaultdict(dict))
        in_futures: dict[str, dict[Any, dict[ResidentId, int]]] = defaultdict(lambda: defaultdict(dict))
        for (dist_array, index, address), name in self._wanted.items():
            if dist_array.arrays is not None:
                uploads[address][name] = dist_array.arrays[index]
            elif source := dist_array.resident_copy(index):
                pulls[address][source[0]][name] = source[1]
            else:
                future, piece = dist_array.future_of(index)
                in_futures[address][future][name] = piece
        if uploads:
            session.call("hold", {address: (arrays,) for address, arrays in uploads.items()})
        if in_futures:
            futures = []
            for address, by_future in in_futures.items():
                names = pickle.dumps(list(by_future.values()))  # or Dask would search each for futures
                arguments = (session.client.id, names, *by_future)
                futures.append(session.client.submit(make_resident, *arguments, workers=[address], pure=False))
            inputs = [future for by_future in in_futures.values() for future in by_future]
            session.wait_for_futures(futures, in_futures, inputs)
        # The sources get an empty message, so that the death of one ends the call.
        involved = {*pulls, *(source for sources in pulls.values() for source in sources)}
        return session.send("pull", {at: (dict(pulls.get(at, {})),) for at in involved}) if pulls else None

    def done(self) -> bool:
        return self._promise is None or bool(self._promise.done())

    def wait(self) -> None:
        """When this returns, the arrays know of their new copies."""
        try:
            if self._promise:
                self._session.receive(self._promise)
        except BaseException:
            self.cancel()
            raise
        wanted, self._wanted = self._wanted, {}
        with self._session.lock:
            for (dist_array, index, address), name in wanted.items():
                self._session.add_copy(dist_array.copies_on(self._session), (index, address), name)

    def cancel(self) -> None:
        wanted, self._wanted = self._wanted, {}
        self._session.released.extend((address, name) for (_, _, address), name in wanted.items())
