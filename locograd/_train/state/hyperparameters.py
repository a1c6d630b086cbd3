"""Finds the plain Python values that steer a run, such as a dropout's `p`, and tracks changes to them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from locograd._train.schedulers import members
from locograd._train.state.attributes import is_user_module
from locograd.nn import Module

Roots: TypeAlias = Mapping[str, Any]  # the "model", the "loss" if it is known, and the "run"


class HyperparameterSnapshot:
    """The present options of a run, its modules, its optimizer's `groups` and its scheduler, to go back to."""

    def __init__(self, roots: Roots, groups: Sequence[dict[str, Any]], scheduler: Any) -> None:
        modules = [module for root in roots.values() if isinstance(root, Module) for module in root.modules()]
        tables: list[Any] = [*groups, *map(vars, [*modules, *members(scheduler), *roots["run"]._averagers()])]
        self._values = {(id(table), name): (table, value) for table in tables for name, value in _plain_items(table)}
        self._values[id(roots["run"]), "clip_grad_norm"] = (vars(roots["run"]), roots["run"].clip_grad_norm)

    def keep_changed_since(self, earlier: "HyperparameterSnapshot") -> bool:
        """Drop the values that `earlier` has too. Says whether any is left."""
        old = earlier._values
        self._values = {key: item for key, item in self._values.items() if key not in old or old[key][1] != item[1]}
        return bool(self._values)

    def restore(self) -> None:
        for (_, name), (table, value) in self._values.items():
            table[name] = value


class HyperparameterChanges:
    """What has changed since a run began, such as a frozen weight, for a checkpoint. The script sets the rest."""

    def __init__(self, roots: Roots) -> None:
        self._first = _values(roots)
        self._loaded: set[str] = set()  # a model that an earlier trainer left may have begun with them

    def so_far(self, roots: Roots) -> dict[str, Any]:
        first = {key: value for key, value in self._first.items() if key not in self._loaded}
        return {key: value for key, value in _values(roots).items() if key not in first or first[key] != value}

    def first_model_options(self, roots: Roots, used: Collection[str]) -> dict[str, Any]:
        """The model's options at the start, by `display_name`. Of the program's own layers, only those `used`."""
        own = {key for key, owner, _ in _owners(roots) if is_user_module(type(owner).__module__)}
        keys = (key.rpartition(":") for key in self._first if key.startswith("model."))
        options = [
            f"{owner}:{name}" for owner, _, name in keys if name != "training" and (name in used or owner not in own)
        ]
        return {display_name(key): self._first[key] for key in options}

    def undo(self, roots: Roots) -> None:
        self.load(roots, {key: self._first[key] for key in self.so_far(roots) if key in self._first})

    def load(self, roots: Roots, changes: Mapping[str, Any]) -> None:
        owners = {key: owner for key, owner, _ in _owners(roots)}
        self._loaded = set(changes)
        for key, value in changes.items():
            owner, _, name = key.rpartition(":")
            if owner in owners:
                setattr(owners[owner], name, value)


def display_name(key: str) -> str:
    """A hyperparameter's name in a message."""
    owner, _, name = key.rpartition(":")
    return name if owner == "run" else f"{owner.rstrip('.')}.{name}"


def _owners(roots: Roots) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Each object that has hyperparameters, with its key and its attributes."""
    for role, root in roots.items():
        if role == "run":
            yield role, root, {"clip_grad_norm": root.clip_grad_norm}
            yield from ((f"EMA {number}", ema, {"decay": ema.decay}) for number, ema in enumerate(root._averagers()))
        elif isinstance(root, Module):
            yield from ((f"{role}.{name}", module, vars(module)) for name, module in root.named_modules())
            yield from ((f"{role}.{n}", p, {"requires_grad": p.requires_grad}) for n, p in root.named_parameters())
        elif hasattr(root, "__dict__"):
            yield f"{role}.", root, vars(root)


def _values(roots: Roots) -> dict[str, Any]:
    return {
        f"{key}:{name}": value.item() if isinstance(value, np.generic) else value
        for key, _, attributes in _owners(roots)
        for name, value in _plain_items(attributes)
        if not name.startswith("_")
    }


def _plain_items(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in table.items() if _is_plain(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.number | np.bool_)
