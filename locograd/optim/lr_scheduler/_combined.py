"""Schedules made of others, in sequence or all at once."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from locograd._base.errors import UnsupportedTypeError
from locograd.optim._optimizer import Optimizer
from locograd.optim.lr_scheduler._base import LRScheduler, require
from locograd.optim.lr_scheduler._plateau import ReduceLROnPlateau


class _Combined(LRScheduler):
    """A schedule that steps `_schedulers`."""

    _unsaved = ("optimizer", "_schedulers")
    _schedulers: list[LRScheduler]

    @property
    def _is_by_step(self) -> bool:
        return any(getattr(scheduler, "_is_by_step", False) for scheduler in self._schedulers)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved, own = state_dict.get("schedulers", ()), super().state_dict()
        require(len(saved) == len(self._schedulers), f"this is not the state of {len(self._schedulers)} schedules")
        require(own.keys() <= state_dict.keys(), f"this is not the state of a {type(self).__name__}")
        for scheduler, state in zip(self._schedulers, saved, strict=True):
            scheduler.load_state_dict(state)
        vars(self).update({name: copy.deepcopy(state_dict[name]) for name in own})

    def _adopt(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        name, self._schedulers = type(self).__name__, list(schedulers)
        require(bool(self._schedulers), f"{name} needs at least one scheduler")
        for scheduler in self._schedulers:
            if not isinstance(scheduler, LRScheduler):
                raise UnsupportedTypeError(f"{name} takes locograd's schedulers, not a {type(scheduler).__name__}")
            require(not isinstance(scheduler, ReduceLROnPlateau), f"{name} has no loss for ReduceLROnPlateau")
            optimizer = scheduler.optimizer if optimizer is None else optimizer
            require(scheduler.optimizer is optimizer, f"{name}'s schedulers must be of its own optimizer")


class SequentialLR(_Combined):
    """Follows one schedule after another, such as a warm-up and then a decay. The next starts at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        require(len(schedulers) == len(milestones) + 1, "SequentialLR takes one scheduler more than milestones")
        require(list(milestones) == sorted(set(milestones)), f"the milestones {milestones} must rise")
        self._adopt(schedulers, optimizer)
        self._starts = [0, *map(int, milestones)]
        super().__init__(optimizer)
        for _ in range(last_epoch + 1):
            self.step()

    def get_lr(self) -> list[float]:
        number = sum(start <= self.last_epoch for start in self._starts) - 1
        scheduler = self._schedulers[number]
        if not self.last_epoch:
            scheduler._restart()
        elif self.last_epoch == self._starts[number]:
            scheduler._take_over()
        else:
            scheduler.step()
        return self.get_last_lr()


class ChainedScheduler(_Combined):
    """Steps all of `schedulers` at each call, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._adopt(schedulers, optimizer)
        first = self._schedulers[0]  # each has taken its first step already
        self.optimizer, self.last_epoch, self.base_lrs = first.optimizer, first.last_epoch, list(first.base_lrs)

    def get_lr(self) -> list[float]:
        for scheduler in self._schedulers:
            scheduler.step()
        return self.get_last_lr()

    def _rewind(self) -> None:
        super()._rewind()
        for scheduler in self._schedulers:
            scheduler._rewind()
