"""Lazy tensors from NPY files, which are mapped into memory a chunk at a time."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from locograd._backend import Array
from locograd._chunks import Region, Shape, as_chunks, index_of
from locograd._dtypes import DType, as_dtype
from locograd._errors import FormatError
from locograd._io.lazy import stored_tensor
from locograd._io.source import check_exists, local_path, row_blocks, slab_shape
from locograd._tensor import Tensor


@dataclass(frozen=True)
class NpyReader:
    path: Path
    shape: Shape
    dtype: DType

    @cached_property
    def stored_chunks(self) -> Shape:
        return row_blocks(self.shape, self.dtype)

    def read(self, region: Region) -> Array:
        mapped = _mapped(self.path)  # afresh: touching a map of a file that has since shrunk kills the process
        if (mapped.shape, as_dtype(mapped.dtype)) != (self.shape, self.dtype):
            raise FormatError(
                f"{self.path} was {self.dtype} of shape {self.shape} when opened, and is now "
                f"{mapped.dtype} of shape {mapped.shape}; open it again"
            )
        return np.array(mapped[index_of(region)], self.dtype, order="C")


def _mapped(path: Path) -> Array:
    check_exists(path)
    try:
        with np.errstate(over="ignore"):
            mapped = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        if "Python objects" in str(error):
            raise FormatError(f"{path} holds pickled objects, which are never loaded; save numbers instead") from None
        raise FormatError(
            f"{path} is not a whole NPY file: it is cut short, damaged or of another kind ({error})"
        ) from None
    if (held := path.stat().st_size - mapped.offset) != mapped.nbytes:
        raise FormatError(f"{path} has {held} bytes of data, but its header describes {mapped.nbytes}")
    return mapped


def from_npy(path: str | os.PathLike[str], chunks: Any = None) -> Tensor:
    """A lazy tensor whose chunks are read from an NPY file by the locales that need them, each time they do.

    Parameters
    ----------
    path : path
        Every worker must be able to open it. Any byte order will do, and C or Fortran order.
    chunks : optional
        By default whole rows, about 32 MiB of them to a chunk.
    """
    file = local_path(path)
    mapped = _mapped(file)
    shape, dtype = mapped.shape, as_dtype(mapped.dtype)
    natural = as_chunks(slab_shape(shape, dtype), shape, dtype) if mapped.size else None
    return stored_tensor(NpyReader(file, shape, dtype), as_chunks(chunks, shape, dtype, natural))
