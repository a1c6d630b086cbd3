"""The bookkeeping of an optimizer whose step is repeated on the locales, without any work for each parameter."""

from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd.optim._composite import Composite
from locograd.optim._optimizer import Optimizer
from locograd.optim._update import RuleCall


class RepeatedUpdate:
    """The steps 1, 2, ... after the one that `optimizer` has just taken, by `calls`."""

    def __init__(self, optimizer: Optimizer, calls: Sequence[RuleCall]) -> None:
        self.optimizers = _within(optimizer)
        self._calls = calls
        self._members = self._list_members()
        self._counts = [each.step_count for each in self.optimizers]
        self._states = {each: each.state for each in self.optimizers if not isinstance(each, Composite)}
        self._entries = self._list_entries()
        # Parameters that were frozen for a while have other counts, and so may come to need other numbers.
        states = ([call.optimizer.state[parameter] for parameter in call.parameters] for call in calls)
        self._samples = [list({(state["step"], *state): state for state in each}.values()) for each in states]

    def has_same_state(self) -> bool:
        """Whether nobody has changed the state since. It takes a look at every parameter."""
        is_counted_alike = self._counts == [each.step_count for each in self.optimizers]
        return is_counted_alike and _are_same(self._entries, self._list_entries())

    def numbers(self, step: int) -> list[Array] | None:
        """The values of the calls' `numbers` in a later step. None if it needs another formula."""
        if not _are_same(self._members, self._list_members()):
            return None
        values = []
        for call, samples in zip(self._calls, self._samples, strict=True):
            first, *others = (call.optimizer._rule(call.options, _advanced(state, step - 1)) for state in samples)
            if first[0] != call.rule or any(other != first for other in others):
                return None
            values += [np.array(number, node.dtype) for number, node in zip(first[1], call.numbers, strict=True)]
        return values

    def go_to(self, step: int) -> None:
        """Sets the counts of steps."""
        for optimizer, count in zip(self.optimizers, self._counts, strict=True):
            optimizer.step_count = count + step
        for optimizer, state in self._states.items():
            stepped = (p for call in self._calls if call.optimizer is optimizer for p in call.parameters)
            optimizer.state = state | {parameter: _advanced(state[parameter], step) for parameter in stepped}

    def _list_members(self) -> list[Any]:
        groups = self.optimizers[0].param_groups
        return list(chain(groups, *(group["params"] for group in groups)))

    def _list_entries(self) -> list[Any]:
        return [value for each in self._states for state in each.state.values() for value in state.values()]


def _within(optimizer: Optimizer) -> list[Optimizer]:
    inner = optimizer.optimizers if isinstance(optimizer, Composite) else ()
    return [optimizer, *(each for child in inner for each in _within(child))]


def _advanced(state: dict[str, Any], steps: int) -> dict[str, Any]:
    return {**state, "step": state["step"] + steps}


def _are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
