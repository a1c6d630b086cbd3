"""`TrainingLoop`: callbacks, metrics and timing around a step that the user writes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._runtime.client.step_scope import step_scope
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.decompose import BatchTensors
from locograd._train.metrics import Metric
from locograd._train.pipeline import StepPipeline
from locograd._train.run import Run, check_count
from locograd._train.state.snapshot import Snapshot
from locograd._train.step import Batch, RecordedLoss
from locograd.callbacks import Callback
from locograd.nn import Module
from locograd.optim import LBFGS, Optimizer


class TrainingLoop(Run):
    """A loop of your own, with a `Trainer`'s callbacks, metrics and history.

    Iterating gives step numbers, from 0. The body records a loss, and hands it to `step`.

    Parameters
    ----------
    optimizer : optim.Optimizer, or a list of them
        Any but `LBFGS`.
    steps : int, optional
        The total; without it, the loop goes on until `stop`.
    steps_per_epoch : int, optional
        Without it, the run is one epoch, and a scheduler is stepped each step.
    batch_size, sequence_length : int, optional
        For the samples and the tokens per second.
    model : nn.Module, optional
        With it, a failed step and `EarlyStopping` restore buffers too, and `state_dict` holds the weights.
    metrics, callbacks, scheduler, scheduler_interval, clip_grad_norm : optional
        As for `Trainer`.

    Examples
    --------
    >>> w = lg.zeros((), requires_grad=True)
    >>> loop = lg.TrainingLoop(lg.optim.SGD([w], lr=0.25), steps=3)
    >>> for step in loop:
    ...     loss = loop.step((w - 4) ** 2)
    >>> loop.history.losses
    [16.0, 4.0, 1.0]
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        steps: int | None = None,
        *,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        model: Module | None = None,
        metrics: Iterable[Metric] = (),
        callbacks: Iterable[Callback] = (),
        scheduler: Any = None,
        scheduler_interval: str | None = None,
        clip_grad_norm: float | None = None,
    ) -> None:
        if scheduler is not None and steps_per_epoch is None:
            if scheduler_interval == "epoch":
                raise ArgumentError("without steps_per_epoch no epoch ends, so scheduler_interval must be 'step'")
            scheduler_interval = scheduler_interval or "step"
        super().__init__(model, optimizer, metrics, callbacks, scheduler, scheduler_interval, clip_grad_norm)
        if isinstance(self.optimizer, LBFGS):
            raise ArgumentError("LBFGS evaluates the loss many times a step; use a Trainer, or call step(closure)")
        sizes = {"steps_per_epoch": steps_per_epoch, "batch_size": batch_size, "sequence_length": sequence_length}
        for name, value in {"steps": steps, **sizes}.items():
            if value is not None:
                check_count(name, value, 1 if name in sizes else 0)
        self.total_steps, self.steps_per_epoch, self.batch_size = steps, steps_per_epoch, batch_size
        self._tokens_in_a_row = sequence_length or 0
        self._turn: tuple[StepPipeline, Snapshot] | None = None  # while the body owes a step

    def __iter__(self) -> Iterator[int]:
        with self._training(self.total_steps):
            while self._has_steps_left() or self._epoch_is_whole():
                self._begin_epoch()
                pipeline = StepPipeline(self)
                while self._has_steps_left() and not self._epoch_is_whole():
                    self._turn = (pipeline, self._snapshot())
                    try:
                        yield self.step_count
                    finally:
                        owed, self._turn = self._turn, None
                    if owed and not self._is_stopping:
                        raise ArgumentError("the body of a TrainingLoop must call loop.step(loss) or loop.stop()")
                pipeline.finish()
                self._end_epoch(self._epoch_is_whole(), {})

    @step_scope
    def step(self, loss: Tensor, *outputs: Any) -> float:
        """Take this turn's step: the backward pass, the update, metrics and callbacks. Return the loss's value.

        Parameters
        ----------
        loss : Tensor
            Of one element. The gradients are cleared afterwards.
        *outputs
            What the metrics' `update` takes: the model's output, then the targets.
        """
        if self._turn is None:
            raise ArgumentError("loop.step(loss) is called once in each turn of `for step in loop`")
        (pipeline, before), self._turn = self._turn, None
        with pipeline.rolling_back_on_error():
            weights = {tensor._node for tensor in self._weights().values()}
            tensors = BatchTensors(self.batch_size or 1, outputs, weights=weights)
            pipeline.launch([Batch(partial(RecordedLoss.of, self, loss, None, tensors), self.batch_size or 0)], before)
            STREAM.next_step()
            pipeline.wait_all()
        return self.history.losses[-1]

    def _has_steps_left(self) -> bool:
        return not self._is_stopping and (self.total_steps is None or self.step_count < self.total_steps)

    def _epoch_is_whole(self) -> bool:
        return self.steps_per_epoch is not None and self.step_in_epoch >= self.steps_per_epoch
