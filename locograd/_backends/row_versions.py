"""Replaces a few rows of a large array in time proportional to those rows, and yet leaves the array as it was.

Each result is a new *version*, in memory of its own. That is the memory of an earlier version which nobody holds any
more, brought up to date by copying the rows that have changed since.
"""

import weakref
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from locograd._backends.pool import fresh_memory

_SMALLEST = 1 << 20  # bytes: a smaller array is copied sooner than its versions are tracked
_MOST_CHANGES = 128  # whose rows are remembered
_WITH_VALUES = 4  # of those, the latest: to read scattered rows again takes as long as to write them
# A jitted trainer lets go of the versions of a whole message at once: of up to 32 steps, or of 64 MiB.
_FEWEST_IDLE, _MOST_IDLE, _IDLE_BYTES = 4, 34, 64 << 20
_LATEST: dict[int, "_History"] = {}  # by the id of each history's latest version. Whoever pops one owns it


class _History:
    """The rows in which each of an array's last versions differs from the one before, and the memory of dead ones."""

    def __init__(self, nbytes: int) -> None:
        self.number = 0  # of the latest version, from 1
        self.changes: deque[Any] = deque(maxlen=_MOST_CHANGES)
        self.values: deque[Any] = deque(maxlen=_WITH_VALUES)
        self.idle: deque[tuple[int, memoryview]] = deque(maxlen=min(_FEWEST_IDLE + _IDLE_BYTES // nbytes, _MOST_IDLE))

    def copy_of(self, latest: Any) -> tuple[memoryview, Any]:
        try:
            number, memory = self.idle.pop()
        except IndexError:
            number, memory = 0, fresh_memory(latest.nbytes)
        result = np.ndarray(latest.shape, latest.dtype, memory)  # its views refer to it, since its base is no array
        missed = list(islice(reversed(self.changes), self.number - number))
        if number and len(missed) == self.number - number and 4 * sum(map(len, missed)) < len(latest):
            for age, rows in reversed(list(enumerate(missed))):
                _put(result, rows, self.values[~age] if age < len(self.values) else latest.take(rows, 0))
        else:
            result[...] = latest
        return memory, result

    def add(self, version: Any, memory: memoryview, rows: Any, values: Any) -> None:
        self.number += 1
        self.changes.append(rows)
        self.values.append(values)
        weakref.finalize(version, self._retire, id(version), self.number, memory).atexit = False
        _LATEST[id(version)] = self

    def _retire(self, key: int, number: int, memory: memoryview) -> None:
        if _LATEST.pop(key, None):  # no version can follow, so those that are left need no spare memory
            self.idle = deque(maxlen=0)
        self.idle.append((number, memory))


def with_rows(array: Any, rows: Any, values: Any) -> Any:
    """A copy of a matrix in which the distinct `rows` are `values`. Nobody may write to it, nor to the arguments."""
    if array.nbytes < _SMALLEST:
        _put(result := array.copy(), rows, values)
        return result
    owner = array.base if isinstance(array.base, np.ndarray) else array
    is_whole = (array.shape, array.strides, array.dtype) == (owner.shape, owner.strides, owner.dtype)
    history = (_LATEST.pop(id(owner), None) if is_whole else None) or _History(array.nbytes)
    memory, result = history.copy_of(array)
    _put(result, rows, values)
    history.add(result, memory, rows, values)
    return result


def _put(array: Any, rows: Any, values: Any) -> None:
    """NumPy moves a row that is one element several times as fast."""
    row = np.dtype((np.void, array.strides[0]))
    array.view(row)[:, 0][rows] = np.ascontiguousarray(values, array.dtype).view(row)[:, 0]


def drop_idle_versions() -> None:
    with suppress(RuntimeError):  # a step changed the histories meanwhile; the next call will do
        for history in _LATEST.values():
            history.idle.clear()
