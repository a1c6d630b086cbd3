"""A weak set for objects of which each step makes and drops hundreds."""

from typing import Generic, TypeVar
from weakref import ref

_Item = TypeVar("_Item")


class FastWeakSet(Generic[_Item]):
    """Unlike `weakref.WeakSet`, it runs no Python when a member dies, and any thread may list it at any time."""

    def __init__(self) -> None:
        self._references: dict[ref[_Item], None] = {}
        self._forget = self._references.pop

    def add(self, item: _Item) -> None:
        self._references[ref(item, self._forget)] = None

    def __contains__(self, item: _Item) -> bool:
        return ref(item) in self._references

    def members(self) -> list[_Item]:
        return [item for reference in list(self._references) if (item := reference()) is not None]
