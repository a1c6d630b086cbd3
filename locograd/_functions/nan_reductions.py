"""Reductions that skip NaN, such as `nanmean`. What is skipped gets a zero gradient."""

import math
from collections.abc import Callable
from typing import Any

from locograd._base.dtypes import INEXACT
from locograd._functions import elementwise, reductions
from locograd._functions.dispatch.labels import reduction, same_shape
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import isnan
from locograd._functions.reductions import Axes
from locograd._ops.check import assert_where
from locograd._tensor.tensor import Tensor, node_of


def _fill_nan(a: Any, fill: float) -> Tensor:
    x = Tensor(node_of(a))
    return elementwise.where(isnan(x), fill, x) if x.dtype in INEXACT else x


def _valid(x: Tensor, where: Any) -> Any:
    if x.dtype not in INEXACT:
        return where
    return ~isnan(x) if where is True else elementwise.logical_and(~isnan(x), where)


@array_function(reduction)
def nansum(
    a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The sum along `axis`, with NaN taken as zero."""
    return reductions.sum(_fill_nan(a, 0), axis, dtype, keepdims=keepdims, initial=initial, where=where)


@array_function(reduction)
def nanprod(
    a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The product along `axis`, with NaN taken as one."""
    return reductions.prod(_fill_nan(a, 1), axis, dtype, keepdims=keepdims, initial=initial, where=where)


@array_function(same_shape)
def nancumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, with NaN taken as zero."""
    return reductions.cumsum(_fill_nan(a, 0), axis, dtype)


@array_function(same_shape)
def nancumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, with NaN taken as one."""
    return reductions.cumprod(_fill_nan(a, 1), axis, dtype)


@array_function(reduction)
def nanmean(a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """The mean of what is not NaN. Where nothing is, it is NaN, with a zero gradient.

    Examples
    --------
    >>> lg.nanmean(lg.tensor([1.0, np.nan, 3.0], chunks=1)).item()
    2.0
    """
    x = Tensor(node_of(a))
    return reductions.mean(x, axis, dtype, keepdims=keepdims, where=_valid(x, where))


def _spread(function: Callable[..., Tensor], a: Any, axis: Axes, keepdims: bool, where: Any, **options: Any) -> Tensor:
    x = Tensor(node_of(a))
    valid, ddof = _valid(x, where), options["correction"] or options["ddof"]
    result = function(x, axis, keepdims=keepdims, where=valid, **options)
    if not ddof or x.dtype not in INEXACT:
        return result
    return elementwise.where(reductions.sum(valid, axis, keepdims=keepdims) > ddof, result, math.nan)


@array_function(reduction)
def nanvar(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Tensor:
    """The variance of what is not NaN; NaN where no more than `ddof` elements are left."""
    return _spread(reductions.var, a, axis, keepdims, where, dtype=dtype, ddof=ddof, correction=correction)


@array_function(reduction)
def nanstd(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Tensor:
    """The square root of `nanvar`."""
    return _spread(reductions.std, a, axis, keepdims, where, dtype=dtype, ddof=ddof, correction=correction)


def _extreme(
    function: Callable[..., Tensor], fill: float, a: Any, axis: Axes, keepdims: bool, initial: Any, where: Any
) -> Tensor:
    x = Tensor(node_of(a))
    result = function(_fill_nan(x, fill), axis, keepdims=keepdims, initial=initial, where=where)
    if x.dtype not in INEXACT or initial is not None:
        return result
    return elementwise.where(reductions.all(isnan(x), axis, keepdims=keepdims), math.nan, result)


@array_function(reduction)
def nanmax(a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The largest value that is not NaN; NaN if there is none."""
    return _extreme(reductions.max, -math.inf, a, axis, keepdims, initial, where)


@array_function(reduction)
def nanmin(a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The smallest value that is not NaN; NaN if there is none."""
    return _extreme(reductions.min, math.inf, a, axis, keepdims, initial, where)


def _position(function: Callable[..., Tensor], fill: float, a: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = Tensor(node_of(a))
    found = function(_fill_nan(x, fill), axis, keepdims=keepdims)
    if x.dtype not in INEXACT:
        return found
    some = reductions.any(~isnan(x), axis, keepdims=keepdims)
    return Tensor(assert_where(found._node, some._node, f"nan{function.__name__}: All-NaN slice encountered"))


@array_function(reduction)
def nanargmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest value that is not NaN. Computing it raises if there is none."""
    return _position(reductions.argmax, -math.inf, a, axis, keepdims)


@array_function(reduction)
def nanargmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value that is not NaN. Computing it raises if there is none."""
    return _position(reductions.argmin, math.inf, a, axis, keepdims)
