"""Maps a loader's rows to the rows of the stored arrays behind it.

A *block* is the stored chunks that share their rows. A *segment* is a range of the loader's rows that lie in one
block of its first stored input: the unit of reading and shuffling. A *group* is segments that are open together.
"""

import zlib
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape
from locograd._base.dtypes import DType
from locograd._graph import Window
from locograd._ops.checksums import label_of

SLIVER = 4  # a leftover this many times smaller than its chunk saves most, so only it may use all their budget


class CompositeReader:
    """Reads by way of other readers, its `parts`. As a loader's input, it has blocks that start at `row_edges`."""

    parts: Sequence[Any]
    working = 0  # bytes that it holds as it reads, besides the result
    shared_bytes = 0  # of stored chunks that several blocks need
    reach = 0  # how far apart those blocks are

    @property
    def label(self) -> str:
        return " ".join(filter(None, map(label_of, self.parts)))

    @property
    def row_edges(self) -> Array:
        raise NotImplementedError

    def keeping(self, starts: Array, stops: Array, memory: int) -> Self:
        """A reader for one locale, which will read the rows from each of `starts` to its stop, and may cache."""
        return self


def leaves_of(reader: Any) -> list[Any]:
    return (
        [leaf for part in reader.parts for leaf in leaves_of(part)] if isinstance(reader, CompositeReader) else [reader]
    )


def with_leaves(reader: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of `reader` with `function` applied to each of its `leaves_of`."""
    if not isinstance(reader, CompositeReader):
        return function(reader)
    result = copy(reader)
    result.parts = [with_leaves(part, function) for part in reader.parts]
    return result


class JoinedReader(CompositeReader):
    """Reads several stored arrays as their concatenation along the first axis."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.starts = list(accumulate((part.shape[0] for part in parts), initial=0))
        self.shape: Shape = (self.starts[-1], *parts[0].shape[1:])
        self.dtype: DType = parts[0].dtype

    @property
    def row_edges(self) -> Array:
        shifted = [start + block_edges(part) for start, part in zip(self.starts, self.parts, strict=False)]
        return np.unique(np.concatenate(shifted))

    def read(self, region: Region) -> Array:
        (low, high), *others = region
        pieces = [
            part.read(((max(low, start) - start, min(high, stop) - start), *others))
            for part, (start, stop) in zip(self.parts, pairwise(self.starts), strict=True)
            if max(low, start) < min(high, stop)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def block_edges(reader: Any) -> Array:
    """The rows at which `reader` passes from one block to the next."""
    if isinstance(reader, CompositeReader):
        return reader.row_edges
    return np.append(np.arange(0, reader.shape[0], reader.stored_chunks[0]), reader.shape[0])


class Segments(NamedTuple):
    """The segments that an epoch takes rows from: each has the loader's rows from one of `starts` to its stop."""

    starts: Array
    stops: Array

    @classmethod
    def between(cls, edges: Array, used: Array | None = None) -> "Segments":
        return cls(edges[:-1], edges[1:]) if used is None else cls(edges[:-1][used], edges[1:][used])

    def containing(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, "right") - 1


def pack_mask(mask: Array | None) -> bytes | None:
    """At most a bit for each value, and next to nothing for long runs."""
    return None if mask is None else zlib.compress(np.packbits(mask).tobytes())


def unpack_mask(packed: bytes | None, length: int) -> Array | None:
    if packed is None:
        return None
    return np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8), count=length).view(bool)


@dataclass(frozen=True, eq=False)
class RowSource:
    """A stored input. Row ``i`` of a loader needs the rows ``step * i + tap`` of `reader` within `bounds`."""

    reader: Any
    step: int
    taps: Sequence[int]  # ascending; a sliding window has one for each of its positions
    bounds: tuple[int, int]

    @property
    def row_bytes(self) -> int:
        return int(prod(self.reader.shape[1:]) * self.reader.dtype.itemsize)

    def regions(self, segments: Segments) -> tuple[Array, Array]:
        """The first stored row that each segment of the loader's rows needs, and the one after its last."""
        ends = self.step * segments.starts, self.step * (segments.stops - 1)
        low, high = np.minimum(*ends) + self.taps[0], np.maximum(*ends) + self.taps[-1] + 1
        return low.clip(*self.bounds), high.clip(*self.bounds)


class SegmentGroups:
    """Lays out each group's segments end to end. Each has its group in `numbers`, and rows `starts` to `stops`."""

    def __init__(self, numbers: Array, starts: Array, stops: Array) -> None:
        self.numbers, self.starts, self.stops = numbers, starts, stops
        self._sorted = np.argsort(numbers, kind="stable")
        self._bounds = np.append(0, np.cumsum(np.bincount(numbers)))
        ends = np.append(0, np.cumsum((stops - starts)[self._sorted]))
        self.lengths = np.diff(ends[self._bounds])  # of the groups
        self.offsets = np.empty(len(numbers), np.int64)  # of the segments within them
        self.offsets[self._sorted] = ends[:-1] - ends[self._bounds[numbers[self._sorted]]]

    def members(self, number: int) -> Array:
        return self._sorted[self._bounds[number] : self._bounds[number + 1]]


def segment_edges(order_sources: Sequence[RowSource], rows: int) -> Array:
    """Splits a loader's `rows` wherever one of `order_sources` passes to another block."""
    found: list[Array] = [np.array([0, rows])]
    for source in order_sources:
        found.append(Window(0, source.step, source.taps[0]).edge(block_edges(source.reader).clip(*source.bounds)))
    return np.unique(np.concatenate(found).clip(0, rows))
