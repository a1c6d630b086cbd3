"""Logs what callbacks change in a run, so that it can go back to a checkpoint without calling them again."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from locograd._graph import Node
from locograd._ops.layout import skip_aliases
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.recovery.recorder import recorder_of
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.run import Run
from locograd._train.state.hyperparameters import HyperparameterSnapshot
from locograd.callbacks import Callback

Event: TypeAlias = tuple[int, ...]  # the steps taken, which hook, and perhaps which callback: ordered as they fire
Keys: TypeAlias = tuple[Any, ...]
Values: TypeAlias = dict[Keys, "weakref.ref[DistributedArray]"]

_HOOKS = ("on_step_end", "on_epoch_end", "on_epoch_begin")
_MOST_WEIGHT_CHANGES = 2  # each keeps the weights of its step


class _Change(NamedTuple):
    """What the callbacks changed during one hook."""

    hyperparameters: HyperparameterSnapshot
    nodes: dict[Tensor, Node]
    figures: dict[str, float]  # the epoch's, if they added to them
    draws: dict[str, Any] | None  # the random state, if they changed it


class _Mark(NamedTuple):
    """A state that the run may go back to, and what loading it does not restore."""

    position: tuple[int, int, int]
    after: Event
    values: Values
    hyperparameters: HyperparameterSnapshot
    flags: dict[Tensor, bool]


class HookLog:
    """Calls the hooks of one `fit`. After `rewind`, it repeats the changes of those that were called before."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._marks: list[_Mark] = []
        self._changes: dict[Event, list[_Change]] = {}
        self._seen: list[tuple[Event, Values]] = []  # the state that callbacks saw, and may have kept
        self._passed: Event = ()
        self._called: Event = ()  # the latest call that returned
        self._furthest: Event = ()  # as of the latest `rewind`, until the run is there again

    @property
    def is_catching_up(self) -> bool:
        """Callbacks are then ahead of the rest of the run, so its state is not one to save."""
        return bool(self._furthest)

    def mark(self, state: Mapping[str, Any]) -> None:
        """The mark before it is kept, since a save may yet fail."""
        run = self._run
        flags = {tensor: tensor.requires_grad for tensor in run._weights().values()}
        mark = _Mark(_position(state), self._passed, _weak_values(state), self._hyperparameters(), flags)
        self._keep([*self._marks[-1:], mark])

    def rewind(self, state: Mapping[str, Any]) -> bool:
        """Loads a marked state, but leaves the callbacks as they are. False if the log does not reach back to it."""
        mark = next((mark for mark in reversed(self._marks) if mark.position == _position(state)), None)
        if mark is None:
            self._forget()
            return False
        _revive(mark.values, state)
        for tensor, requires_grad in mark.flags.items():
            tensor.requires_grad = requires_grad
        self._run._load(state)
        mark.hyperparameters.restore()
        furthest, self._passed = max(self._furthest, self._passed), mark.after
        self._furthest = furthest if furthest > mark.after else ()
        return True

    def call(self, hook: str) -> None:
        run = self._run
        event = (run.step_count, _HOOKS.index(hook))
        if event < self._passed:  # a callback has loaded an earlier state
            self._forget()
        self._passed = event
        is_repeat = event <= self._furthest
        if event >= self._furthest:
            self._furthest = ()
        with self._watching(event, is_repeat, self._is_watched(hook)):
            for number, callback in enumerate(run.callbacks):
                if not is_repeat or (*event, number) > self._called:
                    getattr(callback, hook)(run)
                    self._called = (*event, number)

    def _is_watched(self, hook: str) -> bool:
        callbacks = self._run.callbacks if self._marks or self._furthest else []
        if hook == "on_step_end":
            return any(callback.waits for callback in callbacks)
        return any(getattr(getattr(each, hook), "__func__", None) is not getattr(Callback, hook) for each in callbacks)

    @contextmanager
    def _watching(self, event: Event, is_repeat: bool, is_watched: bool) -> Iterator[None]:
        if not is_watched:
            yield
            return
        run = self._run
        state: dict[str, Any] = {"tensors": run._weights(), "optimizer": run.optimizer.state_dict()}
        if is_repeat:
            self._repeat(event, state)
        self._seen = [item for item in self._seen if any(reference() for reference in item[1].values())]
        self._seen.append((event, _weak_values(state)))
        before, nodes = self._hyperparameters(), {tensor: tensor._node for tensor in state["tensors"].values()}
        figures, stream = [dict(last) for last in run.history.epochs[-1:]], STREAM.state_dict()
        try:
            yield
        finally:
            moved = {tensor: tensor._node for tensor, node in nodes.items() if tensor._node is not node}
            added = dict(run.history.epochs[-1]) if run.history.epochs[-1:] not in (figures, []) else {}
            draws = None if stream == STREAM.state_dict() else STREAM.state_dict()
            if (after := self._hyperparameters()).keep_changed_since(before) or moved or added or draws:
                self._changes.setdefault(event, []).append(_Change(after, moved, added, draws))
            if moved and not self._furthest:
                moves = sorted(when for when, changes in self._changes.items() if any(each.nodes for each in changes))
                newest_too_many = max(moves[:-_MOST_WEIGHT_CHANGES], default=())
                self._keep([mark for mark in self._marks if mark.after >= newest_too_many])

    def _repeat(self, event: Event, state: Any) -> None:
        for earlier, values in self._seen:
            if earlier == event:
                _revive(values, state)
        for change in self._changes.get(event, ()):
            change.hyperparameters.restore()
            for tensor, node in change.nodes.items():
                tensor._node = node
            if change.figures:
                self._run.history.epochs[-1].update(change.figures)
            if change.draws:
                STREAM.load_state_dict(change.draws)

    def _keep(self, marks: list[_Mark]) -> None:
        self._marks = marks
        self._changes = {when: changes for when, changes in self._changes.items() if marks and when > marks[0].after}
        self._seen = [item for item in self._seen if marks and item[0] > marks[0].after]

    def _forget(self) -> None:
        self._keep([])
        self._passed = self._called = self._furthest = ()

    def _hyperparameters(self) -> HyperparameterSnapshot:
        return HyperparameterSnapshot(self._run._roots(), self._run.optimizer.param_groups, self._run.scheduler)


def tensors_in(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    if isinstance(state, Tensor):
        yield keys, state
    elif isinstance(state, Mapping | list | tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            if not isinstance(item, float):
                yield from tensors_in(item, (*keys, key))


def _position(state: Mapping[str, Any]) -> tuple[int, int, int]:
    position = state["position"]
    return position["steps"], position["epoch"], position["batch"]


def _weak_values(state: Any) -> Values:
    """The computed values in `state`, without keeping them alive."""
    payloads = ((keys, skip_aliases(tensor._node).payload) for keys, tensor in tensors_in(state))
    return {keys: weakref.ref(payload) for keys, payload in payloads if isinstance(payload, DistributedArray)}


def _revive(values: Values, state: Any) -> None:
    """Points those of `values` that were lost, and that someone still refers to, at their equals in `state`."""
    for keys, reference in _weak_values(state).items():
        lost, equal = values[keys]() if keys in values else None, reference()
        if lost and equal and lost.session and not lost.is_alive() and lost.spec.shape == equal.spec.shape:
            recorder_of(lost.session).replace(lost, equal)
