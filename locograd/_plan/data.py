"""A plan as plain data, which the runtime executes. The arrays that pass between tasks are numbered *pieces*."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

from locograd._base.chunks import ChunkIndex, Edges, Region, Shape, whole
from locograd._base.dtypes import DType
from locograd._base.ranges import FEWEST_PACKED, Ranges
from locograd._plan.grid import Spot, View


class Instruction(NamedTuple):
    """One call in a program: ``outputs = call(xp, [place,] *inputs)`` on registers. Several outputs come as a tuple."""

    name: str
    call: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    views: tuple[View, ...] | None  # of the output and the inputs, if the call takes a place
    origin: int
    frees: tuple[int, ...] = ()


class Export(NamedTuple):
    """A result of a program. If `combine` is named, it is a partial result, to be merged with that function."""

    register: int
    view: View
    dtype: DType
    combine: str | None


class Tiling(NamedTuple):
    """Splits a large chunk into tiles that fit the cache: `step` of the `units` parts of dimension `dim` at a time."""

    dim: int
    units: int
    step: int
    sliced: tuple[tuple[int, View], ...]  # registers filled before the body, of which a tile sees a part


class Demand(NamedTuple):
    """The least memory that a program needs for one chunk, and the op and chunk shape to name if that is too much."""

    nbytes: int
    op: str
    origin: int
    chunk: Shape
    splittable: tuple[bool, ...]


@dataclass(frozen=True)
class Program:
    """What a stage computes at one point of its grid. Its first registers hold what it fetches, then its arguments."""

    registers: int
    arguments: tuple[tuple[int, View], ...]  # slots
    prologue: tuple[Instruction, ...]
    body: tuple[Instruction, ...]
    exports: tuple[Export, ...]
    tiling: Tiling | None
    working_bytes: int
    demand: Demand
    patched: frozenset[int] = frozenset()  # fetched with a halo for kernels alone, which need not see it joined
    in_shards: frozenset[int] = frozenset()  # read only by calls that take what an all-gather brings as it is


class Part(NamedTuple):
    """One copy in an `Assembly`: ``result[target] = piece[source]``, or the function `combine` of the two."""

    piece: int
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    combine: str | None


class Assembly(NamedTuple):
    """How to build one input of a program from pieces: by slicing, joining, or adding up partial results."""

    shape: Shape
    dtype: DType
    parts: tuple[Part, ...]


class Work(NamedTuple):
    """One program run at some points. Results are keyed by export and region; `carried` partial ones are added to.

    If the points are many, they and `gives` are stored as ranges, which are expanded as they are read.
    """

    program: int
    points: Collection[tuple[Spot, tuple[Assembly, ...]]]
    carried: list[tuple[int, Region, int]]
    gives: Mapping[tuple[int, Region], int]


class Sharding(NamedTuple):
    """Which locales have a value: each a shard along `axis`, or each all of it. If regular, its size is fixed."""

    locales: Sequence[int]  # one for each shard
    axis: int | None = None
    sizes: tuple[tuple[int, int], ...] = ()  # runs of shards: their length, and how many

    def shards(self, shape: Shape) -> list[tuple[Region, int]]:
        region, axis = whole(shape), self.axis
        if axis is None:
            return [(region, locale) for locale in self.locales]
        spans = pairwise(accumulate((size for size, count in self.sizes for _ in range(count)), initial=0))
        return [((*region[:axis], span, *region[axis + 1 :]), at) for span, at in zip(spans, self.locales, strict=True)]


class Operand(NamedTuple):
    """A value in a collective. If `combine` is named, the locales have partial results `before`."""

    shape: Shape
    dtype: DType
    combine: str | None
    before: Sharding
    after: Sharding

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def kind(self) -> str:
        if self.combine and self.after.axis is None:
            return "all-reduce" if len(self.after.locales) > 1 else "reduce"
        if self.combine:
            return "reduce-scatter"
        if self.after.axis is not None:
            return "scatter" if self.before.axis is None else "all-to-all"
        if self.before.axis is None:
            return "broadcast"
        return "all-gather" if len(self.after.locales) > 1 else "gather"


@dataclass(frozen=True, eq=False)
class Collective:
    """A bucket of values that a group of locales exchanges in one step."""

    operands: tuple[Operand, ...]


@dataclass(eq=False)
class Task:
    """Programs to run on one locale; or, if it has a `destination`, a transfer of parts of pieces to that locale.

    Or the locale's share of a `collective`. Then it takes a piece for each of its shards `before`, and gives one for
    each `after`, operand by operand. The shares of a collective stand together in the plan.
    """

    locale: int
    name: str
    works: list[Work] = field(default_factory=list)
    destination: int | None = None
    sends: list[tuple[int, tuple[Any, ...], int]] = field(default_factory=list)  # piece, index, new piece
    takes: dict[int, None] = field(default_factory=dict)
    gives: list[int] = field(default_factory=list)
    collective: Collective | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Long lists of pieces travel as ranges."""
        state = vars(self).copy()
        for name in ("takes", "gives"):
            if len(state[name]) >= FEWEST_PACKED:
                state[name] = Ranges(list(state[name]))
        if len(self.sends) >= FEWEST_PACKED:
            pieces, indices, moved = zip(*self.sends, strict=True)
            distinct = dict(zip(map(id, indices), indices, strict=True))
            numbers = dict(zip(distinct, range(len(distinct)), strict=True))
            state["sends"] = (Ranges([pieces, [numbers[id(index)] for index in indices], moved]), [*distinct.values()])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, takes=dict.fromkeys(state["takes"]), gives=list(state["gives"]))
        if isinstance(state["sends"], tuple):
            table, indices = state["sends"]
            pieces, numbers, moved = table.array().reshape(3, -1).tolist()
            self.sends = list(zip(pieces, map(indices.__getitem__, numbers), moved, strict=True))


class Piece(NamedTuple):
    locale: int
    shape: Shape
    dtype: DType
    nbytes: int


class Result(NamedTuple):
    """The pieces of one output, in the C order of their chunk indices."""

    edges: tuple[Edges, ...]
    pieces: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """The tasks of one computation. Each locale may run its own in the order given: none waits for a later one."""

    locales: int
    programs: list[Program]
    tasks: list[Task]
    pieces: list[Piece]
    given: dict[int, tuple[int, ChunkIndex]]  # pieces that the runner supplies: a chunk of the value in a slot
    results: list[Result]
    is_threaded: bool  # whether some stage is shared among a locale's threads
    gathers: list[str]  # the ops that need a chunked axis whole

    @cached_property
    def argument_slots(self) -> set[int]:
        return {slot for program in self.programs for slot, _ in program.arguments}

    @cached_property
    def given_slots(self) -> list[int]:
        return list(dict.fromkeys(slot for slot, _ in self.given.values()))

    @cached_property
    def collectives(self) -> list[Collective]:
        return list(dict.fromkeys(task.collective for task in self.tasks if task.collective))

    @cached_property
    def demand(self) -> Demand:
        return max(program.demand for program in self.programs)

    @cached_property
    def readers(self) -> Counter[int]:
        """How many tasks take each piece. A result counts as one that never finishes."""
        counts = Counter(piece for task in self.tasks for piece in task.takes)
        counts.update(piece for result in self.results for piece in result.pieces)
        return counts
