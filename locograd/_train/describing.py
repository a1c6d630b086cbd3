"""Describes a loss, a transform or a schedule, by its code and what that refers to, alike in every process."""

import dis
import inspect
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from locograd._attributes import is_users
from locograd._tensor import Tensor

CODE = "code for Python"  # versions compile alike only to themselves
_DEEPEST = 5
_LARGEST_ARRAY = 1 << 16  # elements
_LONGEST_TEXT = 60


def described(label: str, value: Any, others: Collection[int] = ()) -> dict[str, str]:
    """Texts by what they are of, such as "the loss's reduction". Objects whose ids are among `others` are left out."""
    return dict(_described(label, value, set(others), frozenset(), 0))


def text_of(value: Any) -> str:
    """NumPy's numbers read as Python's, and a tuple as a list."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text_of, value))}]"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_plain(value: Any) -> bool:
    """A path is not: a run may move."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return "/" not in value and "\\" not in value
    return value is None or isinstance(value, int | float | np.number | np.bool_)


def _described(label: str, value: Any, seen: set[int], words: frozenset[Any], depth: int) -> Iterator[tuple[str, str]]:
    """Of a table of options, only the `words` that the code uses count: the number of epochs may be there too."""
    if is_plain(value):
        yield label, _short(text_of(value))
        return
    if id(value) in seen or depth > _DEEPEST or inspect.ismodule(value) or isinstance(value, str):
        return
    seen = seen | {id(value)}
    inner: Mapping[Any, Any] = {}
    if isinstance(value, Tensor | np.ndarray):
        yield label, _array_text(value)
    elif isinstance(value, partial):
        yield from _described(label, value.func, seen, words, depth + 1)
        inner = {**{f"argument {i}": item for i, item in enumerate(value.args)}, **value.keywords}
        words = _words_in(value.func)
    elif inspect.ismethod(value):
        yield from _described(label, value.__func__, seen, words, depth + 1)
        words = _words_in(value.__func__)
        inner = _attributes_used(value.__self__, value.__func__) if id(value.__self__) not in seen else {}
    elif inspect.isfunction(value) and (is_users(value.__module__) or not (depth or _is_ours(value))):
        yield label, "a function of the program's"
        yield f"{label}'s {CODE} {sys.version_info[0]}.{sys.version_info[1]}", _checksum(_spelled(value.__code__))
        inner, words = _named_by(value), _words_in(value)
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield label, value.__name__
    elif callable(value) and hasattr(value, "__dict__"):
        yield label, type(value).__name__
        call = getattr(type(value), "forward", type(value).__call__)
        if inspect.isfunction(call) and not _is_ours(call):
            words, inner = _words_in(call), {"forward": call, **_attributes_used(value, call)}
        else:
            inner = {name: item for name, item in vars(value).items() if name != "training" and name[0] != "_"}
    elif isinstance(value, list | tuple):
        inner = {f"item {i}": item for i, item in enumerate(value[:_LONGEST_TEXT])}
    elif isinstance(value, Mapping):
        inner = {key: item for key, item in value.items() if isinstance(key, str) and key in words}
    elif hasattr(value, "__dict__"):
        inner = {name: item for name, item in vars(value).items() if name in words}
    for name, item in inner.items():
        yield from _described(f"{label}'s {name}", item, seen, words, depth + 1)


def _is_ours(function: Any) -> bool:
    return str(function.__module__).startswith("locograd.")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield from _instructions(instruction.argval) if isinstance(instruction.argval, CodeType) else [instruction]


def _spelled(code: CodeType) -> str:
    """Without lines, comments or the names of variables."""
    words = []
    for step in _instructions(code):
        if step.opcode in dis.hasconst or (step.opcode in dis.hasname and step.opname != "LOAD_GLOBAL"):
            words.append(repr(sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval))
        elif step.opname not in ("NOP", "PUSH_NULL", "EXTENDED_ARG"):
            words.append(step.opname if step.opcode in dis.hasjrel else f"{step.opname} {step.arg}")
    return " ".join(words)


def _words_in(function: Any) -> frozenset[Any]:
    """The names and strings that it only reads."""
    steps = list(_instructions(function.__code__)) if inspect.isfunction(function) else []
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return frozenset(step.argval for step in steps if isinstance(step.argval, str)) - stored


def _unchanged(function: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """Less what the function itself changes, such as a count of its calls or a log."""
    steps = list(_instructions(function.__code__))
    stored = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")}
    assigns = any(step.opname == "STORE_SUBSCR" for step in steps)
    appends = any(step.argval in ("append", "extend") for step in steps)
    filled = (list, dict) if assigns else (list,) if appends else ()
    return {name: value for name, value in named.items() if name not in stored and not isinstance(value, filled)}


def _named_by(function: Any) -> dict[str, Any]:
    code, everything = function.__code__, function.__globals__
    used = {step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"}
    named = {name: everything[name] for name in sorted(used) if name in everything}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            named[name] = cell.cell_contents
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
    return _unchanged(function, named) | dict(defaults) | (function.__kwdefaults__ or {})


def _attributes_used(owner: Any, method: Any) -> dict[str, Any]:
    """By the method, and by the other methods that it names."""
    methods = {name: item for name in _words_in(method) if inspect.isfunction(item := getattr(type(owner), name, None))}
    words = _words_in(method).union(*map(_words_in, methods.values())) - {"training"}
    attributes = {name: item for name, item in getattr(owner, "__dict__", {}).items() if name in words}
    return methods | (_unchanged(method, attributes) if inspect.isfunction(method) else {})


def _array_text(array: Any) -> str:
    """A tensor may have been computed on another cluster, so few of its digits count."""
    if getattr(array, "requires_grad", False) or array.size > _LARGEST_ARRAY or array.dtype.kind not in "biufV":
        return f"an array of shape {array.shape}"
    values, digits = np.asarray(array).astype(float).ravel(), 4 if isinstance(array, Tensor) else 6
    if isinstance(array, Tensor) and array.dtype.kind not in "biu" and array.size > _LONGEST_TEXT:
        mean = np.average(abs(values), weights=np.arange(array.size) + 1)
        return f"an array of shape {array.shape} and weighted mean {mean:.4g}"
    return _short(f"[{', '.join(f'{number:.{digits}g}' for number in values)}]")


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}... (checksum {_checksum(text)})"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
