"""`from_npy`: lazy tensors from NPY files, which are memory-mapped for each chunk that is read."""

import io
import os
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, as_chunks, region_slices
from locograd._base.dtypes import DType, as_dtype
from locograd._base.errors import FormatError
from locograd._base.modes import in_context_copy
from locograd._io.common.source import SourceFile, check_exists, local_path, row_blocks, slab_shape
from locograd._io.common.stamps import Stamps, changed_while_read, file_stamp
from locograd._io.common.tensors import stored_tensor
from locograd._ops.storage import Rewritable
from locograd._tensor.tensor import Tensor

_LARGEST_HEADER = 10_000  # NumPy's own limit
HEADER_BYTES = 12 + _LARGEST_HEADER  # with the magic string, the version and the length
_DEEPEST_HEADER = 200  # that of Python's parser
# Version 3 differs from 2 only in the encoding of field names, which no tensor has.
_HEADER_PARSERS = {(1, 0): npy.read_array_header_1_0} | dict.fromkeys([(2, 0), (3, 0)], npy.read_array_header_2_0)


@dataclass(frozen=True)
class NpyReader(Rewritable):
    """Reads regions of an NPY file. It follows a file that is rewritten between computations."""

    path: Path
    shape: Shape
    dtype: DType
    version: Stamps | None = None

    @cached_property
    def stored_chunks(self) -> Shape:
        return row_blocks(self.shape, self.dtype)

    @property
    def label(self) -> str:
        return str(self.path)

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


def parse_header(source: SourceFile, name: str, start: bytes, size: int) -> tuple[Shape, bool, DType, int]:
    """The shape, Fortran flag, dtype and data offset of an NPY array of `size` bytes that begins with `start`."""
    stream = io.BytesIO(start)
    try:
        shape, is_fortran, dtype = _HEADER_PARSERS[npy.read_magic(stream)](stream)
    # A MemoryError is how Python's parser overflows.
    except (ValueError, KeyError, SyntaxError, TypeError, TokenError, OverflowError, RecursionError, MemoryError) as e:
        raise source.fault(
            f"{name!r} is not a whole NPY file: it is cut short, damaged or of another kind, or its header is beyond "
            f"the limit of {_LARGEST_HEADER:,} bytes, nested {_DEEPEST_HEADER} deep ({e!r:.200})"
        ) from None
    if dtype.hasobject:
        raise source.fault(f"{name!r} holds pickled objects, which are never loaded; save numbers instead")
    if (held := size - stream.tell()) != (needed := prod(shape) * dtype.itemsize):
        raise source.fault(f"{name!r} has {held} bytes of data, but its header describes {needed}")
    return shape, is_fortran, dtype, stream.tell()


@in_context_copy
def _memory_map(path: Path) -> Array:
    source = SourceFile.of(path)
    with source.parsing("NPY") as file, np.errstate(over="ignore"):  # NumPy multiplies out an absurd shape
        shape, is_fortran, dtype, offset = parse_header(source, path.name, file.read(HEADER_BYTES), source.size)
        return np.memmap(file, dtype, "r", offset, shape, "F" if is_fortran else "C")


def from_npy(path: str | os.PathLike[str], chunks: Any = None) -> Tensor:
    """Open an NPY file as a lazy tensor.

    Each locale reads the chunks that it needs, each time it needs them.

    Parameters
    ----------
    path : str or path
        Every worker must be able to open it. Any byte order will do, and C or Fortran order.
    chunks : optional
        By default whole rows, about 32 MiB of them to a chunk.
    """
    file = local_path(path)
    mapped = _memory_map(file)
    shape, dtype = mapped.shape, as_dtype(mapped.dtype)
    natural = as_chunks(slab_shape(shape, dtype), shape, dtype) if mapped.size else None
    return stored_tensor(NpyReader(file, shape, dtype), as_chunks(chunks, shape, dtype, natural))
