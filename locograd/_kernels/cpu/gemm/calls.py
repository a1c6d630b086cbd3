"""Describes all the calls of a planned product in one record array, so that Python starts them with one call.

A product leaves the caches cold, and there Python and numba's unpacking of arguments take ten times as long as usual.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, DType
from locograd._kernels.cpu.gemm.blocking import Blocking, blocking_for
from locograd._kernels.cpu.threads.pool import Tables

DONE, NOT_FINITE, MANY_ZEROS = range(3)  # how the calls ended
NO_OFFSETS = np.empty(0, np.int64)


class Call(NamedTuple):
    """One call of a kernel, for one shard of the right operand."""

    blocking: Blocking
    shard: int = 0  # or -1, if it only takes the sample
    adds: bool = False
    left_start: int = 0  # in bytes, of the terms that the shard meets
    out_start: int = 0  # in bytes, of the columns that it gives
    right_start: int = 0  # in bytes, of those columns in the shard
    sample: Array = NO_OFFSETS  # in the left operand: if it has `many_zeros`, nothing more is done
    many_zeros: int = 0
    checked: Array = NO_OFFSETS  # in the result, where it must then be finite


class Calls(NamedTuple):
    """A table with a `RECORD` for each call; or one for each thread's part."""

    dtype: DType
    length: int
    address: int
    shared: Tables | None  # instead of those, if there are several parts
    owned: object

    @staticmethod
    def of(*parts: Sequence[Call]) -> "Calls":
        tables = [np.array([tuple(_fields(call).values()) for call in calls], np.int64) for calls in parts]
        shared = Tables.of(tables) if len(parts) > 1 else None
        return Calls(parts[0][0].blocking.like.dtype, len(tables[0]), tables[0].ctypes.data, shared, (tables, parts))


def _fields(call: Call) -> dict[str, int]:
    """Those of a call and of its blocking. An array is its address, and its length under `n_` and its name."""
    fields: dict[str, int] = {}
    for name, value in (call.blocking._asdict() | call._asdict()).items():
        if isinstance(value, np.ndarray):
            fields |= {name: value.ctypes.data, f"n_{name}": len(value)}
        elif name != "blocking":
            fields[name] = value
    return fields


_ANY_CALL = Call(blocking_for((1,) * 6, 1, (0,) * 6, (0,) * 4, (0,) * 4, FLOAT32))
RECORD = np.dtype([(name, np.int64) for name in _fields(_ANY_CALL)], align=True)
