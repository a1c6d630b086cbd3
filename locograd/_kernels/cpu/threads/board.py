"""The native side of the thread pool: a *board* of 64-bit words, on which callers leave parts for the helper threads.

Each helper has a *slot*, which goes from free to filling, ready, running, done and free again. A caller runs whatever
no helper has begun, so a helper that is asleep, busy or gone costs only time. Nothing here takes the GIL.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import BOOL, INT64
from locograd._kernels.cpu.native import native_function
from locograd._kernels.cpu.simd.values import Operand, Pointer, Value, Variable
from locograd._kernels.splits import MOST_THREADS

SLOT_WORDS = 16  # two cache lines, since they are fetched in pairs
# After the state and a part come a word that calls the helper back to Python, and the job that it last did there.
_STATE, _FUNCTION, _COUNT, _TABLE, _ARRAYS, _RESULT, BELL, FINISHED = range(8)
_FREE, _FILLING, _READY, _RUNNING, _DONE = range(5)
_SPINS = 256  # looks at a word, between which the core is not offered to others
_PATIENCE = 4000 * _SPINS  # a few milliseconds


def new_board() -> Array:
    """A row for each thread. A caller needs no slot, so the first row has the function that yields the core."""
    words = np.zeros((MOST_THREADS + 1) * SLOT_WORDS, np.int64)
    start = -words.ctypes.data // 8 % SLOT_WORDS
    board = words[start : start + MOST_THREADS * SLOT_WORDS].reshape(MOST_THREADS, SLOT_WORDS)
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    board[0, 0] = ctypes.cast(function, ctypes.c_void_p).value or 0
    return board


@cache
def compiled(emit: Callable[..., Value | None]) -> Callable[..., int]:
    """One of the three functions below, on Python's integers."""
    arity = emit.__code__.co_argcount
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arity + 1))(
        native_function(emit, arity, f"{__name__} {emit.__name__}")
    )


def run_parts(board: Value, function: Value, parts: Value, tables: Value, arrays: Value) -> Value:
    """Calls ``function(count, table, arrays)`` for each pair at `tables`, and gives the greatest result."""
    code, held, most = board.code, Variable(board.like(0)), Variable(board.like(0))

    def table_of(part: Value) -> list[Value]:
        return [code.pointer(tables, INT64).load(2 * part + i) for i in range(2)]

    def is_held(part: Value) -> Value:
        return (held.get() >> part & 1) > 0

    def note(result: Value) -> None:
        most.set((result > most.get()).select(result, most.get()))

    with code.loop(1, parts) as part, code.when(_replace(slot := _slot(board, part), _FREE, _FILLING)):
        held.set(held.get() | board.like(1) << part)
        for word, value in enumerate([function, *table_of(part), arrays], _FUNCTION):
            slot.store(value, word)
        _write(slot, _STATE, _READY)
    with code.loop(0, parts) as part, code.builder.if_else(is_held(part).llvm) as (posted, own):
        with posted:
            _run_if_ready(_slot(board, part))
        with own:
            note(function.call_at(*table_of(part), arrays))
    with code.loop(1, parts) as part, code.when(is_held(part)):
        slot = _slot(board, part)
        with _polling(board, lambda turn: _read(slot, _STATE).binary("!=", _DONE)):
            pass
        note(slot.load(_RESULT))
        _write(slot, _STATE, _FREE)
    return most.get()


def serve(board: Value, part: Value, finished: Value) -> Value:
    """A helper's loop. Gives 1 when its bell rings, and 0 when it has long been idle.

    It first notes the job that it has `finished`. By then it has let go of the GIL, which the caller will want next.
    """
    slot = _slot(board, part)
    _write(slot, FINISHED, finished)
    with _polling(board, lambda turn: (turn < _PATIENCE) & (_read(slot, BELL) < 1)) as turn:
        turn.set(_run_if_ready(slot).select(0, turn.get()))
    return _replace(slot + BELL, 1, 0).astype(INT64)


def wait_for(board: Value, part: Value, job: Value) -> None:
    """Waits, but not for long, until a helper notes that it has finished a job."""
    with _polling(board, lambda turn: (turn < _PATIENCE) & _read(_slot(board, part), FINISHED).binary("!=", job)):
        pass


@contextmanager
def _polling(board: Value, goes_on: Callable[[Value], Value]) -> Iterator[Variable]:
    """A loop that counts its turns, and now and then offers the core to others."""
    code, builder, turn = board.code, board.code.builder, Variable(board.like(0))
    head, body, end = (builder.append_basic_block(name) for name in ("poll", "body", "end"))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(goes_on(turn.get()).llvm, body, end)
    builder.position_at_end(body)
    yield turn
    turn.set(turn.get() + 1)
    with code.rarely((turn.get() & _SPINS - 1) < 1):
        code.pointer(board, INT64).load().call_at()
    builder.branch(head)
    builder.position_at_end(end)


def _run_if_ready(slot: Pointer) -> Value:
    code, is_ready = slot.code, _read(slot, _STATE).binary("==", _READY)
    with code.when(is_ready), code.when(_replace(slot, _READY, _RUNNING)):
        function, *arguments = (slot.load(word) for word in (_FUNCTION, _COUNT, _TABLE, _ARRAYS))
        slot.store(function.call_at(*arguments), _RESULT)
        _write(slot, _STATE, _DONE)
    return is_ready


def _slot(board: Value, part: Value) -> Pointer:
    return board.code.pointer(board, INT64) + part * SLOT_WORDS


def _read(slot: Pointer, word: int) -> Value:
    return Value(slot.code, slot.code.builder.load_atomic((slot + word).llvm, "acquire", 8), INT64)


def _write(slot: Pointer, word: int, value: Operand) -> None:
    slot.code.builder.store_atomic(slot.address.like(value).llvm, (slot + word).llvm, "release", 8)


def _replace(word: Pointer, old: int, new: int) -> Value:
    """Whether it was `old`, and is now `new`."""
    code, values = word.code, [word.code.constant(number, INT64).llvm for number in (old, new)]
    return Value(
        code, code.builder.extract_value(code.builder.cmpxchg(word.llvm, *values, "acq_rel", "acquire"), 1), BOOL
    )
