"""Turns placed stages into tasks, and adds a transfer wherever a task needs a piece that is on another locale.

Each locale adds up its partial sums (`_add_on_locale`). A collective then gives the total to those that need it
(`collectives`), or else `_assembly` has `_transfer` bring them the other locales' sums.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from math import prod

from locograd._base.chunks import (
    ChunkIndex,
    Edges,
    Region,
    chunk_indices,
    chunks_touching,
    even_sizes,
    overlap,
    region_of,
    region_shape,
    region_size,
    region_slices,
)
from locograd._base.dtypes import DType
from locograd._graph import Node
from locograd._plan.codegen.program import is_argument, program_for
from locograd._plan.data import Assembly, Part, Piece, Plan, Program, Result, Task, Work
from locograd._plan.grid import dims_of, region_at
from locograd._plan.key import PlanKey
from locograd._plan.partition.stage import Fetched, Stage, Use
from locograd._plan.schedule.collectives import Collectives
from locograd._plan.schedule.order import Rank, in_running_order
from locograd._plan.schedule.place import Placement, edges_of_export

Partials = dict[tuple[int, Region], list[int]]  # the pieces that are terms of each region of each export

_LARGEST_TASK_RESULT = 128 << 20  # bytes that one task gives: Dask spills and moves them as one
_LARGEST_LOAD = 512 << 20  # bytes that one task reads from storage, and a retry reads again
_TERMS_AT_ONCE = 4  # partial results that wait to be added up, where tasks do not hand them on
_SMALLEST_PER_THREAD = 1 << 20  # bytes that are worth a thread of their own
_LEFT_OUT_OF_NAMES = ("alias", "broadcast", "cast", "constant", "rechunk", "reshape", "transpose")


def schedule(stages: Sequence[Stage], placed: dict[Stage, Placement], outputs: Sequence[Node], key: PlanKey) -> Plan:
    scheduler = _Scheduler(key, set(outputs))
    for stage in stages:
        scheduler.add(stage, placed[stage])
    made = {export.node: value for (_, export), value in scheduler.made.items()}
    results = [made[node].result() for node in outputs]
    tasks = in_running_order(
        scheduler.ranks, scheduler.transfers, scheduler.collectives.buckets(), scheduler.pieces, key.machine.budget // 8
    )
    gathers = sorted({use.node.op.name for stage in stages for use in stage.operands if use.gathers})
    return Plan(
        len(key.machine.names),
        scheduler.programs,
        tasks,
        scheduler.pieces,
        scheduler.given,
        results,
        scheduler.is_threaded,
        gathers,
    )


@dataclass
class _Exported:
    """The pieces of an exported value. A region has several if they are partial results, or copies."""

    edges: tuple[Edges, ...]
    combine: str | None
    pieces: dict[Region, list[int]] = field(default_factory=lambda: defaultdict(list))

    def result(self) -> Result:
        regions = (region_of(self.edges, index) for index in chunk_indices(self.edges))
        return Result(self.edges, tuple(self.pieces[region][0] for region in regions))


class _Scheduler:
    def __init__(self, key: PlanKey, outputs: set[Node]) -> None:
        self.key, self.outputs = key, outputs
        self.programs: list[Program] = []
        self.pieces: list[Piece] = []
        self.given: dict[int, tuple[int, ChunkIndex]] = {}
        self.made: dict[tuple[Stage | None, Use], _Exported] = {}
        self.is_threaded = False
        self.ranks: dict[Task, Rank] = {}
        self.transfers: dict[Task | None, list[Task]] = defaultdict(list)  # by the task that they follow
        self.collectives = Collectives(self.pieces)
        self._result_limit = min(key.machine.budget // 16, _LARGEST_TASK_RESULT)
        self._levels: dict[Stage | None, int] = {}
        self._producer: dict[int, Task] = {}
        self._given_pieces: dict[tuple[int, ChunkIndex, int], int] = {}
        self._homes: dict[int, dict[ChunkIndex, int]] = {}
        self._transferred: dict[tuple[int, Region, int], int] = {}
        self._open: dict[object, tuple[Task, float]] = {}  # tasks that can take more, with their load so far

    def add(self, stage: Stage, placement: Placement) -> None:
        if not placement:
            return
        program = program_for(stage, self.key)
        self.programs.append(program)
        level = 1 + max((self._levels.get(item.stage, 0) for item in stage.fetched), default=0)
        self._levels[stage] = level
        for use, export in zip(stage.exports, program.exports, strict=True):
            self.made[stage, use] = _Exported(edges_of_export(use), export.combine)
        points: dict[int, list[ChunkIndex]] = defaultdict(list)
        for point, locales in placement.items():
            for locale in locales:
                points[locale].append(point)
        if self.key.collectives and len(self.key.machine.names) > 1:
            self._add_collectives(stage, program, points)
        load, work = self._loads_per_point(stage, program)
        for locale in sorted(points):
            self._add_on_locale(stage, program, points[locale], locale, level, load, work)

    def _add_collectives(self, stage: Stage, program: Program, points: dict[int, list[ChunkIndex]]) -> None:
        for item in stage.fetched:
            if item.export and item.stage and not item.stage.grid.is_replicated:
                edges = self.made[item.stage, item.export].edges
            elif not item.export and not is_argument(item) and item.node.payload.arrangement.homes:
                edges = item.node.payload.arrangement.edges
            else:
                continue
            self.collectives.add(item, edges, partial(self._held, item, edges), stage.grid, points)
        self.collectives.note_order(stage, program, self._levels[stage])

    def _held(self, fetched: Fetched, edges: tuple[Edges, ...], index: ChunkIndex) -> list[int]:
        region = region_of(edges, index)
        if fetched.export:
            return self.made[fetched.stage, fetched.export].pieces[region]
        return [self._given(fetched.node, index, region, 0)]

    def _add_on_locale(
        self, stage: Stage, program: Program, points: list[ChunkIndex], locale: int, level: int, load: float, work: int
    ) -> None:
        """Each thread gets a series of tasks that pass their partial results on; a last task adds up the threads'."""
        threads = min(self.key.machine.threads, max(1, work * len(points) // _SMALLEST_PER_THREAD))
        per_task = max(1, int(1 / max(load, 1e-9)))
        by_thread = [_split_evenly(own, -(-len(own) // per_task)) for own in _split_evenly(points, threads)]
        self.is_threaded |= len(by_thread) > 1
        alone = len(by_thread) == len(by_thread[0]) == 1
        ends = stage.reduces or any(use.node in self.outputs for use in stage.exports)

        # A chunk that a later stage asks for out of turn, as a periodic halo does, must not wait for a whole series.
        in_series = all(use.node.form.is_partial or use.node in self.outputs for use in stage.exports)

        def add_up(terms: Partials, progress: float) -> None:
            if several := {result: pieces for result, pieces in terms.items() if len(pieces) > 1}:
                task = self._task(program, locale, Rank(stage.phase, progress, level, stage.reduces), 0, False)
                self._work(task, stage, [], several)
                terms.update(several)

        partials: Partials = {}
        for groups in by_thread:
            of_thread: Partials = {}
            for i, group in enumerate(groups):
                rank, fresh = Rank(stage.phase, i / len(groups), level, ends), of_thread if in_series else {}
                self._work(self._task(program, locale, rank, load * len(group), alone), stage, group, fresh)
                if not in_series:
                    _extend(of_thread, fresh)
                    if (i + 1) % _TERMS_AT_ONCE == 0:
                        add_up(of_thread, rank.progress)
            _extend(partials, of_thread)
        add_up(partials, 1)
        for (export, region), pieces in partials.items():
            self.made[stage, stage.exports[export]].pieces[region] += pieces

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
        load = max(load, (taken + shared(list(stage.fetched))) / (self.key.machine.budget // 8))
        return load, share(list(stage.operands)) + taken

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

    def _work(self, task: Task, stage: Stage, points: list[ChunkIndex], partials: Partials) -> None:
        exports = self.programs[-1].exports
        work = Work(len(self.programs) - 1, [], [], {})
        assemblies: dict[tuple[int, Region], Assembly] = {}  # points that fetch the same share one object
        fetched = [item for item in stage.fetched if not is_argument(item)]
        results = dict.fromkeys(() if points else partials)
        for point in points:
            spot = stage.grid.spot(point)
            wanted = [(i, region_at(item.view, spot)) for i, item in enumerate(fetched)]
            for i, region in wanted:
                if (i, region) not in assemblies:
                    assemblies[i, region] = self._assembly(fetched[i], region, task.locale)
            work.points.append((spot, tuple(assemblies[item] for item in wanted)))
            results.update({(i, region_at(export.view, spot)): None for i, export in enumerate(exports)})

        for i, region in results:
            piece = work.gives[i, region] = self._piece(task.locale, region, exports[i].dtype, task)
            if exports[i].combine:
                work.carried.extend((i, region, earlier) for earlier in partials.get((i, region), ()))
                partials[i, region] = [piece]
            else:
                self.made[stage, stage.exports[i]].pieces[region].append(piece)
        task.works.append(work)
        task.takes.update({part.piece: None for assembly in assemblies.values() for part in assembly.parts})
        task.takes.update({piece: None for _, _, piece in work.carried})

    def _assembly(self, fetched: Fetched, region: Region, locale: int) -> Assembly:
        """How `locale` builds `region` of a value from pieces, which are transferred if they are elsewhere."""
        if not region_size(region):
            return Assembly(region_shape(region), fetched.node.dtype, ())
        if delivered := self.collectives.assembly(fetched, region, locale):
            return delivered
        made = self.made[fetched.stage, fetched.export] if fetched.export else None
        edges = made.edges if made else fetched.node.payload.arrangement.edges
        parts = []
        for index in chunks_touching(edges, region):
            held = region_of(edges, index)
            shared = overlap(held, region)
            pieces = made.pieces[held] if made else [self._given(fetched.node, index, held, locale)]
            combine = made.combine if made else None
            if not combine and len(pieces) > 1:  # copies, in the order of their locales
                at = bisect_left(pieces, locale, key=lambda piece: self.pieces[piece].locale)
                pieces = pieces[at : at + 1] or pieces[:1]
            for i, piece in enumerate(pieces):
                within = held
                if self.pieces[piece].locale != locale:
                    piece, within = self._transfer(piece, held, shared, locale), shared
                source, target = region_slices(shared, within), region_slices(shared, region)
                parts.append(Part(piece, source, target, combine if i else None))
        return Assembly(region_shape(region), fetched.node.dtype, tuple(parts))

    def _given(self, node: Node, index: ChunkIndex, region: Region, locale: int) -> int:
        slot, (edges, names) = node.payload
        if names is not None:
            if slot not in self._homes:
                self._homes[slot] = dict(zip(chunk_indices(edges), map(self.key.machine.locale, names), strict=True))
            locale = self._homes[slot][index]
        if (slot, index, locale) not in self._given_pieces:
            piece = self._given_pieces[slot, index, locale] = self._piece(locale, region, node.dtype, None)
            self.given[piece] = (slot, index)
        return self._given_pieces[slot, index, locale]

    def _transfer(self, piece: int, held: Region, wanted: Region, destination: int) -> int:
        """Send the `wanted` part of a piece. All that one task gives to one locale is one message."""
        if (piece, wanted, destination) not in self._transferred:
            source, producer = self.pieces[piece], self._producer.get(piece)
            route = ("transfer", producer, source.locale, destination)
            nbytes = region_size(wanted) * source.dtype.itemsize
            transfer, so_far = self._open.get(route, (None, 0))
            if transfer is None or so_far + nbytes > self._result_limit:
                transfer, so_far = Task(source.locale, "send", destination=destination), 0
                self.transfers[producer].append(transfer)
            self._open[route] = (transfer, so_far + nbytes)
            moved = self._piece(destination, wanted, source.dtype, transfer)
            self._transferred[piece, wanted, destination] = moved
            transfer.sends.append((piece, region_slices(wanted, held), moved))
            transfer.takes[piece] = None
        return self._transferred[piece, wanted, destination]

    def _piece(self, locale: int, region: Region, dtype: DType, producer: Task | None) -> int:
        shape = region_shape(region)
        self.pieces.append(Piece(locale, shape, dtype, prod(shape) * dtype.itemsize))
        if producer:
            self._producer[len(self.pieces) - 1] = producer
            producer.gives.append(len(self.pieces) - 1)
        return len(self.pieces) - 1


def _extend(partials: Partials, more: Partials) -> None:
    for result, pieces in more.items():
        partials.setdefault(result, []).extend(pieces)


def _split_evenly(points: list[ChunkIndex], parts: int) -> list[list[ChunkIndex]]:
    return [points[a:b] for a, b in pairwise(accumulate(even_sizes(len(points), parts), initial=0))]


def _name(program: Program) -> str:
    """For Dask's dashboard: the op that it starts with, and the two that it ends with."""
    calls = (*program.prologue, *program.body)
    names = [name for call in calls for name in call.name.split("+") if name not in _LEFT_OUT_OF_NAMES]
    return "_".join(dict.fromkeys(names[:1] + names[-2:])) or "collect"
