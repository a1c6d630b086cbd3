"""`grad`, `value_and_grad` and `jvp`, as in JAX, and `GradientTape`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self

from locograd._autodiff.guards import VARIABLES, call_user_function
from locograd._autodiff.reverse import gradients, pull_back, tracked_inputs
from locograd._base.dtypes import FLOATS
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._graph import Node, grad_mode, keeping_origin, topological
from locograd._ops.layout import alias, detach
from locograd._ops.movement.shape import fill_with
from locograd._tensor.tensor import Tensor, node_of
from locograd._transforms.pytrees import ordered_like, tree_leaves, tree_with_leaves


def _call_on_variables(function: Callable[[Any], Any], tree: Any) -> tuple[list[Node], Any, list[Node], bool]:
    """Calls `function` on variables for the tree's values.

    Gives the variables, the result, its nodes, and whether it depends on something else that needs a gradient.
    """
    values = [node_of(value) for value in tree_leaves(tree)]
    for value in values:
        if value.dtype not in FLOATS:
            raise UnsupportedTypeError(f"there is no derivative in a {value.dtype} argument; convert it to floats")
    enabled = grad_mode.get()
    with keeping_origin(track=True):
        variables = [alias(value, tracked=True) for value in values]
        try:
            VARIABLES.update(variables)
            result = call_user_function(function, tree_with_leaves(tree, map(Tensor, variables)))
        finally:
            VARIABLES.difference_update(variables)
        outputs = [node_of(value) for value in tree_leaves(result)]
    begun = variables[0].serial if variables else 0
    reached = topological((node for node in outputs if node.tracked), tracked_inputs)
    return variables, result, outputs, enabled and any(node.owner or node.serial < begun for node in reached)


def _tensors(nodes: Sequence[Node], tracked: bool) -> list[Tensor]:
    return [Tensor(node if tracked else detach(node)) for node in nodes]


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., tuple[Tensor, Any]]:
    """Make a function that gives the value of `f` and its gradient. The arguments are those of `grad`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @wraps(f)
    def both(*arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        if not all(-len(arguments) <= position < len(arguments) for position in positions):
            raise ArgumentError(f"grad: argnums is {argnums}, but there are {len(arguments)} positional arguments")
        chosen = {position % len(arguments): arguments[position] for position in positions}

        def call(variables: dict[int, Any]) -> Any:
            return f(*(variables.get(i, argument) for i, argument in enumerate(arguments)), **options)

        variables, result, outputs, tracked = _call_on_variables(call, chosen)
        if (
            isinstance(result, tuple | list | dict | None)
            or len(outputs) != 1
            or outputs[0].spec.size != 1
            or outputs[0].dtype not in FLOATS
        ):
            raise ShapeError(f"grad: the function must give one floating-point number, not {result!r}")
        with keeping_origin(track=tracked):
            found = gradients(outputs[0], fill_with(1, outputs[0].spec), variables)
        grads = tree_with_leaves(chosen, _tensors(found, tracked))
        asked = tuple(grads[position % len(arguments)] for position in positions)
        return _tensors(outputs, tracked)[0], asked[0] if isinstance(argnums, int) else asked

    return both


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Make a function that gives the gradient of the scalar function `f`, for the same arguments.

    Parameters
    ----------
    f : callable
    argnums : int or sequence of int
        The arguments to differentiate in. Each is a tensor, an array, a float, or a tuple, list or dict of them.
        A DataArray or a Dataset keeps its labels, and its gradient has them too.

    Examples
    --------
    >>> lg.grad(lg.grad(lambda x: x**3))(2.0).item()
    12.0
    """
    both = value_and_grad(f, argnums)
    return wraps(f)(lambda *arguments, **options: both(*arguments, **options)[1])


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Compute ``f(*primals)`` and its derivative in the direction `tangents`: the Jacobian-vector product.

    Parameters
    ----------
    f : callable
    primals, tangents : tuple
        For each argument of `f`, a value and a direction of the same shape. Each is of a kind that `grad` takes.

    Examples
    --------
    >>> value, slope = lg.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 10.0))
    >>> value.item(), slope.item()
    (6.0, 23.0)
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise UnsupportedTypeError("jvp: primals and tangents are tuples, with one item for each argument")
    variables, result, outputs, tracked = _call_on_variables(lambda arguments: f(*arguments), tuple(primals))
    given = [node_of(value) for value in tree_leaves(ordered_like("jvp", tuple(tangents), tuple(primals)))]
    if len(tangents) != len(primals) or [node.shape for node in given] != [node.shape for node in variables]:
        shapes = [[node.shape for node in side] for side in (variables, given)]
        raise ShapeError(f"jvp: primals of shapes {shapes[0]} and tangents of shapes {shapes[1]} differ")
    tracked |= any(node.tracked for node in given)
    # A pullback is linear in its seeds, and the pullback of that is the derivative itself.
    with keeping_origin(track=True):
        seeds = [alias(fill_with(0, node.spec), tracked=node.dtype in FLOATS) for node in outputs]
        pulled = pull_back(list(zip(outputs, seeds, strict=True)), variables)
    with keeping_origin(track=tracked):
        directions = [node_of(Tensor(node), variable.dtype) for node, variable in zip(given, variables, strict=True)]
        slopes = pull_back(list(zip(pulled, directions, strict=True)), seeds)
    return tree_with_leaves(result, _tensors(outputs, tracked)), tree_with_leaves(result, _tensors(slopes, tracked))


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
