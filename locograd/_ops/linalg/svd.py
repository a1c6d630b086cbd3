"""The singular value decomposition and the pseudo-inverse. A tall or wide matrix is first made square by TSQR."""

import math
from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES
from locograd._graph import Node, Signature, Spec, apply
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.eigen import against_turning, column_sums, on_diagonal, over_gaps, phases_of, with_kinks
from locograd._ops.linalg.implied import needs_gradient, with_rule
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.linalg.qr import QrTree, empty_like
from locograd._ops.linalg.stacks import (
    SECOND,
    Factorisation,
    LinAlgError,
    adjoint,
    as_row,
    columns,
    eye,
    need_finite,
    per_matrix,
    product,
    row_at,
    rows,
    total,
)
from locograd._ops.math.elementwise import (
    Operand,
    add,
    call,
    conj,
    divide,
    mul_no_nan,
    multiply,
    negative,
    real,
    subtract,
    where,
)
from locograd._ops.movement.shape import swap_last


@dataclass(frozen=True)
class Svd(Factorisation):
    """For a matrix that is not wide: a row of singular values, above V and the thin U if `vectors`."""

    vectors: bool

    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, (1 + self.vectors * sum(a.shape[-2:]), a.shape[-1]))

    def forward(self, xp: Namespace, a: Array) -> Array:
        need_finite(xp, a)
        try:
            found = xp.linalg.svd(a, full_matrices=False, compute_uv=self.vectors)
        except np.linalg.LinAlgError:
            raise LinAlgError("the singular value decomposition did not converge") from None
        if not self.vectors:
            return found[..., None, :].astype(a.dtype, copy=False)
        u, values, v = found[0], found[1][..., None, :].astype(a.dtype, copy=False), found[2].swapaxes(-1, -2).conj()
        phases = phases_of(xp, v)
        return xp.concatenate([values, v * phases, u * phases], -2)


def _is_tall(a: Node) -> bool:
    return a.shape[-2] >= 2 * a.shape[-1]


def svd(a: Node, ignores_ties: bool = False) -> list[Node]:
    """The thin U, the singular values, and V. With `ignores_ties`, turning tied vectors together has no effect."""
    m, n = a.shape[-2:]
    if m < n:
        return svd(adjoint(a), ignores_ties)[::-1]
    if not a.spec.size:
        return [a, real(empty_like(a, n)), empty_like(a, n, n)]
    tree = QrTree(a, n, with_q=True) if _is_tall(a) else None
    parts = apply(Svd(vectors=True), tree.r if tree else detach(a))
    s, v, u = real(row_at(parts, 0)), rows(parts, 1, 1 + n), rows(parts, 1 + n, parts.shape[-2])
    u, s, v = with_rule("svd", _SvdRule(ignores_ties), [tree.q_times(u) if tree else u, s, v], a)
    return [u, s if ignores_ties else with_kinks(s, at_zero=m > n or a.dtype in COMPLEXES), v]


def singular_values(a: Node, ignores_ties: bool = False) -> Node:
    if needs_gradient(a) or not a.spec.size:
        return svd(a, ignores_ties)[1]
    a = swap_last(a) if a.shape[-2] < a.shape[-1] else a
    core = QrTree(a, a.shape[-1], with_q=False).r if _is_tall(a) else a
    return real(row_at(apply(Svd(vectors=False), core), 0))


@dataclass(frozen=True)
class _SvdRule:
    ignores_ties: bool

    def __call__(
        self, in_u: Node | None, in_s: Node | None, in_v: Node | None, u: Node, s: Node, v: Node, a: Node
    ) -> tuple[Node]:
        row, core, outside = as_row(s), in_s and on_diagonal(in_s), None
        along_u = in_u and matmul(adjoint(u), in_u, SECOND)
        if a.dtype in COMPLEXES and (in_u or in_v):
            own = total(along_u and where(eye(s.shape[-1]), along_u, 0), in_v and mul_no_nan(in_v, conj(v)))
            in_v = total(in_v, against_turning(v, column_sums(own)))
        along_v = in_v and matmul(adjoint(v), in_v, SECOND)
        if along_u or along_v:
            together = over_gaps(total(along_u, along_v), s, 0 if self.ignores_ties else math.nan)
            apart = total(along_u, along_v and negative(along_v))
            apart = _over(subtract(apart, adjoint(apart)), add(row, swap_last(row)))
            core = total(core, multiply(total(together, adjoint(together), apart), 0.5))
        if in_u and along_u and u.shape[-2] > u.shape[-1]:  # the part of `in_u` that is outside the span of `u`
            core = total(core, negative(_over(along_u, row)))
            outside = matmul(_over(in_u, row), adjoint(v), FIRST)
        return (total(matmul(u, matmul(total(core), adjoint(v), FIRST), SECOND), outside),)


def _over(grad: Node, sizes: Node) -> Node:
    is_zero = call("equal", sizes, 0)
    return mul_no_nan(grad, where(is_zero, math.nan, divide(1, where(is_zero, 1, sizes))))


def inverse_values(row: Node, rcond: Operand) -> Node:
    """The reciprocals of a row of singular values; zero for those up to `rcond` times the largest."""
    return where(call("greater", row, multiply(columns(row, 0, 1), rcond)), divide(1, row), 0)


def pinv(a: Node, rcond: Operand) -> Node:
    """The pseudo-inverse, without singular values up to `rcond` times the largest. Its gradient keeps the rank."""
    if a.shape[-2] > a.shape[-1]:
        return adjoint(pinv(adjoint(a), rcond))
    if not a.spec.size:
        return swap_last(a)
    u, s, v = svd(detach(a))
    inverted = inverse_values(as_row(s), rcond)
    return with_rule("pinv", _pinv_rule, [matmul(v, adjoint(multiply(u, inverted)))], a)[0]


def _pinv_rule(grad: Node, x: Node, a: Node) -> tuple[Node]:
    # Grouped so that a wide matrix makes nothing larger than itself.
    left, right = product(adjoint(grad), x, adjoint(x)), product(adjoint(x), x, adjoint(grad))
    off_range = add(subtract(left, product(a, x, left)), subtract(right, product(right, x, a)))
    return (subtract(off_range, product(adjoint(x), grad, adjoint(x))),)
