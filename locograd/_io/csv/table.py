"""Validates and parses the rows in a range of bytes of a CSV file."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import DType
from locograd._base.errors import FormatError
from locograd._io.common.source import SourceFile
from locograd._io.csv import lines
from locograd._io.csv.header import EDGE_ROWS, Layout
from locograd._io.csv.numbers import MARKS, cast_if_fits, fault_in, first_marks, first_sure_row, is_word, values_of
from locograd._io.csv.records import Record, lines_of, parse_floats, split

_TOTAL = re.compile(r"((grand|sub)\W?)?(totals?|totale|totaal|sum|summe|gesamt)\W*", re.IGNORECASE)
_SUMMARY = re.compile(r"(mean|average|all)\W*|(grand )?total .*", re.IGNORECASE)  # which may name a category too


class Survey(NamedTuple):
    """What validating one block of the file found."""

    stop: int  # the byte after its last record
    lines: int
    rows: int
    marks: list[int]  # for each of `MARKS`, an early line that has it, counted from 0, or -1


@dataclass(frozen=True)
class Table:
    """The data rows of a file. Each block is validated once, by `survey`, and then read as often as needed."""

    source: SourceFile
    layout: Layout
    end: int  # the byte after the last row
    dtype: DType

    def survey(self, start: int, stop: int, line: int) -> Survey:
        """Checks the records from `start`, which is on `line`, up to about the byte `stop`."""
        if start >= min(stop, self.end):
            return Survey(start, 0, 0, [-1] * len(MARKS))
        stop = min(lines.next_line(self.source, stop - 1), self.end)
        if (quick := self._quick_survey(start, stop)) is not None:
            return quick
        count, rows = self._rows(start, stop)
        while rows and rows[-1].fault and not rows[-1].cells and stop < self.end:
            if (further := lines.quote_end(self.source, stop)) is None or further - start > 2 * lines.LONGEST_ROW:
                break
            count, rows = self._rows(start, stop := min(further, self.end))
        cells = self._checked_cells(rows, line, is_last=stop == self.end)
        marks = [rows[i // len(self.layout.columns)].line if i >= 0 else -1 for i in first_marks(cells)]
        return Survey(stop, count, len(rows), marks)

    def read(self, edges: list[int]) -> Array:
        """The rows of the surveyed blocks between these bytes."""
        start, stop = edges[0], edges[-1]
        wide = self._floats(self.source.read(start, stop))[0]
        if wide is not None and (values := cast_if_fits(wide, self.dtype)) is not None:
            return values
        if len(edges) > 2:  # a block at a time, since cells as text take ten times the memory of their values
            return np.concatenate([self.read([a, b]) for a, b in pairwise(edges)])
        cells = self._cells(self._rows(start, stop)[1])
        return values_of(cells, self.dtype).reshape(-1, len(self.layout.columns))

    def check_last_rows(self, start: int, line: int) -> None:
        """Refuses what spreadsheets put below a table, if it could be data too."""
        rows = self._rows(start, self.end)[1]
        filled = [i for i, row in enumerate(rows) if any(map(str.strip, row.cells))]
        if (empty := len(rows) - 1 - max(filled, default=-1)) > 1 and self.layout.width > 1:
            raise self.source.fault(
                f"line {line + rows[-empty].line} and the rows below it have only empty cells. "
                f"Pass skip_footer={empty} to leave them out, or skip_footer=0 if they are rows of missing values"
            )
        last = filled[1:][-EDGE_ROWS:] or filled
        for i in last:
            for column, cell in enumerate(map(str.strip, rows[i].cells[: self.layout.width])):
                is_odd = column in self.layout.unread_numbers and is_word(cell)
                if not (is_odd or _TOTAL.fullmatch(cell) or _SUMMARY.fullmatch(cell)):
                    continue
                above = {row.cells[column].strip() for row in rows[1 : last[0]]}
                if _TOTAL.fullmatch(cell) or not (any(map(is_word, above)) if is_odd else cell in above):
                    raise self.source.fault(
                        f"line {line + rows[i].line} has {cell[:50]!r}, so it may sum up the rows above. "
                        f"Pass skip_footer={len(rows) - i} to leave it out, or skip_footer=0 if it is data"
                    )

    def _floats(self, content: bytes) -> tuple[Array | None, str]:
        """The values of plain rows, and their decimal mark."""
        layout = self.layout
        for mark in ".," if layout.separator != "," and b"," in content else ".":
            if (wide := parse_floats(content, layout.separator, mark, layout.width, layout.columns)) is not None:
                return wide, mark
        return None, ""

    def _quick_survey(self, start: int, stop: int) -> Survey | None:
        """`survey` by DuckDB's fast path. None if an error or a doubtful decimal mark needs the cells' text."""
        wide, mark = self._floats(content := self.source.read(start, stop))
        if wide is None or cast_if_fits(wide, self.dtype) is None or content.count(b'"') % 2:
            return None
        if (row := first_sure_row(wide)) < 0 and mark.encode() in content:
            return None
        return Survey(stop, len(wide), len(wide), [row if used == mark else -1 for used, _ in MARKS])

    def _rows(self, start: int, stop: int) -> tuple[int, list[Record]]:
        """The number of lines, and the records. In one column, a blank line is an empty cell."""
        text, layout = lines_of(self.source.read(start, stop)), self.layout
        records = split(text, layout.separator, layout.most_cells, layout.is_comment)
        empty = layout.separator * (layout.width - 1)  # which is blank too if spaces separate
        rows = [row for row in records if row.cells or row.fault or layout.width == 1 or text[row.line] == empty]
        return len(text), [row if row.cells or row.fault else Record(row.line, ("",) * layout.width) for row in rows]

    def _cells(self, rows: list[Record]) -> list[str]:
        columns = self.layout.columns
        return [row.cells[column].strip() for row in rows for column in columns]

    def _checked_cells(self, rows: list[Record], line: int, *, is_last: bool) -> list[str]:
        def fault(row: Record, cause: str) -> FormatError:
            if line + row.line == self.layout.line:
                cause += f". If this line is no data, pass header={layout.line} (the line of the names) or skip_rows=1"
            elif is_last and row in rows[-10:]:
                cause += f". If the data end above it, pass skip_footer={len(rows) - rows.index(row)}"
            return self.source.fault(f"line {line + row.line}{cause}")

        layout = self.layout
        for row in rows:
            count = len(row.cells)
            if row.fault:
                raise self.source.fault(f"line {line + row.line} {row.fault}")
            if count != layout.width and (count < layout.width or any(map(str.strip, row.cells[layout.width :]))):
                table = f"the table has {layout.width} columns, separated by {layout.separator!r} (see separator=)"
                raise fault(row, f" has {count} cells, but {table}")
        cells = self._cells(rows)
        try:
            values_of(cells, self.dtype)
        except ValueError:
            for row in rows:
                for column in layout.columns:
                    if cause := fault_in(row.cells[column].strip(), self.dtype):
                        name = layout.names[column] if layout.names else ""
                        raise fault(row, f", column {name or column!r}: {cause}") from None
            raise
        return cells
