"""Saves the weights of a run's best epochs."""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from locograd._base.errors import ArgumentError
from locograd._io.checkpoint import has_checkpoint, read_checkpoint
from locograd._io.common.atomic import make_folders, new_token
from locograd._io.saving import save
from locograd.callbacks._monitor import MonitorCallback
from locograd.callbacks._paths import local_path, set_aside

_NAME = re.compile(r"epoch-\d+-step-\d+")
_TRASH = ".locograd-deleted"


class _Saved(NamedTuple):
    value: float
    step: int
    path: Path


class ModelCheckpoint(MonitorCallback):
    """Saves the model after each epoch that is among the best so far, and deletes those that no longer are.

    Each is a checkpoint in `folder`, such as ``epoch-0003-step-000120``, which `model.load` takes. A new run moves an
    earlier one's to a subfolder ``earlier-1``. To resume a run, pass `checkpoint=` to the `Trainer` too.

    Parameters
    ----------
    folder : path
        Every worker must see it.
    monitor, mode
        As for `EarlyStopping`. Of equal figures the earlier is the better, and one that is not finite is passed over.
    keep : int, default 1
        How many to keep.
    """

    def __init__(self, folder: Any, monitor: str | None = None, keep: int = 1, *, mode: str = "auto") -> None:
        super().__init__(monitor, mode)
        if not hasattr(keep, "__index__") or keep < 1:
            raise ArgumentError(f"ModelCheckpoint: keep must be an integer of at least 1, not {keep!r}")
        self.folder, self.keep = local_path(self, folder), int(keep)
        self._run_id: str | None = None  # marks this run's checkpoints
        self._saved: list[_Saved] = []

    @property
    def paths(self) -> list[Path]:
        """The checkpoints that are kept, the best first."""
        return [saved.path for saved in self._saved]

    @property
    def best_path(self) -> Path | None:
        """The best checkpoint so far."""
        return self._saved[0].path if self._saved else None

    @property
    def best(self) -> float | None:
        """Its figure."""
        return self._saved[0].value if self._saved else None

    def on_train_begin(self, run: Any) -> None:
        """The folder says what is kept, not the run's state: a killed run may have saved and deleted since that."""
        self._check_direction(run)
        if self._run_id is None or not run.step_count:
            self._run_id = new_token()
        make_folders(self.folder)
        named = sorted(path for path in self.folder.iterdir() if _NAME.fullmatch(path.name))
        found = {path: read_checkpoint(path) for path in named if has_checkpoint(path)}
        own = {
            path: state for path, state in found.items() if isinstance(state, dict) and state.get("run") == self._run_id
        }
        set_aside([path for path in found if path not in own])
        self._keep_best(run, [_Saved(state["value"], state["step"], path) for path, state in own.items()])

    def on_epoch_end(self, run: Any) -> None:
        new = _Saved(
            self._figure(run), run.step_count, self.folder / f"epoch-{run.epoch + 1:04}-step-{run.step_count:06}"
        )
        if not math.isfinite(new.value) or new in self._saved:
            return
        ranked = self._ranked(run, [*self._saved, new])
        # An epoch that is taken again replaces its checkpoint only with a better one.
        if new in ranked[: self.keep] and new.path not in (saved.path for saved in ranked[: ranked.index(new)]):
            model = {} if run.model is None else run.model.state_dict()
            others = [tensor.detach() for name, tensor in run._weights().items() if name.startswith("optimizer ")]
            notes = {"epoch": run.epoch + 1, "step": new.step, "value": new.value, "run": self._run_id}
            save({"model": model, "other_parameters": others, **notes}, new.path)
            self._keep_best(run, [*(saved for saved in self._saved if saved.path != new.path), new])

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._run_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run_id = state["run"]

    def _ranked(self, run: Any, candidates: list[_Saved]) -> list[_Saved]:
        sign = -1 if candidates and self._should_rise(run) else 1
        return sorted(candidates, key=lambda saved: (sign * saved.value, saved.step))

    def _keep_best(self, run: Any, candidates: list[_Saved]) -> None:
        ranked, trash = self._ranked(run, candidates), self.folder / _TRASH
        self._saved = ranked[: self.keep]
        shutil.rmtree(trash, ignore_errors=True)
        for saved in ranked[self.keep :]:
            if saved.path.exists():
                shutil.rmtree(saved.path.rename(trash))  # so that a kill leaves no half of a checkpoint under its name
