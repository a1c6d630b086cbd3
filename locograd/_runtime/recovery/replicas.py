"""Chooses which arrays to replicate, and a second worker for each chunk, so that they outlast one death."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from locograd._base.chunks import ChunkIndex, chunk_indices, region_of, region_size
from locograd._graph.node import next_serial
from locograd._runtime.client.chunk_copy import Wanted
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Copies, Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.messages import ResidentId
from locograd._runtime.recovery.log import Entry, Value, longest_paths, reach_of, replay_seconds, weights

_SHARE_OF_BUDGET = 6  # steps in flight take three times the state, and two generations of replicas four times
_MOST_COPIES = 4  # of each chunk, in those two generations
_COPY_RATE = 100 << 20  # bytes a second
_SHORT_REPLAY = 1.0  # seconds
_LIGHT_LOG = 256 << 10


class Placement(NamedTuple):
    """The copies that some arrays lack, and the bytes that all their second copies take on each worker."""

    wanted: Wanted
    load: Counter[str]


class Choice(NamedTuple):
    """The arrays that a round of replication covers, and the copies to make for them."""

    replicas: dict[Value, DistributedArray]
    wanted: Wanted
    is_too_large: bool  # whether the state of some step was left out


def worth_copying(live: Mapping[Value, DistributedArray]) -> list[Value]:
    """The results of steps; and those of one-off work whose replay, or whose log, costs more than their copy."""
    reach = reach_of(value for value in live if not value[0].steps)
    seconds, nbytes = replay_seconds(reach), longest_paths(reach.needed, weights(reach, live).__getitem__)

    def is_worth(entry: Entry, number: int, size: int) -> bool:
        if entry.steps or entry.given or number in entry.replicas:
            return True
        return seconds[entry] > _SHORT_REPLAY + size / _COPY_RATE or nbytes[entry] > _LIGHT_LOG + size

    return [value for value, dist_array in live.items() if is_worth(*value, dist_array.spec.nbytes)]


def choose(
    arrays: Mapping[Value, DistributedArray],
    in_use: Container[Entry],
    session: Session,
    locales: Sequence[Locale],
    need: int,
) -> Choice:
    """Those of `arrays` that fit beside work of `need` bytes: the latest first, and one entry's all or none.

    New results that later work is using have room of their own, so that older tensors cannot crowd them out.
    """
    groups: dict[Entry, dict[Value, DistributedArray]] = defaultdict(dict)
    for value, dist_array in arrays.items():
        groups[value[0]][value] = dist_array
    wanted: dict[tuple[DistributedArray, ChunkIndex, str], ResidentId] = {}
    replicas, is_too_large = {}, False
    loads = {True: Counter[str](), False: Counter[str]()}
    for entry in sorted(groups, key=lambda entry: (not entry.replicas, -entry.serial)):
        placement, is_current = place(groups[entry].values(), session, locales), entry in in_use and not entry.replicas
        is_state, load = is_current and bool(entry.steps), loads[is_current] + placement.load
        total = load + loads[not is_current]
        has_room = all(_MOST_COPIES * total[each.address] <= each._capacity - need for each in locales)
        factor = 1 if is_state or entry.replicas else 2  # a persisted tensor could have been spilled
        if fits(load, locales, factor) and (has_room or not need):
            loads[is_current] = load
            replicas.update(groups[entry])
            wanted.update(placement.wanted)
        else:
            is_too_large |= is_state
    return Choice(replicas, wanted, is_too_large)


def fits(load: Mapping[str, int], locales: Sequence[Locale], factor: float = 1) -> bool:
    return all(replicas_fit(factor * load.get(locale.address, 0), locale) for locale in locales)


def replicas_fit(nbytes: float, locale: Locale) -> bool:
    return _SHARE_OF_BUDGET * nbytes <= locale._budget


def place(arrays: Iterable[DistributedArray], session: Session, locales: Sequence[Locale]) -> Placement:
    """The copies after which every chunk is on two workers, and on two hosts if there are two."""
    partners, hosts = _partners(locales), {locale.address: locale.host for locale in locales}
    domains = hosts if len(set(hosts.values())) > 1 else {address: address for address in hosts}
    wanted, load, turn = {}, Counter[str](), 0
    for dist_array in arrays:
        # Dask keeps one copy of a future, on any worker, so a chunk that is a future needs two new ones.
        held: dict[ChunkIndex, list[str]] = defaultdict(list)
        for index, address in list(dist_array.copies_on(session).resident):
            held[index] += [address] * (address in hosts)
        for index in chunk_indices(dist_array.arrangement.edges):
            holders, home, turn = held[index], dist_array.addresses.get(index, ""), turn + 1
            first = home if home in holders else holders[0] if holders else locales[turn % len(locales)].address
            second = next((at for at in holders if domains[at] != domains[first]), partners[first])
            for address in {first, second}.difference(holders):
                wanted[dist_array, index, address] = (next_serial(), 0)
            load[second] += _bytes_at(dist_array, index)
    return Placement(wanted, load)


def most_bytes(wanted: Wanted) -> int:
    """That these copies take on one worker."""
    load = Counter[str]()
    for dist_array, index, address in wanted:
        load[address] += _bytes_at(dist_array, index)
    return max(load.values(), default=0)


def _bytes_at(dist_array: DistributedArray, index: ChunkIndex) -> int:
    return region_size(region_of(dist_array.arrangement.edges, index)) * dist_array.spec.dtype.itemsize


def extra_copies(
    entries: Iterable[Entry], live: Mapping[Value, DistributedArray], session: Session, *, only_live: bool = False
) -> dict[Copies, list[tuple[ChunkIndex, str]]]:
    """The resident chunks that only the replicas of `entries` need: of a live array, all but one copy of each."""
    extra = {}
    for entry in entries:
        for number, replica in entry.replicas.items():
            copies, array = replica.copies_on(session), live.get((entry, number))
            if array and array.copies_on(session) is copies:
                extra[copies] = [place for place in list(copies.resident) if not _is_only_copy(replica, *place)]
            elif not only_live:
                extra[copies] = list(copies.resident)
    return extra


def _is_only_copy(dist_array: DistributedArray, index: ChunkIndex, address: str) -> bool:
    """Whether this is the copy to keep. Dask can spill a future, so that is kept rather than any."""
    assert dist_array.session is not None
    if not dist_array.addresses and dist_array.future_of(index)[0].status == "finished":
        return False
    return (found := dist_array.resident_copy(index)) is None or found[0] == address


def _partners(locales: Sequence[Locale]) -> dict[str, str]:
    """For each worker, that of the same rank on the next host; on a single host, the next worker."""
    by_host = defaultdict(list)
    for locale in locales:
        by_host[locale.host].append(locale.address)
    hosts = list(by_host.values())
    return {
        address: there[(rank + (len(hosts) == 1)) % len(there)]
        for here, there in zip(hosts, [*hosts[1:], hosts[0]], strict=True)
        for rank, address in enumerate(here)
    }


def has_replica(dist_array: DistributedArray) -> bool:
    return bool(dist_array.lineage and dist_array.lineage[1] in dist_array.lineage[0].replicas)
