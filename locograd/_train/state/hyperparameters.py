"""The plain Python values that steer a run: for a replay to put back, and for a checkpoint to keep."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from locograd._tensor.tensor import Tensor
from locograd._train.state.attributes import is_users
from locograd.nn import Module

if TYPE_CHECKING:
    from locograd._train.run import Run


class Settings:
    """The options of a run, and the attributes of its modules and its schedule, as they are now."""

    def __init__(self, run: Run) -> None:
        modules = [module for root in _roots(run).values() for module in root.modules()]
        owners = modules if run.scheduler is None else [*modules, run.scheduler]
        tables: list[Any] = [*run.optimizer.param_groups, *map(vars, owners)]
        self._values = {(id(table), name): (table, value) for table in tables for name, value in _plain(table)}
        self._values[id(run), "clip_grad_norm"] = (vars(run), run.clip_grad_norm)

    def without(self, earlier: Settings) -> Settings:
        """Drop those that have not changed since."""
        old = earlier._values
        self._values = {key: item for key, item in self._values.items() if key not in old or old[key][1] != item[1]}
        return self

    def __bool__(self) -> bool:
        return bool(self._values)

    def apply(self) -> None:
        for (_, name), (table, value) in self._values.items():
            table[name] = value


class Adjustments:
    """What has changed on a model since its run began: frozen weights, and attributes such as a dropout's `p`.

    Only what differs from the beginning is kept; the rest is the script's.
    """

    def __init__(self, run: Run) -> None:
        self._first = _values(run)
        self._repeated: set[str] = set()  # a model that an earlier trainer left may have begun with them

    def made_to(self, run: Run) -> dict[str, Any]:
        first = {key: value for key, value in self._first.items() if key not in self._repeated}
        return {key: value for key, value in _values(run).items() if key not in first or first[key] != value}

    def of_the_model(self, run: Run, used: Collection[str]) -> dict[str, Any]:
        """Its options at the beginning, by their names in a message. Of the program's own layers, those `used`."""
        own = {key for key, owner in _owners(run) if is_users(type(owner).__module__)}
        keys = (key.rpartition(":") for key in self._first if key.startswith("model."))
        options = [
            f"{owner}:{name}" for owner, _, name in keys if name != "training" and (name in used or owner not in own)
        ]
        return {named(key): self._first[key] for key in options}

    def repeat(self, run: Run, made: Mapping[str, Any]) -> None:
        owners = dict(_owners(run))
        self._repeated = set(made)
        for key, value in made.items():
            owner, _, name = key.rpartition(":")
            if owner in owners:
                setattr(owners[owner], name, value)


def named(key: str) -> str:
    """An adjustment's name in a message."""
    owner, _, name = key.rpartition(":")
    return name if owner == "run" else f"{owner.rstrip('.')}.{name}"


def _roots(run: Run) -> dict[str, Module]:
    return {role: root for role in ("model", "loss") if isinstance(root := getattr(run, role, None), Module)}


def _owners(run: Run) -> Iterator[tuple[str, Any]]:
    for role, root in _roots(run).items():
        for name, owner in (*root.named_modules(), *root.named_parameters()):
            yield f"{role}.{name}", owner
    yield "run", run
    if hasattr(loss := getattr(run, "loss", None), "__dict__") and not isinstance(loss, Module):
        yield "loss.", loss


def _attributes_of(owner: Any, run: Run) -> Mapping[str, Any]:
    if owner is run:
        return {"clip_grad_norm": owner.clip_grad_norm}
    return {"requires_grad": owner.requires_grad} if isinstance(owner, Tensor) else vars(owner)


def _values(run: Run) -> dict[str, Any]:
    return {
        f"{key}:{name}": value.item() if isinstance(value, np.generic) else value
        for key, owner in _owners(run)
        for name, value in _plain(_attributes_of(owner, run))
        if not name.startswith("_")
    }


def _plain(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in table.items() if _is_plain(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)
