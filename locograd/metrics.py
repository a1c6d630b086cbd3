"""Measures of a model that add up over batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from locograd._chunks import as_axis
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
        self.update(*self._required(outputs))

    def _required(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if not outputs:
            raise ArgumentError(f"the metric {self.name!r} needs the batch: call loop.step(loss, output, *targets)")
        return outputs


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
        self._add(loss if self.function is None else self.function(*self._required(outputs)), rows)

    def _add(self, loss: Any, rows: int) -> None:
        value = Tensor(node_of(loss)).detach()
        if value.size != 1:
            raise ShapeError(f"Loss: a batch's {self.name} must be one number, not of shape {value.shape}")
        self._total = self._total + value.astype("float64").reshape(()) * rows
        self._rows += rows


class Accuracy(Metric):
    """The share of labels whose logit is the largest. Labels of `ignore_index` are left out.

    Parameters
    ----------
    axis : int
        Along which the classes lie; -1 suits ``(batch, length, classes)``.
    threshold : float, optional
        For one score to each yes-or-no label: a score above it means yes. Use 0 for logits, 0.5 for probabilities.
    ignore_index : int
    """

    name = "accuracy"

    def __init__(self, *, axis: int = 1, threshold: float | None = None, ignore_index: int = -100) -> None:
        self.axis, self.threshold, self.ignore_index = axis, threshold, ignore_index
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        scores, labels = Tensor(node_of(output)), Tensor(node_of(targets[0]))
        if self.threshold is None:
            labels = self._class_labels(scores, labels)
            is_right = scores.argmax(self.axis) == labels
        elif [n for n in scores.shape if n != 1] == [n for n in labels.shape if n != 1]:
            is_right = (scores.reshape(labels.shape) > self.threshold) == (labels > 0.5)
        else:
            raise ShapeError(
                f"Accuracy: with a threshold, scores {scores.shape} and labels {labels.shape} must pair up"
            )
        counted = labels != self.ignore_index
        self._right += (is_right & counted).sum()
        self._counted += counted.sum()

    def _class_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.ndim < 2 or logits.shape[axis := as_axis(self.axis, logits.ndim)] == 1:
            raise ShapeError(
                f"Accuracy: scores {logits.shape} have no classes to choose among. For yes-or-no labels, "
                "pass threshold=0 with logits, or threshold=0.5 with probabilities"
            )
        if labels.shape == logits.shape:  # probabilities
            return labels.argmax(axis)
        if labels.shape != logits.shape[:axis] + logits.shape[axis + 1 :]:
            hint = "; pass axis=-1" * (labels.shape == logits.shape[:-1])
            raise ShapeError(f"Accuracy: logits {logits.shape} and labels {labels.shape} do not belong together{hint}")
        return labels

    def compute(self) -> float:
        return float(self._right / self._counted) if isinstance(self._counted, Tensor) else float("nan")

    def reset(self) -> None:
        self._right: Any = 0
        self._counted: Any = 0
