"""Sums whose terms are added one at a time. In float32, their error would grow with the number of terms."""

from collections.abc import Callable, Iterator

from locograd._backend import Array, Namespace
from locograd._chunks import Shape
from locograd._dtypes import FLOAT32, FLOAT64, DType

_FEW_TERMS = 256
_BATCH = 1 << 16  # terms held at once


def total_dtype(dtype: DType, terms: int) -> DType:
    return FLOAT64 if dtype == FLOAT32 and terms > _FEW_TERMS else dtype


def batches(count: int, width: int) -> Iterator[slice]:
    """Of `count` rows that are `width` long."""
    step = max(1, _BATCH // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


def row_totals(xp: Namespace, shape: Shape, dtype: DType, rows: Array, terms: Callable[[Array], Array]) -> Array:
    """A matrix in which row ``rows[i]`` is the sum of ``terms(i)``. `terms` is given a slice or an array of `i`.

    Only rows with many terms are formed in float64, so a large table needs no more memory.
    """
    result, width = xp.zeros(shape, dtype), shape[1]

    def add(totals: Array, targets: Array, chosen: Array = None) -> None:
        for some in batches(len(targets), width):
            flat = targets[some, None] * width + xp.arange(width)  # `add.at` is fast only in one dimension
            values = terms(some if chosen is None else chosen[some]).astype(totals.dtype, copy=False)
            xp.add_at(totals.reshape(-1), flat.reshape(-1), values.reshape(-1))

    if total_dtype(dtype, len(rows)) != dtype:
        is_long = xp.bincount(rows) > _FEW_TERMS
        if len(long := xp.flatnonzero(is_long)):
            in_long, totals = is_long[rows], xp.zeros((len(long), width), FLOAT64)
            many, few = xp.flatnonzero(in_long), xp.flatnonzero(~in_long)
            add(totals, (xp.cumsum(is_long, 0) - 1)[rows[many]], many)
            add(result, rows[few], few)
            result[long] = totals
            return result
    add(result, rows)
    return result
