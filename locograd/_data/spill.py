"""Spills a loader's open chunks to a worker's local disk when they do not fit in memory."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod

import numpy as np
from dask.utils import format_bytes

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._base.errors import MemoryBudgetError
from locograd._runtime.common import scratch

DISK_MARGIN = 8  # what is optional may take one such part of the free disk, which other locales may share


class SpilledRows:
    """Rows in a temporary file, which goes with this object or its process.

    The file is not mapped, since mapped pages count towards a worker's memory limit.
    """

    def __init__(self, row_shape: Shape, dtype: DType) -> None:
        self._row_shape, self._dtype, self._row_bytes = row_shape, dtype, prod(row_shape) * dtype.itemsize
        with _reporting_disk_errors():
            self._file = tempfile.TemporaryFile(dir=scratch.folder())  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # closing the buffer would write again what a full disk refused

    def append(self, values: Array) -> None:
        with _reporting_disk_errors():
            self._file.write(np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data)
            self._file.flush()

    def __getitem__(self, positions: Array) -> Array:
        flat = positions.ravel()
        result = np.empty((len(flat), self._row_bytes), np.uint8)
        bounds = [0, *(np.flatnonzero(np.diff(flat) != 1) + 1).tolist(), len(flat)]
        for first, (start, stop) in zip(flat[bounds[:-1]].tolist(), pairwise(bounds), strict=True):
            self._file.seek(first * self._row_bytes)
            self._file.readinto(result[start:stop].data)
        return result.view(self._dtype).reshape(*positions.shape, *self._row_shape)


def free_disk(needed: int) -> int:
    """The bytes that are free for spilling, if they are enough."""
    with _reporting_disk_errors():
        free = shutil.disk_usage(scratch.folder()).free
    if free < needed:
        raise _disk_error(f"they take {format_bytes(needed)}, and {format_bytes(free)} are free")
    return free


@contextmanager
def _reporting_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _disk_error(str(error)) from error


def _disk_error(cause: str) -> MemoryBudgetError:
    return MemoryBudgetError(
        f"DataLoader cannot keep its open chunks in {scratch.folder()}: {cause}. Name a larger disk with the workers' "
        "local_directory, or Dask's temporary-directory setting. Or pass lanes=32, which opens only that many chunks, "
        "in memory, and mixes a sorted store less well"
    )
