"""`jacrev`, `jacfwd` and `hessian`, as in JAX: a pullback or a pushforward, batched over the unit vectors."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from locograd._autodiff.batching.graphs import batch_nodes, fitting_batch, varying_nodes
from locograd._autodiff.tracing import Placeholder
from locograd._base.dtypes import COMPLEXES, INEXACT
from locograd._base.errors import UnsupportedTypeError
from locograd._graph import Node, apply, keeping_origin
from locograd._ops.math.elementwise import call, cast, conj, make_complex, multiply
from locograd._ops.movement.shape import along_axis, move_axes, reshape
from locograd._ops.sources import iota
from locograd._transforms.derivatives import Linearization, as_tensors, linearize_in
from locograd._transforms.pytrees import tree_unlabelled

Argnums = int | Sequence[int]


def _on_unit_vectors(linear: Callable[[Node], Sequence[Node]], like: Node) -> list[Node]:
    """What `linear` gives for each unit vector of the shape of `like`, stacked."""
    unit, size = apply(Placeholder(like.spec)), like.spec.size
    results = linear(unit)
    varying = varying_nodes(results, [unit])
    batch = fitting_batch((size,), varying)
    units = call("equal", along_axis(batch.numbers(), 0, like.ndim + 1), reshape(iota(size), like.shape))
    new = batch_nodes(varying, {unit: cast(units, like.dtype)}, batch)
    return [new.get(node) or batch.repeat(node) for node in results]


def _by_rows(at: Linearization, holomorphic: bool) -> list[list[Node]]:
    def row(i: int, unit: Node) -> list[Node]:
        pulled = at.pull({i: unit})
        if holomorphic:
            return pulled
        if unit.dtype not in COMPLEXES:
            return [*map(conj, pulled)]
        return [*map(make_complex, pulled, at.pull({i: multiply(unit, -1j)}))]  # the real part of -1j * y is y.imag

    return [_on_unit_vectors(partial(row, i), y) for i, y in enumerate(at.outputs)]


def _by_columns(at: Linearization, holomorphic: bool) -> list[list[Node]]:
    def column(j: int, unit: Node) -> list[Node]:
        pushed = at.push({j: unit})
        if holomorphic or unit.dtype not in COMPLEXES:
            return pushed
        return [*map(make_complex, pushed, at.push({j: multiply(unit, 1j)}))]

    columns = [_on_unit_vectors(partial(column, j), x) for j, x in enumerate(at.variables)]
    return [[move_axes(column[i], [0], [y.ndim]) for column in columns] for i, y in enumerate(at.outputs)]


def _check_dtypes(name: str, at: Linearization, holomorphic: bool) -> None:
    if other := next((y for y in at.outputs if y.dtype not in INEXACT), None):
        raise UnsupportedTypeError(f"{name}: a {other.dtype} result has no derivative; pass it on with has_aux=True")
    sides = [[node.dtype in COMPLEXES for node in side] for side in (at.variables, at.outputs)]
    if holomorphic and not all(map(all, sides)):
        raise UnsupportedTypeError(f"{name}: with holomorphic=True, the arguments and the results must be complex")
    if not holomorphic and all(map(any, sides)):
        raise UnsupportedTypeError(
            f"{name}: a complex result, such as the gradient in a complex argument, has one derivative in a complex "
            "argument only if the function is holomorphic. Pass holomorphic=True if it is; otherwise make the real "
            "and imaginary parts arguments of their own, or use jvp"
        )


def _jacobian(
    name: str,
    blocks_of: Callable[[Linearization, bool], list[list[Node]]],
    f: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    holomorphic: bool,
) -> Callable[..., Any]:
    @wraps(f)
    def jacobian(*arguments: Any, **options: Any) -> Any:
        at, select = linearize_in(name, partial(f, **options), arguments, argnums, has_aux)
        _check_dtypes(name, at, holomorphic)
        with keeping_origin(track=at.tracked):
            rows = [
                [reshape(block, y.shape + x.shape) for block, x in zip(row, at.variables, strict=True)]
                for row, y in zip(blocks_of(at, holomorphic), at.outputs, strict=True)
            ]
        trees = (select(tree_unlabelled(at.primals, as_tensors(row, at.tracked))) for row in rows)
        result = tree_unlabelled(at.result, trees)
        return (result, at.aux) if has_aux else result

    return jacobian


def jacrev(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """Make a function that gives the Jacobian of `f` row by row, which suits few results. The arguments are `grad`'s.

    The Jacobian has the axes of the result, and then those of the argument. If they are containers, it is one like
    the result, whose leaves are containers like the argument. It has no labels, and a Dataset becomes a dict.

    The rows of a real result are its gradients, also in a complex argument. If the result and the argument are both
    complex, promise with `holomorphic` that `f` is complex-differentiable, to get its complex derivative.

    Examples
    --------
    >>> lg.jacrev(lambda x: x[0] * x)([2.0, 3.0]).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    return _jacobian("jacrev", _by_rows, f, argnums, has_aux, holomorphic)


def jacfwd(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """Like `jacrev`, but column by column, which suits small arguments."""
    return _jacobian("jacfwd", _by_columns, f, argnums, has_aux, holomorphic)


def hessian(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[..., Any]:
    """Make a function that gives the second derivatives of `f`: the Jacobian of its Jacobian.

    Examples
    --------
    >>> lg.hessian(lambda x: x[0] ** 2 * x[1])([2.0, 3.0]).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacrev(jacrev(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
