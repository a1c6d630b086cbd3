"""Counts the chunks that this process has finished for each run, and stops those of a run that was given up.

One task may work through thousands of chunks, so neither can be left to Dask, which sees whole tasks.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_MOST_RUNS = 64


@dataclass
class ProgressCounter:
    chunks: int = 0
    is_cancelled: bool = False


class Cancelled(Exception):
    """Ends a task whose result nobody waits for."""


_current: ContextVar[ProgressCounter | None] = ContextVar("tally", default=None)
_lock = threading.Lock()
_tallies: dict[Hashable, ProgressCounter] = {}


def counter_for(run: Hashable) -> ProgressCounter:
    with _lock:
        tally = _tallies[run] = _tallies.pop(run, ProgressCounter())
        if len(_tallies) > _MOST_RUNS:
            del _tallies[next(iter(_tallies))]
        return tally


def call_with_counter(tally: ProgressCounter, function: Callable[..., _Item], *arguments: Any) -> _Item:
    token = _current.set(tally)
    try:
        return function(*arguments)
    finally:
        _current.reset(token)


def count_chunks(points: Iterable[_Item]) -> Iterator[_Item]:
    tally = _current.get() or ProgressCounter()
    for point in points:
        if tally.is_cancelled:
            raise Cancelled
        yield point
        tally.chunks += 1
