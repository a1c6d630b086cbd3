"""`Trainer`: the loop over a loader's epochs, with checkpoints and recovery."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from locograd._autodiff.jitted import inlines_calls
from locograd._base.errors import ArgumentError, LocaleLostError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._base.progress import ProgressIndicator, print_progress
from locograd._data.loader import DataLoader
from locograd._graph import Node
from locograd._ops.layout import skip_aliases
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.random_stream import STREAM, Position
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.decompose import BatchTensors
from locograd._train.batches import EpochBatches, LazyBatch, Loader, as_loader, length_of
from locograd._train.checkpoint.identity import RunIdentity
from locograd._train.checkpoint.manager import CheckpointManager
from locograd._train.history import History
from locograd._train.inference import evaluate_batches, in_eval_mode, predict_in_chunks
from locograd._train.jitted.steps import JittedSteps
from locograd._train.metrics import Metric
from locograd._train.pipeline import StepPipeline
from locograd._train.precision import LossScale, forward, half_type
from locograd._train.recovery import Fallback, arrays_in
from locograd._train.run import Progress, Run, check_count
from locograd._train.state.hyperparameters import Roots
from locograd._train.step import Batch, RecordedLoss
from locograd._transforms.jitting.function import RecordingCache
from locograd.callbacks import Callback, ProgressBar
from locograd.nn import Module
from locograd.optim import LBFGS, Optimizer


class _Limit(NamedTuple):
    """Where a call of `fit` ends."""

    epochs: float
    steps: float
    expected_steps: int | None  # if the loader has a length


class Trainer(Run):
    """Trains a model on batches, with metrics, callbacks, checkpoints and recovery.

    Without `jit`, the model's Python runs every step. If `fit` raises or is interrupted, the model, the optimizer and
    the history stand at the last whole step, and calling it again goes on from there. If a worker dies,
    the run goes on with the others. With a checkpoint, it outlasts the loss of them all.

    Parameters
    ----------
    model : nn.Module
        It is called on each batch, less the targets.
    optimizer : optim.Optimizer, or a list of them
        It may also train parameters outside the model, such as a loss's. Several step together, as a `Composite`.
    loss : callable
        ``loss(output, *targets)`` gives a scalar tensor.
    metrics : sequence of metrics.Metric, optional
        Measured over each epoch, and on the validation data.
    callbacks : sequence of callbacks.Callback, optional
        Called in this order.
    scheduler : optim.lr_scheduler.LRScheduler, or a list of them, optional
        Stepped after each whole epoch, or each step. `ReduceLROnPlateau` is given the validation loss if
        there is one, and otherwise the training loss.
    scheduler_interval : {"epoch", "step"}, optional
        By default "step" for `OneCycleLR` and `CyclicLR`, and "epoch" for the others.
    clip_grad_norm : float, optional
        The largest norm of all the optimizer's gradients together.
    accumulate : int, default 1
        Batches to a step. Its loss and gradient are those of one batch of all their rows.
    precision : {None, "bfloat16", "float16"}
        The type of the forward and backward passes. The weights and the optimizer's state keep theirs.
    n_targets : int, default 1
        How many tensors at the end of a batch go to the loss; the others go to the model.
    checkpoint : path or URL, optional
        Where `fit` saves the whole run, and resumes it from if it finds it there. Every worker must see it.
    checkpoint_every : int, optional
        Steps between saves, which are written while the next steps run. By default it saves after each epoch. It
        always saves at the end.
    allow_changes : bool, default False
        Go on from a checkpoint that was saved with other data, another loss or loader, or other options, and use
        those given here. By default such a checkpoint is refused.
    storage_options : dict, optional
        For fsspec, if `checkpoint` is a URL.
    progress : bool, default True
        Add a `ProgressBar` to the callbacks, unless they have one.
    jit : bool, default False
        Record the model and the loss once, as `lg.jit` does, and have the workers repeat the step, several at a time.
        The result is the same, but their Python cannot read a tensor's value.

    Examples
    --------
    >>> x, model = lg.random.normal(size=(8, 3)), lg.nn.Linear(3, 1)
    >>> trainer = lg.Trainer(model, lg.optim.SGD(model.parameters(), 0.1), lg.nn.MSELoss(), progress=False)
    >>> len(trainer.fit(lg.DataLoader(x, x.sum(1), batch_size=4), epochs=3).losses)
    6
    """

    model: Module

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss: Callable[..., Tensor],
        *,
        metrics: Iterable[Metric] = (),
        callbacks: Iterable[Callback] = (),
        scheduler: Any = None,
        scheduler_interval: str | None = None,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        precision: Any = None,
        n_targets: int = 1,
        checkpoint: Any = None,
        checkpoint_every: int | None = None,
        allow_changes: bool = False,
        storage_options: dict[str, Any] | None = None,
        progress: bool = True,
        jit: bool = False,
    ) -> None:
        super().__init__(model, optimizer, metrics, callbacks, scheduler, scheduler_interval, clip_grad_norm)
        if not callable(loss) or isinstance(loss, type):
            raise UnsupportedTypeError(f"the loss is a function, or an instance such as nn.MSELoss(), not {loss!r}")
        check_count("accumulate", accumulate, 1)
        check_count("n_targets", n_targets, 0)
        self.loss, self.accumulate, self.n_targets = loss, int(accumulate), n_targets
        if checkpoint_every is not None:
            check_count("checkpoint_every", checkpoint_every, 1)
            if checkpoint is None:
                raise ArgumentError("checkpoint_every needs a place to save to: pass checkpoint too")
        self.checkpoint, self.checkpoint_every, self._storage_options = checkpoint, checkpoint_every, storage_options
        self.allow_changes = allow_changes
        self._identity: RunIdentity | None = None
        self._half = half_type(precision)
        self._loss_scale = LossScale() if self._half == np.float16 else None  # bfloat16 has float32's range
        if isinstance(self.optimizer, LBFGS) and (clip_grad_norm is not None or precision is not None):
            raise ArgumentError("LBFGS needs exact gradients, so it takes neither clip_grad_norm nor precision")
        if progress and not self._shows_progress:
            self.callbacks.append(ProgressBar())
        self._recordings = RecordingCache(_output_and_loss) if jit else None
        self._first_draw: Position | None = None
        self._first_epoch = 0  # of the loader
        self._ran_out_at: tuple[int, int] | None = None  # the latest epoch whose last batch was seen, and its length
        self._ordering: Mapping[str, Any] | None = None  # of the latest loader

    def fit(
        self,
        loader: Iterable[Any],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validation: Iterable[Any] | None = None,
    ) -> History:
        """Train, or resume, until the run has reached `epochs` or `steps`, and return its `History`.

        Parameters
        ----------
        loader : DataLoader, or an iterable of batches
            The training data. An iterable is iterated anew for each epoch. To resume within one, its batches so far
            are read again and dropped.
        epochs, steps : int, optional
            Totals, which count earlier calls and a resumed checkpoint too. Give one or both; the first reached ends it.
        validation : DataLoader, or an iterable of batches, optional
            Evaluated after each epoch.
        """
        data, held_out = as_loader(loader), None if validation is None else as_loader(validation)
        if epochs is None and steps is None:
            raise ArgumentError("fit needs to know how long to train: pass epochs or steps")
        for name, value in (("epochs", epochs), ("steps", steps)):
            check_count(name, 0 if value is None else value, 0)
        self._identity = self._identity or RunIdentity(self)
        # A hidden bar also hides those of the steps and saves within it.
        with nullcontext() if self._shows_progress else ProgressIndicator("training", None, "step", hidden=True):
            if self.checkpoint is None:
                self._fit(data, self._prepare(data, epochs, steps), held_out, None)
                return self.history
            options = {"accumulate": self.accumulate, "n_targets": self.n_targets}
            precision = {"precision": None if self._half is None else self._half.name}
            call = self._identity.describe_call(self, self.loss, options | precision, data, held_out)
            call["length"] = [None if n is None else int(n) for n in (epochs, steps)]
            place = (self.checkpoint, self.checkpoint_every, self._storage_options)
            with closing(CheckpointManager(self, self._identity, call, data, *place)) as checkpoint:
                is_ahead = self._has_state_of_its_own()
                checkpoint.resume(epochs, steps, unless_ahead=is_ahead, allow_changes=self.allow_changes)
                if checkpoint.is_of_later_call:
                    self._say(f"nothing left to do: the run has already taken {self.step_count} steps")
                else:
                    limit = self._prepare(data, epochs, steps)
                    checkpoint.begin()
                    try:
                        self._fit(data, limit, held_out, checkpoint)
                    finally:
                        self._identity.note_drift(self, self.loss, checkpoint.call)
        return self.history

    def _fit(
        self, loader: Loader, limit: _Limit, validation: Loader | None, checkpoint: CheckpointManager | None
    ) -> None:
        resumed = checkpoint is not None and checkpoint.is_resumed
        with self._training(limit.expected_steps):
            if not self._has_steps_left(loader, limit):
                verb = "was stopped after" if self._is_below(limit) else "has already taken"
                self._say(f"nothing left to do: the run {verb} {self.step_count} steps")
            elif resumed:
                self._say(f"resuming from step {self.step_count} of {self.checkpoint}")
            if not self.model.training:  # otherwise, parts that were put in eval mode stay so
                self.model.train()
            if self._has_steps_left(loader, limit):
                with Fallback(self, checkpoint) as recovery:
                    recovery.begin(is_saved=resumed)
                    self._train_with_recovery(loader, limit, validation, recovery)
            last_step, values = checkpoint and self.state_dict(), self._weight_nodes()
        if checkpoint and last_step and self._weight_nodes() != values:
            checkpoint.save_end(last_step)

    def _weight_nodes(self) -> list[Node]:
        return [skip_aliases(tensor._node) for tensor in self._weights().values()]

    def evaluate(self, loader: Iterable[Any] | Loader) -> dict[str, float]:
        """Return a dict of the loss and the metrics of all the batches' rows as one batch, in eval mode."""
        bar = ProgressIndicator("evaluating", length_of(loader), "step", hidden=not self._shows_progress)
        with in_eval_mode(self.model), bar:
            return evaluate_batches(map(self._batch, bar.over(EpochBatches(as_loader(loader)))), self.metrics)

    def predict(self, *inputs: Any) -> Any:
        """Return ``model(*inputs)`` in eval mode: a lazy tensor, in chunks of rows small enough to bound the memory."""
        with in_eval_mode(self.model):
            return predict_in_chunks(lambda inputs: forward(self.model, inputs, self._half), inputs)

    def _roots(self) -> Roots:
        return {**super()._roots(), "loss": self.loss}

    def _state(self) -> dict[str, Any]:
        draw = None if self._first_draw is None else list(self._first_draw)
        return super()._state() | {
            "start": {"draw": draw, "epoch": self._first_epoch},
            "loader": self._ordering,
            "other_parameters": [parameter.detach() for parameter in self._other_parameters()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a run from its `state_dict` or checkpoint, random numbers included. On an error, nothing changes."""
        self._identity = self._identity or RunIdentity(self)
        super().load_state_dict(state)

    @property
    def _shows_progress(self) -> bool:
        return any(isinstance(callback, ProgressBar) for callback in self.callbacks)

    def _say(self, message: str) -> None:
        if self._shows_progress:
            print_progress(message)

    def _other_parameters(self) -> list[Tensor]:
        """Those that the optimizer trains outside the model, such as a loss's."""
        own = {tensor for _, tensor in self.model._named_tensors()}
        return [parameter for parameter in self.optimizer._parameters() if parameter not in own]

    def _load(self, state: Mapping[str, Any]) -> None:
        others = self._other_parameters()
        shapes = [[tuple(tensor.shape) for tensor in side] for side in (state["other_parameters"], others)]
        if shapes[0] != shapes[1]:
            raise ArgumentError(f"the state trains shapes {shapes[0]} outside its model, and this run {shapes[1]}")
        super()._load(state)
        with no_grad():
            for parameter, saved in zip(others, state["other_parameters"], strict=True):
                parameter.copy_(saved)
        draw, self._first_epoch = state["start"]["draw"], state["start"]["epoch"]
        self._first_draw, self._ordering = None if draw is None else Position(*draw), state["loader"]

    def _has_state_of_its_own(self) -> bool:
        return self._first_draw is not None and all(array.is_available() for array in arrays_in(self._state()))

    def _prepare(self, loader: Loader, epochs: int | None, steps: int | None) -> _Limit:
        """Align the loader with the run's progress."""
        loader._adopt(self._ordering or {})
        self._ordering, length = loader._ordering(), length_of(loader)
        if isinstance(loader, DataLoader) and self._progress.batch > len(loader):  # another, shorter loader
            self._progress = Progress(self._progress.steps, self._progress.epoch + 1)
        if self._first_draw is None:
            self._first_epoch, batch = loader._next_pass() if isinstance(loader, DataLoader) else (0, 0)
            self._first_draw, self._progress = STREAM.begin_run(), Progress(batch=batch)
        progress, ends = self._progress, [] if steps is None else [steps]
        if epochs is not None and length is not None:
            rest, whole = (-(-batches // self.accumulate) for batches in (length - progress.batch, length))
            ends.append(progress.steps + rest + (epochs - progress.epoch - 1) * whole)
        expected = max(progress.steps, int(min(ends))) if ends else None
        return _Limit(math.inf if epochs is None else epochs, math.inf if steps is None else steps, expected)

    def _is_below(self, limit: _Limit) -> bool:
        return self.step_count < limit.steps and self.epoch < limit.epochs

    def _is_epoch_whole(self, loader: Loader) -> bool:
        if isinstance(loader, DataLoader):
            return self._progress.batch == len(loader)
        return self._ran_out_at == (self.epoch, self._progress.batch)

    def _has_steps_left(self, loader: Loader, limit: _Limit) -> bool:
        return (self._is_below(limit) and not self._is_stopping) or self._is_epoch_whole(loader)

    def _train_with_recovery(
        self, loader: Loader, limit: _Limit, validation: Loader | None, recovery: Fallback
    ) -> None:
        in_epoch = False
        while in_epoch or self._has_steps_left(loader, limit):
            try:
                self._begin_epoch()
                self._train_epoch(loader, limit.steps, recovery)
                validated = {} if validation is None or not self._progress.rows else self.evaluate(validation)
                self._end_epoch(self._is_epoch_whole(loader), validated)
                recovery.save_if_due(in_epoch=False, is_last=not self._has_steps_left(loader, limit))
                in_epoch = False
            except LocaleLostError as error:
                if self._is_stopping:  # it ends where it was told to
                    limit, self._is_stopping = limit._replace(steps=self.step_count), False
                recovery.go_back(error)
                in_epoch = self._progress.is_begun

    @step_scope
    def _train_epoch(self, loader: Loader, until: float, recovery: Fallback) -> None:
        """Take steps until the epoch ends, the run has `until` of them, or it is stopped. None stays pending."""
        assert self._first_draw is not None
        number, seed = self._first_epoch + self._progress.epoch, hash((STREAM.seed, *self._first_draw))
        batches, pipeline = EpochBatches(loader, number, self._progress.batch, seed), StepPipeline(self)
        jitted = self._recordings and JittedSteps(self, self._recordings, pipeline, loader.transform)
        finish = jitted.finish if jitted else pipeline.finish
        self._ran_out_at = None if batches.has_more() else (self.epoch, batches.position)
        try:
            with pipeline.rolling_back_on_error():
                for step in count(self.step_count):
                    try:
                        if step >= until or self._is_stopping or not (group := list(islice(batches, self.accumulate))):
                            break
                        with STREAM.in_step(self._first_draw, step):
                            if jitted:
                                jitted.launch(group)
                            else:
                                self._zero_grad()
                                pipeline.launch(list(map(self._batch, group)), self._snapshot())
                        is_last = not batches.has_more()  # an iterable loads the next batch while the step runs
                    except Exception:
                        pipeline.wait_all()  # the steps before it are sound, unless they say otherwise
                        raise
                    if is_last:
                        self._ran_out_at = (self.epoch, batches.position)
                    pipeline.wait_for_slot()
                    if step + 1 < until and not is_last and recovery.is_due(step + 1):
                        finish()
                        if not self._is_stopping:
                            recovery.save_if_due(in_epoch=True)
                finish()
        finally:
            if isinstance(loader, DataLoader):
                loader._mark_given(number, self._progress.batch - 1)

    def _batch(self, batch: LazyBatch) -> Batch:
        return Batch(lambda: self._record_loss(batch.load(), batch.rows, _output_and_loss), batch.rows)

    def _record_loss(self, batch: Sequence[Any], rows: int, record: Callable[..., Any]) -> RecordedLoss:
        """`record` is `_output_and_loss`, or stands for it."""
        split = len(batch) - self.n_targets
        if split < 1:
            hint = "; give (inputs, targets), where either may be a dict" * any(isinstance(x, Mapping) for x in batch)
            raise ArgumentError(
                f"a batch of {len(batch)} tensors has no model input before {self.n_targets} targets{hint}"
            )
        is_text = isinstance(batch[0], Tensor) and batch[0].ndim == 2 and batch[0].dtype.kind in "iu"
        self._tokens_in_a_row = batch[0].shape[1] if is_text else 0
        with ModeScope((inlines_calls, True)):  # the loss is split by its graph
            output, loss = record(self.model, self.loss, self._half, split, batch)
            return RecordedLoss.of(self, loss, self.loss, BatchTensors(rows, (output, *batch[split:]), batch[:split]))


def _output_and_loss(model: Module, loss: Any, half: Any, split: int, batch: Sequence[Any]) -> tuple[Any, Any]:
    output = forward(model, batch[:split], half)
    return output, loss(output, *batch[split:])
