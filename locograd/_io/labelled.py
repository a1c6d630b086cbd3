"""xarray objects backed by tensors, and the way back."""

from collections.abc import Callable
from typing import Any

import numpy as np

from locograd._dtypes import FLOATS
from locograd._errors import LocogradError, UnsupportedTypeError
from locograd._functions.creation import tensor
from locograd._io.dask_arrays import from_dask, to_dask
from locograd._tensor import Tensor


class MissingExtraError(LocogradError, ImportError):
    """An optional dependency that is not installed."""


def from_xarray(obj: Any, requires_grad: bool = False) -> Any:
    """The same labelled object, backed by tensors: xarray's operations on it are lazy and differentiable.

    Parameters
    ----------
    obj : xarray.DataArray or xarray.Dataset
        Variables that Dask backs, or that are still in their file, stay lazy and keep their chunks.
        Coordinates, and a dataset's variables that are not numbers, stay as they are.
    requires_grad : bool
        Make each floating-point variable a leaf, whose gradient is ``variable.data.grad``.
    """
    xarray = _xarray("from_xarray", obj)
    is_array = isinstance(obj, xarray.DataArray)

    def backing(variable: Any) -> Tensor | None:
        if not is_array and variable.dtype not in FLOATS and variable.dtype.kind not in "biuf":
            return None
        data = _as_tensor(variable)
        if requires_grad and not data.requires_grad and (is_array or data.dtype in FLOATS):
            return data.detach().requires_grad_()
        return data

    return _with_data(obj, backing, coordinates=False)


def to_xarray(obj: Any) -> Any:
    """The same labelled object with Dask arrays in place of its tensors. Nothing is computed.

    Parameters
    ----------
    obj : xarray.DataArray or xarray.Dataset
    """
    _xarray("to_xarray", obj)
    return _with_data(
        obj, lambda variable: to_dask(variable.data) if _holds_tensor(variable) else None, coordinates=True
    )


def _xarray(name: str, obj: Any) -> Any:
    try:
        import xarray
    except ImportError:
        raise MissingExtraError(f'{name} needs xarray; in locograd\'s folder, run: pip install ".[xarray]"') from None
    if not isinstance(obj, xarray.DataArray | xarray.Dataset):
        raise UnsupportedTypeError(f"{name} takes an xarray DataArray or Dataset, not a {type(obj).__name__}")
    return xarray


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


def _with_data(obj: Any, new_data: Callable[[Any], Any], *, coordinates: bool) -> Any:
    """A shallow copy of `obj`, in which each variable has its `new_data` unless that is None."""
    result = obj.copy(deep=False)
    arrays = list(result.data_vars.values()) if hasattr(result, "data_vars") else [result]
    for array in [*arrays, *(result.coords.values() if coordinates else ())]:
        variable = array.variable
        if (data := new_data(variable)) is not None:
            variable.data = data
            # The chunks and packing of the file that it came from need not suit the values that it will have.
            variable.encoding = {}
    return result
