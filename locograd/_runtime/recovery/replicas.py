"""Chooses a second worker for each chunk of a model's state, so that the state outlasts one death."""

from collections import Counter
from collections.abc import Iterable, Sequence

from locograd._base.chunks import chunk_indices, region_of, region_size
from locograd._graph.node import next_serial
from locograd._runtime.client.chunk_copy import Wanted
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale

_SHARE_OF_BUDGET = 6  # steps in flight take three times the state, and two generations of replicas four times


def plan_replicas(arrays: Iterable[DistributedArray], session: Session, locales: Sequence[Locale]) -> Wanted | None:
    """The copies after which every chunk is on two workers, and on two hosts if there are two. None if too large."""
    by_address = {locale.address: locale for locale in locales}
    partners = {locale.address: _partner(locale, locales) for locale in locales}
    wanted, load = {}, Counter[str]()
    for dist_array in arrays:
        resident, edges = dist_array.copies_on(session).resident, dist_array.arrangement.edges
        for number, index in enumerate(chunk_indices(edges)):
            # Dask keeps one copy of a future, on any worker, so a chunk that is a future needs two new ones.
            holders = [address for address in by_address if (index, address) in resident]
            home = dist_array.addresses.get(index)
            first = home if home in holders else holders[0] if holders else locales[number % len(locales)].address
            for address in {first, partners[first]} - set(holders):
                wanted[dist_array, index, address] = (next_serial(), 0)
            load[partners[first]] += region_size(region_of(edges, index)) * dist_array.spec.dtype.itemsize
    fits = all(replicas_fit(nbytes, by_address[address]) for address, nbytes in load.items())
    return wanted if fits else None


def replicas_fit(nbytes: int, locale: Locale) -> bool:
    return _SHARE_OF_BUDGET * nbytes <= locale._budget


def _partner(locale: Locale, locales: Sequence[Locale]) -> str:
    """The worker of the same rank on the next host; on a single host, the next worker."""
    hosts = list(dict.fromkeys(other.host for other in locales))
    beside = [other.address for other in locales if other.host == locale.host]
    there = [other.address for other in locales if other.host == hosts[(hosts.index(locale.host) + 1) % len(hosts)]]
    return there[(beside.index(locale.address) + (len(hosts) == 1)) % len(there)]
