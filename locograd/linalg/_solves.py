"""Linear systems and inverses."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from locograd._base.chunks import as_axes
from locograd._base.dtypes import FLOAT64, DType, real_dtype
from locograd._base.errors import ArgumentError
from locograd._functions.dispatch.labels import by_label, positional
from locograd._functions.elementwise import squared_modulus
from locograd._graph import Node, apply
from locograd._ops.layout import detach
from locograd._ops.linalg import svd, triangular
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Inv, Solve
from locograd._ops.linalg.least_squares import tall_least_squares
from locograd._ops.linalg.stacks import adjoint
from locograd._ops.math.elementwise import broadcast_axes, cast, subtract
from locograd._ops.movement.shape import broadcast, move_axes, reshape, swap_last
from locograd._tensor.tensor import Tensor, node_of
from locograd.linalg._operands import MatrixShapeError, floats, like_numpy, matrices, need_square, result, tolerance


def _as_columns(name: str, a: Node, b: Node) -> Node:
    """As in NumPy 2, `b` is a vector only if it has one axis."""
    columns = reshape(b, (*b.shape, 1)) if b.ndim == 1 else b
    if a.ndim < 2 or not b.ndim or a.shape[-2] != columns.shape[-2]:
        hint = "; a stack of vectors needs a last axis, as in b[..., None]" * (1 < b.ndim < a.ndim)
        raise MatrixShapeError(f"{name}: shapes {a.shape} and {b.shape} do not have equally many rows{hint}")
    return columns


def _like(b: Node, solution: Node, dtype: DType) -> Tensor:
    return Tensor(cast(reshape(solution, solution.shape[:-1]) if b.ndim == 1 else solution, dtype))


@like_numpy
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
    dtype, (matrix, right) = floats(a, b)
    need_square("solve", matrix)
    return _like(right, apply(Solve(), matrix, _as_columns("solve", matrix, right)), dtype)


@by_label(positional)
def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    """Solve ``a @ x == b`` for a triangular `a`, with SciPy's arguments. The other triangle is never read.

    Parameters
    ----------
    a : (..., n, n) array_like
    b : (n,) or (..., n, k) array_like
        Its columns may stay chunked.
    trans : {0, "N", 1, "T", 2, "C"}
        With 1 or "T", solve ``a.mT @ x == b``; with 2 or "C", the same with the conjugate of `a`.
    lower : bool
        Whether `a` is a lower triangle.
    unit_diagonal : bool
        Take the diagonal for ones.
    overwrite_b, check_finite : bool
        They have no effect: `b` is never changed, and NaN gives NaN.
    """
    dtype, (matrix, right) = floats(a, b)
    need_square("solve_triangular", matrix)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ArgumentError(f"solve_triangular: trans is 0, 'N', 1, 'T', 2 or 'C', not {trans!r}")
    if trans not in (0, "N"):
        matrix, lower = (swap_last if trans in (1, "T") else adjoint)(matrix), not lower
    columns = _as_columns("solve_triangular", matrix, right)
    return _like(right, triangular.solve_triangular(matrix, columns, bool(lower), bool(unit_diagonal)), dtype)


@like_numpy
def inv(a: Any) -> Tensor:
    """The inverse. Computing it raises `LinAlgError` if `a` is singular."""
    dtype, matrix = matrices("inv", a, square=True)
    return result(apply(Inv(), matrix), dtype)


@like_numpy
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """The Moore-Penrose pseudo-inverse. Its gradient holds the rank constant.

    Parameters
    ----------
    a : (..., m, n) array_like
        If it is tall or wide, its long axis may stay chunked.
    rcond, rtol : float or (...) array_like, optional
        Two names for one limit: singular values up to this share of the largest count as zero. By default it is that
        of `matrix_rank`.
    hermitian : bool
        Has no effect: both triangles are read.

    Examples
    --------
    >>> lg.linalg.pinv([[2.0, 0.0], [0.0, 0.0]]).tolist()
    [[0.5, 0.0], [0.0, 0.0]]
    """
    if rcond is not None and rtol is not None:
        raise ArgumentError("pinv takes rcond or rtol, not both")
    dtype, matrix = matrices("pinv", a)
    return result(svd.pinv(matrix, tolerance("pinv", rtol if rcond is None else rcond, matrix)), dtype)


@like_numpy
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
    dtype, (matrix, right) = floats(a, b)
    columns = _as_columns("lstsq", matrix, right)
    stack, _ = broadcast_axes("lstsq", [matrix.shape[:-2], columns.shape[:-2]])
    (m, n), eps = matrix.shape[-2:], float(np.finfo(matrix.dtype).eps)
    if rcond is None:  # float32's own eps * m would discard everything at ten million rows
        rcond = max(float(np.finfo(FLOAT64).eps) * max(m, n), eps * min(m, n) ** 0.5)
    rcond = eps if rcond < 0 else float(rcond)

    stacked = broadcast(matrix, (*stack, m, n))
    if m > n:
        x, core = tall_least_squares(stacked, broadcast(columns, stack + columns.shape[-2:]), rcond)
        residuals = Tensor(squared_modulus(subtract(columns, matmul(matrix, x)))).sum(-2)
    else:
        x, core = matmul(svd.pinv(matrix, rcond), columns), stacked
        residuals = Tensor(node_of(np.empty((*stack, 0))))
    values = Tensor(svd.singular_values(detach(core)))
    rank = (values > rcond * values[..., :1]).sum(-1).astype("int32")
    return _like(right, x, dtype), residuals.astype(real_dtype(dtype)), rank, values.astype(real_dtype(dtype))


@like_numpy
def tensorinv(a: Any, ind: int = 2) -> Tensor:
    """The inverse of `a` as a matrix whose rows are its first `ind` axes. The two groups of axes change places."""
    dtype, (x,) = floats(a)
    if (ind := operator.index(ind)) < 1:
        raise ArgumentError(f"tensorinv: ind must be at least 1, not {ind}")
    if (size := prod(x.shape[:ind])) != prod(x.shape[ind:]):
        raise MatrixShapeError(f"tensorinv: {x.shape[:ind]} and {x.shape[ind:]} do not have equally many elements")
    return result(reshape(apply(Inv(), reshape(x, (size, size))), x.shape[ind:] + x.shape[:ind]), dtype)


@like_numpy
def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Solve ``tensordot(a, x, x.ndim) == b`` for `x`, once the `axes` of `a` are moved to its end."""
    dtype, (x, right) = floats(a, b)
    if axes is not None:
        moved = as_axes(axes, x.ndim)
        x = move_axes(x, moved, range(x.ndim - len(moved), x.ndim))
    shape, size = x.shape[right.ndim :], right.spec.size
    if prod(shape) != size or x.spec.size != size**2:
        raise MatrixShapeError(f"tensorsolve: shapes {x.shape} and {right.shape} do not make a square system")
    return result(reshape(apply(Solve(), reshape(x, (size, size)), reshape(right, (size, 1))), shape), dtype)
