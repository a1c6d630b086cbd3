"""`custom_vjp`, as in JAX: a function with a gradient rule of the user's."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import update_wrapper
from typing import Any

from locograd._autodiff.branches import shielded
from locograd._autodiff.custom import CustomGradient
from locograd._autodiff.deferred import apply_bundle
from locograd._autodiff.guards import call_user_function, without_derivative
from locograd._autodiff.reverse import refusing_gradient, tracked_inputs
from locograd._autodiff.tracing import trace
from locograd._base.errors import ArgumentError, GradientError, ShapeError
from locograd._base.modes import ModeScope
from locograd._functions.dispatch.labels import labelled_like
from locograd._graph import Node, grad_mode, topological
from locograd._graph.bundle import Leading
from locograd._graph.node import next_serial
from locograd._ops.layout import alias, detach
from locograd._ops.math.elementwise import conj
from locograd._ops.movement.shape import fill_with
from locograd._tensor.tensor import Tensor, node_of, unwrap_labelled
from locograd._transforms.pytrees import ordered_like, tree_leaves, tree_map, tree_with_leaves

# A rule may call its own function, whose rule then gives the next derivative. They are recorded to this depth.
_DEEPEST = 3
_recording: ContextVar[tuple[object, ...]] = ContextVar("custom_rules", default=())


class custom_vjp:
    """Wrap `f` so that its gradient is the one that you give to `defvjp`.

    Parameters
    ----------
    f : callable
    nondiff_argnums : sequence of int
        Arguments that get no gradient, and may be anything. The backward rule takes them first.

    Examples
    --------
    >>> clipped = lg.custom_vjp(lambda x: x)
    >>> clipped.defvjp(lambda x: (x, None), lambda _, g: (lg.clip(g, -1, 1),))
    >>> lg.grad(lambda x: 5 * clipped(x))(2.0).item()
    1.0
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        update_wrapper(self, f)
        self.f, self.nondiff_argnums = f, tuple(nondiff_argnums)
        self.rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Set the rules, which are written with locograd's functions.

        Parameters
        ----------
        fwd : callable
            Takes the arguments of `f`. Gives its result, and whatever `bwd` needs: the residuals.
        bwd : callable
            Takes the residuals and the result's gradient. Gives a tuple with each argument's gradient, or None.
            Complex gradients are as in PyTorch: for ``a * z``, that of `z` is ``conj(a) * grad``.
        """
        self.rules = fwd, bwd

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        name = getattr(self.f, "__name__", "the function")
        if self.rules is None:
            raise ArgumentError(f"custom_vjp: {name} has no rules yet; call defvjp(fwd, bwd)")
        bound = inspect.signature(self.f).bind(*arguments, **options)
        bound.apply_defaults()
        if bound.kwargs:
            raise ArgumentError(f"custom_vjp: {name} must take its arguments by position, unlike {list(bound.kwargs)}")
        if not all(0 <= i < len(bound.args) for i in self.nondiff_argnums):
            raise ArgumentError(
                f"custom_vjp: nondiff_argnums is {self.nondiff_argnums}, of {len(bound.args)} arguments"
            )
        free = {i: value for i, value in enumerate(bound.args) if i not in self.nondiff_argnums}
        nodes = [node_of(leaf) for leaf in tree_leaves(free)]
        if not grad_mode.get() or not any(node.tracked for node in nodes):
            return self.f(*bound.args)
        if _recording.get().count(self) == _DEEPEST:
            result = self.f(*bound.args)
            complaint = f"custom_vjp: the rules of {name} call it, so it has no derivative beyond order {_DEEPEST}"
            refusing = (without_derivative(node_of(leaf), nodes, complaint) for leaf in tree_leaves(result))
            return tree_with_leaves(result, map(Tensor, refusing))
        with ModeScope((_recording, (*_recording.get(), self))):
            return _with_rule(name, *self.rules, bound.args, free, nodes)


def _with_rule(
    name: str,
    fwd: Callable[..., Any],
    bwd: Callable[..., Any],
    arguments: Sequence[Any],
    free: dict[int, Any],
    nodes: list[Node],
) -> Any:
    begun = next_serial()
    own = [alias(node, tracked=node.tracked) for node in nodes]
    tensors = iter(map(Tensor, own))
    # A Python number stays one, so that it does not widen the others' dtype.
    given = tree_map(lambda leaf: _in_place_of(leaf, next(tensors)), free)
    pair = call_user_function(fwd, *(given.get(i, value) for i, value in enumerate(arguments)))
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise GradientError(f"custom_vjp: fwd of {name} must give a pair (result, residuals), not {pair!r}")
    result, residuals = pair
    outputs = [node_of(leaf) for leaf in tree_leaves(result)]
    behind = topological(outputs, lambda node: () if node in own or node.serial < begun else tracked_inputs(node))
    closed_over = [node for node in behind if node.tracked and node.serial < begun]
    complaint = (
        f"custom_vjp: {name} uses a tensor that needs a gradient, but that its rule gives none, since it is closed "
        "over or in nondiff_argnums; pass it as an ordinary argument, or detach() it"
    )

    def rule(*seeds: Node) -> list[Node]:
        fixed = [value for i, value in enumerate(arguments) if i not in free]
        grads = tree_with_leaves(result, (Tensor(conj(seed)) for seed in seeds))
        parts = call_user_function(bwd, *fixed, residuals, grads)
        if not isinstance(parts, tuple | list) or len(parts) != len(free):
            raise GradientError(f"custom_vjp: bwd of {name} must give a tuple of {len(free)} gradients, not {parts!r}")
        found = [leaf for part, value in zip(parts, free.values(), strict=True) for leaf in _gradients(part, value)]
        if len(found) != len(nodes) or any(g and g.shape != x.shape for g, x in zip(found, nodes, strict=True)):
            shapes = [[node and node.shape for node in side] for side in (found, nodes)]
            raise ShapeError(f"custom_vjp: bwd of {name} gave the shapes {shapes[0]} for arguments of {shapes[1]}")
        every = zip([*found, *[None] * len(closed_over)], [*nodes, *closed_over], strict=True)
        return [conj(g) if g else fill_with(0, x.spec) for g, x in every]

    specs = [node.spec for node in outputs]
    traced = trace(rule, specs)
    receivers = [*map(shielded, nodes), *(refusing_gradient(node, complaint) for node in closed_over)]
    op = CustomGradient(Leading(len(outputs), "custom_vjp"), len(outputs), len(receivers), traced.body)
    members = apply_bundle(op, [*map(detach, outputs), *receivers, *traced.captured], specs)
    return tree_with_leaves(result, map(Tensor, members))


def _in_place_of(leaf: Any, tensor: Tensor) -> Any:
    return labelled_like(leaf, tensor) if isinstance(unwrap_labelled(leaf), Tensor) else leaf


def _gradients(part: Any, argument: Any) -> list[Node | None]:
    """One for each leaf of `argument`. None may stand for any part of it."""
    if part is None:
        return [None] * len(tree_leaves(argument))
    if isinstance(part, dict) and isinstance(argument, dict) and part.keys() == argument.keys():
        return [leaf for key in argument for leaf in _gradients(part[key], argument[key])]
    if isinstance(part, tuple | list) and isinstance(argument, tuple | list) and len(tree_leaves(argument)) > 1:
        return [leaf for pair in zip(part, argument, strict=False) for leaf in _gradients(*pair)]
    return [node_of(leaf) for leaf in tree_leaves(ordered_like("custom_vjp", part, argument))]
