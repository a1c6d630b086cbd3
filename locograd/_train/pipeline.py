"""Steps that have started but not ended: each is entered in the run's books when it ends, or is undone."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple, NoReturn

from locograd._base.errors import GradientError
from locograd._functions.elementwise import isfinite, logical_and
from locograd._train.aggregation.totals import loss_of
from locograd._train.precision import SMALLEST_SCALE
from locograd._train.run import Done, Run
from locograd._train.state.snapshot import Snapshot
from locograd._train.step import Batch, Step, pooled, start_step
from locograd.optim._update import run_uninterrupted

_ADVICE = "Lower the learning rate, and look for NaNs and infinities in the data"
_IN_FLIGHT = 2  # while the workers run one step, the next is recorded and waits there


class _Flight(NamedTuple):
    step: Step
    batches: int
    rows: int
    before: Snapshot


class StepPipeline:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._flights: deque[_Flight] = deque()
        self._last: tuple[_Flight, Done] | None = None  # the latest finished step, and where the run was before
        self._schedules_steps = run.scheduler_interval == "step"
        self._schedule_waits = self._schedules_steps and run._scheduler_follows_loss()
        self._most = 1 if self._schedule_waits or any(callback.waits for callback in run.callbacks) else _IN_FLIGHT

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """However the block is left, the run stands at a whole step, without gradients."""
        try:
            yield
        except BaseException:
            run_uninterrupted(self._roll_back)
            raise
        finally:
            self._run._zero_grad()

    def launch(self, batches: Sequence[Batch], before: Snapshot) -> None:
        """Start a step. Undoing it restores `before`."""
        step = None
        try:
            step = start_step(self._run, batches)
            if self._schedules_steps and not self._schedule_waits:
                self._run._step_scheduler()
            self._flights.append(_Flight(step, len(batches), sum(batch.rows for batch in batches), before))
        except BaseException:
            if step:
                step.update.roll_back()
            before.restore()
            raise

    def make_room(self) -> None:
        while len(self._flights) >= self._most:
            self._land()

    def land_all(self) -> None:
        while self._flights:
            self._land()

    def finish(self) -> None:
        """Land all steps, and make sure that the last left the weights finite."""
        self.land_all()
        self._check_weights()
        self._last = None

    def _land(self) -> None:
        run, flight, done = self._run, self._flights[0], self._run._done
        step, measured = flight.step, flight.step.wait()
        loss = loss_of(pooled(measured)) if step.loss is None else float(step.values[step.loss].item())
        # A mean of no rows is NaN, but has no gradient.
        is_empty = math.isnan(loss) and math.isfinite(loss_of(pooled(measured), empty=0)) and self._weights_are_finite()
        if not math.isfinite(loss) and not is_empty:
            self._check_weights()
            self._fail(f"the loss is {loss}")
        if step.scale is not None and step.values[step.scale].item() < SMALLEST_SCALE:
            self._roll_back()
            self._fail("a gradient is still not finite, at the smallest loss scale,")
        if self._schedule_waits and not is_empty:
            run._step_scheduler(loss)

        def record() -> None:
            run.history.losses[done.steps :] = [loss]
            in_epoch = (done.epoch_steps + 1, done.batch + flight.batches, done.rows + (flight.rows or 1))
            run._done = Done(done.steps + 1, done.epoch, *in_epoch, pooled(measured, done.totals), is_begun=True)
            self._last = (flight, done)
            if self._flights and self._flights[0] is flight:
                self._flights.popleft()

        run_uninterrupted(record)
        began, (run._step_began, device) = run._step_began, step.update.times()
        tokens = flight.rows * run._tokens_in_a_row
        run.timing._add_step(run._step_began - began, device, flight.rows, tokens)
        run._tell("on_step_end")

    def _roll_back(self) -> None:
        for flight in reversed(self._flights):
            flight.step.update.roll_back()
            flight.before.restore()
        self._flights.clear()

    def _check_weights(self) -> None:
        """A gradient that is not finite shows only in the next loss, or here. Its step is then undone too."""
        self._roll_back()
        if self._last is None or self._weights_are_finite():
            return
        run, (flight, done), self._last = self._run, self._last, None
        self._flights.append(flight)
        run._done = done
        del run.history.losses[done.steps :]
        self._roll_back()
        self._fail("a gradient is not finite", weights_are_lost=not self._weights_are_finite())

    def _fail(self, cause: str, weights_are_lost: bool = False) -> NoReturn:
        step, outcome = (
            self._run.step_count + 1,
            "had lost its weights" if weights_are_lost else "keeps its weights from",
        )
        raise GradientError(f"{cause} at step {step}, and the model {outcome} before that step. {_ADVICE}")

    def _weights_are_finite(self) -> bool:
        trained = (p for p in self._run.optimizer._parameters() if p.requires_grad)  # a frozen mask may hold -inf
        checks = [isfinite(parameter).all() for parameter in trained]
        return not checks or bool(reduce(logical_and, checks))
