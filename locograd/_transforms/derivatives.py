"""`grad`, `value_and_grad`, `vjp`, `jvp` and `stop_gradient`, as in JAX, and `GradientTape`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, Self

from locograd._autodiff.guards import VARIABLES, call_user_function
from locograd._autodiff.reverse import gradients, pull_back, tracked_inputs
from locograd._base.dtypes import COMPLEXES, FLOATS, INEXACT
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._base.scipy_callers import is_called_by_optimizer
from locograd._functions.dispatch.labels import labelled_like
from locograd._graph import Node, grad_mode, keeping_origin, topological
from locograd._ops.layout import alias, detach, layout_like
from locograd._ops.math.elementwise import conj
from locograd._ops.movement.shape import fill_with
from locograd._tensor.compute import compute
from locograd._tensor.tensor import Tensor, convert, node_of, unwrap_labelled
from locograd._transforms.pytrees import ordered_like, tree_leaves, tree_map, tree_with_leaves


@dataclass
class Linearization:
    """A function that was recorded on variables, with the linear maps of its derivative there."""

    primals: Any
    variables: list[Node]
    result: Any
    outputs: list[Node]
    aux: Any
    tracked: bool  # whether it depends on something else that needs a gradient

    def pull(self, seeds: Mapping[int, Node]) -> list[Node]:
        """The variables' cotangents, from those of some outputs. Users see their conjugates."""
        return pull_back([(self.outputs[i], seed) for i, seed in seeds.items()], self.variables)

    def push(self, directions: Mapping[int, Node]) -> list[Node]:
        """The outputs' slopes, as some variables move. A pullback is linear in its seeds, and this is its pullback."""
        seeds, pulled = self._on_zeros
        return pull_back([(pulled[i], direction) for i, direction in directions.items()], seeds)

    @cached_property
    def _on_zeros(self) -> tuple[list[Node], list[Node]]:
        with keeping_origin(track=True):
            seeds = [alias(fill_with(0, node.spec), tracked=node.dtype in INEXACT) for node in self.outputs]
            return seeds, self.pull(dict(enumerate(seeds)))

    def like_result(self, nodes: Sequence[Node], tracked: bool) -> Any:
        return tree_with_leaves(self.result, as_tensors(nodes, tracked))


def _linearize(name: str, function: Callable[[Any], Any], tree: Any, has_aux: bool) -> Linearization:
    """Calls `function` on variables for the tree's values."""
    values = [node_of(value) for value in tree_leaves(tree)]
    for value in values:
        if value.dtype not in INEXACT:
            raise UnsupportedTypeError(f"there is no derivative in a {value.dtype} argument; convert it to floats")
    enabled, aux = grad_mode.get(), None
    with keeping_origin(track=True):
        variables = [alias(value, tracked=True) for value in values]
        try:
            VARIABLES.update(variables)
            result = call_user_function(function, tree_with_leaves(tree, map(Tensor, variables)))
        finally:
            VARIABLES.difference_update(variables)
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ShapeError(f"{name}: with has_aux, the function must give a pair (result, aux), not {result!r}")
            result, aux = result
        outputs = [node_of(value) for value in tree_leaves(result)]
        extras = [node_of(value) for value in tree_leaves(aux) if isinstance(unwrap_labelled(value), Tensor)]
    begun = variables[0].serial if variables else 0

    def is_tracked(nodes: Sequence[Node]) -> bool:
        reached = topological((node for node in nodes if node.tracked), tracked_inputs)
        return enabled and any(node.owner or node.serial < begun for node in reached)

    aux = aux if is_tracked(extras) else stop_gradient(aux)
    return Linearization(tree, variables, result, outputs, aux, is_tracked(outputs))


def linearize_in(
    name: str, f: Callable[..., Any], arguments: Sequence[Any], argnums: int | Sequence[int], has_aux: bool
) -> tuple[Linearization, Callable[[Any], Any]]:
    """Calls `f` with variables at `argnums`. Also gives the function that arranges their derivatives as asked."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(arguments) <= position < len(arguments) for position in positions):
        raise ArgumentError(f"{name}: argnums is {argnums}, but there are {len(arguments)} positional arguments")
    chosen = {position % len(arguments): arguments[position] for position in positions}

    def call(variables: dict[int, Any]) -> Any:
        return f(*(variables.get(i, argument) for i, argument in enumerate(arguments)))

    def select(derivatives: dict[int, Any]) -> Any:
        asked = tuple(derivatives[position % len(arguments)] for position in positions)
        return asked[0] if isinstance(argnums, int) else asked

    return _linearize(name, call, chosen, has_aux), select


def as_tensors(nodes: Sequence[Node], tracked: bool) -> list[Tensor]:
    return [Tensor(node if tracked else detach(node)) for node in nodes]


def stop_gradient(x: Any) -> Any:
    """`x`, with every tensor in it detached: no gradient flows through the result.

    Examples
    --------
    >>> lg.grad(lambda x: x * lg.stop_gradient(x))(3.0).item()
    3.0
    """

    def detached(leaf: Any) -> Any:
        return labelled_like(leaf, data.detach()) if isinstance(data := unwrap_labelled(leaf), Tensor) else leaf

    return tree_map(detached, x)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that gives the value of `f` and its gradient. The arguments are those of `grad`.

    With `has_aux`, it gives ``((value, aux), gradient)``.
    """

    @wraps(f)
    def both(*arguments: Any, **options: Any) -> tuple[Any, Any]:
        at, select = linearize_in("grad", partial(f, **options), arguments, argnums, has_aux)
        if len(at.outputs) == 1 and (dtype := at.outputs[0].dtype) in COMPLEXES:
            raise UnsupportedTypeError(
                f"grad: the function must give a real number, not {dtype}; take its real or abs(), or use vjp"
            )
        if (
            isinstance(at.result, tuple | list | dict | None)
            or len(at.outputs) != 1
            or at.outputs[0].spec.size != 1
            or at.outputs[0].dtype not in FLOATS
        ):
            raise ShapeError(f"grad: the function must give one floating-point number, not {at.result!r}")
        with keeping_origin(track=at.tracked):
            found = gradients(at.outputs[0], fill_with(1, at.outputs[0].spec), at.variables)
        value: Any = as_tensors(at.outputs, at.tracked)[0]
        gradient = select(tree_with_leaves(at.primals, as_tensors(found, at.tracked)))
        if not has_aux and isinstance(gradient, Tensor) and is_called_by_optimizer():
            value, gradient = compute(value, gradient)  # SciPy would compute them apart, and the forward pass twice
        return (value, at.aux) if has_aux else value, gradient

    return both


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that gives the gradient of the scalar function `f`, for the same arguments.

    Parameters
    ----------
    f : callable
    argnums : int or sequence of int
        The arguments to differentiate in. Each is a tensor, an array, a float, or a tuple, list or dict of them.
        A DataArray or a Dataset keeps its labels, and its gradient has them too. The gradient in a complex
        ``x + 1j * y`` is that in `x` plus ``1j`` times that in `y`, as in PyTorch.
    has_aux : bool
        `f` gives ``(value, aux)``, where `aux` is anything else to see. The result is then ``(gradient, aux)``.

    Examples
    --------
    >>> lg.grad(lg.grad(lambda x: x**3))(2.0).item()
    12.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @wraps(f)
    def gradient(*arguments: Any, **options: Any) -> Any:
        value, found = both(*arguments, **options)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Compute ``f(*primals)``, and make the function of its vector-Jacobian products.

    That takes a gradient like the result, and gives a tuple with one for each of `primals`, which are of the kinds
    that `grad` takes. With `has_aux`, `f` gives ``(result, aux)``, and `aux` comes third.

    Examples
    --------
    >>> value, pullback = lg.vjp(lambda x, y: x * y, 2.0, 3.0)
    >>> [gradient.item() for gradient in pullback(10.0)]
    [30.0, 20.0]
    """
    at = _linearize("vjp", lambda arguments: f(*arguments), primals, has_aux)

    def pullback(cotangent: Any) -> Any:
        seeds = _matching("vjp", ("results", "cotangents"), cotangent, at.result, at.outputs)
        tracked = grad_mode.get() and (at.tracked or any(node.tracked for node in seeds))
        with keeping_origin(track=tracked):
            found = [*map(conj, at.pull({i: conj(seed) for i, seed in enumerate(seeds) if seed.dtype in INEXACT}))]
        return tree_with_leaves(primals, as_tensors(found, tracked))

    return at.like_result(at.outputs, at.tracked), pullback, *[at.aux] * has_aux


def _matching(name: str, kinds: tuple[str, str], tree: Any, model: Any, nodes: Sequence[Node]) -> list[Node]:
    """The leaves of `tree`, in the order, the dtypes and the chunks of `nodes`, which are those of `model`."""
    given = [node_of(value) for value in tree_leaves(ordered_like(name, tree, model))]
    shapes = [[node.shape for node in side] for side in (nodes, given)]
    if shapes[0] != shapes[1]:
        raise ShapeError(f"{name}: {kinds[0]} of shapes {shapes[0]} and {kinds[1]} of shapes {shapes[1]} differ")
    return [layout_like(convert(node, like.dtype), like.spec) for node, like in zip(given, nodes, strict=True)]


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Compute ``f(*primals)`` and its derivative in the direction `tangents`: the Jacobian-vector product.

    Parameters
    ----------
    f : callable
    primals, tangents : tuple
        For each argument of `f`, a value and a direction of the same shape. Each is of a kind that `grad` takes.
    has_aux : bool
        `f` gives ``(result, aux)``, and `aux` comes third.

    Examples
    --------
    >>> value, slope = lg.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 10.0))
    >>> value.item(), slope.item()
    (6.0, 23.0)
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise UnsupportedTypeError("jvp: primals and tangents are tuples, with one item for each argument")
    at = _linearize("jvp", lambda arguments: f(*arguments), tuple(primals), has_aux)
    if len(tangents) != len(primals):
        raise ShapeError(f"jvp: the numbers of primals, {len(primals)}, and of tangents, {len(tangents)}, differ")
    directions = _matching("jvp", ("primals", "tangents"), tuple(tangents), at.primals, at.variables)
    tracked = at.tracked or any(node.tracked for node in directions)
    with keeping_origin(track=tracked):
        slopes = at.push(dict(enumerate(directions)))
    return at.like_result(at.outputs, tracked), at.like_result(slopes, tracked), *[at.aux] * has_aux


class GradientTape(ModeScope):
    """A context manager that records gradients, even inside `no_grad`.

    Examples
    --------
    >>> x = lg.tensor(3.0, requires_grad=True)
    >>> with lg.no_grad(), lg.GradientTape() as tape:
    ...     loss = x * x
    >>> tape.backward(loss)
    >>> x.grad.item()
    6.0
    """

    def __init__(self) -> None:
        super().__init__((grad_mode, True))

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def backward(self, loss: Tensor, grad: Any = None) -> None:
        """Add the gradient of `loss` to the leaves that it depends on."""
        loss.backward(grad)
