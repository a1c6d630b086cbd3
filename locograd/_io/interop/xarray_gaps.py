"""xarray's routines for series with gaps, on tensors: `ffill`, `interpolate_na` and the fits of `polyfit`."""

import math
from typing import Any

import numpy as np

from locograd import linalg
from locograd._base.dtypes import COMPLEXES, FLOAT64, INEXACT
from locograd._functions.arranging.operands import as_doubles, as_tensor
from locograd._functions.creation import arange
from locograd._functions.elementwise import isinf, isnan, sign, squared_modulus, where
from locograd._functions.manipulation import moveaxis
from locograd._functions.products import tensordot
from locograd._io.interop.xarray_interpolation import Edges, unsupported
from locograd._ops.math.elementwise import make_complex
from locograd._ops.reductions.cumulative import scan
from locograd._ops.reductions.scan_rules import ScanRule
from locograd._tensor.tensor import Tensor


def _carried(values: Any, valid: Tensor, backwards: bool = False) -> Tensor:
    """The latest valid one of finite `values` along the last axis, or zero before the first."""
    kept = where(valid, values, 0)
    return Tensor(scan(ScanRule("linear", kept.ndim - 1, backwards), kept._node, (~valid).astype(kept.dtype)._node))


def _latest(values: Tensor, valid: Tensor, backwards: bool = False) -> Tensor:
    """Like `_carried`. Infinities go apart, since the recurrence ends a run by multiplying it by zero."""
    if values.dtype in COMPLEXES:
        return Tensor(make_complex(*(_latest(part, valid, backwards)._node for part in (values.real, values.imag))))
    signs = _carried(where(isinf(values), sign(values.detach()), 0), valid, backwards)
    return where(signs == 0, _carried(where(isinf(values), 0, values), valid, backwards), signs * math.inf)


def push(array: Tensor, n: int | None = None, axis: int = -1) -> Tensor:
    """Each NaN replaced by the last value before it, if that is at most `n` positions away."""
    if array.dtype not in INEXACT:
        return array
    y = moveaxis(array, axis, -1)
    valid, position = ~isnan(y), arange(1, y.shape[-1] + 1, dtype=FLOAT64)
    source = _carried(position, valid)
    is_near = (source > 0) & (position - source <= (math.inf if n is None else n))
    return moveaxis(where(is_near, _latest(y, valid), math.nan), -1, axis)


def interpolate_na(y: Tensor, x: Any, method: str | None = None, **options: Any) -> Tensor:
    """`y` with its gaps along the last axis filled. `x` rises."""
    if method not in ("linear", "slinear", "nearest", "zero"):
        raise unsupported("interpolate_na", "only the methods 'linear', 'slinear', 'nearest' and 'zero'")
    edges, at = Edges.of("interpolate_na", options), as_tensor(x).astype(FLOAT64)
    if edges.must_be_inside or (edges.extrapolates and method != "linear"):
        raise unsupported("interpolate_na", "no bounds_error, and extrapolates only by the method 'linear'")
    if y.dtype not in INEXACT:
        return y
    valid = ~isnan(y)
    before, count = valid.cumsum(-1), valid.sum(-1, keepdims=True)
    x0, x1 = (_carried(at, valid, backwards) for backwards in (False, True))
    y0, y1 = (_latest(y, valid, backwards) for backwards in (False, True))
    if edges.extrapolates:  # along the first two values, or the last two

        def at_rank(values: Tensor, rank: Any) -> Tensor:
            return where(valid & (before == rank), values, 0).sum(-1, keepdims=True)

        x0, y0 = (where(before == count, at_rank(own, count - 1), near) for own, near in ((at, x0), (y, y0)))
        x1, y1 = (where(before == count, at_rank(own, count), near) for own, near in ((at, x1), (y, y1)))
        x0, y0 = (where(before == 0, at_rank(own, 2), near) for own, near in ((at, x0), (y, y0)))
    if method == "zero":
        filled = y0
    elif method == "nearest":
        filled = where(at <= x0 / 2 + x1 / 2, y0, y1)
    else:
        filled = y0 + (y1 - y0) * ((at - x0) / where(x1 == x0, 1, x1 - x0))
    if not edges.extrapolates:
        filled = where(before == 0, edges.below, where(before == count, edges.above, filled))
    return where(valid | (count < 2), y, filled.astype(y.dtype))


def least_squares(lhs: Any, rhs: Tensor, rcond: float | None = None, skipna: bool = False) -> tuple[Tensor, Tensor]:
    """The coefficients and the squared residuals of fitting the columns of `lhs` along the first axis of `rhs`."""
    y, order = as_doubles(rhs), lhs.shape[1]
    count: Any
    if skipna:  # each series has a matrix of its own, with rows of zeros in its gaps
        y = moveaxis(y, 0, -1)[..., None]
        valid = ~isnan(y)
        y, count = where(valid, y, 0), valid.sum((-2, -1))
        matrix = where(valid, lhs, 0)
        solution, _, rank, _ = linalg.lstsq(matrix, y, rcond)
        errors = moveaxis((y - matrix @ solution)[..., 0], -1, 0)
        coefficients = where(count > 0, moveaxis(solution[..., 0], -1, 0), math.nan)
    else:
        count, rank = len(lhs), np.linalg.matrix_rank(lhs, rtol=rcond)
        coefficients = tensordot(np.linalg.pinv(lhs, rcond), y, 1)
        errors = y - tensordot(lhs, coefficients, 1)
    squares = Tensor(squared_modulus(errors._node)).sum(0)
    return coefficients, where((rank == order) & (count > order), squares, math.nan)
