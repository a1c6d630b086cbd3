"""Copies of held cells on other workers: where a plan needs them, and spares that outlast a death."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, chunk_indices, region_of, region_size
from locograd._graph.node import next_serial
from locograd._runtime.client.distributed_array import DistributedArray, ResidentId
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.dask import adapter

Wanted: TypeAlias = Mapping[
    tuple[DistributedArray, ChunkIndex, str], ResidentId
]  # new names for cells on given workers

_SHARE_OF_BUDGET = 6  # steps in flight take three times the state, and two generations of spares four times


class ChunkCopy:
    """Makes cells resident on workers. From worker to worker, this goes on while steps run."""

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
        adoptions: dict[str, list[tuple[ResidentId, Any, int]]] = defaultdict(list)
        for (dist_array, cell, address), name in self._wanted.items():
            if dist_array.arrays is not None:
                uploads[address][name] = dist_array.arrays[cell]
            elif source := dist_array.resident_copy(cell):
                pulls[address][source[0]][name] = source[1]
            else:
                adoptions[address].append((name, *dist_array.future_of(cell)))
        if uploads:
            session.call("hold", {address: (arrays,) for address, arrays in uploads.items()})
        if adoptions:
            futures = [
                session.client.submit(_adopt, session.client.id, cells, workers=[address], pure=False)
                for address, cells in adoptions.items()
            ]
            session.finish(futures, adoptions, [bundle for cells in adoptions.values() for _, bundle, _ in cells])
        # The sources get an empty message, so that the death of one ends the call.
        involved = {*pulls, *(source for sources in pulls.values() for source in sources)}
        return (
            session.send("pull", {address: (dict(pulls.get(address, {})),) for address in involved}) if pulls else None
        )

    def done(self) -> bool:
        return self._promise is None or bool(self._promise.done())

    def wait(self) -> None:
        """When this returns, the holdings know of their new copies."""
        try:
            if self._promise:
                self._session.receive(self._promise)
        except BaseException:
            self.cancel()
            raise
        wanted, self._wanted = self._wanted, {}
        with self._session.lock:
            for (dist_array, cell, address), name in wanted.items():
                dist_array.copies_on(self._session).add(cell, address, name)

    def cancel(self) -> None:
        wanted, self._wanted = self._wanted, {}
        self._session.released.extend((address, name) for (_, _, address), name in wanted.items())


def _adopt(client: str, wanted: list[tuple[ResidentId, dict[int, Array], int]]) -> None:
    if context := adapter.service_of().contexts.get(client):  # a task that has begun outlasts its client
        context.held.update({tuple(name): bundle[piece] for name, bundle, piece in wanted})


def plan_replicas(
    dist_arrays: Iterable[DistributedArray], session: Session, locales: Sequence[Locale]
) -> Wanted | None:
    """The copies after which every cell is on two workers, and on two hosts if there are two. None if too large."""
    by_address = {locale.address: locale for locale in locales}
    partners = {locale.address: _partner(locale, locales) for locale in locales}
    wanted, load = {}, Counter[str]()
    for dist_array in dist_arrays:
        resident, edges = dist_array.copies_on(session).resident, dist_array.arrangement.edges
        for number, cell in enumerate(chunk_indices(edges)):
            # Dask keeps one copy of a future, on any worker, so a cell that is a future needs two new ones.
            holders = [address for address in by_address if (cell, address) in resident]
            home = dist_array.addresses.get(cell)
            first = home if home in holders else holders[0] if holders else locales[number % len(locales)].address
            for address in {first, partners[first]} - set(holders):
                wanted[dist_array, cell, address] = (next_serial(), 0)
            load[partners[first]] += region_size(region_of(edges, cell)) * dist_array.spec.dtype.itemsize
    fits = all(replicas_fit(nbytes, by_address[address]) for address, nbytes in load.items())
    return wanted if fits else None


def replicas_fit(spare_bytes: int, locale: Locale) -> bool:
    return _SHARE_OF_BUDGET * spare_bytes <= locale._budget


def _partner(locale: Locale, locales: Sequence[Locale]) -> str:
    """The worker of the same rank on the next host; on a single host, the next worker."""
    hosts = list(dict.fromkeys(other.host for other in locales))
    beside = [other.address for other in locales if other.host == locale.host]
    there = [other.address for other in locales if other.host == hosts[(hosts.index(locale.host) + 1) % len(hosts)]]
    return there[(beside.index(locale.address) + (len(hosts) == 1)) % len(there)]
