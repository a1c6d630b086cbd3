"""Linear interpolation, in one dimension and on a grid. It is differentiable in the values and in the positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from locograd._base.dtypes import BOOL, COMPLEXES, FLOAT64, INEXACT, INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import elementwise, gather, manipulation
from locograd._functions.arranging.operands import as_reals, as_tensor, as_vector, common_dtype, required, widened
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import clip, copysign, floor, isfinite, isnan, trunc, where
from locograd._functions.sorting import argsort, searchsorted
from locograd._graph import apply
from locograd._ops.indexing.points import TakePoints
from locograd._ops.math.elementwise import make_complex
from locograd._tensor.tensor import Tensor

_MODES = ("constant", "grid-constant", "nearest", "mirror", "reflect", "grid-mirror", "wrap", "grid-wrap")


@array_function(positional)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """The piecewise linear function through the points ``(xp, fp)``, at `x`, in double precision. `xp` must rise.

    Beyond the ends it is `left` and `right`, by default the end values; or it repeats with `period`.

    Examples
    --------
    >>> lg.interp(lg.tensor([-1.0, 0.5, 2.0], chunks=2), [0, 1, 3], [0, 10, 30]).compute()
    array([ 0.,  5., 20.])
    """
    if as_tensor(fp).dtype in COMPLEXES:
        real, imag = (
            interp(
                x, xp, part(fp), None if left is None else part(left), None if right is None else part(right), period
            )
            for part in (elementwise.real, elementwise.imag)
        )
        return Tensor(make_complex(real._node, imag._node))
    at = as_reals("interp", x).astype(FLOAT64)
    knots, values = (as_reals("interp", as_vector("interp", vector)).astype(FLOAT64) for vector in (xp, fp))
    if len(knots) != len(values) or not len(knots):
        raise ShapeError(f"interp: xp and fp need the same number of points, not {len(knots)} and {len(values)}")
    if period is not None:
        if not isinstance(period, Tensor) and period == 0:
            raise ArgumentError("interp: period must not be zero")
        period, left, right = abs(period), None, None
        at, order = at % period, argsort(knots := knots % period)
        knots, values = knots[order], values[order]
        knots = manipulation.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        values = manipulation.concatenate([values[-1:], values, values[:1]])
    knots = required(knots, ~(knots[1:] < knots[:-1]).any(), "interp: xp must rise")
    result = _between(at, knots, values) if len(knots) > 1 else values[0]
    result = where(at < knots[0], values[0] if left is None else left, result)
    return where(at > knots[-1], values[-1] if right is None else right, result)


def _between(at: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    upper = clip(searchsorted(knots, at, "right"), 1, len(knots) - 1)
    x0, x1, y0, y1 = (gather.take(vector, index) for vector in (knots, values) for index in (upper - 1, upper))
    slope = (y1 - y0) / where(x1 == x0, 1, x1 - x0)
    # Each knot is met exactly. As in NumPy, an interval that starts at an infinite value is entered from its end.
    from_upper = (at == x1) | (~(isfinite(x0) & isfinite(y0)) & (at != x0))
    origin, start = where(from_upper, x1, x0), where(from_upper, y1, y0)
    result = slope * (at - origin) + start
    return where(isnan(result) & ((at == origin) | ((y0 == y1) & ~isnan(at))), start, result)


def _folded(at: Tensor, length: int, mode: str) -> Tensor:
    """The coordinates between the first and the last element that have the same values."""
    last = length - 1
    if mode in ("constant", "nearest") or not last:
        return clip(at, 0, last)
    if mode == "wrap":
        inner = at % last
    elif mode == "mirror":
        inner = last - abs(at % (2 * last) - last)
    else:
        inner = clip(length - 0.5 - abs((at + 0.5) % (2 * length) - length), 0, last)
    return where((at >= 0) & (at <= last), at, inner)


def _neighbours(at: Tensor, length: int, order: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The indices along one axis that each coordinate reads, and their weights."""
    if mode == "mirror" and not order and length > 1:  # SciPy rounds this one tie before it mirrors
        at = where((at > 0) & (at % (2 * length - 2) == length - 0.5), at + 0.5, at)
    if mode == "grid-constant":
        at = clip(at, -2, length + 1)
    else:
        at = at % length if mode == "grid-wrap" else _folded(at, length, mode)
    is_folded = mode not in ("grid-constant", "grid-wrap")
    lower = floor(at.detach() if order else at.detach() + 0.5)
    lower = where(isnan(lower), 0, clip(lower, 0, max(length - 1 - order, 0)) if is_folded else lower)
    index, share = lower.astype(INT64), at - lower
    pairs = [(index, 1 - share), (index + 1, share)] if order else [(index, 1 + 0 * share)]
    return pairs if mode == "grid-constant" else [(index % length, weight) for index, weight in pairs]


@array_function(positional)
def map_coordinates(input: Any, coordinates: Any, order: int = 1, mode: str = "constant", cval: Any = 0.0) -> Tensor:
    """`input` at fractional indices, as by `scipy.ndimage.map_coordinates`. Any axis of either may be chunked.

    Parameters
    ----------
    input : array_like
    coordinates : sequence of array_like
        One for each axis of `input`. They broadcast to the shape of the result. NaN gives NaN.
    order : {1, 0}
        Linear interpolation, or the nearest element.
    mode : str
        What lies beyond the edges, with SciPy's meanings: "constant", "grid-constant", "nearest", "mirror",
        "reflect", "grid-mirror", "wrap" or "grid-wrap". JAX's "constant" and "wrap" are the "grid-" ones.
    cval : float
        The value outside, in the constant modes.

    Examples
    --------
    >>> lg.map_coordinates(lg.tensor([[0.0, 1.0], [2.0, 3.0]], chunks=1), [[0.5, 1.0], [0.5, 0.25]]).compute()
    array([1.5 , 2.25])
    """
    x, axes = as_tensor(input), manipulation.broadcast_arrays(*coordinates)
    if order not in (0, 1):
        raise ArgumentError(f"map_coordinates: order is 0 or 1, not {order}")
    if mode not in _MODES:
        raise ArgumentError(f"map_coordinates: mode is one of {', '.join(_MODES)}, not {mode!r}")
    if len(axes) != x.ndim or not x.ndim or not x.size:
        raise ShapeError(f"map_coordinates: {len(axes)} arrays of coordinates do not fit an input of shape {x.shape}")
    points = [widened(as_reals("map_coordinates", at)) for at in axes]
    neighbours = [_neighbours(at, length, order, mode) for at, length in zip(points, x.shape, strict=True)]
    dtype = common_dtype(widened(x), points[0])

    def blend(indices: Sequence[Tensor]) -> Tensor:
        if len(indices) < x.ndim:
            first, *others = (weight * blend([*indices, index]) for index, weight in neighbours[len(indices)])
            return sum(others, first)
        value = Tensor(apply(TakePoints(), x._node, *(index._node for index in indices))).astype(dtype)
        return _unless_outside(value, indices, x.shape, cval) if mode == "grid-constant" else value

    result = _unless_outside(blend([]), points, x.shape, cval) if mode == "constant" else blend([])
    if x.dtype == BOOL:
        result = trunc(result)
    elif x.dtype not in INEXACT:
        limits = np.iinfo(x.dtype)  # `cval` may lie beyond them
        result = clip(trunc(result + copysign(0.5, result)), float(limits.min), math.nextafter(limits.max + 1, 0))
    return result.astype(x.dtype)


def _unless_outside(value: Tensor, points: Sequence[Tensor], shape: Sequence[int], fill: Any) -> Tensor:
    for at, length in zip(points, shape, strict=True):
        value = where((at < 0) | (at > length - 1), fill, value)
    return value
