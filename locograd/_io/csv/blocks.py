"""Cuts a CSV file into blocks of whole rows, which the locales first count and later read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from locograd._backend import Array
from locograd._chunks import Region, Shape, as_chunks, shape_of, size_of
from locograd._dtypes import FLOAT64, INT64, DType, as_dtype
from locograd._errors import ArgumentError, FormatError
from locograd._evaluation import evaluate
from locograd._graph import Spec, apply
from locograd._io.csv.layout import layout_of
from locograd._io.csv.parsing import Table, pandas
from locograd._io.csv.records import line_start
from locograd._io.lazy import stored_tensor
from locograd._io.source import Source, local_path
from locograd._ops.sources import opaque
from locograd._ops.storage import Read
from locograd._tensor import Tensor

_BLOCK_BYTES = 1 << 20  # a loader's shuffled order depends on this
_BLOCKS_IN_CHUNK = 8
_FAILED = (-1, -1, -1)


@dataclass(frozen=True)
class _Survey:
    """Read as an array with a row for each block: its first byte, its end, and its counts of lines and rows."""

    table: Table
    block_bytes: int

    def read(self, region: Region) -> Array:
        found, start = [], self._guessed_start(region[0][0])
        for block in range(*region[0]):
            try:
                found.append((start, *self.table.survey(start, self.stop(block), 1)))
                start = found[-1][1]
            except FormatError:  # raised again on the client, which knows the line, unless the guess was wrong
                found.append((start, *_FAILED))
                start = self._guessed_start(block + 1)
        return np.array(found, INT64)

    def stop(self, block: int) -> int:
        return self.table.layout.start + (block + 1) * self.block_bytes

    def _guessed_start(self, block: int) -> int:
        """It is wrong if a quoted cell holds that line end."""
        return line_start(self.table.source, self.stop(block - 1) - 1) if block else self.table.layout.start


@dataclass(frozen=True, eq=False)
class CsvReader:
    table: Table
    index: Array  # the first byte, line and row of each block, and then those of the end

    @property
    def shape(self) -> Shape:
        return int(self.index[-1, 2]), len(self.table.layout.columns)

    @property
    def dtype(self) -> DType:
        return self.table.dtype

    @property
    def stored_chunks(self) -> Shape:
        """Several blocks high, since whole blocks are parsed at both ends."""
        return max(1, 4 * self.shape[0] // max(1, len(self.index) - 1)), self.shape[1]

    def read(self, region: Region) -> Array:
        if not size_of(region):
            return np.empty(shape_of(region), self.dtype)
        (top, bottom), rows = region[0], self.index[:, 2]
        first, last = np.searchsorted(rows, top, "right") - 1, np.searchsorted(rows, bottom)
        (start, line, row), (stop, end_line, end_row) = self.index[[first, last]].tolist()
        values = self.table.read(start, stop, line, end_row - row, is_dense=end_line - line == end_row - row)
        return np.ascontiguousarray(values[top - row : bottom - row, slice(*region[1])])


def _index_of(table: Table) -> Array:
    survey = _Survey(table, _BLOCK_BYTES)
    count = -(-(table.source.size - table.layout.start) // _BLOCK_BYTES)
    spec = Spec.of((count, 4), INT64, as_chunks((_BLOCKS_IN_CHUNK, 4), (count, 4), INT64))
    found = evaluate([apply(Read(spec), opaque(survey))])[0][0].tolist() if count else []
    index = [(table.layout.start, table.layout.line, 0)]
    for block, (guess, *counts) in enumerate(found):
        start, line, row = index[-1]
        is_sound = guess == start and tuple(counts) != _FAILED
        stop, lines, rows = counts if is_sound else table.survey(start, survey.stop(block), line)
        index.append((stop, line + lines, row + rows))
    return np.array(index, INT64)


def from_csv(
    path: str | os.PathLike[str],
    columns: Iterable[str | int] | str | int | None = None,
    dtype: Any = None,
    *,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> Tensor:
    """A lazy 2-D tensor of a CSV file's rows. The locales check and count them now, and read them again when needed.

    Parameters
    ----------
    path : path
        UTF-8 text that every worker can open. Titles above the table, and empty rows, are skipped.
    columns : sequence of str or int, optional
        Names or positions, in the order wanted. By default all.
    dtype : dtype, optional
        By default float64, in which an empty cell is NaN.
    header : int or False, optional
        The line, from 1, that names the columns, or False if none does. Found from the file by default.
    separator, decimal : str, optional
        Between cells, and before decimals. Found from the file by default.

    Raises
    ------
    FormatError
        Naming the line and the cause, if a cell is no number or the file could be read in two ways.
    """
    pandas()
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise ArgumentError(f"separator must be one ASCII character, not {separator!r}")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r}")
    chosen = None if columns is None else [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    if chosen == []:
        raise ArgumentError("columns is empty; leave it out to read them all")
    source, wanted = Source.of(local_path(path)), FLOAT64 if dtype is None else as_dtype(dtype)
    table = Table(source, layout_of(source, chosen, header, separator, decimal), wanted)
    reader = CsvReader(table, _index_of(table))
    edges = sorted({*reader.index[::_BLOCKS_IN_CHUNK, 2].tolist(), reader.shape[0]})
    chunks = (tuple(b - a for a, b in pairwise(edges)) or (0,), (reader.shape[1],))
    return stored_tensor(reader, chunks)
