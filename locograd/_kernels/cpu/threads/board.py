"""The native side of the thread pool: a *board* of 64-bit words, on which callers leave parts for the helper threads.

Each helper has a *slot*, which goes from free to filling, ready, running, done and free again. A caller runs whatever
no helper has begun, so a helper that is asleep, busy or gone costs only time. Nothing here takes the GIL.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from locograd._backends.namespace import Array
from locograd._base.dtypes import BOOL, INT64
from locograd._kernels.cpu.compiler import helper
from locograd._kernels.cpu.simd.intrinsics import intrinsic
from locograd._kernels.cpu.simd.values import INT32, Value, Variable, llvm_type
from locograd._kernels.splits import MOST_THREADS

SLOT_WORDS = 16  # two cache lines, since they are fetched in pairs
BELL, FINISHED = 6, 7  # words of a slot: one calls its helper back to Python, and one has the job that it did there
FAILED = -1  # what a kernel gives that could not allocate its scratch
_SLOT_BYTES = 8 * SLOT_WORDS
_FUNCTION, _COUNT, _TABLE, _ARRAYS, _RESULT = range(8, 48, 8)  # in bytes; the state comes first
_FREE, _FILLING, _READY, _RUNNING, _DONE = range(5)
_SPINS = 256  # looks at a word, between which the core is not offered to others
_PATIENCE = 4000 * _SPINS  # a few milliseconds


def new_board() -> Array:
    """A row for each thread. A caller needs no slot, so the first row has the function that yields the core."""
    words = np.zeros((MOST_THREADS + 1) * SLOT_WORDS, np.int64)
    start = -words.ctypes.data % _SLOT_BYTES // 8
    board = words[start : start + MOST_THREADS * SLOT_WORDS].reshape(MOST_THREADS, SLOT_WORDS)
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    board[0, 0] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return board


def run_parts(board: int, function: int, parts: int, tables: int, arrays: int) -> int:
    """Calls ``function(count, table, arrays)`` for each pair at `tables`. Gives the greatest result, or `FAILED`."""
    held = 0
    for part in range(1, parts):
        slot = board + part * _SLOT_BYTES
        if _replace(slot, _FREE, _FILLING):
            held |= 1 << part
            _write(slot + _FUNCTION, function)
            _write(slot + _COUNT, _read(tables + 16 * part))
            _write(slot + _TABLE, _read(tables + 16 * part + 8))
            _write(slot + _ARRAYS, arrays)
            _write(slot, _READY)
    least = most = 0
    for part in range(parts):
        slot = board + part * _SLOT_BYTES
        if held >> part & 1:
            _run_if_ready(slot)
        else:
            result = _call_kernel(function, _read(tables + 16 * part), _read(tables + 16 * part + 8), arrays)
            least, most = min(least, result), max(most, result)
    for part in range(1, parts):
        slot = board + part * _SLOT_BYTES
        if held >> part & 1:
            while not wait_for(board, slot, _DONE):
                pass
            least, most = min(least, _read(slot + _RESULT)), max(most, _read(slot + _RESULT))
            _write(slot, _FREE)
    return FAILED if least < 0 else most


def serve(board: int, part: int, finished: int) -> bool:
    """A helper's loop. Gives True when its bell rings, and False when it has long been idle.

    It first notes the job that it has `finished`. By then it has let go of the GIL, which the caller will want next.
    """
    slot, idle = board + part * _SLOT_BYTES, 0
    _write(slot + 8 * FINISHED, finished)
    while idle < _PATIENCE:
        if _read(slot + 8 * BELL):
            _write(slot + 8 * BELL, 0)
            return True
        idle = 0 if _run_if_ready(slot) else idle + 1
        if idle % _SPINS == _SPINS - 1:
            _call_plain(_read(board))
    return False


@helper
def wait_for(board: int, address: int, value: int) -> bool:
    """Whether a word takes on a value soon."""
    for turn in range(1, _PATIENCE):
        if _read(address) == value:
            return True
        if turn % _SPINS == 0:
            _call_plain(_read(board))
    return False


@helper
def _run_if_ready(slot: int) -> bool:
    if _read(slot) != _READY or not _replace(slot, _READY, _RUNNING):
        return False
    result = _call_kernel(_read(slot + _FUNCTION), _read(slot + _COUNT), _read(slot + _TABLE), _read(slot + _ARRAYS))
    _write(slot + _RESULT, result)
    _write(slot, _DONE)
    return True


@intrinsic(lambda address: types.int64)
def _read(address: Any) -> Any:
    code = address.code
    return Value(code, code.builder.load_atomic(code.pointer(address, INT64).llvm, "acquire", 8), INT64)


@intrinsic()
def _write(address: Any, value: Any) -> None:
    code = address.code
    code.builder.store_atomic(value.llvm, code.pointer(address, INT64).llvm, "release", 8)


@intrinsic(lambda address, old, new: types.boolean)
def _replace(address: Any, old: Any, new: Any) -> Any:
    code = address.code
    outcome = code.builder.cmpxchg(code.pointer(address, INT64).llvm, old.llvm, new.llvm, "acq_rel", "acquire")
    return Value(code, code.builder.extract_value(outcome, 1), BOOL)


def _call(function: Value, *arguments: Any) -> Value:
    builder, kind = function.code.builder, ir.FunctionType(llvm_type(INT32), [each.type for each in arguments])
    return Value(function.code, builder.call(builder.inttoptr(function.llvm, kind.as_pointer()), arguments), INT32)


@intrinsic()
def _call_plain(function: Any) -> None:
    _call(function)


@intrinsic(lambda function, count, table, arrays: types.int64)
def _call_kernel(function: Any, count: Any, table: Any, arrays: Any) -> Any:
    """In numba's convention, a function first takes where to put its result and its error, and returns a status."""
    result, error = (Variable(count.like(0)) for _ in range(2))
    status = _call(function, result.slot, error.slot, count.llvm, table.llvm, arrays.llvm)
    return status.binary("==", 0).select(result.get(), FAILED)
