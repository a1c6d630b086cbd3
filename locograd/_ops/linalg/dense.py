"""Solves and inverses of stacks of dense matrices. The stack may be chunked; each matrix is gathered."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Label, Node, Signature, Spec, apply
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.matrices import FIRST
from locograd._ops.linalg.stacks import SECOND, Factorisation, LinAlgError, per_matrix
from locograd._ops.math.elementwise import broadcast_axes, call, negative, where
from locograd._ops.movement.shape import swap_last
from locograd._ops.reductions.reduce import reduce

_SINGULAR = "the matrix is singular; add a multiple of the identity to it, or use lstsq"


def system_signature(name: str, a: Spec, b: Spec, columns: Label | None) -> Signature:
    stack, (left, right) = broadcast_axes(name, [a.shape[:-2], b.shape[:-2]])
    inputs = ((*left, None, None), (*right, None, columns))
    return Signature(inputs, (*range(len(stack)), None, columns), stack + b.shape[-2:], a.dtype)


def keep_zeros(solution: Node, grad: Node) -> Node:
    """The solution for a column of `grad` that is all zeros is zero, even if the matrix is not finite."""
    unused = reduce("logical_and", call("equal", grad, 0), (grad.ndim - 2,))
    return where(call("logical_and", unused, call("isnan", solution)), 0, solution)


@dataclass(frozen=True)
class Solve(Factorisation):
    def signature(self, a: Spec, b: Spec) -> Signature:
        return system_signature("solve", a, b, None)  # each chunk of columns would factorise `a` again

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
        in_b = keep_zeros(apply(Solve(), swap_last(a), grad), grad)
        return negative(matmul(in_b, swap_last(out), FIRST)), in_b


@dataclass(frozen=True)
class Inv(Factorisation):
    def signature(self, a: Spec) -> Signature:
        return per_matrix(a, a.shape[-2:])

    def forward(self, xp: Namespace, a: Array) -> Array:
        try:
            return xp.linalg.inv(a)
        except np.linalg.LinAlgError:
            raise LinAlgError(_SINGULAR) from None

    def backward(self, grad: Node, out: Node, a: Node) -> tuple[Node]:
        return (negative(matmul(matmul(swap_last(out), grad, SECOND), swap_last(out), FIRST)),)
