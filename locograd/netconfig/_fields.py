"""Reads the values of a JSON object, each checked against what it should be."""

import math
from collections.abc import Callable, Collection
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from locograd._base.dtypes import DType, as_dtype, bfloat16
from locograd._base.errors import FormatError

_REQUIRED: Any = object()
_LARGEST = 1 << 31
_DTYPES: dict[str, Any] = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "int": "int32",
    "bfloat16": bfloat16,
    **{f"float{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def _is_integer(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < _LARGEST


class Fields:
    """A JSON object with typed getters. It notes the keys asked for, to report the rest. `place` names it in errors."""

    def __init__(self, values: Any, place: str) -> None:
        if not isinstance(values, dict):
            raise FormatError(f"{place} is {values!r:.60}, not a JSON object")
        self._values, self.place = values, place
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self.allow(key)
        return key in self._values

    def allow(self, *keys: str) -> None:
        """These are known, though they may not be read."""
        self._read.update(keys)

    def unknown(self, ignored: Collection[str]) -> list[str]:
        """A complaint for each key that nothing has asked for, and that no glob in `ignored` matches."""
        return [
            f"{self.place} has the unknown key {key!r:.60}"
            + "".join(f" (is it {close!r}?)" for close in get_close_matches(key[:60], self._read, 1))
            for key in self._values
            if key not in self._read and not any(fnmatchcase(key, glob) for glob in ignored)
        ]

    def _get(self, key: str, default: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
        self._read.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise FormatError(f"{self.place} lacks {key!r}, which should be {wanted}")
            return default
        if not fits(value := self._values[key]):
            raise FormatError(f"{self.place}: {key!r} is {value!r:.60}, but should be {wanted}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: value in (True, False)))

    def integer(self, key: str, default: int = _REQUIRED, least: int = 1) -> int:
        return int(self._get(key, default, f"an integer of at least {least}", lambda value: _is_integer(value, least)))

    def axis(self, key: str, default: int) -> int:
        return int(self._get(key, default, "an integer", lambda value: _is_integer(value, -_LARGEST)))

    def number(self, key: str, default: float = _REQUIRED) -> float:
        def fits(value: Any) -> bool:
            return _is_integer(value, -_LARGEST) or (isinstance(value, float) and not math.isnan(value))

        return float(self._get(key, default, "a number", fits))

    def integers(self, key: str, least: int = -_LARGEST) -> tuple[int, ...]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) <= 32 and all(_is_integer(item, least) for item in value)

        return tuple(self._get(key, _REQUIRED, "a list of " + ("sizes" if least >= 0 else "integers"), fits))

    def pair(self, key: str, default: int = _REQUIRED, least: int = 1) -> tuple[int, int]:
        def both(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [value, value]

        def fits(value: Any) -> bool:
            return len(both(value)) == 2 and all(_is_integer(item, least) for item in both(value))

        height, width = both(self._get(key, default, f"an integer of at least {least}, or [height, width]", fits))
        return height, width

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._get(key, default, "a name", lambda value: isinstance(value, str) and value != ""))

    def choice(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        wanted = f"one of {', '.join(choices)}"
        return str(self._get(key, default, wanted, lambda value: isinstance(value, str) and value in choices))

    def dtype(self) -> DType:
        return as_dtype(_DTYPES[self.choice("dtype", _DTYPES, "float")])

    def items(self, key: str) -> list[Any]:
        return list(self._get(key, _REQUIRED, "a list", lambda value: isinstance(value, list)))

    def names(self, key: str, default: list[str] = _REQUIRED) -> list[str]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, str) and item for item in value)

        return list(self._get(key, default, "a list of names", fits))

    def inner(self, key: str) -> "Fields":
        return Fields(self._get(key, {}, "a JSON object", lambda value: isinstance(value, dict)), self.place)
