"""The base class of callbacks."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """The base of callbacks. A subclass overrides the hooks that it needs.

    Each hook is given the `run`, a `Trainer` or a `TrainingLoop`. It may read the run's `step_count`, `epoch`,
    `last_loss` and `history`, change its `model` and `optimizer`, or call its `stop`.
    """

    @property
    def waits(self) -> bool:
        """Whether each step must end, and `on_step_end` return, before the next step starts.

        It is true of a callback that has an `on_step_end`. One that only reads the loss and the position can
        set ``waits = False`` in its class, which lets steps overlap; the weights are then a step ahead of it.
        """
        return getattr(self.on_step_end, "__func__", None) is not Callback.on_step_end

    def on_train_begin(self, run: Any) -> None:
        """Called as each `fit` or loop begins, after a checkpoint is resumed."""

    def on_epoch_begin(self, run: Any) -> None:
        """Called before an epoch's first step, but not again when a run resumes within the epoch."""

    def on_step_end(self, run: Any) -> None:
        """Called when a step has finished on all locales."""

    def on_epoch_end(self, run: Any) -> None:
        """Called after validation. ``run.history.epochs[-1]`` holds the epoch's figures, and may be added to."""

    def on_train_end(self, run: Any) -> None:
        """Called when the run has reached its length, or was stopped."""

    def on_train_abort(self, run: Any) -> None:
        """Called in place of `on_train_end` after an error, Ctrl-C or a ``break``."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run must know: tensors and JSON values, in dicts and lists.

        Unless a subclass writes this, the run saves those of its attributes that have changed since `on_train_begin`.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
