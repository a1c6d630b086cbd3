"""The methods of `Tensor` that fill `grad`: `backward`, and the hooks that it calls."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._autodiff.hooks import HOOKED, Hooks, RemovableHandle, any_hooks, has_hooks, to_call
from locograd._autodiff.jitted import Tracer, TracerError
from locograd._autodiff.reverse import tracked_inputs
from locograd._autodiff.sparse import leaf_gradients
from locograd._base.dtypes import COMPLEXES
from locograd._base.errors import GradientError, ShapeError
from locograd._graph import Node, keeping_origin, topological
from locograd._ops.layout import detach, layout_like
from locograd._ops.math.elementwise import add, conj
from locograd._ops.math.half_precision import before_rounding
from locograd._tensor.evaluation import BackwardPass, copy_losses
from locograd._tensor.hooks import as_seen, check_hook, hooks_of_result, refuse_hooks_if_traced
from locograd._tensor.state import limit_depth
from locograd._tensor.tensor import Tensor, convert, node_of, shape_of, tensor_method


@tensor_method
def backward(self: Tensor, grad: Any = None, retain_graph: bool | None = None) -> None:
    """Add this tensor's gradient to `grad` of the leaves it depends on. Nothing is computed yet.

    Parameters
    ----------
    grad : array_like, optional
        The gradient of the final loss in this tensor. A real tensor of one element needs none.
    retain_graph : bool, optional
        Keep the graph after an optimizer's step, which otherwise replaces a loss by its value.
    """
    node = self._node
    if not node.tracked:
        raise GradientError("this tensor depends on nothing that requires a gradient")
    if grad is None and self.size != 1:
        raise ShapeError(f"backward: a tensor of shape {self.shape} is no scalar; reduce it, or pass grad")
    if grad is None and self.dtype in COMPLEXES:
        raise GradientError(f"backward: a loss is real, not {self.dtype}; take its real or abs(), or pass grad")
    if grad is not None and shape_of(grad) != self.shape:
        raise ShapeError(f"backward: grad has shape {shape_of(grad)}, but the tensor has {self.shape}")
    refuse_lost_gradient(node, "backward()", "Take the inner gradient with lg.grad, which nests")
    root, losses = copy_losses(node)
    behind = topological([root], tracked_inputs)
    unshared = []
    if any_hooks(losses):  # hooks know their own nodes. With any, the pass is recorded at once, and needs no copies
        behind, unshared = topological([node], tracked_inputs), [loss for loss in losses if not loss.shared]
    leaves = _leaves_among(behind)
    seed = None if grad is None else self._fit(detach(node_of(grad)))
    others = list(filter(has_hooks, behind)) if HOOKED else []  # their leaves may be gone
    gradients, computed = leaf_gradients(behind, seed, list(leaves), others)
    BackwardPass(losses, computed)
    for loss in losses:
        loss.shared = bool(retain_graph) or (loss.shared and loss not in unshared)
    hooked: dict[Tensor, Node] = {}
    for leaf, gradient in zip(leaves.values(), gradients, strict=True):
        if leaf._hooks is None:
            _accumulate(leaf, gradient)
        else:  # a leaf that changed during the forward pass has several nodes
            hooked[leaf] = add(hooked[leaf], gradient) if leaf in hooked else gradient
    if hooked:
        with keeping_origin(track=False):
            _accumulate_with_hooks(hooked)


@tensor_method
def register_hook(self: Tensor, hook: Callable[[Tensor], Any]) -> RemovableHandle:
    """Call ``hook(grad)`` in each backward pass. What it returns, unless None, replaces this tensor's gradient.

    The gradient is lazy, like any tensor. The result has a ``remove()``.

    Examples
    --------
    >>> x = lg.tensor([1.0, 2.0], requires_grad=True)
    >>> handle = x.register_hook(lambda grad: grad.clip(-3, 3))
    >>> (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 3.0]
    """
    check_hook(hook)
    return _hooks_to_add_to(self).add(hook if self.is_leaf else partial(_call_on_result, hook))


@tensor_method
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call ``hook(tensor)`` whenever `backward` has added to this leaf's `grad`."""
    check_hook(hook)
    if not self.is_leaf:
        raise GradientError("only a leaf accumulates a gradient; use register_hook on a result")
    return _hooks_to_add_to(self).add(hook, watches=True)


@tensor_method
def retain_grad(self: Tensor) -> None:
    """Have `backward` add to `grad` of this tensor too, though it is no leaf."""
    hooks = _hooks_to_add_to(self)
    if not self.is_leaf:
        hooks.watching[id(self)] = partial(_retain, weakref.ref(self))
        self._hooks = hooks


def _accumulate(tensor: Tensor, gradient: Node) -> None:
    total = tensor._fit(gradient)
    if (earlier := tensor.grad) is not None:
        both = add(before_rounding(earlier._node), before_rounding(total))
        total = tensor._fit(limit_depth(both, beyond=total.depth))
    tensor._grad = Tensor(total)


def _hooks_to_add_to(tensor: Tensor) -> Hooks:
    if not tensor.requires_grad:
        raise GradientError("this tensor requires no gradient, so it has none to hook or to retain")
    if not tensor.is_leaf:
        return hooks_of_result(tensor._node)
    refuse_hooks_if_traced()
    if tensor._hooks is None:
        tensor._hooks = Hooks()
    return tensor._hooks


def _leaves_among(nodes: Sequence[Node]) -> dict[Node, Tensor]:
    leaves = {}
    for node in nodes:
        if node.owner is not None:
            leaf = node.owner()
            if leaf is not None and leaf.requires_grad and leaf.shape == node.shape:
                leaves[node] = leaf
        elif isinstance(node.op, Tracer):
            raise TracerError(
                "backward() in a jitted function cannot reach what its arguments were computed from; call it on the "
                "function's result, or pass leaves"
            )
        elif not node.inputs:
            raise GradientError("an optimizer step has dropped this loss's graph; record the loss again")
        else:
            node.shared = True
    return leaves


def replacement_for(gradient: Node, given: Any) -> Node:
    """What a hook gave in place of `gradient`, in its dtype and chunks."""
    if (node := node_of(given)).shape != gradient.shape:
        raise ShapeError(f"a hook gave a gradient of shape {node.shape} for a tensor of shape {gradient.shape}")
    return layout_like(convert(node, gradient.dtype), gradient.spec)


def _after_hook(hook: Callable[[Tensor], Any], gradient: Node) -> Node:
    handle = Tensor(gradient)  # which the hook may change in place
    result = hook(handle)
    return replacement_for(gradient, handle if result is None else result)


def _call_on_result(hook: Callable[[Tensor], Any], node: Node, grads: dict[Node, Node]) -> None:
    seen = as_seen(grads[node], node)
    if (new := _after_hook(hook, seen)) is not seen:
        grads[node] = conj(new)


def _retain(reference: Callable[[], Tensor | None], node: Node, grads: dict[Node, Node]) -> None:
    if (tensor := reference()) is not None:
        _accumulate(tensor, detach(as_seen(grads[node], node)))


def _accumulate_with_hooks(gradients: dict[Tensor, Node]) -> None:
    owned = [(leaf, leaf._hooks) for leaf in gradients if leaf._hooks]
    if owned:
        refuse_hooks_if_traced()
    for leaf, hooks in owned:
        for hook in to_call(hooks.replacing):
            gradients[leaf] = _after_hook(hook, leaf._fit(gradients[leaf]))
    for leaf, gradient in gradients.items():
        _accumulate(leaf, gradient)
    for leaf, hooks in owned:
        for hook in to_call(hooks.watching):
            if hook(leaf) is not None:
                raise GradientError("a post-accumulate hook must return None; it may change the tensor's grad")
