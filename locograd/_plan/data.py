"""A plan, as the plain data that runners execute. Arrays that pass between tasks are numbered pieces."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from locograd._base.chunks import ChunkIndex, Edges, Region, Shape
from locograd._base.dtypes import DType
from locograd._plan.grid import Spot, View


class Instruction(NamedTuple):
    """``outputs = call(xp, [place,] *inputs)`` on registers. A call with several outputs gives a tuple."""

    name: str
    call: Callable[..., Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    views: tuple[View, ...] | None  # of the output and the inputs, if the call takes a place
    origin: int
    frees: tuple[int, ...] = ()


class Export(NamedTuple):
    register: int
    view: View
    dtype: DType
    combine: str | None


class Tiling(NamedTuple):
    """Runs a program's body on `step` of the `units` parts of dimension `dim` at a time."""

    dim: int
    units: int
    step: int
    sliced: tuple[tuple[int, View], ...]  # registers filled before the body, of which a tile sees a part


class Demand(NamedTuple):
    """The memory that one point needs at least, and the op and chunk that are most to blame."""

    nbytes: int
    op: str
    origin: int
    chunk: Shape
    splittable: tuple[bool, ...]


@dataclass(frozen=True)
class Program:
    """What a stage does at one point. Its first registers hold what it fetches, then its arguments."""

    registers: int
    arguments: tuple[tuple[int, View], ...]  # slots
    prologue: tuple[Instruction, ...]
    body: tuple[Instruction, ...]
    exports: tuple[Export, ...]
    tiling: Tiling | None
    working_bytes: int
    demand: Demand
    patched: frozenset[int] = frozenset()  # fetched with a halo for kernels alone, which need not see it joined


class Part(NamedTuple):
    """``result[target] = piece[source]``, or, if `combine` is named, that function of the two."""

    piece: int
    source: tuple[Any, ...]
    target: tuple[Any, ...]
    combine: str | None


class Assembly(NamedTuple):
    shape: Shape
    dtype: DType
    parts: tuple[Part, ...]


class Work(NamedTuple):
    """One program run at some points. Results are keyed by export and region; `carried` ones are added to."""

    program: int
    points: list[tuple[Spot, tuple[Assembly, ...]]]
    carried: list[tuple[int, Region, int]]
    gives: dict[tuple[int, Region], int]


@dataclass(eq=False)
class Task:
    """Work on one locale; or, if it has a `destination`, a parcel: parts of pieces that go there."""

    locale: int
    name: str
    works: list[Work] = field(default_factory=list)
    destination: int | None = None
    sends: list[tuple[int, tuple[Any, ...], int]] = field(default_factory=list)  # piece, index, new piece
    takes: dict[int, None] = field(default_factory=dict)
    gives: list[int] = field(default_factory=list)


class Piece(NamedTuple):
    locale: int
    shape: Shape
    dtype: DType
    nbytes: int


class Result(NamedTuple):
    """The pieces of an output, in the C order of their cells."""

    edges: tuple[Edges, ...]
    pieces: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Each locale may run its tasks in the order given: no task waits for a later one."""

    locales: int
    programs: list[Program]
    tasks: list[Task]
    pieces: list[Piece]
    given: dict[int, tuple[int, ChunkIndex]]  # pieces that the runner supplies: a cell of the value in a slot
    results: list[Result]
    is_threaded: bool  # whether some stage is shared among a locale's threads
    gathers: list[str]  # the ops that need a cut axis whole

    @cached_property
    def argument_slots(self) -> set[int]:
        return {slot for program in self.programs for slot, _ in program.arguments}

    @cached_property
    def given_slots(self) -> list[int]:
        return list(dict.fromkeys(slot for slot, _ in self.given.values()))

    @cached_property
    def demand(self) -> Demand:
        return max(program.demand for program in self.programs)

    @cached_property
    def readers(self) -> Counter[int]:
        """How many tasks take each piece. A result counts as one that never finishes."""
        counts = Counter(piece for task in self.tasks for piece in task.takes)
        counts.update(piece for result in self.results for piece in result.pieces)
        return counts
