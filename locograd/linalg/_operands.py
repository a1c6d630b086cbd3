"""The checks and conversions that the functions of `linalg` apply to their operands and results."""

from functools import reduce
from typing import Any

import numpy as np

from locograd._base.dtypes import COMPLEXES, FLOAT64, INEXACT, DType, accumulator, real_dtype
from locograd._base.errors import ShapeError
from locograd._functions.dispatch.registry import like_numpys
from locograd._graph import Node
from locograd._ops.layout import detach
from locograd._ops.linalg.stacks import LinAlgError
from locograd._ops.math.elementwise import Operand, cast, promoted
from locograd._ops.movement.shape import broadcast, reshape
from locograd._tensor.tensor import Tensor, node_of

_MOST_ROUNDINGS = 1024  # float32's own eps * m would discard everything at ten million rows


class MatrixShapeError(ShapeError, LinAlgError):
    """NumPy raises its `LinAlgError` for these shapes."""


like_numpy = like_numpys(np.linalg)


def floats(*values: Any) -> tuple[DType, list[Node]]:
    """The result's dtype, and the operands in the dtype that it is computed in."""
    nodes = [node if node.dtype in INEXACT else cast(node, FLOAT64) for node in map(node_of, values)]
    dtype = reduce(lambda x, y: cast(y, promoted(x, y)), nodes).dtype
    return dtype, [cast(node, accumulator(dtype)) for node in nodes]


def need_square(name: str, a: Node) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise MatrixShapeError(f"{name}: shape {a.shape} is not a square matrix or a stack of them")


def need_matrix(name: str, a: Node) -> None:
    if a.ndim < 2:
        raise MatrixShapeError(f"{name}: shape {a.shape} is not a matrix or a stack of them")


def matrices(name: str, a: Any, *, square: bool = False) -> tuple[DType, Node]:
    """`floats`, for one operand that is a stack of matrices."""
    dtype, (node,) = floats(a)
    (need_square if square else need_matrix)(name, node)
    return dtype, node


def result(x: Node, dtype: DType) -> Tensor:
    """`x` with the precision of `dtype`. It stays real, or complex."""
    return Tensor(x if x.dtype in COMPLEXES else cast(x, real_dtype(dtype)))


def tolerance(name: str, given: Any, a: Node) -> Operand:
    """A limit on the singular values of each matrix of `a`, as a stack of 1 by 1. By default, their rounding."""
    if given is None:
        size = max(a.shape[-2:])
        return max(float(np.finfo(FLOAT64).eps) * size, float(np.finfo(a.dtype).eps) * min(size, _MOST_ROUNDINGS))
    limits, stack = cast(detach(node_of(given)), real_dtype(a.dtype)), a.shape[:-2]
    try:
        return reshape(broadcast(limits, stack), (*stack, 1, 1))
    except ShapeError:
        raise ShapeError(f"{name}: tolerances of shape {limits.shape} do not match a stack of shape {stack}") from None
