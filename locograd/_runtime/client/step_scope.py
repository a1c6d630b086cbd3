"""Two changes to the client's Python, for steps that make and drop thousands of objects."""

import _thread
import gc
import sys
import threading
from functools import cache
from typing import Any

_PYTHONS_OWN = (700, 2000)  # before and since 3.13
_THRESHOLD = 30_000
_SECONDS_TO_LEAVE_A_FINALIZER = 0.01


@cache
def prepare_for_steps() -> None:
    _collect_less_often()
    _repeat_lost_interrupts()


def _collect_less_often() -> None:
    """Graphs have no cycles, yet walking them took a third of the client's time. A program's own threshold stays."""
    young, *older = gc.get_threshold()
    if young in _PYTHONS_OWN:
        gc.set_threshold(_THRESHOLD, *older)


def _repeat_lost_interrupts() -> None:
    """Python drops a Ctrl-C that lands in a finalizer, and a step runs hundreds of those."""
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(_SECONDS_TO_LEAVE_A_FINALIZER, _thread.interrupt_main).start()
        else:
            report(unraisable)

    sys.unraisablehook = hook
