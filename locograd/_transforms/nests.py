"""Nests: tuples, lists and dicts of values, to any depth. None is an empty nest."""

from collections.abc import Callable, Iterable
from typing import Any

from locograd._errors import ShapeError
from locograd._tensor import Tensor, node_of


def _is_array(nest: Any) -> bool:
    """A list of numbers is one array."""
    return isinstance(nest, list) and bool(nest) and all(isinstance(item, int | float) for item in nest)


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(function, value) for key, value in nest.items()}
    if _is_array(nest):
        return function(nest)
    if isinstance(nest, tuple | list):
        items = [mapped(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return None if nest is None else function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found


def refilled(nest: Any, values: Iterable[Any]) -> Any:
    """A nest like `nest`, with `values` as its leaves."""
    remaining = iter(values)
    return mapped(lambda _: next(remaining), nest)


def ordered_like(nest: Any, model: Any) -> Any:
    """`nest` with its dicts' keys in the order of those of `model`.

    Where `model` has a list of numbers, a sequence in `nest` becomes one array too.
    """
    if _is_array(model) and isinstance(nest, tuple | list):
        return Tensor(node_of(nest))
    if isinstance(nest, dict) and isinstance(model, dict):
        if nest.keys() != model.keys():
            raise ShapeError(f"dicts with the keys {list(model)} and {list(nest)} do not correspond")
        return {key: ordered_like(nest[key], value) for key, value in model.items()}
    if isinstance(nest, tuple | list) and isinstance(model, tuple | list) and len(nest) == len(model):
        items = [ordered_like(*pair) for pair in zip(nest, model, strict=True)]
        return items if isinstance(model, list) else tuple(items)
    return nest
