"""Templates for what a traced function returns or assigns: they build it again, around each call's own tensors."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from locograd._autodiff.jitted import TracerError
from locograd._tensor.labels import is_labelled
from locograd._tensor.tensor import Tensor, unwrap_labelled
from locograd._transforms.jitting.closure import Closure, Usage
from locograd._transforms.jitting.libraries import is_value
from locograd._transforms.jitting.tables import MISSING
from locograd._transforms.pytrees import tree_leaves, tree_with_leaves

# Takes the objects of a call's closure, and the tensors that the call made.
Template: TypeAlias = Callable[[Sequence[Any], Sequence[Tensor]], Any]


def template_of(value: Any, closure: Closure, made: dict[Tensor, int], shared: list[Any] | None = None) -> Template:
    """Numbers the tensors in `value` that `closure` lacks, in `made`. The template holds no tensor's value.

    Objects that it cannot make anew, though they may change, are added to `shared`.
    """
    if (number := closure.numbers.get(id(value))) is not None:
        return lambda objects, _: objects[number]
    if isinstance(value, Tensor):
        position = made.setdefault(value, len(made))
        return lambda _, tensors: tensors[position]
    if isinstance(value, np.ndarray):
        array = value.copy()
        return lambda *_: array.copy()
    if parts := _take_apart(value):
        build, templates = parts[0], [template_of(item, closure, made, shared) for item in parts[1]]
        return lambda *given: build([template(*given) for template in templates])
    if holds_tensors(value):
        raise TracerError(
            f"a jitted function cannot return or keep a new {type(value).__name__} that holds tensors; use tuples, "
            "lists, dicts or dataclasses, and make modules before the call"
        )
    if shared is not None and not _is_constant(value):
        shared.append(value)
    return lambda *_: value


def _is_constant(value: Any) -> bool:
    is_code = isinstance(value, type | ModuleType | np.ufunc) or inspect.isroutine(value)
    return is_code or value is None or value is MISSING or type(value) in (slice, type(...)) or is_value(type(value))


def holds_tensors(value: Any) -> bool:
    return bool(Closure(value, Usage()).tensors)


def _take_apart(value: Any) -> tuple[Callable[[list[Any]], Any], list[Any]] | None:
    """A function that makes the like of a container from its items, and those items."""
    kind = type(value)
    if isinstance(value, tuple | list):
        return (lambda items: kind(*items)) if hasattr(kind, "_fields") else kind, list(value)
    if is_labelled(value):
        leaves = tree_leaves(value)
        labels = tree_with_leaves(value, (np.broadcast_to(False, leaf.shape) for leaf in leaves))
        data = [inner if isinstance(inner := unwrap_labelled(leaf), Tensor) else leaf.data for leaf in leaves]
        return lambda items: tree_with_leaves(labels, items), data
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"))
    if not is_record and not isinstance(value, dict):
        return None

    def entries(container: Any) -> Any:
        return vars(container) if is_record else container

    def build(items: list[Any]) -> Any:
        result = copy.copy(empty)
        for name, item in zip(names, items, strict=True):
            entries(result)[name] = item
        return result

    empty, names = copy.copy(value), list(entries(value))
    entries(empty).clear()
    return build, list(entries(value).values())
