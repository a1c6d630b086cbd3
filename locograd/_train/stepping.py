"""Records one optimizer step, from one batch or several, and starts it."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from locograd._draws import STREAM
from locograd._errors import GradientError, ShapeError
from locograd._grad_mode import enable_grad, no_grad
from locograd._ops.layout import detached
from locograd._tensor import Tensor
from locograd._train.run import Run, tensors_of
from locograd._train.snapshot import Snapshot
from locograd.metrics import Metric
from locograd.nn.utils import clip_grad_norm_
from locograd.optim import LBFGS
from locograd.optim._update import Update


class Batch(NamedTuple):
    """`record` gives the loss, and for the metrics the model's output followed by the targets."""

    record: Callable[[], tuple[Tensor, Sequence[Any]]]
    rows: int

    def loss(self, metrics: Sequence[Metric]) -> Tensor:
        loss, outputs = self.record()
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise ShapeError(f"the loss must be a tensor of one element, not {loss!r}")
        with no_grad():
            for metric in metrics:
                metric._take(loss, self.rows or 1, outputs)
        return loss


def start_step(run: Run, batches: Sequence[Batch]) -> Update:
    """A committed update that fetches the loss, and then the loss scale if there is one.

    Each batch is a run of its own, so only its activations and the sum of the gradients are in memory.
    """
    if isinstance(run.optimizer, LBFGS):
        return _searched(run, run.optimizer, batches)
    updates: list[Update] = []
    total: Tensor | None = None
    try:
        for number, (batch, share) in enumerate(zip(batches, _shares(batches), strict=True), 1):
            with enable_grad():
                loss = batch.loss(run.metrics)
                loss.backward(_seed(run, loss, share))
            part = loss if len(batches) == 1 else loss.detach().astype("float64") * share
            total = part if total is None else total + part
            if number == len(batches):
                updates.append(_descend(run, total))
            else:
                sums = [total, *(p.grad for p in run.optimizer._parameters() if p.grad is not None), *_changed(run)]
                updates.append(Update({tensor: detached(tensor._node) for tensor in sums}, ()))
            updates[-1].commit()
            if len(updates) > 1:  # more of them in flight would each hold a sum of gradients
                updates[0].wait()
                updates[1].earlier_seconds = updates[0].times()[1]
                del updates[0]
    except BaseException:
        for update in reversed(updates):
            update.roll_back()
        raise
    return updates[0]


def _shares(batches: Sequence[Batch]) -> list[float]:
    rows = [batch.rows or 1 for batch in batches]
    return [count / sum(rows) for count in rows]


def _seed(run: Run, loss: Tensor, share: float) -> Any:
    if run._loss_scale:
        return run._loss_scale.scale.reshape(loss.shape) * share
    return None if share == 1 else np.full(loss.shape, share)


def _changed(run: Run) -> list[Tensor]:
    buffers = () if run.model is None else run.model.buffers()
    return [*(buffer for buffer in buffers if buffer._node.payload is None), *tensors_of(run.metrics)]


def _descend(run: Run, loss: Tensor) -> Update:
    parameters, scale = run.optimizer._parameters(), run._loss_scale
    if parameters and all(parameter.grad is None for parameter in parameters):
        raise GradientError(
            "the loss depends on none of the optimizer's parameters: they are frozen, or another model's"
        )
    is_finite = scale.unscale(parameters) if scale else None
    if run.clip_grad_norm is not None:
        clip_grad_norm_(parameters, run.clip_grad_norm)
    if scale is None:
        return run.optimizer._start([loss._node], _changed(run))
    return run.optimizer._start([loss._node, scale.scale._node], [*_changed(run), *scale.tensors()], is_finite)


def _searched(run: Run, optimizer: LBFGS, batches: Sequence[Batch]) -> Update:
    """A whole step of LBFGS. Each evaluation draws the same numbers; buffers and metrics see only the first."""
    draws, before = STREAM.position, Snapshot(run.model, tensors=optimizer._parameters())
    go_back = partial(optimizer._advance, optimizer._progress, optimizer.step_count)
    buffers = Snapshot(run.model)

    def mean_loss(metrics: Sequence[Metric] = ()) -> Tensor:
        buffers.restore()
        STREAM.position = draws
        parts = [batch.loss(metrics) * share for batch, share in zip(batches, _shares(batches), strict=True)]
        return sum(parts[1:], parts[0])

    def closure() -> Tensor:
        run._zero_grad()
        (loss := mean_loss()).backward()
        return loss

    def undo() -> None:
        before.restore()
        go_back()

    with no_grad():
        first = mean_loss(run.metrics)
    update = Update({tensor: detached(tensor._node) for tensor in _changed(run)}, [first._node], undo=undo)
    if np.isfinite(update.wait()[0]).all():  # otherwise the caller reports it, with the step's number
        update.commit()
        after, began = Snapshot(run.model), time.perf_counter()
        optimizer.step(closure)
        after.restore()
        update.later_seconds = time.perf_counter() - began
    return update
