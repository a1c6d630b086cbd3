"""Reductions and running totals. They keep the input's dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np

from locograd import _functions
from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL, FLOATS, accumulator
from locograd.onnx._operators.shapes import slice_axis
from locograd.onnx._registry import Value, operator, scalar


def _reduction(name: str, function: Callable[..., Value], folds: bool = True) -> None:
    @operator(f"Reduce{name}", "axes", folds=folds)
    def reduced(x: Value, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        listed = np.ravel([] if axes is None else axes).tolist()
        chosen = tuple(as_axis(axis, x.ndim) for axis in listed or range(0 if noop_with_empty_axes else x.ndim))
        return function(x.astype(accumulator(x.dtype)), axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)


def extreme(dtype: Any, highest: bool) -> Any:
    if dtype in FLOATS or dtype == BOOL:
        return highest if dtype == BOOL else np.inf if highest else -np.inf
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


def _logsumexp(x: Value, **where: Any) -> Value:
    return _functions.logsumexp(x, **where) if x.size else np.log(np.sum(x, **where))


_reduction("Sum", np.sum)
_reduction("Prod", np.prod)
_reduction("Mean", np.mean)
_reduction("Max", lambda x, **where: np.max(x, **where, **{} if x.size else {"initial": extreme(x.dtype, False)}))
_reduction("Min", lambda x, **where: np.min(x, **where, **{} if x.size else {"initial": extreme(x.dtype, True)}))
_reduction("L1", lambda x, **where: np.sum(abs(x), **where))
_reduction("L2", lambda x, **where: norm(x, 2, **where))
_reduction("SumSquare", lambda x, **where: np.sum(np.square(x), **where))
_reduction("LogSum", lambda x, **where: np.log(np.sum(x, **where)))
_reduction("LogSumExp", _logsumexp, folds=False)


def norm(x: Value, p: int, **where: Any) -> Value:
    return root(np.sum(powers(x, p), **where), p)


def powers(x: Value, p: int) -> Value:
    return np.square(x) if p == 2 else abs(x) ** p


def root(total: Value, p: int) -> Value:
    """The p-th root, with a gradient of zero at zero, as in PyTorch's norms."""
    return np.where(total == 0, 0, np.sqrt(total) if p == 2 else total ** (1 / p))


def _position(name: str, function: Callable[..., Value]) -> None:
    @operator(name)
    def position(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))


_position("ArgMax", np.argmax)
_position("ArgMin", np.argmin)


def _cumulative(name: str, function: Callable[..., Value], neutral: int) -> None:
    @operator(name, "axis")
    def running(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis, order = as_axis(scalar(axis), x.ndim), slice(None, None, -1 if reverse else 1)
        terms = slice_axis(x, axis, order)
        if exclusive:
            widths = [(int(other == axis), 0) for other in range(x.ndim)]
            terms = slice_axis(np.pad(terms, widths, constant_values=neutral), axis, slice(-1))
        return slice_axis(function(terms, axis), axis, order).astype(x.dtype)


_cumulative("CumSum", np.cumsum, 0)
_cumulative("CumProd", np.cumprod, 1)
