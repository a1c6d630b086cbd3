"""Describes all the calls of a planned product in one table, so that Python starts them with one call.

A product leaves the caches cold, and there Python takes ten times as long as usual.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._kernels.cpu.gemm.blocking import Blocking
from locograd._kernels.cpu.threads.pool import Tables

DONE, NOT_FINITE, MANY_ZEROS, NO_MEMORY = range(4)  # how the calls ended
NO_OFFSETS = np.empty(0, np.int64)


class Call(NamedTuple):
    """One call of a kernel, for one shard of the right operand."""

    blocking: Blocking
    shard: int  # or -1, if it only takes the sample
    adds: bool
    left_start: int  # in bytes, of the rows and the terms that it takes
    right_start: int  # in bytes, of the columns that it takes
    out_start: int  # in elements
    pitch: int  # the length of the result's rows
    rounds: bool = False  # whether it completes sums that are then rounded to bfloat16
    sample: Array = NO_OFFSETS  # in the left operand: if it has `many_zeros`, nothing more is done
    many_zeros: int = 0
    checked: Array = NO_OFFSETS  # in the result, where it must then be finite
    exponent: int = 0  # the bits there that are all set if it is not


_ARRAYS = ("left_hints", "right_hints", "sample", "checked")
# The words of a call in the table. An array is its address, and then its length.
FIELDS = [word for name in Blocking._fields + Call._fields[1:] for word in [name, f"n_{name}"][: 1 + (name in _ARRAYS)]]


def tabulate(*parts: Sequence[Call]) -> Tables:
    """A table of calls for each thread."""
    tables = Tables.of([np.array([list(_words(call)) for call in calls], np.int64) for calls in parts])
    return tables._replace(owned=(tables.owned, parts))


def _words(call: Call) -> Iterator[int]:
    for value in (*call.blocking, *call[1:]):
        yield from (value.ctypes.data, len(value)) if isinstance(value, np.ndarray) else (value,)
