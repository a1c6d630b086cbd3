"""Splits a plan into the parts that its locales need. A worker is sent only its own, whatever the cluster's size."""

from dataclasses import dataclass, field

from locograd._plan.data import Collective, Piece, Plan, Program, Task


@dataclass(eq=False)
class LocalPlan:
    """One locale's part of a plan. Programs, tasks and pieces keep the numbers that they have in the whole.

    `tasks` also has the transfers that come to it. The shares of a collective all have the number of the first.
    """

    locale: int
    results: list[list[int]]
    tasks: dict[int, Task] = field(default_factory=dict)
    programs: dict[int, Program] = field(default_factory=dict)
    pieces: dict[int, Piece] = field(default_factory=dict)  # those that are transferred to it


def local_plans(plan: Plan) -> list[LocalPlan]:
    parts = [LocalPlan(locale, [[] for _ in plan.results]) for locale in range(plan.locales)]
    first: dict[Collective, int] = {}
    for number, task in enumerate(plan.tasks):
        part = parts[task.locale]
        part.tasks[first.setdefault(task.collective, number) if task.collective else number] = task
        part.programs.update({work.program: plan.programs[work.program] for work in task.works})
        if task.destination is not None:
            parts[task.destination].tasks[number] = task
            parts[task.destination].pieces.update({piece: plan.pieces[piece] for piece in task.gives})
    for number, result in enumerate(plan.results):
        for piece in result.pieces:
            parts[plan.pieces[piece].locale].results[number].append(piece)
    return parts
