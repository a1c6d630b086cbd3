"""One way to read and to change whatever holds a function's Python values."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

MISSING: Any = object()


class Table(NamedTuple):
    """Something that holds values, and that a function may assign to: a dict, a list, a cell or an object."""

    holder: Any
    names: tuple[str, ...] | None = None  # those of a dict's entries, or of an object's attributes, that matter
    counter: str = ""  # its name, if the code only adds to it

    def contents(self) -> dict[Any, Any]:
        holder = self.holder
        if isinstance(holder, list | deque):
            return dict(enumerate(holder))
        if self.names is None:
            return dict(holder)
        look_up = holder.get if isinstance(holder, dict) else partial(attribute_of, holder)
        return {name: value for name in self.names if (value := look_up(name, MISSING)) is not MISSING}

    def is_derived(self, name: Any) -> bool:
        """Whether it is a property that nobody can assign to."""
        member = getattr(type(self.holder), name, None) if self.names else None
        return isinstance(member, property) and member.fset is None

    def put(self, name: Any, value: Any) -> None:
        """`MISSING` deletes an entry. A list grows and shrinks at its end."""
        holder = self.holder
        if isinstance(holder, list | deque) and (value is MISSING or name >= len(holder)):
            holder.pop() if value is MISSING else holder.append(value)
        elif isinstance(holder, list | deque | dict):
            holder.__delitem__(name) if value is MISSING else holder.__setitem__(name, value)
        else:
            delattr(holder, name) if value is MISSING else setattr(holder, name, value)


def attribute_of(holder: Any, name: str, default: Any) -> Any:
    try:
        return vars(holder)[name] if isinstance(holder, type) else getattr(holder, name)
    except (KeyError, AttributeError, ValueError):  # the last is that of an empty cell
        return default
