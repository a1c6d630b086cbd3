"""`vmap`, as in JAX."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from locograd._autodiff.batching.graphs import batch_nodes, example_of, fitting_batch, varying_nodes
from locograd._autodiff.guards import call_user_function
from locograd._autodiff.tracing import is_tracing
from locograd._base.chunks import as_axis
from locograd._base.errors import ArgumentError, ShapeError
from locograd._base.modes import ModeScope
from locograd._graph import Node
from locograd._ops.movement.shape import move_axes
from locograd._ops.sources import iota
from locograd._tensor.labels import is_dataset, is_labelled, reorder_labels
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, node_of, unwrap_labelled
from locograd._transforms.pytrees import tree_copy, tree_leaves, tree_map
from locograd._transforms.scan_labels import first_labelled, rows_like, stacks_like


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Make a function that applies `f` to each example of a batch, with ops on the whole batch and no loop.

    `f` is recorded once, so it must be pure. Its random draws differ for each example.

    Parameters
    ----------
    f : callable
    in_axes : int, str, None, or a tuple with one for each positional argument
        The axis that holds the batch, or its name in a DataArray or a Dataset. With None, all examples share the
        argument. Tuples, lists and dicts give the parts of an argument their own. Keyword arguments have axis 0.
    out_axes : int, None, or a tuple, list or dict of them
        Where each result has the batch. With None, it must not depend on the example.

    Examples
    --------
    >>> slopes = lg.vmap(lg.grad(lambda w, x: (w * x) ** 2), in_axes=(None, 0))
    >>> slopes(1.0, lg.tensor([1.0, 2.0, 3.0], chunks=2)).compute()
    array([ 2.,  8., 18.])
    """

    @wraps(f)
    def mapped(*arguments: Any, **options: Any) -> Any:
        tree = (arguments, options)
        axes = _axes_of_leaves("in_axes", in_axes, arguments) + _axes_of_leaves("in_axes", 0, options)
        leaves = tree_leaves(tree)
        rows = {i: _batch_first(x, axis) for i, (x, axis) in enumerate(zip(leaves, axes, strict=True))}
        rows = {i: row for i, row in rows.items() if row is not None}
        if (leader := first_labelled(list(rows.values()))) is not None:
            rows = {i: reorder_labels("vmap", row, leader, leader.dims[:1]) for i, row in rows.items()}
        nodes = [node_of(row) for row in rows.values()]
        if not nodes:
            raise ArgumentError("vmap: there is nothing to map over; in_axes must give some argument an axis")
        if len({node.shape[0] for node in nodes}) > 1:
            raise ShapeError(f"vmap: the mapped axes differ in length: {[node.shape[0] for node in nodes]}")
        given = {example_of(node): node for node in (*nodes, iota(nodes[0].shape[0]))}
        *examples, number = given
        inner = dict(zip(rows, rows_like(tuple(rows.values()), map(Tensor, examples)), strict=True))
        remaining = (inner[i] if i in inner else _shared(leaf) for i, leaf in enumerate(leaves))
        positional, named = tree_map(lambda _: next(remaining), tree)
        with ModeScope((is_tracing, True)), STREAM.folding_in(number):
            result = call_user_function(lambda: f(*positional, **named))

        outputs = [node_of(leaf) for leaf in tree_leaves(result)]
        varying = varying_nodes(outputs, list(given))
        leading = max(nodes, key=lambda node: (node.spec.splits(0), node.spec.size))
        batch = fitting_batch(leading.spec.chunks[0], varying)
        new = batch_nodes(varying, given, batch)
        places = zip(outputs, _axes_of_leaves("out_axes", out_axes, result), strict=True)

        def with_batch(leaf: Any) -> Any:
            node, axis = next(places)
            if axis is not None:
                return _batch_at(leaf, new.get(node) or batch.repeat(node), axis, leader)
            if node in new:
                raise ShapeError("vmap: out_axes is None for a result that depends on the example")
            return leaf

        return tree_map(with_batch, result)

    return mapped


def _shared(leaf: Any) -> Any:
    """A change in place must not leave a placeholder in the caller's tensor."""
    return tree_copy(leaf) if isinstance(unwrap_labelled(leaf), Tensor) else leaf


def _axes_of_leaves(name: str, axes: Any, tree: Any) -> list[Any]:
    """One axis for each leaf of `tree`, of which `axes` is a prefix."""
    if axes is None or (isinstance(axes, int | np.integer | str) and not isinstance(axes, bool)):
        return [axes] * len(tree_leaves(tree))
    if isinstance(axes, dict) and (isinstance(tree, dict) or is_dataset(tree)) and set(axes) == set(tree):
        found = [axis for key in tree for axis in _axes_of_leaves(name, axes[key], tree[key])]
    elif isinstance(axes, tuple | list) and isinstance(tree, tuple | list) and len(axes) == len(tree):
        found = [axis for pair in zip(axes, tree, strict=True) for axis in _axes_of_leaves(name, *pair)]
    else:
        found = None
    if found is None or len(found) != len(tree_leaves(tree)):
        raise ArgumentError(f"vmap: {name} has {axes!r}, which does not give one axis, or None, to each of {tree!r}")
    return found


def _batch_first(value: Any, axis: int | str | None) -> Any:
    """`value` with the batch's axis first, or None if the examples share it."""
    if axis is None:
        return None
    if isinstance(axis, str):
        if not is_labelled(value):
            raise ArgumentError(f"vmap: the axis {axis!r} is a name, which only DataArrays and Datasets have")
        return value.transpose(axis, ...) if axis in value.dims else None
    node = node_of(value)
    if not -node.ndim <= axis < node.ndim:
        raise ShapeError(f"vmap: an argument of shape {node.shape} has no axis {axis}; to share it, use in_axes=None")
    if is_labelled(value):
        return value.transpose(value.dims[axis], ...)
    return Tensor(move_axes(node, [axis % node.ndim], [0]))


def _batch_at(example: Any, node: Node, axis: int | str, leader: Any) -> Any:
    if isinstance(axis, str):
        raise ArgumentError(f"vmap: out_axes takes positions, not the name {axis!r}")
    axis = as_axis(axis, node.ndim)
    if not is_labelled(example):
        return Tensor(move_axes(node, [0], [axis]))
    stack = stacks_like(example, [Tensor(node)], leader, "batch")
    return stack.transpose(*stack.dims[1 : axis + 1], stack.dims[0], ...)
