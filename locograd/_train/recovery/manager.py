"""Keeps a restore point of a run that outlasts a worker, and rolls the run back to it after a worker's death."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from locograd._base.errors import ClientClosed, LocaleLostError
from locograd._base.settings import interval
from locograd._graph import topological
from locograd._graph.node import warn_once
from locograd._runtime.client.chunk_copy import ChunkCopy
from locograd._runtime.client.distributed_array import ArraysLost, DistributedArray, check_alive
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.recovery.replicas import plan_replicas, replicas_fit
from locograd._train.checkpoint.manager import CheckpointManager
from locograd._train.recovery.replay_log import Event, ReplayLog, revive, tensors_in, weak_values
from locograd._train.run import Run
from locograd.callbacks import Callback

_MOST_FAILURES = 5  # in a row, none of them later in the run than the one before
_MOST_WEIGHT_CHANGES = 2


def arrays_in(state: Any) -> list[DistributedArray]:
    nodes = topological([tensor._node for _, tensor in tensors_in(state)])
    return list(dict.fromkeys(node.payload for node in nodes if isinstance(node.payload, DistributedArray)))


class _RestorePoint:
    """A state that a run can go back to. Its `state` is None if the checkpoint has it."""

    def __init__(self, run: Run, state: Mapping[str, Any], in_epoch: bool, is_saved: bool = False) -> None:
        self.state, self.in_epoch = None if is_saved else state, in_epoch
        self.arrays = [] if is_saved else arrays_in(state)
        self.event: Event = (run.step_count, 1 if in_epoch else 2)  # the first hook that comes after it
        self.values, self.hyperparameters = weak_values(state), run._hyperparameters()
        self.flags = {tensor: tensor.requires_grad for tensor in run._weights().values()}


class RecoveryManager:
    """For one call of `fit`: replicates the state on other workers and saves checkpoints when due, and rewinds."""

    def __init__(self, run: Run, checkpoint: CheckpointManager | None) -> None:
        self._run, self._checkpoint = run, checkpoint
        self._every = interval("spare-every")
        self._session: Session | None = None
        self._log = ReplayLog(run)
        self._replica: _RestorePoint | None = None
        self._saved: _RestorePoint | None = None
        self._copying: tuple[_RestorePoint, ChunkCopy] | None = None
        self._due = 0.0
        self._workers: set[str] = set()  # as the latest replica was made
        self._departures = -1  # of workers, as of the latest failure
        self._failures, self._furthest = 0, -1
        self._cause = "it had not made a replica yet"  # why it has none

    def begin(self, is_saved: bool) -> None:
        """`is_saved` says that the checkpoint holds the present state."""
        state = self._run._state()
        arrays = arrays_in(state)
        self._session = next((array.session for array in arrays if array.session), None) or current_session()
        if self._session is None or not self._session.is_open:
            self._session = None
            return
        locales = self._session.locales()
        if is_saved:
            self._saved = _RestorePoint(self._run, state, in_epoch=False, is_saved=True)
        if any(array.session for array in arrays):
            self._copy_now(in_epoch=False)
        elif self._every < math.inf and replicas_fit(sum(array.spec.nbytes for array in arrays), locales[0]):
            self._replica = _RestorePoint(self._run, state, in_epoch=False)  # the client can make it again
            self._workers, self._due = self._addresses(), time.monotonic() + self._every
        if self._run.step_count and not (self._replica or self._saved):
            self._save(in_epoch=False)  # what an earlier `fit` saved lacks all that was done to the run since

    def close(self) -> None:
        if self._copying:
            self._copying[1].cancel()

    def is_due(self, steps: int) -> bool:
        """Whether the run should wait for its pending steps and call `save_if_due`, once it has taken `steps`."""
        if self._copying and self._copying[1].done():
            self._finish_copy()
        return self._wants_replica() or bool(self._checkpoint and self._checkpoint.is_due_after(steps))

    def save_if_due(self, *, in_epoch: bool, is_last: bool = False) -> None:
        """Replicate the state and save a checkpoint, each if it is due. No step may be pending."""
        if self._copying and (self._copying[1].done() or len(self._log.weight_changes) > _MOST_WEIGHT_CHANGES):
            self._finish_copy()
        if self._wants_replica() and not self._copying:
            with suppress(LocaleLostError):  # the next step finds out what is lost
                self._start_copy(_RestorePoint(self._run, self._run._state(), in_epoch))
        if (checkpoint := self._checkpoint) and (
            checkpoint.is_due_after(self._run.step_count) if in_epoch else checkpoint.is_due_between_epochs(is_last)
        ):
            self._save(in_epoch)
        self._trim_log()
        if is_last and self._session:  # so that the model outlasts a death after `fit`, too
            self._copy_now(in_epoch=False)

    @contextmanager
    def around(self, hook: str, event: Event) -> Iterator[None]:
        """Log what callbacks change during `hook`, if any has it and there is a state to go back to."""
        if hook == "on_step_end":
            is_used = any(callback.waits for callback in self._run.callbacks)
        else:
            methods = [getattr(callback, hook) for callback in self._run.callbacks]
            is_used = any(getattr(method, "__func__", None) is not getattr(Callback, hook) for method in methods)
        if is_used and (self._replica or self._saved or self._copying):
            with self._log.watching(event):
                yield
        else:
            yield

    def _save(self, in_epoch: bool) -> None:
        if self._checkpoint:
            state = self._run.state_dict()
            self._checkpoint.save(state)
            self._saved = _RestorePoint(self._run, state, in_epoch, is_saved=True) if self._session else None

    def _is_replaying(self) -> bool:
        """Callbacks are then ahead of the rest of the run, so its state is not one to keep."""
        return self._run.step_count < self._furthest

    def _wants_replica(self) -> bool:
        if self._session is None or self._is_replaying():
            return False
        if len(self._log.weight_changes) > _MOST_WEIGHT_CHANGES:
            return True
        is_due = time.monotonic() >= self._due or self._addresses() != self._workers
        return is_due and not self._copying and self._every < math.inf

    def _addresses(self) -> set[str]:
        assert self._session is not None
        return {locale.address for locale in self._session.locales(allow_cached=True)}

    def _start_copy(self, point: _RestorePoint) -> None:
        """Start giving each of its chunks a second worker, if that can be."""
        assert self._session is not None
        locales = self._session.locales(allow_cached=True)
        self._workers, self._due = {locale.address for locale in locales}, time.monotonic() + self._every
        if self._every == math.inf or len(locales) == 1:
            self._cause = "replicas are turned off" if len(locales) > 1 else "it had no second locale for a copy"
            return
        check_alive(point.arrays)
        own = [array for array in point.arrays if array.session is self._session]
        if (wanted := plan_replicas(own, self._session, locales)) is not None:
            self._copying = (point, ChunkCopy(self._session, wanted))
            return
        self._cause = "its state is too large for a replica"
        if not self._checkpoint:
            warn_once(
                "the model and the optimizer take too much of the locales' memory for a replica, so the death "
                "of a worker would undo or end this run. Pass checkpoint= to the Trainer"
            )

    def _finish_copy(self) -> None:
        """The replica is replaced only by a whole one."""
        assert self._copying is not None
        (point, copying), self._copying, self._due = self._copying, None, 0.0
        with suppress(LocaleLostError):
            copying.wait()
            self._replica, self._due = point, time.monotonic() + self._every
            self._trim_log()

    def _copy_now(self, in_epoch: bool) -> None:
        """Raises if the present state is lost."""
        assert self._session is not None
        for _ in range(_MOST_FAILURES):
            if self._copying:
                self._finish_copy()
            self._session.invalidate_locales()
            self._session.locales(allow_cached=True)
            point = _RestorePoint(self._run, self._run._state(), in_epoch)
            check_alive(point.arrays)
            with suppress(LocaleLostError):
                self._start_copy(point)
                if not self._copying:
                    return
                self._finish_copy()
            if self._replica is point:
                return

    def _trim_log(self) -> None:
        """Weights that callbacks change are pinned in the log, so no replay reaches back past many of them."""
        if self._is_replaying():
            return
        changes = self._log.weight_changes
        if len(changes) > _MOST_WEIGHT_CHANGES:
            if self._saved and self._saved.event <= changes[-_MOST_WEIGHT_CHANGES]:
                self._saved = None
            if self._replica and self._replica.event <= changes[-_MOST_WEIGHT_CHANGES] and not self._copying:
                self._replica, self._cause = None, f"{self._cause}, and a callback changes its weights"
        points = [self._replica, self._saved, self._copying and self._copying[0]]
        self._log.forget_before(min((point.event for point in points if point), default=(self._run.step_count + 1, 0)))

    def rewind(self, error: LocaleLostError) -> bool:
        """Put the run back at its latest whole state, or raise. Says whether that is within an epoch."""
        run, session = self._run, self._session
        if session is None or isinstance(error, ClientClosed):
            raise error
        workers = session.responsive_locales()
        self._failures = 1 if run.step_count > self._furthest else self._failures + 1
        if session.departures == self._departures or self._failures > _MOST_FAILURES:
            raise error  # the data is what was lost, or the run is what kills its workers
        self._departures, self._furthest = session.departures, max(self._furthest, run.step_count)
        if self._copying:
            self._finish_copy()
        if self._replica and not all(array.is_alive() or array.can_be_rebuilt() for array in self._replica.arrays):
            self._replica, self._cause = None, "its replica was lost too"
        if not (points := [point for point in (self._replica, self._saved) if point]):
            raise self._unrecoverable(error) from None
        point, reached = max(points, key=lambda point: point.event), run.step_count
        self._restore(point)
        with suppress(LocaleLostError):
            if point is self._replica:  # parts of it now have one copy
                self._start_copy(point)
        self._due = 0.0
        source = "its checkpoint" if point.state is None else "its replica"
        warnings.warn(
            f"a worker was lost after step {reached}; the run goes on with {len(workers)} locales "
            f"from {source} of step {run.step_count}",
            stacklevel=5,  # the caller of `fit`
        )
        return point.in_epoch

    def _restore(self, point: _RestorePoint) -> None:
        state = point.state
        if state is None:
            assert self._checkpoint is not None
            state = self._checkpoint.read()
            revive(point.values, state)
        for tensor, requires_grad in point.flags.items():
            tensor.requires_grad = requires_grad
        self._run._rewind(state)
        point.hyperparameters.restore()

    def _unrecoverable(self, error: LocaleLostError) -> LocaleLostError:
        advice = (
            "Call fit again, or run the script again, to go on from the checkpoint if there is one"
            if self._checkpoint
            else "With checkpoint=, a Trainer outlasts the loss of any number of workers"
        )
        what = error.what if isinstance(error, ArraysLost) else error
        return LocaleLostError(f"{what}. The run cannot go back to an earlier step, because {self._cause}. {advice}")
