"""Determinants. The first two derivatives of `Det` come from the SVD where they must, so they hold at any rank."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, double_of
from locograd._graph import Node, Signature, Spec, apply
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Inv
from locograd._ops.linalg.stacks import Factorisation, columns, eye, per_matrix, total
from locograd._ops.math.elementwise import call, imag, make_complex, mul_no_nan, multiply, real, subtract, where
from locograd._ops.movement.shape import reshape, swap_last
from locograd._ops.reductions.reduce import reduce


def _per_element(x: Node, a: Node) -> Node:
    return reshape(x, (*a.shape[:-2], 1, 1))


@dataclass(frozen=True)
class Slogdet(Factorisation):
    """The determinant's sign and the log of its absolute value, side by side on a last axis."""

    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, (2,))

    def forward(self, xp: Namespace, a: Array) -> Array:
        return xp.stack(xp.linalg.slogdet(a), -1)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        (in_sign, in_log), (sign, log) = ([_per_element(columns(x, i, i + 1), a) for i in (0, 1)] for x in (grad, out))
        # A complex sign turns with the imaginary part of the determinant's logarithm.
        weight = make_complex(real(in_log), imag(mul_no_nan(in_sign, sign))) if a.dtype in COMPLEXES else in_log
        # A singular matrix is an error only if the loss uses it.
        left_out = call("logical_and", call("equal", real(log), -np.inf), call("equal", weight, 0))
        return (mul_no_nan(weight, swap_last(apply(Inv(), where(left_out, eye(a.shape[-1]), a)))),)


@dataclass(frozen=True)
class Det(Factorisation):
    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, ())

    def forward(self, xp: Namespace, a: Array) -> Array:
        return xp.asarray(xp.linalg.det(a))

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        return (mul_no_nan(_per_element(grad, a), apply(Cofactors(), a)),)


def _products_of_the_others(xp: Namespace, sizes: Array) -> Array:
    """Along the last axis. They are formed from logarithms, since a running product could overflow on the way."""
    logs = xp.log(sizes)
    sums = xp.zeros(logs.shape, logs.dtype)
    sums[..., 1:] = xp.cumsum(logs[..., :-1], -1)
    sums[..., :-1] += xp.cumsum(logs[..., :0:-1], -1)[..., ::-1]
    return xp.exp(sums)


def _diagonalised(xp: Namespace, a: Array) -> tuple[Array, Array, Array, Array]:
    """The conjugates of U and V^H, the singular values, and the sign. That is NaN for a matrix that is not finite."""
    is_finite = xp.isfinite(a).all((-2, -1), keepdims=True)
    u, sizes, vh = xp.linalg.svd(xp.where(is_finite, a, 0).astype(double_of(a.dtype)))
    sign = xp.where(is_finite, xp.asarray(xp.linalg.det(u @ vh))[..., None, None], np.nan)
    return u.conj(), vh.conj(), sizes, sign


@dataclass(frozen=True)
class Cofactors(Factorisation):
    """The gradient of the determinant."""

    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, a.shape[-2:])

    def forward(self, xp: Namespace, a: Array) -> Array:
        det = xp.asarray(xp.linalg.det(a))[..., None, None]
        is_regular = xp.isfinite(det) & (abs(det) >= np.finfo(a.dtype).tiny)
        result = det * xp.linalg.inv(xp.where(is_regular, a, xp.eye(a.shape[-1], dtype=a.dtype))).swapaxes(-1, -2)
        is_regular &= xp.isfinite(result).all((-2, -1), keepdims=True)
        if is_regular.all():
            return result
        u, vh, sizes, sign = _diagonalised(xp, a)
        others = _products_of_the_others(xp, sizes)
        return xp.where(is_regular, result, sign * (u * others[..., None, :]) @ vh).astype(a.dtype)

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        return (apply(CofactorChange(), a, grad),)


@dataclass(frozen=True)
class CofactorChange(Factorisation):
    """The derivative of `Cofactors` along the matrix `x`. As a Hessian, it is its own transpose."""

    def signature(self, a: Spec, x: Spec) -> Signature:
        return per_matrix(a, a.shape[-2:], operands=2)

    def forward(self, xp: Namespace, a: Array, x: Array) -> Array:
        u, vh, sizes, sign = _diagonalised(xp, a)
        turned, diagonal = u.swapaxes(-1, -2) @ x @ vh.swapaxes(-1, -2), xp.eye(a.shape[-1], dtype=bool)
        but_two = xp.where(diagonal, 0, _products_of_the_others(xp, xp.where(diagonal, 1, sizes[..., None, :])))
        along = but_two @ xp.diagonal(turned, axis1=-2, axis2=-1)[..., None]
        change = sign * u @ xp.where(diagonal, along, -but_two * turned.swapaxes(-1, -2)) @ vh
        return xp.where((x != 0).any((-2, -1), keepdims=True), change, 0).astype(a.dtype)

    def backward(self, grad: Node, out: Node, a: Node, x: Node) -> tuple[Node, Node]:
        def trace(m: Node) -> Node:
            return reduce("add", where(eye(a.shape[-1]), m, 0), (a.ndim - 2, a.ndim - 1))

        inverse = apply(Inv(), a)
        p, q = matmul(inverse, x), matmul(inverse, grad)
        pq = matmul(p, q)
        plus = total(pq, matmul(q, p), where(eye(a.shape[-1]), subtract(multiply(trace(p), trace(q)), trace(pq)), 0))
        inner = subtract(plus, total(multiply(trace(q), p), multiply(trace(p), q)))
        return matmul(apply(Cofactors(), a), swap_last(inner)), apply(self, a, grad)
