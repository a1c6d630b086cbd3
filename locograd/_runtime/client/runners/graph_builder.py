"""Turns the tasks of a plan into a Dask graph, which is pinned to workers and keeps few chunks in flight."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import cloudpickle
from dask.task_spec import Task as DaskTask
from dask.task_spec import TaskRef
from distributed import Future

from locograd._base.chunks import ChunkIndex, in_batches
from locograd._base.ranges import pack
from locograd._plan.cost import task_memory
from locograd._plan.data import Plan, Task
from locograd._runtime.client.distributed_array import DistributedArray, check_alive
from locograd._runtime.client.job import Job
from locograd._runtime.client.memory_check import Fit
from locograd._runtime.client.runners import resume
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.messages import ResidentId, pack_arguments
from locograd._runtime.worker.tasks import from_resident, pick, pick_from_all, run_pickled_task

MESSAGES_IN_BUDGET = 4  # a worker holds all of a message at once, whatever it could spill
_UPLOAD_BYTES = 1 << 18  # of small chunks that share a future: each future costs as much as sending that many
_MOVED_PRIORITY, _TRANSFER_PRIORITY, _REPLICA_PRIORITY = 1, 2, 3
_COUNTS_IN_BUDGET = 32
_LARGEST_REPEATED = 16 << 10  # bytes of programs and arguments that each task may carry itself


class Graph:
    """Builds a Dask graph for some of a job's tasks. Each returns a dict of pieces, by their numbers in the plan."""

    def __init__(
        self,
        job: Job,
        session: Session,
        locales: list[Locale],
        fit: Fit,
        token: str,
        contents: dict[str, Collection[int]],
    ) -> None:
        self.tasks: dict[str, DaskTask] = {}
        self.addresses: dict[str, list[str]] = {}
        self.priorities: Counter[str] = Counter()
        self.workers: set[str] = set()  # that it takes resident inputs from
        self.inputs: list[Future[Any]] = []
        self.homes: dict[str, Locale] = {}
        self._job, self._session, self._locales, self._is_serial = job, session, locales, fit.is_serial
        self._loads = {load.task: (load.taken, load.own) for load in task_memory(job.plan)} if fit.is_tight else {}
        self._token, self._contents = token, contents
        self._blobs, self._programs = _pickle_tasks(job.plan)
        self._sources: dict[int, tuple[Any, int]] = {}  # the task result that has each piece, and its key there
        self._earlier: dict[int, list[str]] = defaultdict(list)  # each locale's tasks so far
        self._latest: dict[str, list[str]] = defaultdict(list)  # each worker's last one
        self._sent: dict[int, list[int]] = defaultdict(list)  # where a locale has sent to since its last one
        self._traffic: Counter[tuple[int, int]] = Counter()
        self._replicas: dict[int, str] = {}  # each locale's latest
        self._writers: dict[int, list[str]] = defaultdict(list)  # of each shuffle, that its readers wait for
        self._shared: dict[tuple[tuple[int, ...], str], bytes | TaskRef] = {}  # by programs and worker

    def build(
        self, places: Mapping[Task, Locale], live: list[Locale], finished: Mapping[str, Locale], held: Collection[str]
    ) -> None:
        """`finished` has keys of the job's earlier graphs. The client has futures for those that are `held`."""
        job, plan = self._job, self._job.plan
        self.homes.update(finished)
        for key in sorted(finished, key=lambda key: key in held):
            self._add_sources(key)
        self._add_inputs(places)
        points = resume.replica_points(plan, list(places), job.budget)
        counts = {}
        running = {piece for task in places if points for work in task.works for _, _, piece in work.carried}
        for task, locale in places.items():
            written, read = resume.shuffles_of(plan, task) if job.shuffles else ((), ())
            key = self._add_task(task, locale, [key for each in read for key in self._barrier(each)])
            for shuffle in written:
                counts[shuffle, task.locale] = key
                self._writers[shuffle] += [self._add_marker(key)] if finished else []
            if task in points and (holder := resume.replica_holder(locale, live)):
                self._add_replica(task.locale, points[task], holder, running)
        self.fetched = self._keys_for([p for result in plan.results[: job.fetched] for p in result.pieces], held)
        self.kept = [self._keys_for(result.pieces, held) for result in plan.results[job.fetched :]]
        # A writer that has to run again needs the counts of what it reads, or all the writers of that would run too.
        self.counts = [key for key in counts.values() if self._size_of(key) <= job.budget // _COUNTS_IN_BUDGET]
        results = dict.fromkeys(key for group in (self.fetched, *self.kept) for key in group.values())
        self.results = list(results)
        self.outputs = list(dict.fromkeys([*results, *self._replicas.values(), *self.counts]))

    def _size_of(self, key: str) -> int:
        return sum(self._job.plan.pieces[piece].nbytes for piece in self._contents[key])

    def _add_task(self, task: Task, locale: Locale, after: list[str]) -> str:
        taken = list(map(self._sources.__getitem__, task.takes))
        inputs = {source.key: source for source, _ in taken}
        inputs.update({key: TaskRef(key) for key in [*after, *self._throttle_keys(task, locale)]})
        position = {key: i for i, key in enumerate(inputs)}
        sources = pack([position[source.key] for source, _ in taken]), pack([name for _, name in taken])
        folder = self._session.folder_of(locale.address) if self._job.keeps else None
        given = pickle.dumps((self._token, sources, (locale.device, locale._gpu_budget), self._loads.get(task), folder))
        shared = self._programs_and_arguments(tuple(work.program for work in task.works), locale)
        key = self._add(
            task.name, locale, task.gives, run_pickled_task, self._blobs[task], shared, given, *inputs.values()
        )
        if locale.address != self._locales[task.locale].address:  # its series goes on from one worker to the next
            self.priorities[key] = _MOVED_PRIORITY
        # Or a shuffle's barrier may wait behind a long task here. Nothing would throttle those of the job's inputs.
        if task.destination is not None and self._job.shuffles and self._job.plan.given.keys().isdisjoint(task.takes):
            self.priorities[key] = _TRANSFER_PRIORITY
        if task.destination is None or self._is_serial:
            self._earlier[task.locale].append(key)
            if self._size_of(key) > self._job.budget // 16:
                self._earlier[task.locale][-1] = self._add_marker(key)
            self._latest[locale.address] = self._earlier[task.locale][-1:]
        self._add_sources(key)
        return key

    def _programs_and_arguments(self, numbers: tuple[int, ...], locale: Locale) -> bytes | TaskRef:
        """Large ones become a task if several need them: they may grow with the chunks, as the tasks do."""
        shared = self._shared.get((numbers, locale.address))
        if shared is None:
            slots = {slot for number in numbers for slot, _ in self._job.plan.programs[number].arguments}
            programs = [self._programs[number] for number in numbers]
            shared = pickle.dumps((programs, pack_arguments(self._job.payloads, slots)))
        elif isinstance(shared, bytes) and len(shared) > _LARGEST_REPEATED:
            shared = TaskRef(self._add("arguments", locale, (), bytes, shared))
        self._shared[numbers, locale.address] = shared
        return shared

    def _barrier(self, shuffle: int) -> list[str]:
        """Readers wait for the counts of a shuffle's rows. But those may have outlasted some of its fragments."""
        if len(keys := self._writers[shuffle]) > 1:
            nothing = pickle.dumps(())
            keys[:] = [self._add("marker", self.homes[keys[-1]], (), pick_from_all, nothing, *map(TaskRef, keys))]
        return keys

    def _add_sources(self, key: str) -> None:
        reference = TaskRef(key)
        self._sources.update({piece: (reference, piece) for piece in self._contents[key]})

    def _add_replica(self, locale: int, tasks: Sequence[Task], holder: Locale, running: set[int]) -> None:
        """It waits for the one before, which is thus kept until it is replaced, and has what has not changed since."""
        pieces = [piece for task in tasks for piece in task.gives]
        before = [self._replicas[locale]] if locale in self._replicas else []
        known = {piece for key in before for piece in self._contents[key]}
        keys = list(dict.fromkeys(self._sources[piece][0].key for piece in pieces if piece not in known))
        # Of two copies of a result, Dask may drop the original, unless a task there is about to add to it.
        if lasting := [key for key in keys if not running.issuperset(self._contents[key])]:
            copied = [piece for key in lasting for piece in self._contents[key]]
            arguments = (pick_from_all, pickle.dumps(copied), *map(TaskRef, lasting))
            keys = [*set(keys).difference(lasting), self._add("pick", self.homes[lasting[-1]], copied, *arguments)]
            self.priorities[keys[-1]] = _REPLICA_PRIORITY
        keys += before
        key = self._add("replica", holder, pieces, pick_from_all, pickle.dumps(pieces), *map(TaskRef, keys))
        self._replicas[locale], self.priorities[key] = key, _REPLICA_PRIORITY

    def _throttle_keys(self, task: Task, locale: Locale) -> list[str]:
        """Earlier tasks to wait for. Pinned tasks bypass Dask's queue, so this is what bounds the chunks in flight."""
        if task.destination is not None:
            self._traffic[task.locale, task.destination] += sum(self._job.plan.pieces[p].nbytes for p in task.gives)
            if self._traffic[task.locale, task.destination] > locale._budget // 8:
                self._sent[task.locale].append(task.destination)
            return self._latest[locale.address] if self._is_serial else []
        window = 2 * locale._threads
        # Two neighbours: where reading and using take turns, one would only ever tie a read to a read.
        keys = self._earlier[task.locale][-window - 1 : 1 - window]
        keys = list(self._latest[locale.address]) if self._is_serial else keys
        for other in dict.fromkeys(self._sent.pop(task.locale, ())):  # nor may it run far ahead of those it feeds
            for key in self._earlier[other][-window:][: 1 - window]:
                keys.append(self._add_marker(key))
        return keys

    def _add_marker(self, key: str) -> str:
        """A task to wait for in place of `key`, whose result would have to be kept, moved or read back from disk."""
        return self._add("marker", self.homes[key], (), pick, TaskRef(key), ())

    def _keys_for(self, pieces: Sequence[int], held: Collection[str]) -> dict[int, str]:
        """For each of `pieces`, the key of a task whose result has it and nothing but others of them."""
        by_maker = defaultdict(list)
        for piece in pieces:
            by_maker[self._sources[piece][0].key].append(piece)
        keys = {}
        for key, wanted in by_maker.items():
            if len(wanted) < len(self._contents[key]) or not (key in self.tasks or key in held):
                key = self._add("pick", self.homes[key], wanted, pick, TaskRef(key), tuple(wanted))
            keys.update(dict.fromkeys(wanted, key))
        return keys

    def _add(self, name: str, locale: Locale, pieces: Collection[int], function: Any, *arguments: Any) -> str:
        key = f"{name}-{self._token}-{len(self._contents)}"
        self.tasks[key], self.addresses[key] = DaskTask(key, function, *arguments), [locale.address]
        self._contents[key], self.homes[key] = pieces, locale
        return key

    def _add_inputs(self, places: Mapping[Task, Locale]) -> None:
        job, session = self._job, self._session
        takers: dict[int, Locale] = {}
        for task, locale in places.items():
            takers.update(dict.fromkeys(job.plan.given.keys() & task.takes, locale))
        given = {piece: at for piece, at in job.plan.given.items() if piece in takers and piece not in self._sources}
        uploads: dict[str, dict[tuple[DistributedArray, ChunkIndex], int]] = defaultdict(dict)  # their sizes
        resident: dict[str, dict[int, ResidentId]] = defaultdict(dict)
        seen, copies_of = set(), {slot: job.payloads[slot].copies_on(session) for slot in job.plan.given_slots}
        for piece, (slot, index) in given.items():
            dist_array, copies = job.payloads[slot], copies_of[slot]
            if index in copies.futures and copies.futures[index][0].status == "finished":
                continue
            address = takers[piece].address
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
            for batch in in_batches(sizes, job.budget // MESSAGES_IN_BUDGET):
                _upload(session, address, {chunk: sizes[chunk] for chunk in batch})
        for address, names in resident.items():
            holder = Locale("", address, "")
            self._add_sources(
                self._add("resident", holder, names, from_resident, session.client.id, pickle.dumps(names))
            )
        owners: dict[Future[Any], DistributedArray] = {}
        for piece, (slot, index) in given.items():
            if piece not in self._sources:
                self._sources[piece] = copies_of[slot].futures.get(index) or job.payloads[slot].future_of(index)
                owners[self._sources[piece][0]] = job.payloads[slot]
        self.inputs += owners
        check_alive(dict.fromkeys(owner for future, owner in owners.items() if future.status != "finished"))


def _upload(session: Session, address: str, sizes: Mapping[tuple[DistributedArray, ChunkIndex], int]) -> None:
    """Client data is scattered, once: in a task it would stay on the scheduler."""
    by_array: dict[DistributedArray, dict[ChunkIndex, int]] = defaultdict(dict)  # each is released by itself
    for (dist_array, index), size in sizes.items():
        by_array[dist_array][index] = size
    groups = [(owner, indices) for owner, own in by_array.items() for indices in in_batches(own, _UPLOAD_BYTES)]
    chunks = [dict(enumerate(map(owner.arrays.get, indices))) for owner, indices in groups if owner.arrays]
    futures = session.watched([address], session.client.scatter, chunks, workers=[address], hash=False)
    for (owner, indices), future in zip(groups, futures, strict=True):
        owner.copies_on(session).futures.update({index: (future, i) for i, index in enumerate(indices)})


@lru_cache(maxsize=8)
def _pickle_tasks(plan: Plan) -> tuple[dict[Task, bytes], list[bytes]]:
    """Each task and each program, pickled."""
    return {task: pickle.dumps(task) for task in plan.tasks}, list(map(cloudpickle.dumps, plan.programs))
