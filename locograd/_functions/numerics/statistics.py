"""Weighted means, ranges, covariances and correlations."""

from typing import Any

import numpy as np

from locograd._base.chunks import as_axes
from locograd._base.dtypes import COMPLEXES, INEXACT, accumulator, as_dtype, double_of, real_dtype
from locograd._base.errors import ShapeError
from locograd._functions import manipulation, reductions
from locograd._functions.arranging.operands import as_tensor, common_dtype, conjugated, required
from locograd._functions.arranging.shapes import atleast_2d
from locograd._functions.creation import full_like
from locograd._functions.dispatch.labels import positional, reduction
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import clip, maximum, rint, sqrt
from locograd._functions.reductions import Axes
from locograd._tensor.tensor import Tensor


@array_function(reduction)
def ptp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value less the smallest."""
    x = as_tensor(a)
    return reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims)


def weights_along(name: str, x: Tensor, weights: Any, axis: Axes) -> Tensor:
    """Weights of the shape of `x`, or of its axes `axis`, shaped to broadcast against it."""
    w, axes = as_tensor(weights), as_axes(axis, x.ndim)
    if w.shape == x.shape:
        return w
    if axis is None or w.shape != tuple(x.shape[i] for i in axes):
        raise ShapeError(f"{name}: weights of shape {w.shape} fit neither shape {x.shape} nor its axis {axis}")
    return w.transpose(np.argsort(axes).tolist()).reshape([n if i in axes else 1 for i, n in enumerate(x.shape)])


@array_function(positional)
def average(a: Any, axis: Axes = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    """The weighted mean; with `returned`, also the sum of the weights. If that is zero, computing it raises."""
    x = as_tensor(a)
    if weights is None:
        result = x.mean(axis, keepdims=keepdims)
        return (result, full_like(result, x.size / max(result.size, 1))) if returned else result
    w = weights_along("average", x, weights, axis)
    dtype = common_dtype(x, w) if x.dtype in INEXACT else double_of(w.dtype)
    x, w = x.astype(accumulator(dtype)), w.astype(accumulator(dtype))
    total = w.sum(axis, keepdims=keepdims)
    total = required(total, total != 0, "average: the weights sum to zero")
    result = ((x * w).sum(axis, keepdims=keepdims) / total).astype(dtype)
    return (result, manipulation.broadcast_to(total, result.shape).astype(dtype)) if returned else result


def _variables(name: str, m: Any, y: Any, rowvar: bool, dtype: Any) -> Tensor:
    """A row for each variable."""
    parts = [as_tensor(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in parts):
        raise ShapeError(f"{name} takes vectors and matrices, not shapes {[part.shape for part in parts]}")
    rows = [atleast_2d(part if rowvar else part.T) for part in parts]
    return manipulation.concatenate(rows, dtype=double_of(common_dtype(*rows)) if dtype is None else as_dtype(dtype))


def _observation_weights(x: Tensor, weights: Any, are_counts: bool) -> Tensor:
    w = as_tensor(weights, real_dtype(x.dtype))
    if w.shape != x.shape[1:]:
        raise ShapeError(f"cov: weights of shape {w.shape} do not fit {x.shape[1]} observations")
    fits = ~(w < 0) & (w == rint(w)) if are_counts else ~(w < 0)
    return required(w, fits, "cov: weights must not be negative, and fweights must be whole")


@array_function(positional)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """The covariance matrix of the rows of `m` and `y`, or without `rowvar` of their columns, in double precision."""
    given = _variables("cov", m, y, rowvar, dtype)
    x, ddof = given.astype(accumulator(given.dtype)), int(not bias) if ddof is None else ddof
    if fweights is None and aweights is None:
        x = x - x.mean(1, keepdims=True)
        return (x @ conjugated(x).T / max(x.shape[1] - ddof, 0)).astype(given.dtype).squeeze()
    trust = 1 if aweights is None else _observation_weights(x, aweights, False)
    w = as_tensor(trust if fweights is None else trust * _observation_weights(x, fweights, True))
    x, total = as_tensor(x - average(x, 1, w, keepdims=True)), w.sum()
    return (
        (x @ conjugated(x * w).T / maximum(total - ddof * (w * trust).sum() / total, 0)).astype(given.dtype).squeeze()
    )


@array_function(positional)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """Pearson's correlation of each pair of variables, which are as in `cov`."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = sqrt(c.diagonal().real)
    c = c / spread[:, None] / spread
    return clip(c.real, -1, 1) + 1j * clip(c.imag, -1, 1) if c.dtype in COMPLEXES else clip(c, -1, 1)
