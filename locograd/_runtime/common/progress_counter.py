"""Counts the chunks that this process has finished of each computation, and cancels abandoned ones.

One task may work through thousands of chunks, so neither can be left to Dask, which sees whole tasks.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

_Item = TypeVar("_Item")


@dataclass
class ProgressCounter:
    """One process's progress in one computation."""

    chunks: int = 0
    is_cancelled: bool = False


class Cancelled(Exception):
    """Ends a task whose result nobody waits for."""


_current: ContextVar[ProgressCounter | None] = ContextVar("progress_counter", default=None)
_lock = threading.Lock()
_recent_counter = lru_cache(maxsize=64)(lambda _: ProgressCounter())


def counter_for(key: Hashable) -> ProgressCounter:
    with _lock:  # or two threads could each make one
        return _recent_counter(key)


def call_with_counter(counter: ProgressCounter, function: Callable[..., _Item], *arguments: Any) -> _Item:
    context = copy_context()
    context.run(_current.set, counter)
    return context.run(function, *arguments)


def check_cancelled() -> None:
    """For an op that waits."""
    if (counter := _current.get()) and counter.is_cancelled:
        raise Cancelled


def count_chunks(points: Iterable[_Item]) -> Iterator[_Item]:
    """Yields `points` and counts each on the current counter. Raises once that is cancelled."""
    counter = _current.get() or ProgressCounter()
    for point in points:
        if counter.is_cancelled:
            raise Cancelled
        yield point
        counter.chunks += 1
