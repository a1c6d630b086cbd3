"""How a quantile of the gamma distribution moves with its shape, by integrals whose derivatives are such integrals."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import FLOAT64
from locograd._graph import Node, Op, Signature, Spec, apply
from locograd._ops.math.elementwise import add, broadcast_axes, mul_no_nan, multiply, subtract
from locograd._ops.math.special import special

_NODES = 72
_FIRST_NODE = -3.5  # its weight is below rounding
_DEPTH = 60  # the integrand ends where its exponent has fallen by this much


@dataclass(frozen=True)
class GammaTail(Op):
    """The integral of ``s**k * w**m * exp(a * s - w)``, where ``w = exp(y) * expm1(s)``, of `a` and `y` in float64.

    It runs from zero to plus or to minus infinity, whichever is away from the integrand's peak. With no factors, it
    is the gamma distribution's mass beyond ``exp(y)`` on that side, over the density of the logarithm at `y`.
    """

    k: int
    m: int
    elementwise = real_only = True
    poles = (0, 1)

    def signature(self, a: Spec, y: Spec) -> Signature:
        shape, labels = broadcast_axes(self.name, [a.shape, y.shape])
        return Signature(labels, tuple(range(len(shape))), shape, FLOAT64)

    def forward(self, xp: Namespace, a: Array, y: Array) -> Array:
        """The trapezoidal rule in `t`, with ``s = scale * exp(t - exp(-t))``, converges exponentially."""
        z = xp.exp(y)
        is_right, scale = z > a + 1, 1 / (abs(z - a) + xp.sqrt(z) + 1)
        end = xp.where(is_right, xp.sqrt(2 * _DEPTH / z), xp.sqrt(2 * _DEPTH / a) + _DEPTH / a)
        step, scale = (xp.log(end / scale) - _FIRST_NODE) / _NODES, xp.where(is_right, scale, -scale)
        total = xp.zeros(np.broadcast_shapes(a.shape, y.shape), FLOAT64)
        for node in range(_NODES + 1):
            t = _FIRST_NODE + node * step
            bend = xp.exp(-t)
            s = scale * xp.exp(t - bend)
            w = z * xp.expm1(s)
            total += s ** (self.k + 1) * w**self.m * xp.exp(a * s - w) * (1 + bend)
        return total * step

    def backward(self, grad: Node, out: Node, a: Node, y: Node) -> tuple[Node, Node]:
        in_a, higher = apply(GammaTail(self.k + 1, self.m), a, y), apply(GammaTail(self.k, self.m + 1), a, y)
        return mul_no_nan(grad, in_a), mul_no_nan(grad, subtract(multiply(out, self.m), higher))


def log_quantile_slope(a: Node, y: Node) -> Node:
    """The derivative of `y` in `a`, where ``exp(y)`` is a fixed quantile of the gamma distribution of shape `a`."""
    mass, moment = (apply(GammaTail(k, 0), a, y) for k in (0, 1))
    return add(multiply(subtract(y, special("polygamma", a)), mass), moment)
