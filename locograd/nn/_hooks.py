"""Modules' hooks: functions that watch or change their calls, or the gradients that pass through those."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from locograd._autodiff.hooks import RemovableHandle
from locograd._base.errors import GradientError
from locograd._functions.creation import zeros_like
from locograd._functions.methods.gradient_methods import replacement_for
from locograd._graph import Node, grad_mode
from locograd._ops.math.elementwise import conj
from locograd._tensor.hooks import as_seen, check_hook, hooks_of_result
from locograd._tensor.tensor import Tensor, with_own_gradient


class Hook(RemovableHandle):
    """A hook of a module, and its own handle."""

    def __init__(self, module: object, kind: str, function: Callable[..., Any]) -> None:
        check_hook(function)
        self._function, self._module, self._kind = function, module, kind
        setattr(module, kind, (*getattr(module, kind), self))

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def remove(self) -> None:
        hooks = getattr(self._module, self._kind)
        setattr(self._module, self._kind, tuple(hook for hook in hooks if hook is not self))


class _Boundary:
    """The inputs or the results of one call. They get new nodes, one after the other, before any of them is used.

    So when the backward pass reaches the last of those nodes, all their gradients are complete.
    """

    def __init__(self) -> None:
        self.nodes: list[Callable[[], Node | None]] = []  # weakly, since they hold the hooks

    def take(self, values: Sequence[Any], hook: Callable[[dict[Node, Node]], None]) -> tuple[Any, ...]:
        """Equal values, at whose gradients `hook` is called once."""
        results = []
        for value in values:
            is_tracked = isinstance(value, Tensor) and value.requires_grad
            results.append(Tensor(with_own_gradient(value._node)) if is_tracked else value)
            self.nodes.append(weakref.ref(results[-1]._node) if is_tracked else _no_node)
            if is_tracked:
                hooks_of_result(results[-1]._node).add(partial(self._if_last, hook))
        return tuple(results)

    def _reached(self, grads: dict[Node, Node]) -> list[Node | None]:
        return [node if (node := reference()) in grads else None for reference in self.nodes]

    def _if_last(self, hook: Callable[[dict[Node, Node]], None], node: Node, grads: dict[Node, Node]) -> None:
        if node is next(filter(None, reversed(self._reached(grads)))):
            hook(grads)

    def gradients(self, grads: dict[Node, Node]) -> tuple[Tensor | None, ...]:
        return tuple(Tensor(as_seen(grads[node], node)) if node else None for node in self._reached(grads))

    def replace(self, grads: dict[Node, Node], given: Any) -> None:
        if given is None:
            return
        if not isinstance(given, tuple | list) or len(given) != len(self.nodes):
            raise GradientError(f"a backward hook must return None or {len(self.nodes)} gradients, not {given!r}")
        for node, new in zip(self._reached(grads), given, strict=True):
            if node:
                old = as_seen(grads[node], node)
                grads[node] = conj(replacement_for(old, zeros_like(Tensor(old)) if new is None else new))


def _no_node() -> None:
    return None


def call_with_backward_hooks(module: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not grad_mode.get():
        return module._forward_and_hooks(inputs, options)
    before, after = _Boundary(), _Boundary()

    def at_inputs(grads: dict[Node, Node]) -> None:
        for hook in module._backward_hooks:
            before.replace(grads, hook(module, before.gradients(grads), after.gradients(grads)))

    def at_results(grads: dict[Node, Node]) -> None:
        for hook in module._backward_pre_hooks:
            after.replace(grads, hook(module, after.gradients(grads)))
        if not any(reference() for reference in before.nodes):
            at_inputs(grads)

    output = module._forward_and_hooks(before.take(inputs, at_inputs), options)
    if isinstance(output, Tensor):
        return after.take([output], at_results)[0]
    if not isinstance(output, tuple):
        kinds = f"{type(module).__name__} gave a {type(output).__name__}"
        raise GradientError(f"a module with a backward hook must give a tensor or a tuple, but this {kinds}")
    results = after.take(output, at_results)
    return type(output)(*results) if hasattr(output, "_fields") else results
