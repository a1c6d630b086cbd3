"""The shuffled order of an epoch, which depends only on the seed, the epoch, the options and the stored chunks.

The segments are split into contiguous *streams* (`DataLoader`'s ``lanes``). A stream opens one group at a time and
shuffles its rows; a batch interleaves all streams. Runs resume by this order, so it must never change: tests pin it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, zip_longest
from math import isqrt

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Edges
from locograd._data.sources import SegmentGroups
from locograd._ops.random import UINT64, philox

_OF_SEGMENTS = 1 << 63  # sets the draws that order segments apart from those that order rows
_LONGEST_SORTED = 1 << 16  # rows; a longer group is shuffled a page at a time, with no index of all its rows
_PAGE = 1 << 11
_ROUNDS = 8
_MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's

DEFAULT_STREAMS = 32
_OPEN_BYTES = 1 << 30
_WIDTHS = (32, 256)  # the least is for hundreds of classes in large segments; the first batch waits for them all


def default_width(segments: int, height: int, segment_bytes: int) -> int:
    """How many segments each of the default streams opens at once, if one gives up to `height` rows.

    Segments of few rows need fewer, as a shuffle of the segments nearly shuffles the rows; of one row, it does.
    """
    if height == 1:
        return 1
    fitting = _OPEN_BYTES // (DEFAULT_STREAMS * max(segment_bytes, 1))
    return min(max(fitting, min(height, _WIDTHS[0])), _WIDTHS[1], -(-segments // DEFAULT_STREAMS))


def permutation(start: int, stop: int, seed: int, draw: int) -> Array:
    if stop - start == 1:
        return np.array([start])
    keys = philox(HOST, np.arange(start, stop, dtype=UINT64), seed, draw)
    return start + np.argsort(keys, kind="stable")


def _permutation_page(start: int, stop: int, seed: int, draw: int, first: int) -> Array:
    """A page, from position `first`, of a shuffle of the rows from `start` to `stop`.

    A Feistel network permutes the smallest square that holds them. What it sends outside goes through again.
    """
    count = stop - start
    side, keys = isqrt(count - 1) + 1, philox(HOST, np.arange(start, start + _ROUNDS, dtype=UINT64), seed, draw)
    values = np.arange(first, min(first + _PAGE, count), dtype=UINT64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = np.divmod(values[outside], side)
        for key in keys:
            mixed = (right ^ key) * _MIXERS[0]
            mixed = (mixed ^ (mixed >> 27)) * _MIXERS[1]
            left, right = right, (left + (mixed >> 31)) % side
        values[outside] = left * side + right
        outside = values >= count
    return start + values.astype(np.int64)


@dataclass(frozen=True)
class Grouping:
    """Assigns segments to groups. Each stream, from one of `bounds` to the next, opens up to `width` at once."""

    bounds: tuple[int, ...]
    width: int
    seed: int
    epoch: int

    def firsts(self) -> list[int]:
        """The number of each stream's first group, and then the count of groups."""
        return list(accumulate((-(-(stop - first) // self.width) for first, stop in pairwise(self.bounds)), initial=0))

    def groups(self) -> Array:
        """Each segment's group. A stream opens its groups in the order of their numbers.

        Of n groups, each has every nth segment, so that it holds each part of a sorted stream in proportion.
        """
        found = []
        for (first, stop), (low, high) in zip(pairwise(self.bounds), pairwise(self.firsts()), strict=True):
            turns = np.argsort(permutation(first, first + high - low, self.seed, _OF_SEGMENTS | self.epoch))
            found.append(low + turns[np.arange(stop - first) % (high - low)])
        return np.concatenate(found)


class _Stream:
    """Gives the rows of the groups with these `numbers`, one group after another, each shuffled."""

    def __init__(self, groups: SegmentGroups, numbers: range, seed: int, epoch: int) -> None:
        self._groups, self._numbers = groups, numbers
        self._starts = list(accumulate(groups.lengths[numbers.start : numbers.stop].tolist(), initial=0))
        self.length = self._starts[-1]
        self._seed, self._epoch = seed, epoch
        self._page: tuple[int, Array] = (0, ())  # a position in the stream, and the rows from there on

    def rows(self, start: int, stop: int) -> list[Array]:
        pieces = []
        while start < stop:
            if not 0 <= start - self._page[0] < len(self._page[1]):
                self._page = self._page_at(start)
            first, rows = self._page
            pieces.append(rows[start - first : stop - first])
            start += len(pieces[-1])
        return pieces

    def _page_at(self, position: int) -> tuple[int, Array]:
        i, groups = bisect_right(self._starts, position) - 1, self._groups
        segments = groups.members(self._numbers[i])
        start = int(groups.starts[segments[0]])
        stop = start + self._starts[i + 1] - self._starts[i]
        if stop - start <= _LONGEST_SORTED:
            position, places = self._starts[i], permutation(start, stop, self._seed, self._epoch) - start
        else:
            places = _permutation_page(start, stop, self._seed, self._epoch, position - self._starts[i]) - start
        segments = segments[np.searchsorted(groups.offsets[segments], places, "right") - 1]
        return position, groups.starts[segments] + places - groups.offsets[segments]

    def groups_from(self, position: int, count: int) -> range:
        """The groups that the next `count` rows lie in, and one more."""
        first, last = (bisect_right(self._starts, at) - 1 for at in (position, position + count))
        return self._numbers[first : last + 2]


class ShuffledOrder:
    """Gives the rows of any batch of an epoch, drawn from all streams in proportion and listed stream by stream.

    The streams start at the segments `bounds`, that is, at the rows `offsets`.
    """

    used: Array | None = None  # marks the segments that it has, if those are not all
    is_in_proportion = True  # whether each batch takes its part of every stream

    def __init__(self, edges: Edges, streams: int, seed: int, epoch: int, width: int = 1) -> None:
        segments = len(edges) - 1
        count = min(streams, segments)
        self.bounds = tuple(stream * segments // count for stream in range(count + 1))
        self.offsets = tuple(edges[bound] for bound in self.bounds)
        self.grouping = Grouping(self.bounds, width, seed, epoch)
        self.groups = SegmentGroups(self.grouping.groups(), np.array(edges[:-1]), np.array(edges[1:]))
        self._streams = [_Stream(self.groups, range(*span), seed, epoch) for span in pairwise(self.grouping.firsts())]
        self._latest = (0, [0] * count)

    def _drawn_by(self, position: int) -> list[int]:
        """How many rows each stream has given before `position`."""
        if self._latest[0] != position:
            self._latest = (position, rows_drawn(self.offsets, position))
        return self._latest[1]

    def batch(self, start: int, stop: int) -> Array:
        """The rows at these positions."""
        spans = zip(self._streams, self._drawn_by(start), self._drawn_by(stop), strict=True)
        return np.concatenate([piece for stream, a, b in spans for piece in stream.rows(a, b)])

    def upcoming(self, position: int, batch_size: int) -> Array:
        """The groups that the batch at `position` needs and each stream's next one, the most urgent first."""
        queues = [
            stream.groups_from(drawn, batch_size * stream.length // self.offsets[-1])
            for stream, drawn in zip(self._streams, self._drawn_by(position), strict=True)
        ]
        return np.array([number for number in chain(*zip_longest(*queues)) if number is not None], np.int64)

    def most_open(self, sizes: Array) -> Array:
        """The most that each stream has open at once, for groups of these `sizes`."""
        return np.maximum.reduceat(sizes, self.grouping.firsts()[:-1])


class SampledOrder(ShuffledOrder):
    """Shuffles a list with `counts` rows from each segment, in place of all rows. Segments with none are left out.

    `rows_at` gives the rows at positions of the list.
    """

    def __init__(
        self, counts: Array, rows_at: Callable[[Array], Array], streams: int, seed: int, epoch: int, width: int
    ) -> None:
        self.used, self._rows_at = counts > 0, rows_at
        super().__init__((0, *np.cumsum(counts[self.used]).tolist()), streams, seed, epoch, width)

    def batch(self, start: int, stop: int) -> Array:
        return self._rows_at(super().batch(start, stop))


def rows_drawn(offsets: Sequence[int], drawn: int) -> list[int]:
    """How many of the first `drawn` rows each stream gives. Halving in proportion never takes a row back."""
    if len(offsets) == 2:
        return [drawn]
    middle = len(offsets) // 2
    total = offsets[-1] - offsets[0]
    left = (2 * drawn * (offsets[middle] - offsets[0]) + total) // (2 * total)
    return rows_drawn(offsets[: middle + 1], left) + rows_drawn(offsets[middle:], drawn - left)
