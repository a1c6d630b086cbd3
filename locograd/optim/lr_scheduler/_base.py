"""The base class of schedules, and the checks of their arguments."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd.optim._optimizer import Optimizer


class LRScheduler:
    """The base class of schedules. A subclass writes `get_lr`, from `last_epoch`, `base_lrs` or the current rates.

    Call `step` after the optimizer's, each step or each epoch; `last_epoch` counts those calls.
    """

    _unsaved: tuple[str, ...] = ("optimizer",)
    _is_initial = False  # whether this is the step that the constructor takes

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer, self.last_epoch = check_optimizer(optimizer), last_epoch
        for group in optimizer.param_groups:
            require(last_epoch == -1 or "initial_lr" in group, "with last_epoch, load the optimizer's state first")
            group.setdefault("initial_lr", group["lr"])
        self.base_lrs = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self._is_initial = True
        self.step()
        del self._is_initial  # so that it is no part of the state

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """Each group's current rate."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Advance the schedule by one call, and set the optimizer's rates."""
        groups = self.optimizer.param_groups
        require(len(groups) == len(self.base_lrs), "a parameter group was added after the scheduler was made")
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """The schedule's state, as JSON values. The current rates are part of the optimizer's state."""
        return copy.deepcopy({name: value for name, value in vars(self).items() if name not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state of a schedule of the same kind. Load the optimizer's state too."""
        names = self.state_dict()
        missing = [name for name in names if name not in state_dict]
        require(not missing, f"this is not the state of a {type(self).__name__}: it lacks {', '.join(missing)}")
        vars(self).update({name: copy.deepcopy(state_dict[name]) for name in names})

    def _rewind(self) -> None:
        """Make the next `step` the first."""
        self.last_epoch = -1

    def _restart(self) -> None:
        """Take the first step again, from the first rates."""
        self._rewind()
        self._set_rates(self.base_lrs)
        self.step()

    def _take_over(self) -> None:
        """Follow another schedule, at a milestone of `SequentialLR`."""
        self._restart()

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _times(self, factor: float) -> list[float]:
        """The current rates times `factor`. Scaling those, not the first, lets several schedules act together."""
        if self._is_initial and self.last_epoch:  # the rates of the optimizer's loaded state have the factor already
            return self.get_last_lr()
        return [rate * factor for rate in self.get_last_lr()]


def cosine(share: float) -> float:
    """From 1 at 0 down to 0 at 1."""
    return (1 + math.cos(math.pi * share)) / 2


def for_each_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    count = len(check_optimizer(optimizer).param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    require(len(values) == count, f"{name} has {len(values)} values, and the optimizer {count} parameter groups")
    return values


def as_count(name: str, value: Any, least: int) -> int:
    require(hasattr(value, "__index__") and value >= least, f"{name} is an integer of at least {least}, not {value!r}")
    return int(value)


def check_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise UnsupportedTypeError(f"a scheduler takes a locograd optimizer, not a {type(optimizer).__name__}")
    return optimizer


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ArgumentError(complaint)
