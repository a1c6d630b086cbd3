"""Metrics that count right and wrong labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import as_axis
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import arange, ones_like
from locograd._functions.elementwise import where
from locograd._functions.numerics.segments import segment_sum
from locograd._tensor.tensor import Tensor, node_of
from locograd._train.metrics.base import Metric, TotalsMetric
from locograd._train.metrics.labels import class_ids, class_labels, is_counted, pair_up, yes_or_no
from locograd.nn._arguments import check_choice


class Accuracy(Metric):
    """The share of labels whose logit is the largest. Labels that are NaN are left out.

    Parameters
    ----------
    axis : int, default 1
        Along which the classes lie; -1 suits ``(batch, length, classes)``.
    threshold : float, optional
        For one score to each yes-or-no label: a score above it means yes. Use 0 for logits, 0.5 for probabilities.
    ignore_index : int, default -100
        The label of what is not counted, such as padding.
    """

    name, higher_is_better = "accuracy", True

    def __init__(self, *, axis: int = 1, threshold: float | None = None, ignore_index: int = -100) -> None:
        self.axis, self.threshold, self.ignore_index = axis, threshold, ignore_index
        self.reset()

    def update(self, output: Any, /, *targets: Any) -> None:
        scores, labels = Tensor(node_of(output)), Tensor(node_of(targets[0]))
        if self.threshold is None:
            labels = class_labels("Accuracy", scores, labels, self.axis)
            is_right = scores.argmax(self.axis) == labels
        elif pair_up(scores, labels):
            is_right = (scores.reshape(labels.shape) > self.threshold) == (labels > 0.5)
        else:
            raise ShapeError(
                f"Accuracy: with a threshold, scores {scores.shape} and labels {labels.shape} must pair up"
            )
        counted = is_counted(labels, self.ignore_index)
        self._right += (is_right & counted).sum()
        self._counted += counted.sum()

    def compute(self) -> float:
        return float(self._right / self._counted) if isinstance(self._counted, Tensor) else float("nan")

    def reset(self) -> None:
        self._right: Any = 0
        self._counted: Any = 0

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the totals from a `state_dict`. The options stay as they were given."""
        options = ("axis", "threshold", "ignore_index")
        super().load_state_dict({name: value for name, value in state.items() if name not in options})


class TopKAccuracy(TotalsMetric):
    """The share of labels whose score is among the `k` largest, as scikit-learn's ``top_k_accuracy_score``.

    Of equal scores, the later class comes first.

    Parameters
    ----------
    k : int, default 2
    axis, ignore_index
        As for `Accuracy`.
    name : str, optional
        By default ``"top_2_accuracy"``, with its `k`.
    """

    higher_is_better = True

    def __init__(self, k: int = 2, *, axis: int = 1, ignore_index: int = -100, name: str | None = None) -> None:
        if not hasattr(k, "__index__") or k < 1:
            raise ArgumentError(f"TopKAccuracy: k must be an integer of at least 1, not {k!r}")
        self.k, self.axis, self.ignore_index = int(k), axis, ignore_index
        super().__init__(name or f"top_{k}_accuracy")

    def _measure(self, scores: Tensor, labels: Tensor) -> None:
        if scores.ndim < 2 or scores.shape[axis := as_axis(self.axis, scores.ndim)] == 1:
            raise ShapeError(f"TopKAccuracy needs a score for each class, but the scores have shape {scores.shape}")
        ids = class_ids("TopKAccuracy", scores, labels, axis, self.ignore_index)
        classes = arange(scores.shape[axis]).reshape(-1, *[1] * (scores.ndim - axis - 1))
        label = ids[(slice(None),) * axis + (None,)]
        own = where(classes == label, scores, 0).sum(axis, keepdims=True)
        is_ahead = ~(scores < own) & ((scores != own) | (classes > label))  # a NaN never helps
        self._add(right=((is_ahead.sum(axis) < self.k) & (ids >= 0)).sum(), counted=(ids >= 0).sum())

    def compute(self) -> float:
        right, counted = self._fetch("right", "counted") if self._totals else (0, 0)
        return float(right / counted) if counted else math.nan


class _CountsByClass(TotalsMetric):
    """A ratio of each class's right predictions, its predictions and its labels."""

    higher_is_better = True

    def __init__(
        self,
        average: str = "binary",
        *,
        axis: int = 1,
        threshold: float | None = None,
        ignore_index: int = -100,
        name: str | None = None,
    ) -> None:
        check_choice(f"{type(self).__name__}: average", average, ("binary", "micro", "macro", "weighted"))
        self.average, self.axis, self.threshold, self.ignore_index = average, axis, threshold, ignore_index
        super().__init__(name)

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        raise NotImplementedError

    def _measure(self, scores: Tensor, labels: Tensor) -> None:
        kind = type(self).__name__
        if self.threshold is None:
            ids = class_ids(kind, scores, labels, self.axis, self.ignore_index)
            if (classes := scores.shape[self.axis]) > 2 and self.average == "binary":
                raise ArgumentError(f"{kind}: there are {classes} classes; pass average='macro', 'micro' or 'weighted'")
            self._count_classes(scores.argmax(self.axis), ids, classes)
            return
        if not pair_up(scores, labels):
            raise ShapeError(f"{kind}: with a threshold, scores {scores.shape} and labels {labels.shape} must pair up")
        says_yes, ids = scores > self.threshold, yes_or_no(kind, labels.reshape(scores.shape), self.ignore_index)
        if self.average == "binary" or scores.ndim < 2 or scores.shape[axis := as_axis(self.axis, scores.ndim)] == 1:
            self._count_classes(says_yes.astype(INT64), ids.astype(INT64), 2)
            return
        others = tuple(each for each in range(scores.ndim) if each != axis)
        masks = {"right": says_yes & (ids == 1), "predicted": says_yes & (ids >= 0), "actual": ids == 1}
        self._add(**{name: mask.sum(others) for name, mask in masks.items()}, counted=(ids >= 0).sum())
        self._totals["is_multilabel"] = True

    def _count_classes(self, predicted: Tensor, ids: Tensor, classes: int) -> None:
        chosen = {"right": where(predicted == ids, ids, -1), "predicted": where(ids >= 0, predicted, -1), "actual": ids}
        counts = {name: segment_sum(ones_like(each[None]), each[None], classes) for name, each in chosen.items()}
        self._add(**counts, counted=(ids >= 0).sum())

    def compute(self) -> float:
        if not self._totals:
            return math.nan
        right, predicted, actual, counted = self._fetch("right", "predicted", "actual", "counted")
        if not counted:
            return math.nan
        whole = self._denominator(predicted, actual)
        if self.average == "micro":
            return float(right.sum() / whole.sum()) if whole.any() else 0.0
        ratios = right / np.where(whole, whole, 1)
        if self.average == "binary":
            return float(ratios[1])
        if self.average == "weighted":
            return float(ratios @ actual / max(actual.sum(), 1))
        return float(ratios.mean() if "is_multilabel" in self._totals else ratios[predicted + actual > 0].mean())


class Precision(_CountsByClass):
    """The share of a class's predictions that are right, as scikit-learn's ``precision_score``; of none, 0.

    Parameters
    ----------
    average : {"binary", "micro", "macro", "weighted"}
        "binary" is the value of class 1 of two, and "micro" that of all classes' counts together. "macro" is the
        mean over the classes that occur or are predicted, and "weighted" weights each by its count of labels.
    axis, threshold, ignore_index
        As for `Accuracy`. With a threshold, several scores along `axis` are those of several yes-or-no labels.
    name : str, optional

    Examples
    --------
    >>> metric = lg.metrics.Precision(threshold=0)
    >>> metric.update(lg.tensor([2.0, 1.0, -1.0]), lg.tensor([1, 0, 1]))
    >>> metric.compute()
    0.5
    """

    name = "precision"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return predicted


class Recall(_CountsByClass):
    """The share of a class's labels that are found, as scikit-learn's ``recall_score``. See `Precision`."""

    name = "recall"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return actual


class F1(_CountsByClass):
    """The harmonic mean of a class's precision and recall, as scikit-learn's ``f1_score``. See `Precision`."""

    name = "f1"

    def _denominator(self, predicted: Array, actual: Array) -> Array:
        return (predicted + actual) / 2
