"""Several learning-rate schedules that a run steps as one."""

from collections.abc import Iterable, Mapping
from typing import Any

from locograd._base.errors import ArgumentError
from locograd.optim import Optimizer


class SchedulerList(list[Any]):
    """A list of schedulers of `optimizer`, or of its parts, whose state is saved as that of one."""

    def __init__(self, schedulers: Iterable[Any], optimizer: Optimizer) -> None:
        super().__init__(schedulers)
        self.optimizer = optimizer

    @property
    def lr_lambdas(self) -> list[Any]:
        return [function for scheduler in self for function in getattr(scheduler, "lr_lambdas", ())]

    def state_dict(self) -> dict[str, Any]:
        """Flat, so that each option is compared by its own name when a run resumes."""
        states = (self._prefixed(number, scheduler.state_dict()) for number, scheduler in enumerate(self))
        return {name: value for state in states for name, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if {name.partition(".")[0] for name in state} != set(map(self._label, range(len(self)))):
            raise ArgumentError("the state is not that of this list of schedulers")
        for number, scheduler in enumerate(self):
            parts = ((name.partition("."), value) for name, value in state.items())
            scheduler.load_state_dict(
                {name: value for (label, _, name), value in parts if label == self._label(number)}
            )

    def _label(self, number: int) -> str:
        return f"{type(self[number]).__name__} {number}"

    def _prefixed(self, number: int, state: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{self._label(number)}.{name}": value for name, value in state.items()}


def as_one_scheduler(scheduler: Any, optimizer: Optimizer) -> Any:
    if not isinstance(scheduler, list | tuple):
        return scheduler
    if len(set(map(id, scheduler))) < len(scheduler):
        raise ArgumentError("a scheduler is listed twice, so it would be stepped twice")
    return SchedulerList(scheduler, optimizer) if len(scheduler) > 1 else next(iter(scheduler), None)


def members(scheduler: Any) -> list[Any]:
    return list(scheduler) if isinstance(scheduler, SchedulerList) else [scheduler] * (scheduler is not None)


def follows_loss(scheduler: Any) -> bool:
    return bool(getattr(scheduler, "_follows_loss", False))


def default_interval(scheduler: Any) -> str:
    by_step = {bool(getattr(each, "_is_by_step", False)) for each in members(scheduler)}
    if len(by_step) > 1:
        raise ArgumentError(
            "a run steps its schedulers together, but some of these count steps and others epochs; "
            "have them all count the same, and pass scheduler_interval"
        )
    return "step" if True in by_step else "epoch"


def without_best_figures(scheduler: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Its `saved` state, but its present one where it follows the loss."""
    if not isinstance(scheduler, SchedulerList):
        return dict(scheduler.state_dict() if follows_loss(scheduler) else saved)
    fresh = (scheduler._prefixed(i, each.state_dict()) for i, each in enumerate(scheduler) if follows_loss(each))
    return {**saved, **{name: value for state in fresh for name, value in state.items()}}
