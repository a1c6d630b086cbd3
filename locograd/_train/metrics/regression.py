"""Metrics of the errors of real outputs. They add up in float64, and leave out targets that are NaN."""

import math

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import FLOAT64
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions.elementwise import isnan, maximum, where
from locograd._tensor.tensor import Tensor
from locograd._train.metrics.base import TotalsMetric
from locograd._train.metrics.labels import pair_up


class _ErrorMetric(TotalsMetric):
    higher_is_better = False

    def _measure(self, output: Tensor, target: Tensor) -> None:
        kind = type(self).__name__
        if not pair_up(output, target):
            raise ShapeError(f"{kind}: outputs {output.shape} and targets {target.shape} must pair up")
        if "c" in (output.dtype.kind, target.dtype.kind):
            raise UnsupportedTypeError(f"{kind} measures real numbers, not {output.dtype} and {target.dtype}")
        target = target.reshape(output.shape).astype(FLOAT64)
        counted = ~isnan(target)
        self._add_errors(where(counted, output.astype(FLOAT64) - target, 0), target, counted)

    def _add_errors(self, errors: Tensor, target: Tensor, counted: Tensor) -> None:
        raise NotImplementedError


class MAE(_ErrorMetric):
    """The mean absolute error, as scikit-learn's ``mean_absolute_error``. Targets that are NaN are left out."""

    name = "mae"

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name)

    def _add_errors(self, errors: Tensor, target: Tensor, counted: Tensor) -> None:
        self._add(errors=abs(errors).sum(), count=counted.sum())

    def compute(self) -> float:
        errors, count = self._fetch("errors", "count") if self._totals else (0, 0)
        return float(errors / count) if count else math.nan


class _MeanOverOutputs(_ErrorMetric):
    def __init__(self, *, axis: int | None = 1, name: str | None = None) -> None:
        self.axis = axis
        super().__init__(name)

    def _sample_axes(self, x: Tensor) -> tuple[int, ...]:
        kept = None if self.axis is None or x.ndim < 2 else as_axis(self.axis, x.ndim)
        return tuple(axis for axis in range(x.ndim) if axis != kept)

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(self._sample_axes(x), keepdims=True)


class RMSE(_MeanOverOutputs):
    """The root of the mean squared error, as scikit-learn's ``root_mean_squared_error``.

    Targets that are NaN are left out.

    Parameters
    ----------
    axis : int or None, default 1
        Along which several outputs lie. Each has a value of its own, and the result is their mean. With None, all
        elements are samples of one output.
    name : str, optional
    """

    name = "rmse"

    def _add_errors(self, errors: Tensor, target: Tensor, counted: Tensor) -> None:
        self._add(errors=self._sum(errors * errors), count=self._sum(counted))

    def compute(self) -> float:
        errors, count = self._fetch("errors", "count") if self._totals else (np.zeros(1), np.zeros(1))
        return float(np.sqrt(errors[count > 0] / count[count > 0]).mean()) if count.any() else math.nan


class R2(_MeanOverOutputs):
    """The coefficient of determination, as scikit-learn's ``r2_score``. It takes the options of `RMSE`.

    For a constant target it is 1 if there is no error, and otherwise 0. For fewer than two samples it is NaN.
    """

    name, higher_is_better = "r2", True

    def _add_errors(self, errors: Tensor, target: Tensor, counted: Tensor) -> None:
        """Merges the batch's mean and squared deviations with the totals', by the formula of Chan, Golub and LeVeque.

        Targets are measured from one of themselves, so a large mean costs no digits, and a constant has no spread.
        """
        count = self._sum(counted)
        self._check_shape("count", count)
        before, mean_before = self._totals.get("count", 0), self._totals.get("mean", 0.0)
        origin = where(counted, target, -math.inf).max(self._sample_axes(target), keepdims=True, initial=-math.inf)
        origin = where(before > 0, self._totals["origin"], origin) if self._totals else origin
        shifted = where(counted, target - origin, 0)
        mean = self._sum(shifted) / maximum(count, 1)
        gap, share = mean - mean_before, count / maximum(before + count, 1)
        spread = self._sum(where(counted, shifted - mean, 0) ** 2) + gap * gap * before * share
        self._add(errors=self._sum(errors * errors), count=count, mean=gap * share, spread=spread)
        self._totals["origin"] = origin

    def compute(self) -> float:
        if not self._totals:
            return math.nan
        errors, spread, count = self._fetch("errors", "spread", "count")
        if not (enough := count > 1).any():
            return math.nan
        unexplained = np.where(spread == 0, np.sign(errors), errors / np.where(spread == 0, 1, spread))
        return float(1 - unexplained[enough].mean())
