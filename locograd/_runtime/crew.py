"""One worker's part in a team: a thread that runs its tasks of each step, in order."""

import pickle
import threading
from collections import Counter
from concurrent.futures import Future as Promise
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from distributed import Worker

from locograd._backend import Array
from locograd._device import Device
from locograd._plan.data import Plan
from locograd._runtime import dask_adapter
from locograd._runtime.device_exchange import DeviceExchange
from locograd._runtime.devices import namespace_of
from locograd._runtime.exchange import Disbanded, Exchange, Routes
from locograd._runtime.execute import run_task
from locograd._runtime.holding import ResidentId
from locograd._runtime.in_process import blas_threads
from locograd._runtime.job import unpacked_arguments
from locograd._runtime.tally import counting, tally_of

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


class Crew:
    def __init__(
        self,
        worker: Worker,
        team: str,
        addresses: list[str],
        held: dict[ResidentId, Array],
        share_memory: bool,
    ) -> None:
        self._xp = xp = namespace_of(worker)
        kind = partial(DeviceExchange, xp) if isinstance(xp, Device) else Exchange
        self.exchange: Exchange = kind(worker, team, addresses, share_memory)
        self._held, self._threads = held, dask_adapter.threads_of(worker)
        self._team = team
        self._parts: dict[int, _Part] = {}
        self._waiting: dict[int, tuple[Step, Promise[dict[int, Array]]]] = {}
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="locograd-steps", daemon=True)

    def start(self, reach: list[set[int]]) -> None:
        self.exchange.agree(reach)
        self._thread.start()

    def submit(self, step: Step) -> "Promise[dict[int, Array]]":
        promise: Promise[dict[int, Array]] = Promise()
        with self._changed:
            if self.exchange.stopped:
                raise Disbanded
            self._waiting[step.number] = (step, promise)
            self._changed.notify()
        return promise

    def stop(self) -> None:
        with self._changed:
            self.exchange.stop()
            for _, promise in self._waiting.values():
                promise.set_exception(Disbanded())
            self._waiting.clear()
            self._changed.notify()
        if self._thread.ident is None:
            self.exchange.close()

    def _serve(self) -> None:
        number = 0
        while True:
            with self._changed:
                while number not in self._waiting and not self.exchange.stopped:
                    self._changed.wait()
                if self.exchange.stopped:
                    return self.exchange.close()
                step, promise = self._waiting.pop(number)
            try:
                with blas_threads(self._threads) if self._threads > 1 else nullcontext():
                    promise.set_result(counting(tally_of((self._team, number)), self._run, step))
            except Exception as error:
                promise.set_exception(error)
                self.stop()
            number += 1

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
