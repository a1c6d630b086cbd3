"""Plans and runs a computation again when a worker is lost, for as long as its inputs can be had."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

from locograd._base.errors import GaveUp, LocaleLostError, WorkerLost
from locograd._base.modes import in_context_copy
from locograd._graph import Node
from locograd._plan.key import describe
from locograd._runtime.client.distributed_array import ArraysLost, DistributedArray
from locograd._runtime.client.job import Execution
from locograd._runtime.client.runners.resident import ResidentExecution
from locograd._runtime.recovery.replay import IS_REPLAYING, restore

_Start = Callable[..., Execution]
_MOST_WORKERS = 4  # a computation that loses so many is probably what kills them
_MOST_ATTEMPTS = 24
IS_LATE = ContextVar("is_late", default=False)  # a step is started again after the user's program has gone on


class Attempts:
    """The attempts at one computation. `start` plans it for the workers of the moment, and starts it."""

    def __init__(self, start: _Start, fetch: Sequence[Node], keep: Sequence[Node], **options: bool) -> None:
        self._start, self._outputs = start, [*fetch, *keep]
        self._attempt = partial(start, fetch, keep, **options)
        self._count = 0
        self._workers: set[str] = set()
        self._missed: set[DistributedArray] = set()

    def start(self, after: LocaleLostError | None = None) -> Execution:
        if after:
            self._recover_from(after)
        while True:
            try:
                execution = self._attempt_late() if after else self._attempt()
                break
            except LocaleLostError as error:
                self._recover_from(error)
        if isinstance(execution, ResidentExecution):  # still under way, so it may yet fail
            execution.retry = self.start
        return execution

    @in_context_copy
    def _attempt_late(self) -> Execution:
        IS_LATE.set(True)
        return self._attempt()

    def _recover_from(self, error: LocaleLostError) -> None:
        """Raises if another attempt would be of no use."""
        self._count += 1
        if isinstance(error, WorkerLost):
            self._workers.add(error.address)
        if isinstance(error, GaveUp) or (isinstance(error, ArraysLost) and IS_REPLAYING.get()):
            raise error
        if len(self._workers) >= _MOST_WORKERS or self._count >= _MOST_ATTEMPTS:
            raise GaveUp.after(self._count, error) from None
        inputs = [payload for payload in describe(self._outputs).payloads if isinstance(payload, DistributedArray)]
        for dist_array in inputs:
            if (pending := dist_array.pending) and not pending.failure:
                pending.result()  # the step before this one goes first
        if isinstance(error, ArraysLost):
            self._rebuild(error)
        else:
            for session in {dist_array.session for dist_array in inputs}:
                if session and session.is_open and session.recorder:
                    session.recorder.repair()

    def _rebuild(self, error: ArraysLost) -> None:
        """What was only remembered is recomputed by the next plan. Missing it twice means that it is an input."""
        lost = [dist_array for dist_array in error.dist_arrays if not dist_array.is_alive()]
        if self._missed.intersection(lost):
            raise error
        by_session = defaultdict(list)
        for dist_array in lost:
            if dist_array.can_be_rebuilt():
                by_session[dist_array.session].append(dist_array)
            else:
                self._missed.add(dist_array)
        for session, dist_arrays in by_session.items():
            assert session is not None
            restore(dist_arrays, session, self._compute)

    def _compute(self, nodes: Sequence[Node], repeated: bool) -> list[DistributedArray]:
        execution = Attempts(self._start, (), nodes, repeated=repeated, as_futures=not repeated).start()
        execution.wait()
        return execution.kept
