"""Triangular solves and Cholesky factors. A large chunked matrix is halved again and again, and never gathered."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES
from locograd._graph import Node, Signature, Spec, apply
from locograd._ops.layout import detach, layout_like, rechunk_axis
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Solve, keep_zeros, system_signature
from locograd._ops.linalg.implied import RuleOf, with_rule
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.linalg.stacks import SECOND, Factorisation, LinAlgError, adjoint, columns, eye, per_matrix, rows
from locograd._ops.math.elementwise import multiply, negative, real, subtract, where
from locograd._ops.movement.halos import band_mask
from locograd._ops.movement.shape import reshape, swap_last
from locograd._ops.movement.slicing import concatenate, zero_pad

_SMALLEST_SPLIT = 64  # rows of a triangle below which halving it costs more than it saves
_LARGEST_GATHERED = 256  # rows of a chunked matrix that is still taken in one task


@dataclass(frozen=True)
class SolveTriangular(Factorisation):
    """Solves ``a @ x = b`` reading only one triangle of `a`. If `unit`, its diagonal is taken to be ones."""

    lower: bool
    unit: bool = False

    def signature(self, a: Spec, b: Spec) -> Signature:
        return system_signature("solve_triangular", a, b, "columns")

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
        in_b = keep_zeros(solve_triangular(swap_last(a), grad, not self.lower, self.unit), grad)
        side = ("less" if self.lower else "greater") + "_equal" * (not self.unit)
        return where(
            band_mask(side, a.shape[-2], a.shape[-1], 0), negative(matmul(in_b, swap_last(out), FIRST)), 0
        ), in_b


@dataclass(frozen=True)
class Cholesky(Factorisation):
    """The lower Cholesky factor. Its input stands for a Hermitian matrix, so its gradient is Hermitian."""

    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, a.shape[-2:])

    def forward(self, xp: Namespace, a: Array) -> Array:
        try:
            return xp.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(
                "the matrix is not positive definite; if rounding is the cause, add a small multiple of the identity"
            ) from None

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        lower = band_mask("less_equal", a.shape[-2], a.shape[-1], 0)
        inner = matmul(swap_last(out), where(lower, grad, 0), SECOND)
        result = multiply(hermitian_from(inner, lower=True), 0.5)
        for _ in range(2):
            result = adjoint(keep_zeros(solve_triangular(swap_last(out), result, lower=False), result))
        return (result,)


def hermitian_from(a: Node, lower: bool) -> Node:
    """The Hermitian matrix that one triangle of `a` stands for."""
    size = a.shape[-1]
    result = where(band_mask("less_equal" if lower else "greater_equal", size, size, 0), a, adjoint(a))
    return where(eye(size), real(a), result) if a.dtype in COMPLEXES else result


def solve_triangular(a: Node, b: Node, lower: bool, unit: bool = False) -> Node:
    op = SolveTriangular(lower, unit)
    if not _is_blocked(a) or not b.spec.size:
        return apply(op, a, b)
    op.signature(a.spec, b.spec)  # an error names the shapes as they were given
    a, b = (reshape(x, (1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape) for x in (a, b))
    blocks = _in_square_blocks(detach(a))
    x = _substitute(op, blocks, rechunk_axis(detach(b), b.ndim - 2, blocks.spec.chunks[-1]))
    return with_rule("solve_triangular", RuleOf(op), [x], a, b)[0]


def cholesky(a: Node) -> Node:
    if not _is_blocked(a):
        return apply(Cholesky(), a)
    return with_rule("cholesky", RuleOf(Cholesky()), [_factorise(_in_square_blocks(detach(a)))], a)[0]


def _is_blocked(a: Node) -> bool:
    return a.shape[-1] > _LARGEST_GATHERED and (a.spec.splits(-2) or a.spec.splits(-1))


def _in_square_blocks(a: Node) -> Node:
    sizes = tuple(filter(None, a.spec.chunks[-2 if a.spec.splits(-2) else -1]))
    return rechunk_axis(rechunk_axis(a, a.ndim - 2, sizes), a.ndim - 1, sizes)


def _middle_edge(a: Node) -> int:
    edges = a.spec.edges[-1]
    return edges[len(edges) // 2]


def _substitute(op: SolveTriangular, a: Node, b: Node) -> Node:
    if not _is_blocked(a):
        return apply(op, a, b)
    halves = (0, _middle_edge(a)), (_middle_edge(a), a.shape[-1])
    first, second = halves if op.lower else halves[::-1]
    known = _substitute(op, columns(rows(a, *first), *first), rows(b, *first))
    left = subtract(rows(b, *second), matmul(columns(rows(a, *second), *first), known))
    rest = _substitute(op, columns(rows(a, *second), *second), left)
    return concatenate([known, rest] if op.lower else [rest, known], b.ndim - 2, a.spec.chunks[-1])


def _factorise(a: Node) -> Node:
    if not _is_blocked(a):
        return layout_like(apply(Cholesky(), a), a.spec)
    half, size, sizes = _middle_edge(a), a.shape[-1], a.spec.chunks[-1]
    top = _factorise(columns(rows(a, 0, half), 0, half))
    beside = _substitute(SolveTriangular(lower=True), top, adjoint(columns(rows(a, half, size), 0, half)))
    below, corner = adjoint(beside), columns(rows(a, half, size), half, size)
    rest = _factorise(layout_like(subtract(corner, matmul(below, beside)), corner.spec))
    halves = [zero_pad(top, a.ndim - 1, range(half), sizes), concatenate([below, rest], a.ndim - 1, sizes)]
    return concatenate(halves, a.ndim - 2, sizes)
