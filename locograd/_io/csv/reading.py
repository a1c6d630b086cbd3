"""`from_csv`: splits a file into blocks of whole rows, which the locales first validate and count, and later read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, as_chunks, region_shape, region_size
from locograd._base.dtypes import FLOAT64, INT64, DType, as_dtype
from locograd._base.errors import ArgumentError, FormatError
from locograd._graph import Spec, apply
from locograd._io.common.source import SourceFile, local_path
from locograd._io.common.tensors import stored_tensor
from locograd._io.csv.header import EDGE_ROWS, layout_of
from locograd._io.csv.lines import data_end, next_line
from locograd._io.csv.numbers import MARKS
from locograd._io.csv.records import duckdb
from locograd._io.csv.table import Survey, Table
from locograd._ops.sources import object_input
from locograd._ops.storage import Read
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_BLOCK_BYTES = 1 << 20  # a loader's shuffled order depends on this
_BLOCKS_IN_CHUNK = 8
_FAILED = [-1] * (3 + len(MARKS))


@dataclass(frozen=True)
class _Surveys:
    """Lets the locales validate the blocks, by posing as an array. Row i is block i's first byte and `Survey`."""

    table: Table
    block_bytes: int

    def read(self, region: Region) -> Array:
        found, start = [], self._guessed_start(region[0][0])
        for block in range(*region[0]):
            try:
                stop, lines, rows, marks = self.table.survey(start, self.stop(block), 1)
                found.append((start, stop, lines, rows, *marks))
                start = stop
            except FormatError:  # raised again on the client, which knows the line, unless the guess was wrong
                found.append((start, *_FAILED))
                start = self._guessed_start(block + 1)
        return np.array(found, INT64)

    def stop(self, block: int) -> int:
        return self.table.layout.start + (block + 1) * self.block_bytes

    def _guessed_start(self, block: int) -> int:
        """The first line start in a block. It is no start of a row if a quoted cell spans that line end."""
        return next_line(self.table.source, self.stop(block - 1) - 1) if block else self.table.layout.start


@dataclass(frozen=True, eq=False)
class CsvReader:
    """Reads regions of the table, by parsing the blocks that hold their rows."""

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
        if not region_size(region):
            return np.empty(region_shape(region), self.dtype)
        (top, bottom), rows = region[0], self.index[:, 2]
        first, last = np.searchsorted(rows, top, "right") - 1, np.searchsorted(rows, bottom)
        edges = sorted(set(self.index[first : last + 1, 0].tolist()))
        starts = range(0, len(edges) - 1, _BLOCKS_IN_CHUNK)
        values = np.concatenate([self.table.read(edges[i : i + _BLOCKS_IN_CHUNK + 1]) for i in starts])
        return np.ascontiguousarray(values[top - rows[first] : bottom - rows[first], slice(*region[1])])


def _survey(table: Table) -> tuple[Array, dict[tuple[str, bool], int]]:
    """A reader's index, and the first line of each of `MARKS` that the file has."""
    surveys = _Surveys(table, _BLOCK_BYTES)
    shape = (-(-(table.source.size - table.layout.start) // _BLOCK_BYTES), 1 + len(_FAILED))
    spec = Spec.of(shape, INT64, as_chunks((_BLOCKS_IN_CHUNK, shape[1]), shape, INT64))
    found = evaluate([apply(Read(spec), object_input(surveys))])[0][0].tolist() if shape[0] else []
    index, marks = [(table.layout.start, table.layout.line, 0)], dict[tuple[str, bool], int]()
    for block, (guess, stop, lines, rows, *firsts) in enumerate(found):
        start, line, row = index[-1]
        is_sound = guess == start and stop >= 0
        survey = Survey(stop, lines, rows, firsts) if is_sound else table.survey(start, surveys.stop(block), line)
        index.append((survey.stop, line + survey.lines, row + survey.rows))
        marks = {mark: line + first for mark, first in zip(MARKS, survey.marks, strict=True) if first >= 0} | marks
    return np.array(index, INT64), marks


def _check_decimal_marks(table: Table, marks: dict[tuple[str, bool], int], decimal: str | None) -> None:
    """The whole file must agree on one mark, and leave no doubt that it does not stand between thousands."""
    sure = sorted((line, mark) for (mark, is_sure), line in marks.items() if is_sure)
    taken = decimal or (sure[0][1] if sure else None)
    hints = {taken} if taken else {"," if table.layout.separator == ";" else ".", *table.layout.unread_marks}
    for other in sorted("." if hint == "," else "," for hint in hints):
        if not (line := marks.get((other, False))):
            continue
        if taken:
            reason = "decimal= says" if decimal else f"line {sure[0][0]} shows"
            cause = f"but {reason} that the decimal mark is {taken!r}, and thousands must not be marked"
        else:
            cause = f"which may mark decimals or thousands. Pass decimal={other!r} if decimals; else remove the marks"
        raise table.source.fault(f"line {line} has a number with {other!r}, {cause}")


def from_csv(
    path: str | os.PathLike[str],
    columns: Iterable[str | int] | str | int | None = None,
    dtype: Any = None,
    *,
    header: int | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
) -> Tensor:
    """Open a CSV file as a lazy 2-D tensor.

    The locales check and count the rows now, and parse them again whenever they are needed.

    Parameters
    ----------
    path : str or path
        UTF-8 text that every worker can open. Titles above the table are skipped.
    columns : sequence of str or int, optional
        Names or positions, in the order wanted. By default all.
    dtype : dtype, optional
        By default float64, in which an empty cell is NaN.
    header : int or False, optional
        The line, from 1, that names the columns, or False if none does. Found from the file by default.
    separator, decimal : str, optional
        Between cells, and before decimals. Found from the file by default.
    skip_rows, skip_footer : int, optional
        Lines to leave out below the header, and at the end. By default none, and a first or last row that looks
        like units or a total is refused.

    Raises
    ------
    FormatError
        Naming the line and the cause, if a cell is no number or the file could be read in two ways.
    """
    duckdb()
    for name, count in {"header": header, "skip_rows": skip_rows, "skip_footer": skip_footer}.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 0):
            raise ArgumentError(f"{name} must be a whole number of lines, not {count!r}")
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n'):
        raise ArgumentError(f"separator must be one ASCII character, not {separator!r}")
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r}")
    chosen = None if columns is None else [columns] if isinstance(columns, str | int | np.integer) else list(columns)
    if chosen == []:
        raise ArgumentError("columns is empty; leave it out to read them all")
    source, wanted = SourceFile.of(local_path(path)), FLOAT64 if dtype is None else as_dtype(dtype)
    layout = layout_of(source, chosen, header, separator, skip_rows)
    table = Table(source, layout, data_end(source, layout.start, skip_footer or 0, layout.is_comment), wanted)
    index, marks = _survey(table)
    _check_decimal_marks(table, marks, decimal)
    if skip_footer is None and index[-1, 2] > 1:
        block = np.searchsorted(index[:, 2], max(0, index[-1, 2] - EDGE_ROWS - 1), "right") - 1
        table.check_last_rows(*index[block, :2].tolist())
    reader = CsvReader(table, index)
    edges = sorted({*reader.index[::_BLOCKS_IN_CHUNK, 2].tolist(), reader.shape[0]})
    chunks = (tuple(b - a for a, b in pairwise(edges)) or (0,), (reader.shape[1],))
    return stored_tensor(reader, chunks)
