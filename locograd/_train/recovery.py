"""Saves a `Trainer`'s checkpoints when they are due, and goes back to one after a loss that no replay can make good."""

import time
from collections.abc import Mapping
from typing import Any

from locograd._base.errors import ClientClosed, LocaleLostError
from locograd._base.modes import ModeScope
from locograd._base.settings import interval
from locograd._graph import topological
from locograd._graph.node import warn_once, warn_user
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.recovery.recorder import recorder_of
from locograd._runtime.recovery.replay import EARLIEST_REPLAY
from locograd._runtime.recovery.replicas import has_replica, replicas_fit
from locograd._train.checkpoint.manager import CheckpointManager
from locograd._train.hook_log import HookLog, tensors_in
from locograd._train.run import Run
from locograd._train.state.attributes import ContentsSnapshot

_MOST_FAILURES = 5  # in a row, none of them later in the run than the one before
_LONGEST_DETOUR = 60 * 10**9  # nanoseconds of saved steps that are replayed rather than go back to the save


def arrays_in(state: Any) -> list[DistributedArray]:
    nodes = topological([tensor._node for _, tensor in tensors_in(state)])
    return list(dict.fromkeys(node.payload for node in nodes if isinstance(node.payload, DistributedArray)))


class Fallback(ModeScope):
    """A context manager for one call of `fit`. The runtime replays what it can before any loss is seen here."""

    def __init__(self, run: Run, checkpoint: CheckpointManager | None) -> None:
        self._hooks = HookLog(run)
        super().__init__((EARLIEST_REPLAY, 0), (run, "_hook_caller", self._hooks.call))
        self._run, self._checkpoint = run, checkpoint
        self._session: Session | None = None
        self._first_state: Mapping[str, Any] | None = None  # if the client can make it again, and nothing else could
        self._first_step = run.step_count
        self._attributes = ContentsSnapshot(())  # of the callbacks, as this call began
        self._is_saved = False  # whether the checkpoint is of this call
        self._saved_at = time.time_ns()  # or else when this call began
        self._departures = -1  # of workers, as of the latest failure
        self._failures, self._furthest = 0, -1

    def __enter__(self) -> "Fallback":
        super().__enter__()
        return self

    def begin(self, is_saved: bool) -> None:
        """`is_saved` says that the checkpoint holds the present state."""
        interval("spare-every")  # a bad setting is refused before any step, with or without a cluster
        arrays = arrays_in(self._run._state())
        held = [array for array in arrays if array.session]
        session = held[0].session if held else current_session()
        if session is None or not session.is_open:
            return
        self._session, self._is_saved, locales = session, is_saved, session.locales()
        recorder_of(session).is_too_large = False
        if held and session.departures:
            recorder_of(session).repair()
        if self._checkpoint or len(locales) == 1:
            self._attributes = self._run._attributes.snapshot(self._run.callbacks, self._run._saved_ids())
        if is_saved:
            self._hooks.mark(self._run._state())
        elif not held and len(locales) == 1 and replicas_fit(sum(array.spec.nbytes for array in arrays), locales[0]):
            self._first_state = self._run.state_dict()
            self._hooks.mark(self._first_state)
        elif self._checkpoint and self._run.step_count and not all(map(has_replica, held)):
            self._save(wait=True)  # what an earlier `fit` saved lacks all that was done to the run since
            self._first_step -= 1

    def is_due(self, steps: int) -> bool:
        """Whether the run should wait for its pending steps and call `save_if_due`, once it has taken `steps`."""
        self._warn_if_unprotected()
        return bool(self._checkpoint and self._checkpoint.is_due_after(steps))

    def save_if_due(self, *, in_epoch: bool, is_last: bool = False) -> None:
        """No step may be pending."""
        checkpoint = None if self._hooks.is_catching_up and not is_last else self._checkpoint
        if checkpoint and (
            checkpoint.is_due_after(self._run.step_count) if in_epoch else checkpoint.is_due_between_epochs(is_last)
        ):
            self._save(wait=is_last)
        if is_last and self._session:  # so that the model no longer depends on its data
            recorder_of(self._session).replicate()
        self._warn_if_unprotected()

    def _save(self, *, wait: bool) -> None:
        assert self._checkpoint is not None
        self._checkpoint.save(state := self._run.state_dict(), wait=wait)
        if self._session:
            self._hooks.mark(state)
        self._saved_at = time.time_ns()
        EARLIEST_REPLAY.set(self._saved_at - _LONGEST_DETOUR)

    def _warn_if_unprotected(self) -> None:
        if self._session and not self._checkpoint and recorder_of(self._session).is_too_large:
            warn_once(
                "the model and the optimizer take too much of the locales' memory for a replica, so the death "
                "of a worker would undo or end this run. Pass checkpoint= to the Trainer"
            )

    def go_back(self, error: LocaleLostError) -> None:
        """Put the run back at its checkpoint, or else at its start, or raise."""
        run, session, reached = self._run, self._session, self._run.step_count
        if session is None or isinstance(error, ClientClosed):
            raise error
        if recorder_of(session).diverged > self._saved_at:  # the steps since the save would get other data again
            raise error
        workers, was_limited = session.responsive_locales(), EARLIEST_REPLAY.get()
        self._failures = 1 if reached > self._furthest else self._failures + 1
        if (session.departures == self._departures and not was_limited) or self._failures > _MOST_FAILURES:
            raise error  # the data is what was lost, or the run is what kills its workers
        self._departures, self._furthest = session.departures, max(self._furthest, reached)
        EARLIEST_REPLAY.set(0)
        saved = self._saved_state()
        if not (state := saved or self._first_state):
            if was_limited:  # the save was lost too, so the replay is worth its time after all
                return
            raise error
        if not self._hooks.rewind(state):
            run._go_back(state, self._attributes)
            self._hooks.mark(run._state())
        warn_user(
            f"a worker was lost after step {reached}; the run goes on with {len(workers)} locales "
            f"from {'its checkpoint' if saved else 'the state'} of step {run.step_count}"
        )

    def _saved_state(self) -> Any:
        """None unless the checkpoint is of this call."""
        state = self._checkpoint.read() if self._checkpoint and self._checkpoint.exists() else None
        return state if state and (self._is_saved or state["position"]["steps"] > self._first_step) else None
