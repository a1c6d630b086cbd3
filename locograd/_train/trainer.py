"""The training loop, with steps in flight."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

from locograd._draws import STREAM, Position
from locograd._errors import ArgumentError, GradientError, ShapeError, UnsupportedTypeError
from locograd._functions.elementwise import isfinite, logical_and
from locograd._grad_mode import enable_grad, no_grad
from locograd._tensor import Tensor
from locograd._train.loader import DataLoader, Epoch
from locograd._train.progress import Progress
from locograd._train.snapshot import Snapshot
from locograd.metrics import Metric
from locograd.nn import Module
from locograd.optim import Optimizer
from locograd.optim._update import Update, uninterrupted

_ADVICE = (
    "Lower the learning rate, and clean NaNs out of what goes into a matrix product or a convolution, "
    "even in rows that the loss leaves out"
)
_IN_FLIGHT = 2  # while the workers run one step, the next is recorded and waits there


@dataclass
class History:
    """What a run has done so far.

    Attributes
    ----------
    losses : list of float
        One for each step.
    epochs : list of dict
        The mean loss and the metrics of each epoch; those on the validation data start with ``val_``.
    """

    losses: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)


class _Done(NamedTuple):
    """How far a run has come, counting only steps that have finished everywhere."""

    steps: int = 0
    epoch: int = 0
    batch: int = 0
    rows: int = 0  # in this epoch, like `loss`, which is summed over them
    loss: float = 0.0


class _Flight(NamedTuple):
    update: Update
    rows: int
    before: Snapshot


class Trainer:
    """Trains a model on a loader's batches, with the results of the plain loop.

    The model's Python runs every step. If `fit` raises or is interrupted, the model, the optimizer and
    the history stand at the last whole step, and calling it again goes on from there.

    Parameters
    ----------
    model : nn.Module
    optimizer : optim.Optimizer
    loss : callable
        ``loss(output, *targets)`` gives a scalar tensor.
    metrics : sequence of Metric
    n_targets : int
        How many tensors at the end of a batch go to the loss; the others go to the model.
    progress : bool
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        loss: Callable[..., Tensor],
        *,
        metrics: Iterable[Metric] = (),
        n_targets: int = 1,
        progress: bool = True,
    ) -> None:
        self.model, self.optimizer, self.loss = model, optimizer, loss
        self.metrics, self.n_targets, self.progress = list(metrics), n_targets, progress
        self.history = History()
        self._done = _Done()
        self._first_draw: Position | None = None
        self._first_epoch = 0  # of the loader
        self._last: tuple[_Flight, _Done] | None = None  # the latest finished step, and where the run was before

    def fit(
        self,
        loader: DataLoader,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        validation: DataLoader | None = None,
    ) -> History:
        """Train until the run has reached, in total, `epochs` or `steps`, whichever comes first."""
        _check_loader(loader)
        if epochs is None and steps is None:
            raise ArgumentError("fit needs to know how long to train: pass epochs or steps")
        if self._done.batch > len(loader):  # another, shorter loader
            self._done = _Done(self._done.steps, self._done.epoch + 1)
        if self._first_draw is None:
            self._first_epoch, batch = loader._next_pass()
            self._first_draw, self._done = STREAM.position, _Done(batch=batch)
        done = self._done
        by_epochs = math.inf if epochs is None else done.steps + (epochs - done.epoch) * len(loader) - done.batch
        total = int(min(by_epochs, math.inf if steps is None else steps))
        progress = Progress(self.progress, done.steps, total)
        try:
            if done.steps >= total and done.batch < len(loader):
                progress.say(f"nothing left to do: the run has already taken {done.steps} steps")
            if not self.model.training:  # otherwise, parts that were put in eval mode stay so
                self.model.train()
            while self._done.steps < total or self._done.batch == len(loader):
                self._train(loader, min(len(loader), self._done.batch + total - self._done.steps), progress)
                self._close_epoch(loader, validation, progress)
        finally:
            progress.close()
        return self.history

    def evaluate(self, loader: DataLoader) -> dict[str, float]:
        """The loss and the metrics over all of a loader's rows, in eval mode."""
        _check_loader(loader)
        metrics, batches = copy.deepcopy(self.metrics), Epoch(loader, 0)
        for metric in metrics:
            metric.reset()
        total, rows = 0.0, 0
        with self._in_eval_mode():
            for index in range(len(loader)):
                loss = self._loss_on(batches[index], metrics)
                update = Update({tensor: tensor._node for tensor in _tensors_of(metrics)}, [loss._node])
                total += update.wait()[0].item() * batches.rows_in(index)
                rows += batches.rows_in(index)
                update.commit()
        return {"loss": total / rows, **_results(metrics)}

    def predict(self, *inputs: Any) -> Any:
        """The model's output in eval mode: a lazy tensor, computed chunk by chunk."""
        with self._in_eval_mode():
            return self.model(*inputs)

    def _train(self, loader: DataLoader, stop: int, progress: Progress) -> None:
        """Take the current epoch's steps up to batch `stop`."""
        epoch = self._first_epoch + self._done.epoch
        batches, first, step = Epoch(loader, epoch), self._done.batch, self._done.steps
        if first == 0:
            for metric in self.metrics:
                metric.reset()
        flights: deque[_Flight] = deque()
        try:
            for index in range(first, stop):
                try:
                    self._launch(batches, index, step + index - first, flights)
                except Exception:
                    while flights:  # the steps before it are sound, unless they say otherwise
                        self._land(flights, progress)
                    raise
                if len(flights) >= _IN_FLIGHT:
                    self._land(flights, progress)
            while flights:
                self._land(flights, progress)
            self._check_weights(flights)
        except BaseException:
            uninterrupted(partial(self._roll_back, flights))
            raise
        finally:
            self._last = None
            self._zero_grad()
            loader._passed(epoch, self._done.batch - 1)

    def _zero_grad(self) -> None:
        self.model.zero_grad()  # of parameters that the optimizer leaves alone, too: they would pile up
        self.optimizer.zero_grad()

    def _launch(self, batches: Epoch, index: int, step: int, flights: deque[_Flight]) -> None:
        assert self._first_draw is not None
        before = Snapshot(self.model, self.metrics)
        try:
            self._zero_grad()
            with enable_grad(), STREAM.in_step(self._first_draw, step):
                loss = self._loss_on(batches[index], self.metrics)
                loss.backward()
            changed = [buffer for buffer in self.model.buffers() if buffer._node.payload is None]
            update = self.optimizer._start([loss._node], [*changed, *_tensors_of(self.metrics)])
            flights.append(_Flight(update, batches.rows_in(index), before))
        except BaseException:
            before.restore()
            raise
        update.commit()

    def _land(self, flights: deque[_Flight], progress: Progress) -> None:
        flight, done = flights[0], self._done
        loss = float(flight.update.wait()[0].item())
        if not math.isfinite(loss):
            self._check_weights(flights)
            raise GradientError(
                f"the loss is {loss} at step {done.steps + 1}, and the model keeps its weights from before that step. "
                + _ADVICE
            )

        def record() -> None:
            self.history.losses[done.steps :] = [loss]
            rows, summed = done.rows + flight.rows, done.loss + loss * flight.rows
            self._done = _Done(done.steps + 1, done.epoch, done.batch + 1, rows, summed)
            self._last = (flight, done)
            if flights and flights[0] is flight:
                flights.popleft()

        uninterrupted(record)
        progress.step(done.epoch, loss)

    def _roll_back(self, flights: deque[_Flight]) -> None:
        for flight in reversed(flights):
            flight.update.roll_back()
            flight.before.restore()
        flights.clear()

    def _check_weights(self, flights: deque[_Flight]) -> None:
        """A gradient that is not finite shows only in the next loss, or here. Its step is then undone too."""
        self._roll_back(flights)
        if self._last is None or self._weights_are_finite():
            return
        flights.append(self._last[0])
        self._done = self._last[1]
        del self.history.losses[self._done.steps :]
        self._roll_back(flights)
        step = self._done.steps + 1
        outcome = "keeps its weights from before" if self._weights_are_finite() else "had lost its weights before"
        raise GradientError(f"a gradient is not finite at step {step}, and the model {outcome} that step. {_ADVICE}")

    def _weights_are_finite(self) -> bool:
        return bool(reduce(logical_and, (isfinite(p).all() for p in self.optimizer._parameters())))

    def _close_epoch(self, loader: DataLoader, validation: DataLoader | None, progress: Progress) -> None:
        """A short last epoch gets a record too, which is replaced if the run goes on."""
        done = self._done
        record = {"loss": done.loss / done.rows, **_results(self.metrics)}
        if validation is not None:
            record |= {f"val_{name}": value for name, value in self.evaluate(validation).items()}
        self.history.epochs[done.epoch :] = [record]
        if done.batch == len(loader):
            self._done = _Done(done.steps, done.epoch + 1)
        progress.epoch(done.epoch, record)

    def _loss_on(self, batch: Sequence[Tensor], metrics: Sequence[Metric]) -> Tensor:
        split = len(batch) - self.n_targets
        if not 0 < split <= len(batch):
            raise ArgumentError(f"a batch of {len(batch)} tensors has no model input before {self.n_targets} targets")
        output = self.model(*batch[:split])
        loss = self.loss(output, *batch[split:])
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise ShapeError(f"the loss must be a tensor of one element, not {loss!r}")
        with no_grad():
            for metric in metrics:
                metric.update(output, *batch[split:])
        return loss

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        try:
            self.model.eval()
            with no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise UnsupportedTypeError(f"the trainer takes an lg.DataLoader, not a {type(loader).__name__}")


def _tensors_of(metrics: Sequence[Metric]) -> list[Tensor]:
    return [value for metric in metrics for value in vars(metric).values() if isinstance(value, Tensor)]


def _results(metrics: Sequence[Metric]) -> dict[str, float]:
    return {metric.name: float(metric.compute()) for metric in metrics}
