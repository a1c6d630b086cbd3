"""The progress of a run, from the tallies of the processes that work on it."""

from collections.abc import Collection, Hashable
from concurrent.futures import Future as Promise
from contextlib import suppress
from typing import Any

from locograd._base.errors import LocogradError
from locograd._base.progress import ProgressIndicator
from locograd._plan.data import Plan
from locograd._runtime.client.session import Session
from locograd._runtime.common.progress_counter import ProgressCounter


class _RunMeter(ProgressIndicator):
    def __init__(self, plan: Plan) -> None:
        super().__init__("computing", None, "chunk")
        self._plan = plan

    def measure(self) -> None:
        if self.total is None:  # only now, for most runs are over before anything is drawn
            self.total = sum(len(work.points) for task in self._plan.tasks for work in task.works)
            if any(step.name == "write" for program in self._plan.programs for step in program.prologue + program.body):
                self.label = "saving"


class LocalMeter(_RunMeter):
    def __init__(self, plan: Plan, tally: ProgressCounter) -> None:
        super().__init__(plan)
        self._tally = tally

    def measure(self) -> None:
        super().measure()
        self.done = self._tally.chunks


class ClusterMeter(_RunMeter):
    def __init__(self, plan: Plan, session: Session, addresses: Collection[str], run: Hashable) -> None:
        super().__init__(plan)
        self._session, self._addresses, self._run = session, addresses, run
        self._asked: Promise[Any] | None = None

    def measure(self) -> None:
        super().measure()
        if not self._session.is_open or (self._asked and not self._asked.done()):
            return
        with suppress(LocogradError):  # a failure is for the run itself to find
            asked, self._asked = self._asked, None
            if asked and not asked.cancelled() and not asked.exception() and "replies" in asked.result():
                self.done = min(sum(self._session.receive(asked).values()), self.total or 0)
            self._asked = self._session.send("tally", dict.fromkeys(self._addresses, (self._run,)))
