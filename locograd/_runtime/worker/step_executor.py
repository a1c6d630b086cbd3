"""One worker's part in a team: a thread that runs its tasks of each step, in order."""

import asyncio
import pickle
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future as Promise
from functools import partial
from itertools import count
from typing import NamedTuple

from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._plan.data import Plan
from locograd._runtime.client.distributed_array import ResidentId
from locograd._runtime.client.job import unpacked_arguments
from locograd._runtime.client.runners.in_process import with_blas_threads
from locograd._runtime.common.execute import run_task
from locograd._runtime.common.progress_counter import call_with_counter, counter_for
from locograd._runtime.dask import adapter
from locograd._runtime.transport.control_pipe import WorkerEnd
from locograd._runtime.transport.exchange import Disbanded, Exchange, Routes
from locograd._runtime.transport.gpu_exchange import DeviceExchange
from locograd._runtime.transport.shared_memory import where_possible
from locograd._runtime.worker.devices import namespace_of

SECONDS = -1  # in a reply, beside the pieces: how long the step took here


class Step(NamedTuple):
    number: int  # messages may overtake each other
    plan: int
    new_plan: bytes | None
    stale_plan: int | None
    serial: int  # names what it keeps
    fetched: int
    arguments: bytes
    given: dict[int, ResidentId]


class _Part:
    """What this worker does of a plan."""

    def __init__(self, plan: Plan, rank: int) -> None:
        self.plan, self.routes = plan, Routes(plan)
        self.tasks = [(number, task) for number, task in enumerate(plan.tasks) if task.locale == rank]
        self.arrivals = {
            piece: number for number, task in enumerate(plan.tasks) if task.destination == rank for piece in task.gives
        }
        self.results = [
            [piece for piece in result.pieces if plan.pieces[piece].locale == rank] for result in plan.results
        ]


class StepExecutor:
    def __init__(
        self,
        worker: Worker,
        team: str,
        addresses: list[str],
        held: dict[ResidentId, Array],
        release: Callable[[list[ResidentId]], None],
        share_memory: bool,
    ) -> None:
        self._xp = xp = namespace_of(worker)
        kind = partial(DeviceExchange, xp) if isinstance(xp, CupyNamespace) else Exchange
        self.exchange: Exchange = kind(worker, team, addresses, share_memory)
        self._held, self._threads = held, adapter.threads_of(worker)
        self._team, self._release = team, release
        self._parts: dict[int, _Part] = {}
        self._waiting: dict[int, tuple[Step, Promise[dict[int, Array]], bool]] = {}
        self._outcomes: dict[int, Promise[dict[int, Array]]] = {}  # until the client has them
        self._started = 0
        self.line = where_possible(WorkerEnd, self._take_order) if share_memory else None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="locograd-steps", daemon=True)

    def start(self, reach: list[set[int]]) -> None:
        self.exchange.agree(reach)
        self._thread.start()

    def submit(self, step: Step, by_line: bool = False) -> None:
        with self._changed:
            if not self.exchange.stopped:
                self._waiting[step.number] = (step, self._outcomes.setdefault(step.number, Promise()), by_line)
                self._changed.notify()

    async def outcome(self, number: int) -> dict[int, Array]:
        """Of a step, which may not have come yet."""
        with self._changed:
            if number not in self._outcomes and (self.exchange.stopped or number < self._started):
                raise Disbanded
            promise = self._outcomes.setdefault(number, Promise())
        try:
            return await asyncio.wrap_future(promise)
        finally:
            self._outcomes.pop(number, None)

    def stop(self) -> None:
        with self._changed:
            self.exchange.stop()
            for promise in list(self._outcomes.values()):
                if not promise.done() and not promise.running():
                    promise.set_exception(Disbanded())
            self._waiting.clear()
            self._changed.notify()
        if self._thread.ident is None:
            self._close()

    def _take_order(self, answered: list[int], step: Step, released: list[ResidentId]) -> None:
        for number in answered:
            self._outcomes.pop(number, None)
        self._release(released)
        self.submit(step, by_line=True)

    def _close(self) -> None:
        self.exchange.close()
        line, self.line = self.line, None
        if line:
            line.close()

    def _serve(self) -> None:
        for number in count():
            with self._changed:
                while number not in self._waiting and not self.exchange.stopped:
                    self._changed.wait()
                if self.exchange.stopped:
                    return self._close()
                step, promise, by_line = self._waiting.pop(number)
                promise.set_running_or_notify_cancel()
                self._started += 1
            try:
                promise.set_result(call_with_counter(counter_for((self._team, number)), self._run_on_threads, step))
            except Exception as error:
                _drop_locals(error)
                promise.set_exception(error)
                self.stop()
            else:
                if by_line and self.line:
                    self.line.reply(number, promise.result())

    def _run_on_threads(self, step: Step) -> dict[int, Array]:
        return with_blas_threads(self._threads, partial(self._run, step)) if self._threads > 1 else self._run(step)

    def _run(self, step: Step) -> dict[int, Array]:
        exchange, xp, seconds = self.exchange, self._xp, self._xp.stopwatch()
        if step.new_plan is not None:
            self._parts[step.plan] = _Part(pickle.loads(step.new_plan), exchange.rank)
        if step.stale_plan is not None:
            del self._parts[step.stale_plan]
        part, arguments = self._parts[step.plan], unpacked_arguments(step.arguments)
        if xp.on_device:  # what came from the host goes up once
            self._held.update({name: xp.asarray(self._held[name]) for name in step.given.values()})
        pieces = {piece: self._held[name] for piece, name in step.given.items()}
        readers = Counter(part.plan.readers)

        exchange.begin(step.number, part.routes)
        for number, task in part.tasks:
            for piece in task.takes:
                if piece not in pieces:
                    pieces.update(exchange.receive(part.arrivals[piece]))
            given = run_task(task, part.plan.programs, pieces, arguments, xp)
            if task.destination is None:
                pieces.update(given)
            else:
                exchange.send(number, given)
            for piece in task.takes:
                readers[piece] -= 1
                if not readers[piece]:
                    del pieces[piece]
            exchange.check()
        exchange.end()
        fetched = xp.fetch({piece: pieces[piece] for result in part.results[: step.fetched] for piece in result})
        fetched[SECONDS] = seconds()  # a GPU has now finished too

        # The old state is untouched, so a step that fails anywhere has changed nothing.
        with self._changed:
            exchange.check()
            for result in part.results[step.fetched :]:
                self._held.update({(step.serial, piece): pieces[piece] for piece in result})
        return fetched


def _drop_locals(error: BaseException | None) -> None:
    """An error's frames hold the step's arrays and shared memory, in a cycle that an idle worker never collects."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
