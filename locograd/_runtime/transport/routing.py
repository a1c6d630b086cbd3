"""The algorithms of the collectives: which blocks of a value one rank sends and receives in each round.

A reduce-scatter adds up within each host, and then between the hosts by recursive halving. An all-gather takes the
same routes backwards, and an all-reduce is one after the other. Routes depend only on the ranks and their hosts.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from locograd._base.chunks import Region, edges_of, even_sizes, overlap, whole
from locograd._plan.data import Operand

_SMALLEST_BLOCK = 64 << 10  # bytes; for less, a round costs more than the bytes that it saves
_LARGEST_DIRECT_GROUP = 8  # up to here, each rank sends a small value to every other

_Shards = Sequence[tuple[Region, int]]


class Hop(NamedTuple):
    """The blocks that leave for each peer in a round, and that come from it. Both sides list them in one order."""

    outgoing: dict[int, list[Region]]
    incoming: dict[int, list[Region]]
    adds: bool  # what comes is a further term of its block, and not the whole of it


class Route(NamedTuple):
    blocks: list[Region]
    hops: list[Hop]  # as many on every rank


def hosts_of(reach: Sequence[set[int]]) -> tuple[int, ...]:
    """For each rank, the first rank of its host. `reach` has, for each, the ranks whose memory it can map."""
    hosts: list[int] = []
    for rank, peers in enumerate(reach):
        hosts.append(min((hosts[peer] for peer in peers if peer < rank and rank in reach[peer]), default=rank))
    return tuple(hosts)


def route(operand: Operand, rank: int, hosts: Sequence[int]) -> Route:
    shape, _, combine, before, after = operand
    sources, readers = before.locales, after.locales
    if not combine:
        if after.axis is not None or len(readers) == 1:  # no byte goes to two ranks, so relaying would save none
            return direct_route(operand, rank, hosts)
        owned = before.shards(shape)
        hops = _gathering(owned, readers, rank, hosts)
    elif after.axis is not None or len(readers) == 1:
        owned = after.shards(shape)
        hops = _reducing(owned, sources, rank, hosts)
    else:
        count = len({*sources, *readers})
        if count == 2 or (count <= _LARGEST_DIRECT_GROUP and operand.nbytes <= _SMALLEST_BLOCK):
            return direct_route(operand, rank, hosts)
        owned = _spread(operand)
        hops = _reducing(owned, sources, rank, hosts) + _gathering(owned, readers, rank, hosts)
    return Route([block for block, _ in owned], hops)


def direct_route(operand: Operand, rank: int, hosts: Sequence[int]) -> Route:
    """In one round, whatever that costs."""
    shape, _, combine, before, after = operand
    return _direct(before.shards(shape), after.shards(shape), rank, adds=bool(combine))


def _direct(before: _Shards, after: _Shards, rank: int, *, adds: bool) -> Route:
    hop = Hop(defaultdict(list), defaultdict(list), adds)
    own = [shard for shard in after if shard[1] == rank]
    blocks = set()
    for held, source in before:
        for wanted, reader in after if source == rank else own:
            blocks.add(block := overlap(held, wanted))
            if source != reader:
                (hop.outgoing[reader] if source == rank else hop.incoming[source]).append(block)
    return Route(sorted(blocks), [hop])


def _spread(operand: Operand) -> list[tuple[Region, int]]:
    """The blocks of an all-reduce, each with the rank that finishes its sum."""
    shape, sources = operand.shape, operand.before.locales
    parts, region = min(len(sources), operand.nbytes // _SMALLEST_BLOCK), whole(shape)
    if parts < 2:
        return [(region, sources[0])]
    axis = max(range(len(shape)), key=lambda axis: min(shape[axis], parts))
    spans = list(pairwise(edges_of(even_sizes(shape[axis], parts))))
    return [
        ((*region[:axis], span, *region[axis + 1 :]), sources[i * len(sources) // len(spans)])
        for i, span in enumerate(spans)
    ]


def _gathering(owned: _Shards, readers: Sequence[int], rank: int, hosts: Sequence[int]) -> list[Hop]:
    return [Hop(hop.incoming, hop.outgoing, False) for hop in reversed(_reducing(owned, readers, rank, hosts))]


def _reducing(owned: _Shards, sources: Sequence[int], rank: int, hosts: Sequence[int]) -> list[Hop]:
    """Brings the terms of each block from all `sources` to its owner.

    On each host one rank stands for a block: the one in the same position there as the owner is on its own host.
    """
    has_terms = set(sources)
    by_host = defaultdict(list)
    for member in sorted(has_terms.union(owner for _, owner in owned)):
        by_host[hosts[member]].append(member)
    ranks_on = list(by_host.values())
    host_of = {member: host for host, members in enumerate(ranks_on) for member in members}
    position = {member: i for members in ranks_on for i, member in enumerate(members)}

    def agent(host: int, owner: int) -> int:
        return ranks_on[host][position[owner] % len(ranks_on[host])]

    within_hosts = len(ranks_on) < len(host_of)
    count = within_hosts + (len(ranks_on) - 1).bit_length()
    hops = [Hop(defaultdict(list), defaultdict(list), True) for _ in range(count)]
    if rank not in host_of:
        return hops
    here = host_of[rank]
    mine = [(block, owner) for block, owner in owned if agent(here, owner) == rank]
    if within_hosts:
        for block, owner in owned if rank in has_terms else ():
            if agent(here, owner) != rank:
                hops[0].outgoing[agent(here, owner)].append(block)
        for peer in ranks_on[here] if mine else ():
            if peer != rank and peer in has_terms:
                hops[0].incoming[peer] = [block for block, _ in mine]

    # Each half of the hosts hands the other the blocks that are owned there, and is then halved in turn.
    span, active = range(len(ranks_on)), {host_of[source] for source in has_terms}
    for hop in hops[within_hosts:]:
        if len(span) == 1:
            break
        low, high = span[: len(span) // 2], span[len(span) // 2 :]
        span, other = (low, high) if here in low else (high, low)
        for block, owner in mine if here in active else ():
            if host_of[owner] in other:
                hop.outgoing[agent(other[span.index(here) % len(other)], owner)].append(block)
        mine = [(block, owner) for block, owner in mine if host_of[owner] in span]
        partners = {host: span[i % len(span)] for i, host in enumerate(other) if host in active}
        for host in (host for host, partner in partners.items() if partner == here):
            for block, owner in mine:
                hop.incoming[agent(host, owner)].append(block)
        active.update(partners.values())
    return hops
