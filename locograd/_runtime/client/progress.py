"""The progress bar of a computation, fed by the progress counters of the processes that work on it."""

from collections.abc import Collection, Hashable
from concurrent.futures import Future as Promise
from contextlib import suppress
from typing import Any

from locograd._base.errors import LocogradError
from locograd._base.progress import ProgressIndicator
from locograd._plan.data import Plan
from locograd._runtime.client.session import Session
from locograd._runtime.common.progress_counter import ProgressCounter


class LocalProgress(ProgressIndicator):
    """Counts the chunks of a plan that this process has finished."""

    def __init__(self, plan: Plan, counter: ProgressCounter) -> None:
        super().__init__("computing", None, "chunk")
        self._plan, self._counter = plan, counter

    def measure(self) -> None:
        if self.total is None:  # only now, for most computations are over before anything is drawn
            self.total = sum(len(work.points) for task in self._plan.tasks for work in task.works)
            if any(call.name == "write" for program in self._plan.programs for call in program.prologue + program.body):
                self.label = "saving"
        self.done = min(self._counter.chunks, self.total)


class ClusterProgress(LocalProgress):
    """Polls the workers for their counts, while a bar is showing."""

    def __init__(self, plan: Plan, session: Session, addresses: Collection[str], key: Hashable) -> None:
        super().__init__(plan, ProgressCounter())
        self._session, self._addresses, self._key = session, addresses, key
        self._asked: Promise[Any] | None = None

    def measure(self) -> None:
        if self._session.is_open and (not self._asked or self._asked.done()):
            with suppress(LocogradError):  # a failure is for the runner to find
                asked, self._asked = self._asked, None
                if asked and not asked.cancelled() and not asked.exception() and "replies" in asked.result():
                    self._counter.chunks = sum(self._session.receive(asked).values())
                self._asked = self._session.send("progress", dict.fromkeys(self._addresses, (self._key,)))
        super().measure()
