"""The graph of `lg.linalg.cg`. Its gradient solves the transposed system, by the rule of `FixedPoint`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from locograd._autodiff.implicit import Solver, for_elements
from locograd._base.dtypes import real_dtype
from locograd._graph import Node, Spec
from locograd._ops.check import assert_where
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import add, call, conj, divide, multiply, real, subtract, where
from locograd._ops.movement.shape import fill_with, reshape
from locograd._ops.reductions.reduce import reduce


@dataclass(frozen=True)
class ConjugateGradients(Solver):
    """Finds where the residual ``step(x, b, *captured)``, which is ``b - A @ x``, is within `tol` of zero."""

    shown_as = "cg"

    def __call__(self, number: Node, *inputs: Node) -> list[Node]:
        x, residual, direction, square, limit, b, *captured = inputs
        active = call("greater", square, limit)
        # Without `b` the product is exact, where a difference of two residuals would cancel.
        (change,) = self.step(direction, fill_with(0, b.spec), *captured)
        length = for_elements(_ratio(square, self._dot(direction, change)), x)
        new_residual = subtract(residual, multiply(length, change))
        new_square = self._dot(new_residual, new_residual)
        new_direction = add(new_residual, multiply(for_elements(_ratio(new_square, square), x), direction))
        new = [subtract(x, multiply(length, direction)), new_residual, new_direction, new_square]
        return [*(where(for_elements(active, a), a, old) for a, old in zip(new, inputs, strict=False)), active]

    def _reduced(self, combine: str, x: Node) -> Node:
        return reshape(reduce(combine, x, tuple(range(self.batch_axes, x.ndim))), x.shape[: self.batch_axes])

    def _dot(self, x: Node, y: Node) -> Node:
        return self._reduced("add", real(multiply(conj(x), y)))

    def _search(self, start: Sequence[Node], captured: Sequence[Node]) -> list[Node]:
        spec, axes = start[0].spec, self.batch_axes
        b = layout_like(add(zero := fill_with(0, spec), captured[0]), spec)
        # Squares of a very large or small `b`, as a gradient may be, would leave the range of floats.
        peak = self._reduced("maximum", call("absolute", b))
        scale = for_elements(where(call("equal", peak, 0), 1, peak), b)
        residual = layout_like(divide(b, scale), spec)
        square = self._dot(residual, residual)
        square = layout_like(square, Spec.of(square.shape, real_dtype(spec.dtype), spec.chunks[:axes]))
        limit = multiply(square, self.tol**2)
        x, _, _, square = self._loop([zero, residual, residual, square], [limit, *captured])
        complaint = (
            f"cg{'' if self.floor else ': its gradient'} did not converge to tol={self.tol:g} in {self.maxiter} "
            "iterations; raise maxiter or tol, and check that matvec is linear, Hermitian and positive definite"
        )
        square = assert_where(square, call("logical_not", call("greater", square, limit)), complaint)
        return [layout_like(where(for_elements(call("isnan", square), x), math.nan, multiply(x, scale)), spec)]


def _ratio(x: Node, y: Node) -> Node:
    """Zero where `y` is, so that a singular matrix is reported as not converging."""
    return where(is_zero := call("equal", y, 0), 0, divide(x, where(is_zero, 1, y)))
