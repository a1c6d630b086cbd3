"""Sorting, `topk` and searching. Equal values keep their order, and NaN counts as the largest.

Complex numbers are sorted as in NumPy: by real part, then by imaginary part, and those with a NaN last.
"""

import operator
from typing import Any

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import COMPLEXES, DType
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.gather import take
from locograd._functions.manipulation import node_and_axis
from locograd._graph import Node, apply
from locograd._ops.indexing import sorting as ops
from locograd._ops.indexing.gather import TakeAlong
from locograd._ops.layout import detach
from locograd._ops.math.elementwise import add, call, cast, imag, multiply, promoted, real
from locograd._tensor.tensor import Tensor, node_of, shape_of


@array_function(positional)
def sort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Tensor:
    """`a` sorted along `axis`, which may be larger than memory. It is stable whatever `kind` and `stable` say."""
    x, axis = node_and_axis(a, axis)
    if x.dtype in COMPLEXES:
        return Tensor(apply(TakeAlong(axis), x, _complex_order(x, axis, bool(descending))))
    return Tensor(cast(apply(ops.Sort(axis, bool(descending)), ops.comparable(x)), x.dtype))


@array_function(positional)
def argsort(
    a: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Tensor:
    """The indices that `sort` the tensor."""
    x, axis = node_and_axis(a, axis)
    if x.dtype in COMPLEXES:
        return Tensor(_complex_order(x, axis, bool(descending)))
    return Tensor(apply(ops.Argsort(axis, bool(descending)), ops.comparable(x)))


def _complex_order(x: Node, axis: int, descending: bool) -> Node:
    """One stable sort for each key, of which the last counts most."""
    parts = real(detach(x)), imag(detach(x))
    real_nan, imag_nan = (cast(call("isnan", part), np.dtype("int8")) for part in parts)
    order = apply(ops.Argsort(axis, descending), parts[1])
    for key in (parts[0], add(multiply(real_nan, 2), imag_nan)):
        within = apply(ops.Argsort(axis, descending), apply(TakeAlong(axis), key, order))
        order = apply(TakeAlong(axis), order, within)
    return order


def _check_ordered(name: str, dtype: DType) -> None:
    if dtype in COMPLEXES:
        raise UnsupportedTypeError(f"{name} is not defined for {dtype}; take the real part or abs() first")


@array_function(positional)
def topk(t: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest, or smallest, values along `axis`, the best first, and their indices. No axis is gathered.

    Examples
    --------
    >>> lg.compute(*lg.topk(lg.tensor([3, 9, 1, 9], chunks=2), 3))
    (array([9, 9, 3]), array([1, 3, 0]))
    """
    x, k = node_of(t), operator.index(k)
    axis = as_axis(axis, x.ndim)
    _check_ordered("topk", x.dtype)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"topk: axis {axis} of shape {x.shape} does not have {k} elements")
    indices = ops.top_positions(x, k, axis, bool(largest))
    return Tensor(apply(TakeAlong(axis), x, indices)), Tensor(indices)


@array_function(positional)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each of `v` would go in the sorted vector `a`: before its equals, or with ``"right"`` after them.

    With `sorter`, it is ``a[sorter]`` that is sorted.
    """
    ordered, queries = node_of(a), node_of(v)
    if ordered.ndim != 1:
        raise ShapeError(f"searchsorted: shape {ordered.shape} is not that of a vector")
    if sorter is not None:
        if shape_of(sorter) != ordered.shape:
            raise ShapeError(f"searchsorted: a sorter of shape {shape_of(sorter)} does not fit shape {ordered.shape}")
        ordered = take(Tensor(ordered), sorter)._node
    if side not in ("left", "right"):
        raise ArgumentError(f"searchsorted: side is 'left' or 'right', not {side!r}")
    dtype = promoted(ordered, queries)
    _check_ordered("searchsorted", dtype)
    return Tensor(apply(ops.Searchsorted(side), *(ops.comparable(cast(x, dtype)) for x in (ordered, queries))))
