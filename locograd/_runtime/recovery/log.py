"""The log of computations. It is a graph: each array refers to the entry that made it, and that to its inputs' entries.

So an entry lives just as long as some array may need it, and holds nothing on the workers but its replicas.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

from locograd._graph.node import next_serial
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.recovery.recipe import Recipe

Value: TypeAlias = tuple["Entry", int]  # a result of an entry, by its number: an array's `lineage`

MOST_BYTES = 64 << 20  # that the log keeps for arrays which have no replica


class Entry:
    """One computation that kept results; or, if `given` is set, an array that none in the log has made.

    `replicas` has, by number, the results that outlast a worker. Without a `recipe`, `gap` says why it has none.
    """

    __slots__ = (
        "__weakref__",
        "arguments",
        "checksums",
        "gap",
        "given",
        "has_read",
        "nbytes",
        "recipe",
        "replicas",
        "seconds",
        "serial",
        "sources",
        "started",
        "steps",
    )

    def __init__(
        self, recipe: Recipe | None, sources: Sequence[Value], arguments: list[Any], steps: int, started: int
    ) -> None:
        self.recipe, self.sources, self.arguments = recipe, sources, arguments
        self.steps = steps  # of training or of a scan; 0 for one-off work
        self.started = started  # by `time.time_ns`
        self.serial, self.nbytes, self.seconds = next_serial(), 0, 0.0
        self.replicas: dict[int, DistributedArray] = {}
        self.given: ref[DistributedArray] | None = None
        self.gap = ""
        self.checksums: bytes | bytearray = b""
        self.has_read = False  # a store; for steps, also by way of their inputs, as a scan's blocks do

    @staticmethod
    def for_given(dist_array: DistributedArray) -> "Entry":
        entry = Entry(None, (), [], 0, 0)
        entry.given, entry.gap = ref(dist_array), "it comes from a large array that is no longer held"
        return entry

    @property
    def is_first(self) -> bool:
        """Whether it is one-off work on stores and the client's arrays. Its recipe is of use even beside a replica."""
        return not self.steps and all(source.given for source, _ in self.sources)

    def forget(self, gap: str) -> None:
        if self.recipe:
            self.recipe, self.sources, self.arguments, self.gap = None, (), [], gap
            self.checksums = b""


class Reach(NamedTuple):
    """What some values depend on, as far back as the replicas."""

    needed: dict[Entry, set[int]]
    replayed: set[Entry]  # those of the entries whose recipes are needed


def reach_of(values: Iterable[Value]) -> Reach:
    reach, stack = Reach(defaultdict(set), set()), list(values)
    while stack:
        entry, number = stack.pop()
        reach.needed[entry].add(number)
        if entry not in reach.replayed and (number not in entry.replicas or entry.is_first):
            reach.replayed.add(entry)
            stack += entry.sources
    return reach


def longest_paths(entries: Iterable[Entry], cost: Callable[[Entry], float]) -> dict[Entry, float]:
    """For each of the entries, the greatest sum of `cost` along a chain of them that ends in it."""
    paths: dict[Entry, float] = {}
    for entry in sorted(entries, key=attrgetter("serial")):
        paths[entry] = cost(entry) + max((paths.get(source, 0) for source, _ in entry.sources), default=0)
    return paths


def replay_seconds(reach: Reach) -> dict[Entry, float]:
    def seconds(entry: Entry) -> float:
        return entry.seconds if entry.recipe or (entry.given and entry.given()) else math.inf

    return longest_paths(reach.replayed, seconds)


def weights(reach: Reach, used: Collection[Value]) -> dict[Entry, int]:
    """The bytes that each entry keeps, on the client or on the workers. The values `used` would be kept anyway."""
    return {
        entry: (entry.nbytes + len(entry.checksums)) * (entry in reach.replayed and entry.recipe is not None)
        + sum(entry.replicas[number].spec.nbytes for number in _held_for_replay(entry, used))
        for entry in reach.needed
    }


def _held_for_replay(entry: Entry, used: Collection[Value]) -> list[int]:
    is_held = entry.given and entry.given()
    return [] if is_held else [number for number in entry.replicas if (entry, number) not in used]


def trim(live: Mapping[Value, DistributedArray], through: int, spared: Iterable[Value], gap: str) -> None:
    """Drops all that the `live` arrays do not need, and then the heaviest chains until `MOST_BYTES` are left.

    That does not count the entries after the serial number `through`, nor what the values `spared` depend on.
    """
    reach = reach_of(live)
    for entry, numbers in reach.needed.items():
        entry.replicas = {number: replica for number, replica in entry.replicas.items() if number in numbers}
        if entry not in reach.replayed:
            entry.forget("its replica was lost too")
    used = {*live, *(value for entry in reach.replayed if entry.serial > through for value in entry.sources)}
    own, kept = weights(reach, used), reach_of(spared).needed
    older = [entry for entry in reach.needed if entry.serial <= through and entry not in kept]
    paths, total = longest_paths(older, own.__getitem__), 0
    for entry in sorted(older, key=paths.__getitem__):  # so each comes after all that it depends on
        total += own[entry]
        if total > MOST_BYTES and own[entry]:
            entry.forget(gap)
            entry.gap = gap
            for number in _held_for_replay(entry, used):
                del entry.replicas[number]
