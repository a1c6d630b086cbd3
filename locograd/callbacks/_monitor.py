"""The base of callbacks that follow one of an epoch's figures."""

import re
from typing import Any

from locograd._base.errors import ArgumentError
from locograd.callbacks._base import Callback


class MonitorCallback(Callback):
    """Knows the figure that it follows, and which way that should go."""

    def __init__(self, monitor: str | None, mode: str) -> None:
        if mode not in ("auto", "min", "max"):
            raise ArgumentError(f"{type(self).__name__}: mode is 'auto', 'min' or 'max', not {mode!r}")
        self.monitor, self.mode = monitor, mode

    def _figure(self, run: Any) -> float:
        figures = run.history.epochs[-1]
        name = self.monitor or ("val_loss" if "val_loss" in figures else "loss")
        if name not in figures:
            raise ArgumentError(f"{type(self).__name__} watches {name!r}, but an epoch has only {', '.join(figures)}")
        return float(figures[name])

    def _check_direction(self, run: Any) -> None:
        """Refuses a metric that has none, before an epoch is spent."""
        if any(self.monitor in (metric.name, f"val_{metric.name}") for metric in run.metrics):
            self._should_rise(run)

    def _should_rise(self, run: Any) -> bool:
        if self.mode != "auto" or self.monitor in (None, "loss", "val_loss"):
            return self.mode == "max"
        for metric in run.metrics:
            if self.monitor in (metric.name, f"val_{metric.name}") and metric.higher_is_better is not None:
                return bool(metric.higher_is_better)
        if re.search(r"(^|[^a-z])acc(uracy)?$", str(self.monitor).lower()):
            return True
        raise ArgumentError(
            f"{type(self).__name__} cannot tell whether {self.monitor!r} should rise or fall: "
            "pass mode='max' or mode='min', or set higher_is_better on the metric"
        )
