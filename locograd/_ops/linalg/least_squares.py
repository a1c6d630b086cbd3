"""Least squares for a tall matrix, from the triangle of its TSQR."""

from locograd._graph import Node
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.implied import with_rule
from locograd._ops.linalg.qr import QrTree
from locograd._ops.linalg.stacks import adjoint, columns, eye, product, total
from locograd._ops.linalg.svd import pinv
from locograd._ops.math.elementwise import add, negative, subtract
from locograd._ops.movement.slicing import concatenate


def tall_least_squares(a: Node, b: Node, rcond: float) -> tuple[Node, Node]:
    """The shortest solution, and a square matrix with the singular values of `a`. Both have the same stack."""
    size, width = a.shape[-1], a.shape[-1] + b.shape[-1]
    top = QrTree(concatenate([detach(a), detach(b)], a.ndim - 1, (width,)), size, with_q=False).r
    r, c = columns(top, 0, size), columns(top, size, width)
    inverse = pinv(r, rcond)
    x = matmul(inverse, c)
    x = add(x, matmul(inverse, subtract(c, matmul(r, x))))  # an explicit inverse alone leaves a larger residual
    known = [x, matmul(inverse, adjoint(inverse)), subtract(eye(size), matmul(inverse, r))]
    return with_rule("lstsq", _rule, known, a, b)[0], r


def _rule(in_x: Node | None, in_inverse: Node | None, in_null: Node | None, *known: Node) -> tuple[Node, Node | None]:
    """For the solution, the inverse Gram matrix and the projector on the null space, which need only each other."""
    x, inverse, null, a, b = known
    by_residual = in_b = None
    factors = []  # of `a`
    if in_x:
        z = matmul(inverse, in_x)
        in_b = matmul(a, z)
        by_residual = subtract(matmul(subtract(b, matmul(a, x)), adjoint(z)), matmul(in_b, adjoint(x)))
        factors.append(product(inverse, x, adjoint(matmul(null, in_x))))
    if in_inverse:  # the term with `null` on the left is annulled by `a`
        left = matmul(inverse, add(in_inverse, adjoint(in_inverse)))
        factors.append(subtract(product(inverse, left, null), matmul(left, inverse)))
    if in_null:
        factors.append(negative(product(inverse, add(in_null, adjoint(in_null)), null)))
    return total(by_residual, matmul(a, total(*factors))), in_b
