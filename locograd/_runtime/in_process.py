"""Runs a plan in this process, on threads."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from locograd._backend import Array
from locograd._chunks import cells
from locograd._kernels.cuda import namespace_for
from locograd._plan.data import Task
from locograd._runtime.execute import OpFailure, run_task
from locograd._runtime.holding import Holding
from locograd._runtime.job import Job, Run
from locograd._runtime.meters import LocalMeter
from locograd._runtime.tally import Tally, counting


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    with _thread_pools().limit(limits=count, user_api="blas"):
        yield


def run_in_process(job: Job, threads: int, device: str) -> Run:
    xp = namespace_for(device)
    plan, arguments = job.plan, job.arguments()
    pieces = {piece: job.payloads[slot].arrays[cell] for piece, (slot, cell) in plan.given.items()}
    readers = Counter(plan.readers)

    def finish(task: Task, given: dict[int, Array]) -> None:
        pieces.update(given)
        readers.subtract(list(task.takes))
        for piece in [*task.takes, *given]:
            if not readers[piece]:
                del pieces[piece]

    def run(task: Task) -> dict[int, Array]:
        return counting(tally, run_task, task, plan.programs, pieces, arguments, xp)

    tally = Tally()
    try:
        with LocalMeter(plan, tally), ExitStack() as at_end:
            if not plan.has_lanes or xp.on_device:
                for task in plan.tasks:
                    finish(task, run(task))
                pieces = xp.fetch(pieces)
            else:
                at_end.enter_context(blas_threads(1))
                pool = at_end.enter_context(ThreadPoolExecutor(threads, "locograd"))
                at_end.callback(setattr, tally, "is_cancelled", True)  # or Ctrl-C would wait for whole tasks
                running: deque[tuple[Task, Future[dict[int, Array]]]] = deque()
                for task in plan.tasks:
                    while len(running) == threads or any(piece not in pieces for piece in task.takes):
                        finish(running[0][0], running.popleft()[1].result())
                    running.append((task, pool.submit(run, task)))
                while running:
                    finish(running[0][0], running.popleft()[1].result())
    except OpFailure as failure:
        job.fail(failure)

    kept = []
    for spec, result in zip(job.specs[job.fetched :], plan.results[job.fetched :], strict=True):
        kept.append(Holding(spec, result.edges))
        kept[-1].arrays = {cell: pieces[piece] for cell, piece in zip(cells(result.edges), result.pieces, strict=True)}
    return Run(kept, job.values(pieces))
