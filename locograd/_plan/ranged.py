"""The parts of a work that has many points, stored as ranges. The process that runs the task expands them."""

from collections.abc import Collection, ItemsView, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from locograd._base.chunks import Region
from locograd._base.dtypes import DType
from locograd._base.ranges import Integers, Ranges
from locograd._plan.data import Assembly, Part
from locograd._plan.grid import Spot

Point: TypeAlias = tuple[Spot, tuple[Assembly, ...]]


class Assemblies(NamedTuple):
    """The assembly of one input at each point of a work."""

    ndim: int
    dtype: DType
    combine: str | None
    shapes: Ranges  # a row for each axis, and a column for each point
    parts: Ranges  # rows: the point, the piece, whether it is combined; then the source's and the target's bounds

    def expand(self, points: int) -> Iterator[Assembly]:
        ndim, dtype, combine = self[:3]
        table = self.parts.array().reshape(3 + 4 * ndim, -1)
        table = table[:, np.argsort(table[0], kind="stable")]
        sources, targets = _indices(table[3 : 3 + 2 * ndim]), _indices(table[3 + 2 * ndim :])
        parts = map(Part, table[1].tolist(), sources, targets, map((None, combine).__getitem__, table[2].tolist()))
        shapes = zip(*self.shapes.array().reshape(ndim, -1).tolist(), strict=True)
        last = None
        for shape, count in zip(shapes, np.bincount(table[0], minlength=points).tolist(), strict=True):
            assembly = Assembly(shape, dtype, tuple(islice(parts, count)))
            last = last if last is not None and last == assembly else assembly  # one object is assembled once
            yield last


@dataclass(frozen=True, eq=False)
class Points(Collection[Point]):
    """A work's points. They are expanded one at a time, or once and for all if the plan is `repeated`."""

    count: int
    spots: Ranges  # three rows for each dimension
    inputs: tuple[Assembly | Assemblies, ...]  # the former are the same at every point
    most_joined: int  # bytes that one point makes by joining pieces, for the inputs that vary
    repeated: bool

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Point]:
        return iter(self._expanded) if self.repeated else self._expand()

    def __contains__(self, point: object) -> bool:
        return any(point == each for each in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Points, (self.count, self.spots, self.inputs, self.most_joined, self.repeated)

    @cached_property
    def _expanded(self) -> list[Point]:
        return list(self._expand())

    def _expand(self) -> Iterator[Point]:
        dims = (zip(*rows, strict=True) for rows in self.spots.array().reshape(-1, 3, self.count).tolist())
        inputs = [repeat(item) if isinstance(item, Assembly) else item.expand(self.count) for item in self.inputs]
        return zip(zip(*dims, strict=True), zip(*inputs, strict=False) if inputs else repeat(()), strict=False)


@dataclass(frozen=True, eq=False)
class Gives(Mapping[tuple[int, Region], int]):
    """The piece for each export and region of a work: those `listed`, and a range of pieces for each other export."""

    listed: dict[tuple[int, Region], int]
    ranged: Sequence[tuple[int, range, Ranges]]  # the export, its pieces, and their bounds
    repeated: bool

    def __len__(self) -> int:
        return len(self.listed) + sum(len(pieces) for _, pieces, _ in self.ranged)

    def __iter__(self) -> Iterator[tuple[int, Region]]:
        return iter(self._current())

    def __getitem__(self, key: tuple[int, Region]) -> int:
        return self._expanded[key]

    def items(self) -> ItemsView[tuple[int, Region], int]:
        return self._current().items()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gives, (self.listed, self.ranged, self.repeated)

    def _current(self) -> dict[tuple[int, Region], int]:
        return self._expanded if self.repeated else self._expand()

    @cached_property
    def _expanded(self) -> dict[tuple[int, Region], int]:
        return self._expand()

    def _expand(self) -> dict[tuple[int, Region], int]:
        gives = dict(self.listed)
        for export, pieces, bounds in self.ranged:
            regions = regions_in(bounds.array().reshape(-1, len(pieces)))
            gives.update(zip(zip(repeat(export), regions), pieces, strict=True))
        return gives


def regions_in(bounds: Integers) -> Iterator[Region]:
    """The region in each column of a table that has a row of starts and a row of stops for each axis."""
    rows = bounds.tolist()
    if not rows:
        return repeat((), bounds.shape[1])
    return zip(*(zip(*axis, strict=True) for axis in zip(rows[::2], rows[1::2], strict=True)), strict=True)


def _indices(bounds: Integers) -> Iterator[tuple[Any, ...]]:
    """Like `regions_in`, as indices. Equal ones are one object."""
    return map(cache(lambda region: (*(slice(*axis) for axis in region), ...)), regions_in(bounds))
