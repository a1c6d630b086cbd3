"""Accurate float32 sums for scatters and windows, which add terms one by one, so that rounding errors pile up."""

from collections.abc import Callable, Iterator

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


def row_totals(xp: Namespace, shape: Shape, dtype: DType, rows: Array, terms: Callable[[Array], Array]) -> Array:
    """A matrix in which row ``rows[i]`` is the sum of ``terms(i)``. `terms` is given a slice or an array of `i`.

    Only rows with many terms are formed in float64, so a large table needs no more memory.
    """
    result, width = xp.zeros(shape, dtype), shape[1]
    others = None
    if total_dtype(dtype, len(rows)) != dtype:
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
        xp.add_at(result.reshape(-1), flat.reshape(-1), terms(some if others is None else others[some]).reshape(-1))
    return result
