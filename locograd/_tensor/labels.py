"""Aligns xarray's objects by the names of their dimensions and by their labels, without importing xarray."""

import sys
from collections.abc import Iterable
from typing import Any

from locograd._base.errors import ShapeError

BY_POSITION = "or pass their data to pair them by position"


def is_labelled(value: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, (xarray.DataArray, xarray.Variable, xarray.Dataset))


def is_dataset(value: Any) -> bool:
    return hasattr(type(value), "data_vars")


def labels_along(value: Any, dim: Any) -> Any:
    return getattr(value, "indexes", {}).get(dim)  # a Variable has only names


def reorder_labels(name: str, value: Any, model: Any, dims: Iterable[Any]) -> Any:
    """`value` with its labels along `dims` in the order of those of `model`. They must be the same labels."""
    for dim in dims:
        have, want = labels_along(value, dim), labels_along(model, dim)
        if have is None or want is None or have.equals(want):
            continue
        order = have.get_indexer(want) if have.is_unique and want.is_unique and len(have) == len(want) else [-1]
        if min(order) < 0:
            raise ShapeError(
                f"{name}: the arrays have different labels along {dim!r}; choose the labels to use with xr.align, "
                f"{BY_POSITION}"
            )
        value = value.isel({dim: order})
    return value


def align_to(name: str, value: Any, model: Any, free: Any = None) -> Any:
    """`value` with its dimensions, and its labels along all but `free`, in the order of those of `model`."""
    if not is_labelled(value) or not is_labelled(model) or value is model:
        return value
    if is_dataset(value) or is_dataset(model):
        raise ShapeError(f"{name}: a Dataset is not one array; take one of its variables, or call to_dataarray()")
    if not set(value.dims) <= set(model.dims):
        raise ShapeError(
            f"{name}: the dimensions {value.dims} and {model.dims} do not pair up; rename or broadcast them, "
            f"{BY_POSITION}"
        )
    value = value.transpose(*(dim for dim in model.dims if dim in value.dims))
    return reorder_labels(name, value, model, (dim for dim in value.dims if dim != free))


def with_most_dims(values: Iterable[Any]) -> Any:
    return max(filter(is_labelled, values), key=lambda value: len(value.sizes), default=None)


def align_all(name: str, *values: Any) -> list[Any]:
    """`values`, with the labelled ones aligned to the first that has the most dimensions."""
    model = with_most_dims(values)
    return [align_to(name, value, model) for value in values]
