"""Starts computations that build on each other without waiting for each, and sends several in one message."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Self

from locograd._base.modes import ModeScope
from locograd._graph import Node
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution
from locograd._runtime.client.runners.resident import STEPS_IN_A_MESSAGE, ResidentExecution

_MOST_IN_A_MESSAGE = 24  # two messages must end within the wait of a round of replicas
_SECONDS_IN_A_MESSAGE = 0.5  # of work, for which a progress bar stands still
_SENT_ALONE = 3  # first computations, which idle workers take while the client prepares a message
_MOST_BYTES = 64 << 20


class Pipeline:
    """A context manager. Up to two messages are under way, so that the workers never wait for the client.

    A computation holds its inputs until it is known to have ended, so that it can run again. `room` bounds those bytes.
    """

    def __init__(self, start: Callable[..., Execution], room: int) -> None:
        self._start, self._room = start, min(room, _MOST_BYTES)
        self._running: deque[tuple[ResidentExecution, int]] = deque()
        self._seconds = _SECONDS_IN_A_MESSAGE  # that a computation takes, or somewhat more

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing is left running unless an error or Ctrl-C has come."""
        while self._running:
            self._running.pop()[0].abandon()

    def submit(self, nodes: Sequence[Node], nbytes: int) -> list[DistributedArray]:
        """Arrays for `nodes`, which take `nbytes` on a locale. Only further computations may use them as yet."""
        while any((running := execution.running()) and not running[1].is_active for execution, _ in self._running):
            self._wait_for_oldest()  # it runs again; what came after it now would fail for lack of its results
        count = int(min(_MOST_IN_A_MESSAGE, _SECONDS_IN_A_MESSAGE / self._seconds, self._room / 2 / (nbytes + 1)))
        with ModeScope((STEPS_IN_A_MESSAGE, count if len(self._running) >= _SENT_ALONE else 1)):
            execution = self._start((), nodes, repeated=True)
            if isinstance(execution, ResidentExecution):
                self._running.append((execution, nbytes))
        while len(self._running) > 2 * count or sum(held for _, held in self._running) > self._room:
            self._wait_for_oldest()
        return execution.kept

    def run(self, nodes: Sequence[Node], test: Node | None = None) -> tuple[list[DistributedArray], bool]:
        """Waits for all so far, and then for `nodes`. Also says whether `test` is true."""
        while self._running:
            self._wait_for_oldest()
        execution = self._start([test] if test else [], nodes, repeated=True)
        holds = all(execution.wait())
        return execution.kept, holds

    def _wait_for_oldest(self) -> None:
        execution = self._running[0][0]
        execution.wait()
        self._running.popleft()
        self._seconds = max(execution.seconds_on_workers() or 0, self._seconds / 2, 1e-6)
