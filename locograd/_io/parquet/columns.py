"""Converts a Parquet column, as an Arrow array, into columns of the tensor."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import INEXACT, DType, integer_range
from locograd._base.extras import require


def arrow(module: str = "pyarrow") -> Any:
    return require(module, "parquet", "from_parquet")


class BadRow(Exception):
    """A row that the tensor cannot hold, counted within the values that were being converted."""

    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = int(row), cause


@dataclass(frozen=True)
class Column:
    """One column of the files. A column of lists fills several of the tensor's."""

    name: str
    shape: Shape  # of one row's value: a length for each level of lists

    @property
    def width(self) -> int:
        return prod(self.shape)

    def convert(self, values: Any, dtype: DType, fill_value: Any) -> Array:
        """Checked values in `dtype`, of shape (rows, width)."""
        rows, per_row = len(values), 1
        for length in self.shape:
            values = _plain(values)
            if values.null_count:
                raise BadRow(_first(values.is_null()) // per_row, "is null, where a list is needed")
            if (wrong := np.flatnonzero((lengths := _lengths(values)) != length)).size:
                cause = f"has a list of {lengths[wrong[0]]} values, but the first row has {length}; pad them alike"
                raise BadRow(wrong[0] // per_row, cause)
            values, per_row = values.flatten(), per_row * length
        values = _plain(values)
        if not values.null_count:
            return _numbers(values, dtype, np.arange(len(values)), per_row).reshape(rows, per_row)
        if fill_value is None:
            cause = "is null, which is also how pandas stores NaN. Pass fill_value, such as lg.nan, to read it as that"
            raise BadRow(_first(values.is_null()) // per_row, cause)
        result = np.full(len(values), fill_value, dtype)
        if (places := np.flatnonzero(values.is_valid().to_numpy(zero_copy_only=False))).size:
            result[places] = _numbers(values.drop_null(), dtype, places, per_row)
        return result.reshape(rows, per_row)


def list_depth(kind: Any) -> int | None:
    """How many levels of lists an Arrow type has around its numbers. None if it holds anything else."""
    pa = arrow()
    if isinstance(kind, pa.BaseExtensionType):
        # pandas' periods are integers underneath, and a permuted tensor is stored in another order.
        axes = getattr(kind, "permutation", None) or []
        is_plain = not kind.extension_name.startswith("pandas.") and axes == sorted(axes)
        return list_depth(kind.storage_type) if is_plain else None
    if pa.types.is_dictionary(kind):
        return list_depth(kind.value_type)
    if _is_list(kind):
        return None if (depth := list_depth(kind.value_type)) is None else depth + 1
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return 0 if any(test(kind) for test in tests) else None


def shape_of_first(values: Any) -> Shape:
    """The lengths of the lists in the first row. That of a null is 0."""
    if not _is_list((values := _plain(values[:1])).type):
        return ()
    return (len(inner := values.flatten()), *shape_of_first(inner))


def exactly(values: Array, dtype: DType) -> tuple[Array, Array]:
    """`values` in `dtype`, and where that loses more than a float's rounding."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype, copy=False)
        if dtype in INEXACT:
            return result, np.isinf(result) & np.isfinite(values)
        least, most = integer_range(dtype)
        wide = values.astype(np.float64) if values.dtype.kind in "fb" else values
        return result, ~((wide >= least) & (wide < most + 1) & (result == values))


def _numbers(values: Any, dtype: DType, places: Array, per_row: int) -> Array:
    pa = arrow()
    if not pa.types.is_decimal(values.type):
        result, is_lost = exactly(values.to_numpy(zero_copy_only=False), dtype)
    elif dtype in INEXACT:  # by way of text, since Arrow's own cast does not give the nearest float
        result, is_lost = exactly(values.cast(pa.string()).cast(pa.float64()).to_numpy(), dtype)
    else:
        (least, most), decimals = integer_range(dtype), values.to_pylist()
        is_lost = np.array([not (least <= each <= most and each == int(each)) for each in decimals], bool)
        result = np.array([0 if lost else int(each) for each, lost in zip(decimals, is_lost, strict=True)], dtype)
    if is_lost.any():
        first = int(is_lost.argmax())
        raise BadRow(places[first] // per_row, f"has {values[first]}, which {dtype} cannot hold")
    return result


def _plain(values: Any) -> Any:
    if isinstance(values, arrow().ExtensionArray):
        return _plain(values.storage)
    return values.dictionary_decode() if isinstance(values, arrow().DictionaryArray) else values


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _lengths(lists: Any) -> Array:
    return arrow("pyarrow.compute").list_value_length(lists).to_numpy()


def _first(mask: Any) -> int:
    return int(mask.to_numpy(zero_copy_only=False).argmax())
