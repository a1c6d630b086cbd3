"""Measures of a model that add up over batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from locograd._errors import ArgumentError, ShapeError
from locograd._tensor import Tensor, node_of

__all__ = ["Accuracy", "Loss", "Metric"]


class Metric:
    """The base of metrics. Subclasses set `name` and write the three methods.

    Keep running totals as lazy tensors in attributes. The trainer computes those along with each step,
    so they cost no second pass and no waiting.
    """

    name = "metric"

    def update(self, output: Any, /, *targets: Any) -> None:
        """Take in one batch."""
        raise NotImplementedError

    def compute(self) -> float:
        """The value over all batches since `reset`."""
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The attributes that are tensors, arrays or JSON values. Override it if the totals are anything else."""
        state = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor | np.ndarray):
                state[name] = Tensor(node_of(value)).detach()
            elif isinstance(value, np.generic):
                state[name] = value.item()
            elif _is_json(value):
                state[name] = copy.deepcopy(value)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            was_array = isinstance(getattr(self, name, None), np.ndarray)
            setattr(self, name, np.array(value) if was_array else copy.deepcopy(value))

    def _take(self, loss: Tensor, rows: int, outputs: Sequence[Any]) -> None:
        """Take in a batch from a run: its loss, and the model's output followed by the targets."""
        if not outputs:
            raise ArgumentError(f"the metric {self.name!r} needs the batch: call loop.step(loss, output, *targets)")
        self.update(*outputs)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return all(map(_is_json, value)) if isinstance(value, list) else isinstance(value, int | float | str | None)


class Loss(Metric):
    """The mean of a loss over the batches, each weighted by its rows.

    Parameters
    ----------
    function : callable, optional
        ``function(output, *targets)`` gives a batch's mean, such as an error that is watched but not trained on.
        Without one it follows the run's own loss, and `update` takes a loss and, optionally, its count of rows.
    name : str, optional
        By default the function's, or ``"loss"``.
    """

    def __init__(self, function: Callable[..., Any] | None = None, name: str | None = None) -> None:
        self.function = function
        self.name = name or ("loss" if function is None else getattr(function, "__name__", type(function).__name__))
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        if self.function is None:
            self._add(output, targets[0] if targets else 1)
        else:
            self._add(self.function(output, *targets), (*getattr(output, "shape", ()), 1)[0])

    def compute(self) -> float:
        return float(self._total) / self._rows if self._rows else float("nan")

    def reset(self) -> None:
        self._total: Any = 0.0
        self._rows = 0

    def _take(self, loss: Tensor, rows: int, outputs: Sequence[Any]) -> None:
        if self.function is not None and not outputs:
            super()._take(loss, rows, outputs)
        self._add(loss if self.function is None else self.function(*outputs), rows)

    def _add(self, loss: Any, rows: int) -> None:
        value = Tensor(node_of(loss)).detach()
        if value.size != 1:
            raise ShapeError(f"Loss: a batch's {self.name} must be one number, not of shape {value.shape}")
        self._total = self._total + value.astype("float64").reshape(()) * rows
        self._rows += rows


class Accuracy(Metric):
    """The share of labels whose logit, along axis 1, is the largest. Labels of `ignore_index` are left out."""

    name = "accuracy"

    def __init__(self, *, ignore_index: int = -100) -> None:
        self.ignore_index = ignore_index
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        logits, labels = Tensor(node_of(output)), Tensor(node_of(targets[0]))
        if labels.shape == logits.shape and logits.ndim > 1:  # probabilities
            labels = labels.argmax(1)
        if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
            raise ShapeError(f"Accuracy: logits {logits.shape} and labels {labels.shape} do not belong together")
        counted = labels != self.ignore_index
        self._right += ((logits.argmax(1) == labels) & counted).sum()
        self._counted += counted.sum()

    def compute(self) -> float:
        return float(self._right / self._counted) if isinstance(self._counted, Tensor) else float("nan")

    def reset(self) -> None:
        self._right: Any = 0
        self._counted: Any = 0
