"""The runner for one-off and out-of-core work: submits a plan as a Dask graph, with each task pinned to a worker."""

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

from locograd._base.chunks import ChunkIndex, chunk_indices, in_batches
from locograd._base.errors import LocaleLostError
from locograd._plan.cost import task_memory
from locograd._plan.data import Plan, Task
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.memory_check import Fit
from locograd._runtime.client.progress import ClusterProgress
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.messages import ResidentId, pack_arguments
from locograd._runtime.dask import adapter
from locograd._runtime.worker.tasks import from_resident, pick, run_pickled_task

_DEEPEST_GRAPH = 8  # generations of persisted results, after which the scheduler is made to forget their history
_MESSAGES_IN_BUDGET = 4  # a worker holds all of a message at once, whatever it could spill


def run_as_task_graph(job: Job, session: Session, locales: list[Locale], fit: Fit) -> Execution:
    graph = _Graph(job, session, locales, fit)
    fetched = graph.keys_for([piece for result in job.plan.results[: job.fetched] for piece in result.pieces])
    kept = [graph.keys_for(result.pieces) for result in job.plan.results[job.fetched :]]
    keys = list(dict.fromkeys(key for group in (fetched, *kept) for key in group.values()))
    with annotate(workers=graph.addresses.get):
        futures = dict(zip(keys, session.client.get(graph.tasks, keys, sync=False), strict=True))
    try:
        with ClusterProgress(job.plan, session, graph.workers, graph.token):
            session.wait_for_futures(list(futures.values()), graph.workers, graph.inputs)
        sizes: Counter[str] = Counter()
        for piece, key in fetched.items():
            sizes[key] += job.plan.pieces[piece].nbytes
        results = []
        for batch in in_batches(sizes, job.budget // _MESSAGES_IN_BUDGET):
            results += session.watched(graph.workers, session.client.gather, [futures[key] for key in batch])
    except BaseException as error:
        for future in futures.values():
            future.release()  # now, not when the traceback that holds them is dropped
        if session.is_open:
            for address in graph.workers:  # Dask cannot stop a task that has started
                session.send("progress", {address: (graph.token, True)})
        job.fail(error, session)

    depth = 1 + max((dist_array.graph_depth for dist_array in job.inputs()), default=0)
    if kept and depth > _DEEPEST_GRAPH:
        old = list(dict.fromkeys(key for group in kept for key in group.values()))
        try:
            fresh = adapter.republish(session.client, [futures[key] for key in old], session.run)
        except OSError as error:
            raise LocaleLostError("a worker was lost just as it had finished") from error
        futures.update(zip(old, fresh, strict=True))
        depth = 0
    dist_arrays = []
    for spec, result, group in zip(job.specs[job.fetched :], job.plan.results[job.fetched :], kept, strict=True):
        homes = [locales[job.plan.pieces[piece].locale].name for piece in result.pieces]
        dist_array = DistributedArray(spec, result.edges, homes if len(homes) > 1 or spec.locales else None)
        dist_array.session, dist_array.graph_depth = session, depth
        for index, piece in zip(chunk_indices(result.edges), result.pieces, strict=True):
            dist_array.copies_on(session).futures[index] = (futures[group[piece]], piece)
        dist_arrays.append(dist_array)
    return Execution(dist_arrays, job.values({piece: array for pieces in results for piece, array in pieces.items()}))


class _Graph:
    """Builds the Dask graph for a job. Each task returns a dict of pieces, by their numbers in the plan."""

    def __init__(self, job: Job, session: Session, locales: list[Locale], fit: Fit) -> None:
        self.tasks: dict[str, DaskTask] = {}
        self.addresses: dict[str, list[str]] = {}
        self.workers = {locale.address for locale in locales}  # and any others that it takes resident inputs from
        self.inputs: list[Future[Any]] = []
        self._job, self._session, self._locales, self._is_serial = job, session, locales, fit.is_serial
        self._loads = {load.task: (load.taken, load.own) for load in task_memory(job.plan)} if fit.is_tight else {}
        self.token = uuid.uuid4().hex  # keys are never reused: the same plan may read a rewritten file
        self._sources: dict[int, tuple[Any, int]] = {}  # the task result that has each piece, and its key there
        self._maker: dict[int, tuple[str, Task]] = {}
        self._add_inputs()

        self._earlier: dict[int, list[str]] = defaultdict(list)  # each locale's tasks so far
        self._sent: dict[int, list[int]] = defaultdict(list)  # where it has sent to since its last one
        self._traffic: Counter[tuple[int, int]] = Counter()
        for task, packed in zip(job.plan.tasks, _pickle_tasks(job.plan), strict=True):
            self._add_task(task, *packed)

    def _add_task(self, task: Task, blob: bytes, programs: tuple[bytes, ...]) -> None:
        inputs = {self._sources[piece][0].key: self._sources[piece][0] for piece in task.takes}
        inputs.update({key: TaskRef(key) for key in self._throttle_keys(task)})
        position = {key: i for i, key in enumerate(inputs)}
        sources = [(position[self._sources[piece][0].key], self._sources[piece][1]) for piece in task.takes]
        slots = {slot for work in task.works for slot, _ in self._job.plan.programs[work.program].arguments}
        arguments, locale = pack_arguments(self._job.payloads, slots), self._locales[task.locale]
        given = pickle.dumps((self.token, sources, arguments, locale.device, self._loads.get(task)))
        key = self._add(task.name, locale.address, run_pickled_task, blob, programs, given, *inputs.values())
        if task.destination is None or self._is_serial:
            self._earlier[task.locale].append(key)
            if sum(self._job.plan.pieces[piece].nbytes for piece in task.gives) > self._job.budget // 16:
                self._earlier[task.locale][-1] = self._add_marker(task.locale, key)
        for piece in task.gives:
            self._sources[piece], self._maker[piece] = (TaskRef(key), piece), (key, task)

    def _throttle_keys(self, task: Task) -> list[str]:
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
                keys.append(self._add_marker(other, key))
        return keys

    def _add_marker(self, locale: int, key: str) -> str:
        """A task to wait for in place of `key`, whose result would have to be kept, moved or read back from disk."""
        return self._add("marker", self._locales[locale].address, pick, TaskRef(key), ())

    def keys_for(self, pieces: Sequence[int]) -> dict[int, str]:
        """For each of `pieces`, the key of a task whose result has it and nothing but others of them."""
        by_maker = defaultdict(list)
        for piece in pieces:
            by_maker[self._maker[piece]].append(piece)
        keys = {}
        for (key, task), wanted in by_maker.items():
            if len(wanted) < len(task.gives):
                key = self._add("pick", self._locales[task.locale].address, pick, TaskRef(key), tuple(wanted))
            keys.update(dict.fromkeys(wanted, key))
        return keys

    def _add(self, name: str, address: str, function: Any, *arguments: Any) -> str:
        key = f"{name}-{self.token}-{len(self.tasks)}"
        self.tasks[key], self.addresses[key] = DaskTask(key, function, *arguments), [address]
        return key

    def _add_inputs(self) -> None:
        job, session = self._job, self._session
        uploads: dict[str, dict[tuple[DistributedArray, ChunkIndex], int]] = defaultdict(dict)  # their sizes
        resident: dict[str, dict[int, ResidentId]] = defaultdict(dict)
        seen = set()
        for piece, (slot, index) in job.plan.given.items():
            dist_array = job.payloads[slot]
            copies = dist_array.copies_on(session)
            if index in copies.futures and copies.futures[index][0].status == "finished":
                continue
            address = self._locales[job.plan.pieces[piece].locale].address
            if dist_array.arrays is not None:
                if (dist_array, index) not in seen:
                    seen.add((dist_array, index))
                    uploads[address][dist_array, index] = dist_array.arrays[index].nbytes
            elif name := copies.resident.get((index, address)):
                resident[address][piece] = name
            elif source := dist_array.resident_copy(index):
                resident[source[0]][piece] = source[1]
        self.workers.update(resident)
        for address, sizes in uploads.items():
            for batch in in_batches(sizes, job.budget // _MESSAGES_IN_BUDGET):
                _upload(session, address, batch)
        for address, names in resident.items():
            key = self._add("resident", address, from_resident, session.client.id, pickle.dumps(names))
            self._sources.update({piece: (TaskRef(key), piece) for piece in names})
        for piece, (slot, index) in job.plan.given.items():
            if piece not in self._sources:
                dist_array = job.payloads[slot]
                self._sources[piece] = dist_array.copies_on(session).futures.get(index) or dist_array.future_of(index)
                self.inputs.append(self._sources[piece][0])


def _upload(session: Session, address: str, wanted: list[tuple[DistributedArray, ChunkIndex]]) -> None:
    """Client data is scattered, once: in a task it would stay on the scheduler."""
    chunks = [{0: dist_array.arrays[index]} for dist_array, index in wanted if dist_array.arrays]
    futures = session.watched([address], session.client.scatter, chunks, workers=[address], hash=False)
    for (dist_array, index), future in zip(wanted, futures, strict=True):
        dist_array.copies_on(session).futures[index] = (future, 0)


@lru_cache(maxsize=8)
def _pickle_tasks(plan: Plan) -> list[tuple[bytes, tuple[bytes, ...]]]:
    """For each task: itself and its works' programs, pickled."""
    programs = [cloudpickle.dumps(program) for program in plan.programs]
    return [(pickle.dumps(task), tuple(programs[work.program] for work in task.works)) for task in plan.tasks]
