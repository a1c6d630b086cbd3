"""The runner for when there is no cluster: runs a plan in this process, on threads."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from locograd._backends.cuda import on_host, where_it_is
from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import ChunkIndex, chunk_indices
from locograd._kernels.cuda import GpuNamespace, Replayer, Step, namespace_for
from locograd._plan.cost import peak_bytes
from locograd._plan.data import Plan, Task
from locograd._plan.schedule.order import as_one_task
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.progress import LocalProgress
from locograd._runtime.common.execute import OpFailure, computing_on, run_task, with_blas_threads
from locograd._runtime.common.progress_counter import ProgressCounter, call_with_counter
from locograd._runtime.transport.collectives import run_together

_REPLAYERS: WeakKeyDictionary[Plan, dict[GpuNamespace, Replayer]] = WeakKeyDictionary()


def run_in_process(job: Job, threads: int, device: str) -> Execution:
    xp = namespace_for(device)
    plan, arguments = job.plan, {slot: job.payloads[slot] for slot in job.plan.argument_slots}
    pieces = {piece: _chunk_for(xp, job.payloads[slot], index) for piece, (slot, index) in plan.given.items()}
    readers = Counter(plan.readers)
    steps: dict[Task, list[Task]] = {}  # a collective is one step, with its shares
    for collective, together in groupby(plan.tasks, key=lambda task: task.collective):
        tasks = list(together)
        steps.update({as_one_task(tasks): tasks} if collective else {task: [] for task in tasks})

    def finish(task: Task, given: dict[int, Array]) -> None:
        pieces.update(given)
        readers.subtract(list(task.takes))
        for piece in [*task.takes, *given]:
            if not readers[piece]:
                del pieces[piece]

    def run(task: Task) -> dict[int, Array]:
        if shares := steps[task]:
            return run_together(shares, pieces, range(plan.locales), xp)
        return call_with_counter(counter, run_task, task, plan.programs, pieces, arguments, xp)

    def run_in_turn() -> None:
        for task in steps:
            finish(task, run(task))

    def run_as_step(given: dict[int, Array], values: Mapping[int, Any]) -> None:
        nonlocal pieces, arguments, readers
        pieces, arguments, readers = given, dict(values), Counter(plan.readers)
        run_in_turn()

    def run_on_threads() -> None:
        with ThreadPoolExecutor(threads, "locograd") as pool:
            try:
                running: deque[tuple[Task, Future[dict[int, Array]]]] = deque()
                for task in steps:
                    while len(running) == threads or any(piece not in pieces for piece in task.takes):
                        finish(running[0][0], running.popleft()[1].result())
                    running.append((task, pool.submit(run, task)))
                while running:
                    finish(running[0][0], running.popleft()[1].result())
            finally:
                counter.is_cancelled = True  # or Ctrl-C would wait for whole tasks

    counter = ProgressCounter()
    try:
        with LocalProgress(plan, counter):
            if isinstance(xp, GpuNamespace):
                pieces = _run_on_gpu(xp, job, run_as_step, pieces, arguments)
            elif not plan.is_threaded:
                run_in_turn()
            else:
                with_blas_threads(1, run_on_threads)
    except OpFailure as failure:
        job.fail(failure)

    kept = []
    for spec, result in zip(job.specs[job.fetched :], plan.results[job.fetched :], strict=True):
        kept.append(DistributedArray(spec, result.edges))
        kept[-1].arrays = dict(zip(chunk_indices(result.edges), (pieces[p] for p in result.pieces), strict=True))
    return Execution(kept, job.values(pieces))


def _chunk_for(xp: Namespace, dist_array: DistributedArray, index: ChunkIndex) -> Array:
    assert dist_array.arrays is not None
    if not xp.on_device:
        return on_host(dist_array.arrays[index])
    dist_array.arrays[index] = xp.keep(dist_array.arrays[index])  # so that it goes up only once
    return dist_array.arrays[index]


def _run_on_gpu(
    xp: GpuNamespace, job: Job, compute: Callable[..., None], given: dict[int, Array], arguments: Mapping[int, Any]
) -> dict[int, Array]:
    """The fetched pieces on the host, and the others kept on the device."""
    plan, results = job.plan, job.plan.results
    wanted = (
        [piece for result in some for piece in result.pieces]
        for some in (results[: job.fetched], results[job.fetched :])
    )
    step, replayers = Step(compute, *wanted), _REPLAYERS.setdefault(plan, {})
    if job.key.repeated and xp not in replayers and peak_bytes(plan) <= xp.graph_bytes:  # so its inputs fit at once
        replayers[xp] = Replayer(xp, peak_bytes(plan))
    with computing_on(xp):
        if replayer := replayers.get(xp):
            fetched, kept = replayer.run(step, {piece: xp.asarray(chunk) for piece, chunk in given.items()}, arguments)
        else:
            compute(given, arguments)
            fetched = xp.fetch({piece: where_it_is(given[piece]) for piece in step.fetched})
            kept = {piece: given[piece] for piece in step.kept}
        return fetched | xp.keep_all(kept)
