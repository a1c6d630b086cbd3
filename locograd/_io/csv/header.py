"""Finds the names of a CSV file's columns and its first row of data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._io.common.source import SourceFile
from locograd._io.csv.ambiguity import check_first_row, check_is_data, range_labels
from locograd._io.csv.numbers import MARKS, MISSING, first_marks, is_number
from locograd._io.csv.records import is_comment
from locograd._io.csv.sample import Row, Sample

_LISTED = 20
EDGE_ROWS = 3  # at either end of a table, which may hold units or totals


@dataclass(frozen=True)
class Layout:
    """Where the table is in a file, and which of its columns are read."""

    separator: str
    start: int  # the byte at which the data begin
    line: int  # and their line
    width: int
    most_cells: int  # rows may end in empty cells beyond the width
    columns: tuple[int, ...]
    names: tuple[str, ...]  # of all columns, if there is a header
    unread_numbers: frozenset[int]  # columns that are not read, though they hold numbers
    unread_marks: frozenset[str]  # the decimal marks that those show

    def is_comment(self, line: str) -> bool:
        """Whether a line within the table is a comment, rather than a row with a name such as ``# 1``."""
        if not is_comment(line) or self.separator == " " or 0 in self.columns or 0 in self.unread_numbers:
            return is_comment(line)
        text = re.sub(r'"([^"]*)"', lambda quoted: quoted[1].replace(self.separator, "."), line)
        cells = [cell.strip() for cell in text.split(self.separator)]
        return len(cells) < self.width or not any(is_number(cells[column]) for column in self.columns)


def layout_of(
    source: SourceFile, columns: Sequence[Any] | None, header: int | None, separator: str | None, skip_rows: int | None
) -> Layout:
    sample = Sample(source, separator, (header or 0) + (skip_rows or 0) + 3)
    if header is None:
        title = _header(sample, [column.strip().casefold() for column in columns or () if isinstance(column, str)])
    elif (title := sample.names_on(header) if header else None) is None and header:
        raise ArgumentError(f"header={header}, but that line of {source.path} is empty, or it has fewer lines")

    names = title.cells[: title.filled] if title else []
    has_row_names = title is not None and len(title.cells) == len(names) == sample.length - 1 == sample.width - 1
    names = [""] * has_row_names + names
    width = len(names) or sample.width
    own = range(has_row_names, width)
    chosen = tuple(own) if columns is None else tuple(_position(source, column, names, own) for column in columns)
    line = (title.next_line if title else _first_row(sample)) + (skip_rows or 0)
    if header is None and title is None and not skip_rows:
        check_is_data(sample, sample.below(line - 1))
    rows = sample.below(line - 1)
    unread = frozenset(sample.numeric.difference(chosen, *(row.words for row in rows[EDGE_ROWS:-EDGE_ROWS])))
    if skip_rows is None and rows:
        check_first_row(sample, rows[0], line, unread)
    firsts = first_marks([row.cells[i] for row in rows for i in unread & row.numbers])
    marks = frozenset(mark for (mark, is_sure), first in zip(MARKS, firsts, strict=True) if is_sure and first >= 0)
    start, most_cells = sum(map(len, sample.raw[: line - 1])), max(width + 1, sample.most_cells(sample.separator))
    return Layout(sample.separator, start, line, width, most_cells, chosen, tuple(names), unread, marks)


def _header(sample: Sample, wanted: list[str]) -> Row | None:
    data = next((row for row in sample.rows if _is_data(sample, row, is_below_names=False)), sample.rows[-1])
    for row in sample.rows if wanted else ():
        if set(wanted) <= set(map(str.casefold, row.cells)) and (row.line <= data.line or not row.numbers):
            return sample.names_on(row.line)
    found: Row | None = None
    for previous, row in pairwise([sample.rows[0], *sample.rows]):
        is_first = found is None or sample.is_set_apart(previous) or not previous.filled
        if _names_columns(sample, row) and (is_first or (found and row.filled > found.filled)):
            found = row
        elif (row.filled and not row.words) or _is_data(sample, row, is_below_names=found is not None):
            break
    if found is None:
        comment = sample.names_on(line := _first_row(sample) - 1)
        is_header = comment and is_comment(sample.lines[line - 1]) and not comment.numbers
        return comment if comment and is_header and comment.filled == sample.width else None
    if sample.length == 1 and (rows := sample.below(found.line)) and rows[0].line > found.next_line:
        raise sample.header_error(found.line, "has text above a blank line, which in one column is a missing value")
    return sample.names_on(found.line)


def _names_columns(sample: Sample, row: Row) -> bool:
    if row.cells[0] == "" and row.cells[1:] == range_labels(len(row.cells) - 1):  # as pandas writes, with an index
        return row is sample.rows[0]
    if row.numbers & sample.numeric or not row.words or any(cell in MISSING for cell in row.cells[1:] if cell):
        return False
    below = sample.below(row.line)[:1]
    if row.filled >= sample.width:
        return bool(row.words & sample.numeric and below) or not sample.numeric
    is_title = row.cells[0].startswith("#") or sample.is_set_apart(row)
    if is_title or len(row.cells) != sample.length - 1 or not below or not below[0].numbers:
        return False
    # R leaves the column of row names unnamed. It quotes them, unless told not to.
    text = sample.lines[below[0].line - 1]
    if (text[0] == '"' and text.count('"') < 2 * sample.length) or (0 in below[0].words and len(row.cells) > 1):
        return True
    otherwise = "header=False if it is a title, or separator=';' for one column with decimal commas"
    raise sample.header_error(row.line, f"has one cell fewer than line {below[0].line}", otherwise)


def _is_data(sample: Sample, row: Row, *, is_below_names: bool) -> bool:
    """Whether the row is data, rather than a title with a number in it, such as ``Rows:,20``."""
    if not row.numbers or 0 not in row.words:
        return bool(row.numbers)
    return (
        row.filled >= sample.width
        and not row.words & sample.numeric
        and (is_below_names or not sample.is_set_apart(row))
    )


def _first_row(sample: Sample) -> int:
    """The line on which the data of a file without a header begin."""
    line = 1
    for row in sample.rows:
        is_lone_text = row.filled == 1 and bool(row.words) and sample.is_set_apart(row)
        is_short_text = len(row.cells) < sample.length and bool(row.words) and not row.numbers
        if not (is_lone_text or is_short_text or (line > 1 and not row.filled)):
            break
        line = row.next_line
    comments = [number for number, text in enumerate(sample.lines[: row.line], 1) if is_comment(text)]
    return row.line if line > 1 or comments or sample.length > 1 else 1


def _position(source: SourceFile, column: Any, names: list[str], own: range) -> int:
    if isinstance(column, Integral) and not isinstance(column, bool):
        if not -len(own) <= int(column) < len(own):
            raise ArgumentError(f"{source.path} has {len(own)} columns, so it has no column {column}")
        return own[int(column)]
    if not isinstance(column, str):
        raise ArgumentError(f"columns are given by name or by position, not as {column!r}")
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if name.casefold() == column.strip().casefold()]
    if len(found) > 1:
        positions = [i - own.start for i in found]
        raise ArgumentError(f"{source.path} has {len(found)} columns named {column!r}; give one of {positions}")
    if not found:
        listed = ", ".join(map(repr, names[own.start : _LISTED])) + ", ..." * (len(names) > _LISTED)
        raise ArgumentError(f"{source.path} has no column {column!r}; it has {listed or 'no header'}")
    return found[0]
