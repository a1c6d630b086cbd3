"""Copies users' data into NumPy arrays. Masked values become NaN, never the numbers that the mask hides."""

from typing import Any

import numpy as np

from locograd._backends.cuda import to_host
from locograd._backends.namespace import Array
from locograd._base.dtypes import BOOL, COMPLEX128, FLOAT64, INEXACT, DType, as_dtype, bfloat16
from locograd._base.errors import ArgumentError, UnsupportedTypeError


def check_conversion(source: DType, target: DType) -> None:
    """Refuses to drop an imaginary part, of which NumPy only warns."""
    if source.kind == "c" and target.kind not in "cbO":
        raise UnsupportedTypeError(
            f"converting {source} to {target} would drop the imaginary part; take the real part or abs() first"
        )


def is_torch_bfloat16(value: Any) -> bool:
    """PyTorch does not give such a tensor to NumPy."""
    return type(value).__name__ in ("Tensor", "Parameter") and str(value.dtype) == "torch.bfloat16"


def copy_to_host(value: Any, dtype: DType | None) -> Array:
    """A new array in C order, of a dtype that tensors can have."""
    name, value = type(value).__name__, to_host(value)
    try:
        if is_torch_bfloat16(value):
            value = np.asarray(value.float()).astype(bfloat16)
        if hasattr(value, "__array__"):
            value = np.asanyarray(value)  # a netCDF variable gives a masked array
        if dtype is not None and not isinstance(value, int | float) and np.iscomplexobj(value):
            check_conversion(np.asarray(value).dtype, dtype)
        array = np.array(fill_masked(value, dtype), dtype, order="C")
    except UnsupportedTypeError:
        raise
    except TypeError as error:
        raise UnsupportedTypeError(f"this {name} makes no array of numbers: {error}") from None
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"this {name} makes no array: {error}") from None
    return array.astype(as_dtype(array.dtype), copy=False)


def fill_masked(value: Any, dtype: DType | None = None) -> Any:
    """`value` with NaN for what is masked (integers become float64, as in xarray). Raises if `dtype` has no NaN."""
    if not isinstance(value, np.ma.MaskedArray) or not np.ma.is_masked(value):
        return value
    if dtype is None:
        dtype = BOOL if value.dtype == BOOL else COMPLEX128 if value.dtype.kind == "c" else FLOAT64
    if dtype not in INEXACT:
        raise UnsupportedTypeError(
            f"this array has masked values, but {dtype} has no NaN to stand for them; give them a value with filled()"
        )
    return np.where(value.mask, np.nan, value.data)
