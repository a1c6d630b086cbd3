"""Walks, snapshots and serializes the attributes of users' metrics, callbacks and losses, however they are nested."""

import dataclasses
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError
from locograd._base.user_code import is_user_module as is_user_module
from locograd._ops.layout import skip_aliases
from locograd._tensor.tensor import Tensor, node_of

_KIND = "locograd_kind"  # marks, in a state, a type that JSON lacks
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_PLAIN = (int, float, complex, str, type(None))
_LARGEST_ARRAY = 64 << 20  # bytes; a larger one is taken for data
UNSAVED = {_KIND: "unsaved"}


def is_built_in(function: Any) -> bool:
    """Whether locograd defines it, in whichever of its modules."""
    return str(function.__module__).partition(".")[0] == "locograd"


def _is_record(value: Any) -> bool:
    """Whether it is an object that only holds state, unlike a model, a file or a client."""
    if callable(value) or not hasattr(value, "__dict__"):
        return False
    is_plain = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    return is_plain or hasattr(type(value), "_is_record") or is_user_module(type(value).__module__)


def walk(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    """`values` and all that they hold, but for numbers and strings."""
    for value in values:
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict | list | tuple | deque):
            yield from walk(value.values() if isinstance(value, dict) else value, seen)
        elif not isinstance(value, Tensor) and _is_record(value):
            yield from walk([vars(value)], seen)


class ContentsSnapshot:
    """The present contents of some tensors, arrays and containers, which `restore` puts back in place."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._contents: list[tuple[Any, Any]] = []
        for value in values:
            if isinstance(value, Tensor):
                self._contents.append((value, value._node))
            elif isinstance(value, CellType):
                self._contents.append((value, value.cell_contents))
            elif isinstance(value, dict | list | set | deque) or (_is_small_array(value) and value.flags.writeable):
                self._contents.append((value, value.copy()))

    def restore(self) -> None:
        for value, contents in self._contents:
            if isinstance(value, Tensor):
                value._node = contents
            elif isinstance(value, CellType):
                value.cell_contents = contents
            else:
                _refill(value, contents)


def _is_small_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_ARRAY


def _refill(container: Any, contents: Any) -> Any:
    if isinstance(container, np.ndarray):
        if container.tobytes() != contents.tobytes():  # it may be a mapped file
            container[...] = contents
    elif isinstance(container, dict):
        for key in [key for key in container if key not in contents]:
            del container[key]
        for key, value in contents.items():
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)
    return container


def to_state(value: Any, others: Collection[int] = ()) -> Any:
    """A copy as tensors and JSON values. What cannot be saved, or has its id among `others`, is `UNSAVED`."""
    return _to_state(value, set(others), lambda array: Tensor(node_of(array)).detach())


def digest(value: Any, others: Collection[int] = ()) -> Any:
    """Like `to_state`, but with a checksum for each array: enough to notice a change, and it keeps no value alive."""

    def mark(array: Any) -> Any:
        return skip_aliases(array._node).serial if isinstance(array, Tensor) else zlib.crc32(array.tobytes())

    return _to_state(value, set(others), mark)


def _to_state(value: Any, others: set[int], store_array: Callable[[Any], Any]) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {_KIND: "scalar", "dtype": value.dtype.name, "value": value.item()}
    if isinstance(value, _PLAIN):
        return value
    if id(value) in others:
        return UNSAVED
    if isinstance(value, Tensor):
        return store_array(value)
    if isinstance(value, np.ndarray):
        is_savable = _is_small_array(value) and value.dtype.kind in "biufc"
        return {_KIND: "array", "value": store_array(value)} if is_savable else UNSAVED

    def inner(item: Any) -> Any:
        return _to_state(item, others, store_array)

    others.add(id(value))  # it may hold itself
    try:
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: inner(item) for key, item in value.items()}
        if isinstance(value, dict):
            return {_KIND: "dict", "value": [[inner(key), inner(item)] for key, item in value.items()]}
        if isinstance(value, list):
            return list(map(inner, value))
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {_KIND: name, "value": list(map(inner, value)), "longest": getattr(value, "maxlen", None)}
        if hasattr(type(value), "load_state_dict") and (state := value.state_dict()):
            return {_KIND: "state", "value": inner(state)}
        return {_KIND: "object", "value": inner(vars(value))} if _is_record(value) else UNSAVED
    finally:
        others.remove(id(value))


def count_opaque_items(state: Any, is_listed: bool = False) -> int:
    """How many items of the sequences in a state cannot be made again, only filled into an existing object."""
    if isinstance(state, list):
        return sum(count_opaque_items(item, True) for item in state)
    if not isinstance(state, dict):
        return 0
    if is_listed and _needs_an_object(state):
        return 1
    return sum(count_opaque_items(item, is_listed) for item in state.values())


def _needs_an_object(state: Any) -> bool:
    return isinstance(state, dict) and state.get(_KIND) in ("unsaved", "state", "object")


def restore(table: dict[Any, Any], state: dict[Any, Any]) -> None:
    """Set the entries that `state` has. Containers and objects that are there are filled: others may refer to them."""
    for key, item in state.items():
        present = table[key] if key in table or getattr(table, "default_factory", None) else None
        if present is not None or not _needs_an_object(item):
            table[key] = _from_state(item, present)


def _from_state(state: Any, present: Any) -> Any:
    if isinstance(state, Tensor):
        return np.array(state) if isinstance(present, np.ndarray) else state.detach()
    if isinstance(state, list):
        items = _items_from_state(state, present)
        return _refill(present, items) if isinstance(present, list) else items
    if not isinstance(state, dict):
        return state
    kind, value = state.get(_KIND), state.get("value")
    if kind in (None, "dict"):
        entries = state if kind is None else {_from_state(key, None): item for key, item in value or ()}
        table = present if isinstance(present, dict) else {}
        for key in [key for key in table if key not in entries]:
            del table[key]
        restore(table, entries)
        return table
    if kind in ("scalar", "array"):
        return np.dtype(state["dtype"]).type(value) if kind == "scalar" else np.array(value)
    if kind in _SEQUENCES:
        items = _items_from_state(state["value"], present)
        if isinstance(present, set | deque):
            return _refill(present, items)
        if hasattr(present, "_fields"):
            return type(present)(*items)
        return deque(items, state["longest"]) if kind == "deque" else _SEQUENCES[kind](items)
    if present is None:
        raise ArgumentError(
            "the state lists objects that cannot be made again; have the metric or callback that keeps them "
            "write state_dict and load_state_dict"
        )
    if kind == "state":
        present.load_state_dict(_from_state(value, None))
    elif kind == "object":
        restore(vars(present), state["value"])
    return present


def _items_from_state(items: list[Any], present: Any) -> list[Any]:
    """Only objects are reused: one list may stand at several places of another."""
    there = list(present) if isinstance(present, list | tuple | deque) else []
    return [
        _from_state(item, there[i] if i < len(there) and count_opaque_items(item, True) else None)
        for i, item in enumerate(items)
    ]
