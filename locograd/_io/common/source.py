"""What the readers of NPY, weight and CSV files share: the file, checks of what it claims, and lazy tensors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, as_chunks, region_shape, region_size, region_slices
from locograd._base.dtypes import DType, as_dtype
from locograd._base.errors import ArgumentError, FormatError, MissingDataError, UnsupportedTypeError
from locograd._io.common.nesting import parse_json
from locograd._io.common.tensors import stored_tensor
from locograd._tensor.tensor import Tensor

_LARGEST_WHOLE = 128 << 20
_CHUNK_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20  # a loader's shuffled order depends on this
_LARGEST_HEADER = 100_000_000  # safetensors' own limit
MOST_AXES = 32
BEST_COMPRESSION = 1032  # of deflate; a file that claims more is lying


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when it was first opened."""

    path: Path
    size: int
    changed: int

    @staticmethod
    def of(path: Path) -> "SourceFile":
        check_exists(path)
        status = path.stat()
        return SourceFile(path, status.st_size, status.st_mtime_ns)

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        check_exists(self.path)
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.changed):
                raise self.fault("it has changed since it was opened. Open it again, or persist() what you read")
            yield file

    def fault(self, cause: str) -> FormatError:
        return FormatError(f"{self.path} cannot be read: {cause}")

    def header(self, start: int, length: int) -> dict[str, Any]:
        """The JSON object in `length` bytes from `start`."""
        if length > _LARGEST_HEADER:
            raise self.fault(f"its header claims {length:,} bytes, and the limit is {_LARGEST_HEADER:,}")
        if start + length > self.size:
            raise self.fault(f"its header claims {length} bytes of the file's {self.size}; it is cut short or damaged")
        with self.opened() as file:
            file.seek(start)
            content = file.read(length)
        try:
            header = parse_json(content.decode(), object_pairs_hook=_without_duplicates)
        except ValueError as error:
            raise self.fault(f"its header is damaged ({error})") from None
        if not isinstance(header, dict):
            raise self.fault("its header is no JSON object")
        return header

    def shape(self, name: str, lengths: Any) -> Shape:
        """`lengths`, if an array can have that shape."""
        is_shape = isinstance(lengths, list | tuple) and len(lengths) <= MOST_AXES and all(map(is_count, lengths))
        if not is_shape or prod(filter(None, lengths)) >= 1 << 56:
            raise self.fault(
                f"{name!r} has the impossible shape {str(lengths)[:100]}; "
                f"the limits are {MOST_AXES} axes and 2**56 values"
            )
        return tuple(lengths)

    def dtype(self, name: str, stored: Any) -> DType:
        try:
            return as_dtype(stored)
        except UnsupportedTypeError:
            raise self.fault(f"{name!r} has dtype {stored}, which tensors cannot have") from None


def local_path(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path).removeprefix("file://")
    if "://" in name:
        raise ArgumentError(f"{name} must be a local path; only zarr stores and checkpoints take a URL")
    return Path(name).expanduser().resolve()  # workers have other working directories


def check_exists(path: Path) -> None:
    if not path.is_file():
        raise MissingDataError(
            f"there is no file at {path}. Check the path; on a cluster, every worker must see it too"
        )


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return result


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


@dataclass(frozen=True)
class RawReader:
    """Row-major little-endian values, from `start` on."""

    source: SourceFile
    start: int
    shape: Shape
    dtype: DType

    @staticmethod
    def checked(source: SourceFile, name: str, lengths: Any, dtype: DType, start: int, size: int) -> "RawReader":
        shape = source.shape(name, lengths)
        if size != (needed := prod(shape) * dtype.itemsize):
            raise source.fault(f"{name!r} is {dtype} of shape {shape}, which takes {needed} bytes, but has {size}")
        if start + size > source.size:
            raise source.fault(f"{name!r} ends at byte {start + size}, but it is cut short at {source.size}")
        return RawReader(source, start, shape, dtype)

    @property
    def stored_chunks(self) -> Shape:
        return row_blocks(self.shape, self.dtype)

    def read(self, region: Region) -> Array:
        if not region_size(region):
            return np.empty(region_shape(region), self.dtype)
        with self.source.opened() as file:
            mapped = np.memmap(file, f"<u{self.dtype.itemsize}", "r", self.start, (prod(self.shape),))
            bits = np.array(mapped.reshape(self.shape)[region_slices(region)], f"=u{self.dtype.itemsize}", order="C")
        return bits.astype(bool) if self.dtype.kind == "b" else bits.view(self.dtype)


def row_blocks(shape: Shape, dtype: DType) -> Shape:
    """Of the rows that a loader reads at once from a file that has no chunks."""
    return (max(1, _BLOCK_BYTES // max(1, prod(shape[1:]) * dtype.itemsize)), *shape[1:])


def slab_shape(shape: Shape, dtype: DType) -> Shape:
    """Of chunks that are each one stretch of a row-major file."""
    rows = (_CHUNK_BYTES // max(1, prod(shape[axis + 1 :]) * dtype.itemsize) for axis in range(len(shape)))
    return tuple(max(1, min(count, length)) for count, length in zip(rows, shape, strict=True))


def file_tensor(reader: Any, *, divisible: bool = True) -> Tensor:
    """A tensor for what has `shape`, `dtype` and `read`. As with a new tensor, only a huge one is cut."""
    shape, dtype = reader.shape, reader.dtype
    is_chunked = divisible and prod(shape) * dtype.itemsize > _LARGEST_WHOLE
    return stored_tensor(reader, as_chunks(slab_shape(shape, dtype) if is_chunked else None, shape, dtype))
