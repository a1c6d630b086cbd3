"""Samples the first lines of a CSV file, from which its separator and header are inferred."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, takewhile

from locograd._io.common.source import SourceFile
from locograd._io.csv import lines
from locograd._io.csv.numbers import is_number, is_word
from locograd._io.csv.records import is_comment, lines_of, sniff_separator, split

MOST_COLUMNS = 100_000
_TOP_BYTES, _TOP_LINES, _TOP_COMMENTS = 1 << 17, 200, 2000


class Row:
    """A row of the sample, with the positions of its cells that hold numbers and of those that hold words."""

    def __init__(self, line: int, cells: Sequence[str]) -> None:
        self.line, self.next_line = line, line + 1 + "".join(cells).count("\n")
        self.cells = [cell.strip() for cell in cells]
        self.numbers = {i for i, cell in enumerate(self.cells) if is_number(cell)}
        self.words = {i for i, cell in enumerate(self.cells) if i not in self.numbers and is_word(cell)}
        self.filled = max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)


class Sample:
    """The first lines of a file, and the rows in them that are not blank."""

    def __init__(self, source: SourceFile, separator: str | None, least_lines: int) -> None:
        self.source, self.raw = source, lines.raw_lines(source.read(0, lines.next_line(source, _TOP_BYTES)))
        while len(self.raw) < least_lines and (start := sum(map(len, self.raw))) < source.size:
            self.raw += lines.raw_lines(source.read(start, lines.next_line(source, start + _TOP_BYTES)))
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
        self.rows = [Row(line + 1, cells) for line, cells, fault in records if cells and not fault]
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
        """An upper estimate of the cells in a row, since a quoted cell may join lines."""
        counts = [len(line.split()) if separator == " " else line.count(separator) + 1 for line in self.lines]
        quoted = [count for count, line in zip(counts, self.lines, strict=True) if line.count('"') % 2]
        return max([*counts, *map(sum, pairwise(quoted)), min(sum(quoted), 1000), 1])

    def _blank_separator(self) -> str:
        """A space, which DuckDB does not try; or, for a single column, a separator that leaves its rows whole."""
        rows = [line.split() for line in self.lines if not is_comment(line)]
        spaced = sum(len(row) > 1 and any(map(is_number, row)) for row in rows)
        if spaced > sum(len(row) == 1 and is_number(row[0]) for row in rows):
            return " "
        return "," if any("," in cell for row in rows for cell in row) else "\t"

    def names_on(self, line: int) -> Row | None:
        """That line as a header. It may be a comment, as `numpy.savetxt` writes it."""
        if text := "".join(self.lines[line - 1 : line]).strip():
            if text[0] != "#":
                return next((row for row in self.rows if row.line == line), None)
            if text := text.lstrip("# "):
                return Row(line, split([text], self.separator, self.most_cells(self.separator))[0].cells)
        return None

    def below(self, line: int) -> list[Row]:
        return [row for row in self.rows if row.line > line]

    def is_set_apart(self, row: Row) -> bool:
        """Whether a line without cells follows it."""
        return not any(other.line == row.next_line and other.filled for other in self.rows)

    def header_error(self, line: int, cause: str, otherwise: str = "header=False") -> Exception:
        return self.source.fault(f"line {line} {cause}. Pass header={line} if it names the columns, or {otherwise}")
