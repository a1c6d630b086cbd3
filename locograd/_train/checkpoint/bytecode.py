"""What a function's code says, alike whether it was compiled in a script, in a notebook or inside another."""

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
    def flat(step: dis.Instruction) -> tuple[dis.Instruction, ...]:
        if step.opcode in dis.hasconst and step.arg is not None:  # `dis` does not look up a call's keywords
            step = step._replace(argval=code.co_consts[step.arg])
        return _instructions(step.argval) if isinstance(step.argval, CodeType) else (step,)

    return tuple(inner for step in dis.get_instructions(code) for inner in flat(step))


def spelled(function: Any) -> str:
    """Without lines, comments or the names of variables."""
    words: list[str] = []
    outer: dict[str, int] = {}
    for step in _instructions(function.__code__):
        if step.opname in _OUTER:
            words.append(f"outer {outer.setdefault(step.argval, len(outer))}")
        elif step.opcode in dis.hasconst or step.opcode in dis.hasname:
            words.append(repr(sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval))
        elif step.opname not in _PLUMBING:
            words.append(step.opname if step.opcode in dis.hasjrel else f"{step.opname} {step.arg}")
    return " ".join(words)


def words_in(function: Any) -> set[str]:
    """The attributes and strings that it names."""
    steps = _instructions(function.__code__)
    is_word = (step.opcode in dis.hasconst or step.opname in ("LOAD_ATTR", "LOAD_METHOD") for step in steps)
    return {step.argval for step, yes in zip(steps, is_word, strict=True) if yes and isinstance(step.argval, str)}


def assigned_by(function: Any) -> set[str]:
    """The outer variables and attributes that it sets, such as a count of its calls."""
    return {step.argval for step in _instructions(function.__code__) if step.opname in _STORES}


def filled_by(function: Any) -> set[str]:
    """The names in what it adds to, such as ``log`` in ``log[key] = value`` and in ``log.append(value)``."""
    steps = _instructions(function.__code__)
    spans = [_span(step) for step in steps if step.opname == "STORE_SUBSCR" or step.argval in _FILLERS]
    names = [(step.argval, *_span(step)) for step in steps if isinstance(step.argval, str)]
    return {name for name, start, end in names if any(first <= start and end <= last for first, last in spans)}


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, left, right = (number or 0 for number in step.positions or dis.Positions())
    return (first, left), (last, right)


def variables_of(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals that it names, its closure and its defaults."""
    code, everything = function.__code__, function.__globals__
    used = {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}
    yield from ((name, everything[name]) for name in sorted(used) if name in everything)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def function_in(attribute: Any) -> Any:
    """That of a method, a static or class method or a property, or None."""
    function = attribute.fget if isinstance(attribute, property) else attribute
    function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
    return function if inspect.isfunction(function) else None
