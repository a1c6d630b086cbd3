"""What makes a run this run: its data, its loss, its loader, and the options that it began with."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from locograd._train.describing import CODE, described, is_plain, text_of
from locograd._train.fingerprint import data_differences, fingerprint
from locograd._train.loader import DataLoader
from locograd._train.run import Run
from locograd.callbacks import EarlyStopping

# What one call of `fit` trains with, as JSON: its "settings", "loader", "data" and "validation".
Stage: TypeAlias = Mapping[str, Any]

_OF_STORES = ("stored_chunks", "open_chunks")


class Beginning:
    """The options that the script gave, before a schedule, a callback or a loaded state changed them."""

    def __init__(self, run: Run) -> None:
        groups = run.optimizer.param_groups
        self._groups = [{name: value for name, value in group.items() if name != "params"} for group in groups]
        self._schedule = None if run.scheduler is None else run.scheduler.state_dict()
        self._functions: dict[str, tuple[Any, dict[str, str]]] = {}
        self.stages: list[Stage] = []  # of the calls of `fit` so far, in this process and before it
        self._settings = {
            **{
                _option(name, number): text_of(value)
                for number, group in enumerate(self._groups)
                for name, value in group.items()
                if is_plain(value)
            },
            **{f"the scheduler's {name}": text_of(value) for name, value in (self._schedule or {}).items()},
            **{name: text_of(value) for name, value in run._adjusted().of_the_model().items() if is_plain(value)},
            "clip_grad_norm": text_of(run.clip_grad_norm),
        }
        if run.scheduler is not None:
            self._settings["scheduler_interval"] = run.scheduler_interval

    def stage(
        self, run: Run, loss: Any, options: Mapping[str, Any], loader: DataLoader, validation: DataLoader | None
    ) -> Stage:
        settings = self._settings | {name: str(value) for name, value in options.items()}
        functions = {"the loss": loss, "the loader's transform": loader.transform}
        if validation is not None:
            functions["the validation loader's transform"] = validation.transform
        if lambdas := getattr(run.scheduler, "lr_lambdas", None):
            functions["the scheduler's lr_lambda"] = lambdas
        for label, function in functions.items():
            if label not in self._functions or self._functions[label][0] is not function:
                self._functions[label] = function, described(label, function, run._part_ids())
            settings |= self._functions[label][1]
        for number, callback in enumerate(run._stateful_callbacks()):
            watched = f" on {callback.monitor or 'the loss'}" if isinstance(callback, EarlyStopping) else ""
            settings[f"callback {number} of those that write state_dict"] = type(callback).__name__ + watched
        held_out = None if validation is None else fingerprint(validation)
        return {"settings": settings, "data": fingerprint(loader), "validation": held_out}

    def take_effect(self, run: Run, changed: Collection[str]) -> None:
        """Give a run that was resumed the `changed` options. A new rate or schedule is followed from its start."""
        rates = {_option(name, number) for name in ("lr", "initial_lr") for number in range(len(self._groups))}
        starts_over = any(name in rates or "scheduler" in name for name in changed)
        for number, (group, first) in enumerate(zip(run.optimizer.param_groups, self._groups, strict=False)):
            group.update(
                {name: value for name, value in first.items() if starts_over or _option(name, number) in changed}
            )
        if starts_over and run.scheduler is not None:
            run.scheduler.load_state_dict(self._schedule)
            calls = run.step_count if run.scheduler_interval == "step" else run.epoch
            for _ in range(0 if run._scheduler_follows_loss() else calls):
                run.scheduler.step()


def _option(name: str, group: int) -> str:
    return f"the optimizer's {name}" + f" in group {group}" * (group > 0)


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} is {saved.get(name, 'missing')} there and {own.get(name, 'missing')} here"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name) and (CODE not in name or (name in saved and name in own))
    }


def stage_differences(saved: Stage, own: Stage, loader: DataLoader, in_epoch: bool) -> dict[str, str]:
    """By what they are of. What `saved` does not say is no difference."""
    found = {}
    for key, label in (("data", "the data"), ("validation", "the validation data")):
        if key in saved and (texts := data_differences(label, saved[key], own[key])):
            found[label] = "; ".join(texts)
    if "settings" in saved:
        found |= differences(saved["settings"], own["settings"])
    if saved.get("loader"):
        follower = copy.copy(loader)
        follower._adopt(saved["loader"])
        # Within an epoch, other stored chunks would give another order, which repeats some rows and misses others.
        ignored = [*_OF_STORES * (not in_epoch), *("seed", "lanes") * (not loader.shuffle)]
        orders = (saved["loader"], follower._ordering())
        found |= differences(*({f"the loader's {k}": v for k, v in o.items() if k not in ignored} for o in orders))
    return found
