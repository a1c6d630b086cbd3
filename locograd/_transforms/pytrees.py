"""Pytrees, as in JAX: tuples, lists, dicts and xarray Datasets of values, to any depth. None is an empty tree."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from locograd._base.dtypes import INEXACT
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import labelled_like
from locograd._tensor.labels import align_to, is_dataset, is_labelled
from locograd._tensor.tensor import Tensor, node_of, unwrap_labelled


def _is_array(tree: Any) -> bool:
    """A list of numbers is one array."""
    return isinstance(tree, list) and bool(tree) and all(isinstance(item, int | float | complex) for item in tree)


def _numbers_in(dataset: Any) -> dict[Any, Any]:
    return {name: v for name, v in dataset.data_vars.items() if v.dtype.kind in "biu" or v.dtype in INEXACT}


def tree_map(function: Callable[[Any], Any], tree: Any, keep_datasets: bool = True) -> Any:
    if isinstance(tree, dict):
        return {key: tree_map(function, value, keep_datasets) for key, value in tree.items()}
    if _is_array(tree):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [tree_map(function, item, keep_datasets) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if is_dataset(tree) and not keep_datasets:
        return tree_map(function, _numbers_in(tree))
    if is_dataset(tree):
        variables = {**tree.data_vars, **tree_map(function, _numbers_in(tree))}
        attached = {name for variable in tree.data_vars.values() for name in variable.coords}
        return type(tree)(variables, {name: tree[name] for name in tree.coords if name not in attached}, tree.attrs)
    return None if tree is None else function(tree)


def tree_leaves(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    tree_map(note, tree)
    return found


def tree_copy(tree: Any) -> Any:
    """A tree of equal values, that a function can change in place while `tree` stays as it is."""

    def copied(leaf: Any) -> Any:
        if isinstance(data := unwrap_labelled(leaf), Tensor):  # a parameter, or a number under `jit`, stays one
            return labelled_like(leaf, Tensor(data._node)) if type(data) is Tensor else leaf
        return leaf.copy() if isinstance(leaf, np.ndarray | list) or is_labelled(leaf) else leaf

    return tree_map(copied, tree)


def tree_with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree like `tree`, and with its labels, that has `values` as its leaves."""
    remaining = iter(values)
    return tree_map(lambda leaf: labelled_like(leaf, next(remaining)), tree)


def tree_unlabelled(tree: Any, values: Iterable[Any]) -> Any:
    """Like `tree_with_leaves` for values of other shapes: they get no labels, and a Dataset becomes a dict."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree, keep_datasets=False)


def ordered_like(name: str, tree: Any, model: Any) -> Any:
    """`tree` with its keys, dimensions and labels in the order of those of `model`.

    Where `model` has a list of numbers, a sequence in `tree` becomes one array too.
    """
    if _is_array(model) and isinstance(tree, tuple | list):
        return Tensor(node_of(tree))
    tree, model = (_numbers_in(side) if is_dataset(side) else side for side in (tree, model))
    if isinstance(tree, dict) and isinstance(model, dict):
        if tree.keys() != model.keys():
            raise ShapeError(f"dicts with the keys {list(model)} and {list(tree)} do not correspond")
        return {key: ordered_like(name, tree[key], value) for key, value in model.items()}
    if isinstance(tree, tuple | list) and isinstance(model, tuple | list) and len(tree) == len(model):
        items = [ordered_like(name, *pair) for pair in zip(tree, model, strict=True)]
        return items if isinstance(model, list) else tuple(items)
    if isinstance(tree, tuple | list) and hasattr(model, "shape"):
        return Tensor(node_of(tree))
    return align_to(name, tree, model)
