"""Describes all the calls of a planned product in one record array, so that Python starts them with one call.

A product leaves the caches cold, and there Python and numba's unpacking of arguments take ten times as long as usual.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._kernels.cpu.gemm.blocking import Blocking

DONE, MANY_ZEROS, NOT_FINITE = range(3)  # how the calls ended
NO_OFFSETS = np.empty(0, np.int64)


class Call(NamedTuple):
    """One call of a kernel, for one shard of the right operand."""

    blocking: Blocking
    shard: int = 0  # or -1, if it only takes the sample
    adds: bool = False
    left_start: int = 0  # in bytes, of the terms that the shard meets
    out_start: int = 0  # in bytes, of the columns that it gives
    sample: Array = NO_OFFSETS  # in the left operand: if it has `many_zeros`, nothing more is done
    many_zeros: int = 0
    checked: Array = NO_OFFSETS  # in the result, where it must then be finite


class Calls(NamedTuple):
    """`records` has the fields of each call and of its blocking, an array as its address and as `n_` and its name."""

    records: Array
    like: Array
    calls: Sequence[Call]  # which own those arrays

    @staticmethod
    def of(calls: Sequence[Call]) -> "Calls":
        rows = []
        for call in calls:
            row: dict[str, int] = {}
            for name, value in (call.blocking._asdict() | call._asdict()).items():
                if isinstance(value, np.ndarray):
                    row |= {name: value.ctypes.data, f"n_{name}": len(value)}
                elif name != "blocking":
                    row[name] = value
            rows.append(row)
        kind = np.dtype([(name, np.int64) for name in rows[0]], align=True)
        return Calls(np.array([tuple(row.values()) for row in rows], kind), calls[0].blocking.like, calls)
