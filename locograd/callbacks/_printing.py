"""Callbacks that print a run's progress."""

from collections.abc import Mapping
from typing import Any

from locograd._base.progress import ProgressIndicator, print_progress
from locograd.callbacks._base import Callback


class ProgressBar(Callback):
    """Prints a line for each epoch and, after two seconds, shows a live bar; in a log, a line now and then."""

    waits = False
    _bar: ProgressIndicator | None = None

    def on_train_begin(self, run: Any) -> None:
        self._bar = ProgressIndicator("training", run.total_steps, "step", run.step_count).__enter__()
        self._bar.stays = True

    def on_step_end(self, run: Any) -> None:
        if self._bar:
            self._bar.done, self._bar.note = run.step_count, f"epoch {run.epoch + 1}, loss {run.last_loss:.4g}"

    def on_epoch_end(self, run: Any) -> None:
        print_progress(f"epoch {run.epoch + 1}: {_format_figures(run.history.epochs[-1])}")

    def on_train_end(self, run: Any) -> None:
        if bar := vars(self).pop("_bar", None):  # a None would be saved with the run, and replace a resumed run's bar
            bar.close()

    def on_train_abort(self, run: Any) -> None:
        ProgressBar.on_train_end(self, run)  # not a subclass's, which is for a run that succeeded


class Summary(Callback):
    """Prints what is trained as the run begins, and its last figures and its speed as it ends."""

    def on_train_begin(self, run: Any) -> None:
        trained = sum(parameter.size for parameter in run.optimizer._parameters() if parameter.requires_grad)
        whole = "" if run.model is None else f" of {type(run.model).__name__}'s {run.model.num_parameters():,}"
        print(f"training {trained:,}{whole} parameters with {type(run.optimizer).__name__}")

    def on_train_end(self, run: Any) -> None:
        figures = f": {_format_figures(run.history.epochs[-1])}" if run.history.epochs else ""
        print(f"{run.step_count} steps in {len(run.history.epochs)} epochs, {run.elapsed:.1f} s{figures}\n{run.timing}")


def _format_figures(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
