"""The losses, metrics and step times that a run has recorded."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from locograd._base.extras import require

_RECENT_STEPS = 1000


class Durations:
    """Statistics of step times, in seconds: `count`, `total`, `mean`, `min`, `last`, `median` and `p95`.

    The last two are of the latest 1,000 steps. With no steps, all but the first two are NaN.
    """

    def __init__(self) -> None:
        self.count, self.total, self.min, self.last = 0, 0.0, math.nan, math.nan
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def median(self) -> float:
        return float(np.median(self._recent or math.nan))

    @property
    def p95(self) -> float:
        return float(np.percentile(self._recent or math.nan, 95))

    def _add(self, seconds: float) -> None:
        self.min = min(self.min, seconds) if self.count else seconds
        self.count, self.total, self.last = self.count + 1, self.total + seconds, seconds
        self._recent.append(seconds)

    def __repr__(self) -> str:
        names = ("mean", "min", "median", "p95", "last")
        return ", ".join(f"{name} {1000 * getattr(self, name):.1f}" for name in names) + " ms"


class Timing(Durations):
    """The wall-clock time from the end of one step to the end of the next, for the steps of this process.

    Attributes
    ----------
    count : int
        The steps that were timed.
    total, mean, min, median, p95, last : float
        In seconds. `median` and `p95` are of the latest 1,000 steps.
    device : Durations
        The same figures for the time that the locales took, without the client's Python.
    samples_per_second, tokens_per_second : float or None
        None if the run does not know how many there are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.device = Durations()
        self._samples = self._tokens = 0

    @property
    def samples_per_second(self) -> float | None:
        return self._samples / self.total if self._samples else None

    @property
    def tokens_per_second(self) -> float | None:
        return self._tokens / self.total if self._tokens else None

    def _add_step(self, wall: float, device: float, samples: int, tokens: int) -> None:
        self._add(wall)
        self.device._add(device)
        self._samples, self._tokens = self._samples + samples, self._tokens + tokens

    def __repr__(self) -> str:
        rates = {"samples": self.samples_per_second, "tokens": self.tokens_per_second}
        speed = "".join(f", {rate:,.0f} {unit}/s" for unit, rate in rates.items() if rate)
        return f"{self.count} steps timed{speed}\n  wall:   {super().__repr__()}\n  device: {self.device}"


@dataclass
class History:
    """The record of a run: what `Trainer.fit` returns, and the `history` of a `Trainer` or a `TrainingLoop`.

    Attributes
    ----------
    losses : list of float
        One for each step.
    epochs : list of dict
        The loss and the metrics of each epoch, by name; those on the validation data start with ``val_``.
    timing : Timing
        Step times in seconds (``mean``, ``median``, ``p95``, ...), and ``samples_per_second``. Print it for a summary.
    """

    losses: list[float] = field(default_factory=list)
    epochs: list[dict[str, float]] = field(default_factory=list)
    timing: Timing = field(default_factory=Timing, compare=False, repr=False)

    def plot(self) -> Any:
        """Return a matplotlib figure of the loss by step, and of each metric by epoch beside its validation value."""
        pyplot = require("matplotlib.pyplot", "plot", "History.plot")
        names = list(dict.fromkeys(key.removeprefix("val_") for epoch in self.epochs for key in epoch))
        count = 1 + len(names)
        figure, (panels,) = pyplot.subplots(1, count, figsize=(4 * count, 3), squeeze=False, layout="constrained")
        panels[0].plot(range(1, len(self.losses) + 1), self.losses)
        panels[0].set(xlabel="step", ylabel="loss")
        for panel, name in zip(panels[1:], names, strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if points := [(i + 1, epoch[key]) for i, epoch in enumerate(self.epochs) if key in epoch]:
                    panel.plot(*zip(*points, strict=True), marker=".", label=label)
            panel.set(xlabel="epoch", ylabel=name)
            panel.locator_params(axis="x", integer=True)
            panel.legend()
        if "inline" in pyplot.get_backend():  # a notebook would show it twice: as open, and as the cell's value
            pyplot.close(figure)
        return figure
