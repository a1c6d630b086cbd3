"""Max pooling in two ops: an argmax over each window, then a linear op that takes those values, with its adjoint."""

from dataclasses import dataclass
from math import prod

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import accumulator
from locograd._graph import KERNEL_FLOATS, Axis, Node, Op, Place, Signature, Spec, apply
from locograd._ops.nn.sliding import Sliding
from locograd._ops.summation import total_dtype

MOST_TAPS = 27  # positions in a window for which there is a kernel, since it unrolls them


@dataclass(frozen=True)
class _Pooling(Op):
    sliding: Sliding
    positional = handwritten = True
    kernel_dtypes = KERNEL_FLOATS

    @property
    def _labels(self) -> tuple[str, ...]:
        return ("batch", "channel", *self.sliding.labels)

    def _windows(self, inverse: bool = False) -> tuple[Axis, ...]:
        return (*self._labels[:2], *self.sliding.windows(inverse))

    def _number(self, tap: Shape) -> int:
        return int(np.ravel_multi_index(tap, self.sliding.kernel))


@dataclass(frozen=True)
class PoolWinners(_Pooling):
    """The position in each window of its first maximum, or of its last NaN, as in PyTorch."""

    ceil_mode: bool
    real_only = True

    def signature(self, x: Spec) -> Signature:
        shape = (*x.shape[:2], *self.sliding.output_size("max_pool", x.shape, self.ceil_mode))
        return Signature((self._windows(),), self._labels, shape, self.dtype)

    @property
    def dtype(self) -> np.dtype[np.signedinteger]:
        return np.dtype("int8" if prod(self.sliding.kernel) < 128 else "int32")

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        best, winners = xp.zeros(place.shape, x.dtype), xp.full(place.shape, -1, self.dtype)
        for tap, seen, seeing in self.sliding.between(place.inputs[0], place.output).taps(x.shape, best.shape):
            wins = (x[seen] > best[seeing]) | (x[seen] != x[seen]) | (winners[seeing] < 0)
            xp.copyto(best[seeing], x[seen], where=wins)
            xp.copyto(winners[seeing], self._number(tap), where=wins)
        return winners


@dataclass(frozen=True)
class PoolTake(_Pooling):
    def signature(self, x: Spec, winners: Spec) -> Signature:
        return Signature((self._windows(), self._labels), self._labels, winners.shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array, winners: Array) -> Array:
        result = xp.zeros(place.shape, x.dtype)
        for tap, seen, seeing in self.sliding.between(*place.inputs).taps(x.shape, result.shape):
            xp.copyto(result[seeing], x[seen], where=winners[seeing] == self._number(tap))
        return result

    def backward(self, grad: Node, out: Node, x: Node, winners: Node) -> tuple[Node, None]:
        return apply(PoolSpread(self.sliding, x.shape[2:]), grad, winners), None


@dataclass(frozen=True)
class PoolSpread(_Pooling):
    """The adjoint of `PoolTake`: images of `size`, with each value added at its window's maximum."""

    size: Shape

    def signature(self, values: Spec, winners: Spec) -> Signature:
        axes = self._windows(inverse=True)
        return Signature((axes, axes), self._labels, (*values.shape[:2], *self.size), values.dtype)

    def forward(self, xp: Namespace, place: Place, values: Array, winners: Array) -> Array:
        x = xp.zeros(place.shape, total_dtype(accumulator(values.dtype), prod(self.sliding.kernel)))
        for tap, seen, seeing in self.sliding.between(place.output, place.inputs[0]).taps(x.shape, values.shape):
            x[seen] += xp.where(winners[seeing] == self._number(tap), values[seeing], 0).astype(x.dtype)
        return x.astype(values.dtype, copy=False)

    def backward(self, grad: Node, out: Node, values: Node, winners: Node) -> tuple[Node, None]:
        return apply(PoolTake(self.sliding), grad, winners), None


def max_pool(x: Node, sliding: Sliding, ceil_mode: bool) -> Node:
    return apply(PoolTake(sliding), x, apply(PoolWinners(sliding, ceil_mode), x))
