"""Merges the vertices of a dependency graph into groups, without ever making a cycle."""

from collections.abc import Iterator, Sequence


def set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def merge_groups(waits_for: Sequence[set[int]], preferred: Sequence[int], early: bool) -> list[list[int]]:
    """Groups of vertices, each after those it waits for.

    A vertex waits only for higher ones. Each of `preferred` is a bit mask of vertices that should share a group;
    earlier masks win. A vertex that could join several groups joins the last, or if `early` the first.
    """
    count = len(waits_for)
    before, after = [0] * count, [0] * count  # transitive, and kept for the leader of each group
    for vertex in reversed(range(count)):
        for other in waits_for[vertex]:
            before[vertex] |= before[other] | 1 << other
    for vertex in range(count):
        for other in waits_for[vertex]:
            after[other] |= after[vertex] | 1 << vertex

    leader = list(range(count))
    group = [1 << vertex for vertex in range(count)]

    def join(first: int, second: int) -> None:
        for vertex in set_bits(group[second]):
            leader[vertex] = first
        group[first] |= group[second]
        before[first] |= before[second]
        after[first] |= after[second]
        for other in {leader[vertex] for vertex in set_bits(after[first])}:
            before[other] |= before[first] | group[first]
        for other in {leader[vertex] for vertex in set_bits(before[first])}:
            after[other] |= after[first] | group[first]

    def pick(mask: int) -> int:
        return leader[mask.bit_length() - 1 if early else next(set_bits(mask))]

    for mask in preferred:
        while mask:
            first = pick(mask)
            while free := mask & ~(group[first] | before[first] | after[first]):
                join(first, pick(free))
            mask &= ~group[first]

    leaders = sorted(set(leader), key=lambda vertex: (before[vertex].bit_count(), -vertex))
    return [list(set_bits(group[vertex]))[::-1] for vertex in leaders]
