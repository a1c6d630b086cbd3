"""Nests: tuples, lists, dicts and Datasets of values, to any depth. None is an empty nest."""

from collections.abc import Callable, Iterable
from typing import Any

from locograd._base.dtypes import FLOATS
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import labelled_like
from locograd._tensor.labels import align_to, is_dataset
from locograd._tensor.tensor import Tensor, node_of


def _is_array(nest: Any) -> bool:
    """A list of numbers is one array."""
    return isinstance(nest, list) and bool(nest) and all(isinstance(item, int | float) for item in nest)


def _numbers_in(dataset: Any) -> dict[Any, Any]:
    return {name: v for name, v in dataset.data_vars.items() if v.dtype.kind in "biu" or v.dtype in FLOATS}


def tree_map(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: tree_map(function, value) for key, value in nest.items()}
    if _is_array(nest):
        return function(nest)
    if isinstance(nest, tuple | list):
        items = [tree_map(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if is_dataset(nest):
        variables = {**nest.data_vars, **tree_map(function, _numbers_in(nest))}
        attached = {name for variable in nest.data_vars.values() for name in variable.coords}
        return type(nest)(variables, {name: nest[name] for name in nest.coords if name not in attached}, nest.attrs)
    return None if nest is None else function(nest)


def tree_leaves(nest: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    tree_map(note, nest)
    return found


def tree_with_leaves(nest: Any, values: Iterable[Any]) -> Any:
    """A nest like `nest`, and with its labels, that has `values` as its leaves."""
    remaining = iter(values)
    return tree_map(lambda leaf: labelled_like(leaf, next(remaining)), nest)


def ordered_like(name: str, nest: Any, model: Any) -> Any:
    """`nest` with its keys, dimensions and labels in the order of those of `model`.

    Where `model` has a list of numbers, a sequence in `nest` becomes one array too.
    """
    if _is_array(model) and isinstance(nest, tuple | list):
        return Tensor(node_of(nest))
    nest, model = (_numbers_in(side) if is_dataset(side) else side for side in (nest, model))
    if isinstance(nest, dict) and isinstance(model, dict):
        if nest.keys() != model.keys():
            raise ShapeError(f"dicts with the keys {list(model)} and {list(nest)} do not correspond")
        return {key: ordered_like(name, nest[key], value) for key, value in model.items()}
    if isinstance(nest, tuple | list) and isinstance(model, tuple | list) and len(nest) == len(model):
        items = [ordered_like(name, *pair) for pair in zip(nest, model, strict=True)]
        return items if isinstance(model, list) else tuple(items)
    if isinstance(nest, tuple | list) and hasattr(model, "shape"):
        return Tensor(node_of(nest))
    return align_to(name, nest, model)
