"""Runs a plan as a raw Dask graph. Each task gives a bundle: a dict of its pieces."""

import pickle
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cloudpickle
from dask.base import annotate
from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef
from distributed import Future

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, chunk_indices, in_batches
from locograd._base.errors import LocaleLostError
from locograd._kernels.cuda import namespace_for
from locograd._plan.cost import task_memory
from locograd._plan.data import Plan, Program, Task
from locograd._runtime.client.distributed_array import DistributedArray, ResidentId
from locograd._runtime.client.job import Execution, Job, unpacked_arguments
from locograd._runtime.client.memory_check import Fit
from locograd._runtime.client.progress import ClusterMeter
from locograd._runtime.client.session import Session
from locograd._runtime.common.execute import run_task
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.progress_counter import Cancelled, call_with_counter, counter_for
from locograd._runtime.dask import adapter
from locograd._runtime.worker.devices import namespace_of
from locograd._runtime.worker.memory import make_room

Bundle = dict[int, Array]
_LONGEST_LINEAGE = 8
_MESSAGES_IN_BUDGET = 4  # a worker holds all of a message at once, whatever it could spill


def run_as_task_graph(job: Job, session: Session, locales: list[Locale], fit: Fit) -> Execution:
    graph = _Graph(job, session, locales, fit)
    fetched = graph.bundles_of(job.fetched_pieces())
    kept = [graph.bundles_of(result.pieces) for result in job.plan.results[job.fetched :]]
    keys = list(dict.fromkeys(key for bundles in (fetched, *kept) for key in bundles.values()))
    with annotate(workers=graph.addresses.get):
        futures = dict(zip(keys, session.client.get(graph.tasks, keys, sync=False), strict=True))
    try:
        with ClusterMeter(job.plan, session, graph.workers, graph.token):
            session.finish(list(futures.values()), graph.workers, graph.inputs)
        sizes: Counter[str] = Counter()
        for piece, key in fetched.items():
            sizes[key] += job.plan.pieces[piece].nbytes
        bundles = []
        for batch in in_batches(sizes, job.budget // _MESSAGES_IN_BUDGET):
            bundles += session.watched(graph.workers, session.client.gather, [futures[key] for key in batch])
    except BaseException as error:
        for future in futures.values():
            future.release()  # now, not when the traceback that holds them is dropped
        if session.is_open:
            for address in graph.workers:  # Dask cannot stop a task that has started
                session.send("tally", {address: (graph.token, True)})
        job.fail(error, session)

    lineage = 1 + max((dist_array.lineage for dist_array in job.inputs()), default=0)
    if kept and lineage > _LONGEST_LINEAGE:
        old = list(dict.fromkeys(key for group in kept for key in group.values()))
        try:
            fresh = adapter.without_history(session.client, [futures[key] for key in old], session.run)
        except OSError as error:
            raise LocaleLostError("a worker was lost just as it had finished") from error
        futures.update(zip(old, fresh, strict=True))
        lineage = 0
    dist_arrays = []
    for spec, result, group in zip(job.specs[job.fetched :], job.plan.results[job.fetched :], kept, strict=True):
        homes = [locales[job.plan.pieces[piece].locale].name for piece in result.pieces]
        dist_array = DistributedArray(spec, result.edges, homes if len(homes) > 1 or spec.locales else None)
        dist_array.session, dist_array.lineage = session, lineage
        dist_array.copies_on(session).futures = {
            cell: (futures[group[piece]], piece)
            for cell, piece in zip(chunk_indices(result.edges), result.pieces, strict=True)
        }
        dist_arrays.append(dist_array)
    return Execution(dist_arrays, job.values({piece: array for bundle in bundles for piece, array in bundle.items()}))


class _Graph:
    def __init__(self, job: Job, session: Session, locales: list[Locale], fit: Fit) -> None:
        self.tasks: dict[str, DaskTask] = {}
        self.addresses: dict[str, list[str]] = {}
        self.workers = {locale.address for locale in locales}  # and any others that it takes resident inputs from
        self.inputs: list[Future[Any]] = []
        self._job, self._session, self._locales, self._is_serial = job, session, locales, fit.is_serial
        self._loads = {load.task: (load.taken, load.own) for load in task_memory(job.plan)} if fit.is_tight else {}
        self.token = uuid.uuid4().hex  # keys are never reused: the same plan may read a rewritten file
        self._sources: dict[int, tuple[Any, int]] = {}  # each piece's bundle, and its name there
        self._maker: dict[int, tuple[str, Task]] = {}
        self._add_inputs()

        self._earlier: dict[int, list[str]] = defaultdict(list)  # each locale's tasks so far
        self._sent: dict[int, list[int]] = defaultdict(list)  # where it has sent to since its last one
        self._traffic: Counter[tuple[int, int]] = Counter()
        for task, packed in zip(job.plan.tasks, _packed(job.plan), strict=True):
            self._add_task(task, *packed)

    def _add_task(self, task: Task, blob: bytes, programs: tuple[bytes, ...], slots: set[int]) -> None:
        bundles = {self._sources[piece][0].key: self._sources[piece][0] for piece in task.takes}
        bundles.update({key: TaskRef(key) for key in self._brakes(task)})
        position = {key: i for i, key in enumerate(bundles)}
        sources = [(position[self._sources[piece][0].key], self._sources[piece][1]) for piece in task.takes]
        arguments, device = self._job.packed_arguments(slots), self._locales[task.locale].device
        given = pickle.dumps((self.token, sources, arguments, device, self._loads.get(task)))
        key = self._add(task.name, self._locales[task.locale].address, _run, blob, programs, given, *bundles.values())
        if task.destination is None or self._is_serial:
            self._earlier[task.locale].append(key)
            if sum(self._job.plan.pieces[piece].nbytes for piece in task.gives) > self._job.budget // 16:
                self._earlier[task.locale][-1] = self._pace(task.locale, key)
        for piece in task.gives:
            self._sources[piece], self._maker[piece] = (TaskRef(key), piece), (key, task)

    def _brakes(self, task: Task) -> list[str]:
        """Earlier tasks to wait for. Pinned tasks bypass Dask's queue, so this is what bounds the chunks in flight."""
        locale = self._locales[task.locale]
        if task.destination is not None:
            self._traffic[task.locale, task.destination] += sum(self._job.plan.pieces[p].nbytes for p in task.gives)
            if self._traffic[task.locale, task.destination] > locale._budget // 8:
                self._sent[task.locale].append(task.destination)
            return self._earlier[task.locale][-1:] if self._is_serial else []
        window = 2 * locale._threads
        # Two neighbours: where reading and using take turns, one would only ever tie a read to a read.
        keys = self._earlier[task.locale][slice(-1, None) if self._is_serial else slice(-window - 1, 1 - window)]
        for other in dict.fromkeys(self._sent.pop(task.locale, ())):  # nor may it run far ahead of those it feeds
            for key in self._earlier[other][-window:][: 1 - window]:
                keys.append(self._pace(other, key))
        return keys

    def _pace(self, locale: int, key: str) -> str:
        """A task to wait for in place of `key`, whose result would have to be kept, moved or read back from disk."""
        return self._add("pace", self._locales[locale].address, _pick, TaskRef(key), ())

    def bundles_of(self, pieces: Sequence[int]) -> dict[int, str]:
        """For each of `pieces`, the key of a bundle that has it and nothing but others of them."""
        by_maker = defaultdict(list)
        for piece in pieces:
            by_maker[self._maker[piece]].append(piece)
        keys = {}
        for (key, task), wanted in by_maker.items():
            if len(wanted) < len(task.gives):
                key = self._add("pick", self._locales[task.locale].address, _pick, TaskRef(key), tuple(wanted))
            keys.update(dict.fromkeys(wanted, key))
        return keys

    def _add(self, name: str, address: str, function: Any, *arguments: Any) -> str:
        key = f"{name}-{self.token}-{len(self.tasks)}"
        self.tasks[key], self.addresses[key] = DaskTask(key, function, *arguments), [address]
        return key

    def _add_inputs(self) -> None:
        job, session = self._job, self._session
        uploads: dict[str, dict[tuple[DistributedArray, ChunkIndex], None]] = defaultdict(dict)
        resident: dict[str, dict[int, ResidentId]] = defaultdict(dict)
        claimed = set()
        for piece, (slot, cell) in job.plan.given.items():
            dist_array = job.payloads[slot]
            copies = dist_array.copies_on(session)
            if cell in copies.futures and copies.futures[cell][0].status == "finished":
                continue
            address = self._locales[job.plan.pieces[piece].locale].address
            if dist_array.arrays is not None:
                if (dist_array, cell) not in claimed:
                    claimed.add((dist_array, cell))
                    uploads[address][dist_array, cell] = None
            elif name := copies.resident.get((cell, address)):
                resident[address][piece] = name
            elif source := dist_array.resident_copy(cell):
                resident[source[0]][piece] = source[1]
        self.workers.update(resident)
        for address, wanted in uploads.items():
            sizes = {(held, cell): held.arrays[cell].nbytes for held, cell in wanted if held.arrays}
            for batch in in_batches(sizes, job.budget // _MESSAGES_IN_BUDGET):
                _upload(session, address, batch)
        for address, names in resident.items():
            key = self._add("resident", address, from_resident, session.client.id, pickle.dumps(names))
            self._sources.update({piece: (TaskRef(key), piece) for piece in names})
        for piece, (slot, cell) in job.plan.given.items():
            if piece not in self._sources:
                dist_array = job.payloads[slot]
                self._sources[piece] = dist_array.copies_on(session).futures.get(cell) or dist_array.future_of(cell)
                self.inputs.append(self._sources[piece][0])


def _upload(session: Session, address: str, wanted: list[tuple[DistributedArray, ChunkIndex]]) -> None:
    """Client data is scattered, once: in a task it would stay on the scheduler."""
    bundles = [{0: dist_array.arrays[cell]} for dist_array, cell in wanted if dist_array.arrays]
    futures = session.watched([address], session.client.scatter, bundles, workers=[address], hash=False)
    for (dist_array, cell), future in zip(wanted, futures, strict=True):
        dist_array.copies_on(session).futures[cell] = (future, 0)


@lru_cache(maxsize=8)
def _packed(plan: Plan) -> list[tuple[bytes, tuple[bytes, ...], set[int]]]:
    """For each task: itself and its works' programs, pickled, and the slots of its arguments."""
    programs = [cloudpickle.dumps(program) for program in plan.programs]
    return [
        (
            pickle.dumps(task),
            tuple(programs[work.program] for work in task.works),
            {slot for work in task.works for slot, _ in plan.programs[work.program].arguments},
        )
        for task in plan.tasks
    ]


@lru_cache(maxsize=128)
def _program(blob: bytes) -> Program:
    """Unpickled once, so that its kernels remember their loops."""
    program: Program = pickle.loads(blob)
    return program


def _run(blob: bytes, programs: tuple[bytes, ...], given: bytes, *bundles: Bundle) -> Bundle:
    task: Task = pickle.loads(blob)
    token, sources, arguments, device, load = pickle.loads(given)
    if load:
        make_room(*load)
    pieces = {piece: bundles[position][name] for piece, (position, name) in zip(task.takes, sources, strict=True)}
    by_number = {work.program: _program(program) for work, program in zip(task.works, programs, strict=True)}
    xp = namespace_for(device)  # bundles are on the host, where Dask can count, spill and move them
    try:
        made = call_with_counter(
            counter_for(token), run_task, task, by_number, pieces, unpacked_arguments(arguments), xp
        )
    except Cancelled:
        return {}  # Dask would log an error, though it has been told to drop the task
    for source, _, part in task.sends:
        if made[part].nbytes < pieces[source].nbytes:  # as a view, it would keep a chunk that Dask takes for spilled
            made[part] = made[part].copy(order="K")
    return xp.fetch(made)


def _pick(bundle: Bundle, pieces: tuple[int, ...]) -> Bundle:
    return {piece: bundle[piece] for piece in pieces}


def from_resident(client: str, names: bytes) -> Bundle:
    held = adapter.service_of().contexts[client].held
    return namespace_of(adapter.service_of().worker).fetch(
        {piece: held[name] for piece, name in pickle.loads(names).items()}
    )
