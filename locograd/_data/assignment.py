"""Assigns the segments of a loader's stored inputs to the locales that read them, and budgets memory and disk.

Each locale computes a *share* of a batch. If shares seldom need the same segment, each locale reads its own directly.
Otherwise a segment has one owner, and the rows are exchanged. Either way the plan is the same at every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from dask.utils import format_bytes

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Edges, even_sizes
from locograd._base.errors import MemoryBudgetError
from locograd._data.order import Grouping, ShuffledOrder, rows_drawn
from locograd._data.prefetch import READING_THREADS, CacheBudget, PrefetchCache
from locograd._data.selection import Selection
from locograd._data.sources import RowSource, Segments, block_edges, leaves_of, pack_mask, segment_edges, unpack_mask
from locograd._ops.checksums import checksum_of, label_of
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import Locale, machine_of

_MOST_READ_TWICE = 0.07  # of the store; beyond that, rows are exchanged
_SAMPLED_BATCHES = 32
_CONSECUTIVE = 16  # segments in a row for one reader, if each reaches into the next one's chunk


@dataclass(frozen=True)
class _ByStream:
    """For shuffled rows: each locale serves a span of segments, its `owned` one or the wider one it reads `direct`."""

    owned: tuple[tuple[int, int], ...]
    direct: tuple[tuple[int, int], ...] | None

    def segments_of(self, part: int, segments: Segments, *, owned: bool) -> Array:
        first, stop = (self.owned if owned or not self.direct else self.direct)[part]
        numbers = np.arange(len(segments.starts))
        return (first <= numbers) & (numbers < stop)


@dataclass(frozen=True)
class _RoundRobin:
    """For rows in order: locales take turns at `consecutive` segments, or read the `direct` shares of a batch."""

    parts: int
    consecutive: int
    direct: tuple[int, ...] | None

    def segments_of(self, part: int, segments: Segments, *, owned: bool) -> Array:
        if self.direct:
            return np.searchsorted(np.cumsum(self.direct), segments.starts % sum(self.direct), "right") == part
        return np.arange(len(segments.starts)) // self.consecutive % self.parts == part


@dataclass(frozen=True)
class SourceAssignment:
    """Who reads one stored input during an epoch. It is sent with each batch, so it holds no long array."""

    source: RowSource
    order_sources: tuple[RowSource, ...]  # whose chunks make the segments
    used: bytes | None  # a packed mask of the segments that have rows of the epoch; the others get no number
    grouping: Grouping | None  # without one, each segment is a group
    rows: int
    scheme: _ByStream | _RoundRobin
    budget: CacheBudget
    lease: scratch.Lease
    number: int  # among the loader's sources
    locales: tuple[str, ...]

    def cache(self, part: int) -> tuple[PrefetchCache, Array]:
        """This process's cache for the locale numbered `part`, and the segments that the locale owns."""
        leased = scratch.cache_for(self.lease.name)
        if leased.get("locales") != self.locales:  # the segments have been assigned anew
            leased.update(locales=self.locales, caches={})
        caches: dict[tuple[int, int], tuple[PrefetchCache, Array]] = leased["caches"]
        if (key := (self.number, part)) not in caches:
            edges = segment_edges(self.order_sources, self.rows)
            segments = Segments.between(edges, unpack_mask(self.used, len(edges) - 1))
            mine, owned = (self.scheme.segments_of(part, segments, owned=flag) for flag in (False, True))
            groups = self.grouping.groups() if self.grouping else np.arange(len(segments.starts))
            caches.setdefault(key, (PrefetchCache(self.source, segments, groups, mine, self.budget), owned))
        return caches[key]


@dataclass(frozen=True)
class BatchRequest(scratch.MemoryReservation):
    """Asks the locales for one batch's rows of one stored input. It is the payload of the op that reads them."""

    assigned: SourceAssignment
    rows: Array
    shares: tuple[int, ...]
    is_direct: bool  # whether each locale reads its own share
    upcoming: Array  # groups of segments, the most urgent first

    @property
    def claimed(self) -> tuple[object, int]:
        return (self.assigned.lease.name, self.assigned.number), self.assigned.budget.memory

    @property
    def label(self) -> str:
        return f"{label_of(self.assigned.source.reader)} {self.assigned.number} {checksum_of(self.rows)}"

    def detached(self) -> scratch.Detached:
        fields, reader = dict(vars(self.assigned)), self.assigned.source.reader
        lease, readers = fields.pop("lease"), leaves_of(reader)
        attach = partial(_request_under, fields, (self.rows, self.shares, self.is_direct, self.upcoming))
        return scratch.Detached(attach, ref(lease), lease.name, readers, self.rows.nbytes)

    def read_share(self, start: int, stop: int) -> Array:
        start, stop = (bound // len(self.assigned.source.taps) for bound in (start, stop))
        part = list(accumulate(self.shares, initial=0)).index(start)
        return self._read(part, self.rows[start:stop], only_owned=False)

    def read_owned(self, part: int) -> Array:
        return self._read(part, self.rows, only_owned=True)

    def _read(self, part: int, rows: Array, *, only_owned: bool) -> Array:
        source, (cache, owned) = self.assigned.source, self.assigned.cache(part)
        result = HOST.empty((len(rows), len(source.taps), *source.reader.shape[1:]), source.reader.dtype)
        cache.fill(result, rows, self.upcoming, owned if only_owned else None)
        return result.reshape(len(rows) * len(source.taps), *source.reader.shape[1:])


def _request_under(assigned: dict[str, Any], request: tuple[Any, ...], lease: scratch.Lease) -> BatchRequest:
    return BatchRequest(SourceAssignment(**assigned, lease=lease), *request)


class _MemoryNeeds(NamedTuple):
    """The bytes that a locale needs to serve one stored input."""

    open: int
    segment: int  # the largest
    overhang: int  # what else is read with a segment
    ahead: int  # this and what follows are optional
    leftover: int
    pieces: int


class Assignment:
    """Assigns all stored inputs to some locales for an epoch.

    Without an `order`, rows come as the `selection` lists them, or else as they are stored. If it `may_spill`, open
    groups that do not fit in memory are kept on disk.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        order_sources: tuple[RowSource, ...],
        rows: int,
        batch_size: int,
        selection: Selection | None,
        order: ShuffledOrder | None,
        locales: list[Locale],
        lease: scratch.Lease,
        *,
        may_spill: bool,
    ) -> None:
        self.locales = machine_of(locales).names
        self._order, self._length = order, selection.length if selection else rows
        self._listed = selection.indices if selection and not order else None
        self._is_scattered = bool(selection and not order and not selection.is_ascending)
        self._batch_size = min(batch_size, self._length)
        self._shares = even_sizes(self._batch_size, len(locales))
        edges = [segment_edges(order_sources if order else [source], rows) for source in sources]
        used = [order.used if order else selection.counts(each) > 0 if selection else None for each in edges]
        self._segments = list(map(Segments.between, edges, used))
        by_stream = None
        if order and sources:
            stored = np.append(0, np.cumsum(self._segments[0].stops - self._segments[0].starts))[list(order.bounds)]
            by_stream = _assign_streams(order.bounds, order.offsets, tuple(stored.tolist()), self._shares, len(locales))
            by_stream = by_stream if order.is_in_proportion else _ByStream(by_stream.owned, None)
        schemes = [by_stream or self._assign_round_robin(*pair) for pair in zip(sources, edges, strict=True)]
        needs = [self._needs(*triple) for triple in zip(sources, self._segments, schemes, strict=True)]
        budgets = self._allot(needs, machine_of(locales).budget, may_spill)
        grouping, names, masks = order.grouping if order else None, self.locales, map(pack_mask, used)
        self._assigned = [
            SourceAssignment(s, order_sources if order else (s,), mask, grouping, rows, scheme, budget, lease, i, names)
            for i, (s, mask, scheme, budget) in enumerate(zip(sources, masks, schemes, budgets, strict=True))
        ]

    def _allot(self, needs: Sequence[_MemoryNeeds], budget: int, may_spill: bool) -> list[CacheBudget]:
        """Divide a locale's `budget` among the sources' caches."""
        is_wide = self._order is not None and self._order.grouping.width > 1
        # A segment that is copied into a group, or to disk, takes memory of its own while it is read.
        fitting = [min(max(budget // (8 * len(needs) * max(n.segment, 1)), 1), READING_THREADS) for n in needs]
        transient = [n.overhang + readers * n.segment for n, readers in zip(needs, fitting, strict=True)]
        least = [n.open + (each if is_wide else n.overhang) for n, each in zip(needs, transient, strict=True)]
        spilled = set()
        for i in sorted(range(len(needs)), key=lambda i: -needs[i].open) if may_spill else ():
            kept = sum(size for j, size in enumerate(least) if j not in spilled)
            if (sum(least) > budget or (is_wide and kept > budget // 3)) and transient[i] < least[i]:
                least[i] = transient[i]
                spilled.add(i)
        if sum(least) > budget:
            raise MemoryBudgetError(self._budget_message(sum(least), budget, may_spill))
        # What is optional may take a quarter of the rest for reading ahead, and an eighth for leftovers.
        rest = budget - sum(least)
        ahead = _fair_split([0 if i in spilled else need.ahead for i, need in enumerate(needs)], rest // 4)
        kept_over = _fair_split([size for need in needs for size in (need.leftover, need.pieces)], rest // 8)
        leftover, pieces = kept_over[::2], kept_over[1::2]
        budgets = []
        for i, need in enumerate(needs):
            on_disk, memory = i in spilled, least[i] + ahead[i] + leftover[i] + pieces[i]
            readers = fitting[i] if is_wide or on_disk else READING_THREADS + 1
            read_ahead = need.ahead if on_disk else ahead[i]
            budgets.append(
                CacheBudget(need.open, read_ahead, leftover[i], readers, memory, on_disk, self._is_scattered, pieces[i])
            )
        return budgets

    def requests(self, rows: Array, stop: int) -> list[BatchRequest]:
        """For the batch of `rows`, which ends at position `stop` of the epoch."""
        shares, requests = even_sizes(len(rows), len(self.locales)), []
        upcoming = self._order.upcoming(stop, self._batch_size) if self._order and self._assigned else None
        for assigned, segments in zip(self._assigned, self._segments, strict=True):
            if not self._order:
                upcoming = self._upcoming(segments, stop)
            is_direct = len(self.locales) == 1 or (bool(assigned.scheme.direct) and shares == self._shares)
            requests.append(BatchRequest(assigned, rows, shares, is_direct, upcoming))
        return requests

    def _upcoming(self, segments: Segments, position: int) -> Array:
        """Without an order: the segments of the batch at `position`, and if rows ascend, the next for each locale."""
        if position >= self._length:
            return np.arange(0)
        if self._listed is not None and self._is_scattered:
            return np.unique(segments.containing(self._listed[position : position + self._batch_size]))
        ends = [position, min(position + self._batch_size, self._length - 1)]
        first, last = segments.containing(ends if self._listed is None else self._listed[ends])
        return np.arange(first, min(last + 1 + len(self.locales), len(segments.starts)))

    def _assign_round_robin(self, source: RowSource, edges: Array) -> _RoundRobin:
        parts, size, overlaps = len(self.locales), self._batch_size, len(source.taps) > 1
        reach = getattr(source.reader, "reach", 0)
        consecutive = _CONSECUTIVE * max(reach, overlaps) or 1
        # A locale cannot tell which segments its shares will need; or its neighbours would need the same chunks.
        if self._listed is not None or reach:
            return _RoundRobin(parts, consecutive, None)
        # Shares that meet within a segment, or anywhere if windows overlap, both read a chunk.
        boundaries = self._length // size * parts
        if not overlaps and boundaries <= len(edges):
            splits = np.arange(0, self._length, size)[:, None] + np.cumsum(self._shares)
            boundaries = int((~np.isin(splits[splits < self._length], edges)).sum())
        is_direct = parts == 1 or (boundaries <= _MOST_READ_TWICE * len(edges) and len(self._shares) == parts)
        return _RoundRobin(parts, consecutive, self._shares if is_direct else None)

    def _needs(self, source: RowSource, segments: Segments, scheme: _ByStream | _RoundRobin) -> _MemoryNeeds:
        low, high = source.regions(segments)
        sizes, blocks = (high - low) * source.row_bytes, block_edges(source.reader)
        is_aligned = bool(np.isin([low[high > low], high[high > low]], [*blocks, *source.bounds]).all())
        is_aligned &= int(sizes.sum()) <= (source.bounds[1] - source.bounds[0]) * source.row_bytes
        held = int(sizes.max())
        if self._order and isinstance(scheme, _ByStream):
            bounds = np.array(self._order.bounds[:-1])
            largest = self._order.most_open(np.bincount(self._order.groups.numbers, sizes))
            held = max(int(largest[(a <= bounds) & (bounds < b)].sum()) for a, b in scheme.direct or scheme.owned)
        block = int(np.diff(blocks).max()) * source.row_bytes
        share = int(sizes.sum()) * self._shares[0] // self._length
        leftovers = int(sizes.sum()) if self._order or self._is_scattered else 2 * (held + block)
        overhang, leftover = (0, 0) if is_aligned else (block, 2 * leftovers)
        working, pieces = (getattr(source.reader, name, 0) for name in ("working", "shared_bytes"))
        if self._is_scattered and isinstance(
            scheme, _RoundRobin
        ):  # it keeps all that fits, and reads one more segment beside that
            mine = np.bincount(np.arange(len(sizes)) // scheme.consecutive % len(self.locales), sizes).max()
            return _MemoryNeeds(held, held + working, overhang + held, max(int(mine) - held, 0), leftover, pieces)
        ahead = min(held + share, int(sizes.sum()) - held)
        return _MemoryNeeds(held, int(sizes.max()) + working, overhang, ahead, leftover, pieces)

    def _budget_message(self, needed: int, budget: int, may_spill: bool) -> str:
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


@lru_cache(maxsize=8)  # without weights, it is the same each epoch
def _assign_streams(bounds: Edges, edges: Edges, stored: Edges, shares: tuple[int, ...], parts: int) -> _ByStream:
    """For a full batch in `shares`, and streams that start at the segments `bounds`.

    The streams before each one give `edges` rows, for which they read `stored` rows.
    """
    rows, size, offsets = edges[-1], sum(shares), np.array(edges)
    owners = np.add(stored[:-1], stored[1:]) * parts // (2 * stored[-1])
    owned = np.searchsorted(owners, np.arange(parts + 1))
    # Where each stream's rows start in a batch: on average, and in a sample of batches, since they are rounded.
    starts = np.unique(np.linspace(0, rows // size - 1, _SAMPLED_BATCHES).astype(int)) * size
    counts = [np.subtract(rows_drawn(edges, at + size), rows_drawn(edges, at)) for at in starts.tolist()]
    places = np.array([offsets / rows * size, *(np.cumsum([0, *count]) for count in counts)])
    direct = [
        (int(np.searchsorted(places.max(0)[1:], start, "right")), int(np.searchsorted(places.min(0)[:-1], stop)))
        for start, stop in pairwise(accumulate(shares, initial=0))
    ]
    twice = sum(stored[stop] - stored[first] for first, stop in direct) / stored[-1] - 1
    is_direct = twice <= _MOST_READ_TWICE and len(direct) == parts

    def in_segments(spans: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
        return tuple((bounds[first], bounds[stop]) for first, stop in spans)

    return _ByStream(in_segments(list(pairwise(owned))), in_segments(direct) if is_direct else None)


def _fair_split(wishes: Sequence[int], total: int) -> list[int]:
    """Shares out `total`, so that small wishes are met in full."""
    granted = [0] * len(wishes)
    for done, i in enumerate(sorted(range(len(wishes)), key=wishes.__getitem__)):
        granted[i] = min(wishes[i], total // (len(wishes) - done))
        total -= granted[i]
    return granted
