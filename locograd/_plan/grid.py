"""The grid of chunks that a stage runs over, and the region of each array that one *point* of it sees."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd
from typing import NamedTuple, TypeAlias

import numpy as np

from locograd._base.chunks import ChunkIndex, Edges, Region, chunk_count
from locograd._base.ranges import Integers
from locograd._graph import Window

Spot: TypeAlias = tuple[tuple[int, int, int], ...]  # on each dimension, from a/n to b/n as (a, b, n)


@lru_cache(maxsize=64)  # every op asks, of an axis that may have a million chunks
def as_proportions(edges: Edges) -> Edges:
    """Chunk edges in lowest terms, so that axes of different lengths can share a dimension of a grid."""
    divisor = gcd(*edges)
    return tuple(edge // divisor for edge in edges) if divisor > 1 else edges


@dataclass(frozen=True, eq=False)
class Grid:
    """The chunk edges along each dimension. Equal grids of a plan are one object; without dimensions, one point."""

    dims: tuple[Edges, ...]
    locales: tuple[str, ...] | None

    @property
    def points(self) -> int:
        return chunk_count(self.dims)

    @cached_property
    def arrays(self) -> list[Integers]:
        return [np.array(dim, np.int64) for dim in self.dims]

    @property
    def is_replicated(self) -> bool:
        """Whether its one point is computed by every locale that needs it."""
        return not self.dims and self.locales is None

    def spot(self, index: ChunkIndex) -> Spot:
        return tuple((dim[i], dim[i + 1], dim[-1]) for dim, i in zip(self.dims, index, strict=True))


class Extent(NamedTuple):
    """How one axis of an array follows a grid: along `dim`, if any, through a `window` on a label of length `span`."""

    length: int
    dim: int | None = None
    window: Window | None = None
    span: int = 0


View: TypeAlias = tuple[Extent, ...]


def region_at(view: View, spot: Spot) -> Region:
    region = []
    for length, dim, window, span in view:
        full = span if window else length
        if dim is None:
            start, stop = 0, full
        else:
            low, high, parts = spot[dim]
            start, stop = low * full // parts, high * full // parts
        region.append(window.reach(start, stop, length) if window else (start, stop))
    return tuple(region)


def dims_of(view: View) -> set[int]:
    return {extent.dim for extent in view if extent.dim is not None}
