"""Products held as a mantissa and an exponent, so that no partial result overflows or underflows.

With plain floats, whether ``0 * 1e200 * 1e200`` is 0 or NaN would depend on the chunks.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64, INT64, DType
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._ops.math.elementwise import broadcast_axes, cast, divide, mul_no_nan
from locograd._ops.movement.shape import reshape
from locograd._ops.movement.slicing import slice_axis

_GROUP = 512  # mantissas are at least a half, so the product of this many is a normal number
_BEYOND = 4096  # an exponent that makes any float infinite


def times_power_of_two(xp: Namespace, x: Array, exponent: Array) -> Array:
    return xp.ldexp(x, xp.clip(exponent, -_BEYOND, _BEYOND).astype("int32"))


class Scaled(NamedTuple):
    """``mantissa * 2 ** exponent``, as two float64 arrays. Between ops they are packed side by side on a last axis."""

    mantissa: Array
    exponent: Array

    @staticmethod
    def of(xp: Namespace, x: Array, exponent: Array = 0.0) -> "Scaled":
        mantissa, carry = xp.frexp(x.astype(FLOAT64, copy=False))
        return Scaled(mantissa, carry.astype(FLOAT64) + exponent)

    @staticmethod
    def unpacked(packed: Array) -> "Scaled":
        return Scaled(packed[..., 0], packed[..., 1])

    def packed(self, xp: Namespace) -> Array:
        return xp.stack([self.mantissa, self.exponent], -1)

    def rounded(self, xp: Namespace, dtype: DType) -> Array:
        return times_power_of_two(xp, *self).astype(dtype, copy=False)

    def at(self, rows: slice) -> "Scaled":
        return Scaled(self.mantissa[rows], self.exponent[rows])

    def times(self, xp: Namespace, other: "Scaled") -> "Scaled":
        return Scaled.of(xp, self.mantissa * other.mantissa, self.exponent + other.exponent)

    def plus_product(self, xp: Namespace, state: "Scaled", factor: "Scaled") -> "Scaled":
        """``self + state * factor``. States are gradients, so the product is zero if either side is."""
        vanishes = (state.mantissa == 0) | (factor.mantissa == 0)
        term = xp.where(vanishes, 0, state.mantissa * factor.mantissa)
        size = xp.where(vanishes, self.exponent, state.exponent + factor.exponent)
        top = xp.where(self.mantissa == 0, size, xp.maximum(self.exponent, size))
        own = times_power_of_two(xp, self.mantissa, self.exponent - top)
        return Scaled.of(xp, own + times_power_of_two(xp, term, size - top), top)


def scaled_product(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Scaled:
    """The product along `axes`, which are kept with length one."""
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    terms, exponents = xp.frexp(x.transpose([*axes, *kept]).reshape(prod(x.shape[i] for i in axes), prod(shape)))
    exponent = exponents.sum(0, "int64")
    while len(terms) > _GROUP:
        whole = len(terms) // _GROUP
        groups = terms[: whole * _GROUP].reshape(whole, _GROUP, prod(shape)).prod(1, FLOAT64)
        terms, exponents = xp.frexp(xp.concatenate([groups, terms[whole * _GROUP :].prod(0, FLOAT64, keepdims=True)]))
        exponent = exponent + exponents.sum(0, "int64")
    return Scaled.of(xp, terms.prod(0, FLOAT64).reshape(shape), exponent.reshape(shape))


@dataclass(frozen=True)
class ScaledProduct(Op):
    """The packed product along `axes`. Only the mantissa has a gradient, and only if no factor is zero or infinite."""

    axes: tuple[int, ...]
    name = "prod"
    real_only = True

    def signature(self, x: Spec) -> Signature:
        output = (*(None if axis in self.axes else axis for axis in range(x.ndim)), None)
        shape = (*(1 if axis in self.axes else length for axis, length in enumerate(x.shape)), 2)
        return Signature((tuple(range(x.ndim)),), output, shape, FLOAT64, "multiply_scaled")

    def forward(self, xp: Namespace, x: Array) -> Array:
        return scaled_product(xp, x, self.axes).packed(xp)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (mul_no_nan(_part(grad, 0), divide(_part(out, 0), x)),)


@dataclass(frozen=True)
class Ldexp(Op):
    """``x * 2 ** exponent``, where that power alone may be beyond the floats."""

    def signature(self, x: Spec, exponent: Spec) -> Signature:
        shape, labels = broadcast_axes(self.name, [x.shape, exponent.shape])
        return Signature(labels, tuple(range(len(shape))), shape, x.dtype)

    def forward(self, xp: Namespace, x: Array, exponent: Array) -> Array:
        return times_power_of_two(xp, x, exponent)

    def backward(self, grad: Node, out: Node, x: Node, exponent: Node) -> tuple[Node, None]:
        return ldexp(grad, exponent), None


def _part(packed: Node, position: int) -> Node:
    return reshape(slice_axis(packed, packed.ndim - 1, range(position, position + 1)), packed.shape[:-1])


def ldexp(x: Node, exponent: Node) -> Node:
    return apply(Ldexp(), x, exponent)


def split_product(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The mantissa and the exponent of the product along `axes`."""
    packed = apply(ScaledProduct(axes), x)
    return _part(packed, 0), cast(_part(packed, 1), INT64)
