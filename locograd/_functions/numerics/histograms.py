"""Counts in bins. They are differentiable in their weights, and a density also in its edges."""

import math
import operator
from typing import Any

import numpy as np

from locograd._base.dtypes import BOOL, FLOAT64, FLOATS, INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.editing import append
from locograd._functions.arranging.operands import as_integers, as_reals, as_tensor, as_vector, float_dtype, required
from locograd._functions.arranging.queries import result_type
from locograd._functions.creation import arange, ones_like
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import isfinite, where
from locograd._functions.manipulation import stack
from locograd._functions.numerics.quantiles import quantile
from locograd._functions.numerics.segments import totals_by_id
from locograd._functions.shifting import diff
from locograd._functions.sorting import searchsorted
from locograd._tensor.tensor import Tensor, shape_of

# The width of a bin by each of NumPy's rules, from the values and their range.
_WIDTHS: dict[str, Any] = {
    "sqrt": lambda x, span: span / math.sqrt(x.size),
    "sturges": lambda x, span: span / (math.log2(x.size) + 1),
    "rice": lambda x, span: span / (2 * x.size ** (1 / 3)),
    "scott": lambda x, span: (24 * math.sqrt(math.pi) / x.size) ** (1 / 3) * float(x.std()),
    "fd": lambda x, span: 2 * float(diff(quantile(x, [0.25, 0.75]))) * x.size ** (-1 / 3),
    "auto": lambda x, span: min(max(_WIDTHS["fd"](x, span), _WIDTHS["sqrt"](x, span) / 2), _WIDTHS["sturges"](x, span)),
}


def _totals(name: str, ids: Tensor, count: int, weights: Any) -> Tensor:
    values = ones_like(ids) if weights is None else as_tensor(weights)
    if values.shape != ids.shape:
        raise ShapeError(f"{name}: weights of shape {values.shape} do not fit values of shape {ids.shape}")
    return totals_by_id(values.astype(INT64) if values.dtype == BOOL else values, ids, count)


@array_function(positional)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """How often each integer from zero occurs, or the sum of its weights. The largest is computed at once."""
    ids = as_integers("bincount", as_vector("bincount", x))
    least, largest = stack([ids.min(initial=0), ids.max(initial=-1)]).tolist()
    if min(least, minlength) < 0:
        raise ArgumentError(f"bincount: values and minlength must not be negative, but one is {min(least, minlength)}")
    count = max(largest + 1, operator.index(minlength))
    return _totals("bincount", ids, count, None if weights is None else as_tensor(weights, FLOAT64))


@array_function(positional)
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    """The bin of each value, among rising or falling edges. With `right`, a bin includes its right edge."""
    edges, side = as_vector("digitize", as_reals("digitize", bins)), "left" if right else "right"
    falls, rises = (edges[1:] < edges[:-1]).any(), (edges[1:] > edges[:-1]).any()
    found = searchsorted(where(falls, edges[::-1], edges), as_reals("digitize", x), side)
    return required(where(falls, len(edges) - found, found), ~(falls & rises), "digitize: bins must rise or fall")


def _count_by_rule(x: Tensor, rule: str, low: Tensor, high: Tensor, is_all: bool) -> int:
    if rule not in _WIDTHS:
        raise ArgumentError(f"histogram: the rule for bins is one of {', '.join(_WIDTHS)}, not {rule!r}")
    values = x if is_all else x[(x >= low) & (x <= high)]
    floats = values.astype(FLOAT64)
    width = values.size and _WIDTHS[rule](floats, float(floats.max() - floats.min()))
    return math.ceil(float(high - low) / (width if x.dtype in FLOATS else max(width, 1))) if width else 1


def _edges(x: Tensor, bins: Any, limits: Any, like_values: bool = False) -> Tensor:
    """They are rounded as NumPy's are, since that decides the bin of a value that lies on one."""
    x = as_reals("histogram", x)
    if not isinstance(bins, str) and shape_of(bins):
        edges = as_vector("histogram", as_reals("histogram", bins))
        return required(edges, (edges[1:] >= edges[:-1]).all(), "histogram: bins must rise")
    ends = limits if limits is not None else (x.min(), x.max()) if x.size else (0, 1)
    natural = float_dtype(result_type(*ends))
    dtype = float_dtype(result_type(*ends, x)) if like_values else natural
    low, high = (as_tensor(end, natural) for end in ends)
    low = required(low, isfinite(low) & isfinite(high) & (low <= high), "histogram: the range must be finite and rise")
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    if isinstance(bins, str):
        bins = _count_by_rule(x.detach(), bins, low.detach(), high.detach(), limits is None)
    if (count := operator.index(bins)) < 1:
        raise ArgumentError(f"histogram: the number of bins must be positive, but is {count}")
    edges = append(arange(count).astype(natural) * ((high - low) / count) + low, high).rechunk(-1).astype(dtype)
    complaint = f"histogram: {dtype} cannot tell {count} bins apart in this range"
    return required(edges, (edges[1:] > edges[:-1]).all(), complaint)


def _bin_of(x: Tensor, edges: Tensor) -> Tensor:
    """Negative outside the edges. The last bin includes its right edge."""
    return where(x <= edges[-1], searchsorted(edges[:-1], x, "right") - 1, -1)


@array_function(positional)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    """The edges that `histogram` uses."""
    if isinstance(bins, str) and weights is not None:
        raise ArgumentError("histogram: with weights, give the number of bins or their edges")
    return _edges(as_tensor(a), bins, range, like_values=True)


@array_function(positional)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """The count, or the sum of `weights`, in each bin, and the edges. It is lazy unless `bins` names a rule.

    Examples
    --------
    >>> lg.compute(*lg.histogram(lg.tensor([0.0, 1.0, 1.5, 4.0], chunks=3), 2))
    (array([3, 1]), array([0., 2., 4.]))
    """
    x = as_tensor(a)
    edges = histogram_bin_edges(x, bins, range, weights)
    counts = _totals("histogram", _bin_of(x, edges), len(edges) - 1, weights)
    return counts / diff(edges).astype(FLOAT64) / counts.sum() if density else counts, edges


@array_function(positional)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, list[Tensor]]:
    """The histogram of points, which are the rows of a matrix or one vector for each axis, and each axis's edges."""
    if isinstance(sample, list | tuple) and len(sample) and shape_of(sample[0]):
        columns = [as_vector("histogramdd", column) for column in sample]
    else:
        columns = list(points.T) if (points := as_tensor(sample)).ndim == 2 else [as_vector("histogramdd", points)]
    each = [bins] * len(columns) if isinstance(bins, int | np.integer) else list(bins)
    limits = [None] * len(columns) if range is None else list(range)
    if not len(each) == len(limits) == len(columns) or len({len(column) for column in columns}) != 1:
        raise ShapeError("histogramdd: each axis needs its bins, its range, and a coordinate of every point")
    edges = [_edges(*arguments) for arguments in zip(columns, each, limits, strict=True)]
    shape, ids = [len(own) - 1 for own in edges], as_tensor(0)
    for column, own in zip(columns, edges, strict=True):
        found = _bin_of(column, own)
        ids = where((found < 0) | (ids < 0), -1, ids * (len(own) - 1) + found)
    counts = _totals("histogramdd", ids, math.prod(shape), None if weights is None else as_tensor(weights, FLOAT64))
    counts = counts.astype(FLOAT64).reshape(shape)
    if density:
        counts = counts / counts.sum()
        for axis, own in enumerate(edges, 1):
            counts = counts / diff(own).reshape(-1, *[1] * (len(shape) - axis))
    return counts, edges


@array_function(positional)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`histogramdd` of two coordinates, with the edges of each."""
    are_edges = not isinstance(bins, int | np.integer) and len(bins) != 2
    counts, (first, second) = histogramdd([x, y], [bins, bins] if are_edges else bins, range, density, weights)
    return counts, first, second
