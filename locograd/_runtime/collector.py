"""Keeps Python's garbage collector from taking a third of the client's time while it trains."""

import gc
from functools import cache

_PYTHONS_OWN = (700, 2000)  # before and since 3.13
_THRESHOLD = 30_000


@cache
def collect_less_often() -> None:
    """A step's graph is thousands of objects without a cycle. Python would walk them several times, and the heap too.

    A threshold that the program has chosen is left alone.
    """
    young, *older = gc.get_threshold()
    if young in _PYTHONS_OWN:
        gc.set_threshold(_THRESHOLD, *older)
