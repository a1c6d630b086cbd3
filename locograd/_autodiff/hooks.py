"""Backward hooks: users' functions that the backward pass calls as it is recorded, with lazy gradients.

No plan holds them. So wherever a graph is replayed without its Python, as by `jit` or `scan`, they are refused.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, Self, TypeAlias
from weakref import WeakSet

from locograd._base.errors import GradientError
from locograd._graph import Node

# Takes a node, and the cotangents so far, which it may change. That of the node is complete.
NodeHook: TypeAlias = Callable[[Node, dict[Node, Node]], None]

HOOKED: WeakSet[Node] = WeakSet()  # if it is empty, no graph is searched
CALLS = SimpleNamespace(count=0)  # of hooks; a step that made any is not repeated without its Python


class RemovableHandle:
    """The handle of a registered hook. A ``with`` block removes the hook at its end."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self._remove = remove

    def remove(self) -> None:
        self._remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Hooks:
    """Those of one node or leaf, in order: some that may replace its gradient, and then some that see the result."""

    def __init__(self) -> None:
        self.replacing: dict[object, Any] = {}
        self.watching: dict[object, Any] = {}

    def add(self, hook: Callable[..., Any], *, watches: bool = False) -> RemovableHandle:
        hooks, key = self.watching if watches else self.replacing, object()
        hooks[key] = hook
        return RemovableHandle(partial(hooks.pop, key, None))

    def __bool__(self) -> bool:
        return bool(self.replacing or self.watching)


class _HookedInputs(tuple[Node, ...]):
    """A node's inputs, with its hooks. In a weak dictionary, a hook that refers to its node would keep it for ever."""

    hooks: Hooks


class _BypassedInputs(tuple[Node, ...]):
    """The inputs of a node that later ops were recorded to go round, so that a hook would miss their gradient."""

    __slots__ = ()


def hooks_of(node: Node) -> Hooks:
    if not isinstance(node.inputs, _HookedInputs):
        node.inputs = _HookedInputs(node.inputs)
        node.inputs.hooks = Hooks()
        HOOKED.add(node)
    return node.inputs.hooks


def has_hooks(node: Node) -> bool:
    return isinstance(node.inputs, _HookedInputs) and bool(node.inputs.hooks)


def any_hooks(nodes: Iterable[Node]) -> bool:
    return bool(HOOKED) and any(map(has_hooks, nodes))


def mark_bypassed(node: Node) -> None:
    node.inputs = _BypassedInputs(node.inputs)


def is_bypassed(node: Node) -> bool:
    return isinstance(node.inputs, _BypassedInputs)


def to_call(hooks: dict[object, Any]) -> Iterator[Any]:
    """A hook may remove itself."""
    for hook in list(hooks.values()):
        CALLS.count += 1
        yield hook


def call_hooks(node: Node, grads: dict[Node, Node]) -> None:
    for hooks in (hooks_of(node).replacing, hooks_of(node).watching):
        for hook in to_call(hooks):
            hook(node, grads)


def refuse_hooks(node: Node, grads: dict[Node, Node]) -> None:
    raise GradientError(
        "hooks and retain_grad work with backward(), grad and value_and_grad, but not with vjp, jvp, the Jacobians "
        "or hessian; remove them, or use lg.custom_vjp"
    )
