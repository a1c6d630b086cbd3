"""Norms, and the other numbers that describe a matrix: its determinant, rank and condition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from locograd._base.chunks import as_axes
from locograd._base.dtypes import COMPLEXES, real_dtype
from locograd._base.errors import ArgumentError, GradientError, ShapeError
from locograd._functions import reductions
from locograd._functions.elementwise import sqrt, squared_modulus, where
from locograd._graph import Node, apply
from locograd._ops.layout import detach
from locograd._ops.linalg.dense import Inv
from locograd._ops.linalg.determinants import Det, Slogdet
from locograd._ops.linalg.stacks import as_row, eye
from locograd._ops.linalg.svd import singular_values
from locograd._ops.math.elementwise import real
from locograd._ops.movement.shape import transpose, without_axes
from locograd._tensor.tensor import Tensor, shape_of
from locograd.linalg._operands import MatrixShapeError, floats, like_numpy, matrices, need_square, result, tolerance


class SlogdetResult(NamedTuple):
    """The result of `slogdet`: the determinant's sign, and the logarithm of its absolute value."""

    sign: Tensor
    logabsdet: Tensor


@like_numpy
def det(a: Any) -> Tensor:
    """The determinant. Its first and second derivatives hold at singular matrices too."""
    dtype, matrix = matrices("det", a, square=True)
    return result(apply(Det(), matrix), dtype)


@like_numpy
def slogdet(a: Any) -> SlogdetResult:
    """The sign and the log-magnitude of the determinant. A singular matrix gives 0 and -inf, and has no gradient."""
    dtype, matrix = matrices("slogdet", a, square=True)
    both = result(apply(Slogdet(), matrix), dtype)
    return SlogdetResult(
        both[..., 0] if dtype in COMPLEXES else both[..., 0].detach(), Tensor(real(both[..., 1]._node))
    )


@like_numpy
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """The number of singular values above a limit.

    Parameters
    ----------
    A : (n,) or (..., m, n) array_like
    tol : float or (...) array_like, optional
        The limit.
    hermitian : bool
        Has no effect: both triangles are read.
    rtol : float or (...) array_like, optional
        The limit as a share of the largest singular value. By default ``eps * max(m, n)``; in single precision, at
        most ``eps * 1024``.
    """
    if tol is not None and rtol is not None:
        raise ArgumentError("matrix_rank takes tol or rtol, not both")
    _, (matrix,) = floats(A)
    if matrix.ndim < 2:
        return (Tensor(matrix) != 0).any().astype("int64")
    values = Tensor(as_row(singular_values(detach(matrix))))
    limit = tolerance("matrix_rank", rtol if tol is None else tol, matrix)
    scale = values[..., :1] if tol is None else 1
    return (values > scale * (Tensor(limit) if isinstance(limit, Node) else limit)).sum((-2, -1))


@like_numpy
def cond(x: Any, p: float | str | None = None) -> Tensor:
    """The condition number in the matrix norm `p`, by default 2. That of a singular matrix is infinite."""
    dtype, matrix = matrices("cond", x)
    if 0 in matrix.shape[-2:]:
        raise MatrixShapeError(f"cond: shape {matrix.shape} is that of an empty matrix")
    if p in (None, 2, -2):
        values = Tensor(singular_values(matrix))
        above, below = (values[..., -1], values[..., 0]) if p == -2 else (values[..., 0], values[..., -1])
        return result(where(below == 0, np.inf, above / where(below == 0, 1, below))._node, dtype)
    need_square("cond", matrix)
    is_singular = slogdet(Tensor(detach(matrix))).sign == 0
    regular = where(is_singular[..., None, None], Tensor(eye(matrix.shape[-1])), Tensor(matrix))
    number = matrix_norm(regular, ord=p) * matrix_norm(Tensor(apply(Inv(), regular._node)), ord=p)
    return result(where(is_singular, np.inf, number)._node, dtype)


@like_numpy
def norm(x: Any, ord: float | str | None = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """A vector norm along one axis, or a matrix norm along two, with all of NumPy's values of `ord`.

    Only the matrix norms 2, -2 and "nuc" gather, as `svdvals` does. The gradient of a norm that is zero is zero.

    Examples
    --------
    >>> lg.linalg.norm(lg.tensor([3.0, 4.0], chunks=1)).item()
    5.0
    """
    axes = as_axes(axis, len(shape := shape_of(x)))
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise ShapeError(f"norm: takes one or two axes, not axes {axes} of shape {shape}")
    if len(axes) == 2 and ord is not None:
        return _norm(_matrix_norm, x, ord, axes, keepdims)
    return _norm(_vector_norm, x, 2 if ord is None else ord, axes, keepdims)


@like_numpy
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The norm of the vectors that lie along `axis`, which may be several axes, or by default all."""
    return _norm(_vector_norm, x, ord, as_axes(axis, len(shape_of(x))), keepdims)


@like_numpy
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Tensor:
    """The norm of each matrix. `ord` is "fro", "nuc", or 1, 2, inf or their negatives."""
    _, matrix = matrices("matrix_norm", x)
    return norm(x, ord, (matrix.ndim - 2, matrix.ndim - 1), keepdims)


def _norm(measure: Callable[..., Tensor], x: Any, order: Any, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    if isinstance(order, Tensor) and order.requires_grad:
        raise GradientError("norm has no gradient in ord; write (abs(x) ** p).sum() ** (1 / p), or detach it")
    dtype, (node,) = floats(x)
    sizes = measure(Tensor(node), order if isinstance(order, str) else float(order), axes)._node
    return result(sizes if keepdims else without_axes(sizes, axes), dtype)


def _squares(x: Tensor) -> Tensor:
    """A real `x` goes through `power`, which sees through its kink if it is itself an `abs`."""
    return Tensor(squared_modulus(x._node)) if x.dtype in COMPLEXES else x**2


def _vector_norm(x: Tensor, order: float | str, axes: tuple[int, ...]) -> Tensor:
    if isinstance(order, str):
        raise ArgumentError(f"norm: {order!r} is no order for a vector")
    if order in (np.inf, -np.inf):
        return _extreme(abs(x), order, axes)
    if order in (0, 1):
        return (abs(x) if order else (x != 0).astype(real_dtype(x.dtype))).sum(axes, keepdims=True)
    total = (_squares(x) if order == 2 else abs(x) ** order).sum(axes, keepdims=True)
    if order < 0:
        return total ** (1 / order)
    total = Tensor(reductions.flat_at_zero(total._node))
    return sqrt(total) if order == 2 else total ** (1 / order)


def _matrix_norm(x: Tensor, order: float | str, axes: tuple[int, ...]) -> Tensor:
    rows, columns = axes
    if order in ("fro", "f"):
        return _vector_norm(x, 2, axes)
    if order in (1, -1, np.inf, -np.inf):
        summed, compared = (rows, columns) if order in (1, -1) else (columns, rows)
        return _extreme(abs(x).sum(summed, keepdims=True), float(order), (compared,))
    if order not in (2, -2, "nuc"):
        raise ArgumentError(f"norm: {order!r} is no order for a matrix; use 'fro', 'nuc', 1, 2, inf or their negatives")
    stack = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    values = Tensor(singular_values(transpose(x._node, [*stack, rows, columns]), ignores_ties=order == "nuc"))
    size = values.sum(-1) if order == "nuc" else _extreme(values, float(order), (values.ndim - 1,))
    return size.reshape([length if axis in stack else 1 for axis, length in enumerate(x.shape)])


def _extreme(sizes: Tensor, sign: float, axes: tuple[int, ...]) -> Tensor:
    if sign < 0:
        return reductions.min(sizes, axes, keepdims=True)
    # The largest of no sizes is zero, as is their sum.
    return (reductions.max if sizes.size else reductions.sum)(sizes, axes, keepdims=True)
