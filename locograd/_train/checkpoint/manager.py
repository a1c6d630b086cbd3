"""A trainer's checkpoint: when it is due, and whether one that is found belongs to this run."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from locograd._base.errors import ArgumentError, CheckpointError, ShapeError
from locograd._data.loader import DataLoader
from locograd._io.checkpoint import CheckpointWriter, has_checkpoint, read_checkpoint
from locograd._train.checkpoint.identity import Beginning, Stage, differences, is_only_longer, stage_differences
from locograd._train.run import Done, Run
from locograd._train.state.hyperparameters import named
from locograd.callbacks import EarlyStopping

_NAMED = 5  # of the differences that an error lists
_WEIGHTS = ("model", "other_parameters")


class Checkpoint:
    """The only writer of `path`, until it is closed. `stage` is what this call of `fit` trains with."""

    def __init__(
        self,
        run: Run,
        beginning: Beginning,
        stage: Stage,
        loader: DataLoader,
        path: Any,
        every: int | None,
        storage_options: Any,
    ) -> None:
        self._beginning, self._stage, self._loader = beginning, stage, loader
        self._run, self.path, self._every, self._storage_options = run, path, every, storage_options
        self._writer = CheckpointWriter(path, storage_options)
        self._saved = (0, 0)  # steps and epochs
        self._has_end = False  # whether it holds the weights that `fit` ended with, besides the last step's
        self.is_further_on = False  # whether a later call of `fit` in the script saved it

    def close(self) -> None:
        self._writer.close()

    def note_moves(self, loss: Any) -> None:
        self._beginning.note_moves(self._run, loss, self._stage)

    def resume(self, epochs: int | None, steps: int | None, *, unless_ahead: bool, allow_changes: bool) -> bool:
        """Put the run where the checkpoint stands, if there is one. Says whether it did."""
        if not has_checkpoint(self.path, self._storage_options):
            return False
        found = read_checkpoint(self.path, self._storage_options)
        self._check_is_of_this_model(found)
        done, beginning = Done.of(found["position"]), self._beginning
        stages = found.get("stages") or [{"loader": found.get("loader"), "options": found.get("options", {})}]
        self._stage = beginning.unmoved(self._run, self._stage, stages[-1])
        changes = self._changes(found, stages[-1], in_epoch=done.batch > 0)
        is_past = (epochs is not None and epochs <= done.epoch) or (steps is not None and steps <= done.steps)
        if changes and is_past and any(not self._changes(found, stage, in_epoch=False) for stage in stages[:-1]):
            self.is_further_on, changes = True, {}
        elif changes and not is_past and beginning.stages[: len(stages)] == stages:
            changes = {}  # the trainer that saved it goes on, as its script tells it to
        elif changes and not allow_changes and not is_only_longer(stages[-1], self._stage, changes):
            way_on = "or pass allow_changes=True to the Trainer to go on from it with the new settings"
            texts = [text for name, text in changes.items() if name.partition("'s ")[0] not in changes.keys() - {name}]
            raise self._refusal(texts, f"Choose another path for a new run, {way_on}")
        self._saved, self._has_end = _progress(done), "last_step" in found
        is_resumed = not (unless_ahead and _progress(self._run._done) >= self._saved)
        if is_resumed:
            self._load(changes)
        if not self.is_further_on and beginning.stages[: len(stages)] != stages:
            beginning.stages = [] if changes or "stages" not in found else stages
        return is_resumed

    def begin(self) -> None:
        """Once the loader's order is settled."""
        stages = self._beginning.stages
        if stages and not stage_differences(stages[-1], self._stage, self._loader, in_epoch=True):
            return
        stages.append({**self._stage, "loader": self._loader._ordering()})

    def read(self) -> Any:
        """The state to go on from."""
        state = read_checkpoint(self.path, self._storage_options, eager=True)
        return state | state.get("last_step", {})

    def is_due_after(self, steps: int) -> bool:
        """A replay does not save again what is already there."""
        return self._every is not None and steps % self._every == 0 and steps > self._saved[0]

    def is_due_between_epochs(self, is_last: bool) -> bool:
        done = self._run._done
        is_wanted = is_last or self._every is None or done.steps % self._every == 0
        return is_wanted and _progress(done) > self._saved

    def save(self, state: Mapping[str, Any]) -> None:
        self._run._attributes.check_savable(state["callback_attributes"])
        notes = {
            "made_by": self._makers(),
            "measured_by": self._metrics(),
            "stages": self._beginning.stages,
            "scheduler_interval": self._run.scheduler_interval,
        }
        self._writer.save({**state, **notes})
        self._saved, self._has_end = _progress(self._run._done), "last_step" in state

    def save_end(self, last_step: Mapping[str, Any]) -> None:
        """Callbacks changed the weights as `fit` ended. Those are the model; the run goes on from its last step's."""
        if not self._has_end:
            ended = self._run._state()
            weights = {name: ended[name] for name in _WEIGHTS}
            self.save({**last_step, **weights, "last_step": {name: last_step[name] for name in _WEIGHTS}})

    def _load(self, changes: Collection[str]) -> None:
        run = self._run
        try:
            state = self.read()
            run.load_state_dict(self._fitted(state, changes) if changes else state)
        except (ArgumentError, ShapeError) as error:
            raise self._refusal([str(error)]) from None
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. To go on from the save before it, give the trainer another checkpoint path, and call "
                f"trainer.load_state_dict(lg.load({str(self.path)!r}, previous=True)) first"
            ) from None
        if run.scheduler is not None and not any("scheduler" in name for name in changes):
            run.scheduler_interval = state.get("scheduler_interval") or _interval_in_format_1(run)
        self._beginning.take_effect(run, changes)

    def _fitted(self, state: dict[str, Any], changes: Collection[str]) -> dict[str, Any]:
        """`state`, less what the `changes` make meaningless."""

        def has_changed(*beginnings: str) -> bool:
            return any(name.startswith(beginnings) for name in changes)

        run, own = self._run, self._run._state()
        fresh = {"scheduler": "the scheduler", "loss_scale": "precision", "metrics": "metric", "callbacks": "callback"}
        state = state | {part: own[part] for part, name in fresh.items() if has_changed(name)}
        state["adjustments"] = {k: v for k, v in state.get("adjustments", {}).items() if named(k) not in changes}
        if has_changed("the loss", "the validation", "the data"):  # the best figure so far is of another problem
            kinds = zip(run._stateful_callbacks(), own["callbacks"], state["callbacks"], strict=False)
            state["callbacks"] = [new if isinstance(item, EarlyStopping) else old for item, new, old in kinds]
            if run._scheduler_follows_loss():
                state["scheduler"] = own["scheduler"]
        if has_changed("the data", "the loader", "metric"):  # the epoch begins again
            state["position"] = Done(state["position"]["steps"], state["position"]["epoch"])._asdict()
        return state

    def _makers(self) -> dict[str, str]:
        """Names and shapes alone would not tell ReLU from Tanh, nor Adam from AdamW."""
        run = self._run
        assert run.model is not None
        parts: dict[str, object] = {
            f"layer {name}" if name else "the model": module for name, module in run.model.named_modules()
        }
        parts |= {"the optimizer": run.optimizer, "the scheduler": run.scheduler}
        return {name: type(part).__name__ for name, part in parts.items() if part is not None}

    def _metrics(self) -> dict[str, str]:
        return {f"metric {number}": metric.name for number, metric in enumerate(self._run.metrics)}

    def _check_is_of_this_model(self, found: Any) -> None:
        if not isinstance(found, Mapping) or not all(isinstance(found.get(k), Mapping) for k in ("model", "position")):
            raise CheckpointError(
                f"{self.path} is a checkpoint, but not a trainer's, so it is left alone. Choose another path; "
                "to start from the weights in it, call model.load first"
            )
        assert self._run.model is not None
        shapes = [
            {name: f"of shape {tuple(value.shape)}" for name, value in tensors.items()}
            for tensors in (found["model"], self._run.model.state_dict())
        ]
        misfits = differences(*shapes) or differences(found.get("made_by", self._makers()), self._makers())
        if texts := [text for name, text in misfits.items() if name != "the scheduler"]:
            raise self._refusal(texts)

    def _changes(self, found: Mapping[str, Any], stage: Stage, in_epoch: bool) -> dict[str, str]:
        changes = differences(found.get("made_by", self._makers()), self._makers())
        changes |= differences(found.get("measured_by", self._metrics()), self._metrics())
        options = {name: str(value) for name, value in stage.get("options", {}).items()}  # all that format 1 knows
        changes |= differences(options, {name: self._stage["settings"][name] for name in options})
        return stage_differences(stage, self._stage, self._loader, in_epoch) | changes

    def _refusal(
        self,
        found: Iterable[str],
        way_on: str = "Choose another path; to start from the weights in it, call model.load first",
    ) -> CheckpointError:
        texts = list(found)
        more = f"; and {len(texts) - _NAMED} more" * (len(texts) > _NAMED)
        named = "; ".join(texts[:_NAMED]) + more
        return CheckpointError(f"the checkpoint {self.path} is another run's, so it is left alone: {named}. {way_on}")


def _progress(done: Done) -> tuple[int, int]:
    return done.steps, done.epoch


def _interval_in_format_1(run: Run) -> str:
    """A run that stepped `OneCycleLR` each epoch goes on so."""
    is_behind = getattr(run.scheduler, "_is_by_step", False) and run.scheduler.last_epoch < run.step_count
    return "epoch" if is_behind else run.scheduler_interval
