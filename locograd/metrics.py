"""Measures of a model that add up over batches."""

from typing import Any

from locograd._errors import ShapeError
from locograd._tensor import Tensor, node_of

__all__ = ["Accuracy", "Metric"]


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
