"""Message passing: gathers of rows, an elementwise formula of them, and a sum, as one op that stores no message.

Only plans have these ops (`_plan/rewrite/messages.py`), so they have no gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._graph import KERNEL_NUMBERS, Axis, Op, Place, Signature, Spec
from locograd._ops.indexing.gather import Take
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.reductions.reduce import sum_axes
from locograd._ops.summation import batches, row_totals


class Message(NamedTuple):
    """An array with a row for each edge, given as a formula of an op's inputs: `indices` vectors, then the operands.

    An operand whose `lookups` entry is the number of an index vector is a table, of which each edge takes a row, as
    in `Take`. The others broadcast against the messages. The formula's values are numbered: the operands, and then its
    own results. The last is the message.
    """

    indices: int
    lookups: tuple[int | None, ...]
    formula: tuple[tuple[Elementwise, tuple[int, ...]], ...]
    row: Shape
    dtype: DType

    def is_per_edge(self, shape: Shape) -> bool:
        """Of an operand that is not a table."""
        return len(shape) > len(self.row) and shape[0] > 1

    def axes(self, inputs: Sequence[Spec]) -> tuple[tuple[Axis, ...], ...]:
        """Only the edges may be chunked."""
        operands = (
            (0, *[None] * len(self.row)) if lookup is None and self.is_per_edge(x.shape) else (None,) * x.ndim
            for x, lookup in zip(inputs[self.indices :], self.lookups, strict=True)
        )
        return (*[(0,)] * self.indices, *operands)

    def at(self, xp: Namespace, inputs: Sequence[Array], edges: Array) -> Array:
        """The messages of some `edges`, which are a slice or an array."""
        indices, values = [vector[edges] for vector in inputs[: self.indices]], []
        for x, lookup in zip(inputs[self.indices :], self.lookups, strict=True):
            if lookup is None:
                values.append(x[edges] if self.is_per_edge(x.shape) else x)
            else:
                taken, table = (tuple((0, n) for n in (len(each), *self.row)) for each in (indices[0], x))
                values.append(xp.run(Take(0).forward, [Place(taken, (table, taken[:1])), x, indices[lookup]]))
        for op, operands in self.formula:
            values.append(xp.run(op.forward, [values[i] for i in operands]))
        return values[-1]


@dataclass(frozen=True)
class _MessageOp(Op):
    message: Message
    fixed_chunks = handwritten = always_compiled = waits = True
    kernel_dtypes = KERNEL_NUMBERS

    def kernel_takes(self, operands: Sequence[DType]) -> bool:
        return self.message.dtype in self.kernel_dtypes


@dataclass(frozen=True)
class ScatterMessages(_MessageOp):
    """The sum, or the maximum, of the messages that the first index vector sends to each of `rows` rows."""

    rows: int
    combine: str = "add"

    def signature(self, *inputs: Spec) -> Signature:
        shape = (self.rows, *self.message.row)
        return Signature(self.message.axes(inputs), (None,) * len(shape), shape, self.message.dtype, self.combine)

    def forward(self, xp: Namespace, *inputs: Array) -> Array:
        message, targets = self.message, inputs[0]
        kept, shape = xp.flatnonzero((targets >= 0) & (targets < self.rows)), (self.rows, prod(message.row))
        totals = row_totals(
            xp, shape, message.dtype, targets[kept], lambda some: message.at(xp, inputs, kept[some]), self.combine
        )
        return totals.reshape(self.rows, *message.row)


@dataclass(frozen=True)
class SumMessages(_MessageOp):
    """Each message summed along its last axis, as for the product of two nodes' features, or a weight's gradient."""

    def signature(self, *inputs: Spec) -> Signature:
        row = self.message.row
        shape = (inputs[0].shape[0], *row[:-1], 1)
        return Signature(self.message.axes(inputs), (0, *[None] * len(row)), shape, self.message.dtype)

    def forward(self, xp: Namespace, *inputs: Array) -> Array:
        message = self.message
        result = xp.empty((len(inputs[0]), *message.row[:-1], 1), message.dtype)
        for some in batches(len(result), prod(message.row)):
            result[some] = sum_axes(xp, message.at(xp, inputs, some), (len(message.row),))
        return result
