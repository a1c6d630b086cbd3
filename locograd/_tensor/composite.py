"""Lets a function of tensors be recorded as one `Composite` op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from locograd._graph import Node, apply
from locograd._ops.composite import Composite
from locograd._tensor.tensor import Tensor


@dataclass(frozen=True)
class _Formula:
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]  # with an ellipsis for each tensor

    def __call__(self, *inputs: Node) -> Node:
        tensors = map(Tensor, inputs)
        return self.function(*(next(tensors) if each is ... else each for each in self.arguments))._node


def composite(name: str, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """``function(*arguments)``. The function is a module's own, and the arguments that are no tensors are hashable."""
    static = tuple([... if isinstance(each, Tensor) else each for each in arguments])
    inputs = [each._node for each in arguments if isinstance(each, Tensor)]
    return Tensor(apply(Composite(_Formula(function, static), name), *inputs))
