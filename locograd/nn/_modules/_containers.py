"""Modules that hold other modules, or parameters, by position or by key."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from locograd._base.errors import OutOfRangeError
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter


class _List(Module):
    """The list methods of the containers. Members are attributes named 0, 1, ..., as in PyTorch's `state_dict`."""

    def _members(self) -> dict[str, Any]:
        return self._children()

    def _put(self, name: str, member: Any) -> None:
        self.add_module(name, member)

    def _name(self, index: int) -> str:
        names = list(self._members())
        if not -len(names) <= operator.index(index) < len(names):
            raise OutOfRangeError(f"index {index} is out of range for a {type(self).__name__} of {len(names)}")
        return names[index]

    def _renumber(self, members: list[Any]) -> None:
        for name in self._members():
            delattr(self, name)
        self.extend(members)

    def append(self, member: Any) -> Self:
        """Add a member at the end."""
        number = len(self)
        while hasattr(self, str(number)):  # a slice of a Sequential keeps its names
            number += 1
        self._put(str(number), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        """Add members at the end."""
        for member in list(members):
            self.append(member)
        return self

    def insert(self, index: int, member: Any) -> Self:
        """Add a member before `index`, and renumber the members."""
        *members, added = self.append(member)
        members.insert(index, added)
        self._renumber(members)
        return self

    def pop(self, index: int = -1) -> Any:
        """Remove and return the member at `index`, and renumber the others."""
        member = self[index]
        del self[index]
        return member

    def __iadd__(self, members: Iterable[Any]) -> Self:
        return self.extend(members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members().values())

    def __len__(self) -> int:
        return len(self._members())

    def __getitem__(self, index: int | slice) -> Any:
        return self._slice(index) if isinstance(index, slice) else getattr(self, self._name(index))

    def _slice(self, index: slice) -> Module:
        raise NotImplementedError

    def __setitem__(self, index: int, member: Any) -> None:
        self._put(self._name(index), member)

    def __delitem__(self, index: int | slice) -> None:
        for name in list(self._members())[index] if isinstance(index, slice) else [self._name(index)]:
            delattr(self, name)
        self._renumber(list(self))


class Sequential(_List):
    """Calls its modules in turn, each on the output of the last. They are named 0, 1, ..., or by one dict's keys."""

    def __init__(self, *modules: Any) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        for name, module in named.items():
            self._put(str(name), module)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input

    def _slice(self, index: slice) -> Module:
        return Sequential(dict(list(self._members().items())[index]))


class ModuleList(_List):
    """A list whose modules are trained and saved with the module that holds it."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _slice(self, index: slice) -> Module:
        return ModuleList(list(self)[index])


class ParameterList(_List):
    """A list of parameters. Other arrays become parameters as they are added."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def _members(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Parameter)}

    def _put(self, name: str, member: Any) -> None:
        setattr(self, name, member if isinstance(member, Parameter) else Parameter(member))

    def _slice(self, index: slice) -> Module:
        return ParameterList(list(self)[index])


class ModuleDict(Module):
    """A dict whose modules are trained and saved with the module that holds it."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(() if modules is None else modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules by name."""
        for name, module in dict(modules).items():
            self.add_module(name, module)

    def keys(self) -> Iterable[str]:
        """The modules' names."""
        return self._children().keys()

    def values(self) -> Iterable[Module]:
        """The modules."""
        return self._children().values()

    def items(self) -> Iterable[tuple[str, Module]]:
        """The modules, with their names."""
        return self._children().items()

    def pop(self, name: str) -> Module:
        """Remove and return the module called `name`."""
        module = self[name]
        delattr(self, name)
        return module

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._children())

    def __getitem__(self, name: str) -> Module:
        return self._children()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self.add_module(name, module)

    def __delitem__(self, name: str) -> None:
        self.pop(name)
