"""The values in a stretch of a CSV file: by pandas, or cell by cell where it does not find plain numbers."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from locograd._backend import Array
from locograd._dtypes import FLOATS, DType
from locograd._errors import FormatError
from locograd._extras import require
from locograd._io.csv.layout import Layout
from locograd._io.csv.records import MISSING, Record, number_in, records, text_of
from locograd._io.source import Source


def pandas() -> Any:
    return require("pandas", "csv", "from_csv")


def _exact_floats() -> dict[str, str]:
    """Before 3.1, which deprecates the option, pandas by default misses the nearest float."""
    version = tuple(map(int, pandas().__version__.split(".")[:2]))
    return {"float_precision": "round_trip"} if version < (3, 1) else {}


@dataclass(frozen=True)
class Table:
    source: Source
    layout: Layout
    dtype: DType

    def survey(self, start: int, stop: int, line: int) -> tuple[int, int, int]:
        """Checks the records that begin before `stop`. Gives the byte at which they end, and their lines and rows."""
        end, next_line, spans = start, line, []
        for record in records(self.source, self.layout.separator, start, stop, line):
            end, next_line = record.stop, record.next_line
            if not record.is_blank:
                self._check_width(record)
                spans.append((record.start, record.stop))
        self._values(spans, len(spans), line, start)
        return end, next_line - line, len(spans)

    def read(self, start: int, stop: int, line: int, rows: int, *, is_dense: bool) -> Array:
        """The `rows` rows of a surveyed stretch, which `is_dense` if each of its lines is one."""
        if is_dense:
            return self._values([(start, stop)], rows, line, start)
        return self._values([(row.start, row.stop) for row in self._rows(start, stop, line)], rows, line, start)

    def _rows(self, start: int, stop: int, line: int) -> Iterable[Record]:
        found = records(self.source, self.layout.separator, start, stop, line)
        return (record for record in found if not record.is_blank)

    def _check_width(self, record: Record) -> None:
        """pandas would fill a short row with NaN, and overlook the end of a long one."""
        width, count = self.layout.width, len(record.cells)
        if count != width and (count < width or any(map(str.strip, record.cells[width:]))):
            raise self.source.fault(
                f"line {record.line} has {count} cells, but the table has {width} columns, "
                f"separated by {self.layout.separator!r}"
            )

    def _values(self, spans: list[tuple[int, int]], rows: int, line: int, start: int) -> Array:
        if not rows:
            return np.empty((0, len(self.layout.columns)), self.dtype)
        stop = spans[-1][1]
        with self.source.opened() as file:
            file.seek(start)
            content = file.read(stop - start)
        values = self._by_pandas(b"".join([content[a - start : b - start] for a, b in spans]))
        if values is None or len(values) != rows:
            cells = [[self._number(row, i) for i in self.layout.columns] for row in self._rows(start, stop, line)]
            values = np.array(cells, np.float64 if self.dtype in FLOATS else self.dtype)
        return values.astype(self.dtype, order="C", copy=False)

    def _by_pandas(self, content: bytes) -> Array | None:
        layout = self.layout
        if b"\0" in content:  # pandas would take it for the end of a cell
            return None
        try:
            frame = pandas().read_csv(
                io.BytesIO(content),
                sep=r"\s+" if layout.separator == " " else layout.separator,
                decimal=layout.decimal,
                header=None,
                usecols=sorted(set(layout.columns)),
                skipinitialspace=True,
                keep_default_na=False,
                na_values=list(MISSING),
                encoding="latin-1",
                low_memory=False,
                **_exact_floats(),
            )[list(layout.columns)]
        except (ValueError, OverflowError):
            return None
        kinds = {dtype.kind for dtype in frame.dtypes}
        if self.dtype in FLOATS:
            return frame.to_numpy(np.float64) if kinds <= set("biuf") else None
        if kinds != {"i"}:
            return None
        values, (low, high) = frame.to_numpy(), _bounds(self.dtype)
        return values if low <= int(values.min()) and int(values.max()) <= high else None

    def _number(self, row: Record, column: int) -> float | int:
        text = text_of(row.cells[column])
        number = Decimal("nan") if text in MISSING else number_in(text, self.layout.decimal)
        if number is None:
            raise self._fault(row, column, f"{text[:50]!r} is not a number. {self._advice(text, row)}")
        if self.dtype in FLOATS:
            return float(number)
        if number.is_nan():
            raise self._fault(row, column, f"a missing value does not fit {self.dtype}; read it as floats, to get NaN")
        low, high = _bounds(self.dtype)
        if not low <= number <= high or number != int(number):
            raise self._fault(row, column, f"{text[:50]} does not fit {self.dtype}")
        return int(number)

    def _advice(self, text: str, row: Record) -> str:
        other = "." if self.layout.decimal == "," else ","
        if number_in("".join(text.replace(other, " ").split()), self.layout.decimal) is not None:
            return f"The decimal mark is taken to be {self.layout.decimal!r} (see decimal=), and thousands have no mark"
        as_header = f"; if the data begin below this line, pass header={row.line}" * (row.line == self.layout.line)
        return f"Correct the cell, or leave out the column with columns={as_header}"

    def _fault(self, row: Record, column: int, cause: str) -> FormatError:
        name = repr(self.layout.names[column]) if self.layout.names and self.layout.names[column] else column
        return self.source.fault(f"line {row.line}, column {name}: {cause}")


def _bounds(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
