"""Errors in place of silently wrong derivatives: no gradient passes a value that is read into Python or NumPy."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from operator import call
from typing import Any, TypeVar
from weakref import WeakSet

from locograd._autodiff.jitted import refuse_traced
from locograd._autodiff.reverse import refusing_gradient, tracked_inputs
from locograd._autodiff.tracing import depends_on_placeholder, is_tracing
from locograd._base.dtypes import BOOL, INEXACT
from locograd._base.errors import GradientError
from locograd._graph import Node, grad_mode, topological
from locograd._ops.math.elementwise import cast, where
from locograd._ops.reductions.reduce import sum_to
from locograd._ops.sources import literal

Result = TypeVar("Result")

# The arguments of the functions that `grad` and `jvp` are calling, in any thread.
VARIABLES: WeakSet[Node] = WeakSet()
_reads: ContextVar[list[Node] | None] = ContextVar("reads", default=None)
# Calls the `backward` of a user's op, for a caller that wants to see what it does.
rule_caller: ContextVar[Callable[[Callable[[], Any]], Any]] = ContextVar("rule_caller", default=call)


def refuse_lost_gradient(node: Node, action: str, remedy: str) -> None:
    """Refuses an `action` that no gradient passes, if `grad`, `jvp` or `scan` needs that of `node`."""
    if not node.tracked:
        return
    if is_tracing.get() and not depends_on_placeholder(node):
        place = "a function given to scan or map_blocks, or to vmap or another loop"
    elif VARIABLES and any(source in VARIABLES for source in topological([node], tracked_inputs)):
        place = "a function given to grad, value_and_grad or jvp"
    else:
        return
    raise GradientError(f"inside {place}, {action} would lose a gradient. {remedy}")


def check_read(node: Node) -> None:
    """Called before the value of `node` goes to the client. Raises if a running transform needs its gradient."""
    refuse_traced([node])
    if (reads := _reads.get()) is not None:
        reads.append(node)
    elif grad_mode.get():
        refuse_lost_gradient(
            node,
            "turning this tensor into a Python number or a NumPy array",
            "Use locograd's functions on it, such as lg.exp, and lg.tensor([...]) to build an array. "
            "To look at its value, detach() it first",
        )


def call_user_function(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls a user's function. NumPy hides a refusal in ``array[i] = tensor`` behind an error about sequences."""
    try:
        return function(*arguments)
    except ValueError as error:
        if isinstance(error.__cause__, GradientError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def call_tracking_reads(function: Callable[[], Result], arguments: Sequence[Node]) -> tuple[Result, list[Node]]:
    """What `function` gives, and those of `arguments` that need a gradient and went into the floats that it read."""
    reads: list[Node] = []
    context = copy_context()
    context.run(_reads.set, reads)
    result = context.run(rule_caller.get(), function)

    def floats(node: Node) -> Sequence[Node]:
        return node.inputs if node not in arguments and (node.dtype in INEXACT or node.tracked) else ()

    behind = set(topological(reads, floats))
    return result, [node for node in arguments if node.tracked and node in behind]


def without_derivative(value: Node, sources: Sequence[Node], complaint: str) -> Node:
    """`value`, which depends on `sources` in a way that was not recorded. Asking for that derivative raises."""
    for source in sources:
        value = cast(value, value.dtype if value.dtype in INEXACT else source.dtype)
        value = where(literal(False, BOOL), cast(sum_to(refusing_gradient(source, complaint), ()), value.dtype), value)
    return value
