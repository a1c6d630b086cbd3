"""Lazy tensors from zarr arrays."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from locograd._backend import Array
from locograd._chunks import Region, Shape, as_chunks, index_of
from locograd._dtypes import DType, as_dtype, bfloat16
from locograd._errors import FormatError
from locograd._io.cf import decoded
from locograd._io.lazy import stored_tensor
from locograd._io.location import Location
from locograd._tensor import Tensor

DTYPE_ATTRIBUTE = "locograd_dtype"  # marks bfloat16, which zarr lacks and so holds as uint16


@dataclass(frozen=True)
class ZarrReader:
    location: Location
    shape: Shape
    dtype: DType
    stored_chunks: Shape
    zarr_format: Literal[2, 3]

    def read(self, region: Region) -> Array:
        array = self.location.reopened(self.zarr_format)  # it may have been rewritten with other chunks or codecs
        if array.shape != self.shape or dtype_of(array) != self.dtype:
            raise FormatError(
                f"{self.location} was {self.dtype} of shape {self.shape} when opened, and is now "
                f"{dtype_of(array)} of shape {array.shape}; open it again"
            )
        try:
            values = np.asarray(array[index_of(region)], as_dtype(array.dtype))
        except (RuntimeError, ValueError) as error:
            raise FormatError(f"{self.location} has a damaged chunk in {list(region)}: {error}") from error
        return values.view(self.dtype)


def dtype_of(array: Any) -> DType:
    return bfloat16 if array.attrs.get(DTYPE_ATTRIBUTE) == "bfloat16" else as_dtype(array.dtype)


def from_zarr(
    store: Any,
    path: str | None = None,
    *,
    chunks: Any = None,
    decode: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Tensor:
    """A lazy tensor whose chunks are read by the locales that need them, each time they do.

    Parameters
    ----------
    store : path, URL, or zarr store, group or array
        Format 2 or 3, sharded or not. Every worker must be able to open it.
    path : str, optional
        Of the array within the store.
    chunks : optional
        By default those of the store.
    decode : bool
        Apply CF attributes as xarray does: missing values become NaN, then scale and offset.
    storage_options : dict, optional
        For fsspec, with a URL.
    """
    location = Location.of(store, path, storage_options)
    array = location.array()
    shape, dtype = array.shape, dtype_of(array)
    stored = as_chunks(array.chunks, shape, dtype)
    raw = stored_tensor(
        ZarrReader(location, shape, dtype, array.chunks, array.metadata.zarr_format),
        as_chunks(chunks, shape, dtype, stored),
    )
    return decoded(raw, array) if decode else raw
