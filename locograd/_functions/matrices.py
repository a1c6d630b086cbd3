"""The triangles, diagonals and traces of matrices."""

import operator
from typing import Any

from locograd._base.chunks import as_axes
from locograd._base.errors import ShapeError
from locograd._functions import reductions
from locograd._functions.dispatch.labels import positional, same_shape
from locograd._functions.dispatch.registry import array_function
from locograd._functions.padding import pad
from locograd._ops.layout import with_layout
from locograd._ops.math.elementwise import where
from locograd._ops.movement import halos
from locograd._tensor.tensor import Tensor, node_of, view_of
from locograd._tensor.views import ReadOnlyView


def _triangle(comparison: str, m: Any, k: int) -> Tensor:
    x = node_of(m)
    if not x.ndim:
        raise ShapeError("a tensor of no dimensions has no triangle")
    rows, columns = (x.shape * 2)[-2:]  # a vector stands for each row of a square
    return Tensor(where(halos.band_mask(comparison, rows, columns, operator.index(k)), x, False))


@array_function(same_shape)
def tril(m: Any, k: int = 0) -> Tensor:
    """`m` with zeros above the `k`-th diagonal of its last two axes."""
    return _triangle("less_equal", m, k)


@array_function(same_shape)
def triu(m: Any, k: int = 0) -> Tensor:
    """`m` with zeros below the `k`-th diagonal of its last two axes."""
    return _triangle("greater_equal", m, k)


@array_function(positional)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements ``a[i, i + offset]`` of two axes, on a new last axis."""
    x = node_of(a)
    if x.ndim < 2:
        raise ShapeError(f"diagonal: shape {x.shape} has fewer than two axes")
    node = halos.diagonal(x, operator.index(offset), *as_axes((axis1, axis2), x.ndim))
    return view_of(a, node, ReadOnlyView("diagonal", "assign to t[range(n), range(n)], or to a copy()"))


@array_function(positional)
def diag(v: Any, k: int = 0) -> Tensor:
    """The `k`-th diagonal of a matrix, or the matrix with a vector on that diagonal."""
    x, k = node_of(v), operator.index(k)
    if x.ndim == 2:
        return diagonal(v, k)
    if x.ndim != 1:
        raise ShapeError(f"diag: shape {x.shape} is that of neither a vector nor a matrix")
    columns = pad(Tensor(x), (max(k, 0), max(-k, 0)))._node
    (size,), (sizes,) = columns.shape, columns.spec.chunks
    return Tensor(where(with_layout(halos.band_mask("equal", size, size, k), (sizes, sizes), None), columns, False))


@array_function(positional)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum of a `diagonal`."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)
