"""Grids of chunks that stages run over, and the part of each array that a point of a grid sees."""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from locograd._base.chunks import ChunkIndex, Edges, Region
from locograd._graph import Window

Spot: TypeAlias = tuple[tuple[int, int, int], ...]  # on each dimension, from a/n to b/n as (a, b, n)


def as_proportions(edges: Edges) -> Edges:
    """Cuts as proportions, so that axes of different lengths can share a dimension."""
    divisor = gcd(*edges)
    return tuple(edge // divisor for edge in edges) if divisor > 1 else edges


@dataclass(frozen=True, eq=False)
class Grid:
    """Equal grids of one plan are one object. A grid of no dimensions has one point."""

    dims: tuple[Edges, ...]
    locales: tuple[str, ...] | None

    @property
    def points(self) -> int:
        return prod(len(dim) - 1 for dim in self.dims)

    @property
    def floats(self) -> bool:
        """Whether its one point is computed by every locale that needs it."""
        return not self.dims and self.locales is None

    def spot(self, cell: ChunkIndex) -> Spot:
        return tuple((dim[i], dim[i + 1], dim[-1]) for dim, i in zip(self.dims, cell, strict=True))


class Extent(NamedTuple):
    """One axis of a view: it follows the dimension `dim`, through a `window` on a label of length `span`."""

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
