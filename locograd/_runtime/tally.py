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
class Tally:
    chunks: int = 0
    is_cancelled: bool = False


class Cancelled(Exception):
    """Ends a task whose result nobody waits for."""


_current: ContextVar[Tally | None] = ContextVar("tally", default=None)
_lock = threading.Lock()
_tallies: dict[Hashable, Tally] = {}


def tally_of(run: Hashable) -> Tally:
    with _lock:
        tally = _tallies[run] = _tallies.pop(run, Tally())
        if len(_tallies) > _MOST_RUNS:
            del _tallies[next(iter(_tallies))]
        return tally


def counting(tally: Tally, function: Callable[..., _Item], *arguments: Any) -> _Item:
    token = _current.set(tally)
    try:
        return function(*arguments)
    finally:
        _current.reset(token)


def counted(points: Iterable[_Item]) -> Iterator[_Item]:
    tally = _current.get() or Tally()
    for point in points:
        if tally.is_cancelled:
            raise Cancelled
        yield point
        tally.chunks += 1
