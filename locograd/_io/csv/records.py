"""Splits CSV text into records. DuckDB chooses the separator and parses; this adds the line of each record."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.extras import require
from locograd._io.csv.numbers import MISSING

# DuckDB drops blank lines and a quoted cell that never closes. Markers in their place keep lines countable.
_BLANK, _COMMENT, _END, _NO_CELL = "\x01", "\x02", "\x03", "\x04"
_COMMENT_LINE = re.compile(r'#(?![^ #])[^"]*("[^"]*"[^"]*)*')  # "#N/A" and "#17" are data
_DECIMAL_COMMA = re.compile(r"\d,\d+[;\t|]|[;\t|]-?\d+,\d")
_SPACES = re.compile(r"[ \t]+")
OPEN_QUOTE = "has a quote that does not close at the end of a cell"


class Record(NamedTuple):
    """One CSV record, which spans several lines if a quoted cell does."""

    line: int  # its first, counted from 0 in the text
    cells: tuple[str, ...]  # none for a blank line
    fault: str = ""


def duckdb() -> Any:
    return require("duckdb", "csv", "from_csv")


def lines_of(content: bytes) -> list[str]:
    """Decodes UTF-8 into lines. Other bytes become U+FFFD, which can affect only names and text, never digits."""
    text = content.decode("utf-8-sig", errors="replace")
    lines = (re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text).split("\n")
    return lines if lines[-1] else lines[:-1]


def is_comment(line: str) -> bool:
    return line[:1] == "#" and _COMMENT_LINE.fullmatch(line) is not None


def sniff_separator(lines: list[str]) -> str | None:
    """The separator that DuckDB finds, or None if it finds none that most rows have."""
    # DuckDB prefers commas, even those within numbers that another separator sets apart.
    lines = [line.replace(",", ".") if _DECIMAL_COMMA.search(line) else line for line in lines]
    lines = [line for line in lines if line.strip() and not is_comment(line)]
    rows = [line for line in lines if re.search(r"\d", line)] or lines
    with _duckdb_input(_join_lines(lines)) as (connection, path):
        # Strict sniffing fails at one bad row, whose line we want to name, and lenient sniffing follows a title.
        for leniency in ("", ", ignore_errors=true", ", null_padding=true"):
            with suppress(duckdb().InvalidInputException):
                query = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar=true, comment=''{leniency})"
                [(separator, width)] = connection.execute(query, [path]).fetchall()
                if width > 1 and 2 * sum(separator in row for row in rows) >= len(rows):
                    return str(separator)
    return None


def split(
    lines: list[str], separator: str, most_cells: int, is_comment: Callable[[str], bool] = is_comment
) -> list[Record]:
    """The records but for comments, up to the first that has a fault. An open quote at the end has no cells."""
    if separator == " ":  # DuckDB would see an empty cell between two spaces
        lines = [_SPACES.sub(" ", line.strip()) for line in lines]
    marked = [_COMMENT if is_comment(line) else line if line.strip(" ") else _BLANK for line in lines]
    with _duckdb_input(_join_lines([*marked, _END])) as (connection, path):
        size = Path(path).stat().st_size + 1024
        rows = connection.execute(
            "SELECT * FROM read_csv(?, delim=?, columns=?, nullstr=?, max_line_size=?, buffer_size=?, header=false,"
            " auto_detect=false, quote='\"', escape='\"', null_padding=true, parallel=false, store_rejects=true)",
            [path, separator, {f"c{i}": "VARCHAR" for i in range(most_cells)}, _NO_CELL, size, 2 * size],
        ).fetchall()
        rejected = connection.execute("SELECT line, error_type FROM reject_errors ORDER BY line, byte_position")
        count, kind = rejected.fetchone() or (len(rows), None)

    records, line = [], 0
    for row in rows[: count - 1]:
        cells = row if row[-1] is not None else row[: row.index(None)]
        if cells != (_COMMENT,):
            records.append(Record(line, () if cells == (_BLANK,) else cells))
        line += 1 + ("".join(cells).count("\n") if '"' in marked[line] else 0)
    if kind == "TOO MANY COLUMNS":
        records.append(Record(line, ("",), f"has more than {most_cells} cells, separated by {separator!r}"))
    elif kind or not rows or rows[-1][0] != _END:
        records.append(Record(line, ("",) if kind else (), OPEN_QUOTE))
    return records


def parse_floats(content: bytes, separator: str, decimal: str, width: int, columns: tuple[int, ...]) -> Array | None:
    """The values, if each line is a row whose cells DuckDB can convert. That is ten times as fast as `split`."""
    has_comment = b"#" in content and re.search(rb"#(?<![^\n]#)", content)
    # DuckDB reads 2020_01 and +-1 as numbers.
    if has_comment or (b"_" in content and re.search(rb"_(?<=\d_)\d", content)) or b"+-" in content:
        return None
    types = {f"c{i}": "VARCHAR" for i in range(width)} | {f"c{i}": "DOUBLE" for i in columns}
    missing = sorted(MISSING - {""} if separator == " " else MISSING)
    with _duckdb_input(content) as (connection, path):
        size = len(content) + 1024
        try:
            found = connection.execute(
                f"SELECT {', '.join(f'c{i}' for i in sorted(set(columns)))} FROM read_csv(?, delim=?, columns=?,"
                " decimal_separator=?, nullstr=?, max_line_size=?, buffer_size=?, header=false, auto_detect=false,"
                " quote='\"', escape='\"', parallel=false)",
                [path, separator, types, decimal, missing, size, 2 * size],
            ).fetchnumpy()
        except duckdb().Error:
            return None
    values = np.stack([np.ma.filled(found[f"c{i}"], np.nan) for i in columns], axis=1)
    # DuckDB drops blank lines, and cells beyond the last column that are missing values.
    is_ragged = content.count(separator.encode()) != len(values) * (width - 1)
    if is_ragged and any(word.encode() in content for word in missing if word):
        return None
    return values if len(values) == content.count(b"\n") + (content[-1:] != b"\n") else None


def _join_lines(lines: list[str]) -> bytes:
    return ("\n".join(lines) + "\n").encode()


@cache
def _database() -> Any:
    """This process's DuckDB, which is slow to start. It must never download an extension."""
    return duckdb().connect(config={"threads": 1, "autoinstall_known_extensions": False})


@contextmanager
def _duckdb_input(content: bytes) -> Iterator[tuple[Any, str]]:
    """A connection, and a file for it to read."""
    with TemporaryDirectory(prefix="locograd-") as folder, _database().cursor() as connection:
        path = Path(folder, "block.csv")
        path.write_bytes(content)
        yield connection, str(path)
