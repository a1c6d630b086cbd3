"""A chain of modules."""

from collections.abc import Iterator, Mapping
from typing import Any

from locograd._errors import UnsupportedTypeError
from locograd.nn._module import Module


class Sequential(Module):
    """Calls its modules in turn. They are named 0, 1, ..., or by the keys of one mapping."""

    def __init__(self, *modules: Any) -> None:
        named = modules[0] if len(modules) == 1 and isinstance(modules[0], Mapping) else dict(enumerate(modules))
        for name, module in named.items():
            self._add(str(name), module)

    def _add(self, name: str, module: Any) -> None:
        if not isinstance(module, Module):
            raise UnsupportedTypeError(f"Sequential takes modules, one an argument, and {module!r} is not one")
        setattr(self, name, module)

    def append(self, module: Module) -> "Sequential":
        self._add(str(len(self)), module)
        return self

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __len__(self) -> int:
        return len(list(self.children()))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self.named_children())[index]))
        return list(self.children())[index]
