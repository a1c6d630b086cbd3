"""Writes LLVM's assembly language, in which arithmetic on `Value`s is spelled with Python's operators.

Vectors are explicit. So a kernel is vectorised whatever the optimiser thinks of it, its order of additions is
the same on every processor, and it compiles in a fraction of the time that the same loop in Python would take.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from locograd._base.dtypes import BOOL, INT64, DType

Operand: TypeAlias = "Value | float"

# The instruction for floats, integers and booleans.
_ARITHMETIC = {
    "+": ("fadd", "add", "or"),
    "-": ("fsub", "sub", "xor"),
    "*": ("fmul", "mul", "and"),
    "/": ("fdiv", "", ""),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", ""),
    ">>": ("", "ashr", ""),
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_BYTE = np.dtype("uint8")


def _type(dtype: DType, lanes: int = 1) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    scalar = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _operator(symbol: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.like(other).binary(symbol, self) if reflected else self.binary(symbol, other)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A number, or `lanes` of them, in the function that `code` is writing."""

    code: Code
    name: str
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __or__, __lshift__, __rshift__ = _operator("&"), _operator("|"), _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<"), _operator(">")

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.lanes)} {self.name}"

    def __neg__(self) -> Value:
        return self._then(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "i" else self

    def _then(self, instruction: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        return self.code.value(instruction, self.dtype if dtype is None else dtype, lanes or self.lanes)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype, self.lanes)

    def binary(self, symbol: str, other: Operand) -> Value:
        kind, operands = self.dtype.kind, f"{self}, {self.like(other).name}"
        if symbol in _ARITHMETIC:
            return self._then(f"{_ARITHMETIC[symbol][{'f': 0, 'b': 2}.get(kind, 1)]} {operands}")
        if kind == "f":
            return self._then(f"fcmp {'u' if symbol == '!=' else 'o'}{_COMPARISONS[symbol]} {operands}", BOOL)
        sign = "" if symbol in ("==", "!=") else "s" if kind == "i" else "u"
        return self._then(f"icmp {sign}{_COMPARISONS[symbol]} {operands}", BOOL)

    def select(self, yes: Operand, no: Operand) -> Value:
        model = yes if isinstance(yes, Value) else no
        assert isinstance(model, Value)
        return model._then(f"select {self}, {model.like(yes)}, {model.like(no)}")

    def intrinsic(self, name: str, *others: Operand) -> Value:
        suffix = f"{f'v{self.lanes}' * (self.lanes > 1)}f{8 * self.dtype.itemsize}"
        return self.call(f"llvm.{name}.{suffix}", *others)

    def call(self, function: str, *others: Operand) -> Value:
        kind, operands = _type(self.dtype, self.lanes), [self, *map(self.like, others)]
        self.code.declarations[f"declare {kind} @{function}({', '.join([kind] * len(operands))})"] = None
        return self._then(f"call {kind} @{function}({', '.join(map(str, operands))})")

    def astype(self, dtype: DType) -> Value:
        source = self.dtype
        if source == dtype:
            return self
        if dtype == BOOL:
            return self.binary("!=", 0)
        widens = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == dtype.kind == "f":
            instruction = "fpext" if widens else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif source.kind == "f":
            return self._truncated(dtype)
        elif widens:
            instruction = "sext" if source.kind == "i" else "zext"
        else:
            instruction = "bitcast" if dtype.itemsize == source.itemsize else "trunc"
        return self._then(f"{instruction} {self} to {_type(dtype, self.lanes)}", dtype)

    def _truncated(self, dtype: DType) -> Value:
        """Narrow integers wrap around, as NumPy's do. What no integer can hold gives an arbitrary one."""
        wide = dtype if dtype.itemsize == 8 else INT64 if dtype == np.uint32 else np.dtype("int32")
        whole = self._then(f"fpto{'u' if wide.kind == 'u' else 's'}i {self} to {_type(wide, self.lanes)}", wide)
        return whole._then(f"freeze {whole}").astype(dtype)

    def view(self, dtype: DType) -> Value:
        return self._then(f"bitcast {self} to {_type(dtype, self.lanes)}", dtype)

    def bits(self) -> Value:
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    def spread(self, lanes: int) -> Value:
        """This number in every lane."""
        if lanes == self.lanes:
            return self
        first = self._then(f"insertelement {_type(self.dtype, lanes)} undef, {self}, i32 0", lanes=lanes)
        return first._shuffled([0] * lanes)

    def halves(self) -> tuple[Value, Value]:
        if self.lanes == 2:
            return self._lane(0), self._lane(1)
        lanes = list(range(self.lanes))
        return self._shuffled(lanes[: self.lanes // 2]), self._shuffled(lanes[self.lanes // 2 :])

    def each_lane(self, function: Callable[[Value], Value]) -> Value:
        if self.lanes == 1:
            return function(self)
        result = self
        for i in range(self.lanes):
            result = self._then(f"insertelement {result}, {function(self._lane(i))}, i32 {i}")
        return result

    def _lane(self, i: int) -> Value:
        return self._then(f"extractelement {self}, i32 {i}", lanes=1)

    def _shuffled(self, lanes: list[int]) -> Value:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._then(f"shufflevector {self}, {self}, {mask}", lanes=len(lanes))


@dataclass(frozen=True)
class Row:
    """Consecutive elements in memory, which need not be aligned."""

    code: Code
    pointer: str
    dtype: DType

    def _at(self, index: Operand, lanes: int) -> tuple[DType, str]:
        stored = _BYTE if self.dtype == BOOL else self.dtype
        one, many, offset = _type(stored), _type(stored, lanes), self.code.constant(0, INT64).like(index)
        element = self.code.emit(f"getelementptr {one}, {one}* {self.pointer}, {offset}")
        return stored, f"{many}* {self.code.emit(f'bitcast {one}* {element} to {many}*')}, align 1"

    def load(self, index: Operand = 0, lanes: int = 1) -> Value:
        stored, place = self._at(index, lanes)
        return self.code.value(f"load {_type(stored, lanes)}, {place}", stored, lanes).astype(self.dtype)

    def store(self, value: Value, index: Operand = 0) -> None:
        stored, place = self._at(index, value.lanes)
        self.code.lines.append(f"store {value.astype(stored)}, {place}")


class Variable:
    """A value that a loop changes."""

    def __init__(self, start: Value) -> None:
        self._start, self._type = start, _type(start.dtype, start.lanes)
        self._slot = f"%slot{len(start.code.slots)}"
        start.code.slots.append(f"{self._slot} = alloca {self._type}")
        self.set(start)

    def get(self) -> Value:
        start = self._start
        return start.code.value(f"load {self._type}, {self._type}* {self._slot}", start.dtype, start.lanes)

    def set(self, value: Value) -> None:
        value.code.lines.append(f"store {value}, {self._type}* {self._slot}")


class Code:
    """A function of 64-bit integers that gives nothing."""

    def __init__(self, parameters: int) -> None:
        self.lines: list[str] = []
        self.slots: list[str] = []
        self.declarations: dict[str, None] = {}
        self.parameters = [Value(self, f"%parameter{i}", INT64) for i in range(parameters)]

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int) -> Value:
        return Value(self, self.emit(instruction), dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        text = f"0x{struct.pack('>d', dtype.type(number)).hex()}" if dtype.kind == "f" else str(int(number))
        return Value(self, text if lanes == 1 else f"<{', '.join([f'{_type(dtype)} {text}'] * lanes)}>", dtype, lanes)

    def row(self, address: Value, dtype: DType) -> Row:
        return Row(self, self.emit(f"inttoptr {address} to {_type(_BYTE if dtype == BOOL else dtype)}*"), dtype)

    @contextmanager
    def loop(self, start: Operand, stop: Value, step: int = 1) -> Iterator[Value]:
        counter, name = Variable(stop.like(start)), f"loop{len(self.lines)}"
        self.lines += [f"br label %{name}", f"{name}:"]
        index = counter.get()
        goes_on = index < stop
        self.lines += [f"br {goes_on}, label %{name}.body, label %{name}.end", f"{name}.body:"]
        yield index
        counter.set(index + step)
        self.lines += [f"br label %{name}, !llvm.loop !0", f"{name}.end:"]

    def text(self) -> str:
        """The module, whose one function is called ``KERNEL``. Its loops are not unrolled, which only costs time."""
        head = f"define void @KERNEL({', '.join(map(str, self.parameters))}) noinline nounwind {{"
        tail = ["ret void", "}", "!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.disable_nonforced"}']
        return "\n".join([*self.declarations, head, *self.slots, *self.lines, *tail])
