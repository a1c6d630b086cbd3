"""Solves and factorisations of stacks of dense matrices. The stack may be chunked; each matrix is gathered."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.errors import LocogradError
from locograd._graph import Label, Node, Op, Signature, Spec, apply
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.math.elementwise import (
    add,
    broadcast_axes,
    call,
    divide,
    mul_no_nan,
    multiply,
    negative,
    subtract,
    where,
)
from locograd._ops.movement.halos import band_mask
from locograd._ops.movement.shape import reshape, swap_last
from locograd._ops.movement.slicing import slice_axis
from locograd._ops.reductions.reduce import reduce

_SMALLEST_SPLIT = 64  # rows of a triangle below which halving it costs more than it saves
_SECOND = (False, True)  # the operand of a product that is a gradient
_SINGULAR = "the matrix is singular; add a multiple of the identity to it, or use lstsq"


class LinAlgError(LocogradError, np.linalg.LinAlgError):
    """Raised for a matrix that is singular, not positive definite or not finite, where the function needs it to be."""


def _per_matrix(a: Spec, trailing: Shape) -> Signature:
    stack = tuple(range(a.ndim - 2))
    return Signature(((*stack, None, None),), (*stack, *[None] * len(trailing)), a.shape[:-2] + trailing, a.dtype)


def _system(name: str, a: Spec, b: Spec, columns: Label | None) -> Signature:
    stack, (left, right) = broadcast_axes(name, [a.shape[:-2], b.shape[:-2]])
    inputs = ((*left, None, None), (*right, None, columns))
    return Signature(inputs, (*range(len(stack)), None, columns), stack + b.shape[-2:], a.dtype)


def _keep_zeros(solution: Node, grad: Node) -> Node:
    """The solution for a column of `grad` that is all zeros is zero, even if the matrix is not finite."""
    unused = reduce("logical_and", call("equal", grad, 0), (grad.ndim - 2,))
    return where(call("logical_and", unused, call("isnan", solution)), 0, solution)


class _Factorisation(Op):
    factorises = True


@dataclass(frozen=True)
class Solve(_Factorisation):
    def signature(self, a: Spec, b: Spec) -> Signature:
        return _system("solve", a, b, None)  # each chunk of columns would factorise `a` again

    def forward(self, xp: Namespace, a: Array, b: Array) -> Array:
        try:
            if a.ndim > 2 or b.ndim == 2:
                stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # CuPy's does not broadcast
                return xp.linalg.solve(*(xp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)))
            # One factorisation serves the whole stack, once that is laid out as more columns.
            columns = xp.moveaxis(b, -2, 0)
            return xp.moveaxis(xp.linalg.solve(a, columns.reshape(len(a), -1)).reshape(columns.shape), 0, -2)
        except np.linalg.LinAlgError:
            raise LinAlgError(_SINGULAR) from None

    def backward(self, grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
        in_b = _keep_zeros(apply(Solve(), swap_last(a), grad), grad)
        return negative(matmul(in_b, swap_last(out), FIRST)), in_b


@dataclass(frozen=True)
class SolveTriangular(_Factorisation):
    """Solves ``a @ x = b`` reading only one triangle of `a`. If `unit`, its diagonal is taken to be ones."""

    lower: bool
    unit: bool = False

    def signature(self, a: Spec, b: Spec) -> Signature:
        return _system("solve_triangular", a, b, "columns")

    def forward(self, xp: Namespace, a: Array, b: Array) -> Array:
        if not self.unit and (xp.diagonal(a, axis1=-2, axis2=-1) == 0).any():
            raise LinAlgError("the triangular matrix is singular: it has a zero on its diagonal")
        return self._substitute(xp, a, b)

    def _substitute(self, xp: Namespace, a: Array, b: Array) -> Array:
        size = a.shape[-1]
        if size <= _SMALLEST_SPLIT:
            # LU finds nothing to pivot or eliminate in an upper triangle, so it is plain back substitution.
            order = slice(None, None, -1 if self.lower else 1)
            upper = xp.triu(a[..., order, order], int(self.unit))
            upper = upper + xp.eye(size, dtype=a.dtype) if self.unit else upper
            return Solve().forward(xp, upper, b[..., order, :])[..., order, :]
        halves = (slice(size // 2), slice(size // 2, size))
        first, second = halves if self.lower else halves[::-1]
        known = self._substitute(xp, a[..., first, first], b[..., first, :])
        rest = self._substitute(xp, a[..., second, second], b[..., second, :] - a[..., second, first] @ known)
        return xp.concatenate([known, rest] if self.lower else [rest, known], -2)

    def backward(self, grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
        in_b = _keep_zeros(apply(SolveTriangular(not self.lower, self.unit), swap_last(a), grad), grad)
        side = ("less" if self.lower else "greater") + "_equal" * (not self.unit)
        return where(
            band_mask(side, a.shape[-2], a.shape[-1], 0), negative(matmul(in_b, swap_last(out), FIRST)), 0
        ), in_b


@dataclass(frozen=True)
class Cholesky(_Factorisation):
    """The lower Cholesky factor. Its input stands for a symmetric matrix, so its gradient is symmetric."""

    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, a.shape[-2:])

    def forward(self, xp: Namespace, a: Array) -> Array:
        try:
            return xp.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(
                "the matrix is not positive definite; if rounding is the cause, add a small multiple of the identity"
            ) from None

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        lower = band_mask("less_equal", a.shape[-2], a.shape[-1], 0)
        inner = matmul(swap_last(out), where(lower, grad, 0), _SECOND)
        result = multiply(where(lower, inner, swap_last(inner)), 0.5)
        for _ in range(2):
            result = swap_last(_keep_zeros(apply(SolveTriangular(lower=False), swap_last(out), result), result))
        return (result,)


@dataclass(frozen=True)
class Inv(_Factorisation):
    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, a.shape[-2:])

    def forward(self, xp: Namespace, a: Array) -> Array:
        try:
            return xp.linalg.inv(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(_SINGULAR) from None

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        return (negative(matmul(matmul(swap_last(out), grad, _SECOND), swap_last(out), FIRST)),)


@dataclass(frozen=True)
class Slogdet(_Factorisation):
    """The determinant's sign and the log of its absolute value, side by side on a last axis."""

    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, (2,))

    def forward(self, xp: Namespace, a: Array) -> Array:
        return xp.stack(xp.linalg.slogdet(a), -1)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        in_log, log = (reshape(slice_axis(x, x.ndim - 1, range(1, 2)), (*a.shape[:-2], 1, 1)) for x in (grad, out))
        # A singular matrix is an error only if the loss uses it.
        left_out = call("logical_and", call("equal", log, -np.inf), call("equal", in_log, 0))
        return (mul_no_nan(in_log, swap_last(apply(Inv(), where(left_out, eye(a.shape[-1]), a)))),)


def _svd(xp: Namespace, a: Array, **options: bool) -> Array:
    if not xp.isfinite(a).all():
        raise LinAlgError("the matrix holds NaN or infinity; drop or fill those values first")
    try:
        return xp.linalg.svd(a, full_matrices=False, **options)
    except np.linalg.LinAlgError:
        raise LinAlgError("the singular value decomposition did not converge") from None


@dataclass(frozen=True)
class SingularValues(_Factorisation):
    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, (min(a.shape[-2:]),))

    def forward(self, xp: Namespace, a: Array) -> Array:
        return _svd(xp, a, compute_uv=False)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        u, _, v = _factors(apply(Svd(), a), a.shape[-2])
        return (matmul(multiply(u, reshape(grad, (*grad.shape[:-1], 1, grad.shape[-1]))), swap_last(v)),)


@dataclass(frozen=True)
class Svd(_Factorisation):
    """The thin U, a row of singular values and V, one below the other. It serves `SingularValues`' gradient."""

    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, (sum(a.shape[-2:]) + 1, min(a.shape[-2:])))

    def forward(self, xp: Namespace, a: Array) -> Array:
        u, values, vt = _svd(xp, a)
        return xp.concatenate([u, values[..., None, :], vt.swapaxes(-1, -2)], -2)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        (u, s, v), (in_u, in_s, in_v) = _factors(out, a.shape[-2]), _factors(grad, a.shape[-2])
        along_u, along_v = matmul(swap_last(u), in_u), matmul(swap_last(v), in_v)
        turn_u, turn_v = (subtract(along, swap_last(along)) for along in (along_u, along_v))
        # Equal singular values leave their vectors free to turn together, which changes nothing.
        noise = multiply(slice_axis(s, s.ndim - 1, range(1)), 16 * float(np.finfo(a.dtype).eps))

        def over(x: Node, y: Node) -> Node:
            negligible = call("less_equal", call("absolute", y), noise)
            return where(negligible, 0, divide(x, where(negligible, 1, y)))

        together = over(add(turn_u, turn_v), subtract(s, swap_last(s)))
        apart = over(subtract(turn_u, turn_v), add(s, swap_last(s)))
        core = where(eye(s.shape[-1]), in_s, multiply(add(together, apart), 0.5))
        left = add(matmul(u, core), over(subtract(in_u, matmul(u, along_u)), s))
        return (add(matmul(left, swap_last(v)), matmul(u, swap_last(over(subtract(in_v, matmul(v, along_v)), s)))),)


@dataclass(frozen=True)
class Pinv(_Factorisation):
    """The pseudo-inverse, without singular values up to `rcond` times the largest. Its gradient keeps the rank."""

    rcond: float

    def signature(self, a: Spec) -> Signature:
        return _per_matrix(a, (a.shape[-1], a.shape[-2]))

    def forward(self, xp: Namespace, a: Array) -> Array:
        u, values, vt = _svd(xp, a)
        inverted = xp.where(values > self.rcond * values[..., :1], 1 / values, 0)
        return ((u * inverted[..., None, :]) @ vt).swapaxes(-1, -2)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        # Grouped so that a wide matrix makes nothing larger than itself.
        inner = matmul(swap_last(out), grad)
        columns = product(swap_last(grad), out, swap_last(out))
        rows = product(swap_last(out), out, swap_last(grad))
        off_range = add(subtract(columns, product(a, out, columns)), subtract(rows, product(rows, out, a)))
        return (subtract(off_range, matmul(inner, swap_last(out))),)


def _factors(packed: Node, rows: int) -> list[Node]:
    spans = (range(rows), range(rows, rows + 1), range(rows + 1, packed.shape[-2]))
    return [slice_axis(packed, packed.ndim - 2, span) for span in spans]


def eye(size: int) -> Node:
    return band_mask("equal", size, size, 0)


def product(a: Node, b: Node, c: Node) -> Node:
    return matmul(matmul(a, b), c)
