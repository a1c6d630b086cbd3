"""The area under the ROC curve, from all the scores, which stay on the locales and are sorted there."""

import math

import numpy as np

from locograd._base.chunks import as_axis, even_sizes
from locograd._base.dtypes import FLOAT32, FLOAT64, HALVES
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions.creation import arange
from locograd._functions.elementwise import isnan, where
from locograd._functions.gather import take_along_axis
from locograd._functions.manipulation import concatenate, moveaxis
from locograd._functions.reductions import cumsum, logsumexp
from locograd._functions.sorting import argsort
from locograd._ops.layout import with_layout
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor, node_of
from locograd._train.metrics.base import TotalsMetric
from locograd._train.metrics.labels import class_ids, pair_up, yes_or_no
from locograd.nn._arguments import check_choice

_MOST_BUFFERED, _LARGEST_BUFFER = 64, 1 << 18  # batches, and elements: each step copies the buffer
_LARGEST_CHUNK = 1 << 20  # elements
_ROUNDING_OF_PROBABILITIES = 1e-2  # of their sum, in a half type


class AUROC(TotalsMetric):
    """The area under the ROC curve, as scikit-learn's ``roc_auc_score``: exact, with a half for each tie.

    It takes one score for each yes-or-no label, or for class numbers one for each class, which is then measured
    against the rest. Those may be probabilities or logits. It keeps an epoch's scores and labels on the locales.
    It is NaN if a score is, or if a class has no label, or all of them.

    Parameters
    ----------
    average : {"macro", "weighted", "micro"}
        Over more than two classes, or several yes-or-no labels: their mean, that weighted by their counts of
        positive labels, or the area of all their scores together.
    axis, ignore_index
        As for `Accuracy`.
    name : str, optional

    Examples
    --------
    >>> metric = lg.metrics.AUROC()
    >>> metric.update(lg.tensor([0.1, 0.4, 0.4, 0.8]), lg.tensor([0, 0, 1, 1]))
    >>> metric.compute()
    0.875
    """

    name, higher_is_better = "auroc", True

    def __init__(
        self, average: str = "macro", *, axis: int = 1, ignore_index: int = -100, name: str | None = None
    ) -> None:
        check_choice("AUROC: average", average, ("macro", "weighted", "micro"))
        self.average, self.axis, self.ignore_index = average, axis, ignore_index
        super().__init__(name)

    def _measure(self, scores: Tensor, labels: Tensor) -> None:
        if scores.dtype.kind == "c":
            raise UnsupportedTypeError(f"AUROC: scores of {scores.dtype} have no order")
        if scores.dtype in HALVES or scores.dtype.kind != "f":
            scores = scores.astype(FLOAT32 if scores.dtype in HALVES else FLOAT64)
        has_columns = scores.ndim > 1 and scores.shape[as_axis(self.axis, scores.ndim)] > 1
        if pair_up(scores, labels) and not (has_columns and labels.ndim < scores.ndim):
            ids = yes_or_no("AUROC", labels.reshape(scores.shape), self.ignore_index)
            axis = self.axis if has_columns and self.average != "micro" else None
            scores, ids = _as_rows(scores, axis), _as_rows(ids, axis)
        elif has_columns:
            ids = _as_rows(class_ids("AUROC", scores, labels, self.axis, self.ignore_index).astype("int32"), None)
            scores = _as_rows(scores, self.axis)
        else:
            raise ShapeError(f"AUROC: scores {scores.shape} and labels {labels.shape} must pair up")
        if (columns := [scores.shape[1], ids.shape[1]]) != (earlier := self._totals.get("columns", columns)):
            raise ShapeError(
                f"AUROC: this batch has {columns[0]} scores and {columns[1]} labels along its axis, and the earlier "
                f"ones had {earlier[0]} and {earlier[1]}; pass another axis, or average='micro'"
            )
        if scores.size:
            self._totals["columns"] = columns
            self._append(scores, ids)

    def _append(self, scores: Tensor, ids: Tensor) -> None:
        """Batches fill a buffer of a fixed shape, so that steps share one plan, and `jit` can repeat them."""
        totals, slots = self._totals, min(_MOST_BUFFERED, max(1, _LARGEST_BUFFER // scores.size))
        buffer = totals.get("buffer")
        if buffer and (
            totals["used"] == slots or (buffer[0].shape[1:], buffer[0].dtype) != (scores.shape, scores.dtype)
        ):
            totals["blocks"], buffer = _merge_small(self._blocks()), None
        used = totals["used"] if buffer else 0
        is_slot = arange(slots).reshape(slots, 1, 1) == Tensor(node_of(np.array(used)))
        totals["buffer"] = [where(is_slot, new, old) for new, old in zip((scores, ids), buffer or (0, 0), strict=True)]
        totals["used"] = used + 1

    def _blocks(self) -> list[list[Tensor]]:
        """Pairs of scores and labels. The order of the rows does not matter, so none leaves its chunk."""
        buffered = [_as_rows(moveaxis(x[: self._totals["used"]], 0, 1), 2) for x in self._totals["buffer"]]
        return [*self._totals.get("blocks", ()), buffered]

    def compute(self) -> float:
        if not self._totals:
            return math.nan
        scores, ids = _join(self._blocks())
        if ids.shape != scores.shape:
            scores, ids = _against_the_rest(scores, ids)
        if self.average == "micro":
            scores, ids = _as_rows(scores, None), _as_rows(ids, None)
        # A stable sort leaves a tied pair in the same order both ways, so exactly one of the two counts it.
        rising, falling = (take_along_axis(ids, argsort(keys, 0), 0) for keys in (scores, -scores))
        twice = _count_pairs(rising == 0, rising == 1) + _count_pairs(falling == 1, falling == 0)
        wanted = (twice, (ids == 1).sum(0), (ids == 0).sum(0), (isnan(scores) & (ids >= 0)).any(0))
        ordered, positive, negative, has_nan = evaluate([x._node for x in wanted])[0]
        pairs = positive.astype(FLOAT64) * negative
        areas = np.where(has_nan | (pairs == 0), np.nan, ordered / np.maximum(2 * pairs, 1))
        if self.average == "weighted" and positive.any():
            return float(np.average(areas[positive > 0], weights=positive[positive > 0]))
        return float(areas.mean())


def _as_rows(x: Tensor, axis: int | None) -> Tensor:
    """A matrix whose columns lie along `axis`, or that has only one."""
    return x.reshape(x.size, 1) if axis is None else moveaxis(x, axis, -1).reshape(-1, x.shape[axis])


def _merge_small(blocks: list[list[Tensor]]) -> list[list[Tensor]]:
    """Each block stays larger than all those after it. So they are few, and a row is copied a few times."""
    first, rows = len(blocks) - 1, len(blocks[-1][0])
    while first and len(blocks[first - 1][0]) < 2 * rows:
        first -= 1
        rows += len(blocks[first][0])
    return [*blocks[:first], _join(blocks[first:])]


def _join(blocks: list[list[Tensor]]) -> list[Tensor]:
    joined = [concatenate(parts) for parts in zip(*blocks, strict=True)]
    rows = even_sizes(len(joined[0]), min(len(joined[0]), -(-joined[0].size // _LARGEST_CHUNK)))
    return [Tensor(with_layout(x._node, (rows, (x.shape[1],)), x._node.spec.locales)) for x in joined]


def _against_the_rest(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Scores that rank rows as each class's probability does, and yes-or-no labels. Of two classes, the second's."""
    scores = scores.astype(FLOAT64)
    sums_to_one = abs(scores.sum(1, keepdims=True) - 1) < _ROUNDING_OF_PROBABILITIES
    are_probabilities = bool((((scores >= 0) & sums_to_one) | (ids < 0)).all())
    if scores.shape[1] == 2:
        return scores[:, 1:] if are_probabilities else scores[:, 1:] - scores[:, :1], ids.astype("int8")
    if not are_probabilities:
        scores = scores - logsumexp(scores, 1, keepdims=True)
    return scores, where(ids < 0, -1, (ids == arange(scores.shape[1])).astype("int8"))


def _count_pairs(earlier: Tensor, later: Tensor) -> Tensor:
    """In each column, the pairs of a row of `earlier` and a row of `later` that comes after it."""
    return where(later, cumsum(earlier.astype(FLOAT64), 0), 0).sum(0)
