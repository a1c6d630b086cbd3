"""Computes new values for a set of tensors, and commits them atomically."""

import time
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from locograd._autodiff.jitted import refuse_in_jit
from locograd._backends.namespace import Array
from locograd._base.modes import Action
from locograd._graph import Node
from locograd._graph.node import warn_once
from locograd._runtime.client.session import FastWeakSet
from locograd._runtime.dispatch import start
from locograd._tensor.evaluation import as_state, passes_behind, replace_by_value
from locograd._tensor.state import STATE
from locograd._tensor.tensor import Tensor

_OLD_VALUES = FastWeakSet()  # one result of each step. They die between steps, where a finalizer could swallow Ctrl-C
_MOST_OLD_VALUES = 500


class RuleCall(NamedTuple):
    """One formula of an optimizer, with the nodes of its numbers, as a step applied it to some of a group."""

    optimizer: Any
    options: Mapping[str, Any]
    rule: Any
    numbers: Sequence[Node]
    parameters: Sequence[Tensor]


class Update:
    """A transaction that gives tensors new values. Making one starts to compute them, with `fetch` and the losses.

    The losses are those whose gradients the values use, except those of `buffers`, which have the whole forward pass
    behind them. It may be committed while still running, so that the next step can be recorded, and then rolled back.
    `also` and `undo` change and restore whatever else goes with the tensors; they may be called twice.
    """

    calls: Sequence[RuleCall] = ()  # if it is an optimizer's step

    def __init__(
        self,
        values: Mapping[Tensor, Node],
        fetch: Sequence[Node],
        also: Action = lambda: None,
        undo: Action = lambda: None,
        buffers: Container[Tensor] = (),
    ) -> None:
        refuse_in_jit("take an optimizer's step; call step() after it, or use Trainer(jit=True)")
        trained = (node for tensor, node in values.items() if tensor not in buffers)
        self._losses = [loss for item in passes_behind(trained) for loss in item.losses()]
        self._fetched = list(dict.fromkeys([*fetch, *self._losses]))
        started = time.perf_counter()
        self.execution = start(self._fetched, list(values.values()), repeated=True)
        self.outputs = [*self._fetched, *values.values()]
        self.results = dict(zip(values, self.execution.kept, strict=True))
        self._span = (started, time.perf_counter())
        self.before = {tensor: tensor._node for tensor in values}
        self._after = {
            tensor: tensor._leaf_node(node) if tensor.requires_grad and tensor.is_leaf else node
            for tensor, node in zip(values, map(as_state, self.execution.kept), strict=True)
        }
        self._also, self._undo = also, undo
        self.earlier_seconds = self.later_seconds = 0.0  # of the step's other computations
        STATE.update({id(tensor): tensor for tensor in values if id(tensor) not in STATE})
        if self.execution.kept:
            _OLD_VALUES.add(self.execution.kept[0])
        if len(_OLD_VALUES) > _MOST_OLD_VALUES:
            warn_once(
                f"the parameters of over {_MOST_OLD_VALUES} earlier steps are being kept alive. Lazy tensors from "
                "those steps, such as a model's outputs, hold them: compute those, or persist them detached"
            )

    def times(self) -> tuple[float, float]:
        """Just after `wait`: when it ended, by `time.perf_counter`, and the seconds that the locales took."""
        (started, returned), seconds = self._span, self.execution.seconds_on_workers()
        if seconds is None:
            return returned + self.later_seconds, self.earlier_seconds + returned - started + self.later_seconds
        return time.perf_counter(), self.earlier_seconds + seconds + self.later_seconds

    def wait(self) -> list[Array]:
        """The values of `fetch`, and then of any other losses."""
        values = self.execution.wait()
        for node, value in zip(self._fetched, values, strict=True):
            if node in self._losses:
                replace_by_value(node, value.copy())
        self.outputs = []  # their graph holds the earlier values of whatever it read
        return values

    def commit(self) -> None:
        run_uninterrupted(partial(_point, self._after, self._also))

    def roll_back(self) -> None:
        run_uninterrupted(partial(_point, self.before, self._undo))
        self.execution.abandon()


def _point(nodes: Mapping[Tensor, Node], then: Action) -> None:
    for tensor, node in nodes.items():
        tensor._node = node
    then()


def run_uninterrupted(action: Action) -> None:
    """Call an idempotent `action`. If Ctrl-C interrupts it, call it again before the interrupt goes on."""
    try:
        action()
    except KeyboardInterrupt:
        action()
        raise
