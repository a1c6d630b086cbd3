"""Stops a run that no longer improves."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError, ShapeError
from locograd._tensor.grad_mode import no_grad
from locograd._tensor.tensor import Tensor
from locograd.callbacks._monitor import MonitorCallback


class EarlyStopping(MonitorCallback):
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
        super().__init__(monitor, mode)
        if patience < 0 or min_delta < 0:
            raise ArgumentError(f"EarlyStopping: patience {patience} and min_delta {min_delta} must not be negative")
        self.patience, self.min_delta, self.restore_best_weights = patience, min_delta, restore_best_weights
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_epoch: int | None = None
        self._stale_epochs = 0
        self._weights: dict[str, Tensor] = {}

    def on_train_begin(self, run: Any) -> None:
        self._check_direction(run)
        if not run.step_count:  # a new run must not inherit the score and the weights of an earlier one
            self._reset()
        self._stop_if_stale(run)  # a run that was stopped stays so when it is resumed

    def on_epoch_end(self, run: Any) -> None:
        value, sign = self._figure(run), 1 if self._should_rise(run) else -1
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

    def _stop_if_stale(self, run: Any) -> None:
        if self._stale_epochs >= max(self.patience, 1):
            run.stop()
