"""Reads a function's bytecode, with the same result whether it was compiled in a script, a notebook or a closure."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

_OUTER = ("LOAD_GLOBAL", "LOAD_DEREF")
_PLUMBING = ("NOP", "PUSH_NULL", "EXTENDED_ARG", "COPY_FREE_VARS")
_STORES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
_FILLERS = ("append", "extend", "add", "update", "setdefault")


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    def flat(item: dis.Instruction) -> tuple[dis.Instruction, ...]:
        if item.opcode in dis.hasconst and item.arg is not None:  # `dis` does not look up a call's keywords
            item = item._replace(argval=code.co_consts[item.arg])
        return _instructions(item.argval) if isinstance(item.argval, CodeType) else (item,)

    return tuple(inner for item in dis.get_instructions(code) for inner in flat(item))


def code_text(function: Any) -> str:
    """The function's instructions as text, without line numbers or the names of variables."""
    tokens: list[str] = []
    outer: dict[str, int] = {}
    for item in _instructions(function.__code__):
        if item.opname in _OUTER:
            tokens.append(f"outer {outer.setdefault(item.argval, len(outer))}")
        elif item.opcode in dis.hasconst or item.opcode in dis.hasname:
            tokens.append(repr(sorted(map(repr, item.argval)) if isinstance(item.argval, frozenset) else item.argval))
        elif item.opname not in _PLUMBING:
            tokens.append(item.opname if item.opcode in dis.hasjrel else f"{item.opname} {item.arg}")
    return " ".join(tokens)


def names_in(function: Any) -> set[str]:
    """The attributes and strings that it names."""
    instructions = _instructions(function.__code__)
    named = (i.argval for i in instructions if i.opcode in dis.hasconst or i.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    return {name for name in named if isinstance(name, str)}


def assigned_by(function: Any) -> set[str]:
    """The outer variables and attributes that it sets, such as a count of its calls."""
    return {item.argval for item in _instructions(function.__code__) if item.opname in _STORES}


def filled_by(function: Any) -> set[str]:
    """The names in what it adds to, such as ``log`` in ``log[key] = value`` and in ``log.append(value)``."""
    instructions = _instructions(function.__code__)
    spans = [_span(item) for item in instructions if item.opname == "STORE_SUBSCR" or item.argval in _FILLERS]
    names = [(item.argval, *_span(item)) for item in instructions if isinstance(item.argval, str)]
    return {name for name, start, end in names if any(first <= start and end <= last for first, last in spans)}


def _span(item: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, left, right = (number or 0 for number in item.positions or dis.Positions())
    return (first, left), (last, right)


def variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals that it names, its closure and its defaults."""
    code, everything = function.__code__, function.__globals__
    used = {item.argval for item in _instructions(code) if item.opname == "LOAD_GLOBAL"}
    yield from ((name, everything[name]) for name in sorted(used) if name in everything)
    for name, variable in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            yield name, variable.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def function_in(attribute: Any) -> Any:
    """That of a method, a static or class method or a property, or None."""
    function = attribute.fget if isinstance(attribute, property) else attribute
    function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
    return function if inspect.isfunction(function) else None
