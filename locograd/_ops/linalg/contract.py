"""The einsum of two arrays. matmul, dot, tensordot and their gradients are all this one op."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT32, DType, accumulator, bfloat16
from locograd._base.errors import ShapeError
from locograd._graph import KERNEL_FLOATS, Node, Op, Signature, Spec, apply
from locograd._ops.layout import rechunk_axis
from locograd._ops.linalg.matrices import NEITHER, Gradients, matrix_product
from locograd._ops.math.elementwise import broadcast_axes, cast, promoted
from locograd._ops.movement.shape import without_axes

Labels = tuple[int, ...]


class MatmulLayout(NamedTuple):
    """The transposes that turn a contraction into a batched matrix product, and that product into the output."""

    swap: bool
    left_axes: tuple[int, ...]
    right_axes: tuple[int, ...]
    batch: int
    summed: int
    output_axes: tuple[int, ...]
    gradients: Gradients


@dataclass(frozen=True)
class Contract(Op):
    """einsum of two operands. Each label is in at least two of the three lists; `gradients` is as in `matrices`."""

    left: Labels
    right: Labels
    output: Labels
    gradients: Gradients = NEITHER
    reduces = calls_blas = handwritten = True
    kernel_dtypes = KERNEL_FLOATS

    def signature(self, a: Spec, b: Spec) -> Signature:
        lengths = dict(zip(self.left, a.shape, strict=True))
        for label, length in zip(self.right, b.shape, strict=True):
            if lengths.setdefault(label, length) != length:
                raise ShapeError(f"contract: shapes {a.shape} and {b.shape} disagree: {lengths[label]} != {length}")
        shape = tuple(lengths[label] for label in self.output)
        return Signature((self.left, self.right), self.output, shape, a.dtype, "add")

    @cached_property
    def layout(self) -> MatmulLayout:
        free = [label for label in self.output if (label in self.left) != (label in self.right)]
        # The operand that gives the first free axis goes left, so the product needs no transposing.
        swap = bool(free) and free[0] in self.right
        left, right = (self.right, self.left) if swap else (self.left, self.right)
        batch = [label for label in self.output if label not in free]
        rows = [label for label in free if label in left]
        columns = [label for label in free if label in right]
        summed = [label for label in left if label not in self.output]
        return MatmulLayout(
            swap,
            tuple(map(left.index, batch + rows + summed)),
            tuple(map(right.index, batch + summed + columns)),
            len(batch),
            len(summed),
            tuple(map((batch + rows + columns).index, self.output)),
            self.gradients[::-1] if swap else self.gradients,
        )

    def forward(self, xp: Namespace, a: Array, b: Array) -> Array:
        return self.by_matrices(matrix_product, xp, a, b)

    def by_matrices(self, multiply: Callable[..., Array], xp: Namespace, a: Array, b: Array) -> Array:
        """`multiply` takes what `matrix_product` does."""
        layout = self.layout
        if layout.swap:
            a, b = b, a
        a, b = a.transpose(layout.left_axes), b.transpose(layout.right_axes)
        batch, rows = a.shape[: layout.batch], a.shape[layout.batch : a.ndim - layout.summed]
        columns = b.shape[layout.batch + layout.summed :]
        m, k, n = prod(rows), prod(a.shape[a.ndim - layout.summed :]), prod(columns)
        product = multiply(xp, a.reshape(*batch, m, k), b.reshape(*batch, k, n), layout.gradients)
        return product.reshape(batch + rows + columns).transpose(layout.output_axes)

    def backward(self, grad: Node, out: Node, a: Node, b: Node) -> tuple[Node, Node]:
        return (
            _product_chunked_like(a, Contract(self.output, self.right, self.left, (True, self.gradients[1])), grad, b),
            _product_chunked_like(b, Contract(self.output, self.left, self.right, (True, self.gradients[0])), grad, a),
        )


@dataclass(frozen=True)
class HalfContract(Contract):
    """Of two bfloat16 operands, with sums in float32. Only the planner makes it, for CPUs."""

    dtype: DType = FLOAT32  # of the result
    kernel_dtypes = frozenset({bfloat16})

    @property
    def name(self) -> str:
        return "contract"

    @cached_property
    def wide(self) -> Contract:
        return Contract(self.left, self.right, self.output, self.gradients)

    def signature(self, a: Spec, b: Spec) -> Signature:
        return replace(super().signature(a, b), dtype=self.dtype)

    def forward(self, xp: Namespace, a: Array, b: Array) -> Array:
        return self.wide.forward(xp, a.astype(FLOAT32), b.astype(FLOAT32)).astype(self.dtype, copy=False)


def _product_chunked_like(model: Node, op: Contract, *operands: Node) -> Node:
    """Small operands take the chunks of `model`, so that the gradient of a sharded weight is never built whole."""
    chunked = []
    for operand, labels in zip(operands, (op.left, op.right), strict=True):
        for axis, label in enumerate(op.output if operand.spec.size < model.spec.size else ()):
            if label in labels and model.spec.splits(axis):
                operand = rechunk_axis(operand, labels.index(label), model.spec.chunks[axis])
        chunked.append(operand)
    return apply(op, *chunked)


def contract(a: Node, left: Labels, b: Node, right: Labels, output: Labels, gradients: Gradients = NEITHER) -> Node:
    dtype = promoted(a, b)
    wide = accumulator(dtype)
    return cast(apply(Contract(left, right, output, gradients), cast(a, wide), cast(b, wide)), dtype)


def matmul(a: Node, b: Node, gradients: Gradients = NEITHER) -> Node:
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul: shapes {a.shape} and {b.shape}: a scalar is no matrix; use * instead")
    inner = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != inner:
        raise ShapeError(f"matmul: shapes {a.shape} and {b.shape} disagree: {a.shape[-1]} != {inner}")
    try:
        batch, stacks = broadcast_axes("matmul", [a.shape[:-2], b.shape[:-2]])
    except ShapeError:
        raise ShapeError(f"matmul: the leading axes of shapes {a.shape} and {b.shape} do not broadcast") from None
    row, summed, column = range(len(batch), len(batch) + 3)
    rows, columns = (row,) * (a.ndim > 1), (column,) * (b.ndim > 1)
    # An axis that is broadcast is dropped: an operand without a label goes to every position along it.
    a, b = (
        without_axes(x, [axis for axis, label in enumerate(stack) if label is None])
        for x, stack in zip((a, b), stacks, strict=True)
    )
    left, right = (tuple(label for label in stack if isinstance(label, int)) for stack in stacks)
    output = (*range(len(batch)), *rows, *columns)
    return contract(a, (*left, *rows, summed), b, (*right, summed, *columns), output, gradients)
