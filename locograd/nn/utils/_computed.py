"""Attributes of a module that are computed from its parameters whenever they are read, as a normalised weight is."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from locograd._base.errors import ArgumentError
from locograd._base.modes import ModeScope
from locograd._graph import grad_mode
from locograd._tensor.tensor import Tensor
from locograd.nn._module import Module
from locograd.nn._parameter import Parameter

# The calls under way: each one's module, its grad mode, and the values that it has read.
_CALLS: ContextVar[tuple[tuple[Module, bool, dict[str, Tensor]], ...]] = ContextVar("calls", default=())


class Formula:
    """Says how one attribute is computed."""

    def value(self, module: Module, name: str, is_called: bool) -> Tensor:
        """`is_called` says whether the module's call is under way."""
        raise NotImplementedError

    def assign(self, module: Module, name: str, value: Any) -> None:
        raise ArgumentError(f"{name} is computed from other parameters; change those, or remove its normalisation")


class _WithFormulas(Module):
    """Comes before a module's own class. A call computes each attribute once, however often it reads it."""

    _formulas: dict[str, Formula]
    _own_class: type[Module]

    def __getattr__(self, name: str) -> Any:
        if (formula := vars(self).get("_formulas", {}).get(name)) is None:
            fallback: Callable[[str], Any] = getattr(super(), "__getattr__", super().__getattribute__)
            return fallback(name)
        for module, is_tracked, values in reversed(_CALLS.get()):
            if module is self:
                if name not in values:
                    with ModeScope((grad_mode, is_tracked or grad_mode.get())):  # the first read may be under no_grad
                        values[name] = formula.value(self, name, is_called=True)
                return values[name]
        return formula.value(self, name, is_called=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if formula := vars(self).get("_formulas", {}).get(name):
            formula.assign(self, name, value)
        else:
            super().__setattr__(name, value)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        with ModeScope((_CALLS, (*_CALLS.get(), (self, grad_mode.get(), {})))):
            return super().__call__(*inputs, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._own_class,), self.__getstate__()  # its class has no name to be imported by


@cache
def _class_with_formulas(kind: type) -> type[Module]:
    return type(kind.__name__, (_WithFormulas, kind), {"_own_class": kind, "__module__": kind.__module__})


def _blank(kind: type) -> Module:
    return object.__new__(_class_with_formulas(kind))


def formula_of(module: Module, name: str) -> Formula | None:
    return module._formulas.get(name) if isinstance(module, _WithFormulas) else None


def parameter_of(function: str, module: Module, name: str) -> Parameter:
    """The parameter that is to give way to a formula."""
    if formula_of(module, name):
        raise ArgumentError(f"{function}: {name} of this {type(module).__name__} is already computed from others")
    if not isinstance(value := vars(module).get(name), Parameter):
        raise ArgumentError(f"{function}: this {type(module).__name__} has no parameter {name!r}")
    return value


def parameter_like(value: Tensor, old: Tensor) -> Parameter:
    return Parameter(value.detach(), old.requires_grad, dtype=value.dtype)


def add_formula(module: Module, name: str, formula: Formula) -> None:
    delattr(module, name)
    if not isinstance(module, _WithFormulas):
        kind: type = type(module)
        module.__class__ = _class_with_formulas(kind)
    vars(module)["_formulas"] = {**vars(module).get("_formulas", {}), name: formula}


def remove_formula(module: Module, name: str, parameter: Parameter) -> None:
    assert isinstance(module, _WithFormulas)
    module._formulas = {other: formula for other, formula in module._formulas.items() if other != name}
    if not module._formulas:
        del module._formulas
        module.__class__ = module._own_class  # type: ignore[assignment]
    setattr(module, name, parameter)
