"""Decides when a trainer's checkpoint is due, and whether one that is found can be resumed."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from locograd._base.errors import ArgumentError, CheckpointError, LocaleLostError, ShapeError
from locograd._io.checkpoint import BackgroundWriter, has_checkpoint, read_checkpoint
from locograd._train.batches import Loader
from locograd._train.checkpoint.identity import FitCall, RunIdentity, call_differences, differences, is_only_longer
from locograd._train.run import Progress, Run, upgrade
from locograd._train.schedulers import without_best_figures
from locograd._train.state.hyperparameters import display_name
from locograd.callbacks._monitor import MonitorCallback

_NAMED = 5  # of the differences that an error lists
_ADVICE = "Choose another path; to start from the weights in it, call model.load first"
_WEIGHTS = ("model", "other_parameters")


class CheckpointManager:
    """Saves and resumes one `call` of `fit`. It is the only writer of `path`, until it is closed."""

    def __init__(
        self,
        run: Run,
        identity: RunIdentity,
        call: FitCall,
        loader: Loader,
        path: Any,
        every: int | None,
        storage_options: Any,
    ) -> None:
        self._identity, self.call, self._loader = identity, call, loader
        self._run, self.path, self._every, self._storage_options = run, path, every, storage_options
        self._writer = BackgroundWriter(path, storage_options)
        self._saved = (0, 0)  # steps and epochs: the first two fields of `Progress`
        self._has_end = False  # whether it holds the weights that `fit` ended with, besides the last step's
        self._is_owed = False  # whether the last save was lost with a worker
        self.is_resumed = False
        self.is_of_later_call = False  # whether a later call of `fit` in the script saved it

    def close(self) -> None:
        """Lets a save in flight end. There is one only if `fit` is raising, which then says what was lost."""
        with suppress(LocaleLostError):
            self._writer.close()

    def resume(self, epochs: int | None, steps: int | None, *, unless_ahead: bool, allow_changes: bool) -> None:
        """Load the checkpoint into the run, if there is one. Raise if it is another run's."""
        if not has_checkpoint(self.path, self._storage_options):
            return
        found = read_checkpoint(self.path, self._storage_options)
        self._check_is_of_this_model(found)
        progress, identity = Progress(**upgrade(found)["position"]), self._identity
        # "stages" lists the calls of `fit`. The first release saved none, and a saved `state_dict` has no "options".
        calls = found.get("stages") or [{"loader": found.get("loader"), "options": found.get("options", {})}]
        self.call = identity.without_drift(self._run, self.call, calls[-1])
        changes = self._changes(found, calls[-1], in_epoch=progress.batch > 0)
        is_past = (epochs is not None and epochs <= progress.epoch) or (steps is not None and steps <= progress.steps)
        if changes and is_past and any(not self._changes(found, call, in_epoch=False) for call in calls[:-1]):
            self.is_of_later_call, changes = True, {}
        elif changes and not is_past and identity.calls[: len(calls)] == calls:
            changes = {}  # the trainer that saved it goes on, as its script tells it to
        elif changes and not allow_changes and not is_only_longer(calls[-1], self.call, changes):
            advice = "or pass allow_changes=True to the Trainer to go on from it with the new settings"
            texts = [text for name, text in changes.items() if name.partition("'s ")[0] not in changes.keys() - {name}]
            raise self._refusal(texts, f"Choose another path for a new run, {advice}")
        self._saved, self._has_end = progress[:2], "last_step" in found
        self.is_resumed = not (unless_ahead and self._run._progress[:2] >= self._saved)
        if self.is_resumed:
            self._load(changes)
        if not self.is_of_later_call and identity.calls[: len(calls)] != calls:
            identity.calls = [] if changes or "stages" not in found else calls

    def begin(self) -> None:
        """Add this call to the run's identity, once the loader's order is settled."""
        calls = self._identity.calls
        if not calls or call_differences(calls[-1], self.call, self._loader, in_epoch=True):
            calls.append({**self.call, "loader": self._loader._ordering()})

    def exists(self) -> bool:
        self._look_at_save(wait=True)
        return has_checkpoint(self.path, self._storage_options)

    def read(self) -> Any:
        """The state to go on from."""
        self._look_at_save(wait=True)
        return upgrade(read_checkpoint(self.path, self._storage_options, eager=True))

    def is_due_after(self, steps: int) -> bool:
        """A replay does not save again what is already there."""
        self._look_at_save(wait=False)
        return self._is_owed or (self._every is not None and steps % self._every == 0 and steps > self._saved[0])

    def is_due_between_epochs(self, is_last: bool) -> bool:
        self._look_at_save(wait=is_last)
        progress = self._run._progress
        is_wanted = is_last or self._every is None or progress.steps % self._every == 0
        return self._is_owed or (is_wanted and progress[:2] > self._saved)

    def save(self, state: Mapping[str, Any], *, wait: bool) -> None:
        """Starts a save, once the one before has ended. One that makes up for a lost save is always waited for."""
        self._look_at_save(wait=True)
        self._run._attributes.check_savable(state["callback_attributes"])
        notes = self._names() | {"stages": self._identity.calls, "scheduler_interval": self._run.scheduler_interval}
        self._writer.start({**state, **notes})
        if wait or self._is_owed:
            self._writer.wait()
        self._saved, self._has_end, self._is_owed = self._run._progress[:2], "last_step" in state, False

    def _look_at_save(self, *, wait: bool) -> None:
        """Raises the error of the save in flight. But if its state was lost, the run's present one may not be."""
        try:
            self._writer.wait() if wait else self._writer.check()
        except LocaleLostError:
            self._is_owed = True

    def save_end(self, last_step: Mapping[str, Any]) -> None:
        """Callbacks changed the weights as `fit` ended. Those are the model; the run goes on from its last step's."""
        if not self._has_end:
            ended = self._run._state()
            weights = {name: ended[name] for name in _WEIGHTS}
            self.save({**last_step, **weights, "last_step": {name: last_step[name] for name in _WEIGHTS}}, wait=True)

    def _load(self, changes: Collection[str]) -> None:
        run = self._run
        try:
            state = self.read()
            run.load_state_dict(self._drop_stale(state, changes) if changes else state)
        except (ArgumentError, ShapeError) as error:
            raise self._refusal([str(error)]) from None
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. To go on from the save before it, give the trainer another checkpoint path, and call "
                f"trainer.load_state_dict(lg.load({str(self.path)!r}, previous=True)) first"
            ) from None
        if run.scheduler is not None and not any("scheduler" in name for name in changes):
            run.scheduler_interval = state.get("scheduler_interval") or _first_release_interval(run)
        self._identity.apply_changes(run, changes)

    def _drop_stale(self, state: dict[str, Any], changes: Collection[str]) -> dict[str, Any]:
        """`state`, less what the `changes` make meaningless."""

        def has_changed(*prefixes: str) -> bool:
            return any(name.startswith(prefixes) for name in changes)

        run, own = self._run, self._run._state()
        fresh = {"scheduler": "the scheduler", "loss_scale": "precision", "metrics": "metric", "callbacks": "callback"}
        state = state | {part: own[part] for part, name in fresh.items() if has_changed(name)}
        state["adjustments"] = {k: v for k, v in state["adjustments"].items() if display_name(k) not in changes}
        if has_changed("the loss", "the validation", "the data"):  # the best figure so far is of another problem
            kinds = zip(run._stateful_callbacks(), own["callbacks"], state["callbacks"], strict=False)
            state["callbacks"] = [new if isinstance(item, MonitorCallback) else old for item, new, old in kinds]
            if run._scheduler_follows_loss():
                state["scheduler"] = without_best_figures(run.scheduler, state["scheduler"])
        if has_changed("the data", "the loader", "metric"):  # the epoch begins again
            state["position"] = Progress(state["position"]["steps"], state["position"]["epoch"])._asdict()
        return state

    def _names(self) -> dict[str, Any]:
        """Those of the run's classes and metrics. Shapes alone would not tell ReLU from Tanh, nor Adam from AdamW."""
        run = self._run
        assert run.model is not None
        parts: dict[str, object] = {f"layer {n}" if n else "the model": m for n, m in run.model.named_modules()}
        parts |= {"the optimizer": run.optimizer, "the scheduler": run.scheduler}
        return {
            "made_by": {name: type(part).__name__ for name, part in parts.items() if part is not None},
            "measured_by": {f"metric {number}": metric.name for number, metric in enumerate(run.metrics)},
        }

    def _name_differences(self, found: Mapping[str, Any], key: str) -> dict[str, str]:
        """A `state_dict` that was saved with `lg.save` resumes too, and has no names."""
        return differences(found[key], self._names()[key]) if key in found else {}

    def _check_is_of_this_model(self, found: Any) -> None:
        if not isinstance(found, Mapping) or not all(isinstance(found.get(k), Mapping) for k in ("model", "position")):
            raise CheckpointError(f"{self.path} is a checkpoint, but not a trainer's, so it is left alone. {_ADVICE}")
        assert self._run.model is not None
        shapes = [
            {name: f"of shape {tuple(value.shape)}" for name, value in tensors.items()}
            for tensors in (found["model"], self._run.model.state_dict())
        ]
        misfits = differences(*shapes) or self._name_differences(found, "made_by")
        if texts := [text for name, text in misfits.items() if name != "the scheduler"]:
            raise self._refusal(texts)

    def _changes(self, found: Mapping[str, Any], call: FitCall, in_epoch: bool) -> dict[str, str]:
        changes = self._name_differences(found, "made_by") | self._name_differences(found, "measured_by")
        options = {name: str(value) for name, value in call.get("options", {}).items()}  # of the first release
        changes |= differences(options, {name: self.call["settings"][name] for name in options})
        return call_differences(call, self.call, self._loader, in_epoch) | changes

    def _refusal(self, texts: list[str], advice: str = _ADVICE) -> CheckpointError:
        more = f"; and {len(texts) - _NAMED} more" * (len(texts) > _NAMED)
        named = "; ".join(texts[:_NAMED]) + more
        return CheckpointError(f"the checkpoint {self.path} is another run's, so it is left alone: {named}. {advice}")


def _first_release_interval(run: Run) -> str:
    """The first release saved no interval. A run of it that stepped `OneCycleLR` each epoch goes on so."""
    is_behind = getattr(run.scheduler, "_is_by_step", False) and run.scheduler.last_epoch < run.step_count
    return "epoch" if is_behind else run.scheduler_interval
