"""Exact medians and quantiles, by sorting. The gradient goes to the one or two elements that give each."""

from math import nan, prod
from typing import Any

import numpy as np

from locograd._base.chunks import Shape, as_axes
from locograd._base.dtypes import FLOAT64, FLOATS, INEXACT, INT64
from locograd._base.errors import ArgumentError
from locograd._functions import manipulation
from locograd._functions.arranging.operands import as_reals, as_tensor, common_dtype, float_dtype, required, widened
from locograd._functions.creation import full
from locograd._functions.dispatch.labels import positional, reduction
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import ceil, clip, floor, isfinite, isnan, maximum, rint, where
from locograd._functions.gather import take_along_axis
from locograd._functions.numerics.statistics import weights_along
from locograd._functions.reductions import Axes
from locograd._functions.sorting import argsort, sort
from locograd._tensor.tensor import Tensor


def _plotting_position(alpha: float, beta: float) -> Any:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Each of NumPy's methods, as the place of the quantile `q` among `n` sorted values.
_PICKING: dict[str, Any] = {
    "lower": lambda n, q: floor((n - 1) * q),
    "higher": lambda n, q: ceil((n - 1) * q),
    "nearest": lambda n, q: rint((n - 1) * q),
    "inverted_cdf": lambda n, q: ceil(n * q - 1),
    "closest_observation": lambda n, q: rint(n * q) - 1,
}
_BLENDING: dict[str, Any] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (floor((n - 1) * q) + ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (ceil(n * q - 1) + floor(n * q)) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


def _as_lines(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Shape]:
    """`x` with the reduced axes merged into its last, and the shape of one result."""
    axes = as_axes(axis, x.ndim)
    others = [length for i, length in enumerate(x.shape) if i not in axes]
    moved = manipulation.moveaxis(x, sorted(axes), range(len(others), x.ndim))
    shape = [1 if i in axes else length for i, length in enumerate(x.shape)] if keepdims else others
    return moved.reshape(*others, prod(x.shape[i] for i in axes)), tuple(shape)


def _count(lines: Tensor, skip_nan: bool) -> Tensor:
    """How many values of each line count; none if it has a NaN that is not skipped."""
    if lines.dtype not in INEXACT:
        return as_tensor(lines.shape[-1])
    missing = isnan(lines).sum(-1, keepdims=True)
    return lines.shape[-1] - missing if skip_nan else where(missing > 0, 0, lines.shape[-1])


def _at(ordered: Tensor, *places: Tensor) -> list[Tensor]:
    """All in one gather, so that the sorted values are read once."""
    wanted = [manipulation.broadcast_to(x.astype(INT64), ordered.shape[:-1] + x.shape[-1:]) for x in places]
    return manipulation.split(take_along_axis(ordered, manipulation.concatenate(wanted, -1), -1), len(places), -1)


def _median(a: Any, axis: Axes, keepdims: bool, skip_nan: bool) -> Tensor:
    lines, shape = _as_lines(as_tensor(a), axis, keepdims)
    dtype = float_dtype(lines.dtype)
    if not lines.size:
        return full(shape, nan, dtype)
    n = manipulation.broadcast_to(_count(lines, skip_nan), (*lines.shape[:-1], 1))
    low, high = map(widened, _at(sort(lines), maximum(n - 1, 0) // 2, n // 2))
    return where(n > 0, where(n % 2, low, (low + high) / 2), nan).astype(dtype).reshape(shape)


def _fractions(name: str, q: Any, whole: int) -> Tensor:
    complaint = f"{name}: q must be in the range [0, {whole}]"
    given = as_tensor(q, FLOAT64)
    if isinstance(q, int | float | np.ndarray) and not np.all((q >= 0) & (q <= whole)):
        raise ArgumentError(complaint)
    return required(given, (given >= 0) & (given <= whole), complaint) / whole


def _by_weight(lines: Tensor, weights: Tensor, q: Tensor, skip_nan: bool) -> Tensor:
    """The place among the sorted values of the first one at which the weights reach the share `q`."""
    weights = required(weights, weights >= 0, "quantile: a weight is negative or NaN")
    weights = where(isnan(lines), 0, weights) if skip_nan else weights
    running = take_along_axis(weights, argsort(lines), -1).cumsum(-1)[..., None, :]
    total = running[..., -1:]
    fits = isfinite(total) & ((total > 0) | (skip_nan & isnan(lines).all(-1)[..., None, None]))
    shares = running / required(total, fits, "quantile: the weights sum to zero or infinity")
    return ((shares < q[:, None]) | (shares == 0)).sum(-1)


def _quantile(name: str, a: Any, q: Any, axis: Axes, method: str, keepdims: bool, weights: Any) -> Tensor:
    if method not in _PICKING | _BLENDING:
        raise ArgumentError(f"{name}: method is one of {', '.join(_BLENDING | _PICKING)}, not {method!r}")
    if weights is not None and method != "inverted_cdf":
        raise ArgumentError(f"{name}: weights need method='inverted_cdf'")
    x, given, skip_nan = as_reals(name, a), as_reals(name, q), name.startswith("nan")
    fractions = _fractions(name, q, 100 if name.endswith("percentile") else 1).ravel()
    lines, shape = _as_lines(x, axis, keepdims)
    is_weak = type(q) in (int, float) or given.dtype not in FLOATS
    dtype = x.dtype if method in _PICKING else float_dtype(x.dtype if is_weak else common_dtype(x, given))
    dtype = common_dtype(x, fractions) if is_weak and given.ndim and method in _BLENDING else dtype
    if not lines.size or not given.size:
        return full(given.shape + shape, nan, float_dtype(dtype))
    n = _count(lines, skip_nan)
    last = maximum(n - 1, 0)
    if weights is None:
        place = clip((_PICKING | _BLENDING)[method](n, fractions), 0, last)
    else:
        spread = manipulation.broadcast_to(weights_along(name, x, weights, axis), x.shape).detach()
        place = clip(_by_weight(lines, _as_lines(spread.astype(FLOAT64), axis, False)[0], fractions, skip_nan), 0, last)
    if method in _PICKING:
        (result,) = _at(sort(lines), place)
    else:
        lower = clip(floor(place.detach()), 0, maximum(last - 1, 0))  # so that q has a slope at 1 too
        low, high = map(widened, _at(sort(lines), lower, clip(lower + 1, 0, last)))
        share, rise = place - lower, high - low
        rise = where((share == 1) & ~isfinite(rise), high - high, rise)
        result = where(share >= 0.5, high - rise * (1 - share), low + rise * share)
    result = (where(n > 0, result, nan) if x.dtype in FLOATS else result).astype(dtype)
    return manipulation.moveaxis(result, -1, 0).reshape(given.shape + shape)


@array_function(reduction)
def median(a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Tensor:
    """The exact median along `axis`, or of everything, which may be larger than memory. `a` is never overwritten.

    Examples
    --------
    >>> lg.median(lg.tensor([7, 1, 4, 2], chunks=3)).item()
    3.0
    """
    return _median(a, axis, keepdims, False)


@array_function(reduction)
def nanmedian(a: Any, axis: Axes = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Tensor:
    """The `median` of what is not NaN."""
    return _median(a, axis, keepdims, True)


def _exported(name: str, doc: str) -> Any:
    def function(
        a: Any,
        q: Any,
        axis: Axes = None,
        *,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: Any = None,
    ) -> Tensor:
        return _quantile(name, a, q, axis, method, keepdims, weights)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return array_function(positional)(function)


quantile = _exported(
    "quantile",
    "The exact quantiles `q` along `axis`, by any of NumPy's methods. The axes of `q` come first; it has a gradient.",
)
percentile = _exported("percentile", "`quantile`, with `q` from 0 to 100.")
nanquantile = _exported("nanquantile", "The `quantile` of what is not NaN.")
nanpercentile = _exported("nanpercentile", "The `percentile` of what is not NaN.")
