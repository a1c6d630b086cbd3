"""The order of an epoch's rows. It depends on the seed, the epoch, the lanes, their width and the stored chunks alone.

Runs are resumed by this order, so it must never change; golden values in the tests pin it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, zip_longest
from math import isqrt

import numpy as np

from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Edges
from locograd._data.sources import Groups
from locograd._ops.random import UINT64, philox

_OF_BLOCKS = 1 << 63  # sets the draws that order blocks apart from those that order rows
_LONGEST_SORTED = 1 << 16  # rows; a longer group is shuffled a page at a time, with no index of all its rows
_PAGE = 1 << 11
_ROUNDS = 8
_MIXERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's

LANES = 32
_OPEN_BYTES = 1 << 30
_WIDTHS = (32, 256)  # the least is for hundreds of classes in large blocks; the first batch waits for them all


def default_width(edges: Edges, block_bytes: int) -> int:
    """How many blocks each of the default lanes opens at once.

    Blocks of few rows need fewer, as a shuffle of the blocks nearly shuffles the rows; of one row, it does.
    """
    height, blocks = int(np.diff(edges).max()), len(edges) - 1
    if height == 1:
        return 1
    fitting = _OPEN_BYTES // (LANES * max(block_bytes, 1))
    return min(max(fitting, min(height, _WIDTHS[0])), _WIDTHS[1], -(-blocks // LANES))


def _shuffled(start: int, stop: int, seed: int, draw: int) -> Array:
    if stop - start == 1:
        return np.array([start])
    keys = philox(HOST, np.arange(start, stop, dtype=UINT64), seed, draw)
    return start + np.argsort(keys, kind="stable")


def _permuted(start: int, stop: int, seed: int, draw: int, first: int) -> Array:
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
    """The blocks that are open together. Each lane, from one of `bounds` to the next, opens up to `width` at once."""

    bounds: tuple[int, ...]
    width: int
    seed: int
    epoch: int

    def firsts(self) -> list[int]:
        """The number of each lane's first group, and then the count of groups."""
        return list(accumulate((-(-(stop - first) // self.width) for first, stop in pairwise(self.bounds)), initial=0))

    def groups(self) -> Array:
        """Each block's group. A lane opens its groups in the order of their numbers.

        Of n groups, each has every nth block, so that it holds each part of a sorted lane in proportion.
        """
        found = []
        for (first, stop), (low, high) in zip(pairwise(self.bounds), pairwise(self.firsts()), strict=True):
            turns = np.argsort(_shuffled(first, first + high - low, self.seed, _OF_BLOCKS | self.epoch))
            found.append(low + turns[np.arange(stop - first) % (high - low)])
        return np.concatenate(found)


class _Lane:
    """The groups with these `numbers`, one after another, each with all its rows shuffled."""

    def __init__(self, groups: Groups, numbers: range, seed: int, epoch: int) -> None:
        self._groups, self._numbers = groups, numbers
        self._starts = list(accumulate(groups.lengths[numbers.start : numbers.stop].tolist(), initial=0))
        self.length = self._starts[-1]
        self._seed, self._epoch = seed, epoch
        self._page: tuple[int, Array] = (0, ())  # a position in the lane, and the rows from there on

    def rows(self, start: int, stop: int) -> list[Array]:
        runs = []
        while start < stop:
            if not 0 <= start - self._page[0] < len(self._page[1]):
                self._page = self._page_at(start)
            first, rows = self._page
            runs.append(rows[start - first : stop - first])
            start += len(runs[-1])
        return runs

    def _page_at(self, position: int) -> tuple[int, Array]:
        i, groups = bisect_right(self._starts, position) - 1, self._groups
        blocks = groups.members(self._numbers[i])
        start = int(groups.starts[blocks[0]])
        stop = start + self._starts[i + 1] - self._starts[i]
        if stop - start <= _LONGEST_SORTED:
            position, places = self._starts[i], _shuffled(start, stop, self._seed, self._epoch) - start
        else:
            places = _permuted(start, stop, self._seed, self._epoch, position - self._starts[i]) - start
        blocks = blocks[np.searchsorted(groups.offsets[blocks], places, "right") - 1]
        return position, groups.starts[blocks] + places - groups.offsets[blocks]

    def groups_from(self, position: int, count: int) -> range:
        """The groups that the next `count` rows lie in, and one more."""
        first, last = (bisect_right(self._starts, at) - 1 for at in (position, position + count))
        return self._numbers[first : last + 2]


class ShuffledOrder:
    """Each batch draws from all lanes in proportion to their length, and lists its rows lane by lane.

    The lanes start at the blocks `bounds`, which is at the rows `offsets`.
    """

    def __init__(self, edges: Edges, lanes: int, seed: int, epoch: int, width: int = 1) -> None:
        blocks = len(edges) - 1
        count = min(lanes, blocks)
        self.bounds = tuple(lane * blocks // count for lane in range(count + 1))
        self.offsets = tuple(edges[bound] for bound in self.bounds)
        self.grouping = Grouping(self.bounds, width, seed, epoch)
        self.groups = Groups(self.grouping.groups(), np.array(edges[:-1]), np.array(edges[1:]))
        self._lanes = [_Lane(self.groups, range(*span), seed, epoch) for span in pairwise(self.grouping.firsts())]
        self._latest = (0, [0] * count)

    def drawn(self, position: int) -> list[int]:
        """How many rows each lane has given by then."""
        if self._latest[0] != position:
            self._latest = (position, drawn_by_lane(self.offsets, position))
        return self._latest[1]

    def batch(self, start: int, stop: int) -> Array:
        """The rows at these positions."""
        spans = zip(self._lanes, self.drawn(start), self.drawn(stop), strict=True)
        return np.concatenate([run for lane, a, b in spans for run in lane.rows(a, b)])

    def upcoming(self, position: int, batch_size: int) -> Array:
        """The groups that the batch at `position` needs and each lane's next one, the most urgent first."""
        queues = [
            lane.groups_from(drawn, batch_size * lane.length // self.offsets[-1])
            for lane, drawn in zip(self._lanes, self.drawn(position), strict=True)
        ]
        return np.array([number for number in chain(*zip_longest(*queues)) if number is not None], np.int64)


def drawn_by_lane(offsets: Sequence[int], drawn: int) -> list[int]:
    """How many of the first `drawn` rows each lane gives. Halving in proportion never takes a row back."""
    if len(offsets) == 2:
        return [drawn]
    middle = len(offsets) // 2
    total = offsets[-1] - offsets[0]
    left = (2 * drawn * (offsets[middle] - offsets[0]) + total) // (2 * total)
    return drawn_by_lane(offsets[: middle + 1], left) + drawn_by_lane(offsets[middle:], drawn - left)
