"""Carries xarray's labels through `scan`, which runs along the first dimension of the first labelled array."""

import operator
from collections.abc import Iterable
from typing import Any

from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import without_dims
from locograd._tensor.labels import is_labelled, reorder_labels
from locograd._tensor.tensor import Tensor, shape_of
from locograd._transforms.pytrees import tree_leaves, tree_map


def first_labelled(xs: Any) -> Any:
    return next((x for x in tree_leaves(xs) if is_labelled(x) and x.dims), None)


def align_scanned(xs: Any, leader: Any) -> Any:
    """`xs`, whose labelled arrays begin with the leader's dimension, and have its labels in its order."""

    def align(x: Any) -> Any:
        if not is_labelled(x):
            return x
        dim = leader.dims[0]
        if dim not in x.dims:
            raise ShapeError(
                f"scan runs along {dim!r}, which an array of xs with the dimensions {x.dims} lacks; let the function "
                "close over it, or rename its first dimension"
            )
        return reorder_labels("scan", x.transpose(dim, ...), leader, [dim])

    return xs if leader is None else tree_map(align, xs)


def rows_like(xs: Any, rows: Iterable[Tensor]) -> Any:
    remaining = iter(rows)
    return tree_map(lambda x: without_dims(x, x.dims[:1], next(remaining)) if is_labelled(x) else next(remaining), xs)


def stacks_like(ys: Any, stacks: Iterable[Tensor], leader: Any, otherwise: str = "step") -> Any:
    """The new dimension is the leader's, or else `otherwise`."""
    remaining = iter(stacks)

    def add_labels(y: Any) -> Any:
        stack = next(remaining)
        if not is_labelled(y):
            return stack
        dim = otherwise if leader is None or leader.dims[0] in y.dims else leader.dims[0]
        if not hasattr(y, "coords"):
            return type(y)((dim, *y.dims), stack, y.attrs)
        along = {name: coord for name, coord in getattr(leader, "coords", {}).items() if coord.dims == (dim,)}
        return type(y)(stack, {**y.coords, **along}, (dim, *y.dims), y.name, y.attrs)

    return tree_map(add_labels, ys)


def with_labels_of(init: Any, carry: Iterable[Any]) -> Any:
    """`init`, whose plain arrays take the labels with which they come out; None if there are none to take."""
    olds = tree_leaves(init)
    news = [new if _gains_labels(old, new) else old for old, new in zip(olds, carry, strict=True)]
    remaining = iter(news)
    return None if all(map(operator.is_, olds, news)) else tree_map(lambda _: next(remaining), init)


def _gains_labels(old: Any, new: Any) -> bool:
    return is_labelled(new) and not is_labelled(old) and new.ndim > 0 and new.shape == shape_of(old)
