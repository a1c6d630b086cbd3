"""What the ops on stacks of matrices share: their error, their signatures, and matrix notation for their rules."""

from functools import reduce as fold

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._base.errors import LocogradError
from locograd._graph import Node, Op, Signature, Spec
from locograd._ops.linalg.contract import matmul
from locograd._ops.math.elementwise import add, conj
from locograd._ops.movement.halos import band_mask
from locograd._ops.movement.shape import reshape, swap_last
from locograd._ops.movement.slicing import slice_axis

SECOND = (False, True)  # the operand of a product that is a gradient


class LinAlgError(LocogradError, np.linalg.LinAlgError):
    """Raised for a matrix that is singular, not positive definite or not finite, where the function needs it to be."""


class Factorisation(Op):
    factorises = True


def per_matrix(a: Spec, trailing: Shape, dtype: DType | None = None, operands: int = 1) -> Signature:
    """The signature of an op that gathers each matrix, and gives `trailing` axes for it."""
    stack = tuple(range(a.ndim - 2))
    output, shape = (*stack, *[None] * len(trailing)), a.shape[:-2] + trailing
    return Signature(((*stack, None, None),) * operands, output, shape, a.dtype if dtype is None else dtype)


def need_finite(xp: Namespace, a: Array) -> None:
    if not xp.isfinite(a).all():
        raise LinAlgError("the matrix holds NaN or infinity; drop or fill those values first")


def adjoint(a: Node) -> Node:
    return swap_last(conj(a))


def eye(size: int) -> Node:
    return band_mask("equal", size, size, 0)


def product(a: Node, b: Node, c: Node) -> Node:
    return matmul(matmul(a, b), c)


def total(*terms: Node | None) -> Node:
    """The sum of the terms that are there."""
    return fold(add, filter(None, terms))


def rows(a: Node, start: int, stop: int) -> Node:
    return slice_axis(a, a.ndim - 2, range(start, stop))


def columns(a: Node, start: int, stop: int) -> Node:
    return slice_axis(a, a.ndim - 1, range(start, stop))


def as_row(vector: Node) -> Node:
    return reshape(vector, (*vector.shape[:-1], 1, vector.shape[-1]))


def row_at(a: Node, position: int) -> Node:
    return reshape(rows(a, position, position + 1), (*a.shape[:-2], a.shape[-1]))
