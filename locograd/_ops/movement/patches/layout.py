"""Where the patches of a grid lie, and how they are numbered: block by block, so that a block's rows are consecutive.

A grid has batch axes, channel axes and spatial axes, in that order. A *block* is the patches that start in one of its
chunks, or in a part of one. Blocks are numbered in C order, and so are the patches within each.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Edges, Region, Shape, edges_of, overlap, region_of, region_shape, sizes_of
from locograd._base.ranges import pack
from locograd._ops.blocks import Bounds
from locograd._ops.movement.rechunking import refined_sizes

_LARGEST_BLOCK = 1 << 21  # elements of its patches, unless a chunk has more; the numbering depends on this
_SIGMA = 1 / 8  # of a patch's length, as in MONAI and nnU-Net


class PatchAxis(NamedTuple):
    """Patches of `size` start every `stride`, and the last ends at `length`. Blocks start at the patches `edges`."""

    length: int
    size: int
    stride: int
    edges: Edges = ()

    @property
    def total(self) -> int:
        return -((self.size - self.length) // self.stride) + 1

    def starts(self, numbers: Any) -> Array:
        return np.minimum(np.asarray(numbers) * self.stride, self.length - self.size)

    def before(self, position: int) -> int:
        """How many patches start before `position`."""
        return self.total if position > self.length - self.size else max(-(-position // self.stride), 0)

    def extent(self, first: int, stop: int) -> Bounds:
        """What these patches cover."""
        last = self.length - self.size
        return min(first * self.stride, last), min((stop - 1) * self.stride, last) + self.size

    def block_spans(self) -> Iterator[Bounds]:
        return pairwise(self.edges)

    def blocks_touching(self, start: int, stop: int) -> range:
        first, end = self.before(start - self.size + 1), self.before(stop)
        return (
            range(bisect_right(self.edges, first) - 1, bisect_right(self.edges, end - 1)) if first < end else range(0)
        )

    def weights(self, first: int, stop: int, mode: str) -> Array:
        """For each of these patches, the share of each of its positions in a merge. A crop's are booleans."""
        numbers, taps = np.arange(first, stop), np.arange(self.size)
        positions = self.starts(numbers)[:, None] + taps
        if mode == "crop":  # neighbours meet in the middle of their overlap
            low, high = ((self.starts(n - 1) + self.size + self.starts(n)) // 2 for n in (numbers, numbers + 1))
            low, high = np.where(numbers > 0, low, 0), np.where(numbers + 1 < self.total, high, self.length)
            return (low[:, None] <= positions) & (positions < high[:, None])
        distances = (taps - (self.size - 1) / 2) / (_SIGMA * self.size)
        window = np.exp(-(distances**2) / 2) if mode == "gaussian" else np.ones(self.size)
        low, high = self.extent(first, stop)
        others = self.starts(np.arange(self.before(low - self.size + 1), self.before(high)))
        totals = np.bincount((others[:, None] - others[0] + taps).ravel(), np.tile(window, len(others)))
        return window / totals[positions - others[0]]


@dataclass(frozen=True)
class PatchLayout:
    """The patches of any grid with these batch and spatial `axes`. Along a batch axis their size is one."""

    axes: tuple[PatchAxis, ...]
    batch_ndim: int

    @staticmethod
    def following(edges: Sequence[Edges], batch_ndim: int, size: Shape, stride: Shape) -> "PatchLayout":
        """In blocks that follow the chunks with these `edges`. Those whose patches would be large are halved."""
        chunked, ones = (*edges[:batch_ndim], *edges[len(edges) - len(size) :]), (1,) * batch_ndim
        axes = [PatchAxis(e[-1], n, step) for e, n, step in zip(chunked, ones + size, ones + stride, strict=True)]
        counts = [sizes_of(sorted(set(map(axis.before, e)))) for axis, e in zip(axes, chunked, strict=True)]
        channels = prod(e[-1] for e in edges[batch_ndim : len(edges) - len(size)])
        largest = max(_LARGEST_BLOCK, channels * prod(max(sizes_of(e)) for e in chunked))
        while prod(longest := list(map(max, counts))) > max(largest // (channels * prod(size)), 1):
            # Batch axes go first, since blocks have no overlap along them.
            i = next((i for i in range(batch_ndim) if longest[i] > 1), longest.index(max(longest)))
            counts[i] = refined_sizes(counts[i], -(-longest[i] // 2))
        return PatchLayout(tuple(a._replace(edges=edges_of(n)) for a, n in zip(axes, counts, strict=True)), batch_ndim)

    @property
    def size(self) -> Shape:
        return tuple(axis.size for axis in self.axes[self.batch_ndim :])

    @property
    def total(self) -> int:
        return prod(axis.total for axis in self.axes)

    @property
    def block_counts(self) -> Shape:
        return tuple(len(axis.edges) - 1 for axis in self.axes)

    @cached_property
    def row_edges(self) -> Array:
        """The first patch of each block, and then the number of all."""
        return np.append(0, np.cumsum(reduce(np.multiply.outer, map(np.diff, self._edges))))

    @cached_property
    def _edges(self) -> list[Array]:
        return [np.array(axis.edges) for axis in self.axes]

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels with every task and batch, so its edges go as ranges."""
        return _unpickle_layout, ([(*axis[:3], pack(axis.edges)) for axis in self.axes], self.batch_ndim)

    @property
    def leading(self) -> int:
        """The first axis with several blocks. The patches of a *slab*, one block along it, are consecutive."""
        return next((i for i, count in enumerate(self.block_counts) if count > 1), 0)

    @property
    def numbering(self) -> tuple[Edges, ...] | None:
        """The edges of its blocks; or None if they make no difference, and the patches are simply in C order."""
        first = next((i for i, axis in enumerate(self.axes) if len(axis.edges) <= axis.total), len(self.axes))
        return tuple(axis.edges for axis in self.axes) if prod(self.block_counts[first + 1 :]) > 1 else None

    def split(self, items: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Of an item for each axis of a grid, those of the batch and spatial axes, and those of the channels."""
        stop = len(items) - len(self.size)
        return (*items[: self.batch_ndim], *items[stop:]), tuple(items[self.batch_ndim : stop])

    def join(self, own: Sequence[Any], channels: Sequence[Any]) -> tuple[Any, ...]:
        """The inverse of `split`."""
        return (*own[: self.batch_ndim], *channels, *own[self.batch_ndim :])

    def numbers(self, rows: Array) -> list[Array]:
        """The number of each of these patches along each axis."""
        blocks = np.searchsorted(self.row_edges, rows, "right") - 1
        rest, found = rows - self.row_edges[blocks], []
        for edges, index in zip(self._edges[::-1], np.unravel_index(blocks, self.block_counts)[::-1], strict=True):
            rest, within = np.divmod(rest, edges[index + 1] - edges[index])
            found.append(edges[index] + within)
        return found[::-1]

    def blocks_of(self, start: int, stop: int) -> range:
        """The blocks that have some of the patches from `start` to `stop`."""
        return range(int(self.row_edges.searchsorted(start, "right")) - 1, int(self.row_edges.searchsorted(stop)))

    def spans(self, block: int) -> Region:
        """The numbers of a block's patches along each axis."""
        return region_of([axis.edges for axis in self.axes], _unravelled(block, self.block_counts))

    def extent(self, block: int) -> Region:
        """What a block's patches cover, along the batch and spatial axes."""
        return tuple(axis.extent(*span) for axis, span in zip(self.axes, self.spans(block), strict=True))

    def box(self, start: int, stop: int) -> Region:
        """A region, along those axes, that holds the patches from `start` to `stop`."""
        blocks = self.blocks_of(start, stop)
        if len(blocks) > 1:
            indices = _bounding_box(blocks.start, blocks.stop, self.block_counts)
            spans = [(axis.edges[a], axis.edges[b]) for axis, (a, b) in zip(self.axes, indices, strict=True)]
        else:
            own, first = self.spans(blocks.start), int(self.row_edges[blocks.start])
            within = _bounding_box(start - first, stop - first, region_shape(own))
            spans = [(low + a, low + b) for (low, _), (a, b) in zip(own, within, strict=True)]
        return tuple(axis.extent(*span) for axis, span in zip(self.axes, spans, strict=True))

    def parts(self, region: Region) -> Iterator[tuple[int, Region]]:
        """In order, each block that covers some of `region`, and what it covers of it."""
        counts = self.block_counts
        for index in product(*(axis.blocks_touching(*bounds) for axis, bounds in zip(self.axes, region, strict=True))):
            block = int(np.ravel_multi_index(index, counts))
            yield block, overlap(self.extent(block), region)


def _unpickle_layout(axes: list[Any], batch_ndim: int) -> PatchLayout:
    return PatchLayout(tuple(PatchAxis(n, size, stride, tuple(edges)) for n, size, stride, edges in axes), batch_ndim)


def _unravelled(number: int, shape: Shape) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(number, shape)))


def _bounding_box(start: int, stop: int, shape: Shape) -> Region:
    """Of the positions of an array of `shape` from `start` to `stop`, in C order."""
    first, last = _unravelled(start, shape), _unravelled(stop - 1, shape)
    return tuple((first[i], last[i] + 1) if first[:i] == last[:i] else (0, n) for i, n in enumerate(shape))
