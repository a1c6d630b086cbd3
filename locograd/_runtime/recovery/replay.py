"""Computes lost arrays again from the log, on the workers that remain. No code of the user's loop runs."""

import contextlib
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

from locograd._base.errors import GaveUp, LocaleLostError
from locograd._base.modes import call_then_undo, in_context_copy
from locograd._base.progress import ProgressIndicator
from locograd._graph.node import warn_user
from locograd._runtime.client.distributed_array import DistributedArray, StoreChange
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.scratch import Detached, Lease, LeaseName
from locograd._runtime.recovery.log import Entry, Value
from locograd._runtime.recovery.recipe import Compute, Numbers, Recipe
from locograd._runtime.recovery.recorder import recorder_of
from locograd._runtime.recovery.verify import Diverged, run_verified

IS_REPLAYING = ContextVar("is_replaying", default=False)
# By `time.time_ns`. A replay that would go further back raises instead, since the caller has a newer checkpoint.
EARLIEST_REPLAY = ContextVar("earliest_replay", default=0)


class _Gap(Exception):
    """The log cannot give some value. The message says why."""


class _Task(NamedTuple):
    """An entry to run again, with its parts as they were: a round may trim the entry meanwhile."""

    entry: Entry
    recipe: Recipe
    sources: dict[int, Value]  # those that are needed, by position, like `arguments`
    arguments: dict[int, Any]
    counts: tuple[int, int]  # of all the sources, and of all the arguments
    numbers: Numbers
    checksums: bytes | bytearray


class _Schedule(NamedTuple):
    tasks: list[_Task]  # in order
    at_hand: dict[Value, DistributedArray]


@in_context_copy
def restore(lost: Sequence[DistributedArray], session: Session, compute: Compute) -> None:
    """Gives the arrays their chunks again, or takes their lineage if that cannot be. A further loss only ends it."""
    IS_REPLAYING.set(True)
    with session.lock:
        recorder = recorder_of(session)
        locales = recorder.repair()
        with recorder.lock:
            live = {value: array for value, array in recorder.live().items() if not array.pending}
            lost = [dist_array for dist_array in lost if dist_array.lineage and not dist_array.is_alive()]
            schedule = _schedule_what_can_be(lost, live)
        if any(task.entry.steps and task.entry.started < EARLIEST_REPLAY.get() for task in schedule.tasks):
            raise GaveUp("a worker was lost, and the checkpoint is newer than any replica")
        _warn(schedule, locales)
        try:
            if (entry := _run(schedule, live, compute)) and entry.steps:
                recorder.diverged = max(recorder.diverged, entry.started)
        except GaveUp:
            raise
        except LocaleLostError:
            pass


def _schedule_what_can_be(lost: Sequence[DistributedArray], live: Mapping[Value, DistributedArray]) -> _Schedule:
    with contextlib.suppress(_Gap):
        return _schedule(lost, live)
    groups = defaultdict(list)
    for dist_array in lost:
        entry, _ = dist_array.lineage
        groups[entry if entry.steps else dist_array].append(dist_array)
    for group in groups.values():
        try:
            _schedule(group, live)
        except _Gap as gap:
            for dist_array in group:
                has_read = dist_array.lineage[0].has_read  # so its graph may no longer give the same values
                dist_array.lineage, dist_array.gap = None, StoreChange(gap.args[0]) if has_read else gap.args[0]
    return _schedule([dist_array for dist_array in lost if dist_array.lineage], live)


def _schedule(lost: Iterable[DistributedArray], live: Mapping[Value, DistributedArray]) -> _Schedule:
    """Walks back from `lost`, latest entry first, to the values that are still to be had."""
    held: dict[Entry, dict[int, DistributedArray]] = defaultdict(dict)
    for (entry, number), dist_array in live.items():
        held[entry][number] = dist_array
    schedule, needed, queue = _Schedule([], {}), defaultdict[Entry, set[int]](set), list[tuple[int, Entry]]()

    def need(entry: Entry, number: int) -> None:
        if entry not in needed:
            heapq.heappush(queue, (-entry.serial, entry))
        needed[entry].add(number)

    for dist_array in lost:
        need(*dist_array.lineage)
    while queue:
        _, entry = heapq.heappop(queue)
        found = {number: each for number in needed[entry] if (each := _at_hand(entry, number, held[entry]))}
        if len(found) < len(needed[entry]):
            if entry.steps:  # other workers round otherwise, so a step's results must all be old or all be new
                found = {}
                if not all(dist_array.is_alive() for dist_array in held[entry].values()):
                    needed[entry].update(held[entry])
            schedule.tasks.append(task := _task(entry, tuple(sorted(needed[entry] - found.keys()))))
            for source in task.sources.values():
                need(*source)
        schedule.at_hand.update({(entry, number): each for number, each in found.items()})
    schedule.tasks.reverse()
    return schedule


def _at_hand(entry: Entry, number: int, held: Mapping[int, DistributedArray]) -> DistributedArray | None:
    replica = entry.replicas.get(number)
    if replica and replica.arrays is not None:
        replica = replica.without_copies()  # or the log would keep what a replay sends to the workers
    options = held.get(number), entry.given and entry.given(), replica
    return next((each for each in options if each and not each.pending and each.is_alive()), None)


def _task(entry: Entry, numbers: Numbers) -> _Task:
    if entry.recipe is None:
        raise _Gap(entry.gap)
    needs = entry.recipe.needs(numbers)
    arguments = {at: entry.arguments[at] for at in needs.arguments}
    for at, argument in arguments.items():
        if isinstance(argument, ref):
            arguments[at] = argument()
            if arguments[at] is None:
                raise _Gap("it comes from a Dask array that is no longer held")
    sources, counts = {at: entry.sources[at] for at in needs.inputs}, (len(entry.sources), len(entry.arguments))
    return _Task(entry, entry.recipe, sources, arguments, counts, numbers, entry.checksums)


def _warn(schedule: _Schedule, locales: Sequence[Locale]) -> None:
    if steps := sum(task.entry.steps for task in schedule.tasks):
        warn_user(
            f"a worker was lost; replaying {steps} step{'s' * (steps > 1)} on {len(locales)} "
            f"locale{'s' * (len(locales) > 1)}"
        )


def _run(schedule: _Schedule, live: Mapping[Value, DistributedArray], compute: Compute) -> Entry | None:
    """Stops at the first entry that would give other values, and returns it."""
    tasks, values = schedule
    _hand_over({live[value]: equal for value, equal in values.items() if value in live and live[value] is not equal})
    readers = Counter(source for task in tasks for source in task.sources.values())
    leases: dict[LeaseName, Lease] = {}
    with ProgressIndicator("replaying", len(tasks), "step") as bar:
        for task in bar.over(tasks):
            inputs = [values[task.sources[at]] if at in task.sources else None for at in range(task.counts[0])]
            arguments, leases = _attach([task.arguments.get(at) for at in range(task.counts[1])], leases)
            run = partial(task.recipe.run, compute, inputs, arguments, task.numbers)
            try:
                results = run_verified(run, bytes(task.checksums), task.arguments.values())
            except Diverged as error:
                task.entry.forget(StoreChange(error))
                return task.entry
            made = {(task.entry, number): result for number, result in zip(task.numbers, results, strict=True)}
            held = {live[value]: result for value, result in made.items() if value in live}
            if not all(dist_array.is_alive() for dist_array in held):
                _hand_over(held)
            values.update({value: result for value, result in made.items() if readers[value]})
            for source in task.sources.values():
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
    return None


def _hand_over(equals: Mapping[DistributedArray, DistributedArray]) -> None:
    """All of them, even under Ctrl-C."""
    call_then_undo(partial(_become, equals), lambda: None)


def _become(equals: Mapping[DistributedArray, DistributedArray]) -> None:
    for dist_array, equal in equals.items():
        dist_array.become(equal)


def _attach(arguments: list[Any], leases: dict[LeaseName, Lease]) -> tuple[list[Any], dict[LeaseName, Lease]]:
    """The arguments as they were logged, and the leases that stand in for those which have ended since."""
    detached = [each for each in arguments if isinstance(each, Detached)]
    leases = {each.name: each.lease() or leases.get(each.name) or Lease() for each in detached} or leases
    return [each.attach(leases[each.name]) if isinstance(each, Detached) else each for each in arguments], leases
