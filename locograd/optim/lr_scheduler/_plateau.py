"""The schedule that follows a loss."""

import math
from collections.abc import Sequence
from typing import Any

from locograd.optim._optimizer import Optimizer
from locograd.optim.lr_scheduler._base import LRScheduler, check_optimizer, for_each_group, require


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rates by `factor` once the figure given to `step` has not improved for over `patience` calls."""

    _follows_loss = True

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        require(0 <= factor < 1, f"factor lies in [0, 1), which {factor} does not")
        require(mode in ("min", "max"), f"mode is 'min' or 'max', not {mode!r}")
        require(threshold_mode in ("rel", "abs"), f"threshold_mode is 'rel' or 'abs', not {threshold_mode!r}")
        self.optimizer, self.mode, self.threshold_mode = check_optimizer(optimizer), mode, threshold_mode
        self.factor, self.threshold, self.eps = float(factor), float(threshold), float(eps)
        self.patience, self.cooldown = int(patience), int(cooldown)
        self.min_lrs = list(map(float, for_each_group("min_lr", min_lr, optimizer)))
        self.best: float | None = None
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take the latest value of the watched figure, and lower the rates if it has stopped improving."""
        value, groups = float(metrics), self.optimizer.param_groups
        require(len(groups) == len(self.min_lrs), "a parameter group was added after the scheduler was made")
        self.last_epoch += 1
        self.best, self.num_bad_epochs = (value, 0) if self._is_better(value) else (self.best, self.num_bad_epochs + 1)
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, least in zip(groups, self.min_lrs, strict=True):
                if group["lr"] - (rate := max(group["lr"] * self.factor, least)) > self.eps:
                    group["lr"] = rate

    def _is_better(self, value: float) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return value < self.best - margin if self.mode == "min" else value > self.best + margin
