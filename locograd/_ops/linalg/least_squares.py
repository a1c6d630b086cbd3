"""Least squares for a tall matrix, from the triangle of its TSQR."""

from locograd._graph import Node
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.implied import with_rule
from locograd._ops.linalg.qr import QrTree
from locograd._ops.linalg.stacks import adjoint, as_row, columns, product, total
from locograd._ops.linalg.svd import inverse_values, svd
from locograd._ops.math.elementwise import add, call, multiply, negative, subtract, where
from locograd._ops.movement.slicing import concatenate


def tall_least_squares(a: Node, b: Node, rcond: float) -> tuple[Node, Node]:
    """The shortest solution, and a square matrix with the singular values of `a`. Both have the same stack."""
    size, width = a.shape[-1], a.shape[-1] + b.shape[-1]
    top = QrTree(concatenate([detach(a), detach(b)], a.ndim - 1, (width,)), size, with_q=False).r
    r, c = columns(top, 0, size), columns(top, size, width)
    u, s, v = svd(r)
    inverted = inverse_values(as_row(s), rcond)
    root, dropped = multiply(v, inverted), where(call("equal", inverted, 0), v, 0)
    x = matmul(root, matmul(adjoint(u), c))
    x = add(x, matmul(root, matmul(adjoint(u), subtract(c, matmul(r, x)))))  # one step leaves a larger residual
    return with_rule("lstsq", _rule, [x, root, matmul(dropped, adjoint(dropped))], a, b)[0], r


def _rule(in_x: Node | None, in_root: Node | None, in_null: Node | None, *known: Node) -> tuple[Node, Node | None]:
    """For the solution, a root of the inverse Gram matrix, and the projector on the null space.

    The root is any matrix whose product with its adjoint is that inverse. Forming the product would square the
    condition number. Nothing depends on which root it is, so it may be taken to change in the simplest way.
    """
    x, root, null, a, b = known

    def over_gram(y: Node) -> Node:
        return matmul(root, matmul(adjoint(root), y))

    by_residual = in_b = None
    factors = []  # of `a`, which annuls the terms that would have `null` on the left
    if in_x:
        z = over_gram(in_x)
        in_b = matmul(a, z)
        by_residual = subtract(matmul(subtract(b, matmul(a, x)), adjoint(z)), matmul(in_b, adjoint(x)))
        factors.append(matmul(over_gram(x), adjoint(matmul(null, in_x))))
    if in_root:
        half = product(root, matmul(adjoint(root), in_root), adjoint(root))
        factors.append(multiply(add(half, adjoint(half)), -0.5))
        factors.append(matmul(over_gram(root), adjoint(matmul(null, in_root))))
    if in_null:
        factors.append(negative(over_gram(matmul(add(in_null, adjoint(in_null)), null))))
    return total(by_residual, matmul(a, total(*factors))), in_b
