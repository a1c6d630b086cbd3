"""Control flow that depends on values: `cond`, `while_loop` and `fixed_point`."""

import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import ml_dtypes

from locograd._autodiff.branches import and_taken, if_taken, in_branch
from locograd._autodiff.guards import call_user_function
from locograd._autodiff.implicit import Solver
from locograd._autodiff.jitted import Tracer
from locograd._autodiff.loop import While
from locograd._autodiff.tracing import Placeholder, trace
from locograd._base.dtypes import BOOL, INEXACT
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._graph import Node, topological
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import call, cast, promoted, where
from locograd._ops.movement.shape import reshape
from locograd._tensor.tensor import Tensor, node_of, operand_of
from locograd._transforms.control_flow import ALWAYS_HOISTED, record_loop
from locograd._transforms.pytrees import ordered_like, tree_copy, tree_leaves, tree_with_leaves

# Whether a branch is being recorded only for its shapes, so that nothing in it may be computed.
_is_dropped: ContextVar[bool] = ContextVar("in_dropped_branch", default=False)


def _truth(name: str, value: Any) -> Node:
    if value is None or (node := node_of(value)).spec.size != 1:
        raise ShapeError(f"{name}: the condition must be one value, not {value!r}; use any(), all() or lg.where")
    return cast(reshape(node, ()), BOOL)


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """Give ``true_fun(*operands)`` if `pred` is true, and otherwise ``false_fun(*operands)``.

    Both must be pure, and give the same shapes. `pred` is computed at once, and then only one branch is. Inside
    `jit`, `vmap` or a loop, where it has no value yet, both are computed; the other's NaNs reach no gradient.

    Examples
    --------
    >>> lg.vmap(lambda x: lg.cond(x > 0, lg.sqrt, lambda x: -x, x))(lg.tensor([4.0, -3.0])).tolist()
    [2.0, 3.0]
    """
    truth = _truth("cond", pred)
    behind = topological([truth], lambda node: () if node.is_known else node.inputs)
    selects = _is_dropped.get() or any(isinstance(node.op, Placeholder | Tracer) for node in behind)
    known = None if selects else bool(Tensor(truth))

    def branch(function: Callable[..., Any], side: bool) -> Any:
        own = tree_copy(operands)
        if side is known:
            return function(*own)
        is_taken = truth if side else call("logical_not", truth)
        with in_branch(is_taken), ModeScope((_is_dropped, _is_dropped.get() or not selects)):
            return function(*own)

    first, second = branch(true_fun, True), branch(false_fun, False)
    sides = tree_leaves(first), tree_leaves(ordered_like("cond", second, first))
    shapes = [[node_of(leaf).shape for leaf in side] for side in sides]
    if shapes[0] != shapes[1]:
        raise ShapeError(f"cond: one branch gives the shapes {shapes[0]}, and the other {shapes[1]}")
    pairs = [(operand_of(a), operand_of(b)) for a, b in zip(*sides, strict=True)]
    if selects:
        return tree_with_leaves(first, (Tensor(where(truth, *pair)) for pair in pairs))
    chosen = zip(sides[not known], pairs, strict=True)
    return tree_with_leaves(first, (Tensor(node_of(leaf, promoted(*pair))) for leaf, pair in chosen))


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any, *, max_steps: int | None = None
) -> Any:
    """Loop ``value = body_fun(value)`` while ``cond_fun(value)`` is true, as one node of the graph.

    The functions are recorded once, as that of `scan` is. The gradient is that of the steps that were taken.

    Parameters
    ----------
    cond_fun, body_fun : callable
    init_val : tensor, or a tuple, list or dict of them
    max_steps : int, optional
        Stop after so many steps. Inside another loop, `checkpoint` or `map_blocks` it is needed, and that many
        steps are computed.

    Examples
    --------
    >>> double = lambda x: lg.while_loop(lambda x: x < 10, lambda x: 2 * x, x)
    >>> [t.item() for t in lg.value_and_grad(double)(3.0)]
    [12.0, 4.0]
    """
    if max_steps is not None and operator.index(max_steps) < 0:
        raise ArgumentError(f"while_loop: max_steps must not be negative, but is {max_steps}")

    def step(value: Any, _: None) -> tuple[Any, Tensor]:
        # In a branch that is not taken, the loop might never end.
        active = and_taken(_truth("while_loop", cond_fun(value)))
        with in_branch(active):
            return body_fun(value), Tensor(active)

    bounded, length = max_steps is not None, 1 if max_steps is None else max_steps
    as_while = partial(While, is_bounded=bounded, may_unroll=bounded)
    return record_loop("while_loop", step, init_val, None, length, as_while=as_while)[0]


def fixed_point(f: Callable[[Any], Any], init: Any, *, tol: float = 1e-6, maxiter: int | None = None) -> Any:
    """Solve ``x = f(x)`` by iteration, with an implicit gradient in the tensors that `f` closes over.

    The gradient is found by a second iteration at the solution, so it keeps no steps. Either raises if it does not
    converge, and gives NaN if it meets values that are not finite.

    Parameters
    ----------
    f : callable
        A pure function that contracts near the solution.
    init : tensor, or a tuple, list or dict of them
        The first guess, in floats. It gets no gradient.
    tol : float
        Stop when no element changes by more than ``tol * (1 + abs(x).max())``, or than rounding allows.
    maxiter : int, optional
        By default 1000. Inside another loop, `checkpoint` or `map_blocks` it is needed, and that many iterations
        are computed.

    Examples
    --------
    >>> root = lambda a: lg.fixed_point(lambda x: (x + a / x) / 2, 1.0)
    >>> [round(t.item(), 6) for t in lg.value_and_grad(root)(4.0)]
    [2.0, 0.25]
    """
    limit = 1000 if maxiter is None else operator.index(maxiter)
    if not tol >= 0 or limit < 1:
        raise ArgumentError(f"fixed_point needs tol >= 0 and maxiter >= 1, not {tol} and {maxiter}")
    start = [node_of(leaf) for leaf in tree_leaves(init)]
    if not start or any(node.dtype not in INEXACT for node in start):
        raise UnsupportedTypeError(f"fixed_point: init must hold floats, not {[node.spec for node in start]}")

    def step(*nodes: Node) -> list[Node]:
        result = call_user_function(f, tree_with_leaves(init, map(Tensor, nodes)))
        new = [node_of(leaf) for leaf in tree_leaves(ordered_like("fixed_point", result, init))]
        if [(x.shape, x.dtype) for x in new] != [(x.shape, x.dtype) for x in nodes]:
            specs = [[x.spec for x in side] for side in (nodes, new)]
            raise ShapeError(f"fixed_point: f takes {specs[0]} and gives {specs[1]}; make init like the latter")
        return list(map(if_taken, new, nodes))  # in a branch that is not taken, it might not converge

    traced = trace(step, [x.spec for x in start], max(ALWAYS_HOISTED, sum(x.spec.nbytes for x in start)))
    start = [x if x.spec.is_chunked else layout_like(x, spec) for x, spec in zip(start, traced.specs, strict=True)]
    rounding = 4 * max(float(ml_dtypes.finfo(x.dtype).eps) for x in start)
    solver = Solver(traced.body, len(start), max(float(tol), rounding), limit, traced.nbytes, maxiter is not None)
    return tree_with_leaves(init, map(Tensor, solver.solve(start, traced.captured)))
