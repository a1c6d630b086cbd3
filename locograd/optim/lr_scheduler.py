"""Learning-rate schedules, like those of `torch.optim.lr_scheduler`.

A rate is an input of a step's plan, so changing it compiles nothing. Each schedule gives the rates of PyTorch's,
but its `state_dict` has a layout of its own, and `step` takes no epoch.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd.optim._optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class LRScheduler:
    """The base class of schedules. A subclass writes `get_lr`, from `last_epoch`, `base_lrs` or the current rates.

    Call `step` after the optimizer's, each step or each epoch; `last_epoch` counts those calls.
    """

    _unsaved: tuple[str, ...] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = _check_optimizer(optimizer), last_epoch
        for group in optimizer.param_groups:
            _require(last_epoch == -1 or "initial_lr" in group, "with last_epoch, load the optimizer's state first")
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """Each group's current rate."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Advance the schedule by one call, and set the optimizer's rates."""
        groups = self.optimizer.param_groups
        _require(len(groups) == len(self.base_lrs), "a parameter group was added after the scheduler was made")
        self.last_epoch += 1
        for group, rate in zip(groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state, as JSON values. The current rates are part of the optimizer's state."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of a schedule of the same kind. Load the optimizer's state too."""
        names = self.state_dict()
        missing = [name for name in names if name not in state_dict]
        _require(not missing, f"this is not the state of a {type(self).__name__}: it lacks {', '.join(missing)}")
        vars(self).update({name: copy.deepcopy(state_dict[name]) for name in names})

    def _times(self, factor: float) -> list[float]:
        """The current rates times `factor`. Scaling those, not the first, lets several schedules act together."""
        return [rate * factor for rate in self.get_last_lr()]


class StepLR(LRScheduler):
    """Multiplies the rates by `gamma` every `step_size` calls."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _require(step_size >= 1, f"step_size must be at least 1, not {step_size}")
        self.step_size, self.gamma = int(step_size), float(gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma if self.last_epoch and not self.last_epoch % self.step_size else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rates by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = list(map(int, milestones)), float(gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.gamma ** self.milestones.count(self.last_epoch))


class ExponentialLR(StepLR):
    """Multiplies the rates by `gamma` at every call."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class ConstantLR(LRScheduler):
    """Scales the rates by `factor` for the first `total_iters` calls."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        _require(0 < factor <= 1, f"factor lies in (0, 1], which {factor} does not")
        self.factor, self.total_iters = float(factor), int(total_iters)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._times(self.factor ** ((self.last_epoch == 0) - (self.last_epoch == self.total_iters)))


class LinearLR(LRScheduler):
    """Scales the rates by a factor that goes from `start_factor` to `end_factor` in `total_iters` calls."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        _require(0 < start_factor <= 1, f"start_factor lies in (0, 1], which {start_factor} does not")
        _require(0 <= end_factor <= 1, f"end_factor lies in [0, 1], which {end_factor} does not")
        self.start_factor, self.end_factor, self.total_iters = float(start_factor), float(end_factor), int(total_iters)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if not 0 < self.last_epoch <= self.total_iters:
            return self._times(1 if self.last_epoch else self.start_factor)
        return self._times(self._factor(self.last_epoch) / self._factor(self.last_epoch - 1))

    def _factor(self, epoch: int) -> float:
        share = epoch / self.total_iters
        return (1 - share) * self.start_factor + share * self.end_factor


class CosineAnnealingLR(LRScheduler):
    """Lowers the rates to `eta_min` along half a cosine of `T_max` calls, after which they rise again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _require(T_max >= 1, f"T_max must be at least 1, not {T_max}")
        self.T_max, self.eta_min = int(T_max), float(eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, before = (_cosine(epoch / self.T_max) for epoch in (self.last_epoch, max(self.last_epoch - 1, 0)))
        rates, floor = self.get_last_lr(), self.eta_min
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max and self.last_epoch:  # no factor leaves the floor
            return [rate + (base - floor) * now for rate, base in zip(rates, self.base_lrs, strict=True)]
        return [floor + (rate - floor) * now / before for rate in rates]


class LambdaLR(LRScheduler):
    """Sets each rate to its first value times ``lr_lambda(calls)``. There is one function, or one for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _for_each_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * float(f(self.last_epoch)) for base, f in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class SequentialLR(LRScheduler):
    """Follows one schedule after another, such as a warm-up and then a decay. The next starts at each milestone."""

    _unsaved = ("optimizer", "_schedulers")

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        _require(len(schedulers) == len(milestones) + 1, "SequentialLR takes one scheduler more than milestones")
        _require(list(milestones) == sorted(set(milestones)), f"the milestones {milestones} must rise")
        for scheduler in schedulers:
            _require(not isinstance(scheduler, ReduceLROnPlateau), "SequentialLR has no loss for ReduceLROnPlateau")
            _require(scheduler.optimizer is optimizer, "SequentialLR's schedulers must be of its own optimizer")
        self._schedulers, self._starts = list(schedulers), [0, *map(int, milestones)]
        super().__init__(optimizer)

    @property
    def _is_by_step(self) -> bool:
        return any(getattr(scheduler, "_is_by_step", False) for scheduler in self._schedulers)

    def get_lr(self) -> list[float]:
        number = sum(start <= self.last_epoch for start in self._starts) - 1
        scheduler = self._schedulers[number]
        if self.last_epoch == self._starts[number]:
            scheduler.last_epoch = -1
            for group, base in zip(self.optimizer.param_groups, scheduler.base_lrs, strict=True):
                group["lr"] = base
        scheduler.step()
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved = state_dict.get("schedulers", ())
        _require(len(saved) == len(self._schedulers), f"this is not the state of {len(self._schedulers)} schedules")
        for scheduler, state in zip(self._schedulers, saved, strict=True):
            scheduler.load_state_dict(state)
        self.last_epoch, self._starts = state_dict["last_epoch"], list(state_dict["_starts"])
        self.base_lrs = list(state_dict["base_lrs"])


class OneCycleLR(LRScheduler):
    """Raises the rates from ``max_lr / div_factor`` to `max_lr`, then lowers them; momentum goes the other way.

    It counts the optimizer's steps, so a `Trainer` steps it after each.
    """

    _is_by_step = True

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total = int((epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps)
        _require(total >= 1, "OneCycleLR needs a positive total_steps, or else epochs and steps_per_epoch")
        _require(0 <= pct_start <= 1, f"pct_start lies in [0, 1], which {pct_start} does not")
        _require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        groups = _check_optimizer(optimizer).param_groups
        has_momentum = all("betas" in group or "momentum" in group for group in groups)
        _require(has_momentum or not cycle_momentum, "this optimizer has no momentum; pass cycle_momentum=False")
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        peaks, lows, highs = (list(map(float, _for_each_group(*item, optimizer))) for item in given.items())
        firsts = [peak / div_factor for peak in peaks]
        lasts, rise = [rate / final_div_factor for rate in firsts], float(pct_start * total)
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, bool(cycle_momentum)
        # The steps at which the phases meet, with each group's rate and momentum there.
        self._corners = [0.0, rise - 1, *[2 * rise - 2] * three_phase, total - 1.0]
        self._rates = [firsts, peaks, *[firsts] * three_phase, lasts]
        self._momenta = [highs, lows, *[highs] * three_phase, highs]
        if last_epoch == -1:
            for group, rate in zip(groups, firsts, strict=True):
                group["initial_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def step(self) -> None:
        _require(self.last_epoch < self.total_steps, f"OneCycleLR has taken all of its {self.total_steps} total_steps")
        super().step()
        if self.cycle_momentum:
            for group, momentum in zip(self.optimizer.param_groups, self._between(self._momenta), strict=True):
                group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})

    def get_lr(self) -> list[float]:
        return self._between(self._rates)

    def _between(self, values: list[list[float]]) -> list[float]:
        phase = sum(self.last_epoch > corner for corner in self._corners[1:-1])
        start, end = self._corners[phase : phase + 2]
        share = (self.last_epoch - start) / (end - start) if end != start else 1.0
        # The call after the last step must not overshoot: a state with a negative rate would not load.
        left = _cosine(share) if self.anneal_strategy == "cos" else max(1 - share, 0)
        return [b + (a - b) * left for a, b in zip(values[phase], values[phase + 1], strict=True)]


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
        _require(0 <= factor < 1, f"factor lies in [0, 1), which {factor} does not")
        _require(mode in ("min", "max"), f"mode is 'min' or 'max', not {mode!r}")
        _require(threshold_mode in ("rel", "abs"), f"threshold_mode is 'rel' or 'abs', not {threshold_mode!r}")
        self.optimizer, self.mode, self.threshold_mode = _check_optimizer(optimizer), mode, threshold_mode
        self.factor, self.threshold, self.eps = float(factor), float(threshold), float(eps)
        self.patience, self.cooldown = int(patience), int(cooldown)
        self.min_lrs = list(map(float, _for_each_group("min_lr", min_lr, optimizer)))
        self.best: float | None = None
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Take the latest value of the watched figure, and lower the rates if it has stopped improving."""
        value, groups = float(metrics), self.optimizer.param_groups
        _require(len(groups) == len(self.min_lrs), "a parameter group was added after the scheduler was made")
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


def _cosine(share: float) -> float:
    """From 1 at 0 down to 0 at 1."""
    return (1 + math.cos(math.pi * share)) / 2


def _for_each_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    count = len(_check_optimizer(optimizer).param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    _require(len(values) == count, f"{name} has {len(values)} values, and the optimizer {count} parameter groups")
    return values


def _check_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise UnsupportedTypeError(f"a scheduler takes a locograd optimizer, not a {type(optimizer).__name__}")
    return optimizer


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ArgumentError(complaint)
