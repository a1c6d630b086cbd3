"""The helper threads of this process, which run parts of a call while the caller runs the first.

The plan fixes the parts. Which thread runs one depends on timing, but no result does.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context, copy_context
from functools import cache
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._kernels.cpu.native import TableKernel
from locograd._kernels.cpu.threads import board


class Tables(NamedTuple):
    """The table of each part, for a `TableKernel`."""

    parts: int
    address: int  # of each one's length and address
    first: tuple[int, int]
    owned: object

    @staticmethod
    def of(tables: Sequence[Array]) -> "Tables":
        index = np.array([(len(table), table.ctypes.data) for table in tables], np.int64)
        return Tables(len(tables), index.ctypes.data, tuple(index[0].tolist()), (index, tables))


def run_tables(kernel: TableKernel, tables: Tables, arrays: tuple[Array, ...]) -> int:
    """Calls `kernel` with each table, and gives the greatest result. It is one native call, which Ctrl-C waits for."""
    if tables.parts == 1:
        return kernel.call(*tables.first, id(arrays))
    pool = _pool()
    pool.prepare(tables.parts)
    return pool.run_parts(pool.address, kernel.address, tables.parts, tables.address, id(arrays))


def run_functions(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Their results, or the error of one that fails. They must write to nothing that outlasts a failure.

    After an error or Ctrl-C, those that have begun run to their end, unheeded.
    """
    pool, parts = _pool(), len(functions)
    job = _Job(next(pool.numbers), copy_context(), dict(enumerate(functions)), {}, {})
    try:
        pool.prepare(parts)
        for part in range(1, parts):
            pool.jobs[part].append(job)
            pool.words[part * board.SLOT_WORDS + board.BELL] = 1
        for part in range(parts):
            if function := job.waiting.pop(part, None):
                job.results[part] = function()
        for part in range(1, parts):
            while part not in job.results and part not in job.errors:  # here Python can see a signal
                pool.wait_for(pool.address, part, job.number)
            if part in job.errors:
                raise job.errors.pop(part)
        return [job.results.pop(part) for part in range(parts)]
    finally:
        job.waiting.clear()


class _Job(NamedTuple):
    number: int
    context: Context
    waiting: dict[int, Callable[[], Any]]  # whoever pops a part runs it
    results: dict[int, Any]
    errors: dict[int, BaseException]


def _take_part(jobs: deque[_Job], part: int) -> int:
    """Runs this part of the first job in which it still waits, and gives that job's number."""
    with suppress(IndexError):
        while not (function := (job := jobs.popleft()).waiting.pop(part, None)):
            pass
        try:
            job.results[part] = job.context.copy().run(function)
        except BaseException as error:
            job.errors[part] = error
        return job.number
    return 0


class _Pool:
    def __init__(self) -> None:
        slots = board.new_board()
        self.words, self.address = slots.ravel().data, slots.ctypes.data
        self.run_parts, self._serve, self.wait_for = map(board.compiled, (board.run_parts, board.serve, board.wait_for))
        self.jobs: list[deque[_Job]] = [deque() for _ in slots]
        self.numbers = count(1)
        self._alarms: dict[int, SimpleQueue[None]] = {}
        self._awake: set[int] = set()

    def prepare(self, parts: int) -> None:
        """Starts or wakes the helpers, without waiting for them."""
        for part in range(1, parts):
            if part not in self._awake:
                if part not in self._alarms:
                    with suppress(RuntimeError):  # the process may have no more threads
                        threading.Thread(target=self._help, args=(part,), name="locograd-kernels", daemon=True).start()
                if alarm := self._alarms.get(part):
                    alarm.put(None)
                else:
                    self.jobs[part].clear()

    def _help(self, part: int) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        if self._alarms.setdefault(part, alarm) is not alarm:
            return  # two callers have started one
        jobs = self.jobs[part]
        while True:
            self._awake.add(part)
            while not alarm.empty():
                alarm.get()
            while self._serve(self.address, part, _take_part(jobs, part)) or jobs:
                pass
            self._awake.discard(part)
            alarm.get()


_pool = cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
