"""QR factorisation. A tall matrix is factorised in blocks of rows, whose triangles are merged in a tree (TSQR)."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import double_of
from locograd._graph import Node, Place, Signature, Spec, Window, apply
from locograd._ops.layout import detach, rechunk_axis
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Solve, keep_zeros
from locograd._ops.linalg.implied import needs_gradient, with_rule
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.linalg.stacks import SECOND, Factorisation, adjoint, as_row, columns, eye, per_matrix, rows, total
from locograd._ops.linalg.triangular import hermitian_from, solve_triangular
from locograd._ops.math.elementwise import call, cast, multiply, negative, subtract, where
from locograd._ops.movement.halos import band_mask, diagonal
from locograd._ops.movement.shape import broadcast, reshape, swap_last
from locograd._ops.movement.slicing import concatenate

_LEAST_SHRINKING = 4  # each level of the tree leaves at most one row in this many
_MERGED_BYTES = 8 << 20  # of the triangles that one factorisation merges
_LEAF_BYTES = 256 << 10  # of the rows that LAPACK takes at a time on a CPU, so that they stay in its cache
_LEAF_ASPECT = 8  # the least rows of such a leaf for each column


def _leaves(xp: Namespace, a: Array) -> tuple[Array, Array] | None:
    """`a` as a stack of short matrices and the rows left over, if that is faster to factorise."""
    *stack, m, n = a.shape
    height = max(_LEAF_ASPECT * n, _LEAF_BYTES // (n * double_of(a.dtype).itemsize))
    if xp.on_device or (count := m // height) < _LEAST_SHRINKING:
        return None
    return a[..., : count * height, :].reshape(*stack, count, height, n), a[..., count * height :, :]


def _merged(xp: Namespace, triangles: Array, rest: Array) -> Array:
    return xp.concatenate([triangles.reshape(*rest.shape[:-2], -1, rest.shape[-1]), rest], -2)


def _r_of(xp: Namespace, a: Array) -> Array:
    while cut := _leaves(xp, a):
        a = _merged(xp, xp.linalg.qr(cut[0], "r"), cut[1])
    return xp.linalg.qr(a, "r")


def _qr_into(xp: Namespace, a: Array, q: Array) -> Array:
    """Writes Q into `q`, and gives R."""
    if not (cut := _leaves(xp, a)):
        q[...], r = xp.linalg.qr(a)
        return r
    lower, triangles = xp.linalg.qr(cut[0])
    merged = _merged(xp, triangles, cut[1])
    upper, (count, height, n) = xp.empty(merged.shape, a.dtype), lower.shape[-3:]
    r = _qr_into(xp, merged, upper)
    in_leaves = q[..., : count * height, :].reshape(lower.shape)  # splitting an axis never copies
    xp.matmul(lower, upper[..., : count * n, :].reshape(triangles.shape), out=in_leaves)
    q[..., count * height :, :] = upper[..., count * n :, :]
    return r


@dataclass(frozen=True)
class BlockQr(Factorisation):
    """The first `kept` rows of R for each block of `height` rows, with Q below if `with_q`. Blocks get a new axis."""

    height: int
    kept: int
    with_q: bool = False
    positional = True

    def signature(self, x: Spec) -> Signature:
        stack = tuple(range(x.ndim - 2))
        shape = (*x.shape[:-2], -(-x.shape[-2] // self.height), self.kept + self.with_q * self.height, x.shape[-1])
        blocks = Window("blocks", step=self.height, extent=self.height)
        return Signature(((*stack, blocks, None),), (*stack, "blocks", None, None), shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        result, kept = xp.zeros(place.shape, x.dtype), self.kept
        for i, number in enumerate(range(*place.output[-3]) if x.size else ()):
            start = number * self.height - place.inputs[0][-2][0]
            block = x[..., start : start + self.height, :]
            height = block.shape[-2]
            if self.with_q:
                top = _qr_into(xp, block, result[..., i, kept : kept + height, : min(height, kept)])
            elif x.shape[-1] <= 2 * kept:
                top = _r_of(xp, block)[..., :kept, :]
            else:  # many right-hand sides: multiplying them costs less than factorising them too
                q, r = xp.linalg.qr(block[..., :kept])
                top = xp.concatenate([r, q.swapaxes(-1, -2).conj() @ block[..., kept:]], -1)
            result[..., i, : top.shape[-2], :] = top
        return result


class QrTree:
    """The factorisation of a matrix that is not wide, without gradients. `r` has its first `kept` rows.

    A plan that cannot keep the blocks of Q factorises them again. That must give the same bits, since dependent
    columns leave the factors to rounding; so both passes run the same op.
    """

    def __init__(self, a: Node, kept: int, with_q: bool) -> None:
        self._chunks, self._levels = a.spec.chunks[-2], list[tuple[Node, int]]()
        x, stack, width = detach(a), a.shape[:-2], a.shape[-1]
        if not x.spec.size or not kept:
            self.r = broadcast(rows(x, 0, kept), (*stack, kept, width))
            return
        chunk = max(self._chunks)
        height = chunk * -(-_LEAST_SHRINKING * kept // chunk)
        while True:
            height = min(height, x.shape[-2])
            blocks = apply(BlockQr(height, kept, with_q), x)
            if with_q:
                self._levels.append((rows(blocks, kept, kept + height), x.shape[-2]))
            self.r = x = reshape(rows(blocks, 0, kept), (*stack, blocks.shape[-3] * kept, width))
            if blocks.shape[-3] == 1:
                return
            height = kept * max(_LEAST_SHRINKING, _MERGED_BYTES // (kept * width * x.dtype.itemsize))

    def q_times(self, x: Node) -> Node:
        """``Q @ x``, down the tree, so that there is one product as tall as the matrix."""
        stack, (size, width) = x.shape[:-2], x.shape[-2:]
        for q, length in reversed(self._levels):
            count, height = q.shape[-3:-1]
            blocks = matmul(q, reshape(x, (*stack, count, size, width)))
            x = rows(reshape(blocks, (*stack, count * height, width)), 0, length)
        return rechunk_axis(x, x.ndim - 2, self._chunks)


def empty_like(a: Node, *trailing: int) -> Node:
    """A factor of a stack that has no elements. It has none either, and passes on a gradient."""
    return reshape(a, (*a.shape[:-2], *trailing))


def _made_unique(r: Node) -> tuple[Node, Node]:
    """A diagonal matrix of signs and a triangle whose diagonal is not negative. Their product is `r`."""
    size, signs = r.shape[-1], as_row(call("sign", diagonal(r, 0, r.ndim - 2, r.ndim - 1)))
    signs = where(call("equal", signs, 0), 1, signs)
    upper = band_mask("greater_equal", size, size, 0)  # or some zeros would be negative
    return where(eye(size), signs, 0), where(upper, multiply(r, adjoint(signs)), 0)


def qr(a: Node) -> list[Node]:
    """The thin Q and R."""
    m, n = a.shape[-2:]
    if not a.spec.size:
        return [empty_like(a, m, min(m, n)), empty_like(a, min(m, n), n)]
    if m < n:
        q, r = qr(columns(a, 0, m))
        return [q, concatenate([r, matmul(adjoint(q), columns(a, m, n))], a.ndim - 1)]
    tree = QrTree(a, n, with_q=True)
    signs, r = _made_unique(tree.r)
    return with_rule("qr", _qr_rule, [tree.q_times(signs), r], a)


def qr_triangle(a: Node) -> Node:
    """The thin R alone."""
    if needs_gradient(a) or a.shape[-2] < a.shape[-1] or not a.spec.size:
        return qr(a)[1]
    return _made_unique(QrTree(a, a.shape[-1], with_q=False).r)[1]


def _qr_rule(in_q: Node | None, in_r: Node | None, q: Node, r: Node, a: Node) -> tuple[Node]:
    inner = total(in_r and matmul(in_r, adjoint(r), FIRST), in_q and negative(matmul(adjoint(q), in_q, SECOND)))

    def over_r(x: Node) -> Node:
        return adjoint(keep_zeros(solve_triangular(r, adjoint(x), lower=False), swap_last(x)))

    return (over_r(total(in_q, matmul(q, hermitian_from(inner, lower=False), SECOND))),)


@dataclass(frozen=True)
class ReflectionSigns(Factorisation):
    """From the top square of orthonormal columns, the sign of the axis that Householder's QR reflects each onto."""

    def signature(self, top: Spec) -> Signature:
        return per_matrix(top, (1, top.shape[-1]))

    def forward(self, xp: Namespace, top: Array) -> Array:
        size, half = top.shape[-1], top.shape[-1] // 2
        if size <= 1:  # a zero counts as positive, however it was rounded
            return xp.where(top.real > -(float(np.finfo(top.dtype).eps) ** 0.5), -1, 1).astype(top.dtype)
        first = self.forward(xp, top[..., :half, :half])
        pivot = top[..., :half, :half] - first * xp.eye(half, dtype=top.dtype)
        rest = top[..., half:, half:] - top[..., half:, :half] @ xp.linalg.solve(pivot, top[..., :half, half:])
        return xp.concatenate([first, self.forward(xp, rest)], -1)


def completed(q: Node) -> Node:
    """The orthonormal columns `q`, and those that make them square: the rest of the reflections that give `q`."""
    m, n = q.shape[-2:]
    if m == n:
        return q
    others = broadcast(cast(band_mask("equal", m, m - n, -n), q.dtype), (*q.shape[:-2], m, m - n))
    if q.spec.size:
        w = subtract(band_mask("equal", m, n, 0), multiply(q, apply(ReflectionSigns(), detach(rows(q, 0, n)))))
        others = subtract(others, matmul(w, apply(Solve(), adjoint(rows(w, 0, n)), adjoint(rows(w, n, m)))))
    return concatenate([q, others], q.ndim - 1)
