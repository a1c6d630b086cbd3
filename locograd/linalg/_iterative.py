"""Solving with a matrix that is given only as a function."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from locograd._autodiff.branches import if_taken
from locograd._autodiff.conjugate_gradients import ConjugateGradients
from locograd._autodiff.guards import call_user_function
from locograd._autodiff.tracing import Trace, trace
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._graph import Node
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import cast, subtract
from locograd._ops.movement.shape import fill_with
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.control_flow import ALWAYS_HOISTED
from locograd.linalg._operands import floats


def cg(matvec: Callable[[Tensor], Any], b: Any, *, tol: float = 1e-6, maxiter: int | None = None) -> Tensor:
    """Solve ``matvec(x) == b`` by conjugate gradients, with an implicit gradient in `b` and what `matvec` closes over.

    The gradient is found by a second solve, so it keeps no steps. Either raises if it does not converge, and gives
    NaN if it meets values that are not finite.

    Parameters
    ----------
    matvec : callable
        A pure linear function, Hermitian and positive definite. It is recorded on placeholders, as that of `scan` is.
    b : array_like
        One vector, of any shape and chunks. For several systems, use `vmap`.
    tol : float
        Stop when the norm of the residual is at most `tol` times that of `b`, or as small as rounding allows.
    maxiter : int, optional
        By default ``10 * b.size``. Inside another loop, `checkpoint` or `map_blocks` it is needed, and that many
        iterations are computed.

    Examples
    --------
    >>> solve = lambda k: lg.linalg.cg(lambda x: k * x, lg.ones(4, chunks=2)).sum()
    >>> [t.item() for t in lg.value_and_grad(solve)(2.0)]
    [2.0, -1.0]
    """
    if not callable(matvec):
        raise UnsupportedTypeError("cg: matvec must be a function; for a matrix a, pass lambda x: a @ x")
    dtype, (right,) = floats(b)
    limit = 10 * max(right.spec.size, 1) if maxiter is None else operator.index(maxiter)
    if not tol >= 0 or limit < 1:
        raise ArgumentError(f"cg needs tol >= 0 and maxiter >= 1, not {tol} and {maxiter}")

    def residual(x: Node, target: Node) -> list[Node]:
        image = node_of(call_user_function(matvec, Tensor(x)))
        if image.shape != x.shape:
            raise ShapeError(f"cg: matvec takes shape {x.shape}, that of b, but gives shape {image.shape}")
        return [subtract(target, image)]

    def traced_like(x: Node) -> Trace:
        return trace(residual, [x.spec, x.spec], max(ALWAYS_HOISTED, x.spec.nbytes))

    traced = traced_like(right)
    if (spec := traced.specs[0]).dtype != right.dtype:  # the matrix is complex, or more precise than `b`
        dtype = spec.dtype
        traced = traced_like(right := cast(right, dtype))
    if not spec.size:
        return Tensor(cast(right, dtype))
    zero = fill_with(0, right.spec if right.spec.is_chunked else spec)
    tol = max(float(tol), float(np.finfo(spec.dtype).eps))
    solver = ConjugateGradients(traced.body, 1, tol, limit, traced.nbytes + 8 * spec.nbytes, maxiter is not None)
    right = layout_like(if_taken(right, zero), zero.spec)  # in a branch that is not taken, it might not converge
    return Tensor(cast(solver.solve([zero], [right, *traced.captured])[0], dtype))
