"""Tunes how much freed memory a worker keeps for reuse, and releases it when Dask's memory limit is near."""

import ctypes
import platform
import shutil
import threading

import psutil
from dask.utils import format_bytes
from distributed import get_worker

from locograd._backends.namespace import HOST
from locograd._base.errors import MemoryBudgetError
from locograd._runtime.dask import adapter

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SHORT = 0.65  # of the memory limit: just below where Dask spills, and then pauses
_FULL = 0.75  # what a task may bring it to
_PAUSED = 0.8
_FEW_CHUNKS = 64 << 20
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory(budget: int) -> None:
    few_chunks = min(budget // 3, _FEW_CHUNKS)  # on a small worker, a mere share would hold no chunk
    HOST.pool.limit = min(max(budget // 6, few_chunks), 1 << 30)
    if _GLIBC and threading.current_thread() is threading.main_thread():  # else it is a guest in the user's process
        # Dask has malloc return memory at once, so that every temporary array is paged in afresh.
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, min(max(budget // 16, few_chunks // 2), 1 << 30))
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, min(max(budget // 32, few_chunks // 4), 32 << 20))


def release_if_short(memory_limit: int, wanted: int = 0) -> None:
    if psutil.Process().memory_info().rss + wanted > _SHORT * memory_limit:
        HOST.release_idle_memory()
        if _GLIBC:
            _GLIBC.malloc_trim(0)


def spill_before_task(taken: int, wanted: int) -> None:
    """Spills before a task that was given `taken` bytes allocates `wanted`. Dask would spill only afterwards."""
    worker = get_worker()
    limit = adapter.memory_limit_of(worker)
    while True:
        release_if_short(limit, wanted)
        excess = psutil.Process().memory_info().rss + wanted - int(_FULL * limit)
        if excess <= 0:
            return
        if not (written := adapter.start_on_loop(worker, adapter.spill(worker, excess, taken)).result()):
            break
    # Dask only logs that it cannot spill. It would then pause the worker for good, or its nanny would kill it.
    if written is None and excess > (_PAUSED - _FULL) * limit:
        free = shutil.disk_usage(worker.local_directory).free
        raise MemoryBudgetError(
            f"worker {worker.address} is short of memory, and cannot spill to {worker.local_directory}, where "
            f"{format_bytes(free)} are free. Name a larger disk with the workers' local_directory, or Dask's "
            "temporary-directory setting; if distributed.worker.memory.max-spill is set, raise it"
        )
