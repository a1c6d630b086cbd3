"""Differentiable linear algebra, spelled and batched as in NumPy.

Leading axes are a stack of matrices and may be chunked. Each matrix is gathered into one chunk, except by
`lstsq` and by the norms that are plain sums.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from locograd._base.chunks import as_axes
from locograd._base.dtypes import FLOAT64, FLOATS, DType, accumulator
from locograd._base.errors import ArgumentError, GradientError, ShapeError
from locograd._functions import reductions
from locograd._functions.dispatch.labels import Function, by_label, positional
from locograd._functions.dispatch.registry import NUMPY_FUNCTIONS
from locograd._functions.elementwise import sqrt
from locograd._graph import Node, apply
from locograd._ops.layout import detach
from locograd._ops.linalg import dense as ops
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import LinAlgError
from locograd._ops.linalg.least_squares import tall_least_squares
from locograd._ops.math.elementwise import broadcast_axes, cast, promoted
from locograd._ops.movement.shape import broadcast, reshape, swap_last, transpose, without_axes
from locograd._tensor.tensor import Tensor, node_of

__all__ = ["LinAlgError", "cholesky", "inv", "lstsq", "norm", "slogdet", "solve", "solve_triangular"]


class _MatrixShapeError(ShapeError, LinAlgError):
    """NumPy raises its `LinAlgError` for these shapes."""


class SlogdetResult(NamedTuple):
    """The result of `slogdet`: the determinant's sign, and the logarithm of its absolute value."""

    sign: Tensor
    logabsdet: Tensor


def _like_numpy(function: Function) -> Function:
    NUMPY_FUNCTIONS[getattr(np.linalg, function.__name__)] = function
    return by_label(positional)(function)


def _floats(*values: Any) -> tuple[DType, list[Node]]:
    """The result's dtype, and the operands in the dtype that it is computed in."""
    nodes = [node if node.dtype in FLOATS else cast(node, FLOAT64) for node in map(node_of, values)]
    dtype = reduce(lambda x, y: cast(y, promoted(x, y)), nodes).dtype
    return dtype, [cast(node, accumulator(dtype)) for node in nodes]


def _need_square(name: str, a: Node) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise _MatrixShapeError(f"{name}: shape {a.shape} is not a square matrix or a stack of them")


def _as_columns(name: str, a: Node, b: Node) -> Node:
    """As in NumPy 2, `b` is a vector only if it has one axis."""
    columns = reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if a.ndim < 2 or not b.ndim or a.shape[-2] != columns.shape[-2]:
        hint = "; a stack of vectors needs a last axis, as in b[..., None]" * (1 < b.ndim < a.ndim)
        raise _MatrixShapeError(f"{name}: shapes {a.shape} and {b.shape} do not have equally many rows{hint}")
    return columns


def _like(b: Node, solution: Node, dtype: DType) -> Tensor:
    return Tensor(cast(reshape(solution, solution.shape[:-1]) if b.ndim == 1 else solution, dtype))


@_like_numpy
def solve(a: Any, b: Any) -> Tensor:
    """Solve ``a @ x == b`` for `x`. Computing it raises `LinAlgError` if `a` is singular.

    Parameters
    ----------
    a : (..., n, n) array_like
    b : (n,) or (..., n, k) array_like

    Examples
    --------
    >>> lg.linalg.solve([[2.0, 0.0], [1.0, 4.0]], [2.0, 9.0]).compute()
    array([1., 2.])
    """
    dtype, (matrix, right) = _floats(a, b)
    _need_square("solve", matrix)
    return _like(right, apply(ops.Solve(), matrix, _as_columns("solve", matrix, right)), dtype)


def solve_triangular(a: Any, b: Any, trans: int | str = 0, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Solve ``a @ x == b`` for a triangular `a`, with SciPy's arguments. The other triangle is never read.

    Parameters
    ----------
    a : (..., n, n) array_like
    b : (n,) or (..., n, k) array_like
        Its columns may stay chunked.
    trans : {0, "N", 1, "T"}
        With 1 or "T", solve ``a.mT @ x == b``.
    lower : bool
        Whether `a` is a lower triangle.
    unit_diagonal : bool
        Take the diagonal for ones.
    """
    dtype, (matrix, right) = _floats(a, b)
    _need_square("solve_triangular", matrix)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(f"solve_triangular: trans is 0, 'N', 1 or 'T', not {trans!r}")
    if trans not in (0, "N"):
        matrix, lower = swap_last(matrix), not lower
    op = ops.SolveTriangular(bool(lower), bool(unit_diagonal))
    return _like(right, apply(op, matrix, _as_columns("solve_triangular", matrix, right)), dtype)


@_like_numpy
def cholesky(a: Any, /, *, upper: bool = False) -> Tensor:
    """The lower triangle `L` with ``L @ L.mT == a``, or with `upper` its transpose.

    Only that triangle of `a` is read. It stands for a symmetric matrix, and the gradient is symmetric,
    as in PyTorch. Computing it raises `LinAlgError` if `a` is not positive definite.
    """
    dtype, (matrix,) = _floats(a)
    _need_square("cholesky", matrix)
    factor = swap_last(apply(ops.Cholesky(), swap_last(matrix))) if upper else apply(ops.Cholesky(), matrix)
    return Tensor(cast(factor, dtype))


@_like_numpy
def inv(a: Any) -> Tensor:
    """The inverse. Computing it raises `LinAlgError` if `a` is singular."""
    dtype, (matrix,) = _floats(a)
    _need_square("inv", matrix)
    return Tensor(cast(apply(ops.Inv(), matrix), dtype))


@_like_numpy
def slogdet(a: Any) -> SlogdetResult:
    """The sign and the log-magnitude of the determinant. A singular matrix gives 0 and -inf, and has no gradient."""
    dtype, (matrix,) = _floats(a)
    _need_square("slogdet", matrix)
    both = Tensor(cast(apply(ops.Slogdet(), matrix), dtype))
    return SlogdetResult(both[..., 0].detach(), both[..., 1])


@_like_numpy
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` that minimises ``norm(b - a @ x)``.

    A tall `a` is factorised a chunk of rows at a time, so it may be larger than memory.

    Parameters
    ----------
    a : (..., m, n) array_like
    b : (m,) or (..., m, k) array_like
    rcond : float, optional
        Singular values up to this share of the largest count as zero. By default ``eps * max(m, n)``,
        with float64's `eps`, as in NumPy, but never less than the rounding of the dtype.

    Returns
    -------
    x : (..., n) or (..., n, k) Tensor
    residuals : (..., 1) or (..., k) Tensor
        The sums of squared residuals; empty unless ``m > n``.
    rank : (...) Tensor
    s : (..., min(m, n)) Tensor
        The singular values, without a gradient.

    Examples
    --------
    >>> x, residuals, rank, s = lg.linalg.lstsq(lg.ones((4, 1), chunks=2), [1.0, 2.0, 3.0, 6.0])
    >>> f"{x:.1f} {residuals:.1f} {rank:d}"
    '3.0 14.0 1'
    """
    dtype, (matrix, right) = _floats(a, b)
    columns = _as_columns("lstsq", matrix, right)
    stack, _ = broadcast_axes("lstsq", [matrix.shape[:-2], columns.shape[:-2]])
    (m, n), eps = matrix.shape[-2:], float(np.finfo(matrix.dtype).eps)
    if rcond is None:  # float32's own eps * m would discard everything at ten million rows
        rcond = max(float(np.finfo(FLOAT64).eps) * max(m, n), eps * min(m, n) ** 0.5)
    rcond = eps if rcond < 0 else float(rcond)

    stacked = broadcast(matrix, (*stack, m, n))
    if m > n:
        x, core = tall_least_squares(stacked, broadcast(columns, stack + columns.shape[-2:]), rcond)
        residuals = ((Tensor(columns) - Tensor(matmul(matrix, x))) ** 2).sum(-2)
    else:
        x, core = matmul(apply(ops.Pinv(rcond), matrix), columns), stacked
        residuals = Tensor(node_of(np.empty((*stack, 0))))
    values = Tensor(apply(ops.SingularValues(), detach(core)))
    rank = (values > rcond * values[..., :1]).sum(-1).astype("int32")
    return _like(right, x, dtype), residuals.astype(dtype), rank, values.astype(dtype)


@_like_numpy
def norm(x: Any, ord: float | str | None = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """A vector norm along one axis, or a matrix norm along two, with all of NumPy's values of `ord`.

    Only the matrix norms 2, -2 and "nuc" gather. The gradient of a norm that is zero is zero.

    Examples
    --------
    >>> lg.linalg.norm(lg.tensor([3.0, 4.0], chunks=1)).item()
    5.0
    """
    if isinstance(ord, Tensor) and ord.requires_grad:
        raise GradientError("norm has no gradient in ord; write (abs(x) ** p).sum() ** (1 / p), or detach it")
    dtype, (node,) = _floats(x)
    axes = as_axes(axis, node.ndim)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise ShapeError(f"norm: takes one or two axes, not axes {axes} of shape {node.shape}")
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        result = _vector_norm(Tensor(node), 2, axes)
    elif len(axes) == 2:
        result = _matrix_norm(node, ord, *axes)
    elif isinstance(ord, str):
        raise ArgumentError(f"norm: {ord!r} is no order for a vector")
    else:
        result = _vector_norm(Tensor(node), float(ord), axes)
    return Tensor(cast(result._node if keepdims else without_axes(result._node, axes), dtype))


def _vector_norm(x: Tensor, order: float, axes: tuple[int, ...]) -> Tensor:
    if order in (np.inf, -np.inf):
        return _extreme(abs(x), order, axes)
    if order in (0, 1):
        return (abs(x) if order else (x != 0).astype(x.dtype)).sum(axes, keepdims=True)
    total = (x**2 if order == 2 else abs(x) ** order).sum(axes, keepdims=True)
    if order < 0:
        return total ** (1 / order)
    total = Tensor(reductions.flat_at_zero(total._node))
    return sqrt(total) if order == 2 else total ** (1 / order)


def _matrix_norm(x: Node, order: float | str, rows: int, columns: int) -> Tensor:
    if order in (1, -1, np.inf, -np.inf):
        summed, compared = (rows, columns) if order in (1, -1) else (columns, rows)
        return _extreme(abs(Tensor(x)).sum(summed, keepdims=True), float(order), (compared,))
    if order not in (2, -2, "nuc"):
        raise ArgumentError(f"norm: {order!r} is no order for a matrix; use 'fro', 'nuc', 1, 2, inf or their negatives")
    stack = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    values = Tensor(apply(ops.SingularValues(), transpose(x, [*stack, rows, columns])))
    result = values.sum(-1) if order == "nuc" else _extreme(values, float(order), (values.ndim - 1,))
    return result.reshape([length if axis in stack else 1 for axis, length in enumerate(x.shape)])


def _extreme(sizes: Tensor, sign: float, axes: tuple[int, ...]) -> Tensor:
    if sign < 0:
        return reductions.min(sizes, axes, keepdims=True)
    # The largest of no sizes is zero, as is their sum.
    return (reductions.max if sizes.size else reductions.sum)(sizes, axes, keepdims=True)
