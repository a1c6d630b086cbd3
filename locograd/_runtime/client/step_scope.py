"""Two changes to the client's Python that last only while training steps run, in any thread.

A step makes and drops thousands of objects. Its graphs have no cycles, yet the garbage collector's walks over them took
a third of the client's time. And Python drops a Ctrl-C that lands in one of their finalizers.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from locograd._base.garbage import with_fewer_collections
from locograd._base.modes import call_then_undo

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_SECONDS_TO_LEAVE_A_FINALIZER = 0.01

_lock = threading.RLock()
_scopes: set[object] = set()


@dataclass
class _InterruptHook:
    """An unraisable hook that raises a dropped Ctrl-C again."""

    previous: Callable[[Any], object]

    def __call__(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_SECONDS_TO_LEAVE_A_FINALIZER, _thread.interrupt_main).start()
        else:
            self.previous(unraisable)


def step_scope(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Decorates a function that takes training steps. The last such call to end, in any way, undoes the changes."""

    @wraps(function)
    def in_scope(*arguments: _P.args, **options: _P.kwargs) -> _Result:
        call = partial(function, *arguments, **options)
        return call_then_undo(partial(_leave, call), partial(_enter_and_call, call))

    return in_scope


def _enter_and_call(call: Callable[[], _Result]) -> _Result:
    with _lock:
        _scopes.add(call)
        if not isinstance(sys.unraisablehook, _InterruptHook):
            sys.unraisablehook = _InterruptHook(sys.unraisablehook)
    return with_fewer_collections(call)


def _leave(call: object) -> None:
    """It may be called twice."""
    with _lock:
        _scopes.discard(call)
        if not _scopes and isinstance(sys.unraisablehook, _InterruptHook):
            sys.unraisablehook = sys.unraisablehook.previous
