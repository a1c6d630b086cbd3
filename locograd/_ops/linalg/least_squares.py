"""Least squares for a tall matrix, by a tree of QR factorisations of blocks of its rows (TSQR)."""

from dataclasses import dataclass
from typing import Literal

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.layout import Alias, detach
from locograd._ops.linalg.contract import matmul
from locograd._ops.linalg.dense import Pinv, eye, product
from locograd._ops.math.elementwise import add, negative, subtract
from locograd._ops.movement.shape import broadcast, reshape, swap_last
from locograd._ops.movement.slicing import concatenate, slice_axis

_LEAST_SHRINKING = 4  # each level of the tree leaves at most one row in this many
_MERGED_BYTES = 8 << 20  # of the triangles that one factorisation merges

Part = Literal["solution", "inverse_gram", "null_projector"]


@dataclass(frozen=True)
class BlockQr(Op):
    """The first `kept` rows of R from the QR factorisation of each block of `height` rows. Blocks get a new axis."""

    height: int
    kept: int
    positional = factorises = True

    def signature(self, x: Spec) -> Signature:
        stack = tuple(range(x.ndim - 2))
        shape = (*x.shape[:-2], -(-x.shape[-2] // self.height), self.kept, x.shape[-1])
        rows = Window("blocks", step=self.height, extent=self.height)
        return Signature(((*stack, rows, None),), (*stack, "blocks", None, None), shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        result = xp.zeros(place.shape, x.dtype)
        for i, number in enumerate(range(*place.output[-3])):
            start = number * self.height - place.inputs[0][-2][0]
            block = x[..., start : start + self.height, :]
            if x.shape[-1] <= 2 * self.kept:
                top = xp.linalg.qr(block, "r")[..., : self.kept, :]
            else:  # many right-hand sides: multiplying them costs less than factorising them too
                q, r = xp.linalg.qr(block[..., : self.kept])
                top = xp.concatenate([r, q.swapaxes(-1, -2) @ block[..., self.kept :]], -1)
            result[..., i, : top.shape[-2], :] = top
        return result


@dataclass(frozen=True)
class Fitted(Alias):
    """Gives one `part` of the least-squares fit of ``a @ x = b``, already computed, its gradient in `a` and `b`.

    The factorisation has no gradient of its own: the three parts' gradients need only each other, to any order. Its
    inputs are the value, all three parts, `a` and `b`; plans drop all but the first.
    """

    part: Part

    def signature(self, x: Spec, *others: Spec) -> Signature:
        return Signature.for_spec(x, tuple(range(x.ndim)), *((None,) * other.ndim for other in others))

    def backward(self, grad: Node, out: Node, *inputs: Node) -> tuple[Node | None, ...]:  # type: ignore[override]
        _, *known, a, b = inputs
        x, inverse, null = _attach_gradients(known, a, b)
        in_b = None
        if self.part == "solution":
            z = matmul(inverse, grad)
            in_b = matmul(a, z)
            in_a = subtract(matmul(subtract(b, matmul(a, x)), swap_last(z)), matmul(in_b, swap_last(x)))
            in_a = add(in_a, product(a, matmul(inverse, x), swap_last(matmul(null, grad))))
        else:
            both = add(grad, swap_last(grad))
            across = product(inverse, both, null)
            if self.part == "null_projector":
                in_a = matmul(a, negative(across))
            else:  # the term with `null` on the left is annulled by `a`
                in_a = matmul(a, subtract(matmul(inverse, across), product(inverse, both, inverse)))
        return None, None, None, None, in_a, in_b


def _attach_gradients(known: list[Node], a: Node, b: Node) -> list[Node]:
    parts: tuple[Part, ...] = ("solution", "inverse_gram", "null_projector")
    return [apply(Fitted(part), value, *known, a, b) for part, value in zip(parts, known, strict=True)]


def tall_least_squares(a: Node, b: Node, rcond: float) -> tuple[Node, Node]:
    """The shortest solution, and a square matrix with the singular values of `a`. Both have the same stack."""
    size = a.shape[-1]
    top = _triangle(concatenate([detach(a), detach(b)], a.ndim - 1, (size + b.shape[-1],)), size)
    r, c = (slice_axis(top, top.ndim - 1, span) for span in (range(size), range(size, top.shape[-1])))
    inverse = apply(Pinv(rcond), r)
    x = matmul(inverse, c)
    x = add(x, matmul(inverse, subtract(c, matmul(r, x))))  # an explicit inverse alone leaves a larger residual
    known = [x, matmul(inverse, swap_last(inverse)), subtract(eye(size), matmul(inverse, r))]
    return _attach_gradients(known, a, b)[0], r


def _triangle(x: Node, kept: int) -> Node:
    stack, width = x.shape[:-2], x.shape[-1]
    if not x.spec.size or not kept:
        return broadcast(slice_axis(x, x.ndim - 2, range(kept)), (*stack, kept, width))
    chunk = max(x.spec.chunks[-2])
    height = chunk * -(-_LEAST_SHRINKING * kept // chunk)
    while True:
        blocks = apply(BlockQr(height, kept), x)
        x = reshape(blocks, (*stack, blocks.shape[-3] * kept, width))
        if blocks.shape[-3] == 1:
            return x
        height = kept * max(_LEAST_SHRINKING, _MERGED_BYTES // (kept * width * x.dtype.itemsize))
