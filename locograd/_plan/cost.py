"""Predicts how many bytes a plan transfers, and how much memory it needs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from locograd._base.chunks import overlap, region_size
from locograd._base.ranges import Integers
from locograd._plan.data import Assembly, Operand, Plan, Task, Work
from locograd._plan.ranged import Gives, Points
from locograd._plan.schedule.geometry import distinct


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


class _Lifetimes:
    """When each piece is made and last read, as arrays: a plan may have millions."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Floats, because a plan that is refused for its size may be too large for 64 bits.
        self.nbytes = np.fromiter(map(attrgetter("nbytes"), plan.pieces), float, len(plan.pieces))
        self.locales = np.fromiter(map(attrgetter("locale"), plan.pieces), np.int64, len(plan.pieces))
        self.given = np.fromiter(plan.given, np.int64)
        self.lasting = np.fromiter(chain(plan.given, *(result.pieces for result in plan.results)), np.int64)
        self.takers, self.takes = _flattened([task.takes for task in plan.tasks])
        self.givers, self.gives = _flattened([task.gives for task in plan.tasks])
        self.made = _totals(self.givers, self.nbytes[self.gives], len(plan.tasks))

    def on_locales(self, pieces: Integers) -> list[int]:
        return _totals(self.locales[pieces], self.nbytes[pieces], self._plan.locales)

    def replay(self) -> Iterator[tuple[Task, int, list[int]]]:
        """Each task, the bytes that it gives, and those on each locale after that and before it frees anything."""
        tasks, never = self._plan.tasks, len(self._plan.tasks)
        last = np.full(len(self.nbytes), -1)
        last[self.gives] = self.givers
        np.maximum.at(last, self.takes, self.takers)
        last[self.lasting] = never
        taken, unread = last[self.takes] == self.takers, last[self.gives] == self.givers
        freed = _totals(self.takers[taken], self.nbytes[self.takes[taken]], never)
        dropped = _totals(self.givers[unread], self.nbytes[self.gives[unread]], never)
        held = self.on_locales(self.given)
        for task, made, of_takes, of_gives in zip(tasks, self.made, freed, dropped, strict=True):
            receiver = task.locale if task.destination is None else task.destination
            held[receiver] += made
            yield task, made, held
            held[task.locale] -= of_takes
            held[receiver] -= of_gives

    def taken(self) -> list[int]:
        """For each task, the bytes of all the inputs and of all the tasks' results that it takes anything from."""
        count = len(self.made)
        sources = np.arange(count, count + len(self.nbytes))
        sources[self.gives] = self.givers
        sizes = np.concatenate([np.array(self.made, float), self.nbytes])
        takers, sources = np.divmod(distinct(self.takers * len(sizes) + sources[self.takes]), len(sizes))
        return _totals(takers, sizes[sources], count)


_lifetimes = lru_cache(maxsize=1)(_Lifetimes)


def _flattened(groups: Sequence[Collection[int]]) -> tuple[Integers, Integers]:
    """The number of each member's group, and the member."""
    counts = np.fromiter(map(len, groups), np.int64)
    return np.arange(len(groups)).repeat(counts), np.fromiter(chain.from_iterable(groups), np.int64)


def _totals(groups: Integers, values: NDArray[np.float64], count: int) -> list[int]:
    return list(map(int, np.bincount(groups, values, count).tolist()))


def lasting_bytes(plan: Plan) -> int:
    """The most that any locale holds of the inputs and the results."""
    lifetimes = _lifetimes(plan)
    return max(lifetimes.on_locales(lifetimes.lasting))


@lru_cache(maxsize=64)
def peak_bytes(plan: Plan) -> int:
    """The most that any locale holds at once, its inputs and the results included."""
    peak = lasting_bytes(plan)
    for task, _, held in _lifetimes(plan).replay():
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
    lifetimes, found = _lifetimes(plan), []
    for (task, made, held), taken in zip(lifetimes.replay(), lifetimes.taken(), strict=True):
        earlier = held[task.locale] - (made if task.destination is None else 0)
        own = made + max((_scratch_bytes(plan, work, lifetimes.nbytes) for work in task.works), default=0)
        found.append(TaskMemory(task, earlier, taken, own))
    return found


def _scratch_bytes(plan: Plan, work: Work, nbytes: NDArray[np.float64]) -> int:
    """What one point needs beside its results: the chunks that it joins from pieces, and values in between."""
    if not work.points:
        return 0
    program = plan.programs[work.program]
    if isinstance(points := work.points, Points):
        joined = points.most_joined + sum(joined_bytes(item) for item in points.inputs if isinstance(item, Assembly))
    else:
        joined = max(sum(map(joined_bytes, assemblies)) for _, assemblies in points)
    listed, ranged = (work.gives.listed, work.gives.ranged) if isinstance(work.gives, Gives) else (work.gives, ())
    given = sum(plan.pieces[piece].nbytes for piece in listed.values())
    given += sum(int(nbytes[pieces.start : pieces.stop].sum()) for _, pieces, _ in ranged)
    results = 0 if program.tiling else given // len(work.points)
    return joined + max(program.working_bytes - results, 0)


def joined_bytes(assembly: Assembly) -> int:
    return prod(assembly.shape) * assembly.dtype.itemsize if len(assembly.parts) > 1 else 0
