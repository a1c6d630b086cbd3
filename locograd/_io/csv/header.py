"""Finds the names of a CSV file's columns and its first row of data. What could be read in two ways is refused."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from numbers import Integral
from typing import Any

from locograd._dtypes import FLOAT64
from locograd._errors import ArgumentError
from locograd._io.csv import lines
from locograd._io.csv.numbers import MARKS, MISSING, first_marks, is_number, is_word, values_of
from locograd._io.csv.records import is_comment, lines_of, sniff_separator, split
from locograd._io.source import Source

MOST_COLUMNS = 100_000
_TOP_BYTES, _TOP_LINES, _TOP_COMMENTS = 1 << 17, 200, 2000
_LISTED = 20
_LONG_RUN = 8  # so many numbers are in order by chance once in 20,000 times
EDGE_ROWS = 3  # at either end of a table, which may hold units or totals


@dataclass(frozen=True)
class Layout:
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
        """In the table, a row may begin with a name such as ``# 1``."""
        if not is_comment(line) or self.separator == " " or 0 in self.columns or 0 in self.unread_numbers:
            return is_comment(line)
        text = re.sub(r'"([^"]*)"', lambda quoted: quoted[1].replace(self.separator, "."), line)
        cells = [cell.strip() for cell in text.split(self.separator)]
        return len(cells) < self.width or not any(is_number(cells[column]) for column in self.columns)


class _Row:
    def __init__(self, line: int, cells: Sequence[str]) -> None:
        self.line, self.next_line = line, line + 1 + "".join(cells).count("\n")
        self.cells = [cell.strip() for cell in cells]
        self.numbers = {i for i, cell in enumerate(self.cells) if is_number(cell)}
        self.words = {i for i, cell in enumerate(self.cells) if i not in self.numbers and is_word(cell)}
        self.filled = max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)


class _Top:
    """The first lines of a file, and the rows in them that are not blank."""

    def __init__(self, source: Source, separator: str | None, least_lines: int) -> None:
        self.source, self.raw = source, lines.raw_lines(lines.read(source, 0, lines.next_line(source, _TOP_BYTES)))
        while len(self.raw) < least_lines and (start := sum(map(len, self.raw))) < source.size:
            self.raw += lines.raw_lines(lines.read(source, start, lines.next_line(source, start + _TOP_BYTES)))
        comments = sum(1 for _ in takewhile(lambda line: line.startswith(b"#"), self.raw[:_TOP_COMMENTS]))
        del self.raw[max(least_lines, comments) + _TOP_LINES :]
        self.lines = lines_of(b"".join(self.raw))
        if any("\0" in line for line in self.lines):
            raise source.fault("it is not UTF-8 text; if it is UTF-16, a workbook or compressed, save it as UTF-8 CSV")
        if max(map(self.most_cells, separator or ",;\t| ")) > MOST_COLUMNS + 1:
            raise source.fault(f"it has more than the limit of {MOST_COLUMNS:,} columns")
        if self.lines and (stated := re.match(r'"?sep=([ -!#-~\t])', self.lines[0])):
            separator, self.lines[0] = separator or stated[1], "#"
        self.separator = separator or sniff_separator(self.lines) or self._blank_separator()
        records = split(self.lines, self.separator, self.most_cells(self.separator))
        self.rows = [_Row(line + 1, cells) for line, cells, fault in records if cells and not fault]
        if not any(row.filled for row in self.rows):
            faults = [f"line {line + 1} {fault}" for line, _, fault in records if fault]
            is_whole = sum(map(len, self.raw)) == source.size
            empty = "it is empty" if is_whole else f"its first {len(self.raw)} lines hold no values; pass skip_rows="
            raise source.fault(faults[0] if faults else empty)
        full = [row for row in self.rows if row.numbers] or self.rows
        self.length = Counter(len(row.cells) for row in reversed(full[: _TOP_LINES // 2])).most_common(1)[0][0]
        self.width = max(row.filled for row in full if len(row.cells) == self.length) or self.length
        counts = Counter(position for row in self.rows for position in row.numbers)
        most = max(counts.values(), default=0)
        self.numeric = {position for position, count in counts.items() if 2 * count >= most}

    def most_cells(self, separator: str) -> int:
        """Counted generously, since a quoted cell may join lines."""
        counts = [len(line.split()) if separator == " " else line.count(separator) + 1 for line in self.lines]
        quoted = [count for count, line in zip(counts, self.lines, strict=True) if line.count('"') % 2]
        return max([*counts, *map(sum, pairwise(quoted)), min(sum(quoted), 1000), 1])

    def _blank_separator(self) -> str:
        """DuckDB does not try spaces. One column gets a separator that leaves its rows whole."""
        rows = [line.split() for line in self.lines if not is_comment(line)]
        spaced = sum(len(row) > 1 and any(map(is_number, row)) for row in rows)
        if spaced > sum(len(row) == 1 and is_number(row[0]) for row in rows):
            return " "
        return "," if any("," in cell for row in rows for cell in row) else "\t"

    def names_on(self, line: int) -> _Row | None:
        """NumPy's `savetxt` writes a header as a comment."""
        if text := "".join(self.lines[line - 1 : line]).strip():
            if text[0] != "#":
                return next((row for row in self.rows if row.line == line), None)
            if text := text.lstrip("# "):
                return _Row(line, split([text], self.separator, self.most_cells(self.separator))[0].cells)
        return None

    def below(self, line: int) -> list[_Row]:
        return [row for row in self.rows if row.line > line]

    def is_set_apart(self, row: _Row) -> bool:
        """Whether a line without cells follows it."""
        return not any(other.line == row.next_line and other.filled for other in self.rows)

    def either(self, line: int, cause: str, otherwise: str = "header=False") -> Exception:
        return self.source.fault(f"line {line} {cause}. Pass header={line} if it names the columns, or {otherwise}")


def layout_of(
    source: Source, columns: Sequence[Any] | None, header: int | None, separator: str | None, skip_rows: int | None
) -> Layout:
    top = _Top(source, separator, (header or 0) + (skip_rows or 0) + 3)
    if header is None:
        title = _header(top, [column.strip().casefold() for column in columns or () if isinstance(column, str)])
    elif (title := top.names_on(header) if header else None) is None and header:
        raise ArgumentError(f"header={header}, but that line of {source.path} is empty, or it has fewer lines")

    names = title.cells[: title.filled] if title else []
    has_row_names = title is not None and len(title.cells) == len(names) == top.length - 1 == top.width - 1
    names = [""] * has_row_names + names
    width = len(names) or top.width
    own = range(has_row_names, width)
    chosen = tuple(own) if columns is None else tuple(_position(source, column, names, own) for column in columns)
    line = (title.next_line if title else _first_row(top)) + (skip_rows or 0)
    if header is None and title is None and not skip_rows:
        _check_is_data(top, top.below(line - 1))
    rows = top.below(line - 1)
    unread = frozenset(top.numeric.difference(chosen, *(row.words for row in rows[EDGE_ROWS:-EDGE_ROWS])))
    if skip_rows is None and rows:
        _check_first_row(top, rows[0], line, unread)
    firsts = first_marks([row.cells[i] for row in rows for i in unread & row.numbers])
    marks = frozenset(mark for (mark, is_sure), first in zip(MARKS, firsts, strict=True) if is_sure and first >= 0)
    start, most_cells = sum(map(len, top.raw[: line - 1])), max(width + 1, top.most_cells(top.separator))
    return Layout(top.separator, start, line, width, most_cells, chosen, tuple(names), unread, marks)


def _check_first_row(top: _Top, row: _Row, start: int, unread: frozenset[int]) -> None:
    if text := [row.cells[i] for i in sorted(unread & row.words)]:
        cause, count = f"line {row.line} has {text[0][:50]!r} in a column of numbers, so it may hold units", 1
    elif top.length == 1 and start == 1 < row.line:
        cause, count = "line 1 is blank, which in one column is a missing value", row.line - 1
    else:
        return
    raise top.source.fault(f"{cause}. Pass skip_rows={count} to leave it out, or skip_rows=0 if it is data")


def _header(top: _Top, wanted: list[str]) -> _Row | None:
    data = next((row for row in top.rows if _is_data(top, row, is_below_names=False)), top.rows[-1])
    for row in top.rows if wanted else ():
        if set(wanted) <= set(map(str.casefold, row.cells)) and (row.line <= data.line or not row.numbers):
            return top.names_on(row.line)
    found: _Row | None = None
    for previous, row in pairwise([top.rows[0], *top.rows]):
        is_first = found is None or top.is_set_apart(previous) or not previous.filled
        if _names_columns(top, row) and (is_first or (found and row.filled > found.filled)):
            found = row
        elif (row.filled and not row.words) or _is_data(top, row, is_below_names=found is not None):
            break
    if found is None:
        comment = top.names_on(line := _first_row(top) - 1) if top.rows else None
        is_header = comment and is_comment(top.lines[line - 1]) and not comment.numbers
        return comment if comment and is_header and comment.filled == top.width else None
    if top.length == 1 and (rows := top.below(found.line)) and rows[0].line > found.next_line:
        raise top.either(found.line, "has text above a blank line, which in one column is a missing value")
    return top.names_on(found.line)


def _names_columns(top: _Top, row: _Row) -> bool:
    if row.cells[0] == "" and row.cells[1:] == _counting(len(row.cells) - 1):  # as pandas writes, with an index
        return row is top.rows[0]
    if row.numbers & top.numeric or not row.words or any(cell in MISSING for cell in row.cells[1:] if cell):
        return False
    below = top.below(row.line)[:1]
    if row.filled >= top.width:
        return bool(row.words & top.numeric and below) or not top.numeric
    is_title = row.cells[0].startswith("#") or top.is_set_apart(row)
    if is_title or len(row.cells) != top.length - 1 or not below or not below[0].numbers:
        return False
    # R leaves the column of row names unnamed. It quotes them, unless told not to.
    text = top.lines[below[0].line - 1]
    if (text[0] == '"' and text.count('"') < 2 * top.length) or (0 in below[0].words and len(row.cells) > 1):
        return True
    otherwise = "header=False if it is a title, or separator=';' for one column with decimal commas"
    raise top.either(row.line, f"has one cell fewer than line {below[0].line}", otherwise)


def _is_data(top: _Top, row: _Row, *, is_below_names: bool) -> bool:
    """Rather than a title with a number in it, such as ``Rows:,20``."""
    if not row.numbers or 0 not in row.words:
        return bool(row.numbers)
    return row.filled >= top.width and not row.words & top.numeric and (is_below_names or not top.is_set_apart(row))


def _first_row(top: _Top) -> int:
    """The line on which the data of a file without a header begin."""
    line = 1
    for row in top.rows:
        is_lone_text = row.filled == 1 and bool(row.words) and top.is_set_apart(row)
        is_short_text = len(row.cells) < top.length and bool(row.words) and not row.numbers
        if not (is_lone_text or is_short_text or (line > 1 and not row.filled)):
            break
        line = row.next_line
    comments = [number for number, text in enumerate(top.lines[: row.line], 1) if is_comment(text)]
    return row.line if line > 1 or comments or top.length > 1 else 1


def _check_is_data(top: _Top, rows: list[_Row]) -> None:
    """Columns are often named by positions, years or wavelengths."""
    first, rest = rows[0], [row for row in rows[1:] if row.numbers]
    cells = [first.cells[i] for i in sorted(first.numbers)]
    if not cells or not rest:
        return
    under = [row.cells[i] for row in rest for i in first.numbers & row.numbers]
    is_whole, is_ordered = all(cell.isdecimal() and len(cell) < 9 for cell in cells), _is_ordered(first)
    is_years = all(map(_is_year, cells)) and (is_ordered or not any(map(_is_year, under)))
    is_above_decimals = is_whole and len(under) > 5 and not any(map(str.isdecimal, under))
    is_unlikely = len(cells) >= _LONG_RUN or (len(cells) > 2 and cells == _counting(len(cells) + 1)[1:])
    is_scale = is_ordered and (is_above_decimals or (is_unlikely and not _is_ordered(rest[0])))
    is_counting = cells == _counting(len(cells)) and (len(cells) > 1 or len(first.cells) == 1)
    is_above_index = first.cells[0] == "" and [row.cells[0] for row in rest] == _counting(len(rest))
    if is_counting or is_years or is_scale or is_above_index:
        raise top.either(first.line, f"holds {', '.join(cells[:3])}, and may be a header or data")


def _is_ordered(row: _Row) -> bool:
    numbers = values_of([row.cells[i] for i in sorted(row.numbers)], FLOAT64).tolist()
    return len(numbers) > 1 and sorted(set(numbers)) in (numbers, numbers[::-1])


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1500 <= int(cell) <= 2300


def _counting(count: int) -> list[str]:
    return list(map(str, range(max(count, 1))))


def _position(source: Source, column: Any, names: list[str], own: range) -> int:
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
