"""Finds the byte offsets at which the lines of a CSV file begin and end."""

import re
from collections.abc import Callable

from locograd._io.common.source import SourceFile
from locograd._io.csv.records import lines_of

LONGEST_ROW = 8 << 20
_LINE_END = re.compile(rb"\r+\n|\r+(?=[^\r\n])|\n")
_LINE = re.compile(rb"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+")
_STEP = 1 << 16


def next_line(source: SourceFile, position: int) -> int:
    """The start of the first line that begins after the byte `position`, or the file's end."""
    for length in (_STEP, LONGEST_ROW):
        if found := _LINE_END.search(source.read(position, position + length)):
            return position + found.end()
        if position + length >= source.size:
            return source.size
    raise source.fault(f"the line at byte {position} is longer than the limit of {LONGEST_ROW >> 20} MiB")


def raw_lines(content: bytes) -> list[bytes]:
    """The lines of `content`, with their line ends."""
    return _LINE.findall(content)


def quote_end(source: SourceFile, position: int) -> int | None:
    """The end of the line that closes a quote which is open at the line start `position`."""
    quotes = 0
    for line in _LINE.finditer(source.read(position, position + LONGEST_ROW)):
        if (quotes := quotes + line[0].count(b'"')) % 2:
            return next_line(source, position + line.start())
    return None


def data_end(source: SourceFile, start: int, footer: int, is_comment: Callable[[str], bool]) -> int:
    """The byte after the last row: before `footer` lines, and before blank lines and comments at the end."""
    stop = source.size
    while stop > start:
        first = max(start, stop - _STEP)
        if first > start and (first := next_line(source, first - 1)) >= stop:
            first = max(start, stop - LONGEST_ROW)
        for line in reversed(raw_lines(source.read(first, stop))):
            text = "".join(lines_of(line))
            if text.strip(" ") and not is_comment(text) and (footer := footer - 1) < 0:
                return stop
            stop -= len(line)
    return start
