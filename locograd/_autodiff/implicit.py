"""The graph of `lg.fixed_point`. Its gradient is another fixed point, so it has derivatives of every order."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold
from typing import ClassVar

from locograd._autodiff.call import Pullback
from locograd._autodiff.custom import seeds_for, with_loops_noted
from locograd._autodiff.deferred import apply_bundle, defer
from locograd._autodiff.loop import Loop, While
from locograd._base.dtypes import FLOAT64, INT64
from locograd._graph import Node, Spec, apply, keeping_origin
from locograd._graph.bundle import Bundle, Leading, Member
from locograd._ops.check import assert_where
from locograd._ops.layout import detach, layout_like
from locograd._ops.math.elementwise import add, call, cast, multiply, subtract, where
from locograd._ops.movement.shape import fill_with, reshape
from locograd._ops.reductions.reduce import reduce
from locograd._ops.sources import literal


@dataclass(frozen=True)
class Solver:
    """Iterates ``x = step(*x, *captured)`` until no element changes by more than ``tol * (floor + max(abs(x)))``.

    Each position along the first `batch_axes` axes is a problem of its own. A call builds one iteration, for `While`.
    """

    step: Callable[..., Sequence[Node]]
    count: int
    tol: float
    maxiter: int
    step_bytes: int
    may_unroll: bool
    floor: float = 1.0
    batch_axes: int = 0
    shown_as: ClassVar[str] = "fixed_point"

    def __call__(self, number: Node, *inputs: Node) -> list[Node]:
        old, excess, captured = inputs[: self.count], inputs[self.count], inputs[self.count + 1 :]
        new, active = self.step(*old, *captured), call("greater", excess, 0)
        change = self._largest([subtract(a, b) for a, b in zip(new, old, strict=True)], excess)
        left = subtract(change, multiply(add(self._largest(new, excess), self.floor), self.tol))
        pairs = zip([*new, left], [*old, excess], strict=True)
        return [*(where(for_elements(active, a), a, b) for a, b in pairs), active]

    def _largest(self, values: Sequence[Node], like: Node) -> Node:
        peaks = (reduce("maximum", call("absolute", x), tuple(range(like.ndim, x.ndim))) for x in values if x.spec.size)
        flat = (cast(reshape(peak, like.shape), FLOAT64) for peak in peaks)
        return fold(lambda a, b: call("maximum", a, b), flat, fill_with(0, like.spec))

    def solve(self, start: Sequence[Node], captured: Sequence[Node]) -> list[Node]:
        """The fixed point, with its gradient in `captured`. It is NaN if an iterate was not finite."""
        with keeping_origin(track=False):
            solution = self._search(start, captured)
        op = FixedPoint(Leading(self.count, self.shown_as), self)
        return apply_bundle(op, [*map(detach, solution), *captured], [node.spec for node in solution])

    def _search(self, start: Sequence[Node], captured: Sequence[Node]) -> list[Node]:
        first, axes = start[0], self.batch_axes
        unsettled = fill_with(1, Spec.of(first.shape[:axes], FLOAT64, first.spec.chunks[:axes]))
        *found, excess = self._loop([*start, unsettled], captured)
        complaint = (
            f"fixed_point{'' if self.floor else ': its gradient'} did not converge to tol={self.tol:g} in "
            f"{self.maxiter} iterations; raise maxiter or tol, or damp the function so that it contracts"
        )
        excess = assert_where(excess, call("logical_not", call("greater", excess, 0)), complaint)
        return [layout_like(where(for_elements(call("isnan", excess), x), math.nan, x), x.spec) for x in found]

    def _loop(self, state: Sequence[Node], captured: Sequence[Node]) -> list[Node]:
        specs = tuple(node.spec for node in state)
        loop = While(Loop(self, self.maxiter, specs, 0, self.step_bytes), is_bounded=True, may_unroll=self.may_unroll)
        return defer(loop, [literal(0, INT64), *state, *captured], specs)


def for_elements(flags: Node, x: Node) -> Node:
    return reshape(flags, flags.shape + (1,) * (x.ndim - flags.ndim))


@dataclass(frozen=True)
class _Adjoint:
    """``u -> seed + u @ J``, where `J` is the Jacobian of `step` at the solution."""

    step: Callable[..., Sequence[Node]]
    count: int

    def __call__(self, *inputs: Node) -> list[Node]:
        n, own = self.count, tuple(range(self.count))
        pulled = Pullback(self.step, own, own)(*inputs[2 * n :], *inputs[:n])
        return [add(seed, part) for seed, part in zip(inputs[n : 2 * n], pulled, strict=True)]


@dataclass(frozen=True)
class FixedPoint(Bundle):
    """Its inputs are the solution, detached, and what the step captured. The implicit function theorem is its rule."""

    solver: Solver
    is_users = True  # the client must see the loop in its rule

    @property
    def results(self) -> int:
        return self.solver.count

    def backward(self, grads: Mapping[Member, Node], out: Node, *inputs: Node) -> list[Node | None]:
        solver, count = self.solver, self.results
        solution = [apply(Member(i, node.spec), out) for i, node in enumerate(inputs[:count])]
        seeds = [layout_like(seed, x.spec) for seed, x in zip(seeds_for(grads, solution), solution, strict=True)]
        at = [*solution, *inputs[count:]]
        # The adjoint is linear in the seeds, however small they are, so its tolerance is only relative.
        adjoint = replace(solver, step=_Adjoint(solver.step, count), floor=0.0).solve(seeds, [*seeds, *at])
        wanted = tuple(i for i in range(count, len(inputs)) if inputs[i].tracked)
        parts = with_loops_noted(Pullback(solver.step, tuple(range(count)), wanted), [*at, *adjoint])
        by_position = dict(zip(wanted, parts, strict=True))
        return [by_position.get(i) for i in range(len(inputs))]
