"""Which locale reads which stretch of a loader's stored arrays, and with how much memory or disk.

If the locales' shares of a batch seldom meet in a stretch, each reads its own share. Otherwise a stretch has one
reader, and the rows are exchanged. Either way the plan is the same at every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import even_sizes
from locograd._base.errors import MemoryBudgetError
from locograd._data.order import Grouping, ShuffledOrder, drawn_by_lane
from locograd._data.prefetch import READING_THREADS, Allowance, PrefetchCache
from locograd._data.sources import Source, block_edges, stretch_edges
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import Locale, machine_of

_MOST_READ_TWICE = 0.07  # of the store; beyond that, rows are exchanged
_SAMPLED_BATCHES = 32
_RUN = 16  # stretches in a row for one reader, if each reaches into the next one's chunk


@dataclass(frozen=True)
class _ByLanes:
    """Each locale serves a span of stretches: one of `owned`, or, reading for itself, the wider one of `met`."""

    owned: tuple[tuple[int, int], ...]
    met: tuple[tuple[int, int], ...] | None

    def stretches_of(self, part: int, edges: Array, *, owned: bool) -> Array:
        first, stop = (self.owned if owned or not self.met else self.met)[part]
        numbers = np.arange(len(edges) - 1)
        return (first <= numbers) & (numbers < stop)


@dataclass(frozen=True)
class _InTurn:
    """Locales take turns at a `run` of stretches; or, given `shares`, each has those in its share of a batch."""

    parts: int
    run: int
    shares: tuple[int, ...] | None

    def stretches_of(self, part: int, edges: Array, *, owned: bool) -> Array:
        if self.shares:
            return np.searchsorted(np.cumsum(self.shares), edges[:-1] % sum(self.shares), "right") == part
        return np.arange(len(edges) - 1) // self.run % self.parts == part


@dataclass(frozen=True)
class Supply:
    """How one source reaches the locales during an epoch. It travels with each batch, so it holds no long array."""

    source: Source
    leaders: tuple[Source, ...]  # whose chunks make the stretches
    rows: int
    dealing: _ByLanes | _InTurn
    is_direct: bool  # whether each locale reads its own share of a full batch
    grouping: Grouping | None  # without one, each stretch is a group
    allowance: Allowance
    memory: int  # the most bytes that a shelf takes
    lease: scratch.Lease
    number: int  # among the loader's sources
    locales: tuple[str, ...]

    def shelf(self, part: int) -> tuple[PrefetchCache, Array]:
        """This process's shelf for a locale, and the stretches that the locale owns."""
        cache = scratch.cache_for(self.lease.name)
        if cache.get("locales") != self.locales:  # the lanes have been dealt anew
            cache.update(locales=self.locales, shelves={})
        shelves, key = cache["shelves"], (self.number, part)
        if key not in shelves:
            edges = stretch_edges(self.leaders, self.rows)
            mine, owned = (self.dealing.stretches_of(part, edges, owned=flag) for flag in (False, True))
            groups = self.grouping.groups() if self.grouping else np.arange(len(edges) - 1)
            shelves.setdefault(key, (PrefetchCache(self.source, edges, groups, mine, self.allowance), owned))
        found: tuple[PrefetchCache, Array] = shelves[key]
        return found


@dataclass(frozen=True)
class Request(scratch.MemoryReservation):
    """One batch's rows of one source."""

    supply: Supply
    rows: Array
    shares: tuple[int, ...]
    is_direct: bool
    upcoming: Array  # groups of stretches, the most urgent first

    @property
    def claimed(self) -> tuple[object, int]:
        supply = self.supply
        return (supply.lease.name, supply.number), supply.memory

    def read_share(self, start: int, stop: int) -> Array:
        start, stop = (bound // len(self.supply.source.taps) for bound in (start, stop))
        part = list(accumulate(self.shares, initial=0)).index(start)
        return self._read(part, self.rows[start:stop], only_owned=False)

    def read_owned(self, part: int) -> Array:
        return self._read(part, self.rows, only_owned=True)

    def _read(self, part: int, rows: Array, *, only_owned: bool) -> Array:
        source, (shelf, owned) = self.supply.source, self.supply.shelf(part)
        result = HOST.empty((len(rows), len(source.taps), *source.reader.shape[1:]), source.reader.dtype)
        shelf.fill(result, rows, self.upcoming, owned if only_owned else None)
        return result.reshape(len(rows) * len(source.taps), *source.reader.shape[1:])


class _Needs(NamedTuple):
    """Of a locale for one source, in bytes."""

    open: int
    stretch: int  # the largest
    overhang: int  # what else is read with a stretch
    ahead: int  # this and `spare` are optional
    spare: int


class Deal:
    """The supplies of an epoch on some locales. Without an `order`, rows come as they are stored.

    If it `may_spill`, open groups that do not fit in memory are kept on disk.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        leaders: tuple[Source, ...],
        rows: int,
        batch_size: int,
        order: ShuffledOrder | None,
        locales: list[Locale],
        lease: scratch.Lease,
        *,
        may_spill: bool,
    ) -> None:
        self.locales = machine_of(locales).names
        self._order, self._rows, self._batch_size = order, rows, min(batch_size, rows)
        self._shares = even_sizes(self._batch_size, len(locales))
        self._edges = [stretch_edges(leaders if order else [source], rows) for source in sources]
        by_lanes = _by_lanes(order.bounds, order.offsets, self._shares, len(locales)) if order and sources else None
        dealings = [by_lanes or self._in_turn(*pair) for pair in zip(sources, self._edges, strict=True)]
        needs = [self._needs(*triple) for triple in zip(sources, self._edges, dealings, strict=True)]
        budget, grouping = machine_of(locales).budget, order.grouping if order else None
        allowances, memories = self._allotted(needs, budget, may_spill)
        self._supplies = []
        for i, (source, dealing) in enumerate(zip(sources, dealings, strict=True)):
            is_direct = bool(dealing.met if isinstance(dealing, _ByLanes) else dealing.shares)
            splits, held = leaders if order else (source,), (grouping, allowances[i], memories[i])
            self._supplies.append(Supply(source, splits, rows, dealing, is_direct, *held, lease, i, self.locales))

    def _allotted(self, needs: Sequence[_Needs], budget: int, may_spill: bool) -> tuple[list[Allowance], list[int]]:
        """For each source, what its shelves may use, and the bytes of memory that this comes to."""
        is_wide = self._order is not None and self._order.grouping.width > 1
        # A stretch that is copied into a group, or to disk, takes memory of its own while it is read.
        fitting = [min(max(budget // (8 * len(needs) * max(n.stretch, 1)), 1), READING_THREADS) for n in needs]
        passing = [n.overhang + readers * n.stretch for n, readers in zip(needs, fitting, strict=True)]
        least = [n.open + (each if is_wide else n.overhang) for n, each in zip(needs, passing, strict=True)]
        spilled = set()
        for i in sorted(range(len(needs)), key=lambda i: -needs[i].open) if may_spill else ():
            kept = sum(size for j, size in enumerate(least) if j not in spilled)
            if (sum(least) > budget or (is_wide and kept > budget // 3)) and passing[i] < least[i]:
                least[i] = passing[i]
                spilled.add(i)
        if sum(least) > budget:
            raise MemoryBudgetError(self._refusal(sum(least), budget, may_spill))
        # What is optional may take a quarter of the rest for reading ahead, and an eighth for leftovers.
        rest = budget - sum(least)
        ahead = _within([0 if i in spilled else need.ahead for i, need in enumerate(needs)], rest // 4)
        spare = _within([need.spare for need in needs], rest // 8)
        allowances = [
            Allowance(need.open, need.ahead, spare[i], fitting[i], on_disk=True)
            if i in spilled
            else Allowance(need.open, ahead[i], spare[i], fitting[i] if is_wide else READING_THREADS + 1, on_disk=False)
            for i, need in enumerate(needs)
        ]
        return allowances, [sum(parts) for parts in zip(least, ahead, spare, strict=True)]

    def requests(self, rows: Array, stop: int) -> list[Request]:
        """For the batch of `rows`, which ends at position `stop` of the epoch."""
        shares, requests = even_sizes(len(rows), len(self.locales)), []
        upcoming = self._order.upcoming(stop, self._batch_size) if self._order and self._supplies else None
        for supply, edges in zip(self._supplies, self._edges, strict=True):
            if not self._order:
                first, last = np.searchsorted(edges, (stop, stop + self._batch_size), "right") - 1
                upcoming = np.arange(first, min(last + 1 + len(self.locales), len(edges) - 1))
            is_direct = len(self.locales) == 1 or (supply.is_direct and shares == self._shares)
            requests.append(Request(supply, rows, shares, is_direct, upcoming))
        return requests

    def _in_turn(self, source: Source, edges: Array) -> _InTurn:
        parts, size, overlaps = len(self.locales), self._batch_size, len(source.taps) > 1
        # Shares that meet within a stretch, or anywhere if windows overlap, both read a chunk.
        meetings = self._rows // size * parts
        if not overlaps and meetings <= len(edges):
            splits = np.arange(0, self._rows, size)[:, None] + np.cumsum(self._shares)
            meetings = int((~np.isin(splits[splits < self._rows], edges)).sum())
        is_direct = parts == 1 or (meetings <= _MOST_READ_TWICE * len(edges) and len(self._shares) == parts)
        return _InTurn(parts, _RUN if overlaps else 1, self._shares if is_direct else None)

    def _needs(self, source: Source, edges: Array, dealing: _ByLanes | _InTurn) -> _Needs:
        low, high = source.regions(edges)
        sizes, blocks = (high - low) * source.row_bytes, block_edges(source.reader)
        is_aligned = bool(np.isin([low[high > low], high[high > low]], [*blocks, *source.bounds]).all())
        is_aligned &= int(sizes.sum()) <= (source.bounds[1] - source.bounds[0]) * source.row_bytes
        held = int(sizes.max())
        if self._order and isinstance(dealing, _ByLanes):
            bounds = np.array(self._order.bounds[:-1])
            groups = np.bincount(self._order.groups.numbers, sizes)
            lanes = np.maximum.reduceat(groups, self._order.grouping.firsts()[:-1])
            held = max(int(lanes[(a <= bounds) & (bounds < b)].sum()) for a, b in dealing.met or dealing.owned)
        block = int(np.diff(blocks).max()) * source.row_bytes
        share = int(sizes.sum()) * self._shares[0] // self._rows
        leftovers = int(sizes.sum()) if self._order else 2 * (held + block)
        overhang, spare = (0, 0) if is_aligned else (block, 2 * leftovers)
        return _Needs(held, int(sizes.max()), overhang, min(held + share, int(sizes.sum()) - held), spare)

    def _refusal(self, needed: int, budget: int, may_spill: bool) -> str:
        problem = f"DataLoader would hold {format_bytes(needed)} of open chunks on a locale that has "
        if not self._order:
            return f"{problem}{format_bytes(budget)}. Store fewer rows a chunk"
        first = "The chunks of the first stored input decide what is open, so put the largest first"
        if may_spill:
            return f"{problem}{format_bytes(budget)}, even with the others on disk. Store fewer rows a chunk. {first}"
        lanes = len(self._order.offsets) - 1
        fitting = -(-lanes // len(self.locales)) * budget // needed * len(self.locales)
        advice = f"Use fewer lanes (about lanes={fitting} would fit)" if fitting else "Even fewer lanes would not fit"
        return (
            f"{problem}{format_bytes(budget)}, with {lanes} lanes. {advice}; or store fewer rows a chunk. "
            f"Without lanes, what does not fit is kept on disk. {first}"
        )


@lru_cache(maxsize=8)  # it is the same each epoch
def _by_lanes(bounds: tuple[int, ...], edges: tuple[int, ...], shares: tuple[int, ...], parts: int) -> _ByLanes:
    """For lanes that start at the stretches `bounds` and the rows `edges`, and a full batch in `shares`."""
    rows, size, offsets = edges[-1], sum(shares), np.array(edges)
    owners = (offsets[:-1] + offsets[1:]) * parts // (2 * rows)
    owned = np.searchsorted(owners, np.arange(parts + 1))
    # Where each lane's rows start in a batch: on average, and in a sample of batches, since they are rounded.
    starts = np.unique(np.linspace(0, rows // size - 1, _SAMPLED_BATCHES).astype(int)) * size
    counts = [np.subtract(drawn_by_lane(edges, at + size), drawn_by_lane(edges, at)) for at in starts.tolist()]
    places = np.array([offsets / rows * size, *(np.cumsum([0, *count]) for count in counts)])
    met = [
        (int(np.searchsorted(places.max(0)[1:], start, "right")), int(np.searchsorted(places.min(0)[:-1], stop)))
        for start, stop in pairwise(accumulate(shares, initial=0))
    ]
    twice = sum(offsets[stop] - offsets[first] for first, stop in met) / rows - 1
    is_direct = twice <= _MOST_READ_TWICE and len(met) == parts

    def in_stretches(spans: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
        return tuple((bounds[first], bounds[stop]) for first, stop in spans)

    return _ByLanes(in_stretches(list(pairwise(owned))), in_stretches(met) if is_direct else None)


def _within(wishes: Sequence[int], total: int) -> list[int]:
    """Shares out `total`, so that small wishes are met in full."""
    granted = [0] * len(wishes)
    for done, i in enumerate(sorted(range(len(wishes)), key=wishes.__getitem__)):
        granted[i] = min(wishes[i], total // (len(wishes) - done))
        total -= granted[i]
    return granted
