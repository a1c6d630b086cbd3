"""Schedules that warm the rates up, or let them decay."""

from collections.abc import Callable, Iterable, Sequence

from locograd.optim._optimizer import Optimizer
from locograd.optim.lr_scheduler._base import LRScheduler, as_count, cosine, for_each_group, require


class StepLR(LRScheduler):
    """Multiplies the rates by `gamma` every `step_size` calls."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        require(step_size >= 1, f"step_size must be at least 1, not {step_size}")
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
        require(0 < factor <= 1, f"factor lies in (0, 1], which {factor} does not")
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
        require(0 < start_factor <= 1, f"start_factor lies in (0, 1], which {start_factor} does not")
        require(0 <= end_factor <= 1, f"end_factor lies in [0, 1], which {end_factor} does not")
        self.start_factor, self.end_factor, self.total_iters = float(start_factor), float(end_factor), int(total_iters)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if not 0 < self.last_epoch <= self.total_iters:
            return self._times(1 if self.last_epoch else self.start_factor)
        return self._times(self._factor(self.last_epoch) / self._factor(self.last_epoch - 1))

    def _factor(self, epoch: int) -> float:
        share = epoch / self.total_iters
        return (1 - share) * self.start_factor + share * self.end_factor


class PolynomialLR(LRScheduler):
    """Scales the rates by ``(1 - calls / total_iters) ** power``, down to zero."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        require(total_iters >= 1, f"total_iters must be at least 1, not {total_iters}")
        require(power >= 0, f"power must not be negative, but is {power}")
        self.total_iters, self.power = int(total_iters), float(power)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        return self._times((left / (left + 1)) ** self.power if self.last_epoch and left >= 0 else 1)


class CosineAnnealingLR(LRScheduler):
    """Lowers the rates to `eta_min` along half a cosine of `T_max` calls, after which they rise again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        require(T_max >= 1, f"T_max must be at least 1, not {T_max}")
        self.T_max, self.eta_min = int(T_max), float(eta_min)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, before = (cosine(epoch / self.T_max) for epoch in (self.last_epoch, max(self.last_epoch - 1, 0)))
        rates, floor = self.get_last_lr(), self.eta_min
        if self._is_initial:
            return rates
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
        self.lr_lambdas = for_each_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [base * float(f(self.last_epoch)) for base, f in zip(self.base_lrs, self.lr_lambdas, strict=True)]


class MultiplicativeLR(LRScheduler):
    """Multiplies each rate by ``lr_lambda(calls)`` at every call. There is one function, or one for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = for_each_group("lr_lambda", lr_lambda, optimizer)
        require(all(map(callable, self.lr_lambdas)), f"lr_lambda is a function or a list of them, not {lr_lambda!r}")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled() if self.last_epoch and not self._is_initial else self.get_last_lr()

    def _take_over(self) -> None:
        self.last_epoch = 0
        self._set_rates(self._scaled())

    def _scaled(self) -> list[float]:
        return [rate * float(f(self.last_epoch)) for rate, f in zip(self.get_last_lr(), self.lr_lambdas, strict=True)]


class SWALR(LRScheduler):
    """Takes the rates from where they are to `swa_lr` in `anneal_epochs` calls, and holds them there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        rates = list(map(float, for_each_group("swa_lr", swa_lr, optimizer)))
        require(all(rate >= 0 for rate in rates), f"swa_lr must not be negative, but is {swa_lr}")
        require(anneal_strategy in ("cos", "linear"), f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        self.anneal_epochs, self._anneal_strategy = as_count("anneal_epochs", anneal_epochs, 0), anneal_strategy
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        now, before = self._left(self.last_epoch), self._left(self.last_epoch - 1)
        kept = 0 if not now else 1 if self._is_initial else now / before
        return [group["swa_lr"] * (1 - kept) + group["lr"] * kept for group in self.optimizer.param_groups]

    def _take_over(self) -> None:
        self._rewind()
        self.step()

    def _left(self, epoch: int) -> float:
        """The share of the way to `swa_lr` that remains."""
        share = 1 if epoch >= self.anneal_epochs else max(epoch, 0) / max(self.anneal_epochs, 1)
        return cosine(share) if self._anneal_strategy == "cos" else 1 - share
