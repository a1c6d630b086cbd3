"""The table of rules. A rule takes its operator's arguments by the names in ATen's schema, with `input` for `self`."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from locograd._base.errors import UnsupportedTypeError

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}  # by operator, such as "max", or by overload, such as "max.dim"

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
# What a graph computes on the lengths of axes.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"sym_{function.__name__}": function for function in (max, min, sum, float, int)},
    "sym_not": operator.not_,
    "_sym_sqrt": math.sqrt,
    "round": round,
}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def refuse(option: str, is_used: Any) -> None:
    if is_used:
        raise UnsupportedTypeError(f"{option} is not supported")
