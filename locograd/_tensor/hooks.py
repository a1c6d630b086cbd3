"""What the hooks of tensors and modules share: where they may be registered, and how they see a gradient."""

from collections.abc import Callable
from typing import Any

from locograd._autodiff.hooks import Hooks, hooks_of, is_bypassed
from locograd._autodiff.jitted import refuse_in_jit
from locograd._autodiff.tracing import Body, is_tracing
from locograd._base.errors import GradientError, UnsupportedTypeError
from locograd._graph import Node
from locograd._graph.bundle import Member
from locograd._ops.layout import layout_like
from locograd._ops.math.elementwise import conj


def check_hook(hook: Callable[..., Any]) -> None:
    if not callable(hook):
        raise UnsupportedTypeError(f"a hook is a function, not {hook!r}")


def refuse_hooks_if_traced() -> None:
    refuse_in_jit("register or call a backward hook, or retain a gradient. Turn jit off, or use lg.custom_vjp")
    if is_tracing.get():
        raise GradientError(
            "a function given to scan, vmap, map_blocks or the like is recorded once, so it cannot register a "
            "backward hook or retain a gradient; use lg.custom_vjp"
        )


def hooks_of_result(node: Node) -> Hooks:
    """The hooks of `node`, unless they would miss a part of its gradient."""
    refuse_hooks_if_traced()
    if is_bypassed(node) or _feeds_another_result(node):
        raise GradientError(
            "a hook or retain_grad would miss this tensor's gradient, for it was used inside checkpoint or jit, or as "
            "the base in abs(x) ** n. Do without checkpoint or jit there, or register before you take the power"
        )
    return hooks_of(node)


def _feeds_another_result(node: Node) -> bool:
    """Whether it is a result of a traced function that uses it too."""
    if not isinstance(node.op, Member) or not node.inputs:
        return False
    body = getattr(node.inputs[0].op, "build", None)
    if not isinstance(body, Body):
        return False
    value = body.outputs[node.op.position]
    return any(tracked and value in sources for _, sources, tracked in body.steps)


def as_seen(cotangent: Node, node: Node) -> Node:
    """The gradient in `node`, as users see it."""
    return layout_like(conj(cotangent), node.spec)
