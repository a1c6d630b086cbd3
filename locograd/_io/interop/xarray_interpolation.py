"""xarray's `interp` on tensors. It is indexing and weighting, by the names of the dimensions."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from importlib import import_module
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.core import missing

from locograd._base.dtypes import FLOAT64, INEXACT
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._tensor.tensor import Tensor

_DEGREES = {"nearest": 0, "zero": 0, "linear": 1, "slinear": 1, "quadratic": 2, "cubic": 3, "quintic": 5}
_MOST_WEIGHTS = 1 << 25  # of a spline, in which each new value depends on all the old ones


def unsupported(name: str, limit: str) -> UnsupportedTypeError:
    return UnsupportedTypeError(f"{name} of tensors takes {limit}. If no gradient is needed, call lg.to_xarray first")


class Edges(NamedTuple):
    """What SciPy's options say about points beyond the ends."""

    below: Any
    above: Any
    extrapolates: bool
    must_be_inside: bool

    @staticmethod
    def of(name: str, options: Mapping[str, Any]) -> "Edges":
        if others := options.keys() - {"fill_value", "bounds_error", "assume_sorted", "copy"}:
            raise unsupported(name, f"no {', '.join(sorted(others))}")
        fill = options.get("fill_value")
        extrapolates = isinstance(fill, str) and fill == "extrapolate"
        ends = (math.nan,) * 2 if fill is None or extrapolates else fill if isinstance(fill, Sequence) else (fill, fill)
        if len(ends) != 2 or any(isinstance(end, str) or np.ndim(end) for end in ends):
            raise unsupported(name, f"a number, a pair of them or 'extrapolate' as fill_value, not {fill!r}")
        return Edges(ends[0], ends[1], extrapolates, bool(options.get("bounds_error")))


class _Axis(NamedTuple):
    dim: Hashable
    knots: Any  # rising
    order: Any  # where each of them is along `dim`
    points: Any  # a Variable

    @staticmethod
    def of(dim: Hashable, old: Any, new: Any) -> "_Axis":
        [old], [new] = missing._floatize_x([old.to_base_variable()], [new.to_base_variable()])
        knots = old.to_numpy().astype(FLOAT64)
        order = np.argsort(knots, kind="stable")
        return _Axis(dim, knots[order], order, (new if isinstance(new.data, Tensor) else new.compute()).astype(FLOAT64))

    def neighbours(self, method: str, side: Any) -> list[tuple[Any, Any]]:
        """The positions that each point reads, and their weights."""
        at, knots, last = self.points.data, self.knots, len(self.knots) - 1
        if method == "nearest":
            pairs = [(np.searchsorted(knots[1:] / 2 + knots[:-1] / 2, at), None)]
        elif method == "zero":
            pairs = [(np.clip(np.searchsorted(knots, at, "right") - 1, 0, last), None)]
        else:
            upper = np.minimum(np.maximum(np.searchsorted(knots, at, side), 1), last)
            lower = np.maximum(upper - 1, 0)
            x0, x1 = np.take(knots, lower), np.take(knots, upper)
            width = np.where(x1 == x0, math.nan, x1 - x0)
            pairs = [(lower, (x1 - at) / width), (upper, (at - x0) / width)]
        like = self.points.dims
        return [(xr.Variable(like, np.take(self.order, i)), w if w is None else xr.Variable(like, w)) for i, w in pairs]


def interpolate_variable(var: Any, indexes_coords: Mapping[Hashable, Any], *, method: str, kwargs: Any) -> Any:
    """`var` at new coordinates. `indexes_coords` has the old and the new ones, for each dimension."""
    if not indexes_coords:
        return var.copy()
    options, is_one = dict(kwargs), len(indexes_coords) == 1
    degree = options.pop("order", None) if method == "polynomial" and is_one else _DEGREES.get(method)
    if degree is None or not (is_one or method in ("linear", "slinear", "nearest", "cubic", "quintic")):
        raise unsupported("interp", f"the methods {', '.join(_DEGREES)} and polynomial with an order, not {method!r}")
    method = ("zero", "slinear")[degree] if method == "polynomial" and degree < 2 else method
    if not is_one and options.get("fill_value", math.nan) is None:
        options["fill_value"] = "extrapolate"
    edges, axes = Edges.of("interp", options), [_Axis.of(dim, *pair) for dim, pair in indexes_coords.items()]
    values = var.copy(deep=False, data=var.data if isinstance(var.data, Tensor) else tensor(var.data))
    values = values if values.dtype in INEXACT else values.astype(FLOAT64)
    result = _by_splines(values, axes, degree) if degree > 1 else _by_neighbours(values, axes, method)
    below = reduce(or_, (axis.points < axis.knots[0] for axis in axes))
    above = reduce(or_, (axis.points > axis.knots[-1] for axis in axes))
    if edges.must_be_inside and (below | above).any():
        raise ArgumentError(f"interp: some new coordinates lie beyond the old ones along {list(indexes_coords)}")
    if not edges.extrapolates:
        result = result.where(~below, edges.below).where(~above, edges.above)
    result = result.where(~reduce(or_, (axis.points.isnull() for axis in axes)))
    result.attrs = var.attrs
    return result


def _by_neighbours(values: Any, axes: Sequence[_Axis], method: str) -> Any:
    # Which interval a knot belongs to decides whether a NaN beside it counts. These are SciPy's choices.
    is_curve = len(axes) == 1 and method == "linear"
    neighbours = [axis.neighbours(method, "left" if is_curve else "right") for axis in axes]
    is_series = is_curve and set(values.dims) <= {axes[0].dim, *axes[0].points.dims}

    def blend(indices: Sequence[Any]) -> Any:
        if len(indices) == len(axes):
            return values.isel({axis.dim: index for axis, index in zip(axes, indices, strict=True)})
        parts = [(blend([*indices, index]), weight) for index, weight in neighbours[len(indices)]]
        if len(parts) == 1:
            return parts[0][0]
        if is_series:
            parts = [(part.where((weight != 0) | np.isfinite(part), 0), weight) for part, weight in parts]
        return parts[0][0] * parts[0][1] + parts[1][0] * parts[1][1]

    return blend([])


def _by_splines(values: Any, axes: Sequence[_Axis], degree: int) -> Any:
    make_interp_spline = import_module("scipy.interpolate").make_interp_spline  # xarray needs it for `interp` too
    # An old dimension may have the name of a new one.
    own = {axis.dim: object() for axis in axes}
    result = xr.DataArray(xr.Variable([own.get(dim, dim) for dim in values.dims], values.data))
    for axis in axes:
        count, at = len(axis.knots), axis.points.data
        if isinstance(at, Tensor) or count * max(count, at.size) > _MOST_WEIGHTS:
            raise unsupported(
                "interp", f"splines only at NumPy coordinates, and with at most {_MOST_WEIGHTS:,} weights for each axis"
            )
        weights = make_interp_spline(axis.knots, np.eye(count)[axis.order], degree)(np.nan_to_num(at))
        result = xr.dot(result, xr.DataArray(weights, dims=[*axis.points.dims, own[axis.dim]]), dim=[own[axis.dim]])
    return result.variable
