"""`jacrev`, `jacfwd` and `hessian`, as in JAX: a pullback or a pushforward, batched over the unit vectors."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from locograd._autodiff.batching.graphs import batch_nodes, fitting_batch, varying_nodes
from locograd._autodiff.tracing import Placeholder
from locograd._base.dtypes import FLOATS
from locograd._base.errors import UnsupportedTypeError
from locograd._graph import Node, apply, keeping_origin
from locograd._ops.math.elementwise import call, cast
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


def _by_rows(at: Linearization) -> list[list[Node]]:
    return [_on_unit_vectors(lambda unit, i=i: at.pull({i: unit}), y) for i, y in enumerate(at.outputs)]  # type: ignore[misc]


def _by_columns(at: Linearization) -> list[list[Node]]:
    columns = [_on_unit_vectors(lambda unit, j=j: at.push({j: unit}), x) for j, x in enumerate(at.variables)]  # type: ignore[misc]
    return [[move_axes(column[i], [0], [y.ndim]) for column in columns] for i, y in enumerate(at.outputs)]


def _jacobian(
    name: str,
    blocks_of: Callable[[Linearization], list[list[Node]]],
    f: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
) -> Callable[..., Any]:
    @wraps(f)
    def jacobian(*arguments: Any, **options: Any) -> Any:
        at, select = linearize_in(name, partial(f, **options), arguments, argnums, has_aux)
        if other := next((y for y in at.outputs if y.dtype not in FLOATS), None):
            raise UnsupportedTypeError(
                f"{name}: a {other.dtype} result has no derivative; pass it on with has_aux=True"
            )
        with keeping_origin(track=at.tracked):
            rows = [
                [reshape(block, y.shape + x.shape) for block, x in zip(row, at.variables, strict=True)]
                for row, y in zip(blocks_of(at), at.outputs, strict=True)
            ]
        trees = (select(tree_unlabelled(at.primals, as_tensors(row, at.tracked))) for row in rows)
        result = tree_unlabelled(at.result, trees)
        return (result, at.aux) if has_aux else result

    return jacobian


def jacrev(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that gives the Jacobian of `f` row by row, which suits few results. The arguments are `grad`'s.

    The Jacobian has the axes of the result, and then those of the argument. If they are containers, it is one like
    the result, whose leaves are containers like the argument. It has no labels, and a Dataset becomes a dict.

    Examples
    --------
    >>> lg.jacrev(lambda x: x[0] * x)([2.0, 3.0]).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """
    return _jacobian("jacrev", _by_rows, f, argnums, has_aux)


def jacfwd(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `jacrev`, but column by column, which suits small arguments."""
    return _jacobian("jacfwd", _by_columns, f, argnums, has_aux)


def hessian(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that gives the second derivatives of `f`: the Jacobian of its Jacobian.

    Examples
    --------
    >>> lg.hessian(lambda x: x[0] ** 2 * x[1])([2.0, 3.0]).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacrev(jacrev(f, argnums, has_aux), argnums, has_aux)
