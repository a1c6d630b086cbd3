"""Products, powers and diagonals. Those that `lg` has too take the array API standard's arguments here."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import matrices, products
from locograd._functions.arranging import shapes
from locograd._functions.arranging.operands import as_tensor
from locograd._functions.numerics import vector_products
from locograd._ops.layout import layout_like
from locograd._ops.linalg.stacks import eye
from locograd._ops.math.elementwise import cast, where
from locograd._ops.movement.shape import fill_with
from locograd._tensor.tensor import Tensor
from locograd.linalg._operands import MatrixShapeError, like_numpy, need_square
from locograd.linalg._solves import inv


@like_numpy
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """The matrix product ``x1 @ x2``."""
    return products.matmul(x1, x2)


@like_numpy
def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Tensor:
    """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    return products.tensordot(x1, x2, axes)


@like_numpy
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with those of `x1` conjugated."""
    return vector_products.vecdot(x1, x2, axis=axis)


@like_numpy
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three elements along `axis`."""
    return vector_products.cross(x1, x2, axis=axis)


@like_numpy
def outer(x1: Any, x2: Any, /) -> Tensor:
    """The outer product of two vectors."""
    x, y = as_tensor(x1), as_tensor(x2)
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"linalg.outer takes two vectors, not shapes {x.shape} and {y.shape}; lg.outer flattens them")
    return products.outer(x, y)


@like_numpy
def matrix_transpose(x: Any, /) -> Tensor:
    """Each matrix of a stack, transposed."""
    return shapes.matrix_transpose(x)


@like_numpy
def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """The elements ``x[..., i, i + offset]``. Unlike `lg.diagonal`, it takes the last two axes."""
    return matrices.diagonal(x, offset, -2, -1)


@like_numpy
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of a `diagonal` of each matrix."""
    return matrices.trace(x, offset, -2, -1, dtype)


@like_numpy
def matrix_power(a: Any, n: int) -> Tensor:
    """A square matrix to an integer power, by repeated squaring. A negative power is that of the inverse."""
    x, n = as_tensor(a), operator.index(n)
    need_square("matrix_power", node := x._node)
    if not n:  # `where` gives `a` its gradient of zero
        identity = cast(eye(x.shape[-1]), x.dtype)
        return Tensor(layout_like(where(fill_with(True, identity.spec), identity, node), node.spec))
    squares = [inv(x) if n < 0 else x.copy()]
    while len(squares) < abs(n).bit_length():
        squares.append(squares[-1] @ squares[-1])
    return reduce(operator.matmul, (square for i, square in enumerate(squares) if abs(n) >> i & 1))


@like_numpy
def multi_dot(arrays: Sequence[Any]) -> Tensor:
    """The product of matrices, in the order that takes the fewest steps. The first and the last may be vectors."""
    factors = [as_tensor(array) for array in arrays]
    if (count := len(factors)) < 2:
        raise ArgumentError(f"multi_dot needs at least two arrays, not {count}")
    if count == 2:
        return products.dot(*factors)
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise MatrixShapeError(f"multi_dot takes matrices, or vectors at the ends, not {[x.shape for x in factors]}")
    sizes = [len(x) if x.ndim == 2 or i else 1 for i, x in enumerate(factors)]
    sizes.append(factors[-1].shape[1] if factors[-1].ndim == 2 else 1)

    # For the factors from i up to j: the multiplications that their product takes, and where it is best split.
    best = {(i, i + 1): (0, i) for i in range(count)}
    for i, j in ((i, i + length) for length in range(2, count + 1) for i in range(count - length + 1)):
        best[i, j] = min((best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k) for k in range(i + 1, j))

    def chain(i: int, j: int) -> Tensor:
        return factors[i] if j == i + 1 else chain(i, best[i, j][1]) @ chain(best[i, j][1], j)

    return chain(0, count)
