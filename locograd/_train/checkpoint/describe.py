"""Describes a loss, a transform or a schedule as text, by its code and the values that it refers to.

The text is the same in every process. It names no module, and locograd's own functions only by name.
"""

import inspect
import re
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from locograd._tensor.tensor import Tensor
from locograd._train.checkpoint.bytecode import assigned_by, code_text, filled_by, function_in, names_in, variables_of
from locograd._train.state.attributes import is_built_in, is_user_module
from locograd.nn import Module

CODE = "code for Python"  # versions compile alike only to themselves
_DEEPEST = 5
_LARGEST_ARRAY = 1 << 16  # elements
_LONGEST_TEXT = 60
_PATH = re.compile(r"[/\\]|\w\.[A-Za-z]\w*$")


def describe(label: str, value: Any, others: Collection[int] = (), *, with_arrays: bool = True) -> dict[str, str]:
    """Texts by what they describe, such as "the loss's reduction". Objects with ids among `others` are left out."""
    found = dict(_describe(label, value, set(others), frozenset(), 0))
    return {
        k: v if isinstance(v, str) else _array_text(v) for k, v in found.items() if with_arrays or isinstance(v, str)
    }


def names_used_by(values: Iterable[Any]) -> set[str]:
    """The attributes and strings that these functions name, or the methods of these objects once they are made."""
    functions = list(filter(inspect.isfunction, values := list(values)))
    for kind in {base for value in values for base in type(value).__mro__ if is_user_module(base.__module__)}:
        functions += filter(None, (function_in(item) for name, item in vars(kind).items() if name != "__init__"))
    return _names_behind(functions)


def text_of(value: Any) -> str:
    """A `repr` in which NumPy's numbers read as Python's, and a tuple as a list."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text_of, value))}]"
    value = value.item() if isinstance(value, np.generic) else value
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_plain(value: Any) -> bool:
    """Whether it is a number, a string or a list of them. A path does not count: a run may move."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, str):
        return not _PATH.search(value)
    return value is None or isinstance(value, int | float | np.number | np.bool_)


def _describe(label: str, value: Any, seen: set[int], used: frozenset[str], depth: int) -> Iterator[tuple[str, Any]]:
    """Texts and arrays. Of a table of options, only the names that the code has `used` count: others may differ."""
    if isinstance(value, tuple) and used.intersection(fields := getattr(value, "_fields", ())):
        value = dict(zip(fields, value, strict=True))
    if is_plain(value) or isinstance(value, Enum):
        yield label, _shorten(text_of(value))
        return
    if id(value) in seen or depth > _DEEPEST or isinstance(value, str):
        return
    seen = seen | {id(value)}
    inner: Mapping[Any, Any] = {}
    if isinstance(value, Tensor | np.ndarray):
        yield label, value
    elif isinstance(value, partial):
        yield from _describe(label, value.func, seen, used, depth + 1)
        inner = {**{f"argument {i}": item for i, item in enumerate(value.args)}, **value.keywords}
        used |= names_used_by([value.func])
    elif inspect.ismethod(value):
        yield from _describe(label, value.__func__, seen, used, depth + 1)
        if id(value.__self__) not in seen:
            inner, used = _attributes_used(value.__self__, [value.__func__])
    elif inspect.isfunction(value) and (is_user_module(value.__module__) or not (depth or is_built_in(value))):
        yield label, "a function of the program's"
        yield f"{label}'s {CODE} {sys.version_info[0]}.{sys.version_info[1]}", _checksum(code_text(value))
        inner, used = _unchanged([value], dict(variables_of(value))), frozenset(_names_behind([value]))
    elif inspect.ismodule(value):
        if is_user_module(value.__name__):
            inner, used = _attributes_used(value, [], used)
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield label, value.__name__
        if inspect.isclass(value) and is_user_module(value.__module__):
            inner, used = _attributes_used(value, [], used)
    elif callable(value) and hasattr(value, "__dict__"):
        yield label, type(value).__name__
        inner, used = _parts_of_callable(value, used)
    elif isinstance(value, list | tuple):
        inner = {f"item {i}": item for i, item in enumerate(value[:_LONGEST_TEXT])}
    elif isinstance(value, Mapping):  # if the code names none of its keys, it takes them all, as in **options
        inner = {key: value[key] for key in sorted(used) if key in value}
        if not inner and "get" not in used:
            inner = {key: item for key, item in islice(value.items(), _LONGEST_TEXT) if is_plain(key)}
    else:
        inner, used = _attributes_used(value, [], used)
    for name, item in inner.items():
        yield from _describe(f"{label}'s {name}", item, seen, used, depth + 1)


def _names_behind(functions: Iterable[Any]) -> set[str]:
    """The names in `functions`, and in the program's functions that they call and may hand their options to."""
    found = list(functions)
    for function in found:
        called = (item for _, item in variables_of(function) if inspect.isfunction(item))
        found += [item for item in called if is_user_module(item.__module__) and item not in found]
    return set().union(*map(names_in, found)) - set().union(*map(assigned_by, found))


def _unchanged(functions: Collection[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Less what the functions themselves change, such as a count of their calls or a log."""
    assigned, filled = (set[str]().union(*map(names, functions)) for names in (assigned_by, filled_by))
    changed = {name for name in filled if isinstance(named.get(name), list | dict | np.ndarray)} | assigned
    return {name: value for name, value in named.items() if name not in changed}


def _parts_of_callable(value: Any, used: frozenset[str]) -> tuple[dict[str, Any], frozenset[str]]:
    """Its own `forward` and those that it inherits, with what they use."""
    name = "forward" if hasattr(type(value), "forward") else "__call__"
    kinds = [kind for kind in type(value).__mro__ if name in vars(kind) and kind is not Module]
    own = [call for kind in kinds if (call := function_in(vars(kind)[name])) and not is_built_in(call)]
    parts: dict[str, Any] = {}
    if len(own) < len(kinds) or not own:
        parts = {name: item for name, item in vars(value).items() if name != "training" and name[0] != "_"}
    if not own:
        return parts, used
    attributes, used = _attributes_used(value, own)
    calls = {"inherited " * i + "forward": call for i, call in enumerate(own)}
    return _unchanged(own, parts) | attributes | calls, used


def _attributes_used(
    owner: Any, methods: Iterable[Any], used: frozenset[str] = frozenset()
) -> tuple[dict[str, Any], frozenset[str]]:
    """Those among `used`, or named by the `methods` or by others that they name. No property is run."""
    methods, found = list(methods), dict[str, Any]()
    is_own = inspect.ismodule(owner) or is_user_module((owner if inspect.isclass(owner) else type(owner)).__module__)
    held = getattr(owner, "__dict__", {})
    while True:
        used |= _names_behind(methods)
        names = [name for name in sorted(used - {"training"}) if name not in found and (is_own or name in held)]
        new = {name: item for name in names if (item := inspect.getattr_static(owner, name, owner)) is not owner}
        if not new:
            return _unchanged(methods, found), used
        for name, item in new.items():
            found[name] = getattr(owner, name, None) if inspect.ismemberdescriptor(item) else function_in(item) or item
        methods += [item for name in new if inspect.isfunction(item := found[name]) and is_user_module(item.__module__)]


def _array_text(array: Any) -> str:
    """A tensor may have been computed on another cluster, so few of its digits count."""
    if getattr(array, "requires_grad", False) or array.size > _LARGEST_ARRAY or array.dtype.kind not in "biufcV":
        return f"an array of shape {array.shape}"
    values = np.asarray(array).astype(complex if array.dtype.kind == "c" else float).ravel()
    digits = 4 if isinstance(array, Tensor) else 6
    if isinstance(array, Tensor) and array.dtype.kind not in "biu" and array.size > _LONGEST_TEXT:
        mean = np.average(abs(values), weights=np.arange(array.size) + 1)
        return f"an array of shape {array.shape} and weighted mean {mean:.4g}"
    return _shorten(f"[{', '.join(f'{number:.{digits}g}' for number in values)}]")


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]}... (checksum {_checksum(text)})"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
