"""Keeps a state of a run that outlasts a worker, and goes back to it when the present one is lost."""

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
from locograd._runtime.client.distributed_array import ArraysLost, DistributedArray, check_alive
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.recovery.replicas import ChunkCopy, plan_replicas, replicas_fit
from locograd._train.checkpoint.manager import Checkpoint
from locograd._train.recovery.replay_log import Event, Journal, revive, tensors_in, values_in
from locograd._train.run import Run
from locograd._train.state.hyperparameters import Settings
from locograd.callbacks import Callback

_MOST_SETBACKS = 5  # in a row, none of them later in the run than the one before
_MOST_WEIGHT_CHANGES = 2


def holdings_in(state: Any) -> list[DistributedArray]:
    nodes = topological([tensor._node for _, tensor in tensors_in(state)])
    return list(dict.fromkeys(node.payload for node in nodes if isinstance(node.payload, DistributedArray)))


class _Mark:
    """A point that a run can go back to. Its `state` is None if the checkpoint has it."""

    def __init__(self, run: Run, state: Mapping[str, Any], in_epoch: bool, is_saved: bool = False) -> None:
        self.state, self.in_epoch = None if is_saved else state, in_epoch
        self.dist_arrays = [] if is_saved else holdings_in(state)
        self.event: Event = (run.step_count, 1 if in_epoch else 2)  # the first hook that comes after it
        self.values, self.settings = values_in(state), Settings(run)
        self.flags = {tensor: tensor.requires_grad for tensor in run._weights().values()}


class Recovery:
    """Watches over one call of `fit`."""

    def __init__(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._run, self._checkpoint = run, checkpoint
        self._every = interval("spare-every")
        self._session: Session | None = None
        self._journal = Journal(run)
        self._spare: _Mark | None = None
        self._saved: _Mark | None = None
        self._coming: tuple[_Mark, ChunkCopy] | None = None
        self._due = 0.0
        self._workers: set[str] = set()  # as the latest spare was made
        self._departures = -1  # of workers, as of the latest setback
        self._setbacks, self._furthest = 0, -1
        self._lack = "it had not made a spare copy yet"

    def begin(self, is_saved: bool) -> None:
        """`is_saved` says that the checkpoint holds the present state."""
        state = self._run._state()
        dist_arrays = holdings_in(state)
        self._session = next((held.session for held in dist_arrays if held.session), None) or current_session()
        if self._session is None or not self._session.is_open:
            self._session = None
            return
        locales = self._session.locales()
        if is_saved:
            self._saved = _Mark(self._run, state, in_epoch=False, is_saved=True)
        if any(held.session for held in dist_arrays):
            self._copy_now(in_epoch=False)
        elif self._every < math.inf and replicas_fit(sum(held.spec.nbytes for held in dist_arrays), locales[0]):
            self._spare = _Mark(self._run, state, in_epoch=False)  # the client can make it again
            self._workers, self._due = self._addresses(), time.monotonic() + self._every
        if self._run.step_count and not (self._spare or self._saved):
            self._save(in_epoch=False)  # what an earlier `fit` saved lacks all that was done to the run since

    def close(self) -> None:
        if self._coming:
            self._coming[1].cancel()

    # As the run goes

    def is_due(self, steps: int) -> bool:
        """Whether the run should let its steps land, and call `secure`, once it has taken so many."""
        if self._coming and self._coming[1].done():
            self._receive()
        return self._wants_spare() or bool(self._checkpoint and self._checkpoint.is_due_after(steps))

    def secure(self) -> None:
        """Within an epoch, with no step in flight."""
        self._secure(bool(self._checkpoint and self._checkpoint.is_due_after(self._run.step_count)), in_epoch=True)

    def after_epoch(self, is_last: bool) -> None:
        self._secure(bool(self._checkpoint and self._checkpoint.is_due_between_epochs(is_last)), in_epoch=False)
        if is_last and self._session:  # so that the model outlasts a death after `fit`, too
            self._copy_now(in_epoch=False)

    @contextmanager
    def around(self, hook: str, event: Event) -> Iterator[None]:
        if hook == "on_step_end":
            is_heard = any(callback.waits for callback in self._run.callbacks)
        else:
            methods = [getattr(callback, hook) for callback in self._run.callbacks]
            is_heard = any(getattr(method, "__func__", None) is not getattr(Callback, hook) for method in methods)
        if is_heard and (self._spare or self._saved or self._coming):
            with self._journal.watching(event):
                yield
        else:
            yield

    def _secure(self, save: bool, in_epoch: bool) -> None:
        if self._coming and (self._coming[1].done() or len(self._journal.weight_changes) > _MOST_WEIGHT_CHANGES):
            self._receive()
        if self._wants_spare() and not self._coming:
            with suppress(LocaleLostError):  # the next step finds out what is lost
                self._copy(_Mark(self._run, self._run._state(), in_epoch))
        if save:
            self._save(in_epoch)
        self._forget()

    def _save(self, in_epoch: bool) -> None:
        if self._checkpoint:
            state = self._run.state_dict()
            self._checkpoint.save(state)
            self._saved = _Mark(self._run, state, in_epoch, is_saved=True) if self._session else None

    def _is_replaying(self) -> bool:
        """Callbacks are then ahead of the rest of the run, so its state is not one to keep."""
        return self._run.step_count < self._furthest

    def _wants_spare(self) -> bool:
        if self._session is None or self._is_replaying():
            return False
        if len(self._journal.weight_changes) > _MOST_WEIGHT_CHANGES:
            return True
        is_due = time.monotonic() >= self._due or self._addresses() != self._workers
        return is_due and not self._coming and self._every < math.inf

    def _addresses(self) -> set[str]:
        assert self._session is not None
        return {locale.address for locale in self._session.locales(allow_cached=True)}

    def _copy(self, mark: _Mark) -> None:
        """Start giving each of its chunks a second worker, if that can be."""
        assert self._session is not None
        locales = self._session.locales(allow_cached=True)
        self._workers, self._due = {locale.address for locale in locales}, time.monotonic() + self._every
        if self._every == math.inf or len(locales) == 1:
            self._lack = "spare copies are turned off" if len(locales) > 1 else "it had no second locale for a copy"
            return
        check_alive(mark.dist_arrays)
        wanted = plan_replicas(
            [held for held in mark.dist_arrays if held.session is self._session], self._session, locales
        )
        if wanted is not None:
            self._coming = (mark, ChunkCopy(self._session, wanted))
            return
        self._lack = "its state is too large for a spare copy"
        if not self._checkpoint:
            warn_once(
                "the model and the optimizer take too much of the locales' memory for a spare copy, so the death "
                "of a worker would undo or end this run. Pass checkpoint= to the Trainer"
            )

    def _receive(self) -> None:
        """The spare is replaced only by a whole one."""
        assert self._coming is not None
        (mark, copying), self._coming, self._due = self._coming, None, 0.0
        with suppress(LocaleLostError):
            copying.wait()
            self._spare, self._due = mark, time.monotonic() + self._every
            self._forget()

    def _copy_now(self, in_epoch: bool) -> None:
        """Raises if the present state is lost."""
        assert self._session is not None
        for _ in range(_MOST_SETBACKS):
            if self._coming:
                self._receive()
            self._session.invalidate_locales()
            self._session.locales(allow_cached=True)
            mark = _Mark(self._run, self._run._state(), in_epoch)
            check_alive(mark.dist_arrays)
            with suppress(LocaleLostError):
                self._copy(mark)
                if not self._coming:
                    return
                self._receive()
            if self._spare is mark:
                return

    def _forget(self) -> None:
        """Weights that callbacks change are pinned in the journal, so no replay reaches back past many of them."""
        if self._is_replaying():
            return
        changes = self._journal.weight_changes
        if len(changes) > _MOST_WEIGHT_CHANGES:
            if self._saved and self._saved.event <= changes[-_MOST_WEIGHT_CHANGES]:
                self._saved = None
            if self._spare and self._spare.event <= changes[-_MOST_WEIGHT_CHANGES] and not self._coming:
                self._spare, self._lack = None, f"{self._lack}, and a callback changes its weights"
        marks = [self._spare, self._saved, self._coming and self._coming[0]]
        self._journal.forget_before(min((mark.event for mark in marks if mark), default=(self._run.step_count + 1, 0)))

    # After a loss

    def rewind(self, error: LocaleLostError) -> bool:
        """Put the run back at its latest whole state, or raise. Says whether that is within an epoch."""
        run, session = self._run, self._session
        if session is None or isinstance(error, ClientClosed):
            raise error
        workers = session.responsive_locales()
        self._setbacks = 1 if run.step_count > self._furthest else self._setbacks + 1
        if session.departures == self._departures or self._setbacks > _MOST_SETBACKS:
            raise error  # the data is what was lost, or the run is what kills its workers
        self._departures, self._furthest = session.departures, max(self._furthest, run.step_count)
        if self._coming:
            self._receive()
        if self._spare and not all(held.is_alive() or held.can_be_rebuilt() for held in self._spare.dist_arrays):
            self._spare, self._lack = None, "its spare copy was lost too"
        if not (marks := [mark for mark in (self._spare, self._saved) if mark]):
            raise self._dead_end(error) from None
        mark, reached = max(marks, key=lambda mark: mark.event), run.step_count
        self._go_to(mark)
        with suppress(LocaleLostError):
            if mark is self._spare:  # parts of it now have one copy
                self._copy(mark)
        self._due = 0.0
        source = "its checkpoint" if mark.state is None else "its spare copy"
        warnings.warn(
            f"a worker was lost after step {reached}; the run goes on with {len(workers)} locales "
            f"from {source} of step {run.step_count}",
            stacklevel=4,
        )
        return mark.in_epoch

    def _go_to(self, mark: _Mark) -> None:
        state = mark.state
        if state is None:
            assert self._checkpoint is not None
            state = self._checkpoint.read()
            revive(mark.values, state)
        for tensor, requires_grad in mark.flags.items():
            tensor.requires_grad = requires_grad
        self._run._rewind(state)
        mark.settings.apply()

    def _dead_end(self, error: LocaleLostError) -> LocaleLostError:
        advice = (
            "Call fit again, or run the script again, to go on from the checkpoint if there is one"
            if self._checkpoint
            else "With checkpoint=, a Trainer outlasts the loss of any number of workers"
        )
        what = error.what if isinstance(error, ArraysLost) else error
        return LocaleLostError(f"{what}. The run cannot go back to an earlier step, because {self._lack}. {advice}")
