"""The order of an epoch's rows. It depends on the seed, the epoch, the lanes and the stored chunks alone.

Runs are resumed by this order, so it must never change; golden values in the tests pin it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from locograd._backend import HOST, Array
from locograd._chunks import Edges
from locograd._ops.random import UINT64, philox

_OF_BLOCKS = 1 << 63  # sets the draws that order blocks apart from those that order rows


def _shuffled(start: int, stop: int, seed: int, draw: int) -> Array:
    keys = philox(HOST, np.arange(start, stop, dtype=UINT64), seed, draw)
    return start + np.argsort(keys, kind="stable")


class _Lane:
    """A stretch of blocks, visited in shuffled order, each with its rows shuffled."""

    def __init__(self, edges: Edges, first: int, stop: int, seed: int, epoch: int) -> None:
        self._blocks = [(edges[i], edges[i + 1]) for i in _shuffled(first, stop, seed, _OF_BLOCKS | epoch).tolist()]
        self._starts = list(accumulate((b - a for a, b in self._blocks), initial=0))
        self.length = self._starts[-1]
        self._seed, self._epoch = seed, epoch
        self._open: tuple[int, Array] = (-1, None)

    def rows(self, start: int, stop: int) -> list[Array]:
        runs = []
        while start < stop:
            i = bisect_right(self._starts, start) - 1
            if self._open[0] != i:
                self._open = (i, _shuffled(*self._blocks[i], self._seed, self._epoch))
            runs.append(self._open[1][start - self._starts[i] : stop - self._starts[i]])
            start += len(runs[-1])
        return runs

    def block_at(self, position: int) -> tuple[int, int]:
        return self._blocks[bisect_right(self._starts, position) - 1]


class ShuffledOrder:
    """Each batch draws from all lanes in proportion to their length, and lists its rows lane by lane."""

    def __init__(self, edges: Edges, lanes: int, seed: int, epoch: int) -> None:
        blocks = len(edges) - 1
        count = min(lanes, blocks)
        bounds = [lane * blocks // count for lane in range(count + 1)]
        self._lanes = [_Lane(edges, first, stop, seed, epoch) for first, stop in pairwise(bounds)]
        self._offsets = [edges[bound] for bound in bounds]

    def batch(self, start: int, stop: int) -> tuple[Array, Array]:
        """The rows at these positions, and the first and last row of each block that stays open."""
        spans = list(zip(self._lanes, _shares(self._offsets, start), _shares(self._offsets, stop), strict=True))
        rows = np.concatenate([run for lane, a, b in spans for run in lane.rows(a, b)])
        still_open = np.array([lane.block_at(b) for lane, _, b in spans if b < lane.length], np.int64)
        return rows, still_open.reshape(-1, 2) - (0, 1)


class StoredOrder:
    def batch(self, start: int, stop: int) -> tuple[Array, Array]:
        return np.arange(start, stop), np.array([[stop, 2 * stop - start - 1]])


def _shares(offsets: Sequence[int], drawn: int) -> list[int]:
    """How many of the first `drawn` rows each lane gives. Halving in proportion never takes a row back."""
    if len(offsets) == 2:
        return [drawn]
    middle = len(offsets) // 2
    total = offsets[-1] - offsets[0]
    left = (2 * drawn * (offsets[middle] - offsets[0]) + total) // (2 * total)
    return _shares(offsets[: middle + 1], left) + _shares(offsets[middle:], drawn - left)
