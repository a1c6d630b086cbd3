"""What callbacks did to a run. A replay does not call them again, so it repeats their doings from here."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from locograd._draws import STREAM, Position
from locograd._graph import Node
from locograd._ops.layout import Alias
from locograd._runtime.holding import Holding
from locograd._tensor import Tensor
from locograd._train.run import Run
from locograd.nn import Module

Event: TypeAlias = tuple[int, int]  # the steps taken, and which hook
Keys: TypeAlias = tuple[Any, ...]
Values: TypeAlias = dict[Keys, "weakref.ref[Holding]"]


def tensors_in(state: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    if isinstance(state, Tensor):
        yield keys, state
    elif isinstance(state, Mapping | list | tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            if not isinstance(item, float):
                yield from tensors_in(item, (*keys, key))


def values_in(state: Any) -> Values:
    """The computed values in `state`, without keeping them alive."""
    return {keys: weakref.ref(held) for keys, tensor in tensors_in(state) if (held := _holding_of(tensor._node))}


def revive(values: Values, state: Any) -> None:
    """Those of `values` that were lost, and that someone still refers to, become their equals in `state`."""
    for keys, reference in values_in(state).items():
        lost, equal = values[keys]() if keys in values else None, reference()
        if lost and equal and not lost.is_alive() and lost.spec.shape == equal.spec.shape:
            lost.become(equal)


def _holding_of(node: Node) -> Holding | None:
    while isinstance(node.op, Alias):
        node = node.inputs[0]
    return node.payload if isinstance(node.payload, Holding) else None


class Settings:
    """The plain Python values that steer a run: options, and the attributes of its modules and its schedule."""

    def __init__(self, run: Run) -> None:
        roots = [part for part in (run.model, getattr(run, "loss", None)) if isinstance(part, Module)]
        owners = [*(module for root in roots for module in root.modules()), *filter(None, [run.scheduler])]
        tables: list[Any] = [*run.optimizer.param_groups, *map(vars, owners)]
        self._values = {
            (id(table), name): (table, value) for table in tables for name, value in table.items() if is_plain(value)
        }
        self._values[id(run), "clip_grad_norm"] = (vars(run), run.clip_grad_norm)

    def without(self, earlier: "Settings") -> "Settings":
        """Drop those that have not changed since."""
        old = earlier._values
        self._values = {key: item for key, item in self._values.items() if key not in old or old[key][1] != item[1]}
        return self

    def __bool__(self) -> bool:
        return bool(self._values)

    def apply(self) -> None:
        for (_, name), (table, value) in self._values.items():
            table[name] = value


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def trained_tensors(run: Run) -> list[Tensor]:
    named = [tensor for _, tensor in run.model._named_tensors()] if run.model else []
    return list(dict.fromkeys([*named, *run.optimizer._parameters()]))


class _Change(NamedTuple):
    event: Event
    settings: Settings
    nodes: dict[Tensor, Node]
    figures: dict[str, float]  # the epoch's, if they added to them
    draws: tuple[int, Position] | None  # the seed and the next draw, if they seeded or drew


class Journal:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._changes: dict[Event, list[_Change]] = {}
        self._seen: list[tuple[Event, Values]] = []  # the state that callbacks saw, and may have kept
        self.weight_changes: list[Event] = []  # each pins the weights of its step

    @contextmanager
    def watching(self, event: Event) -> Iterator[None]:
        """Around a hook. If the run has been here before, first repeat what happened then."""
        run = self._run
        state = {"tensors": trained_tensors(run), "optimizer": run.optimizer.state_dict()}
        self._repeat(event, state)
        self._seen = [item for item in self._seen if any(reference() for reference in item[1].values())]
        self._seen.append((event, values_in(state)))
        settings, nodes = Settings(run), {tensor: tensor._node for tensor in trained_tensors(run)}
        figures = [dict(last) for last in run.history.epochs[-1:]]
        stream = STREAM.seed, STREAM.position
        try:
            yield
        finally:
            moved = {tensor: tensor._node for tensor, node in nodes.items() if tensor._node is not node}
            added = {} if figures == run.history.epochs[-1:] else dict(run.history.epochs[-1])
            draws = None if stream == (STREAM.seed, STREAM.position) else (STREAM.seed, STREAM.position)
            if (settings := Settings(run).without(settings)) or moved or added or draws:
                self._changes.setdefault(event, []).append(_Change(event, settings, moved, added, draws))
            if moved:
                self.weight_changes.append(event)

    def _repeat(self, event: Event, state: Any) -> None:
        for earlier, values in self._seen:
            if earlier == event:
                revive(values, state)
        for change in self._changes.get(event, ()):
            change.settings.apply()
            for tensor, node in change.nodes.items():
                tensor._node = node
            if change.figures:
                self._run.history.epochs[-1].update(change.figures)
            if change.draws:
                STREAM.seed, STREAM.position = change.draws

    def forget_before(self, event: Event) -> None:
        self._changes = {when: changes for when, changes in self._changes.items() if when >= event}
        self._seen = [item for item in self._seen if item[0] >= event]
        self.weight_changes = [when for when in self.weight_changes if when >= event]
