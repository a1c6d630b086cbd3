"""What a step may change besides the optimizer's tensors, so that a failed step can be undone."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

from locograd._tensor import Tensor
from locograd.metrics import Metric
from locograd.nn import Module


class Snapshot:
    """A model's buffers, the attributes of metrics, the values of `tensors`, and a scheduler with its rates."""

    def __init__(
        self,
        model: Module | None = None,
        metrics: Sequence[Metric] = (),
        scheduler: Any = None,
        tensors: Iterable[Tensor] = (),
    ) -> None:
        modules = () if model is None else model.modules()
        owners = [(module, module._buffer_names) for module in modules if module._buffer_names]
        self._attributes = [
            (owner, name, value if isinstance(value, Tensor) else copy.copy(value))
            for owner, names in [*owners, *((metric, vars(metric)) for metric in metrics)]
            for name in names
            for value in [getattr(owner, name)]
        ]
        held = [value for _, _, value in self._attributes if isinstance(value, Tensor)]
        self._nodes = [(tensor, tensor._node) for tensor in (*held, *tensors)]
        self._scheduler = scheduler
        if scheduler is not None:
            self._schedule = scheduler.state_dict()
            self._groups = [(group, dict(group)) for group in scheduler.optimizer.param_groups]

    def restore(self) -> None:
        for owner, name, value in self._attributes:
            vars(owner)[name] = value
        for tensor, node in self._nodes:
            tensor._node = node
        if self._scheduler is not None:
            self._scheduler.load_state_dict(self._schedule)
            for group, options in self._groups:
                group.update(options)
