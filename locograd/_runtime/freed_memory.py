"""How much freed memory a worker keeps for reuse. Dask counts it against the worker's limit."""

import ctypes
import platform

import psutil

from locograd._backend import HOST

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SHORT = 0.65  # of the memory limit: just below where Dask spills, and then pauses
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(budget: int) -> None:
    HOST.pool.limit = min(budget // 6, 1 << 30)
    if _GLIBC:
        # Dask has malloc return memory at once, so that every temporary array is paged in afresh.
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(budget // 16, 1 << 30))
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(budget // 32, 32 << 20))


def give_back_if_short(memory_limit: int) -> None:
    if psutil.Process().memory_info().rss > _SHORT * memory_limit:
        HOST.pool.clear()
        if _GLIBC:
            _GLIBC.malloc_trim(0)
