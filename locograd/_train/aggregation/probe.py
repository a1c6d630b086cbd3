"""Calls a loss on its batch repeated three times, to see which of its numbers grow, and undoes the side effects."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from locograd._base.modes import call_then_undo
from locograd._graph import Node
from locograd._ops.movement.slicing import concatenate
from locograd._tensor.evaluation import evaluate
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor
from locograd._train.state.attributes import ContentsSnapshot, is_built_in, is_user_module, walk
from locograd._transforms.pytrees import tree_map


def record_on_tripled_batch(
    function: Callable[..., Tensor], arguments: Sequence[Any], axes: Mapping[Node, Collection[int]]
) -> tuple[Tensor, set[Node]]:
    """The loss on the larger batch, and those of its arguments' nodes that have their rows first."""
    batch = set()

    def larger(value: Any) -> Any:
        if not isinstance(value, Tensor) or value._node not in axes:
            return value
        axis = min(axes[value._node])
        node = concatenate([value._node] * 3, axis)
        batch.update([node] * (axis == 0))
        return Tensor(node)

    state = ContentsSnapshot(_state_of([function], set()))  # a loss may count its calls, or log its terms
    with STREAM.seeded(0):
        loss = call_then_undo(state.restore, lambda: function(*(tree_map(larger, item) for item in arguments)))
    return loss, batch


def is_tripled(loss: Node, larger: Node) -> bool:
    """Whether the loss on three times the rows is three times as large, as far as a half type can tell."""
    once, thrice = (value.item() for value in evaluate([loss, larger])[0])
    return once != 0 and math.isclose(thrice, 3 * once, rel_tol=0.02)


def _state_of(values: Sequence[Any], seen: set[int]) -> Iterator[Any]:
    """What the user's functions name and callable objects hold, and what that holds in turn."""
    for value in walk(values, seen):
        yield value
        inner: list[Any] = []
        if inspect.isfunction(value) and not is_built_in(value):
            named = inspect.getclosurevars(value)
            yield from value.__closure__ or ()
            inner = [*named.nonlocals.values(), *(value.__defaults__ or ())]
            if named.globals and is_user_module(value.__module__):
                yield value.__globals__
                inner += named.globals.values()
        elif inspect.ismethod(value):
            inner = [value.__self__, value.__func__]
        elif isinstance(value, partial):
            inner = [value.func, value.args, value.keywords]
        elif callable(value) and hasattr(value, "__dict__") and not inspect.isclass(value):
            inner = [vars(value)]
        yield from _state_of(inner, seen)
