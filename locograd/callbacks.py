"""Hooks that a `Trainer` or a `TrainingLoop` calls as the run goes: progress, a summary and early stopping."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError, ShapeError
from locograd._base.progress import ProgressIndicator, print_progress
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor

__all__ = ["Callback", "EarlyStopping", "ProgressBar", "Summary"]


class Callback:
    """The base of callbacks. A subclass overrides the hooks that it needs.

    Each hook is given the `run`, a `Trainer` or a `TrainingLoop`. It may read the run's `step_count`, `epoch`,
    `last_loss` and `history`, change its `model` and `optimizer`, or call its `stop`.
    """

    @property
    def waits(self) -> bool:
        """Whether each step must end, and `on_step_end` return, before the next step starts.

        It is true of a callback that has an `on_step_end`. One that only reads the loss and the position can
        set ``waits = False`` in its class, which lets steps overlap; the weights are then a step ahead of it.
        """
        return getattr(self.on_step_end, "__func__", None) is not Callback.on_step_end

    def on_train_begin(self, run: Any) -> None:
        """Called as each `fit` or loop begins, after a checkpoint is resumed."""

    def on_epoch_begin(self, run: Any) -> None:
        """Called before an epoch's first step, but not again when a run resumes within the epoch."""

    def on_step_end(self, run: Any) -> None:
        """Called when a step has finished on all locales."""

    def on_epoch_end(self, run: Any) -> None:
        """Called after validation. ``run.history.epochs[-1]`` holds the epoch's figures, and may be added to."""

    def on_train_end(self, run: Any) -> None:
        """Called when the run has reached its length, or was stopped."""

    def on_train_abort(self, run: Any) -> None:
        """Called in place of `on_train_end` after an error, Ctrl-C or a ``break``."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run must know: tensors and JSON values, in dicts and lists.

        Unless a subclass writes this, the run saves those of its attributes that have changed since `on_train_begin`.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class ProgressBar(Callback):
    """Prints a line for each epoch and, after two seconds, shows a live bar; in a log, a line now and then."""

    waits = False
    _bar: ProgressIndicator | None = None

    def on_train_begin(self, run: Any) -> None:
        self._bar = ProgressIndicator("training", run.total_steps, "step", run.step_count).__enter__()
        self._bar.stays = True

    def on_step_end(self, run: Any) -> None:
        if self._bar:
            self._bar.done, self._bar.note = run.step_count, f"epoch {run.epoch + 1}, loss {run.last_loss:.4g}"

    def on_epoch_end(self, run: Any) -> None:
        print_progress(f"epoch {run.epoch + 1}: {_format_figures(run.history.epochs[-1])}")

    def on_train_end(self, run: Any) -> None:
        if bar := vars(self).pop("_bar", None):  # a None would be saved with the run, and replace a resumed run's bar
            bar.close()

    def on_train_abort(self, run: Any) -> None:
        ProgressBar.on_train_end(self, run)  # not a subclass's, which is for a run that succeeded


class Summary(Callback):
    """Prints what is trained as the run begins, and its last figures and its speed as it ends."""

    def on_train_begin(self, run: Any) -> None:
        trained = sum(parameter.size for parameter in run.optimizer._parameters() if parameter.requires_grad)
        whole = "" if run.model is None else f" of {type(run.model).__name__}'s {run.model.num_parameters():,}"
        print(f"training {trained:,}{whole} parameters with {type(run.optimizer).__name__}")

    def on_train_end(self, run: Any) -> None:
        figures = f": {_format_figures(run.history.epochs[-1])}" if run.history.epochs else ""
        print(f"{run.step_count} steps in {len(run.history.epochs)} epochs, {run.elapsed:.1f} s{figures}\n{run.timing}")


class EarlyStopping(Callback):
    """Stops the run once a figure has not improved for `patience` epochs, and goes back to the best weights.

    Parameters
    ----------
    monitor : str, optional
        A key of an epoch's figures. By default ``"val_loss"``, or without validation ``"loss"``.
    patience : int, default 3
        The epochs without an improvement after which the run stops.
    min_delta : float, default 0
        The least change that counts as an improvement.
    mode : {"auto", "min", "max"}
        Whether the figure should fall or rise. With "auto", a loss falls, and a metric goes by its
        `higher_is_better`; one whose name ends in "acc" or "accuracy" rises. Any other figure is refused.
    restore_best_weights : bool, default True
        Keep the best epoch's parameters and buffers on the locales, and put them back when the run ends,
        early or not.

    Attributes
    ----------
    best : float or None
        The best value so far.
    best_epoch : int or None
        Its index in ``history.epochs``.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = True,
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ArgumentError(f"EarlyStopping: mode is 'auto', 'min' or 'max', not {mode!r}")
        if patience < 0 or min_delta < 0:
            raise ArgumentError(f"EarlyStopping: patience {patience} and min_delta {min_delta} must not be negative")
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self.mode, self.restore_best_weights = mode, restore_best_weights
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self._stale_epochs = 0
        self._weights: dict[str, Tensor] = {}

    def on_train_begin(self, run: Any) -> None:
        if any(self.monitor in (metric.name, f"val_{metric.name}") for metric in run.metrics):
            self._should_rise(run)  # to refuse before an epoch is spent
        if not run.step_count:  # a new run must not inherit the score and the weights of an earlier one
            self._reset()
        self._stop_if_stale(run)  # a run that was stopped stays so when it is resumed

    def on_epoch_end(self, run: Any) -> None:
        figures = run.history.epochs[-1]
        name = self.monitor or ("val_loss" if "val_loss" in figures else "loss")
        if name not in figures:
            raise ArgumentError(f"EarlyStopping watches {name!r}, but an epoch has only {', '.join(figures)}")
        value, sign = figures[name], 1 if self._should_rise(run) else -1
        if math.isfinite(value) and (self.best is None or sign * (value - self.best) > self.min_delta):
            if self.restore_best_weights:
                self._weights = {key: tensor.detach() for key, tensor in run._weights().items()}
            self.best, self.best_epoch = value, run.epoch
        self._stale_epochs = run.epoch - (-1 if self.best_epoch is None else self.best_epoch)
        self._stop_if_stale(run)

    def on_train_end(self, run: Any) -> None:
        if not self._weights:
            return
        own = run._weights()
        if {key: value.shape for key, value in own.items()} != {key: np.shape(v) for key, v in self._weights.items()}:
            raise ShapeError("EarlyStopping holds the weights of another model; give each run one of its own")
        with no_grad():
            for key, tensor in own.items():
                tensor.copy_(self._weights[key])

    def state_dict(self) -> dict[str, Any]:
        figures = {"best": self.best, "best_epoch": self.best_epoch, "stale_epochs": self._stale_epochs}
        return {**figures, "weights": dict(self._weights)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.best_epoch = state["best"], state["best_epoch"]
        self._stale_epochs, self._weights = state["stale_epochs"], dict(state["weights"])

    def _should_rise(self, run: Any) -> bool:
        if self.mode != "auto" or self.monitor in (None, "loss", "val_loss"):
            return self.mode == "max"
        for metric in run.metrics:
            if self.monitor in (metric.name, f"val_{metric.name}") and metric.higher_is_better is not None:
                return bool(metric.higher_is_better)
        if re.search(r"(^|[^a-z])acc(uracy)?$", str(self.monitor).lower()):
            return True
        raise ArgumentError(
            f"EarlyStopping cannot tell whether {self.monitor!r} should rise or fall: pass mode='max' or mode='min', "
            "or set higher_is_better on the metric"
        )

    def _stop_if_stale(self, run: Any) -> None:
        if self._stale_epochs >= max(self.patience, 1):
            run.stop()


def _format_figures(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
