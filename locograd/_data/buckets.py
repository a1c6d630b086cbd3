"""A shuffled order in which the rows of a batch have about the same length."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from locograd._backends.namespace import Array
from locograd._data.order import SampledOrder, permutation

_MOST_POOLED = 64  # batches
_OF_TIES, _OF_BATCHES = 0x082EFA98EC4E6C89, 0x452821E638D01377  # each sets a use of the seed apart
_ROUNDING = 8  # rows, by which a stream's part of a pool may exceed its proportion


class BucketedOrder(SampledOrder):
    """Sorts each *pool* of consecutive batches by the rows' `lengths`, cuts it into batches again, and shuffles those.

    A short last batch is a pool of its own, so that `drop_last` does not always drop the longest rows.
    """

    is_in_proportion = False

    def __init__(
        self,
        lengths: Array,
        batch_size: int,
        counts: Array,
        rows_at: Callable[[Array], Array],
        streams: int,
        seed: int,
        epoch: int,
        width: int,
    ) -> None:
        super().__init__(counts, rows_at, streams, seed, epoch, width)
        self._lengths, self._batch_size = lengths, batch_size
        # All of a pool's groups are open together, so it has no more rows than are open in any case.
        open_rows = self.offsets[-1] * min(streams * width, self.bounds[-1]) // self.bounds[-1]
        self._pool_size = min(max(open_rows // batch_size, 1), _MOST_POOLED) * batch_size
        self._pool: tuple[int, Array] = (-1, ())  # its first position, and its batches

    def _pool_at(self, position: int) -> tuple[int, int]:
        in_full_batches = self.offsets[-1] // self._batch_size * self._batch_size
        if position >= in_full_batches:
            return in_full_batches, self.offsets[-1]
        first = position - position % self._pool_size
        return first, min(first + self._pool_size, in_full_batches)

    def batch(self, start: int, stop: int) -> Array:
        first, end = self._pool_at(start)
        if self._pool[0] != first:
            rows, seed, epoch = super().batch(first, end), self.grouping.seed, self.grouping.epoch
            # Rows of one length would otherwise be batched stream by stream, and so by label in a sorted store.
            places = permutation(first, end, seed ^ _OF_TIES, epoch) - first
            places = places[np.argsort(self._lengths[rows[places]], kind="stable")].reshape(-1, stop - start)
            turns = permutation(first, first + len(places), seed ^ _OF_BATCHES, epoch) - first
            self._pool = (first, rows[np.sort(places[turns])])  # a group's rows stay together
        return self._pool[1][(start - first) // self._batch_size].copy()

    def upcoming(self, position: int, batch_size: int) -> Array:
        first, end = self._pool_at(position)
        return super().upcoming(first, end - first)

    def most_open(self, sizes: Array) -> Array:
        found = []
        for (low, high), length in zip(pairwise(self.grouping.firsts()), np.diff(self.offsets).tolist(), strict=True):
            ends, totals = np.cumsum(self.groups.lengths[low:high]), np.append(0, np.cumsum(sizes[low:high]))
            # At worst, a pool starts at the last row of a group.
            reached = np.searchsorted(ends, ends + self._pool_size * length // self.offsets[-1] + _ROUNDING)
            found.append((totals[np.minimum(reached + 1, high - low)] - totals[:-1]).max())
        return np.array(found)
