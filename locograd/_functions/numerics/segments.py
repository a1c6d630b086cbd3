"""Reductions over the rows that share an id, as in JAX. The ids need not be sorted."""

import operator
from math import inf, prod
from typing import Any

import numpy as np

from locograd._base.chunks import even_sizes
from locograd._base.dtypes import BOOL, FLOATS, INEXACT, INT64, accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.operands import (
    as_integers,
    as_reals,
    as_tensor,
    float_dtype,
    positions_along,
    required,
)
from locograd._functions.creation import full, ones_like, zeros
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import isnan, where
from locograd._graph import apply
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.indexing.points import ScatterPoints
from locograd._ops.math.singular import straight_through
from locograd._tensor.tensor import Tensor

_LARGEST_CHUNK = 1 << 21  # elements of a result


def _result_chunks(values: Tensor, ids: Tensor, count: int) -> tuple[int, ...]:
    width = prod(map(max, values.chunks[ids.ndim :]))
    return even_sizes(count, min(max(-(-count * width // _LARGEST_CHUNK), 1), count)) if count else (0,)


def totals_by_id(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """The sum of the values of each id in ``range(count)``. Other ids are left out."""
    if not values.size or not count:
        return zeros((count, *values.shape[ids.ndim :]), values.dtype)
    wide = values.astype(accumulator(values.dtype))
    return Tensor(apply(ScatterAdd(0, _result_chunks(values, ids, count)), wide._node, ids._node)).astype(values.dtype)


def _checked(name: str, data: Any, segment_ids: Any, num_segments: int | None) -> tuple[Tensor, Tensor, int]:
    x, ids = as_tensor(data), as_integers(name, segment_ids)
    if not ids.ndim or ids.shape != x.shape[: ids.ndim]:
        raise ShapeError(f"{name}: ids of shape {ids.shape} do not fit the first axes of shape {x.shape}")
    count = int(ids.max(initial=-1)) + 1 if num_segments is None else operator.index(num_segments)
    if count < 0:
        raise ArgumentError(f"{name}: num_segments must not be negative, but is {count}")
    complaint = f"{name}: a segment id is not below num_segments, which is {count}"
    return x, required(ids, ids < count, complaint), count


@array_function(positional)
def segment_sum(data: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """The sum of the rows of `data` that have each id; zero where there are none. Integers widen, as in `sum`.

    Parameters
    ----------
    data : array_like
    segment_ids : array_like of int
        One for each row, in any order; or with the shape of several leading axes. A row with a negative id is
        left out. An id of `num_segments` or more raises when it is computed.
    num_segments : int, optional
        The length of the result. By default the largest id is computed at once.

    Examples
    --------
    >>> lg.segment_sum(lg.tensor([1.0, 2.0, 4.0], chunks=2), [2, 0, 2], 3).compute()
    array([2., 0., 5.])
    """
    x, ids, count = _checked("segment_sum", data, segment_ids, num_segments)
    return totals_by_id(x if x.dtype in INEXACT else x.astype("uint64" if x.dtype.kind == "u" else INT64), ids, count)


@array_function(positional)
def segment_mean(data: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """The mean of the rows that have each id; NaN where there are none. See `segment_sum`."""
    x, ids, count = _checked("segment_mean", data, segment_ids, num_segments)
    dtype = float_dtype(x.dtype)
    totals, sizes = totals_by_id(x.astype(accumulator(dtype)), ids, count), totals_by_id(ones_like(ids), ids, count)
    return (totals / sizes.astype(totals.dtype).reshape(count, *[1] * (totals.ndim - 1))).astype(dtype)


@array_function(positional)
def segment_max(data: Any, segment_ids: Any, num_segments: int | None = None) -> Tensor:
    """The largest of the rows that have each id; -inf, or the least integer, where there are none.

    Of tied elements, the first gets the gradient. See `segment_sum`.
    """
    x, ids, count = _checked("segment_max", as_reals("segment_max", data), segment_ids, num_segments)
    x, ids = x.reshape(ids.size, *x.shape[ids.ndim :]), ids.ravel()
    least = -inf if x.dtype in FLOATS else False if x.dtype == BOOL else int(np.iinfo(x.dtype).min)
    if not x.size or not count:
        return full((count, *x.shape[1:]), least, x.dtype)

    def largest(values: Tensor) -> Tensor:
        return Tensor(apply(ScatterPoints("maximum", (_result_chunks(x, ids, count),)), values._node, ids._node))

    def at_ids(table: Tensor) -> Tensor:
        return Tensor(apply(Take(0), table._node, ids._node))

    wide = x.astype("uint8" if x.dtype == BOOL else accumulator(x.dtype) if x.dtype in FLOATS else x.dtype)
    values = wide.detach()
    best = largest(values)
    if x.dtype not in FLOATS:
        return best.astype(x.dtype)
    countdown = (len(x) - positions_along(x)).astype("int32" if len(x) < 1 << 31 else INT64)
    countdown = countdown.reshape(len(x), *[1] * (x.ndim - 1))
    firsts = largest(where((values == at_ids(best)) | isnan(values), countdown, 0))
    chosen = totals_by_id(where(countdown == at_ids(firsts), wide, 0), ids, count)  # only its gradient is computed
    return Tensor(straight_through(best._node, chosen._node)).astype(x.dtype)
