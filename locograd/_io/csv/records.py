"""The records of a CSV file, with where each lies, and the numbers in their cells."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import NamedTuple

from locograd._io.source import Source

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"})
_WORDS = {"true": "1", "false": "0"}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|inf|infinity|nan)")


class Record(NamedTuple):
    line: int  # its first
    next_line: int
    start: int
    stop: int
    cells: list[str]  # one character for each byte; see `text_of`
    is_blank: bool


def records(source: Source, separator: str, start: int, stop: int, line: int) -> Iterator[Record]:
    """Those that begin before the byte `stop`. The first begins at the byte `start`, on `line`."""
    position, content = start, ""

    def lines(text: io.TextIOWrapper) -> Iterator[str]:
        nonlocal position, content
        for content in text:
            position += len(content)
            yield content.strip() if separator == " " else content

    with _text(source, start) as text:
        reader, first = csv.reader(lines(text), delimiter=separator, skipinitialspace=True, strict=True), line
        try:
            while start < stop and (cells := next(reader, None)) is not None:
                # A lone "" is how writers mark a missing value in a file of one column.
                is_blank = not any(map(str.strip, cells)) and content.strip() != '""'
                yield Record(line, first + reader.line_num, start, position, cells, is_blank)
                start, line = position, first + reader.line_num
        except csv.Error as error:
            raise source.fault(f"line {line} has a quote that does not close at the end of a cell ({error})") from None


def line_start(source: Source, position: int) -> int:
    """Of the first line that begins after the byte `position`."""
    with _text(source, position) as text:
        return position + len(text.readline())


@contextmanager
def _text(source: Source, start: int) -> Iterator[io.TextIOWrapper]:
    """One character for each byte, and line ends as they are, so that lengths are in bytes."""
    with source.opened() as file, io.TextIOWrapper(file, "latin-1", newline="") as text:
        file.seek(start)
        yield text


def text_of(cell: str) -> str:
    return cell.encode("latin-1").decode(errors="replace").strip()


def number_in(text: str, decimal: str) -> Decimal | None:
    """Exactly, so that a long integer keeps its digits."""
    if decimal == "," and "." in text:
        return None
    plain = text.lower().replace(decimal, ".").replace("\N{MINUS SIGN}", "-")
    plain = _WORDS.get(plain, plain)
    return Decimal(plain) if _NUMBER.fullmatch(plain) else None
