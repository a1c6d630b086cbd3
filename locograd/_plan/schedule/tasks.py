"""Turns placed stages into tasks, and adds a transfer wherever a task needs a piece that is on another locale.

Each locale adds up its partial sums (`_add_on_locale`). A collective then gives the total to those that need it
(`collectives`), or else the `Ledger` has the other locales' sums transferred to them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from math import prod

from locograd._base.chunks import Region, even_sizes, region_shape, region_size
from locograd._base.ranges import Integers, Ranges
from locograd._graph import Node
from locograd._plan.codegen.program import is_argument, program_for
from locograd._plan.data import Assembly, Plan, Program, Task, Work
from locograd._plan.grid import dims_of, region_at
from locograd._plan.key import PlanKey
from locograd._plan.partition.stage import Fetched, Stage, Use
from locograd._plan.ranged import Gives, Point, regions_in
from locograd._plan.schedule.collectives import Collectives
from locograd._plan.schedule.geometry import bounds_at, counts_of, indices_in, ravel
from locograd._plan.schedule.ledger import Exported, Ledger
from locograd._plan.schedule.order import Rank, in_running_order
from locograd._plan.schedule.place import Placement, edges_of_export
from locograd._plan.schedule.tables import tabulate

_Output = tuple[int, Region]  # an export, and a region of it
_Inputs = tuple[Collection[Point], list[int]]  # a work's points, and the pieces that they take
Partials = dict[_Output, list[int]]  # the pieces that are the terms of each

_LARGEST_TASK_RESULT = 128 << 20  # bytes that one task gives: Dask spills and moves them as one
_LARGEST_LOAD = 512 << 20  # bytes that one task reads from storage, and a retry reads again
_MOST_POINTS = 4096  # of a work: however small its chunks, each takes some memory once it is expanded
_FEWEST_RANGED = 32  # points on a locale, for which tables are quicker than one point at a time
_FEWEST_RANGED_IN_WORK = 4
_TASKS_IN_LONG_STAGE = 16  # of each locale, unless each would then read and compute less than these bytes
_SHORT_LOAD, _SHORT_WORK = 128 << 20, 1 << 30
_TERMS_AT_ONCE = 4  # partial results that wait to be added up, where tasks do not hand them on
_SMALLEST_PER_THREAD = 1 << 20  # bytes that are worth a thread of their own
_LEFT_OUT_OF_NAMES = ("alias", "broadcast", "cast", "constant", "rechunk", "reshape", "transpose")


def schedule(stages: Sequence[Stage], placed: dict[Stage, Placement], outputs: Sequence[Node], key: PlanKey) -> Plan:
    # With halos along three axes, a task reads from up to 18 others, whose results Dask holds whole.
    in_blocks = any(_halo_axes(item) > 2 for stage in stages for item in stage.fetched)
    scheduler = _Scheduler(key, set(outputs), _levels_of(stages), key.machine.budget // (3 if in_blocks else 1))
    for stage in stages:
        scheduler.add(stage, placed[stage])
    ledger = scheduler.ledger
    made = {export.node: value for (_, export), value in ledger.made.items()}
    results = [made[node].result() for node in outputs]
    tasks = in_running_order(
        scheduler.ranks, ledger.transfers, scheduler.collectives.buckets(), ledger.pieces, key.machine.budget // 8
    )
    gathers = sorted({use.node.op.name for stage in stages for use in stage.operands if use.gathers})
    return Plan(
        len(key.machine.names),
        scheduler.programs,
        tasks,
        ledger.pieces,
        ledger.given,
        results,
        scheduler.is_threaded,
        gathers,
    )


def _levels_of(stages: Sequence[Stage]) -> dict[Stage | None, int]:
    """How many exchanges come before each stage. Deferred results count as ready with the last, to share buckets."""
    levels: dict[Stage | None, int] = {None: 0}
    for _ in range(2):  # the first pass settles the stages that have such results
        last = max((levels.get(stage, 0) for stage in stages if stage.deferred), default=0)
        for stage in stages:
            waits = (
                last if item.stage and item.export in item.stage.deferred else levels[item.stage]
                for item in stage.fetched
            )
            levels[stage] = 1 + max(waits, default=0)
    return levels


class _Scheduler:
    def __init__(self, key: PlanKey, outputs: set[Node], levels: dict[Stage | None, int], budget: int) -> None:
        self.key, self.outputs, self._budget = key, outputs, budget
        self.programs: list[Program] = []
        self.is_threaded = False
        self.ranks: dict[Task, Rank] = {}
        self._result_limit = min(budget // 16, _LARGEST_TASK_RESULT)
        self.ledger = Ledger(key.machine, self._result_limit)
        self.collectives = Collectives(self.ledger.pieces)
        self._levels = levels
        self._open: dict[object, tuple[Task, float]] = {}  # tasks that can take more, with their load so far

    def add(self, stage: Stage, placement: Placement) -> None:
        for use in stage.exports:
            combine = use.node.form.signature.combine if use.node.form.is_partial else None
            self.ledger.made[stage, use] = Exported(edges_of_export(use), combine)
        if not placement:
            return
        program = program_for(stage, self.key)
        self.programs.append(program)
        load, work = self._loads_per_point(stage, program)
        is_long = sum(points.shape[1] for points in placement.values()) >= _FEWEST_RANGED * len(placement)
        is_ranged = is_long and bool(stage.grid.dims) and load * _FEWEST_RANGED_IN_WORK <= 1
        if self.key.collectives and len(self.key.machine.names) > 1:
            self._add_collectives(stage, program, placement, is_ranged)
        for locale, points in placement.items():
            self._add_on_locale(stage, points, locale, load, work, is_ranged)

    def _add_collectives(self, stage: Stage, program: Program, placement: Placement, is_ranged: bool) -> None:
        points = {locale: indices_in(own[:, :1] if is_ranged else own) for locale, own in placement.items()}
        for item in stage.fetched:
            if is_argument(item) or (is_ranged and dims_of(item.view)):
                continue
            if not item.stage.grid.is_replicated if item.stage else item.node.payload.arrangement.homes:
                held = partial(self.ledger.pieces_at, item, locale=0)
                self.collectives.add(item, self.ledger.edges_of(item), held, stage.grid, points)
        self.collectives.note_order(stage, program, self._levels[stage])

    def _add_on_locale(self, stage: Stage, points: Integers, locale: int, load: float, work: int, ranged: bool) -> None:
        """Each thread gets a series of tasks that pass their partial results on; a last task adds up the threads'."""
        program, level = self.programs[-1], self._levels[stage]
        threads = min(self.key.machine.threads, max(1, work * points.shape[1] // _SMALLEST_PER_THREAD))
        per_task = max(1, int(1 / max(load, 1 / _MOST_POINTS)))
        by_thread = [_split_evenly(own, -(-own.shape[1] // per_task)) for own in _split_evenly(points, threads)]
        works = (self._ranged if ranged else self._listed)(stage, [own for each in by_thread for own in each], locale)
        self.is_threaded |= len(by_thread) > 1
        alone = len(by_thread) == len(by_thread[0]) == 1
        ends = stage.reduces or any(use.node in self.outputs for use in stage.exports)

        # A chunk that a later stage asks for out of turn, as a periodic halo does, must not wait for a whole series.
        in_series = all(use.node.form.is_partial or use.node in self.outputs for use in stage.exports)

        def add_up(terms: Partials, progress: float) -> None:
            if several := {result: pieces for result, pieces in terms.items() if len(pieces) > 1}:
                task = self._task(program, locale, Rank(stage.phase, progress, level, stage.reduces), 0, False)
                self._add_work(task, [], (), self._gives(task, stage, several), several)
                terms.update(several)

        partials: Partials = {}
        for groups in by_thread:
            of_thread: Partials = {}
            for i, group in enumerate(groups):
                rank, fresh = Rank(stage.phase, i / len(groups), level, ends), of_thread if in_series else {}
                task, (own, takes) = self._task(program, locale, rank, load * group.shape[1], alone), next(works)
                gives = self._ranged_gives(task, stage, group) if ranged else self._listed_gives(task, stage, own)
                self._add_work(task, own, takes, gives, fresh)
                if not in_series:
                    _extend(of_thread, fresh)
                    if (i + 1) % _TERMS_AT_ONCE == 0:
                        add_up(of_thread, rank.progress)
            _extend(partials, of_thread)
        add_up(partials, 1)
        for (export, region), pieces in partials.items():
            self.ledger.made[stage, stage.exports[export]].pieces[region] += pieces

    def _loads_per_point(self, stage: Stage, program: Program) -> tuple[float, int]:
        """The share of one task's limits that a point takes, and the bytes that it touches."""

        def share(values: Sequence[Use | Fetched]) -> int:
            chunked = [value for value in values if len(dims_of(value.view)) == len(stage.grid.dims)]
            return sum(value.node.spec.nbytes for value in chunked) // stage.grid.points

        def shared(values: Sequence[Use | Fetched]) -> int:
            """Of the large values whose chunks several points have in common. The next may yet need another."""
            return sum(
                value.node.spec.nbytes // prod(len(stage.grid.dims[dim]) - 1 for dim in dims)
                for value in values
                if 0 < len(dims := dims_of(value.view)) < len(stage.grid.dims)
                and value.node.spec.nbytes > self.key.machine.budget // 2
            )

        given = share([use for use in stage.exports if not use.node.form.is_partial]) + shared(list(stage.exports))
        taken = share(list(stage.fetched))
        loaded = share([use for use in stage.operands if use.node.op.reads_storage])
        load = max(given / self._result_limit, loaded / _LARGEST_LOAD)
        load = max(load, (taken + shared(list(stage.fetched))) / (self._budget // 8))
        computed = share(list(stage.operands))
        if not self.key.repeated:  # a lost worker costs the task that it was running
            fraction = _TASKS_IN_LONG_STAGE * len(self.key.machine.names) / stage.grid.points
            load = max(load, min(fraction, max(loaded / _SHORT_LOAD, computed / _SHORT_WORK)))
        return load, computed + taken

    def _task(self, program: Program, locale: int, rank: Rank, load: float, may_share: bool) -> Task:
        """A new task; or, for a stage that needs only one here, an existing one that is not full and waits as long."""
        place = (rank.phase, rank.level, locale)
        if may_share and place in self._open and self._open[place][1] + load <= 1:
            task, so_far = self._open[place]
            self.ranks[task] = rank._replace(ends=rank.ends or self.ranks[task].ends)
        else:
            task, so_far = Task(locale, _name(program)), 0
            self.ranks[task] = rank
        if may_share:
            self._open[place] = (task, so_far + load)
        return task

    def _listed(self, stage: Stage, works: Sequence[Integers], locale: int) -> Iterator[_Inputs]:
        """Each point of each of `works` with its assemblies, and the pieces that those take."""
        fetched = [item for item in stage.fetched if not is_argument(item)]
        for work in works:
            assemblies: dict[tuple[int, Region], Assembly] = {}  # points that fetch the same share one object
            points = []
            for spot in map(stage.grid.spot, indices_in(work)):
                wanted = [(i, region_at(item.view, spot)) for i, item in enumerate(fetched)]
                for i, region in wanted:
                    if (i, region) not in assemblies:
                        assemblies[i, region] = self._assembly(fetched[i], region, locale)
                points.append((spot, tuple(assemblies[item] for item in wanted)))
            yield points, [part.piece for assembly in assemblies.values() for part in assembly.parts]

    def _ranged(self, stage: Stage, works: Sequence[Integers], locale: int) -> Iterator[_Inputs]:
        """Like `_listed`, as ranges."""
        inputs = {
            item: None if dims_of(item.view) else self._assembly(item, region_at(item.view, ()), locale)
            for item in stage.fetched
            if not is_argument(item)
        }
        return tabulate(self.ledger, stage.grid, inputs, works, locale, self.key.repeated)

    def _assembly(self, fetched: Fetched, region: Region, locale: int) -> Assembly:
        if not region_size(region):
            return Assembly(region_shape(region), fetched.node.dtype, ())
        return self.collectives.assembly(fetched, region, locale) or self.ledger.assembly(fetched, region, locale)

    def _listed_gives(self, task: Task, stage: Stage, points: Collection[Point]) -> dict[_Output, int]:
        exports = self.programs[-1].exports
        outputs = {(i, region_at(export.view, spot)): None for spot, _ in points for i, export in enumerate(exports)}
        return self._gives(task, stage, outputs)

    def _ranged_gives(self, task: Task, stage: Stage, points: Integers) -> Gives:
        """An export has a range of pieces, one for each point, unless several points make one chunk of it."""
        outputs: dict[_Output, None] = {}
        ranged = []
        for i, export in enumerate(self.programs[-1].exports):
            dims = dims_of(export.view)
            bounds = bounds_at(export.view, stage.grid, points if dims else points[:, :1])
            if export.combine or len(dims) < len(stage.grid.dims):
                outputs.update({(i, region): None for region in dict.fromkeys(regions_in(bounds))})
                continue
            pieces, made = self.ledger.new_pieces(bounds, export.dtype, task), self.ledger.made[stage, stage.exports[i]]
            axes = [extent.dim for extent in export.view if extent.dim is not None]
            made.ranges.append((ravel(points[axes], counts_of([stage.grid.dims[dim] for dim in axes])), pieces))
            ranged.append((i, pieces, Ranges(bounds)))
        return Gives(self._gives(task, stage, outputs), ranged, self.key.repeated)

    def _gives(self, task: Task, stage: Stage, outputs: Collection[_Output]) -> dict[_Output, int]:
        exports, gives = self.programs[-1].exports, {}
        for i, region in outputs:
            piece = gives[i, region] = self.ledger.new_piece(task.locale, region_shape(region), exports[i].dtype, task)
            if not exports[i].combine:
                self.ledger.made[stage, stage.exports[i]].pieces[region].append(piece)
        return gives

    def _add_work(
        self,
        task: Task,
        points: Collection[Point],
        takes: Collection[int],
        gives: Mapping[_Output, int],
        partials: Partials,
    ) -> None:
        """The work adds its partial results to those in `partials`, and then they take their place."""
        exports, carried = self.programs[-1].exports, []
        for (i, region), piece in (gives.listed if isinstance(gives, Gives) else gives).items():
            if exports[i].combine:
                carried += [(i, region, earlier) for earlier in partials.get((i, region), ())]
                partials[i, region] = [piece]
        task.works.append(Work(len(self.programs) - 1, points, carried, gives))
        task.takes.update(dict.fromkeys([*takes, *(piece for _, _, piece in carried)]))


def _halo_axes(item: Fetched) -> int:
    return sum(extent.window is not None and extent.dim is not None for extent in item.view)


def _extend(partials: Partials, more: Partials) -> None:
    for result, pieces in more.items():
        partials.setdefault(result, []).extend(pieces)


def _split_evenly(points: Integers, parts: int) -> list[Integers]:
    if parts == 1:
        return [points]
    return [points[:, a:b] for a, b in pairwise(accumulate(even_sizes(points.shape[1], parts), initial=0))]


def _name(program: Program) -> str:
    """For Dask's dashboard: the op that it starts with, and the two that it ends with."""
    calls = (*program.prologue, *program.body)
    names = [name for call in calls for name in call.name.split("+") if name not in _LEFT_OUT_OF_NAMES]
    return "_".join(dict.fromkeys(names[:1] + names[-2:])) or "collect"
