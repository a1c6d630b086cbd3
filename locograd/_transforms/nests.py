"""Nests: tuples, lists and dicts of values, to any depth. None is an empty nest."""

from collections.abc import Callable, Iterable
from typing import Any


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(function, value) for key, value in nest.items()}
    if isinstance(nest, list) and nest and all(isinstance(item, int | float) for item in nest):
        return function(nest)  # a list of numbers is an array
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
    """`nest` with its dicts' keys in the order of those of `model`, as far as they are the same."""
    if isinstance(nest, dict) and isinstance(model, dict) and nest.keys() == model.keys():
        return {key: ordered_like(nest[key], value) for key, value in model.items()}
    if isinstance(nest, tuple | list) and isinstance(model, tuple | list) and len(nest) == len(model):
        items = [ordered_like(*pair) for pair in zip(nest, model, strict=True)]
        return items if isinstance(model, list) else tuple(items)
    return nest
