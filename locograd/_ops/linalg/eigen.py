"""Eigenvalues and eigenvectors, and what singular vectors share with them: a fixed phase, and ties."""

import math
from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import BOOL, COMPLEXES, FLOAT32, FLOAT64, complex_dtype, real_dtype
from locograd._graph import Node, Signature, Spec, apply
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Solve
from locograd._ops.linalg.implied import needs_gradient, with_rule
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.linalg.qr import empty_like
from locograd._ops.linalg.stacks import (
    SECOND,
    Factorisation,
    LinAlgError,
    adjoint,
    as_row,
    eye,
    need_finite,
    per_matrix,
    row_at,
    rows,
    total,
)
from locograd._ops.math.elementwise import (
    add,
    call,
    cast,
    conj,
    divide,
    imag,
    make_complex,
    mul_no_nan,
    multiply,
    real,
    subtract,
    where,
)
from locograd._ops.math.singular import straight_through
from locograd._ops.movement.shape import swap_last
from locograd._ops.reductions.reduce import reduce

# A vector's pivot is its first element of nearly the largest size, so that rounding does not choose among equals.
_NEARLY = 0.987
# Two values are tied if they are this close, as a share of the largest. Their gap is then mostly rounding.
_TIES = {FLOAT32: 2.0**-22, FLOAT64: 2.0**-48}


@dataclass(frozen=True)
class Pivots(Factorisation):
    """Marks the element of each column that is made real and positive."""

    def signature(self, vectors: Spec) -> Signature:
        return per_matrix(vectors, vectors.shape[-2:], BOOL)

    def forward(self, xp: Namespace, vectors: Array) -> Array:
        sizes = abs(vectors)
        is_large = sizes >= _NEARLY * sizes.max(-2, keepdims=True)
        return is_large & (xp.cumsum(is_large, -2) == 1)


def phases_of(xp: Namespace, vectors: Array) -> Array:
    """The factor for each column that makes its pivot real and positive."""
    pivots = xp.where(Pivots().forward(xp, vectors), vectors, 0).sum(-2, keepdims=True)
    return pivots.conj() / abs(pivots)


def column_sums(x: Node) -> Node:
    return reduce("add", x, (x.ndim - 2,))


def against_turning(vectors: Node, along: Node) -> Node:
    """The gradient of complex `vectors` that keeps their pivots real. `along` is each one's product with its own."""
    pivots = apply(Pivots(), detach(vectors))
    share = divide(imag(along), real(column_sums(where(pivots, vectors, 0))))
    return where(pivots, make_complex(0, multiply(share, -1)), 0)


def _noise(values: Node) -> Node:
    sizes = call("absolute", detach(values))
    return multiply(reduce("maximum", sizes, (values.ndim - 1,)), _TIES[sizes.dtype])


def _ties(values: Node) -> Node:
    row = as_row(detach(values))
    return call("less_equal", call("absolute", subtract(row, swap_last(row))), _noise(row))


def _tied_pairs(values: Node) -> Node:
    return where(eye(values.shape[-1]), False, _ties(values))


def over_gaps(x: Node, values: Node, at_ties: float = math.nan) -> Node:
    """``x[i, j] / (values[j] - values[i])`` off the diagonal. Tied vectors have no derivative, if they are used."""
    row, is_tied = as_row(values), _ties(values)
    inverse = where(is_tied, at_ties, divide(1, where(is_tied, 1, subtract(row, swap_last(row)))))
    return mul_no_nan(x, where(eye(values.shape[-1]), 0, inverse))


def with_kinks(values: Node, at_zero: bool = False) -> Node:
    """`values`, with the kink of `abs` where they are tied, and where they are zero if `at_zero`.

    A loss whose slope in them is zero would seem to leave their vectors unused, and get a wrong second derivative.
    """
    if not needs_gradient(values):
        return values
    pairs = _tied_pairs(values)
    points = row_at(reduce("maximum", pairs, (pairs.ndim - 2,)), 0)
    if at_zero:
        points = call("logical_or", points, call("less_equal", detach(values), _noise(values)))
    return add(values, where(points, call("absolute", subtract(values, detach(values))), 0))


def on_diagonal(values: Node) -> Node:
    return where(eye(values.shape[-1]), as_row(values), 0)


@dataclass(frozen=True)
class Eig(Factorisation):
    """A row of eigenvalues, above the eigenvectors if `vectors`. If `hermitian`, only the lower triangle is read."""

    hermitian: bool
    vectors: bool

    @property
    def name(self) -> str:
        return ("eig" if self.vectors else "eigvals") + "h" * self.hermitian

    def signature(self, a: Spec) -> Signature:
        size = a.shape[-1]
        return per_matrix(a, (1 + self.vectors * size, size), a.dtype if self.hermitian else complex_dtype(a.dtype))

    def forward(self, xp: Namespace, a: Array) -> Array:
        need_finite(xp, xp.tril(a) if self.hermitian else a)
        try:
            found = getattr(xp.linalg, self.name)(a)
        except np.linalg.LinAlgError:
            raise LinAlgError("the eigenvalues did not converge") from None
        parts = [found[0][..., None, :], found[1] * phases_of(xp, found[1])] if self.vectors else [found[..., None, :]]
        dtype = a.dtype if self.hermitian else complex_dtype(a.dtype)
        return xp.concatenate([part.astype(dtype, copy=False) for part in parts], -2)


def eig(a: Node, hermitian: bool) -> list[Node]:
    """The eigenvalues, and the eigenvectors as columns."""
    size = a.shape[-1]
    if not a.spec.size:
        a = a if hermitian else cast(a, complex_dtype(a.dtype))
        return [cast(empty_like(a, size), real_dtype(a.dtype) if hermitian else a.dtype), a]
    both = apply(Eig(hermitian, vectors=True), detach(a))
    values, vectors = row_at(both, 0), rows(both, 1, size + 1)
    if hermitian:
        values, vectors = with_rule("eigh", _eigh_rule, [real(values), vectors], a)
    else:
        values, vectors = with_rule("eig", _eig_rule, [values, vectors], a)
    return [with_kinks(values), vectors]


def eigenvalues(a: Node, hermitian: bool) -> Node:
    if needs_gradient(a) or not a.spec.size:
        return eig(a, hermitian)[0]
    values = row_at(apply(Eig(hermitian, vectors=False), a), 0)
    return real(values) if hermitian else values


def _with_fixed_phase(grad: Node, vectors: Node) -> Node:
    if vectors.dtype not in COMPLEXES:
        return grad
    return add(grad, against_turning(vectors, column_sums(mul_no_nan(grad, conj(vectors)))))


def _eigh_rule(in_w: Node | None, in_v: Node | None, w: Node, v: Node, a: Node) -> tuple[Node]:
    turn = in_v and over_gaps(matmul(adjoint(v), _with_fixed_phase(in_v, v), SECOND), w)
    core = total(in_w and on_diagonal(in_w), turn and multiply(add(turn, adjoint(turn)), 0.5))
    return (matmul(matmul(v, core, SECOND), adjoint(v), FIRST),)


def _slopes_of_values(w: Node, v: Node, a: Node) -> Node:
    """The identity, but for the NaN that keeps tied eigenvalues from giving wrong derivatives."""
    pairs, v = _tied_pairs(w), detach(v)
    cosines = call("absolute", matmul(adjoint(v), v))
    are_parallel = call("greater", where(pairs, cosines, 0), 1 - _TIES[cosines.dtype] ** 0.5)
    is_defective = reduce("maximum", are_parallel, (pairs.ndim - 2,))
    slopes = cast(where(eye(w.shape[-1]), where(is_defective, math.nan, 1), 0), v.dtype)
    if not needs_gradient(a):
        return slopes
    # What couples tied values has a second derivative that the vectors' terms, which cancel there, do not show.
    coupling = adjoint(apply(Solve(), v, matmul(a, v)))
    return straight_through(slopes, add(slopes, where(pairs, multiply(coupling, math.nan), 0)))


def _eig_rule(in_w: Node | None, in_v: Node | None, w: Node, v: Node, a: Node) -> tuple[Node]:
    if in_v:
        in_v = _with_fixed_phase(in_v, v)
        in_v = subtract(in_v, mul_no_nan(real(column_sums(mul_no_nan(in_v, conj(v)))), v))  # lengths stay one
    by_values = in_w and mul_no_nan(as_row(in_w), _slopes_of_values(w, v, a))
    core = total(by_values, in_v and over_gaps(matmul(adjoint(v), in_v, SECOND), conj(w)))
    return (apply(Solve(), adjoint(v), matmul(core, adjoint(v), FIRST)),)
