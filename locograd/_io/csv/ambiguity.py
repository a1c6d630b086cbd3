"""Refuses a CSV file whose first row could be data, but could also be a header or units."""

from locograd._base.dtypes import FLOAT64
from locograd._io.csv.numbers import values_of
from locograd._io.csv.sample import Row, Sample

_LONG_SEQUENCE = 8  # so many numbers are in order by chance once in 20,000 times


def check_first_row(sample: Sample, row: Row, start: int, unread: frozenset[int]) -> None:
    if text := [row.cells[i] for i in sorted(unread & row.words)]:
        cause, count = f"line {row.line} has {text[0][:50]!r} in a column of numbers, so it may hold units", 1
    elif sample.length == 1 and start == 1 < row.line:
        cause, count = "line 1 is blank, which in one column is a missing value", row.line - 1
    else:
        return
    raise sample.source.fault(f"{cause}. Pass skip_rows={count} to leave it out, or skip_rows=0 if it is data")


def check_is_data(sample: Sample, rows: list[Row]) -> None:
    """Refuses a first row of numbers that may be column names, such as positions, years or wavelengths."""
    first, rest = rows[0], [row for row in rows[1:] if row.numbers]
    cells = [first.cells[i] for i in sorted(first.numbers)]
    if not cells or not rest:
        return
    under = [row.cells[i] for row in rest for i in first.numbers & row.numbers]
    is_whole, is_ordered = all(cell.isdecimal() and len(cell) < 9 for cell in cells), _is_ordered(first)
    is_years = all(map(_is_year, cells)) and (is_ordered or not any(map(_is_year, under)))
    is_above_decimals = is_whole and len(under) > 5 and not any(map(str.isdecimal, under))
    is_unlikely = len(cells) >= _LONG_SEQUENCE or (len(cells) > 2 and cells == range_labels(len(cells) + 1)[1:])
    is_scale = is_ordered and (is_above_decimals or (is_unlikely and not _is_ordered(rest[0])))
    is_counting = cells == range_labels(len(cells)) and (len(cells) > 1 or len(first.cells) == 1)
    is_above_index = first.cells[0] == "" and [row.cells[0] for row in rest] == range_labels(len(rest))
    if is_counting or is_years or is_scale or is_above_index:
        raise sample.header_error(first.line, f"holds {', '.join(cells[:3])}, and may be a header or data")


def _is_ordered(row: Row) -> bool:
    numbers = values_of([row.cells[i] for i in sorted(row.numbers)], FLOAT64).tolist()
    return len(numbers) > 1 and sorted(set(numbers)) in (numbers, numbers[::-1])


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdecimal() and 1500 <= int(cell) <= 2300


def range_labels(count: int) -> list[str]:
    return list(map(str, range(max(count, 1))))
