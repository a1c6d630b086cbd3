"""Has Python's garbage collector run less often while any thread makes many objects that have no cycles.

It is never switched off: other code switches it off and back to what it found, and a forked child would inherit that.
"""

import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from locograd._base.modes import call_then_undo

_Result = TypeVar("_Result")
_DEFAULT_THRESHOLD = 700 if sys.version_info < (3, 13) else 2000  # a program's own choice is left alone
_THRESHOLD = 30_001  # odd, so that it is told from a program's own

_lock = threading.RLock()
_calls: set[object] = set()


def with_fewer_collections(function: Callable[[], _Result]) -> _Result:
    """Calls `function` with a higher threshold. The last such call to end, in any way, puts it back."""
    token = object()
    return call_then_undo(partial(_leave, token), partial(_enter_and_call, token, function))


def _enter_and_call(token: object, function: Callable[[], _Result]) -> _Result:
    with _lock:
        _calls.add(token)
        if gc.get_threshold()[0] == _DEFAULT_THRESHOLD:
            gc.set_threshold(_THRESHOLD)
    return function()


def _leave(token: object) -> None:
    """It may be called twice."""
    with _lock:
        _calls.discard(token)
        if not _calls and gc.get_threshold()[0] == _THRESHOLD:
            gc.set_threshold(_DEFAULT_THRESHOLD)
