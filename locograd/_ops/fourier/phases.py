"""Ops that turn each element by a root of unity that depends on its position. The roots are never stored."""

import math
from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64, INT64, complex_dtype
from locograd._graph import Node, Op, Place, Signature, Spec, apply


@dataclass(frozen=True)
class _Phase(Op):
    """Multiplies by powers of ``exp(sign * 2j * pi / n)``. The exponents are exact, since they are integers."""

    axis: int
    n: int
    sign: int
    positional = linear = True

    def signature(self, x: Spec) -> Signature:
        labels = tuple(range(x.ndim))
        return Signature((labels,), labels, x.shape, complex_dtype(x.dtype))

    def _turned(self, xp: Namespace, x: Array, exponents: Array) -> Array:
        """The first axis of `exponents` is `axis`."""
        angles = exponents.astype(FLOAT64) * (self.sign * math.tau / self.n)
        roots = xp.empty(angles.shape, complex_dtype(x.dtype))
        roots.real[...], roots.imag[...] = xp.cos(angles), xp.sin(angles)
        return x * roots.reshape(roots.shape + (1,) * (x.ndim - self.axis - roots.ndim))

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(self, grad),)


@dataclass(frozen=True)
class Twiddle(_Phase):
    """The exponent is the product of the positions along `axis` and the next."""

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        rows, columns = (xp.arange(*bounds, dtype=INT64) for bounds in place.output[self.axis : self.axis + 2])
        return self._turned(xp, x, rows[:, None] * columns)


@dataclass(frozen=True)
class Chirp(_Phase):
    """The exponent is the square of the distance from `centre` along `axis`."""

    centre: int = 0

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        # Expanded about the chunk's start, since the square itself may not fit in 64 bits.
        start, steps = place.output[self.axis][0] - self.centre, xp.arange(x.shape[self.axis], dtype=INT64)
        return self._turned(xp, x, (steps * (steps + 2 * start % self.n) + start * start % self.n) % self.n)
