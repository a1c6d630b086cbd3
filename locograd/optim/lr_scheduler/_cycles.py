"""Schedules that raise the rates and lower them again."""

import math
from collections.abc import Callable, Sequence

from locograd.optim._optimizer import Optimizer
from locograd.optim.lr_scheduler._base import LRScheduler, as_count, check_optimizer, cosine, for_each_group, require

_MODES = ("triangular", "triangular2", "exp_range")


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
        require(total >= 1, "OneCycleLR needs a positive total_steps, or else epochs and steps_per_epoch")
        require(0 <= pct_start <= 1, f"pct_start lies in [0, 1], which {pct_start} does not")
        require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        groups = check_optimizer(optimizer).param_groups
        _check_momentum(optimizer, cycle_momentum)
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        peaks, lows, highs = (list(map(float, for_each_group(*item, optimizer))) for item in given.items())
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
        require(self.last_epoch < self.total_steps, f"OneCycleLR has taken all of its {self.total_steps} total_steps")
        super().step()
        if self.cycle_momentum:
            _set_momenta(self.optimizer, self._between(self._momenta))

    def get_lr(self) -> list[float]:
        return self._between(self._rates)

    def _between(self, values: list[list[float]]) -> list[float]:
        phase = sum(self.last_epoch > corner for corner in self._corners[1:-1])
        start, end = self._corners[phase : phase + 2]
        share = (self.last_epoch - start) / (end - start) if end != start else 1.0
        # The call after the last step must not overshoot: a state with a negative rate would not load.
        left = cosine(share) if self.anneal_strategy == "cos" else max(1 - share, 0)
        return [b + (a - b) * left for a, b in zip(values[phase], values[phase + 1], strict=True)]


class CyclicLR(LRScheduler):
    """Takes the rates from `base_lr` up to `max_lr` and down again, over and over; momentum goes the other way.

    The height stays (``"triangular"``), halves with each cycle (``"triangular2"``), or is multiplied by `gamma` at each
    call (``"exp_range"``). A `scale_fn` of the ``"cycle"`` or the ``"iterations"`` gives it instead.
    It counts the optimizer's steps, so a `Trainer` steps it after each.
    """

    _is_by_step = True
    _unsaved = ("optimizer", "_scale_fn")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        up, down = float(step_size_up), float(step_size_up if step_size_down is None else step_size_down)
        require(up > 0 and down >= 0, f"step_size_up must be positive and step_size_down not negative: {up}, {down}")
        require(scale_fn is not None or mode in _MODES, f"mode is one of {', '.join(_MODES)}, not {mode!r}")
        require(scale_mode in ("cycle", "iterations"), f"scale_mode is 'cycle' or 'iterations', not {scale_mode!r}")
        given = {"base_lr": base_lr, "max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        lows, self.max_lrs, self.base_momentums, self.max_momentums = (
            list(map(float, for_each_group(*item, optimizer))) for item in given.items()
        )
        require(all(rate >= 0 for rate in (*lows, *self.max_lrs)), f"a rate is negative: {base_lr}, {max_lr}")
        _check_momentum(optimizer, cycle_momentum)
        self.total_size, self.step_ratio, self.cycle_momentum = up + down, up / (up + down), bool(cycle_momentum)
        self.mode, self.gamma, self._scale_fn, self.scale_mode = mode, float(gamma), scale_fn, scale_mode
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, lows, strict=True):
                group["lr"] = rate
        super().__init__(optimizer, last_epoch)
        self.base_lrs = lows  # another schedule may have set the groups' initial_lr
        self._set_rates(self.get_lr())

    def step(self) -> None:
        super().step()
        if self.cycle_momentum:
            _set_momenta(self.optimizer, self._between(self.max_momentums, self.base_momentums))

    def get_lr(self) -> list[float]:
        return self._between(self.base_lrs, self.max_lrs)

    def _between(self, starts: list[float], peaks: list[float]) -> list[float]:
        cycles, calls = divmod(self.last_epoch, self.total_size)
        share = calls / self.total_size
        height = share / self.step_ratio if share <= self.step_ratio else (1 - share) / (1 - self.step_ratio)
        if self._scale_fn is not None:
            height *= float(self._scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch))
        elif self.mode != "triangular":
            height *= 0.5**cycles if self.mode == "triangular2" else self.gamma**self.last_epoch
        return [start + (peak - start) * height for start, peak in zip(starts, peaks, strict=True)]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rates to `eta_min` along half a cosine of `T_0` calls, then restarts, for `T_mult` times as long."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_0, self.T_mult, self.eta_min = as_count("T_0", T_0, 1), as_count("T_mult", T_mult, 1), float(eta_min)
        self._move_to(last_epoch, self.T_0)
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Advance by one call, or go to `epoch`, which may have a fraction."""
        if epoch is None:
            self._move_to(self.T_cur + 1, self.T_i)
        else:
            require(0 <= epoch < math.inf, f"epoch must be finite and not negative, but is {epoch}")
            self._move_to(float(epoch), self.T_0)
            self.last_epoch = math.floor(epoch) - 1
        super().step()

    def get_lr(self) -> list[float]:
        return [self.eta_min + (base - self.eta_min) * cosine(self.T_cur / self.T_i) for base in self.base_lrs]

    def _rewind(self) -> None:
        super()._rewind()
        self._move_to(-1, self.T_0)

    def _move_to(self, position: float, period: int) -> None:
        """`position` is counted from the start of a cycle that lasts for `period`."""
        while position >= period:
            position, period = position % period if self.T_mult == 1 else position - period, period * self.T_mult
        self.T_cur, self.T_i = position, period


def _check_momentum(optimizer: Optimizer, cycle_momentum: bool) -> None:
    has_momentum = all("betas" in group or "momentum" in group for group in optimizer.param_groups)
    require(has_momentum or not cycle_momentum, "this optimizer has no momentum; pass cycle_momentum=False")


def _set_momenta(optimizer: Optimizer, momenta: Sequence[float]) -> None:
    for group, momentum in zip(optimizer.param_groups, momenta, strict=True):
        group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})
