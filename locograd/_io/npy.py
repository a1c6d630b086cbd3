"""Lazy tensors from NPY files, which are mapped into memory a chunk at a time."""

import os
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from locograd._backend import Array
from locograd._chunks import Region, Shape, as_chunks, index_of
from locograd._dtypes import DType, as_dtype
from locograd._errors import FormatError, MissingDataError
from locograd._graph import Spec, apply
from locograd._ops.sources import opaque
from locograd._ops.storage import Read
from locograd._placement import names_for_new_tensor
from locograd._tensor import Tensor

_CHUNK_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20  # of the rows that a loader reads at once; its shuffled order depends on this


@dataclass(frozen=True)
class NpyReader:
    path: Path
    shape: Shape
    dtype: DType

    @cached_property
    def stored_chunks(self) -> Shape:
        return (max(1, _BLOCK_BYTES // max(1, prod(self.shape[1:]) * self.dtype.itemsize)), *self.shape[1:])

    def read(self, region: Region) -> Array:
        mapped = _mapped(self.path)  # afresh: touching a map of a file that has since shrunk kills the process
        if (mapped.shape, as_dtype(mapped.dtype)) != (self.shape, self.dtype):
            raise FormatError(
                f"{self.path} was {self.dtype} of shape {self.shape} when opened, and is now "
                f"{mapped.dtype} of shape {mapped.shape}; open it again"
            )
        return np.array(mapped[index_of(region)], self.dtype, order="C")


def _mapped(path: Path) -> Array:
    if not path.is_file():
        raise MissingDataError(
            f"there is no file at {path}. Check the path; on a cluster, every worker must see it too"
        )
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
    file = Path(path).expanduser().resolve()  # workers have other working directories
    mapped = _mapped(file)
    shape, dtype = mapped.shape, as_dtype(mapped.dtype)
    sizes = [max(1, _CHUNK_BYTES // max(1, prod(shape[axis + 1 :]) * dtype.itemsize)) for axis in range(len(shape))]
    natural = as_chunks(tuple(sizes), shape, dtype) if mapped.size else None
    spec = Spec.of(shape, dtype, as_chunks(chunks, shape, dtype, natural), names_for_new_tensor(None))
    return Tensor(apply(Read(spec), opaque(NpyReader(file, shape, dtype))))
