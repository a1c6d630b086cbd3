"""Works out from the top of a CSV file how it is written. What could be read in two ways is refused."""

import codecs
import re
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from locograd._errors import ArgumentError, FormatError
from locograd._io.csv.records import MISSING, number_in, records, text_of
from locograd._io.source import Source

_SEPARATORS = "\t;|, "  # on a tie the earlier wins, since a comma may be a decimal mark
_SAMPLE_BYTES = 1 << 17
_SAMPLE_ROWS = 200
_LISTED = 20
# Cells that stand for a number, though they are refused: a spreadsheet's errors, and marks between thousands.
_BAD_NUMBER = re.compile(r"#[A-Z/0]+[!?]|[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d*)?")


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    start: int  # the byte at which the data begin
    line: int  # and their line
    width: int
    columns: tuple[int, ...]
    names: tuple[str, ...]  # of all columns, if there is a header


class _Row(NamedTuple):
    line: int
    next_line: int
    start: int
    stop: int
    cells: list[str]
    numbers: set[int]  # the positions of the cells that hold one

    @property
    def filled(self) -> int:
        """Its width without empty cells at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)

    @property
    def words(self) -> set[int]:
        """The positions of the cells that could be a name or a title."""
        texts = {i for i, cell in enumerate(self.cells) if cell not in MISSING and not _BAD_NUMBER.fullmatch(cell)}
        return texts - self.numbers

    @property
    def is_comment(self) -> bool:
        """Data may begin with a hash too, as ``#N/A`` and ``#17`` do."""
        first = self.cells[0]
        return first.startswith("#") and 0 in self.words and (not self.numbers or first[1:2] in ("", " ", "#"))


def layout_of(
    source: Source, columns: Sequence[Any] | None, header: int | None, separator: str | None, decimal: str | None
) -> Layout:
    with source.opened() as file:
        top = file.read(1024)
    if b"\0" in top:
        raise source.fault("line 1 is not UTF-8 text; if it is UTF-16, a workbook or compressed, save it as UTF-8 CSV")
    start = len(codecs.BOM_UTF8) * top.startswith(codecs.BOM_UTF8)
    samples = {candidate: _sample(source, candidate, start) for candidate in separator or _SEPARATORS}
    separator = separator or _likeliest(samples)
    if not (rows := samples[separator]):
        deque(records(source, separator, start, source.size, 1), maxlen=0)  # raises if a quote is to blame
        raise source.fault("it is empty")

    wanted = [column for column in columns or () if isinstance(column, str)]
    title = _header(source, rows, header, wanted)
    if title and title.is_comment:
        title = _uncommented(title, rows, separator, is_guess=header is None)
    body = [row for row in rows if row.line > title.line] if title else _below_titles(source, rows, header, separator)
    width = title.filled if title else max(row.filled for row in body if len(row.cells) == len(body[0].cells)) or 1
    names = tuple(title.cells[:width]) if title else ()
    chosen = tuple(range(width)) if columns is None else tuple(_position(source, c, names, width) for c in columns)
    decimal = decimal or _decimal_mark(source, body, chosen, separator)
    start, line = (title.stop, title.next_line) if title else (body[0].start, body[0].line)
    return Layout(separator, decimal, start, line, width, chosen, names)


def _sample(source: Source, separator: str, start: int) -> list[_Row]:
    rows: list[_Row] = []
    with suppress(FormatError):  # it may be the wrong separator; with the right one, reading finds the fault again
        filled = (record for record in records(source, separator, start, source.size, 1) if not record.is_blank)
        for record in islice(filled, _SAMPLE_ROWS):
            cells = list(map(text_of, record.cells))
            rows.append(_Row(*record[:4], cells, {i for i, cell in enumerate(cells) if _is_number(cell)}))
            if record.stop > _SAMPLE_BYTES and len(rows) >= 10:
                break
    return rows


def _is_number(cell: str) -> bool:
    return cell.isdecimal() or number_in(cell.replace(",", "."), ".") is not None


def _likeliest(samples: dict[str, list[_Row]]) -> str:
    """The separator that sets numbers apart in most rows; for one column, one that leaves rows whole."""

    def rank(separator: str) -> tuple[int, int]:
        rows = samples[separator]
        if separator == " ":  # spaces also stand in titles, and between thousands
            return sum(len(row.numbers) == len(row.cells) > 1 for row in rows), 0
        split = sum(len(row.cells) > 1 and bool(row.numbers) for row in rows)
        if 2 * split < sum(len(row.cells) == 1 and bool(row.numbers) for row in rows):
            return -1, 0
        return split, 1 + sum(len(row.cells) > 1 for row in rows) * (not any(row.numbers for row in rows))

    return max(samples, key=rank)


def _header(source: Source, rows: list[_Row], line: int | None, wanted: list[str]) -> _Row | None:
    if line is not None:
        found = next((row for row in rows if row.line == line), None)
        if line and found is None:
            raise ArgumentError(f"header={line}, but that line of {source.path} is empty, or not near its top")
        return found
    if wanted:
        names = set(map(str.casefold, wanted))
        if naming := [row for row in rows if names <= set(map(str.casefold, row.cells))]:
            return naming[0]
    counts = Counter(position for row in rows for position in row.numbers)
    numeric = {position for position, count in counts.items() if 2 * count > max(counts.values())}
    found = None
    for row in rows:
        is_unnamed_index = not row.cells[0] and row.cells[1:] == _counting(len(row.cells) - 1)  # as pandas writes
        names_numbers = bool(row.words) and not row.numbers & numeric and (numeric - {0} or numeric) <= row.words
        follows_title = found is None or row.line > found.next_line or row.filled > found.filled
        if (names_numbers and follows_title) or (is_unnamed_index and row is rows[0]):
            found = row
        elif found or 0 in row.numbers or (row.numbers and row.numbers >= numeric):
            break
    return found


def _uncommented(title: _Row, rows: list[_Row], separator: str, *, is_guess: bool) -> _Row | None:
    """NumPy's `savetxt` writes a header as a comment. Between spaces, one of another width is a title."""
    if separator != " ":
        return title._replace(cells=[title.cells[0].removeprefix("# "), *title.cells[1:]])
    names, widths = title.cells[title.cells[0] == "#" :], [len(row.cells) for row in rows if row.line > title.line]
    if widths[:1] == [len(names)]:
        return title._replace(cells=names)
    return None if is_guess else title


def _counting(count: int) -> list[str]:
    return list(map(str, range(max(count, 1))))


def _below_titles(source: Source, rows: list[_Row], header: int | None, separator: str) -> list[_Row]:
    """The data of a file without a header."""
    first = 0
    while first + 1 < len(rows):
        row, below = rows[first], rows[first + 1]
        is_set_apart = below.line > row.next_line or row.is_comment
        is_lone_text = row.filled == 1 and bool(row.words)
        if not row.is_comment and not (is_lone_text and (is_set_apart or len(row.cells) == 1)):
            break
        if header is None and not is_set_apart and separator in ", " and len(below.cells) == 2:
            raise source.fault(
                f"line {row.line} has one cell and line {below.line} two. Pass header=False if the first is a title, "
                "or separator=';' if this is one column with decimal commas"
            )
        first += 1
    row, second = rows[first], rows[first + 1 : first + 2]
    is_count = len(row.cells) > 1 and row.cells == _counting(len(row.cells))
    if header is None and is_count and second and all("." in cell for cell in second[0].cells):
        raise source.fault(
            f"line {row.line} counts 0, 1, ... and may be a header or data; pass header={row.line} or header=False"
        )
    return rows[first:]


def _position(source: Source, column: Any, names: tuple[str, ...], width: int) -> int:
    if isinstance(column, Integral) and not isinstance(column, bool):
        if not -width <= int(column) < width:
            raise ArgumentError(f"{source.path} has {width} columns, so it has no column {column}")
        return int(column) % width
    if not isinstance(column, str):
        raise ArgumentError(f"columns are given by name or by position, not as {column!r}")
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if name.casefold() == column.strip().casefold()]
    if len(found) > 1:
        raise ArgumentError(f"{source.path} has {len(found)} columns named {column!r}; give one of positions {found}")
    if not found:
        listed = ", ".join(map(repr, names[:_LISTED])) + ", ..." * (len(names) > _LISTED)
        raise ArgumentError(f"{source.path} has no column {column!r}; it has {listed or 'no header'}")
    return found[0]


def _decimal_mark(source: Source, body: list[_Row], columns: tuple[int, ...], separator: str) -> str:
    chosen = set(columns)
    cells = [(row.line, row.cells[i]) for row in body for i in sorted(row.numbers & chosen)]
    marked = [(line, cell, mark) for line, cell in cells for mark in ".," if mark in cell]
    for _, cell, mark in marked:
        if not re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", cell):  # so it cannot be between thousands
            return mark
    usual = "," if separator == ";" else "."
    for line, cell, mark in marked:
        if mark != usual:
            raise source.fault(
                f"in {cell!r} on line {line}, {mark!r} may mark decimals or thousands. "
                f"Pass decimal={mark!r} for decimals; thousands must not be marked"
            )
    return usual if marked else "."
