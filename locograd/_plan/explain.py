"""The summary of a plan that `lg.explain` returns."""

from collections import Counter
from dataclasses import dataclass

from dask.utils import format_bytes

from locograd._base.markup import card, facts, note, table
from locograd._plan.cost import bytes_moved, peak_bytes
from locograd._plan.data import Plan


def _counted(names: tuple[str, ...]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(names).items())


@dataclass(frozen=True)
class StageSummary:
    """One stage: its `ops` (a fused kernel's are joined with ``+``), how many `chunks`, and if they are `tiled`."""

    ops: tuple[str, ...]
    chunks: int
    tiled: bool

    @property
    def _listed(self) -> str:
        return _counted(self.ops) or "collect"


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a computation would run. Print it, or read its attributes.

    Attributes
    ----------
    stages : tuple
        Groups of ops that run chunk by chunk. Each has `ops`, `chunks` and `tiled`.
    locales, tasks : int
        How many there are.
    bytes_moved, peak_memory : int
        The bytes sent between locales, and the most that one locale holds.
    gathers, scans : tuple
        The names of the ops that need a chunked axis whole; the lengths of the long scans, which are not counted.
    collectives : tuple
        For each bucket of values that a group of locales exchanges, how: ``"all-reduce"``, ``"all-gather"``, ...
    """

    stages: tuple[StageSummary, ...]
    locales: int
    tasks: int
    bytes_moved: int
    peak_memory: int
    gathers: tuple[str, ...]
    scans: tuple[int, ...]
    collectives: tuple[str, ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"stages: {len(self.stages)}, tasks: {self.tasks}, locales: {self.locales}",
            f"moved between locales: {format_bytes(self.bytes_moved)}",
            f"peak memory of a locale: {format_bytes(self.peak_memory)}",
            *self._remarks(),
        ]
        for number, stage in enumerate(self.stages, 1):
            chunks = f"{stage.chunks} chunk{'s' * (stage.chunks != 1)}{', tiled' * stage.tiled}"
            lines.append(f"stage {number} ({chunks}): {stage._listed}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        figures = {
            "tasks": f"{self.tasks:,}",
            "locales": self.locales,
            "moved between locales": format_bytes(self.bytes_moved),
            "peak memory of a locale": format_bytes(self.peak_memory),
        }
        rows = [(i, f"{s.chunks:,}{', tiled' * s.tiled}", s._listed) for i, s in enumerate(self.stages, 1)]
        stages = table(rows, ("stage", "chunks", "ops"), numbers=(0, 1))
        return card("Plan", facts(figures.items()), *map(note, self._remarks()), stages)

    def _remarks(self) -> list[str]:
        return [
            *([f"collectives: {_counted(self.collectives)}"] if self.collectives else []),
            *(f"{name} gathers a chunked axis into one chunk" for name in self.gathers),
            *(f"not counted: a scan of {length} steps, which runs in blocks" for length in self.scans),
        ]


def explanation_of(plan: Plan, scans: list[int]) -> Explanation:
    chunks: Counter[int] = Counter()
    for work in (work for task in plan.tasks for work in task.works):
        chunks[work.program] += len(work.points)
    stages = tuple(
        StageSummary(
            tuple(item.name for item in program.prologue + program.body if item.name not in ("alias", "constant")),
            chunks[number],
            program.tiling is not None,
        )
        for number, program in enumerate(plan.programs)
    )
    kinds = tuple("+".join(dict.fromkeys(item.kind for item in bucket.operands)) for bucket in plan.collectives)
    figures = (plan.locales, len(plan.tasks), bytes_moved(plan), peak_bytes(plan))
    return Explanation(stages, *figures, tuple(plan.gathers), tuple(scans), kinds)
