"""Accurate float32 sums for scatters and windows, which add terms one by one, so that rounding errors pile up."""

from collections.abc import Callable, Iterator
from math import inf

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import SINGLES, DType, double_of

FEW_TERMS = 256
_BATCH = 1 << 16  # terms held at once


def total_dtype(dtype: DType, terms: int) -> DType:
    return double_of(dtype) if dtype in SINGLES and terms > FEW_TERMS else dtype


def batches(count: int, width: int) -> Iterator[slice]:
    """Slices that cover `count` rows of `width` elements, a bounded number of elements at a time."""
    step = max(1, _BATCH // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def empty_total(combine: str, dtype: DType) -> float:
    """The sum, or the maximum, of no terms."""
    return 0 if combine == "add" else int(np.iinfo(dtype).min) if dtype.kind in "iu" else -inf


def empty_totals(xp: Namespace, combine: str, shape: Shape, dtype: DType) -> Array:
    totals = xp.empty(shape, dtype)
    totals.fill(empty_total(combine, dtype))
    return totals


def row_totals(
    xp: Namespace, shape: Shape, dtype: DType, rows: Array, terms: Callable[[Array], Array], combine: str = "add"
) -> Array:
    """A matrix in which row ``rows[i]`` is the sum, or the maximum, of ``terms(i)``.

    `terms` is given a slice or an array of `i`. Only sums of many terms are formed in float64, so a large table needs
    no more memory.
    """
    result, width = empty_totals(xp, combine, shape, dtype), shape[1]
    others = None
    if combine == "add" and total_dtype(dtype, len(rows)) != dtype:
        counts = xp.bincount(rows)
        if len(long := xp.flatnonzero(counts > FEW_TERMS)):
            in_long = counts[rows] > FEW_TERMS
            many, others = xp.flatnonzero(in_long), xp.flatnonzero(~in_long)
            many, start = many[xp.argsort(rows[many], 0, kind="stable")], 0
            for row, count in zip(long.tolist(), counts[long].tolist(), strict=True):
                own, start = many[start : start + count], start + count
                total = sum(terms(own[some]).sum(0, dtype=double_of(dtype)) for some in batches(count, width))
                result[row] = xp.reshape(total, width)
            rows = rows[others]
    for some in batches(len(rows), width):
        flat = rows[some, None] * width + xp.arange(width)  # `add.at` is fast only in one dimension
        values = terms(some if others is None else others[some])
        xp.combine_at(combine, result.reshape(-1), flat.reshape(-1), values.reshape(-1))
    return result
