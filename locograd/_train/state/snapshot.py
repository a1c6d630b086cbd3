"""Snapshots what a step may change besides the optimizer's tensors, so that a failed step can be rolled back."""

from collections.abc import Iterable, Sequence
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd._train.state.attributes import ContentsSnapshot, walk
from locograd.nn import Module


class Snapshot:
    """The present buffers of a model, attributes of metrics, values of `tensors`, and scheduler with its rates."""

    def __init__(
        self,
        model: Module | None = None,
        metrics: Sequence[object] = (),
        scheduler: Any = None,
        tensors: Iterable[Tensor] = (),
    ) -> None:
        modules = () if model is None else model.modules()
        self._buffers = [(module, name, getattr(module, name)) for module in modules for name in module._buffer_names]
        self._contents = ContentsSnapshot([*(value for _, _, value in self._buffers), *tensors, *walk(metrics, set())])
        self._scheduler = scheduler
        if scheduler is not None:
            self._schedule = scheduler.state_dict()
            self._groups = [(group, dict(group)) for group in scheduler.optimizer.param_groups]

    def restore(self) -> None:
        for owner, name, value in self._buffers:
            vars(owner)[name] = value
        self._contents.restore()
        if self._scheduler is not None:
            self._scheduler.load_state_dict(self._schedule)
            for group, options in self._groups:
                group.update(options)
