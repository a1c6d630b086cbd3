"""A planned convolution as data: loops of steps, each of which calls a small compiled routine with tables of offsets.

Routines know no shapes, so a few serve all convolutions, and each is compiled when a plan first needs it. The driver of
the loops is native too, since Python is slow in the cold caches that a convolution leaves. Offsets are in bytes.
"""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INT64
from locograd._kernels.cpu.native import native_function
from locograd._kernels.cpu.simd.values import BYTE, VECTOR_BYTES, Pointer, Value, Variable, data_address, items_of

IMAGES, OTHER, RESULT, SCRATCH, ABSOLUTE = range(5)  # what an offset counts from; `OTHER` is the second operand
NOT_FINITE, HAS_ZERO = 1, 2  # the flags that routines raise
LINE_BYTES = 64
_MOVING = 3  # arrays in which a loop moves
_NEXT, _HINT, _PACE, _FLAGS = 5, 8, 9, 10  # words of the state, after where the arrays start in this iteration
_STEP_WORDS, _LOOP_WORDS = 20, 6
_ONCE, _NO_HINTS = np.zeros((1, _MOVING), INT64), np.zeros(0, INT64)


class Address(NamedTuple):
    array: int
    offset: int = 0

    def at(self, offset: int) -> "Address":
        return Address(self.array, self.offset + int(offset))


class Table(NamedTuple):
    """An array of integers, as a routine sees it."""

    start: Pointer
    length: Value

    @contextmanager
    def entries(self, words: int, together: int = 1) -> Iterator[Pointer]:
        with self.start.code.loop(0, self.length * words, words * together) as index:
            yield self.start + index


class State(NamedTuple):
    """What the driver shares with the routines."""

    words: Pointer

    def flag(self, flag: int, condition: Value) -> None:
        self.words.store(self.words.load(_FLAGS) | condition.astype(INT64) * flag, _FLAGS)

    def prefetch(self) -> None:
        """Ask for the next few lines of what the next iteration needs. A burst would hold the arithmetic up."""
        code, first, pace = self.words.code, self.words.load(_HINT), self.words.load(_PACE)
        with Table(code.pointer(first, INT64), pace).entries(1) as entry:
            hint = entry.load()
            code.pointer(self.words.load((hint & 3) + _NEXT) + hint, BYTE).prefetch()
        self.words.store(first + pace * 8, _HINT)


class Step(NamedTuple):
    words: list[int]  # the routine's address, and its arguments
    tables: list[Array]  # which the words point into
    prefetches: int  # how often the routine calls `State.prefetch`


class Loop(NamedTuple):
    """Steps that run once for each row of `shifts`, which moves the operands and the result."""

    steps: Sequence[Step]
    shifts: Array = _ONCE
    hints: Array = _NO_HINTS  # the cache lines that an iteration touches: each an offset, plus the number of its array


def step(routine: Callable[..., None], variant: Hashable, *arguments: Any, prefetches: int = 0) -> Step:
    """A call of the code that ``routine(variant, state, *arguments)`` emits.

    It gets a pointer to bytes for an `Address`, a `Table` for an array, and a `Value` for an integer.
    """
    words, tables, kinds = list[int](), [], ""
    for argument in arguments:
        if isinstance(argument, Address):
            words += argument
            kinds += "a"
        elif isinstance(argument, np.ndarray):
            tables.append(np.ascontiguousarray(argument, INT64))
            words += tables[-1].ctypes.data, len(argument)
            kinds += "t"
        else:
            words.append(argument)
            kinds += "i"
    return Step([_compile(routine, variant, kinds), *words, *[0] * (_STEP_WORDS - 1 - len(words))], tables, prefetches)


@cache
def _compile(routine: Callable[..., None], variant: Hashable, kinds: str) -> int:
    def emit(record: Value, state: Value) -> None:
        code = record.code
        words = (code.pointer(record, INT64).load(i) for i in range(1, _STEP_WORDS))
        starts, arguments = code.pointer(state, INT64), list[Any]()
        for kind in kinds:
            word = next(words)
            if kind == "a":
                arguments.append(code.pointer(starts.load(word) + next(words), BYTE))
            else:
                arguments.append(Table(code.pointer(word, INT64), next(words)) if kind == "t" else word)
        routine(variant, State(starts), *arguments)

    return native_function(emit, 2, f"{routine.__module__}.{routine.__name__} {variant} {kinds}")


class Program:
    """Loops over two operands, a result and scratch memory. Once it is built, any number of threads may run it."""

    def __init__(self) -> None:
        self._scratch_bytes, self._tables = 0, list[Any]()
        self._loops = np.zeros((0, _LOOP_WORDS), INT64)
        self._address, self._driver = 0, _driver()

    def allocate(self, nbytes: int) -> Address:
        """Whole vectors of scratch memory, and a spare one for a load that overhangs."""
        start = self._scratch_bytes
        self._scratch_bytes += nbytes + -nbytes % VECTOR_BYTES + VECTOR_BYTES
        return Address(SCRATCH, start)

    def add(self, steps: Sequence[Step], shifts: Array = _ONCE, hints: Array = _NO_HINTS) -> None:
        """Append a `Loop`."""
        if not steps:
            return
        records, shifts = np.array([step.words for step in steps], INT64), np.concatenate([shifts, shifts[-1:]])
        prefetches = sum(step.prefetches for step in steps)
        pace = -(-len(hints) // prefetches) if prefetches else 0
        hints = np.concatenate([hints, hints[-1:].repeat(max(0, pace * prefetches - len(hints)))])
        loop = records.ctypes.data, len(records), shifts.ctypes.data, len(shifts) - 1, hints.ctypes.data, pace
        self._tables += records, shifts, hints, [step.tables for step in steps]
        self._loops = np.concatenate([self._loops, [loop]])
        self._address = self._loops.ctypes.data

    def run(self, xp: Namespace, images: Array, other: Array, result: Array, stops: int) -> int:
        """Gives the flags among `stops` that a loop raised, after which the rest was not run."""
        arrays = images, other, result, xp.empty((self._scratch_bytes + VECTOR_BYTES,), BYTE)
        flags: int = self._driver(self._address, len(self._loops), id(arrays), stops)
        return flags


@cache
def _driver() -> Any:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(native_function(_emit_driver, 4, __name__))


def _emit_driver(loops: Value, count: Value, tuple_id: Value, stops: Value) -> Value:
    code, builder, word = count.code, count.code.builder, count.llvm.type
    state = Pointer(code, builder.alloca(word, _FLAGS + 1), INT64)
    starts = [data_address(items_of(tuple_id).load(i)) for i in range(ABSOLUTE)]
    state.store((starts[SCRATCH] + (VECTOR_BYTES - 1)) & -VECTOR_BYTES, SCRATCH)
    state.store(count.like(0), ABSOLUTE)
    state.store(count.like(0), _FLAGS)
    raised = Variable(count.like(0))
    with Table(code.pointer(loops, INT64), count).entries(_LOOP_WORDS) as loop:
        steps, shifts = (Table(code.pointer(loop.load(i), INT64), loop.load(i + 1)) for i in (0, 2))
        state.store(loop.load(5), _PACE)
        with code.when(raised.get() < 1), shifts.entries(_MOVING) as shift:
            for i in range(_MOVING):
                state.store(starts[i] + shift.load(i), i)
                state.store(starts[i] + shift.load(_MOVING + i), _NEXT + i)
            state.store(loop.load(4), _HINT)
            with steps.entries(_STEP_WORDS) as record:
                routine = builder.inttoptr(record.load().llvm, ir.FunctionType(word, [word] * 2).as_pointer())
                builder.call(routine, [record.address.llvm, state.address.llvm])
        raised.set(state.load(_FLAGS) & stops)
    return raised.get()


def offsets_of(*axes: Array) -> Array:
    """Every sum of one offset from each axis, in C order."""
    return reduce(np.add.outer, (np.asarray(axis, INT64) for axis in axes)).ravel()


def pairs(first: Array, second: Array) -> Array:
    return np.stack([first, second], 1)


def in_multiples(table: Array, count: int) -> Array:
    """`table`, with its last entry repeated up to a multiple of `count`. Doing that one again does no harm."""
    return np.concatenate([table, table[-1:].repeat(-len(table) % count, 0)]) if len(table) % count else table
