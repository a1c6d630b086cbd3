"""Logs what callbacks change in a run. A replay does not call them again, but applies their changes from the log."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from locograd._graph import Node
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.run import Run
from locograd._train.state.hyperparameters import HyperparameterSnapshot

Event: TypeAlias = tuple[int, int]  # the steps taken, and which hook
Keys: TypeAlias = tuple[Any, ...]
Values: TypeAlias = dict[Keys, "weakref.ref[DistributedArray]"]


def tensors_in(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    if isinstance(state, Tensor):
        yield keys, state
    elif isinstance(state, Mapping | list | tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            if not isinstance(item, float):
                yield from tensors_in(item, (*keys, key))


def weak_values(state: Any) -> Values:
    """The computed values in `state`, without keeping them alive."""
    return {keys: weakref.ref(array) for keys, tensor in tensors_in(state) if (array := _array_of(tensor._node))}


def revive(values: Values, state: Any) -> None:
    """Point those of `values` that were lost, and that someone still refers to, at their equals in `state`."""
    for keys, reference in weak_values(state).items():
        lost, equal = values[keys]() if keys in values else None, reference()
        if lost and equal and not lost.is_alive() and lost.spec.shape == equal.spec.shape:
            lost.become(equal)


def _array_of(node: Node) -> DistributedArray | None:
    while node.op.alias:
        node = node.inputs[0]
    return node.payload if isinstance(node.payload, DistributedArray) else None


class _Change(NamedTuple):
    """What the callbacks changed during one hook."""

    hyperparameters: HyperparameterSnapshot
    nodes: dict[Tensor, Node]
    figures: dict[str, float]  # the epoch's, if they added to them
    draws: dict[str, Any] | None  # the random state, if they changed it


class ReplayLog:
    """The changes that callbacks have made since the run's oldest restore point, by hook."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._changes: dict[Event, list[_Change]] = {}
        self._seen: list[tuple[Event, Values]] = []  # the state that callbacks saw, and may have kept
        self.weight_changes: list[Event] = []  # each pins the weights of its step

    @contextmanager
    def watching(self, event: Event) -> Iterator[None]:
        """Log the changes made in a hook. If the run has been here before, first repeat those made then."""
        run = self._run
        state: dict[str, Any] = {"tensors": run._weights(), "optimizer": run.optimizer.state_dict()}
        self._repeat(event, state)
        self._seen = [item for item in self._seen if any(reference() for reference in item[1].values())]
        self._seen.append((event, weak_values(state)))
        before, nodes = run._hyperparameters(), {tensor: tensor._node for tensor in state["tensors"].values()}
        figures = [dict(last) for last in run.history.epochs[-1:]]
        stream = STREAM.state_dict()
        try:
            yield
        finally:
            moved = {tensor: tensor._node for tensor, node in nodes.items() if tensor._node is not node}
            added = {} if figures == run.history.epochs[-1:] else dict(run.history.epochs[-1])
            draws = None if stream == STREAM.state_dict() else STREAM.state_dict()
            if (after := run._hyperparameters()).keep_changed_since(before) or moved or added or draws:
                self._changes.setdefault(event, []).append(_Change(after, moved, added, draws))
            if moved:
                self.weight_changes.append(event)

    def _repeat(self, event: Event, state: Any) -> None:
        for earlier, values in self._seen:
            if earlier == event:
                revive(values, state)
        for change in self._changes.get(event, ()):
            change.hyperparameters.restore()
            for tensor, node in change.nodes.items():
                tensor._node = node
            if change.figures:
                self._run.history.epochs[-1].update(change.figures)
            if change.draws:
                STREAM.load_state_dict(change.draws)

    def forget_before(self, event: Event) -> None:
        self._changes = {when: changes for when, changes in self._changes.items() if when >= event}
        self._seen = [item for item in self._seen if item[0] >= event]
        self.weight_changes = [when for when in self.weight_changes if when >= event]
