"""Takes the steps that repeat a template. Only the batch, the metrics and the optimizer's numbers run any Python."""

import threading
from collections.abc import Sequence
from operator import is_
from typing import Any

from locograd._autodiff.jitted import JitTrace, TracerError, jit_trace
from locograd._backends.namespace import Array
from locograd._base.modes import ModeScope
from locograd._graph import Node
from locograd._tensor.evaluation import as_state
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.decompose import BatchTensors
from locograd._train.jitted.template import Outline, StepTemplate, metric_tensors, stand_in
from locograd._train.jitted.traps import Traps
from locograd._train.run import Run
from locograd._train.state.snapshot import Snapshot
from locograd._train.step import RecordedLoss, Step
from locograd.optim._update import Update, run_uninterrupted


class Repeater:
    """While it repeats, the run's tensors and optimizer are out of date. Any use of one ends it, and updates them."""

    def __init__(self, run: Run, template: StepTemplate) -> None:
        self._run, self._template, self._settings = run, template, _settings_of(run)
        self.repetition, self.lock = template.repetition, threading.RLock()  # any thread may look at a tensor
        self.steps = 0  # that have started, and were not rolled back
        self._is_open = True
        self._metric_nodes = {0: template.metric_nodes}  # by step; stand-ins, until that step's results are wanted
        self._changed = sorted(each for each in template.kept if isinstance(each, int))
        self._traps: list[Traps] = []
        self._metric_traps: Traps | None = None

    def snapshot(self) -> Snapshot:
        """Of what a repeat changes at once, on the client."""
        run = self._run
        self._disarm_metrics()
        return Snapshot(None, run.metrics, run.scheduler if run.scheduler_interval == "step" else None)

    def start(self, batch: Sequence[Any], targets: int, rows: int) -> Step | None:
        """The next step. If it would differ from the template, this gives None, and the snapshot must be restored."""
        template, position = self._template, STREAM.position
        with self.lock:
            if not self._is_open or rows != template.parts.rows or not self._is_as_before(batch):
                return None
            numbers, keys = template.update.numbers(self.steps + 1), STREAM.next_key_values(template.draws)
            if numbers is None or (recorded := self._record(batch, targets)) is None:
                STREAM.position = position
                return None
            return self._add([*recorded[0], *keys, *numbers], recorded[1])

    def _is_as_before(self, batch: Sequence[Any]) -> bool:
        template = self._template
        if not self.steps and not self._traps:  # from now on, the traps would tell
            is_same = all(tensor._node is node for tensor, node in template.nodes.items())
            if not is_same or not template.update.has_same_state():
                return False
        is_same = all(map(is_, _settings_of(self._run), self._settings)) and template.is_unchanged()
        # The metrics are given the template's output, which fits no targets of another shape.
        return is_same and [isinstance(item, Tensor) and item.shape for item in batch] == template.batch_shapes

    def _record(self, batch: Sequence[Tensor], targets: int) -> tuple[list[Any], list[Tensor]] | None:
        """Updates the metrics on stand-ins. Gives the payloads of the outline, and the metrics' tensors."""
        template, metrics, split = self._template, self._run.metrics, len(batch) - targets
        roots, old = [tensor._node for tensor in batch], self._metric_nodes[self.steps]
        tensors = []
        if metrics:
            output = template.output((), list(map(Tensor, template.outputs)))
            called = BatchTensors(template.parts.rows, (output, *batch[split:]), batch[:split])
            try:
                with ModeScope((jit_trace, JitTrace(begun=0))):
                    RecordedLoss(Tensor(template.loss), template.parts, called).update_metrics(metrics)
            except TracerError:  # it reads values, which an ordinary step can give it
                return None
            tensors = metric_tensors(metrics)
            changed = [
                i for i, (tensor, node) in enumerate(zip(tensors, old, strict=False)) if tensor._node is not node
            ]
            if len(tensors) != len(old) or changed != self._changed:
                return None
            roots += [tensors[i]._node for i in changed]
        structure, payloads = Outline.of(roots, template.ends | {node: ~number for number, node in enumerate(old)})
        is_same = structure == template.outline and all(payloads[i] is value for i, value in template.fixed.items())
        return (payloads, tensors) if is_same and self._is_open else None

    def _add(self, arguments: Sequence[Any], metrics: Sequence[Tensor]) -> Step:
        template, number = self._template, self.steps + 1
        if not self._traps:
            self._run._zero_grad()
            self._arm()
        for position in self._changed:
            metrics[position]._node = stand_in(metrics[position]._node)
        self._metric_nodes[number] = [tensor._node for tensor in metrics]
        self.repetition.add([arguments[source] for source in template.sources])
        step = Step(_RepeatedUpdate(self, number), template.fetched, [template.parts])
        step.loss, step.scale = template.loss, template.scale
        self.steps = number
        if self._changed:
            self._metric_traps = Traps(metrics, ("_node",), self._look)
            self._metric_traps.arm()
        return step

    def _disarm_metrics(self) -> None:
        if self._metric_traps:
            self._metric_traps.disarm()
        self._metric_traps = None

    def _arm(self) -> None:
        self._traps = self._traps or [
            Traps(self._template.nodes, ("_node", "_grad"), self._look),
            Traps(self._template.update.optimizers, ("step_count", "state"), self._look),
        ]
        for traps in self._traps:
            traps.arm()

    def _look(self) -> None:
        self.close(with_grads=self._is_open)

    def close(self, *, with_grads: bool = False) -> None:
        """Waits for the steps, and brings all up to date. Gradients are lazy, as they are after an ordinary step."""
        with self.lock:
            self._is_open = False
            if not self._traps:
                return
            nodes = list(map(as_state, self.repetition.state(self.steps)))
            grads = self.repetition.other_outputs(self.steps) if with_grads and self.steps else []
            run_uninterrupted(lambda: self._point_at(nodes, grads))

    def _point_at(self, nodes: Sequence[Node], grads: Sequence[Node]) -> None:
        template = self._template
        self._disarm_metrics()
        for traps in self._traps:
            traps.disarm()
        for target, node in zip(template.kept, nodes, strict=True):
            if isinstance(target, int):
                self._metric_nodes[self.steps][target].become(node)
            else:
                target._node = target._leaf_node(node) if template.nodes[target].owner else node
        for tensor, grad in zip(template.with_grads, grads, strict=False):
            tensor._grad = Tensor(grad)
        template.update.go_to(self.steps)
        self._traps = []

    def forget_before(self, step: int) -> None:
        self._metric_nodes.pop(step - 1, None)
        self.repetition.forget_before(step)

    def roll_back_to(self, step: int) -> None:
        """The tensors follow at their next use, so that undoing many steps costs no more than undoing one."""
        with self.lock:
            self._is_open = False
            self._disarm_metrics()
            self.repetition.abandon()
            if step < self.steps:
                self._arm()
                self.steps = step


def _settings_of(trainer: Any) -> tuple[Any, ...]:
    """What a callback may replace between two steps."""
    decays = (ema.decay for ema in trainer._averagers())
    return trainer.model, trainer.loss, trainer.optimizer, trainer.n_targets, trainer.clip_grad_norm, *decays


class _RepeatedUpdate(Update):
    """One repeated step, as a pipeline sees it."""

    def __init__(self, repeater: Repeater, number: int) -> None:
        self.repeater, self.number = repeater, number

    def wait(self) -> list[Array]:
        with self.repeater.lock:
            return self.repeater.repetition.outcome(self.number).values

    def times(self) -> tuple[float, float]:
        """The step is in the history by now, so only it can still be rolled back."""
        with self.repeater.lock:
            _, ended, seconds = self.repeater.repetition.outcome(self.number)
            self.repeater.forget_before(self.number - 1)
        return ended, seconds

    def roll_back(self) -> None:
        self.repeater.roll_back_to(self.number - 1)
