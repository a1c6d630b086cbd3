"""A trainer's checkpoint: when it is due, and whether one that is found belongs to this run."""

import warnings
from collections.abc import Mapping
from typing import Any

from locograd._errors import ArgumentError, CheckpointError, ShapeError
from locograd._io.checkpoint import CheckpointWriter, has_checkpoint, read_checkpoint
from locograd._train.loader import DataLoader
from locograd._train.run import Done, Run
from locograd._train.settings import Adjustments

_NAMED = 5  # of the differences that an error lists


class Checkpoint:
    """The only writer of `path`, until it is closed. A run may resume with other `options`, but is warned of it."""

    def __init__(
        self,
        run: Run,
        options: Mapping[str, Any],
        adjustments: Adjustments,
        loader: DataLoader,
        path: Any,
        every: int | None,
        storage_options: Any,
    ) -> None:
        self._options, self._adjustments = options, adjustments
        self._run, self.path, self._every, self._storage_options = run, path, every, storage_options
        self._loader = loader
        self._writer = CheckpointWriter(path, storage_options)
        self._saved = (0, 0)  # steps and epochs

    def close(self) -> None:
        self._writer.close()

    def resume(self, *, unless_ahead: bool) -> bool:
        """Put the run where the checkpoint stands, if there is one. Says whether it did."""
        if not has_checkpoint(self.path, self._storage_options):
            return False
        found = read_checkpoint(self.path, self._storage_options)
        self._check_is_own(found)
        self._saved = _progress(Done(**found["position"]))
        if unless_ahead and _progress(self._run._done) >= self._saved:
            return False
        try:
            self._run.load_state_dict(self.read())
        except (ArgumentError, ShapeError) as error:
            raise self._refusal([str(error)]) from None
        except CheckpointError as error:
            raise CheckpointError(
                f"{error}. To go on from the save before it, give the trainer another checkpoint path, and call "
                f"trainer.load_state_dict(lg.load({str(self.path)!r}, previous=True)) first"
            ) from None
        self._adjustments.repeat(self._run, found.get("adjustments", {}))
        if changes := _differences(found.get("options", self._options), self._options):
            warnings.warn(
                f"the run resumes from {self.path} with other options than it was saved with: {'; '.join(changes)}",
                stacklevel=3,
            )
        return True

    def read(self) -> Any:
        return read_checkpoint(self.path, self._storage_options, eager=True)

    def is_due_after(self, steps: int) -> bool:
        """A replay does not save again what is already there."""
        return self._every is not None and steps % self._every == 0 and steps > self._saved[0]

    def is_due_between_epochs(self, is_last: bool) -> bool:
        done = self._run._done
        is_wanted = is_last or self._every is None or done.steps % self._every == 0
        return is_wanted and _progress(done) > self._saved

    def save(self, state: Mapping[str, Any]) -> None:
        notes = {
            "made_by": self._makers(),
            "measured_by": self._metrics(),
            "loader": self._loader._ordering(),
            "options": self._options,
            "adjustments": self._adjustments.made_to(self._run),
        }
        self._writer.save({**state, **notes})
        self._saved = _progress(self._run._done)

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

    def _check_is_own(self, found: Any) -> None:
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
        differences = _differences(*shapes) or _differences(found.get("made_by", self._makers()), self._makers())
        differences += _differences(found.get("measured_by", self._metrics()), self._metrics())
        if found["position"]["batch"]:  # within an epoch, another order would repeat some rows and miss others
            self._loader._adopt(found.get("loader", {}))
            orders = (found.get("loader", self._loader._ordering()), self._loader._ordering())
            differences += _differences(*({f"the loader's {k}": v for k, v in order.items()} for order in orders))
        if differences:
            raise self._refusal(differences)

    def _refusal(self, differences: list[str]) -> CheckpointError:
        more = f"; and {len(differences) - _NAMED} more" * (len(differences) > _NAMED)
        return CheckpointError(
            f"the checkpoint {self.path} is another run's, so it is left alone: {'; '.join(differences[:_NAMED])}"
            f"{more}. Choose another path; to start from the weights in it, call model.load first"
        )


def _progress(done: Done) -> tuple[int, int]:
    return done.steps, done.epoch


def _differences(saved: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {saved.get(name, 'missing')} there and {own.get(name, 'missing')} here"
        for name in {**saved, **own}
        if saved.get(name) != own.get(name)
    ]
