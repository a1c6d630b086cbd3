"""Calls a function just before some attributes of some objects are next read or set, at no cost to other objects."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

_ARMED: dict[int, "Traps"] = {}  # by the ids of the objects


class Traps:
    """While it is armed, each object is of a subclass that has properties for `names`. `on_use` must disarm it."""

    def __init__(self, objects: Iterable[Any], names: tuple[str, ...], on_use: Callable[[], None]) -> None:
        self._objects, self._names, self.on_use = list(objects), names, on_use
        self._is_armed = False

    def arm(self) -> None:
        if self._objects and self._is_armed and _ARMED.get(id(self._objects[-1])) is self:
            return
        self._is_armed = True
        for item in self._objects:
            if _ARMED.get(id(item)) is not self:
                getattr(item, self._names[0])  # springs another's trap
                _ARMED[id(item)] = self
            if not hasattr(item, "_plain_class"):
                item.__class__ = _trapped_class(item.__class__, self._names)

    def disarm(self) -> None:
        for item in self._objects if self._is_armed else ():
            if _ARMED.get(id(item)) is self:
                _restore_class(item)
                del _ARMED[id(item)]
        self._is_armed = False


def _restore_class(item: Any) -> None:
    item.__class__ = getattr(item, "_plain_class", type(item))


def _spring(item: Any) -> Any:
    if traps := _ARMED.get(id(item)):  # a copy has the class too
        traps.on_use()
    _restore_class(item)
    return item


def _property(name: str) -> property:
    return property(lambda item: getattr(_spring(item), name), lambda item, value: setattr(_spring(item), name, value))


@lru_cache(maxsize=64)
def _trapped_class(kind: type, names: tuple[str, ...]) -> type:
    members = {"__slots__": (), "__module__": kind.__module__, "_plain_class": kind}
    members |= {name: _property(name) for name in (*names, "__reduce_ex__")}  # copying and pickling begin there
    trapped: type = type(kind)(kind.__name__, (kind,), members)
    return trapped
