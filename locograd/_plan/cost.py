"""Predicts how many bytes a plan transfers, and how much memory it needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from locograd._base.chunks import overlap, region_size
from locograd._plan.data import Assembly, Operand, Plan, Task, Work


def bytes_moved(plan: Plan) -> int:
    sent = sum(plan.pieces[new].nbytes for task in plan.tasks for _, _, new in task.sends)
    return sent + sum(_bytes_exchanged(operand) for collective in plan.collectives for operand in collective.operands)


def _bytes_exchanged(operand: Operand) -> int:
    """The least that must cross between locales."""
    shape, dtype, combine, before, after = operand
    if combine and after.axis is None:  # to one locale, and from there
        meet = not set(before.locales).isdisjoint(after.locales)
        return operand.nbytes * (len(before.locales) + len(after.locales) - 1 - meet)
    held = defaultdict(list)
    for region, locale in before.shards(shape):
        held[locale].append(region)
    wanted = after.shards(shape)
    needed = sum(region_size(region) for region, _ in wanted) * (len(before.locales) if combine else 1)
    at_hand = sum(region_size(overlap(own, region)) for region, locale in wanted for own in held[locale])
    return (needed - at_hand) * dtype.itemsize


def _in_transit(plan: Plan, task: Task) -> int:
    """What a share of a collective receives and passes on, beside its results: about as much as it takes or gives."""
    return max(sum(plan.pieces[piece].nbytes for piece in pieces) for pieces in (task.takes, task.gives))


def lasting_bytes(plan: Plan) -> int:
    """The most that any locale holds of the inputs and the results."""
    held: Counter[int] = Counter()
    for piece in (*plan.given, *(piece for result in plan.results for piece in result.pieces)):
        held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
    return max(held.values())


def _replay(plan: Plan) -> Iterator[tuple[Task, list[int]]]:
    """Each task, with the bytes on each locale once it has made its results and before it frees anything."""
    readers, held = plan.readers + Counter(list(plan.given)), [0] * plan.locales
    for piece in plan.given:
        held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
    for task in plan.tasks:
        for piece in task.gives:
            held[plan.pieces[piece].locale] += plan.pieces[piece].nbytes
        yield task, held
        readers.subtract(list(task.takes))
        for piece in [*task.takes, *task.gives]:
            if not readers[piece]:
                held[plan.pieces[piece].locale] -= plan.pieces[piece].nbytes


@lru_cache(maxsize=64)
def peak_bytes(plan: Plan) -> int:
    """The most that any locale holds at once, its inputs and the results included."""
    peak = lasting_bytes(plan)
    for task, held in _replay(plan):
        working = max((plan.programs[work.program].working_bytes for work in task.works), default=0)
        working += _in_transit(plan, task) if task.collective else 0
        peak = max(peak, held[task.locale] + working, held[task.destination or 0])
    return peak


class TaskMemory(NamedTuple):
    """The bytes on a task's locale as it runs in a task graph, where Dask holds or spills a task's results as one."""

    task: Task
    held: int  # of all earlier results that are still wanted
    taken: int  # of those that it takes anything from
    own: int  # that it allocates


@lru_cache(maxsize=8)
def task_memory(plan: Plan) -> list[TaskMemory]:
    source_of: dict[int, Task | int] = {piece: piece for piece in plan.given}
    sizes: dict[Task | int, int] = {piece: plan.pieces[piece].nbytes for piece in plan.given}
    found = []
    for task, held in _replay(plan):
        sizes[task] = sum(plan.pieces[piece].nbytes for piece in task.gives)
        source_of.update(dict.fromkeys(task.gives, task))
        earlier = held[task.locale] - (sizes[task] if task.destination is None else 0)
        taken = sum(sizes[source] for source in {source_of[piece] for piece in task.takes})
        own = sizes[task] + max((_scratch_bytes(plan, work) for work in task.works), default=0)
        found.append(TaskMemory(task, earlier, taken, own))
    return found


def _scratch_bytes(plan: Plan, work: Work) -> int:
    """What one point needs beside its results: the chunks that it joins from pieces, and values in between."""
    if not work.points:
        return 0
    program = plan.programs[work.program]
    joined = max(sum(map(joined_bytes, assemblies)) for _, assemblies in work.points)
    results = 0 if program.tiling else sum(plan.pieces[p].nbytes for p in work.gives.values()) // len(work.points)
    return joined + max(program.working_bytes - results, 0)


def joined_bytes(assembly: Assembly) -> int:
    return prod(assembly.shape) * assembly.dtype.itemsize if len(assembly.parts) > 1 else 0
