"""Records one optimizer step, from one batch or several accumulated ones, and starts it on the locales."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from locograd._autodiff.hooks import HOOKED, any_hooks
from locograd._autodiff.jitted import inlines_calls
from locograd._backends.namespace import Array
from locograd._base.errors import GradientError, ShapeError
from locograd._base.modes import ModeScope
from locograd._graph import Node, topological
from locograd._ops.indexing.sparse_rows import sparse_terms
from locograd._ops.layout import alias, detach
from locograd._ops.math.half_precision import before_rounding
from locograd._tensor.grad_mode import enable_grad, no_grad
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.decompose import BatchTensors
from locograd._train.aggregation.formula import LossParts, leaves_needed_first, record_formula
from locograd._train.aggregation.totals import Totals, add_batch, client_value, record_share, record_total, total_loss
from locograd._train.metrics import Metric
from locograd._train.run import Run, pending_tensors
from locograd._train.state.snapshot import Snapshot
from locograd.nn.utils import clip_grad_norm_
from locograd.optim import LBFGS
from locograd.optim._update import Update

LossValues: TypeAlias = tuple[LossParts, list[Array]]  # a batch's loss, and the fetched values of its leaves


class RecordedLoss(NamedTuple):
    """A batch's loss, whole and in parts, with what it was called on."""

    loss: Tensor
    parts: LossParts
    tensors: BatchTensors

    @staticmethod
    def of(run: Run, loss: Any, function: Callable[..., Any] | None, tensors: BatchTensors) -> "RecordedLoss":
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise ShapeError(f"the loss must be a tensor of one element, not {loss!r}")
        return RecordedLoss(loss, run._decomposer.parts(loss, function, tensors), tensors)

    def update_metrics(self, metrics: Sequence[Metric]) -> None:
        if not metrics:
            return
        with no_grad(), ModeScope((inlines_calls, True)):
            for metric in metrics:
                metric._update_from_run(self.parts, self.tensors)


class Batch(NamedTuple):
    """A batch whose forward pass and loss are recorded only when `record` is called."""

    record: Callable[[], RecordedLoss]
    rows: int


class Step:
    """A training step that has started: an update of tensors, which also fetches the leaves of the batches' losses."""

    def __init__(self, update: Update, fetched: list[Node], parts: Sequence[LossParts]) -> None:
        self.update, self.fetched, self._parts = update, fetched, parts
        self.earlier: list[LossValues] = []
        self.values: dict[Node, Array] = {}
        self.loss: Node | None = None  # fetched too, if the step has one batch
        self.scale: Node | None = None

    def wait(self) -> list[LossValues]:
        self.values = dict(zip(self.fetched, self.update.wait(), strict=False))
        return [*self.earlier, *(_loss_values(parts, self.values) for parts in self._parts)]


def aggregate(batches: Iterable[LossValues], totals: Totals | None = None) -> Totals:
    totals = totals or {}
    for parts, values in batches:
        totals = add_batch(totals, parts, values)
    return totals


def _unknown(leaves: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(leaf for leaf in leaves if client_value(leaf) is None))


def _loss_values(parts: LossParts, values: dict[Node, Array]) -> LossValues:
    return parts, [values[leaf] if leaf in values else client_value(leaf) for leaf in parts.leaves]


def start_measuring(parts: Sequence[LossParts], keep: Iterable[Tensor], **options: Any) -> Step:
    """Start to compute the losses' leaves, and the tensors `keep`. The update is not committed."""
    fetch = _unknown(leaf for each in parts for leaf in each.leaves)
    return Step(Update({tensor: detach(tensor._node) for tensor in keep}, fetch, **options), fetch, parts)


def start_step(run: Run, batches: Sequence[Batch]) -> Step:
    """Each batch is computed alone, so only its activations and the sum of the gradients are in memory."""
    if isinstance(run.optimizer, LBFGS):
        return _lbfgs_step(run, run.optimizer, batches)
    steps: list[Step] = []
    try:
        with enable_grad():
            group = [(batch.record(), _buffers_so_far(run) if batch is not batches[-1] else []) for batch in batches]
        totals = _totals_needed_first([recorded.parts for recorded, _ in group]) if len(group) > 1 else None
        for number, (recorded, buffers) in enumerate(group, 1):
            recorded.update_metrics(run.metrics)
            _backward(run, recorded, totals)
            if number == len(group):
                steps.append(_start_update(run, recorded.parts, None if len(group) > 1 else recorded.loss._node))
                steps[-1].update.commit()
            else:
                steps.append(_accumulate(run, recorded.parts, buffers))
            if len(steps) > 1:  # more of them pending would each hold a sum of gradients
                steps[1].earlier = steps[0].wait()
                steps[1].update.earlier_seconds = steps[0].update.times()[1]
                del steps[0]
    except BaseException:
        for step in reversed(steps):
            step.update.roll_back()
        raise
    return steps[0]


def _accumulate(run: Run, parts: LossParts, buffers: Sequence[Node]) -> Step:
    """Computes the sum of the gradients so far. Rounded to a half type, it would lose the small ones."""
    gradients, in_place = {}, list(buffers)
    for parameter in run.optimizer._parameters():
        if parameter.grad is not None and (terms := sparse_terms(parameter.grad._node, scaled=True)):
            in_place += [node for term in terms for node in term.inputs if node.payload is None]
        elif parameter.grad is not None:
            gradients[parameter] = Tensor(before_rounding(parameter.grad._node))
    handles = list(map(Tensor, in_place))
    step = start_measuring([parts], [*gradients.values(), *handles, *pending_tensors(run.metrics)])
    step.update.commit()
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    for node, handle in zip(in_place, handles, strict=True):
        node.become(handle._node)
    return step


def _buffers_so_far(run: Run) -> list[Node]:
    """Nodes that later batches build on. They give way to their values, so that no forward pass runs twice."""
    pending = _pending_buffers(run)
    for buffer in pending:
        buffer._node, buffer._changes = alias(buffer._node, tracked=False), 0
    return [buffer._node for buffer in pending]


def _totals_needed_first(group: Sequence[LossParts]) -> Totals:
    """The totals that each batch's gradient depends on, such as the count of labels that are not ignored."""
    wanted = [_unknown(parts.leaves[i] for i in leaves_needed_first(parts)) for parts in group]
    everything = [leaf for leaves in wanted for leaf in leaves]
    if not any(node.owner for node in topological(everything)):  # no forward pass is needed, so one computation will do
        wanted = [everything]
    values: dict[Node, Array] = {}
    for leaves in filter(None, (list(dict.fromkeys(leaves)) for leaves in wanted)):
        values.update(zip(leaves, Update({}, leaves).wait(), strict=False))
    known = {leaf: np.ones(()) for parts in group for leaf in _unknown(parts.leaves)} | values  # the others go unread
    return aggregate(_loss_values(parts, known) for parts in group)


def _backward(run: Run, recorded: RecordedLoss, totals: Totals | None) -> None:
    loss, parts, _ = recorded
    with enable_grad():
        if totals is None and parts.needs_guard and loss.requires_grad:
            loss = Tensor(record_formula(parts.formula, parts.leaves))
        elif totals is not None:
            loss = Tensor(record_share(parts, totals))
        if HOOKED and any_hooks(set(topological([recorded.loss._node])).difference(topological([loss._node]))):
            raise GradientError(
                "the trainer rebuilds this loss from its sums over rows, and so would lose a hook or a retain_grad on "
                "the loss or on its last terms; put it on the model's output"
            )
        loss.backward(run._loss_scale and run._loss_scale.scale.reshape(loss.shape))
    if loss is not recorded.loss and loss._node.backward_pass:  # so that it, too, gives way to its value
        loss._node.backward_pass.attach(recorded.loss._node)


def _pending_buffers(run: Run) -> list[Tensor]:
    return [] if run.model is None else [buffer for buffer in run.model.buffers() if buffer._node.payload is None]


def _start_update(run: Run, parts: LossParts, loss: Node | None) -> Step:
    parameters, scale = run.optimizer._parameters(), run._loss_scale
    if parameters and all(parameter.grad is None for parameter in parameters):
        raise GradientError(
            "the loss depends on none of the optimizer's parameters: they are frozen, or another model's"
        )
    is_finite = scale.unscale(parameters) if scale else None
    if run.clip_grad_norm is not None:
        clip_grad_norm_(parameters, run.clip_grad_norm)
    factor = scale.scale._node if scale else None
    fetch = list(dict.fromkeys([*filter(None, (loss, factor)), *_unknown(parts.leaves)]))
    kept = [*_pending_buffers(run), *pending_tensors(run.metrics), *(scale.tensors() if scale else ())]
    step = Step(run.optimizer._start(fetch, kept, is_finite, partial(_next_averages, run)), fetch, [parts])
    step.loss, step.scale = loss, factor
    return step


def _next_averages(run: Run, values: Mapping[Tensor, Node]) -> dict[Tensor, Node]:
    return {tensor: node for ema in run._averagers() for tensor, node in ema._propose(run, values).items()}


def _lbfgs_step(run: Run, optimizer: LBFGS, batches: Sequence[Batch]) -> Step:
    """A whole step of LBFGS. Each evaluation draws the same numbers; buffers and metrics see only the first."""
    draws, before = STREAM.position, Snapshot(run.model, tensors=optimizer._parameters())
    restore_optimizer = partial(optimizer._advance, optimizer._progress, optimizer.step_count)
    buffers = Snapshot(run.model)

    def record() -> list[RecordedLoss]:
        buffers.restore()
        STREAM.position = draws
        return [batch.record() for batch in batches]

    def closure() -> Tensor:
        run._zero_grad()
        totals: Totals = {}
        for _, parts, _ in (group := record()):
            totals = add_batch(totals, parts, list(map(Tensor, parts.leaves)))
        (loss := group[0].loss if len(group) == 1 else Tensor(record_total(totals))).backward()
        return loss

    def undo() -> None:
        before.restore()
        restore_optimizer()

    with enable_grad():
        first = record()
    for recorded in first:
        recorded.update_metrics(run.metrics)
    pending = [*_pending_buffers(run), *pending_tensors(run.metrics)]
    step = start_measuring([recorded.parts for recorded in first], pending, undo=undo)
    totals = aggregate(step.wait())
    if math.isfinite(total_loss(totals, empty=0)):  # otherwise the caller reports it, with the step's number
        step.update.commit()
        after, began = Snapshot(run.model), time.perf_counter()
        if math.isfinite(total_loss(totals)):  # there is nothing to search along if no row counts
            optimizer.step(closure)
        after.restore()
        if averages := _next_averages(run, {p: p._node for p in optimizer._parameters() if p.requires_grad}):
            (update := Update(averages, [])).wait()
            update.commit()
        step.update.later_seconds = time.perf_counter() - began
    return step
