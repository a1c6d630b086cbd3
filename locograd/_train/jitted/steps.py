"""Starts each step of a jitted `Trainer`: as a repeat of the one before if it can, and else from a recording."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from locograd._autodiff.guards import rule_caller
from locograd._autodiff.hooks import CALLS
from locograd._base.modes import ModeScope
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.jitted.repeater import Repeater
from locograd._train.jitted.rules import WatchedRules
from locograd._train.jitted.template import Observation, make_template, metric_tensors
from locograd._train.pipeline import StepPipeline
from locograd._train.schedulers import members
from locograd._train.state.attributes import is_built_in
from locograd._train.step import Batch, RecordedLoss, Step, start_step
from locograd._transforms.jitting.closure import Closure, Usage
from locograd._transforms.jitting.function import RecordingCache
from locograd._transforms.jitting.numbers import with_tensors
from locograd.optim import LBFGS

_MOST_MISSES = 4  # templates in a row that no step repeats, after which only one in `_RETRY` steps is tried
_RETRY = 32


class JittedSteps:
    """The steps of one epoch of `trainer`. `recordings` are of the function that its `_record_loss` is given."""

    def __init__(self, trainer: Any, recordings: RecordingCache, pipeline: StepPipeline, transform: Any) -> None:
        self._trainer, self._recordings, self._pipeline = trainer, recordings, pipeline
        self._repeater: Repeater | None = None
        self._misses = 0
        self._may_repeat = trainer.accumulate == 1 and not isinstance(trainer.optimizer, LBFGS)
        # Whether the program's own code sees each step, and so could tell how many have started.
        self._is_watched = not all(is_built_in(callback.on_step_end) for callback in trainer.callbacks)
        others = (transform, members(trainer.scheduler), trainer.metrics)
        self._sees_run = self._may_repeat and self._is_run_in(Closure(others, Usage()))
        self._seen: Observation | None = None
        self._closure_now: Callable[[], Closure] | None = None

    def launch(self, batches: Sequence[tuple[Callable[[], Sequence[Any]], int]]) -> None:
        """Takes, for each batch of the step, a function that gives it, and its rows."""
        trainer = self._trainer
        if self._may_repeat:
            ((load, rows),) = batches
            batch = load()
            if self._repeat(batch, rows):
                return
            batches, self._misses = [(lambda: batch, rows)], self._misses + 1
            is_tried = self._misses <= _MOST_MISSES or self._misses % _RETRY < 2
            if is_tried and all(isinstance(item, Tensor) for item in batch):
                self._seen = Observation(trainer, batch)
        trainer._zero_grad()
        recorded = [Batch(partial(self._record, load, rows), rows) for load, rows in batches]
        try:
            self._pipeline.launch(recorded, trainer._snapshot(), self._start)
        finally:
            self._seen = self._closure_now = None

    def _is_run_in(self, closure: Closure) -> bool:
        trainer = self._trainer
        return any(id(each) in closure.numbers for each in (trainer, trainer.history, trainer.history.losses))

    def _close(self) -> None:
        """Brings the run's tensors up to date."""
        if self._repeater:
            self._repeater.close()
        self._repeater = None
        self._pipeline.look_ahead(1)

    def finish(self) -> None:
        self._pipeline.wait_all()
        self._close()
        self._pipeline.finish()

    def _repeat(self, batch: Sequence[Any], rows: int) -> bool:
        if (repeater := self._repeater) is None:
            return False
        before, count = repeater.snapshot(), repeater.steps
        try:
            if step := repeater.start(batch, self._trainer.n_targets, rows):
                self._pipeline.launch([Batch(NotImplemented, rows)], before, lambda *_: step)
        except BaseException:
            repeater.roll_back_to(count)
            before.restore()
            raise
        if step is None:
            before.restore()
            self._close()
            return False
        self._misses = 0
        if not self._is_watched and not self._sees_run:
            self._pipeline.look_ahead(repeater.repetition.steps_in_a_message)
        return True

    def _record(self, load: Callable[[], Sequence[Any]], rows: int) -> RecordedLoss:
        recorded: RecordedLoss = self._trainer._record_loss(load(), rows, self._replay)
        if self._seen:
            self._seen.recorded = recorded
        return recorded

    def _replay(self, *arguments: Any) -> Any:
        copies: list[Any] = []
        given = [*arguments[:-1], with_tensors(arguments[-1], copies)]
        recording, closure, dependencies = self._recordings.find(given, {}, copies)
        keys = [STREAM.next_key() for _ in range(recording.draws)]
        appends = any(name is ... for _, name, _ in recording.assignments)  # tensors, to a list
        if appends or dependencies.volatile:
            self._seen = None
        if seen := self._seen:
            seen.closure_key, seen.closure_nodes, seen.keys = closure.key, [t._node for t in closure.tensors], keys
            seen.dependencies, self._closure_now = dependencies, closure.again
            self._sees_run |= self._is_run_in(closure)
        return recording.replay(closure, keys)

    def _start(self, run: Any, batches: Sequence[Batch]) -> Step:
        own = [metric for metric in run.metrics if self._is_watched and not is_built_in(metric.update)]
        handles = set(metric_tensors(own))
        rules, hook_calls = WatchedRules(), CALLS.count

        def call_rule(rule: Callable[[], Any]) -> Any:
            return rules.call(rule, self._closure_now) if self._seen and self._closure_now else rule()

        # Weakly, for a timer that the step starts on the client's event loop keeps a copy of the context.
        with ModeScope((rule_caller, weakref.proxy(call_rule))):
            step = start_step(run, batches)
        if CALLS.count != hook_calls:  # a repeat would not call them
            self._seen = None
        try:
            # A callback could keep a tensor that a metric then replaces, and which would never get its value.
            if self._seen and self._closure_now and handles == set(metric_tensors(own)):
                self._seen.dependencies = rules.added_to(self._seen.dependencies)
                template = make_template(run, step, self._seen, self._closure_now())
                self._repeater = Repeater(run, template) if template else None
        except BaseException:
            step.update.roll_back()
            raise
        return step
