"""Runs one worker's tasks for each resident step, on a dedicated thread."""

import asyncio
import socket
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future as Promise
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
from distributed import Worker

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._kernels.cuda import Replayer, Step
from locograd._ops.checksums import with_checksums
from locograd._runtime.common.execute import with_blas_threads
from locograd._runtime.common.messages import CHECKSUMS, SECONDS, ResidentId, StepRequest, unpack_arguments
from locograd._runtime.common.plan_parts import unpack_part
from locograd._runtime.common.progress_counter import call_with_counter, counter_for
from locograd._runtime.dask import adapter
from locograd._runtime.transport.control import WorkerControl
from locograd._runtime.transport.exchange import Exchange, StepAborted
from locograd._runtime.transport.gpu_exchange import GpuExchange
from locograd._runtime.transport.nccl_exchange import NcclExchange, use_interface_of
from locograd._runtime.transport.routing import hosts_of
from locograd._runtime.worker.dataflow import Dataflow
from locograd._runtime.worker.devices import namespace_of

_Pieces = dict[int, Array]


class StepExecutor:
    """One worker's member of a process group. It caches plans, and stops for good at the first failure."""

    def __init__(
        self,
        worker: Worker,
        group: str,
        addresses: list[str],
        held: dict[ResidentId, Array],
        release: Callable[[list[ResidentId]], None],
        share_memory: bool,
    ) -> None:
        self._xp = xp = namespace_of(worker)
        kind = partial(GpuExchange, xp) if isinstance(xp, CupyNamespace) else Exchange
        self.exchange: Exchange = kind(worker, group, addresses, share_memory)
        self._held, self._threads = held, adapter.threads_of(worker)
        self._group, self._release = group, release
        self._plans: dict[int, Dataflow] = {}
        self._replayers: dict[int, Replayer] = {}
        self.nccl: NcclExchange | None = None
        self._ip, self._ranks = worker.ip, len(addresses)
        self._hosts: tuple[int, ...] = ()
        self._waiting: dict[int, tuple[StepRequest, Promise[dict[int, Array]], bool]] = {}
        self._outcomes: dict[int, Promise[dict[int, Array]]] = {}  # until the client has them
        self._started = 0
        self._control: WorkerControl | None = None
        self._changed = threading.Condition()
        self._is_destroyed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="locograd-steps", daemon=True)

    def start(self, reach: list[set[int]]) -> None:
        """`reach` has, for each rank, those whose memory it can map. Two workers share memory only if both can."""
        if shared := self.exchange.shared:
            shared.keep_only({peer for peer in reach[self.exchange.rank] if self.exchange.rank in reach[peer]})
        self._hosts = hosts_of(reach)
        self._thread.start()

    def load_nccl(self) -> bytes:
        """Rank 0 returns the id by which all join."""
        assert isinstance(self._xp, CupyNamespace)
        self._xp.activate()
        use_interface_of(self._ip)
        self.nccl = NcclExchange(self._xp, self.exchange.rank, self._ranks, self.exchange.check)
        return b"" if self.exchange.rank else self.nccl.communicator.new_id()

    def leave_nccl(self) -> None:
        """On a thread of its own, since aborting waits for the device."""
        nccl, self.nccl = self.nccl, None
        if nccl:
            threading.Thread(target=nccl.abort, name="locograd-abort", daemon=True).start()

    def adopt(self, sender: int | None, connection: socket.socket) -> None:
        """Takes a connection from the worker of this rank, or else from the client."""
        if sender is not None:
            return self.exchange.wire.adopt(sender, connection)
        with self._changed:
            if self.exchange.stopped or self._control:
                return connection.close()
            self._control = WorkerControl(connection, self._take_request)

    def submit(self, step: StepRequest, released: list[ResidentId], is_direct: bool = False) -> None:
        """On the event loop. A step may come both by the control connection and by the scheduler."""
        with self._changed:
            if step.number < self._started or step.number in self._waiting:
                return
        self._release(released)
        with self._changed:
            if not self.exchange.stopped:
                self._waiting[step.number] = (step, self._outcomes.setdefault(step.number, Promise()), is_direct)
                self._changed.notify()

    async def outcome(self, number: int) -> dict[int, Array]:
        """Waits for the fetched pieces of a step, whose request may not have arrived yet."""
        with self._changed:
            if number not in self._outcomes and (self.exchange.stopped or number < self._started):
                raise StepAborted
            promise = self._outcomes.setdefault(number, Promise())
        try:
            return await asyncio.wrap_future(promise)
        finally:
            self._outcomes.pop(number, None)

    def stop(self) -> None:
        self._give_up()
        self._is_destroyed.set()
        self.leave_nccl()
        if self._thread.ident is None:
            self._close()

    def _give_up(self) -> None:
        with self._changed:
            self.exchange.stop()
            for promise in list(self._outcomes.values()):
                if not promise.done() and not promise.running():
                    promise.set_exception(StepAborted())
            self._waiting.clear()
            self._changed.notify()

    def _take_request(self, answered: list[int], step: StepRequest, released: list[ResidentId]) -> None:
        for number in answered:
            self._outcomes.pop(number, None)
        self.submit(step, released, is_direct=True)

    def _close(self) -> None:
        control, self._control = self._control, None
        if control:
            control.close()
        # Peers would take closed connections for a lost worker, and might tell the client before it hears the cause.
        self._is_destroyed.wait()
        self.exchange.close()
        self._replayers.clear()

    def _serve(self) -> None:
        for number in count():
            with self._changed:
                while number not in self._waiting and not self.exchange.stopped:
                    self._changed.wait()
                if self.exchange.stopped:
                    break
                step, promise, is_direct = self._waiting.pop(number)
                promise.set_running_or_notify_cancel()
                self._started += 1
            run = partial(call_with_counter, counter_for((self._group, number)), self._run, step)
            try:
                promise.set_result(with_blas_threads(self._threads, run) if self._threads > 1 else run())
            except Exception as error:
                _drop_locals(error)
                promise.set_exception(error)
                self._give_up()
            else:
                if is_direct and self._control:
                    self._control.reply(number, promise.result())
        self._close()

    def _run(self, step: StepRequest) -> dict[int, Array]:
        exchange, xp, seconds = self.exchange, self._xp, self._xp.stopwatch()
        if step.new_plan is not None:
            self._plans[step.plan] = Dataflow(unpack_part(step.new_plan), self._hosts, self.nccl is not None)
        if step.stale_plan is not None:
            del self._plans[step.stale_plan]
            self._replayers.pop(step.stale_plan, None)
        local, arguments = self._plans[step.plan], unpack_arguments(step.arguments)
        try:
            pieces = {piece: self._held[name] for piece, name in step.given.items()}
        except KeyError:
            raise LocaleLostError("a copy of an input was dropped after the step was sent") from None
        exchange.begin(step.number)
        run = partial(self._compute_on_gpu if xp.on_device else self._compute, step, local, pieces, arguments)
        (fetched, kept), checksums = with_checksums(run, step.fetched < len(local.results))
        exchange.end()
        fetched[SECONDS] = seconds()  # a GPU has now finished too
        if checksums:
            fetched[CHECKSUMS] = checksums

        # The old state is untouched, so a step that fails anywhere has changed nothing.
        with self._changed:
            exchange.check()
            self._held.update({(step.serial, piece): array for piece, array in kept.items()})
        return fetched

    def _compute(self, step: StepRequest, flow: Dataflow, pieces: _Pieces, arguments: Any) -> tuple[_Pieces, _Pieces]:
        """What is fetched, and what is kept."""
        flow.run(pieces, arguments, self.exchange, self._xp)
        fetched, kept = _split(flow, step.fetched)
        return {piece: pieces[piece] for piece in fetched}, {piece: pieces[piece] for piece in kept}

    def _compute_on_gpu(
        self, step: StepRequest, flow: Dataflow, pieces: _Pieces, arguments: Any
    ) -> tuple[_Pieces, _Pieces]:
        xp, nccl = self._xp, self.nccl
        assert isinstance(xp, CupyNamespace)
        self.exchange.check()  # or NCCL may be gone

        def compute(given: _Pieces, values: Any) -> None:
            flow.run(given, values, nccl or self.exchange, xp)
            if nccl:
                nccl.end()

        with xp.computing():
            for piece in [piece for piece, array in pieces.items() if isinstance(array, np.ndarray)]:
                pieces[piece] = self._held[step.given[piece]] = xp.asarray(pieces[piece])  # it goes up only once
            if step.plan not in self._replayers:
                working = max((program.working_bytes for program in flow.programs.values()), default=0)
                nbytes = working + 2 * sum(array.nbytes for array in pieces.values())
                self._replayers[step.plan] = Replayer(xp, None if flow.communicating else nbytes)
            return self._replayers[step.plan].run(Step(compute, *_split(flow, step.fetched)), pieces, arguments)


def _split(flow: Dataflow, fetched: int) -> tuple[list[int], list[int]]:
    return list(chain(*flow.results[:fetched])), list(chain(*flow.results[fetched:]))


def _drop_locals(error: BaseException | None) -> None:
    """An error's frames hold the step's arrays and shared memory, in a cycle that an idle worker never collects."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
