"""What the readers of NPY, weight and CSV files share: a handle on a local file, and checks of its claims."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from locograd._base.chunks import Shape, as_chunks
from locograd._base.dtypes import DType, as_dtype
from locograd._base.errors import ArgumentError, FormatError, LocogradError, MissingDataError, UnsupportedTypeError
from locograd._io.common.tensors import stored_tensor
from locograd._tensor.tensor import Tensor

_LARGEST_WHOLE = 128 << 20
_CHUNK_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20  # a loader's shuffled order depends on this
_MOST_TEXT_BYTES = 256 << 20
MOST_AXES = 32
BEST_COMPRESSION = 1032  # of deflate; a file that claims more is lying


@dataclass(frozen=True)
class SourceFile:
    """A picklable handle on a local file, which refuses to read it once its size or modification time changes."""

    path: Path
    size: int
    changed: int  # nanoseconds

    @staticmethod
    def of(path: Path) -> "SourceFile":
        check_exists(path)
        status = path.stat()
        return SourceFile(path, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        check_exists(self.path)
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.changed):
                raise self.fault("it has changed since it was opened. Open it again, or persist() what you read")
            yield file

    @contextmanager
    def parsing(self, kind: str, *errors: type[Exception]) -> Iterator[BinaryIO]:
        """Opens the file for a library's parser. Its `errors`, and those of any parser, become a `FormatError`."""
        errors += (ValueError, TypeError, OverflowError)
        with self.open() as file:
            try:
                yield file
            except LocogradError:
                raise
            except errors as error:
                raise self.fault(f"it is cut short, damaged or no {kind} file ({error})") from None

    def read(self, start: int, stop: int) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read(max(0, stop - start))

    def fault(self, cause: str) -> FormatError:
        return FormatError(f"{self.path} cannot be read: {cause}")

    def shape(self, name: str, lengths: Any) -> Shape:
        """`lengths` as a shape, if an array can have it."""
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


@dataclass(frozen=True)
class FileReader:
    """Base of the readers of one named array in a weight file. A subclass adds ``read(region)``."""

    source: SourceFile
    name: str
    shape: Shape
    dtype: DType

    @property
    def stored_chunks(self) -> Shape:
        return row_blocks(self.shape, self.dtype)

    def as_tensor(self, *, divisible: bool = True) -> Tensor:
        """A lazy tensor over this reader. As with a new tensor, only a huge one is chunked."""
        is_chunked = divisible and prod(self.shape) * self.dtype.itemsize > _LARGEST_WHOLE
        chunks = slab_shape(self.shape, self.dtype) if is_chunked else None
        return stored_tensor(self, as_chunks(chunks, self.shape, self.dtype))


@dataclass
class TextBudget:
    """Limits the bytes of text and dates beside a file's tensors, which cannot be read lazily."""

    source: SourceFile
    taken: int = 0

    def take(self, name: str, size: int) -> None:
        self.taken += size
        if self.taken > _MOST_TEXT_BYTES:
            raise self.source.fault(f"with {name!r}, its text is over the limit of {_MOST_TEXT_BYTES >> 20} MiB")


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def local_path(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path).removeprefix("file://")
    if "://" in name:
        raise ArgumentError(f"{name} must be a local path; only zarr, Parquet, images and checkpoints take a URL")
    return Path(name).expanduser().resolve()  # workers have other working directories


def check_exists(path: Path) -> None:
    if not path.is_file():
        raise MissingDataError(
            f"there is no file at {path}. Check the path; on a cluster, every worker must see it too"
        )


def row_blocks(shape: Shape, dtype: DType) -> Shape:
    """The shape of the blocks of rows that a loader reads from a file that has no chunks."""
    return (max(1, _BLOCK_BYTES // max(1, prod(shape[1:]) * dtype.itemsize)), *shape[1:])


def slab_shape(shape: Shape, dtype: DType) -> Shape:
    """The shape of chunks of about 32 MiB that are each contiguous in a row-major file."""
    rows = (_CHUNK_BYTES // max(1, prod(shape[axis + 1 :]) * dtype.itemsize) for axis in range(len(shape)))
    return tuple(max(1, min(count, length)) for count, length in zip(rows, shape, strict=True))
