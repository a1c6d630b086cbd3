"""`from_xarray` and `to_xarray`, which swap the data inside xarray's objects and keep their labels."""

import sys
from functools import cache
from typing import Any

import numpy as np

from locograd._base.dtypes import INEXACT
from locograd._base.errors import UnsupportedTypeError
from locograd._base.extras import require
from locograd._functions.creation import tensor
from locograd._io.interop.dask_arrays import from_dask, to_dask
from locograd._tensor.labels import is_dataset
from locograd._tensor.tensor import Tensor

_LARGEST_LOADED = 1 << 20  # bytes of a coordinate, or of a variable that is not numbers


def from_xarray(obj: Any, requires_grad: bool = False) -> Any:
    """Copy an xarray object with tensors as its data, so that xarray's operations are lazy and differentiable.

    Parameters
    ----------
    obj : xarray.DataArray or xarray.Dataset
        Variables that Dask backs, or that are still in their file, stay lazy and keep their chunks.
        Coordinates, and a dataset's variables that are not numbers, are loaded if they are small.
    requires_grad : bool
        Make each floating-point variable a leaf, whose gradient is ``variable.data.grad``.
    """
    result, variables, coordinates = _shallow_copy("from_xarray", obj)
    for variable in variables:
        if not _is_numbers(variable) and is_dataset(obj):
            coordinates.append(variable)
            continue
        data = _as_tensor(variable)
        if requires_grad and not data.requires_grad and (data.dtype in INEXACT or not is_dataset(obj)):
            data = data.detach().requires_grad_()
        _set_data(variable, data)
    # xarray cannot compute an object that has both Dask arrays and tensors.
    for variable in coordinates:
        if variable.chunks is not None and not _holds_tensor(variable):
            if variable.nbytes <= _LARGEST_LOADED:
                variable.load()
            elif _is_numbers(variable):
                _set_data(variable, from_dask(variable.data))
    return result


def to_xarray(obj: Any) -> Any:
    """Copy an xarray object with Dask arrays in place of its tensors. Nothing is computed.

    Parameters
    ----------
    obj : xarray.DataArray or xarray.Dataset
    """
    result, variables, coordinates = _shallow_copy("to_xarray", obj)
    for variable in filter(_holds_tensor, variables + coordinates):
        _set_data(variable, to_dask(variable.data))
    return result


@cache
def register_with_xarray() -> None:
    """Prepares xarray for tensors. An entry point would make every program that uses xarray import locograd."""
    from xarray.namedarray.parallelcompat import list_chunkmanagers

    from locograd._io.interop.xarray_manager import TensorManager  # these import xarray
    from locograd._io.interop.xarray_overrides import install_overrides

    list_chunkmanagers().setdefault("locograd", TensorManager())
    install_overrides()


class _NoticingXarray:
    """A method that xarray looks up on each array that it wraps. NumPy looks it up on the class."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        if instance is not None and sys.modules.get("xarray"):
            register_with_xarray()
        return self._method.__get__(instance, owner)


Tensor._register_with_xarray = register_with_xarray
Tensor.__array_function__ = _NoticingXarray(Tensor.__array_function__)  # type: ignore[assignment]


def _shallow_copy(name: str, obj: Any) -> tuple[Any, list[Any], list[Any]]:
    """A shallow copy of `obj`, with the copy's own data variables and coordinates."""
    xarray = require("xarray", "xarray", name)
    register_with_xarray()
    if not isinstance(obj, xarray.DataArray | xarray.Dataset):
        raise UnsupportedTypeError(f"{name} takes an xarray DataArray or Dataset, not a {type(obj).__name__}")
    result: Any = obj.copy(deep=False)
    variables = result.data_vars.variables.values() if is_dataset(obj) else [result.variable]
    return result, list(variables), list(result.coords.variables.values())


def _is_numbers(variable: Any) -> bool:
    return variable.dtype.kind in "biuf" or variable.dtype in INEXACT


def _holds_tensor(variable: Any) -> bool:
    return isinstance(variable._data, Tensor)  # `data` would load a variable that is still in its file


def _as_tensor(variable: Any) -> Tensor:
    if _holds_tensor(variable):
        data: Tensor = variable.data
        return data
    if variable.chunks is None and not variable._in_memory:
        stored = variable.encoding.get("preferred_chunks", {})
        variable = variable.chunk({dim: stored.get(dim, "auto") for dim in variable.dims})
    return from_dask(variable.data) if variable.chunks is not None else tensor(np.asarray(variable.data))


def _set_data(variable: Any, data: Any) -> None:
    # The chunks and packing of the file that it came from need not suit the values that it will have.
    variable.data, variable.encoding = data, {}
