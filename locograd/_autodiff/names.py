"""The names under which users see ops, in a profile, in a picture of the graph or as a tensor's `op`."""

from locograd._autodiff.call import Pullback, innermost
from locograd._autodiff.deferred import is_gradient
from locograd._autodiff.loop import Loop
from locograd._autodiff.tracing import Body
from locograd._graph import Op
from locograd._graph.bundle import Bundle


def display_name(op: Op) -> str:
    """A bundle goes by what it builds, and the gradient of a call by the call. A builder may have a `shown_as`."""
    if not isinstance(op, Bundle):
        return op.name
    if is_gradient(op):
        return "gradient"
    build = innermost(op.build)
    if type(build) in (Loop, Body):
        return "scan" if isinstance(build, Loop) else "checkpoint"
    return str(getattr(build, "shown_as", None) or getattr(build, "__name__", type(build).__name__).strip("_").lower())


def is_backward_pass(op: Op) -> bool:
    return isinstance(op, Bundle) and (isinstance(op.build, Pullback) or is_gradient(op))
