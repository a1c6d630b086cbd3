"""Turns a call's NumPy arrays and Python numbers into tensors, so that new values need no new recording."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from locograd._base.dtypes import as_dtype
from locograd._graph import KERNEL_FLOATS, Spec
from locograd._ops.layout import alias
from locograd._ops.math.elementwise import WeakNode
from locograd._ops.sources import literal
from locograd._tensor.evaluation import from_array
from locograd._tensor.labels import is_labelled
from locograd._tensor.tensor import Tensor, node_of, unwrap_labelled
from locograd._transforms.pytrees import tree_leaves, tree_with_leaves


class Number(Tensor):
    """A Python number as a tensor. Like the number, it takes the dtype of what it meets, and never changes in place."""

    __slots__ = ()


def _as_number(tensor: Tensor) -> Number:
    node = alias(tensor._node, tracked=False)
    node.__class__ = WeakNode
    return Number(node)


def _operator(name: str) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result = getattr(Tensor, name)(*operands)
        is_number = all(type(operand) in (Number, bool, int, float, complex) for operand in operands)
        return _as_number(result) if is_number else result

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Number, f"__r{_name}__", _operator(f"__r{_name}__"))
    for _form in ("", "i"):
        setattr(Number, f"__{_form}{_name}__", _operator(f"__{_name}__"))
for _name in ("__neg__", "__pos__", "__abs__"):
    setattr(Number, _name, _operator(_name))


def with_tensors(tree: Any, copies: list[Any]) -> Any:
    """`tree` with tensors for its arrays and numbers. What had to be made anew is added to `copies`."""
    made: Any
    if isinstance(tree, Tensor | type):
        return tree
    if type(tree) is np.ndarray and tree.dtype in KERNEL_FLOATS:  # the commonest, which needs no checks
        copies.append(made := Tensor(from_array(tree.copy(), Spec.of(tree.shape, tree.dtype))))
        return made
    if type(tree) in (float, complex) or (type(tree) is int and -(1 << 63) <= tree < 1 << 63):
        return _as_number(Tensor(literal(tree, as_dtype(type(tree)))))
    if isinstance(tree, tuple | list | dict):
        old = list(tree.values() if isinstance(tree, dict) else tree)
        items = [with_tensors(item, copies) for item in old]
        if all(new is item for new, item in zip(items, old, strict=True)):
            return tree
        if isinstance(tree, dict):
            made = copy.copy(tree)
            for name, item in zip(tree, items, strict=True):
                made[name] = item
        else:
            made = type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    elif is_labelled(tree):
        leaves = [unwrap_labelled(leaf) for leaf in tree_leaves(tree)]
        return tree_with_leaves(
            tree, (with_tensors(leaf if isinstance(leaf, Tensor) else leaf.data, copies) for leaf in leaves)
        )
    elif hasattr(tree, "__array__") and getattr(getattr(tree, "dtype", None), "kind", "f") in "biufcV":
        made = Tensor(node_of(tree))
    else:
        return tree
    copies.append(made)
    return made
