"""`matmul` and the other products that sum over shared axes. Any axis of any operand may be chunked."""

import operator
from collections.abc import Iterable
from typing import Any

from locograd._base.chunks import as_axes
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import multiply
from locograd._functions.manipulation import ravel
from locograd._functions.sparse import from_scipy
from locograd._graph import Node
from locograd._ops.linalg import contract as ops
from locograd._tensor.tensor import Tensor, node_of


@array_function(positional)
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """The matrix product ``x1 @ x2``. Any axis of either may be chunked, or one may be SciPy's sparse matrix."""
    if sparse := from_scipy(x1):
        return sparse.__matmul__(x2)
    if sparse := from_scipy(x2):
        return sparse.__rmatmul__(x1)
    return Tensor(ops.matmul(node_of(x1), node_of(x2)))


def _contract_axes(name: str, x: Node, x_axes: tuple[int, ...], y: Node, y_axes: tuple[int, ...]) -> Tensor:
    x_lengths, y_lengths = tuple(x.shape[axis] for axis in x_axes), tuple(y.shape[axis] for axis in y_axes)
    if x_lengths != y_lengths:
        raise ShapeError(
            f"{name}: shapes {x.shape} and {y.shape} disagree on axes {x_axes} and {y_axes}: {x_lengths} != {y_lengths}"
        )
    left = tuple(range(x.ndim))
    right = tuple(x_axes[y_axes.index(axis)] if axis in y_axes else x.ndim + axis for axis in range(y.ndim))
    return Tensor(ops.contract(x, left, y, right, tuple(label for label in left + right if label not in x_axes)))


@array_function(positional)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    x, y = node_of(a), node_of(b)
    if not isinstance(axes, Iterable):
        axes = range(-operator.index(axes), 0), range(axes)
    first, second = axes
    return _contract_axes("tensordot", x, as_axes(first, x.ndim), y, as_axes(second, y.ndim))


@array_function(positional)
def dot(a: Any, b: Any) -> Tensor:
    """The sum of products over the last axis of `a` and the last but one, or only, axis of `b`."""
    x, y = node_of(a), node_of(b)
    if not x.ndim or not y.ndim:
        return multiply(Tensor(x), Tensor(y))
    return _contract_axes("dot", x, (x.ndim - 1,), y, (max(y.ndim - 2, 0),))


@array_function(positional)
def outer(a: Any, b: Any) -> Tensor:
    """Each element of `a` times each element of `b`, as a matrix."""
    return multiply(ravel(a)[:, None], ravel(b))
