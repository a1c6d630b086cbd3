"""The runner for one-off and out-of-core work: submits a plan as a Dask graph, with each task pinned to a worker."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from dask.base import annotate
from distributed import Future

from locograd._base.chunks import chunk_indices, in_batches
from locograd._base.errors import GaveUp, LocaleLostError, WorkerLost
from locograd._plan.cost import peak_bytes
from locograd._plan.data import Task
from locograd._runtime.client.distributed_array import ArraysLost, DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.memory_check import Fit
from locograd._runtime.client.progress import ClusterProgress
from locograd._runtime.client.runners import resume
from locograd._runtime.client.runners.graph_builder import MESSAGES_IN_BUDGET, Graph
from locograd._runtime.client.runners.shuffles import move_shuffles
from locograd._runtime.client.session import Session
from locograd._runtime.common.execute import OpFailure
from locograd._runtime.common.locales import Locale
from locograd._runtime.dask import adapter
from locograd._runtime.dask.scheduler_watch import start_in_background
from locograd._runtime.worker.tasks import Pieces

_DEEPEST_GRAPH = 8  # generations of persisted results, after which the scheduler is made to forget their history
_RETRIES_PER_LOSS = 2  # the scheduler may learn of it after the client, and the client of its inputs after that


def run_as_task_graph(job: Job, session: Session, locales: list[Locale], fit: Fit) -> Execution:
    run = _Computation(job, session, locales, fit)
    checksums = bytearray()
    try:
        with session.checksum_events.receiving(run.token, checksums) if job.keeps else nullcontext():
            results = run.finish()
    except BaseException as error:
        run.cancel()
        job.fail(error, session)
    finally:
        run.close()

    graph, futures, kept = run.graph, run.futures, run.graph.kept
    depth = 1 + max((dist_array.graph_depth for dist_array in job.inputs()), default=0)
    if kept and depth > _DEEPEST_GRAPH:
        old = list(dict.fromkeys(key for group in kept for key in group.values()))
        try:
            fresh = adapter.republish(session.scheduler, [futures[key] for key in old], session.run)
        except OSError as error:
            raise LocaleLostError("a worker was lost just as it had finished") from error
        futures.update(zip(old, fresh, strict=True))
        depth = 0
    dist_arrays = []
    for spec, result, group in zip(job.specs[job.fetched :], job.plan.results[job.fetched :], kept, strict=True):
        homes = [graph.homes[group[piece]].name for piece in result.pieces]
        dist_array = DistributedArray(spec, result.edges, homes if len(homes) > 1 or spec.locales else None)
        dist_array.session, dist_array.graph_depth = session, depth
        held = [(futures[group[piece]], piece) for piece in result.pieces]
        dist_array.copies_on(session).futures.update(zip(chunk_indices(result.edges), held, strict=True))
        dist_arrays.append(dist_array)
    values = job.values({piece: array for pieces in results for piece, array in pieces.items()})
    return Execution(dist_arrays, values, checksums)


class _WorkerJoined(LocaleLostError):
    """It can take the place of one that was lost, so the work is placed anew, as after a loss."""


class _Computation:
    """Runs a job as one graph; and whenever a worker is lost, what is still missing as another."""

    graph: Graph

    def __init__(self, job: Job, session: Session, locales: list[Locale], fit: Fit) -> None:
        self.futures: dict[str, Future[Any]] = {}
        self._job, self._session, self._fit = job, session, fit
        self.token = uuid.uuid4().hex  # keys are never reused: the same plan may read a rewritten file
        self._contents: dict[str, Collection[int]] = {}  # the pieces under each key, of all its graphs
        self._places = {task: locales[task.locale] for task in job.plan.tasks}
        self._locales = self._live = locales
        self._workers = {locale.address for locale in locales}  # whose loss matters
        self._finished: dict[str, Locale] = {}
        self._placed_on: dict[str, set[Task]] = defaultdict(set)  # these four only for shuffles
        self._counts: list[str] = []
        self._lost: set[str] = set()
        self._displaced: set[Task] = set()
        self._losses = resume.LossCount()
        self._is_resumed = self._is_guarded = self._has_frontier = False
        self._retries = 0  # that need no further loss
        self._is_crowded = False  # whether it has fewer workers than it was planned for

    def finish(self) -> list[Pieces]:
        """Returns the pieces for the client."""
        with ClusterProgress(self._job.plan, self._session, self._workers, self.token):
            while True:
                try:
                    self._submit()
                    return self._wait()
                except (LocaleLostError, OpFailure) as failure:
                    if not self._resume(failure.error if isinstance(failure, OpFailure) else failure):
                        raise

    def cancel(self) -> None:
        self._release(self.futures)  # now, not when the traceback that holds them is dropped
        self._stop_tasks()

    def close(self) -> None:
        if self._has_frontier and self._session.is_open:
            start_in_background(self._session.client, self._scheduler.locograd_forget_frontier, token=self.token)

    @property
    def _scheduler(self) -> Any:
        self._session.scheduler.check_open()
        return adapter.scheduler_rpc(self._session.client)

    def _submit(self) -> None:
        self._release({key: self.futures.pop(key) for key, future in list(self.futures.items()) if future.cancelled()})
        self.graph = graph = Graph(self._job, self._session, self._locales, self._fit, self.token, self._contents)
        graph.build(self._places, self._live, self._finished, self.futures)
        if self._has_moved_input():
            raise LocaleLostError("an input was computed again, on other workers, after this was planned")
        self._workers |= graph.workers
        for task, locale in self._places.items() if self._job.shuffles else ():
            self._placed_on[locale.address].add(task)
        old = self.futures
        new = [key for key in graph.outputs if key not in old]
        priorities = {"priority": graph.priorities.__getitem__} if graph.priorities else {}
        with annotate(workers=graph.addresses.get, **priorities):
            futures = self._session.client.get(graph.tasks, new, sync=False) if new else []
        self._counts = [*graph.counts, *(key for key in self._counts if key in self._finished)]
        self.futures = {key: old.pop(key) for key in [*graph.outputs, *self._counts] if key in old}
        self.futures.update(zip(new, futures, strict=True))
        self._release(old)
        self._is_guarded, self._newest = False, (new or graph.outputs)[0]

    def _wait(self) -> list[Pieces]:
        job, session, graph = self._job, self._session, self.graph
        results = [self.futures[key] for key in graph.results]
        session.wait_for_futures(results, self._workers, graph.inputs, self._while_waiting)
        self._release({key: self.futures.pop(key) for key in set(self.futures) - set(graph.results)})
        sizes: Counter[str] = Counter()
        for piece, key in graph.fetched.items():
            sizes[key] += job.plan.pieces[piece].nbytes
        pieces = []
        for batch in in_batches(sizes, job.budget // MESSAGES_IN_BUDGET):
            pieces += session.watched(self._workers, session.client.gather, [self.futures[key] for key in batch])
        if self._is_resumed and not graph.kept:  # a task that was cancelled with the last graph may still be running
            self._stop_tasks()
        return pieces

    def _while_waiting(self) -> None:
        session = self._session
        if not self._is_guarded:  # only now, for most computations are over by the first look
            self._has_frontier, ask = True, self._scheduler.locograd_guard
            self._is_guarded = session.scheduler.call(ask, client=session.client.id, token=self.token, key=self._newest)
        if self._is_crowded:
            joined = [locale for locale in session.locales(allow_cached=True) if locale.address not in self._workers]
            if any(map(self._can_use, joined)):
                raise _WorkerJoined("a worker joined")

    def _resume(self, error: BaseException) -> bool:
        """Decides what the next graph runs, and where. False if the job has to be planned again instead."""
        job, session = self._job, self._session
        if not isinstance(error, LocaleLostError) or isinstance(error, GaveUp | ArraysLost) or self._has_moved_input():
            return False
        answering = session.responsive_locales()
        lost = self._workers - {locale.address for locale in answering}
        if lost := lost | ({error.address} if isinstance(error, WorkerLost) else set()):
            self._retries = _RETRIES_PER_LOSS * len(lost)
        elif not isinstance(error, _WorkerJoined):
            if not self._retries:
                return False
            self._retries -= 1
        if not (live := [locale for locale in answering if self._can_use(locale)]):
            return False
        self._has_frontier, by_address = True, {locale.address: locale for locale in answering}
        if job.shuffles:
            self._lost |= lost
            for address in lost:
                self._displaced |= self._placed_on.pop(address, set())
            move_shuffles(job, session, live, self._lost)
        ask = partial(self._scheduler.locograd_take_frontier, client=session.client.id, token=self.token)
        holders = session.scheduler.call(ask, live=list(by_address), running=not job.shuffles)  # readers would fail
        self._finished = {key: by_address[address] for key, address in holders.items()}
        finished = {piece for key in holders for piece in self._contents[key]}
        tasks = resume.remaining_tasks(job.plan, finished, self._displaced)
        if lost:
            self._losses.add(tasks, self._places, lost, error)
        self._locales, self._live = resume.replace_lost(self._locales, live), live
        self._places = resume.place_tasks(tasks, self._locales, live)
        self._workers.intersection_update(by_address)  # in place, for the progress bar
        self._workers.update(by_address)
        self._is_resumed = True
        self._is_crowded = any(locale.address not in by_address for locale in self._locales)
        if self._is_crowded and (self._fit.is_tight or 2 * peak_bytes(job.plan) > job.budget):
            self._fit = self._fit._replace(is_tight=True)
            return all(session.call("can_spill", dict.fromkeys(by_address, ())).values())
        return True

    def _has_moved_input(self) -> bool:
        """Another thread may replay an input at any time, in chunks that are not those of the plan."""
        with self._session.lock:
            return any(dist_array.moved > self._job.planned for dist_array in self._job.inputs())

    def _can_use(self, locale: Locale) -> bool:
        """Whether the plan suits it: a worker that has joined since may be smaller."""
        needs_gpu = self._job.key.machine.only_gpus
        return locale._budget >= min(each._budget for each in self._locales) and bool(locale._gpu or not needs_gpu)

    def _stop_tasks(self) -> None:
        """Dask cannot stop a task that has started."""
        for address in self._workers if self._session.is_open else ():
            self._session.send("progress", {address: (self.token, True)})

    @staticmethod
    def _release(futures: Mapping[str, "Future[Any]"]) -> None:
        for future in futures.values():
            future.release()
