"""Overlaps training steps: while the workers run one, the client records the next."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple, NoReturn

from locograd._autodiff.deferred import defer
from locograd._base.chunks import sizes_of
from locograd._base.dtypes import BOOL
from locograd._base.errors import GradientError
from locograd._functions.elementwise import isfinite, logical_and
from locograd._graph import Node, Spec
from locograd._ops.layout import detach, skip_aliases, with_layout
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.totals import total_loss
from locograd._train.precision import SMALLEST_SCALE
from locograd._train.run import Progress, Run
from locograd._train.state.snapshot import Snapshot
from locograd._train.step import Batch, Step, aggregate, start_step
from locograd.optim._update import run_uninterrupted

_ADVICE = "Lower the learning rate, and look for NaNs and infinities in the data"
_MOST_PENDING = 2


class _PendingStep(NamedTuple):
    """A step that has started, and the snapshot that rolls it back."""

    step: Step
    batches: int
    rows: int
    before: Snapshot


class StepPipeline:
    """Tracks a run's pending steps. Records each in the history when it ends, and rolls it back if it fails."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pending: deque[_PendingStep] = deque()
        self._last: tuple[_PendingStep, Progress] | None = None  # finished, and the progress before it
        self._schedules_steps = run.scheduler_interval == "step"
        self._schedule_waits = self._schedules_steps and run._scheduler_follows_loss()
        self._most = 1 if self._schedule_waits or any(callback.waits for callback in run.callbacks) else _MOST_PENDING

    @contextmanager
    def rolling_back_on_error(self) -> Iterator[None]:
        """However the block is left, the run stands at a whole step, without gradients."""
        try:
            yield
        except BaseException:
            run_uninterrupted(self._roll_back)
            raise
        finally:
            self._run._zero_grad()

    def launch(self, batches: Sequence[Batch], before: Snapshot, start: Callable[..., Step] = start_step) -> None:
        """Start a step. Rolling it back restores `before`."""
        step = None
        try:
            step = start(self._run, batches)
            if self._schedules_steps and not self._schedule_waits:
                self._run._step_scheduler()
            self._pending.append(_PendingStep(step, len(batches), sum(batch.rows for batch in batches), before))
        except BaseException:
            if step:
                step.update.roll_back()
            before.restore()
            raise

    def look_ahead(self, steps_in_a_message: int) -> None:
        """Let two messages be pending, unless each step must end before the next."""
        if self._most > 1:
            self._most = _MOST_PENDING * steps_in_a_message

    def wait_for_slot(self) -> None:
        while len(self._pending) >= self._most:
            self._commit_oldest()

    def wait_all(self) -> None:
        while self._pending:
            self._commit_oldest()

    def finish(self) -> None:
        """Wait for all steps, and make sure that the last left the weights finite."""
        self.wait_all()
        self._check_weights()
        self._last = None

    def _commit_oldest(self) -> None:
        run, pending, progress = self._run, self._pending[0], self._run._progress
        step, measured = pending.step, pending.step.wait()
        loss = total_loss(aggregate(measured)) if step.loss is None else float(step.values[step.loss].item())
        # A mean of no rows is NaN, but has no gradient.
        is_empty = math.isnan(loss) and math.isfinite(total_loss(aggregate(measured), empty=0))
        is_empty = is_empty and self._weights_are_finite()
        if not math.isfinite(loss) and not is_empty:
            self._check_weights()
            self._fail(f"the loss is {loss}")
        if step.scale is not None and step.values[step.scale].item() < SMALLEST_SCALE:
            self._roll_back()
            self._fail("a gradient is still not finite, at the smallest loss scale,")
        if self._schedule_waits and not is_empty:
            run._step_scheduler(loss)

        def record() -> None:
            run.history.losses[progress.steps :] = [loss]
            in_epoch = (progress.epoch_steps + 1, progress.batch + pending.batches, progress.rows + (pending.rows or 1))
            totals = aggregate(measured, progress.totals)
            run._progress = Progress(progress.steps + 1, progress.epoch, *in_epoch, totals, is_begun=True)
            self._last = (pending, progress)
            if self._pending and self._pending[0] is pending:
                self._pending.popleft()

        run_uninterrupted(record)
        began, (run._step_began, device) = run._step_began, step.update.times()
        tokens = pending.rows * run._tokens_in_a_row
        run.timing._add_step(run._step_began - began, device, pending.rows, tokens)
        run._call_hooks("on_step_end")

    def _roll_back(self) -> None:
        for pending in reversed(self._pending):
            pending.step.update.roll_back()
            pending.before.restore()
        self._pending.clear()

    def _check_weights(self) -> None:
        """A gradient that is not finite shows only in the next loss, or here. Its step is then undone too."""
        self._roll_back()
        if self._last is None or self._weights_are_finite():
            return
        run, (pending, progress), self._last = self._run, self._last, None
        self._pending.append(pending)
        run._progress = progress
        del run.history.losses[progress.steps :]
        self._roll_back()
        outcome = "keeps its weights from" if self._weights_are_finite() else "had lost its weights"
        self._fail("a gradient is not finite", outcome)

    def _fail(self, cause: str, outcome: str = "keeps its weights from") -> NoReturn:
        step = self._run.step_count + 1
        raise GradientError(f"{cause} at step {step}, and the model {outcome} before that step. {_ADVICE}")

    def _weights_are_finite(self) -> bool:
        trained = (p for p in self._run.optimizer._parameters() if p.requires_grad)  # a frozen mask may hold -inf
        nodes = [_as_held(parameter)._node for parameter in trained]
        return not nodes or bool(Tensor(defer(_all_finite, nodes, [Spec.of((), BOOL)])[0]))


def _all_finite(*nodes: Node) -> list[Node]:
    return [reduce(logical_and, (isfinite(Tensor(node)).all() for node in nodes))._node]


def _as_held(parameter: Tensor) -> Tensor:
    """In the shards in which a step has left it, so that it is checked where it is, and not gathered."""
    node = detach(parameter._node)
    if not isinstance(held := skip_aliases(node).payload, DistributedArray):
        return parameter
    return Tensor(with_layout(node, tuple(map(sizes_of, held.arrangement.edges)), node.spec.locales))
