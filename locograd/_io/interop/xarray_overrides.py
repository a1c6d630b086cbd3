"""Stands in for the routines of xarray that know only NumPy's and Dask's arrays. Without a tensor, they run as ever."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial, wraps
from importlib import import_module
from typing import Any

import numpy as np
import xarray as xr
from xarray.computation import computation
from xarray.core import dtypes, duck_array_ops, indexes, indexing, missing, nputils

from locograd._base.errors import GradientError
from locograd._graph import grad_mode
from locograd._io.interop import xarray_gaps
from locograd._io.interop.xarray_interpolation import interpolate_variable
from locograd._io.interop.xarray_ufuncs import recorded, vectorized
from locograd._tensor.tensor import Tensor

_by_points: Any = nputils.NumpyVIndexAdapter


def _has_tensor(*values: Any) -> bool:
    """Whether one is a tensor, or a Variable of one."""
    return any(isinstance(value._data if isinstance(value, xr.Variable) else value, Tensor) for value in values)


def _apply_variable_ufunc(original: Any, func: Any, *args: Any, **options: Any) -> Any:
    if not _has_tensor(*args) or (options.get("dask") == "allowed" and not options.get("vectorize")):
        return original(func, *args, **options)
    if getattr(func, "func", None) is missing.func_interpolate_na:
        func = partial(xarray_gaps.interpolate_na, **func.keywords)
    else:
        if options.get("vectorize"):
            core_ndims = [len(dims) for dims in options["signature"].input_core_dims]
            func = vectorized(func, core_ndims, options.get("output_dtypes"))
        func = recorded(func)
    return original(func, *args, **options | {"dask": "allowed", "vectorize": False})


def _interpolate_variable(original: Any, var: Any, indexes_coords: Mapping[Hashable, Any], **options: Any) -> Any:
    is_ours = _has_tensor(var, *(new for _, new in indexes_coords.values()))
    return (interpolate_variable if is_ours else original)(var, indexes_coords, **options)


def _chunk(original: Any, variable: Any, *arguments: Any, **options: Any) -> Any:
    """`interp` asks this way for any chunks at all, of its new coordinates."""
    is_enough = _has_tensor(variable) and not arguments and not options
    return variable.copy(deep=False) if is_enough else original(variable, *arguments, **options)


def _least_squares(original: Any, lhs: Any, rhs: Any, **options: Any) -> Any:
    return (xarray_gaps.least_squares if _has_tensor(rhs) else original)(lhs, rhs, **options)


def _push(original: Any, array: Any, *arguments: Any, **options: Any) -> Any:
    return (xarray_gaps.push if _has_tensor(array) else original)(array, *arguments, **options)


def _vindex_get(original: Any, adapter: Any, indexer: Any) -> Any:
    if _has_tensor(adapter.array):
        return _by_points(adapter.array)[indexer.tuple]
    return original(adapter, indexer)


def _vindex_set(original: Any, adapter: Any, indexer: Any, value: Any) -> Any:
    if not _has_tensor(adapter.array):
        return original(adapter, indexer, value)
    _by_points(adapter.array)[indexer.tuple] = value


def _safe_cast_to_index(original: Any, array: Any) -> Any:
    if isinstance(array, Tensor) and array.requires_grad and grad_mode.get():
        raise GradientError(
            "xarray would make an index of this tensor, which loses its gradient. Keep it as a coordinate along a "
            "dimension of another name, or detach() it"
        )
    return original(array)


def _calc_idxminmax(original: Any, *, array: Any, func: Any, **options: Any) -> Any:
    """A tensor cannot hold dates or strings, so such labels are looked up at once, from the reduced positions."""
    dim = options.get("dim") or (array.dims[0] if array.ndim == 1 else None)
    if not _has_tensor(array.variable) or dim not in array.coords or array[dim].dtype.kind in "biuf":
        return original(array=array, func=func, **options)
    fill_value = options.pop("fill_value", dtypes.NA)
    numbered = array.assign_coords({dim: np.arange(array.sizes[dim])})
    found = original(array=numbered, func=func, fill_value=-1, **options).compute()
    labels = found.copy(data=array[dim].to_numpy()[found.data])
    return labels.where(found >= 0, fill_value)


_OVERRIDES: dict[tuple[Any, str], Callable[..., Any]] = {
    (import_module("xarray.computation.apply_ufunc"), "apply_variable_ufunc"): _apply_variable_ufunc,
    (computation, "_calc_idxminmax"): _calc_idxminmax,
    (duck_array_ops, "_push"): _push,
    (indexes, "safe_cast_to_index"): _safe_cast_to_index,
    (indexing.ArrayApiIndexingAdapter, "_vindex_get"): _vindex_get,
    (indexing.ArrayApiIndexingAdapter, "_vindex_set"): _vindex_set,
    (missing, "interpolate_variable"): _interpolate_variable,
    (nputils, "least_squares"): _least_squares,
    (xr.Variable, "chunk"): _chunk,
}


def _wrapped(original: Callable[..., Any], override: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def routine(*arguments: Any, **options: Any) -> Any:
        return override(original, *arguments, **options)

    return routine


def install_overrides() -> None:
    """A routine that this release of xarray lacks is left out. What would have used it then raises."""
    for (owner, name), override in _OVERRIDES.items():
        if original := getattr(owner, name, None):
            setattr(owner, name, _wrapped(original, override))
