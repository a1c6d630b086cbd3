"""Converts CSV cells to numbers, and finds which decimal marks they use."""

import re
from decimal import Decimal
from itertools import product

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOATS, DType, integer_range
from locograd._base.modes import in_context_copy

MISSING = frozenset({"", "NA", "<NA>", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"})
_WORDS = dict.fromkeys(MISSING, "nan") | {
    case(word): digit for word, digit in (("true", "1"), ("false", "0")) for case in (str.lower, str.title, str.upper)
}
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?|inf|infinity|nan)", re.IGNORECASE)
# Cells that stand for a number, though they are refused: a spreadsheet's errors, and marks between thousands.
_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_GROUPED = re.compile(r"[+-]?\d{1,3}([.,'\s]\d{3})+([.,]\d*)?")

# A mark, and whether it can only be a decimal mark: in 1,234 it may stand between thousands.
MARKS = tuple(product(".,", (False, True)))
_USES = [
    re.compile(rf"^(?![+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$).*[{mark}]" if is_sure else f"[{mark}]", re.MULTILINE)
    for mark, is_sure in MARKS
]


def _normalise(text: str) -> str:
    return text.replace(",", ".").replace("\N{MINUS SIGN}", "-")


def is_number(cell: str) -> bool:
    return cell not in MISSING and _NUMBER.fullmatch(_normalise(_WORDS.get(cell, cell))) is not None


def is_word(cell: str) -> bool:
    """Whether it could be a name or a title."""
    return not (cell in MISSING or is_number(cell) or _ERROR.fullmatch(cell) or _GROUPED.fullmatch(cell))


def first_marks(cells: list[str]) -> list[int]:
    """For each of `MARKS`, the position of the first of these numbers that has it, or -1."""
    text = "\n".join(cells).replace("\N{MINUS SIGN}", "-")
    found = (use.search(text) if mark in text else None for (mark, _), use in zip(MARKS, _USES, strict=True))
    return [text.count("\n", 0, match.start()) if match else -1 for match in found]


def values_of(cells: list[str], dtype: DType) -> Array:
    """Parses cells, taking either "." or "," as the decimal mark. After a `ValueError`, `fault_in` tells the cause."""
    if not cells:
        return np.empty(0, dtype)
    text = _normalise("\n".join(map(_WORDS.get, cells, cells)))
    plain = re.sub(r"nan\(\w*\)", "nan", text).split("\n")  # C prints NaN as -nan(ind) on Windows
    if "_" in text or len(plain) != len(cells):  # Python would read the label 2020_01 as a number
        raise ValueError
    if dtype in FLOATS:
        if (values := cast_if_fits(np.fromiter(map(float, plain), np.float64, len(plain)), dtype)) is None:
            raise ValueError
        return values
    try:
        whole = list(map(int, plain))
    except ValueError:
        whole = [_parse_integer(cell) for cell in plain]
    low, high = integer_range(dtype)
    if min(whole) < low or max(whole) > high:
        raise ValueError
    return np.array(whole, dtype)


@in_context_copy
def cast_if_fits(wide: Array, dtype: DType) -> Array | None:
    """float64 values in `dtype`, if they fit it. An integer beyond 2**53 may have lost digits already."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = wide.astype(dtype, copy=False)
    if dtype in FLOATS:
        return None if (np.isinf(values) & np.isfinite(wide)).any() else values
    return values if ((values == wide) & (abs(wide) < 2**53)).all() else None


def first_sure_row(wide: Array) -> int:
    """The first row with a fraction that cannot have been written like 1,234, or -1."""
    size = abs(wide)
    is_sure = (size != size.round()) & ((size < 1) | (size >= 1000) | (size != size.clip(0, 1000).round(3)))
    rows = np.flatnonzero((is_sure & np.isfinite(size)).any(axis=1))
    return int(rows[0]) if len(rows) else -1


def _parse_integer(cell: str) -> int:
    """Parses a cell such as ``3.0`` exactly, so that a long integer keeps its digits."""
    if not _NUMBER.fullmatch(cell) or not (number := Decimal(cell)).is_finite() or number != int(number):
        raise ValueError
    return int(number)


def fault_in(cell: str, dtype: DType) -> str | None:
    try:
        values_of([cell], dtype)
    except ValueError:
        if cell in MISSING:
            return f"a missing value does not fit {dtype}; read it as floats, to get NaN"
        if is_number(cell):
            return f"{cell[:50]} does not fit {dtype}"
        if _GROUPED.fullmatch(cell):
            return f"{cell[:50]!r} is not a number, since thousands must not be marked"
        return f"{cell[:50]!r} is not a number. Correct the cell, or leave out the column with columns="
    return None
