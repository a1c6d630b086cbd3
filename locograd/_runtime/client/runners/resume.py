"""How a task graph goes on after it has lost a worker: which tasks remain, where they run, and what is copied for it.

The plan stays as it is, so the result is the same bit for bit.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from locograd._base.errors import GaveUp
from locograd._ops.movement.shuffle import Send, ShuffleOp
from locograd._plan.data import Plan, Task
from locograd._runtime.client.job import Job
from locograd._runtime.common.locales import Locale

_MOST_REPLICAS = 16  # that one locale makes in a computation
_FEWEST_TASKS = 4  # of a locale that makes any
_TASKS_OF_STREAM = 8
_LEAST_WORK = 64 << 20  # bytes of chunks that it goes through from one to the next
_WORK_PER_BYTE = 32  # and for each byte of the replica
_REPLICAS_IN_BUDGET = 32
_MOST_LOSSES = 4  # work that loses so many workers in a row, and gets no further, is probably what kills them


def is_long_stream(job: Job) -> bool:
    """Whether it reads so much that it should run as a task graph, which can resume, whatever its other inputs."""
    if not any(form.op.reads_storage for form, *_ in job.key.structure.entries):
        return False
    works = _work_by_locale(job.plan, job.plan.tasks).values()
    return any(len(own) >= _TASKS_OF_STREAM and sum(own.values()) >= _TASKS_OF_STREAM * _LEAST_WORK for own in works)


def shuffles_of(plan: Plan, task: Task) -> tuple[set[int], set[int]]:
    """The numbers of the shuffles whose fragments `task` writes, and of those that it reads."""
    programs = [plan.programs[work.program] for work in task.works]
    owners = [getattr(each.call, "__self__", None) for program in programs for each in program.prologue + program.body]
    read = {shuffle.number for op in owners if isinstance(op, ShuffleOp) for shuffle in op.reads}
    return {op.number for op in owners if isinstance(op, Send)}, read


def remaining_tasks(plan: Plan, finished: Collection[int], displaced: Collection[Task] = ()) -> list[Task]:
    """The tasks that the results need, given the `finished` pieces. Those `displaced` have lost their fragments."""
    wanted = set(chain.from_iterable(result.pieces for result in plan.results))
    missing, tasks = {piece for piece in wanted if piece not in finished}, []
    to_be_read: set[int] = set()
    for task in reversed(plan.tasks):
        written, read = shuffles_of(plan, task) if displaced else (set(), set())
        if not missing.isdisjoint(task.gives) or (task in displaced and written & to_be_read):
            tasks.append(task)
            to_be_read |= read
            missing.update(piece for piece in task.takes if piece not in finished)
    return tasks[::-1]


def replace_lost(locales: Sequence[Locale], live: Sequence[Locale]) -> list[Locale]:
    """A plan's locales, with a worker that it does not use yet for each that is lost, by preference its namesake."""
    used, alive = {locale.address for locale in locales}, {locale.address for locale in live}
    spare, replaced = [locale for locale in live if locale.address not in used], list(locales)
    for same_name in (True, False):
        for number, locale in enumerate(replaced):
            fitting = [other for other in spare if other.name == locale.name or not same_name]
            if fitting and locale.address not in alive:
                replaced[number] = fitting[0]
                spare = [other for other in spare if other is not fitting[0]]
    return replaced


def place_tasks(tasks: Sequence[Task], locales: Sequence[Locale], live: Sequence[Locale]) -> dict[Task, Locale]:
    """A lost locale's tasks are shared out in stretches, so that the others are delayed alike and little data moves."""
    alive, places = {locale.address for locale in live}, {task: locales[task.locale] for task in tasks}
    orphans = defaultdict(list)
    for task, locale in places.items():
        if locale.address not in alive:
            orphans[task.locale].append(task)
    for turn, own in enumerate(orphans.values()):
        for number, task in enumerate(own):
            places[task] = live[(turn + number * len(live) // len(own)) % len(live)]
    return places


def replica_points(plan: Plan, tasks: Sequence[Task], budget: int) -> dict[Task, list[Task]]:
    """After which tasks a locale is to copy results to another worker, and of which tasks.

    They are those that are small and still needed, such as a running sum. Anything else is computed again.
    """
    own = _work_by_locale(plan, tasks)
    long = [works for works in own.values() if len(works) >= _FEWEST_TASKS and sum(works.values()) >= 2 * _LEAST_WORK]
    if not long:
        return {}
    position, needed_until = {task: number for number, task in enumerate(tasks)}, _last_uses(plan, tasks)
    points = {}
    for works in long:
        left = sum(works.values())
        interval, done = max(left // _MOST_REPLICAS, _LEAST_WORK), 0
        limit = min(interval // _WORK_PER_BYTE, budget // _REPLICAS_IN_BUDGET)
        sizes: dict[Task, int] = {}
        for task, work in works.items():
            sizes[task] = sum(plan.pieces[piece].nbytes for piece in task.gives)
            done, left = done + work, left - work
            if done >= interval and left:
                room, needed = limit, [each for each in sizes if needed_until[each] > position[task]]
                small = [each for each in sorted(needed, key=sizes.__getitem__) if (room := room - sizes[each]) >= 0]
                sizes, done = {each: sizes[each] for each in small}, 0
                if small:
                    points[task] = small
    return points


def _work_by_locale(plan: Plan, tasks: Sequence[Task]) -> dict[int, dict[Task, int]]:
    """The bytes that each task goes through, if it computes."""
    own: dict[int, dict[Task, int]] = defaultdict(dict)
    for task in tasks:
        if task.works:
            work = sum(len(work.points) * plan.programs[work.program].demand.nbytes for work in task.works)
            own[task.locale][task] = work
    return own


def _last_uses(plan: Plan, tasks: Sequence[Task]) -> dict[Task, int]:
    """For each task, the position of the last one that computes with its results. The plan's results come after all."""
    last_use = dict.fromkeys(chain.from_iterable(result.pieces for result in plan.results), len(tasks))
    found = {}
    for number, task in reversed(list(enumerate(tasks))):
        found[task] = max((last_use.get(piece, number) for piece in task.gives), default=number)
        for piece in task.takes:
            last_use[piece] = max(last_use.get(piece, 0), number if task.works else found[task])
    return found


def replica_holder(source: Locale, live: Sequence[Locale]) -> Locale | None:
    """The next worker after `source`, on another host if there is one."""
    after = [locale.address for locale in live].index(source.address) + 1
    others = [*live[after:], *live[: after - 1]]
    return min(others, key=lambda locale: locale.host == source.host, default=None)


class LossCount:
    """Stops a computation that kills each worker that it moves to. One that gets further may outlast any number."""

    def __init__(self) -> None:
        self._fewest: dict[int, int] = {}  # tasks that each of the plan's locales had left
        self._losses: Counter[int] = Counter()

    def add(
        self, remaining: Sequence[Task], places: Mapping[Task, Locale], lost: Collection[str], cause: BaseException
    ) -> None:
        """A loss counts against each locale whose next task was on a `lost` worker, in these `places`."""
        left = Counter(task.locale for task in remaining)
        for locale, task in {task.locale: task for task in reversed(remaining)}.items():
            if task in places and places[task].address not in lost:
                continue
            if left[locale] < self._fewest.get(locale, len(remaining) + 1):
                self._fewest[locale], self._losses[locale] = left[locale], 0
            self._losses[locale] += 1
            if self._losses[locale] >= _MOST_LOSSES:
                raise GaveUp.after(_MOST_LOSSES, cause) from None
