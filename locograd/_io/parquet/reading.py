"""Runs on the locales: reads ranges of rows from Parquet files, a small batch at a time.

A row group can be decoded only from its start. So a read that stops within one leaves its *cursor* open for the next.
"""

import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, region_shape
from locograd._base.dtypes import DType
from locograd._io.common.folder import Folder
from locograd._io.parquet.columns import BadRow, Column, arrow
from locograd._io.parquet.files import File, footer_of

_BATCH_VALUES = 1 << 19
_LARGEST_PREFETCHED = 32 << 20  # of a row group at a URL; its columns then come in a few requests
_MOST_CURSORS = 8
_CURSORS_BYTES = 128 << 20
_COLUMN_BYTES = 2 << 20  # what a cursor holds of a column: a page and a dictionary, of the usual size


class _Cursor:
    """A position in one row group."""

    def __init__(self, file: File, group: int, names: tuple[str, ...], batch_rows: int) -> None:
        footer = footer_of(file)[0]
        self.key, self.row, self.rows = (file, group, names), 0, footer.row_group(group).num_rows
        size = footer.row_group(group).total_byte_size
        self.nbytes = min(size, len(names) * _COLUMN_BYTES)
        self._parquet = file.open(footer, pre_buffer=bool(file.folder.remote) and size <= _LARGEST_PREFETCHED)
        self._batches = self._parquet.iter_batches(batch_rows, [group], list(names), use_threads=False)
        self._rest: Any = None

    def advance(self, stop: int) -> Iterator[tuple[int, Any]]:
        """The batches up to the row `stop`, each with its first row."""
        while self.row < stop:
            if (batch := self._rest or next(self._batches, None)) is None:
                raise OSError(f"a row group of {self.rows} rows ends after {self.row}")
            first, taken, self._rest = self.row, batch[: stop - self.row], batch[stop - self.row :]
            self.row += len(taken)
            yield first, taken

    def close(self) -> None:
        self._parquet.close(force=True)


class _IdleCursors:
    """A process's open cursors that no thread is using, the most recent last."""

    def __init__(self) -> None:
        self._cursors: list[_Cursor] = []
        self._lock = threading.Lock()

    def take(self, key: object, row: int) -> _Cursor | None:
        """The nearest one that has not passed `row`."""
        with self._lock:
            usable = [cursor for cursor in self._cursors if cursor.key == key and cursor.row <= row]
            if nearest := max(usable, key=lambda cursor: cursor.row, default=None):
                self._cursors.remove(nearest)
            return nearest

    def keep(self, cursor: _Cursor) -> None:
        with self._lock:
            kept = self._cursors
            kept.append(cursor)
            while len(kept) > _MOST_CURSORS or (len(kept) > 1 and sum(each.nbytes for each in kept) > _CURSORS_BYTES):
                kept.pop(0).close()


_IDLE = _IdleCursors()


@dataclass(frozen=True)
class Table:
    """What the tensor takes from each file."""

    columns: tuple[Column, ...]
    dtype: DType
    fill_value: Any

    @cached_property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def blocks(self, file: File, start: int, stop: int) -> Iterator[Array]:
        """The rows of `file` from `start` to `stop`, in pieces. They are to be trusted only once all have come."""
        footer, constants = footer_of(file)[0], self.constants(file)
        names = tuple(dict.fromkeys(column.name for column in self.columns if column.name not in constants))
        edges = list(accumulate((footer.row_group(i).num_rows for i in range(footer.num_row_groups)), initial=0))
        with file.parsing():
            for group in range(np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)):
                top, bottom = max(start, edges[group]) - edges[group], min(stop, edges[group + 1]) - edges[group]
                for row, batch in self._batches(file, group, names, top, bottom) if top < bottom else ():
                    yield self._block(file, edges[group] + row, batch, constants)

    def _batches(self, file: File, group: int, names: tuple[str, ...], top: int, bottom: int) -> Iterator[Any]:
        # Each column of a batch costs some Python, so the batches of many columns are larger.
        batch_rows = max(1, _BATCH_VALUES * max(1, len(names) // 128) // max(1, self.width))
        cursor = _IDLE.take((file, group, names), top) or _Cursor(file, group, names, batch_rows)
        try:
            for _ in cursor.advance(top):
                pass
            yield from cursor.advance(bottom)
        except BaseException:
            cursor.close()
            raise
        if cursor.row < cursor.rows:
            _IDLE.keep(cursor)
        else:
            cursor.close()

    def convert(self, file: File, row: int, column: Column, values: Any) -> Array:
        """A column's Arrow `values`, which start at this `row` of the file."""
        try:
            return column.convert(values, self.dtype, self.fill_value)
        except BadRow as bad:
            cause = f"row {row + bad.row} (counted from 0) of column {column.name!r} {bad.cause}"
            raise file.folder.fault(file.name, cause) from None

    def constants(self, file: File) -> dict[str, Array]:
        """The value of each column that the file has only in its path."""
        stored, partitions = set(footer_of(file)[1].names), file.partitions()
        absent = (column for column in self.columns if column.name not in stored)
        return {each.name: self.convert(file, 0, each, arrow().array([partitions[each.name]])) for each in absent}

    def _block(self, file: File, row: int, batch: Any, constants: dict[str, Array]) -> Array:
        block, left = np.empty((len(batch), self.width), self.dtype, order="F"), 0
        for column in self.columns:
            if (values := constants.get(column.name)) is None:
                values = self.convert(file, row, column, batch.column(column.name))
            block[:, left : (left := left + column.width)] = values
        return block


@dataclass(frozen=True, eq=False)
class ParquetReader:
    """Reads regions of the rows of all files. It goes with every step, so its list of files is compressed."""

    folder: Folder
    listing: bytes = field(repr=False)
    table: Table
    shape: Shape
    stored_chunks: Shape

    @staticmethod
    def of(files: Sequence[File], rows: Sequence[int], table: Table, block_rows: int) -> "ParquetReader":
        listing = json.dumps([[file.name for file in files], [file.version for file in files], rows])
        shape, block = (sum(rows), table.width), (block_rows, table.width)
        return ParquetReader(files[0].folder, zlib.compress(listing.encode()), table, shape, block)

    @property
    def dtype(self) -> DType:
        return self.table.dtype

    def read(self, region: Region) -> Array:
        result, done = np.empty(region_shape(region), self.dtype), 0
        (top, bottom), (names, versions, edges) = region[0], _unpack(self.listing)
        for i in range(np.searchsorted(edges, top, "right") - 1, np.searchsorted(edges, bottom)) if result.size else ():
            start, stop = int(max(top, edges[i]) - edges[i]), int(min(bottom, edges[i + 1]) - edges[i])
            file = File(self.folder, names[i], versions[i])
            for block in self.table.blocks(file, start, stop) if start < stop else ():
                result[done : (done := done + len(block))] = block[:, slice(*region[1])]
        return result


@lru_cache(maxsize=8)
def _unpack(listing: bytes) -> tuple[list[str], list[int], Array]:
    """The files' names and versions, and the tensor's row at which each starts."""
    names, versions, rows = json.loads(zlib.decompress(listing))
    return names, versions, np.cumsum([0, *rows])
