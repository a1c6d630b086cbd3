"""A run's identity (its data, loss, loader and first options), and how it differs from a checkpoint's."""

import copy
import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from locograd._train.batches import Loader
from locograd._train.checkpoint.describe import CODE, describe, is_plain, names_used_by, text_of
from locograd._train.checkpoint.fingerprint import data_differences, fingerprint
from locograd._train.run import Run
from locograd._train.schedulers import follows_loss, members
from locograd._train.state.hyperparameters import HyperparameterChanges
from locograd.callbacks._monitor import MonitorCallback

# What one call of `fit` trains with, as JSON: its "settings", "loader", "data", "validation" and "length".
FitCall: TypeAlias = Mapping[str, Any]

_OF_STORES = ("stored_chunks", "chunk_edges", "open_chunks", "streams_reshapes")
_NUMBER = re.compile(r"(\d+\.?\d*(?:e[-+]?\d+)?)")
_OF_LENGTH = re.compile(r"scheduler's (?!.*code for)|(epochs|(total|max)_steps)$", re.IGNORECASE)
_RATE = re.compile(r"the optimizer's lr\b")

# By the id of a model, the settings that training has changed: their names, first texts and last texts.
_DRIFT: dict[int, set[tuple[str, str | None, str]]] = {}


class RunIdentity:
    """Remembers the options that the script gave, before a scheduler, a callback or a loaded state changed them."""

    def __init__(self, run: Run) -> None:
        groups = run.optimizer.param_groups
        self._groups = [{name: value for name, value in group.items() if name != "params"} for group in groups]
        self._schedule = None if run.scheduler is None else run.scheduler.state_dict()
        self._options, self._changes = _options_of(run), run._track_changes()
        self._functions: dict[str, tuple[Any, dict[str, str]]] = {}
        self._before: dict[str, str | None] = {}  # settings that an earlier trainer had changed, as they were at first
        self.calls: list[FitCall] = []  # of the calls of `fit` so far, in this process and before it

    def describe_call(
        self, run: Run, loss: Any, options: Mapping[str, Any], loader: Loader, validation: Loader | None
    ) -> dict[str, Any]:
        settings = self._options | _layers_of(run, loss, self._changes)
        settings |= {name: str(value) for name, value in options.items()}
        functions = {"the loss": loss, "the loader's transform": loader.transform}
        if validation is not None:
            functions["the validation loader's transform"] = validation.transform
        if lambdas := getattr(run.scheduler, "lr_lambdas", None):
            functions["the scheduler's lr_lambda"] = lambdas
        for label, function in functions.items():
            if label not in self._functions or self._functions[label][0] is not function:
                self._functions[label] = function, describe(label, function, run._saved_ids())
                self._before = {name: text for name, text in self._before.items() if not name.startswith(label)}
            settings |= self._functions[label][1]
        for number, callback in enumerate(run._stateful_callbacks()):
            watched = f" on {callback.monitor or 'the loss'}" if isinstance(callback, MonitorCallback) else ""
            settings[f"callback {number} of those that write state_dict"] = type(callback).__name__ + watched
        held_out = None if validation is None else fingerprint(validation)
        return {"settings": _override(settings, self._before), "data": fingerprint(loader), "validation": held_out}

    def note_drift(self, run: Run, loss: Any, call: FitCall) -> None:
        """Note what `fit` changed: a notebook may give the same model, optimizer and scheduler to a new trainer."""
        first, last = call["settings"], _options_of(run) | _layers_of(run, loss, HyperparameterChanges(run._roots()))
        for label, (function, _) in self._functions.items():
            last |= describe(label, function, run._saved_ids(), with_arrays=False)
        if (key := id(run.model)) not in _DRIFT:
            weakref.finalize(run.model, _DRIFT.pop, key)
        _DRIFT[key] = {(name, first.get(name), text) for name, text in last.items() if first.get(name) != text}

    def without_drift(self, run: Run, own: FitCall, saved: FitCall) -> FitCall:
        """`own`, with the first values of the settings that stand where training has left them."""
        here, there = own["settings"], saved.get("settings", {})
        drift = _DRIFT.get(id(run.model), ())
        self._before |= {name: a for name, a, b in drift if (a, b) == (there.get(name), here.get(name))}
        return {**own, "settings": _override(here, self._before)}

    def apply_changes(self, run: Run, changed: Collection[str]) -> None:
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
            counting = [scheduler for scheduler in members(run.scheduler) if not follows_loss(scheduler)]
            for scheduler in counting * calls:
                scheduler.step()


def _options_of(run: Run) -> dict[str, str]:
    groups = enumerate(run.optimizer.param_groups)
    options = {_option(k, number): v for number, group in groups for k, v in group.items() if is_plain(v)}
    if run.scheduler is not None:
        options |= {f"the scheduler's {name}": value for name, value in run.scheduler.state_dict().items()}
    texts = {name: text_of(value) for name, value in (options | {"clip_grad_norm": run.clip_grad_norm}).items()}
    return texts if run.scheduler is None else texts | {"scheduler_interval": run.scheduler_interval}


def _layers_of(run: Run, loss: Any, changes: HyperparameterChanges) -> dict[str, str]:
    assert run.model is not None
    options = changes.first_model_options(run._roots(), names_used_by([loss, *run.model.modules()]))
    return {name: text_of(value) for name, value in options.items() if is_plain(value)}


def _override(settings: Mapping[str, str], others: Mapping[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in {**settings, **others}.items() if text is not None}


def _option(name: str, group: int) -> str:
    return f"the optimizer's {name}" + f" in group {group}" * (group > 0)


def differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{name} is {saved.get(name, 'missing')} there and {own.get(name, 'missing')} here"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name) and (CODE not in name or (name in saved and name in own))
    }


def call_differences(saved: FitCall, own: FitCall, loader: Loader, in_epoch: bool) -> dict[str, str]:
    """Messages by what they are about. What `saved` does not say, as in the first release, is no difference."""
    found = {}
    for key, label in (("data", "the data"), ("validation", "the validation data")):
        if key in saved and (texts := data_differences(label, saved[key], own[key])):
            found[label] = "; ".join(texts)
    if "settings" in saved:
        found |= differences(saved["settings"], own["settings"])
    if saved.get("loader"):
        adopted = copy.copy(loader)
        adopted._adopt(saved["loader"])
        # Within an epoch, other stored chunks would give another order, which repeats some rows and misses others.
        ignored = [*_OF_STORES * (not in_epoch), *("seed", "lanes") * (not loader.shuffle)]
        ignored += ["chunk_edges"] * ("chunk_edges" not in saved["loader"])
        orders = (saved["loader"], adopted._ordering())
        found |= differences(*({f"the loader's {k}": v for k, v in o.items() if k not in ignored} for o in orders))
    return found


def is_only_longer(saved: FitCall, own: FitCall, changed: Collection[str]) -> bool:
    """Whether the run is to be longer, and what `changed` are counts that grew with it, as in ``T_max=epochs``."""
    if not any(a and b and a < b for a, b in zip(saved.get("length", ()), own["length"], strict=False)):
        return False
    there, here = saved["settings"], own["settings"]
    # A longer warm-up begins lower. The rate that the script gave is then the "initial_lr".
    names = [name for name in changed if not (_RATE.match(name) and _option("initial_lr", 0) in here)]
    return bool(names) and all(
        _OF_LENGTH.search(name) and _has_grown(there.get(name, ""), here.get(name, "")) for name in names
    )


def _has_grown(before: str, after: str) -> bool:
    old, new = _NUMBER.split(before), _NUMBER.split(after)
    if old[::2] != new[::2] or old == new:
        return False
    return all(a == b or float(b) > max(float(a), 1) for a, b in zip(old[1::2], new[1::2], strict=True))
