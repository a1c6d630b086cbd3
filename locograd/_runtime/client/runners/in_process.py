"""The runner for when there is no cluster: runs a plan in this process, on threads."""

from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

from locograd._backends.namespace import Array
from locograd._base.chunks import chunk_indices
from locograd._kernels.cuda import namespace_for
from locograd._plan.data import Task
from locograd._plan.schedule.order import as_one_task
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.progress import LocalProgress
from locograd._runtime.common.execute import OpFailure, run_task, with_blas_threads
from locograd._runtime.common.progress_counter import ProgressCounter, call_with_counter
from locograd._runtime.transport.collectives import run_together


def run_in_process(job: Job, threads: int, device: str) -> Execution:
    xp = namespace_for(device)
    plan, arguments = job.plan, {slot: job.payloads[slot] for slot in job.plan.argument_slots}
    pieces = {piece: job.payloads[slot].arrays[index] for piece, (slot, index) in plan.given.items()}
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
            if not plan.is_threaded or xp.on_device:
                for task in steps:
                    finish(task, run(task))
                pieces = xp.fetch(pieces)
            else:
                with_blas_threads(1, run_on_threads)
    except OpFailure as failure:
        job.fail(failure)

    kept = []
    for spec, result in zip(job.specs[job.fetched :], plan.results[job.fetched :], strict=True):
        kept.append(DistributedArray(spec, result.edges))
        kept[-1].arrays = dict(zip(chunk_indices(result.edges), (pieces[p] for p in result.pieces), strict=True))
    return Execution(kept, job.values(pieces))
