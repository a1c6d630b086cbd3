"""Lazy tensors from NPY files, which are mapped into memory a chunk at a time."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from tokenize import TokenError
from typing import Any, Self

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, as_chunks, region_slices
from locograd._base.dtypes import DType, as_dtype
from locograd._base.errors import FormatError
from locograd._base.modes import in_context_copy
from locograd._io.common.source import check_exists, local_path, row_blocks, slab_shape
from locograd._io.common.stamps import Stamps, changed_while_read, file_stamp
from locograd._io.common.tensors import stored_tensor
from locograd._ops.storage import Rewritable
from locograd._tensor.tensor import Tensor

LARGEST_HEADER = 10_000  # NumPy's own limit
_DEEPEST_HEADER = 200  # that of Python's parser


@dataclass(frozen=True)
class NpyReader(Rewritable):
    path: Path
    shape: Shape
    dtype: DType
    version: Stamps | None = None

    @cached_property
    def stored_chunks(self) -> Shape:
        return row_blocks(self.shape, self.dtype)

    def pinned(self, *, thorough: bool = False) -> Self:
        return self if self.version else replace(self, version=Stamps.of({"": file_stamp(self.path)}))

    def check(self) -> None:
        if self.version and self.version.differ({"": file_stamp(self.path)}):
            check_exists(self.path)
            raise changed_while_read(self.path)

    def read(self, region: Region) -> Array:
        self.check()
        mapped = _memory_map(self.path)  # afresh: touching a map of a file that has since shrunk kills the process
        if (mapped.shape, as_dtype(mapped.dtype)) != (self.shape, self.dtype):
            raise FormatError(
                f"{self.path} was {self.dtype} of shape {self.shape} when opened, and is now "
                f"{mapped.dtype} of shape {mapped.shape}; open it again"
            )
        values = np.array(mapped[region_slices(region)], self.dtype, order="C")
        self.check()
        return values


@in_context_copy
def _memory_map(path: Path) -> Array:
    check_exists(path)
    try:
        with np.errstate(over="ignore"):
            mapped = np.lib.format.open_memmap(path, mode="r", max_header_size=LARGEST_HEADER)
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError, RecursionError, MemoryError) as error:
        if "Python objects" in str(error):
            raise FormatError(f"{path} holds pickled objects, which are never loaded; save numbers instead") from None
        raise FormatError(
            f"{path} is not a whole NPY file: it is cut short, damaged or of another kind, or its header is beyond "
            f"the limit of {LARGEST_HEADER:,} bytes, nested {_DEEPEST_HEADER} deep ({shorten(repr(error), 200)})"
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
    mapped = _memory_map(file)
    shape, dtype = mapped.shape, as_dtype(mapped.dtype)
    natural = as_chunks(slab_shape(shape, dtype), shape, dtype) if mapped.size else None
    return stored_tensor(NpyReader(file, shape, dtype), as_chunks(chunks, shape, dtype, natural))
