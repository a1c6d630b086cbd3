"""Emits LLVM IR for explicit SIMD vectors: arithmetic on a `Value`, with Python's operators, appends instructions.

Since vectors are explicit, a kernel is vectorised whatever the optimiser thinks of it, its order of additions is the
same on every processor, and it compiles in a fraction of the time that numba takes for the same loop in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from locograd._base.dtypes import BOOL, FLOAT32, INT64, DType, bfloat16

VECTOR_BYTES = 64
BYTE, INT32 = np.dtype("uint8"), np.dtype("int32")

Operand: TypeAlias = "Value | float"

# The instruction for floats, integers and booleans.
_ARITHMETIC = {
    "+": ("fadd", "add", "or"),
    "-": ("fsub", "sub", "xor"),
    "*": ("fmul", "mul", "and"),
    "/": ("fdiv", "sdiv", ""),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", ""),
    ">>": ("", "ashr", ""),
}


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    scalar = {32: ir.FloatType, 64: ir.DoubleType}[bits]() if dtype.kind == "f" else ir.IntType(bits)
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


def _operator(symbol: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.like(other).binary(symbol, self) if reflected else self.binary(symbol, other)

    return method


@dataclass(eq=False)
class Value:
    """A scalar, or a vector of `lanes` numbers, in the function that `code` is emitting."""

    code: Code
    llvm: Any
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __or__, __lshift__, __rshift__ = _operator("&"), _operator("|"), _operator("<<"), _operator(">>")
    __lt__, __gt__ = _operator("<"), _operator(">")

    def __neg__(self) -> Value:
        return self._instruction("fneg") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def _instruction(self, name: str, *others: Operand) -> Value:
        """Append an instruction whose operands and result have one type. `IRBuilder` has no method for ``freeze``."""
        block = self.code.builder.block
        instruction = ir.Instruction(block, self.llvm.type, name, [self.llvm, *(self.like(x).llvm for x in others)])
        block.instructions.append(instruction)
        self.code.builder.position_at_end(block)
        return Value(self.code, instruction, self.dtype, self.lanes)

    def _convert(self, cast: Callable[..., Any], dtype: DType) -> Value:
        return Value(self.code, cast(self.llvm, llvm_type(dtype, self.lanes)), dtype, self.lanes)

    def like(self, other: Operand) -> Value:
        """`other` as a `Value`: a Python number takes this one's dtype and lanes."""
        return other if isinstance(other, Value) else self.code.constant(other, self.dtype, self.lanes)

    def binary(self, symbol: str, other: Operand) -> Value:
        kind, builder = self.dtype.kind, self.code.builder
        if symbol in _ARITHMETIC:
            return self._instruction(_ARITHMETIC[symbol][{"f": 0, "b": 2}.get(kind, 1)], other)
        if kind == "f":
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if kind == "i" else builder.icmp_unsigned
        return Value(self.code, compare(symbol, self.llvm, self.like(other).llvm), BOOL, self.lanes)

    def any(self) -> Value:
        """Whether some lane of this mask is set."""
        if self.lanes == 1:
            return self
        packed = self.code.builder.bitcast(self.llvm, ir.IntType(self.lanes))
        return Value(self.code, self.code.builder.icmp_unsigned("!=", packed, packed.type(0)), BOOL)

    def select(self, yes: Operand, no: Operand) -> Value:
        """``np.where(self, yes, no)``"""
        model = yes if isinstance(yes, Value) else no
        assert isinstance(model, Value)
        chosen = self.code.builder.select(self.llvm, model.like(yes).llvm, model.like(no).llvm)
        return Value(self.code, chosen, model.dtype, model.lanes)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        suffix = f"{f'v{self.lanes}' * (self.lanes > 1)}f{8 * self.dtype.itemsize}"
        return self.call(f"llvm.{name}.{suffix}", *others)

    def call(self, function: str, *others: Operand) -> Value:
        result = self.code.call(function, self.llvm.type, [self.llvm, *(self.like(x).llvm for x in others)])
        return Value(self.code, result, self.dtype, self.lanes)

    def call_at(self, *arguments: Value) -> Value:
        """Call the C function of 64-bit integers at this address."""
        builder, kind = self.code.builder, ir.FunctionType(self.llvm.type, [self.llvm.type] * len(arguments))
        result = builder.call(builder.inttoptr(self.llvm, kind.as_pointer()), [each.llvm for each in arguments])
        return Value(self.code, result, INT64)

    def astype(self, dtype: DType) -> Value:
        """A bfloat16 is held as its bits, which are the upper half of a float32's. It serves only to be converted."""
        source, builder = self.dtype, self.code.builder
        if source == dtype:
            return self
        if source == bfloat16:
            return (self._convert(builder.zext, INT32) << 16).view(FLOAT32).astype(dtype)
        if dtype == bfloat16:
            bits = (single := self.astype(FLOAT32)).bits()
            nearest = bits + 0x7FFF + (bits >> 16 & 1)  # ties go to the even one
            return (single.binary("!=", single).select(bits | 0x400000, nearest) >> 16)._convert(builder.trunc, dtype)
        if dtype == BOOL:
            return self.binary("!=", 0)
        widens = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == dtype.kind == "f":
            cast = builder.fpext if widens else builder.fptrunc
        elif dtype.kind == "f":
            cast = builder.sitofp if source.kind == "i" else builder.uitofp
        elif source.kind == "f":
            # Narrow integers wrap around, as NumPy's do. What no integer can hold gives an arbitrary one.
            wide = dtype if dtype.itemsize == 8 else INT64 if dtype == np.uint32 else INT32
            whole = self._convert(builder.fptoui if wide.kind == "u" else builder.fptosi, wide)
            return whole._instruction("freeze").astype(dtype)
        elif widens:
            cast = builder.sext if source.kind == "i" else builder.zext
        else:
            cast = builder.bitcast if dtype.itemsize == source.itemsize else builder.trunc
        return self._convert(cast, dtype)

    def view(self, dtype: DType) -> Value:
        return self._convert(self.code.builder.bitcast, dtype)

    def bits(self) -> Value:
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane."""
        if lanes == self.lanes:
            return self
        first = Value(self.code, llvm_type(self.dtype, lanes)(ir.Undefined), self.dtype, lanes)._with_lane(0, self)
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """The `lanes` of this vector and `other`, laid end to end."""
        mask = llvm_type(INT32, len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.llvm, other.llvm, mask), self.dtype, len(lanes))

    def halves(self) -> tuple[Value, Value]:
        if self.lanes == 2:
            return self._lane(0), self._lane(1)
        return self.shuffle(self, range(self.lanes // 2)), self.shuffle(self, range(self.lanes // 2, self.lanes))

    def map_lanes(self, function: Callable[[Value], Value]) -> Value:
        if self.lanes == 1:
            return function(self)
        result = self
        for i in range(self.lanes):
            result = result._with_lane(i, function(self._lane(i)))
        return result

    def _lane(self, i: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.llvm, llvm_type(INT32)(i)), self.dtype)

    def _with_lane(self, i: int, scalar: Value) -> Value:
        vector = self.code.builder.insert_element(self.llvm, scalar.llvm, llvm_type(INT32)(i))
        return Value(self.code, vector, self.dtype, self.lanes)


@dataclass(eq=False)
class Pointer:
    """The start of consecutive elements, which need not be aligned. Offsets count elements, and are not checked."""

    code: Code
    llvm: Any
    dtype: DType

    @property
    def lanes(self) -> int:
        """How many elements fill a vector."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.llvm, llvm_type(INT64)), INT64)

    def __add__(self, offset: Operand) -> Pointer:
        steps = offset if isinstance(offset, Value) else self.code.constant(offset, INT64)
        return Pointer(self.code, self.code.builder.gep(self.llvm, [steps.llvm]), self.dtype)

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.code.builder.bitcast(self.llvm, llvm_type(_stored(dtype)).as_pointer()), dtype)

    def _place(self, offset: Operand, lanes: int) -> Any:
        return self.code.builder.bitcast((self + offset).llvm, llvm_type(_stored(self.dtype), lanes).as_pointer())

    def load(self, offset: Operand = 0, lanes: int = 1) -> Value:
        loaded = self.code.builder.load(self._place(offset, lanes), align=1)
        return Value(self.code, loaded, _stored(self.dtype), lanes).astype(self.dtype)

    def store(self, value: Value, offset: Operand = 0) -> None:
        self.code.builder.store(value.astype(_stored(self.dtype)).llvm, self._place(offset, value.lanes), align=1)

    def load_first(self, count: Value, lanes: int) -> Value:
        """A vector of `count` floats, and then zeros. The memory after them need not be valid."""
        zeros = self.code.constant(0, self.dtype, lanes)
        name, arguments = self._masked("load", count, lanes)
        return Value(self.code, self.code.call(name, zeros.llvm.type, [*arguments, zeros.llvm]), self.dtype, lanes)

    def store_first(self, value: Value, count: Value) -> None:
        """Store only the first `count` floats of a vector."""
        name, arguments = self._masked("store", count, value.lanes)
        self.code.call(name, ir.VoidType(), [value.llvm, *arguments])

    def _masked(self, access: str, count: Value, lanes: int) -> tuple[str, list[Any]]:
        numbers = Value(self.code, llvm_type(INT32, lanes)(list(range(lanes))), INT32, lanes)
        mask = numbers < count.astype(INT32).splat(lanes)
        name = f"llvm.masked.{access}.v{lanes}{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}.p0"
        return name, [self._place(0, lanes), llvm_type(INT32)(1), mask.llvm]

    def prefetch(self) -> None:
        """Ask for the cache line, without waiting for it. The address need not be valid."""
        options = map(llvm_type(INT32), (0, 2, 1))  # to read, into L2, as data
        self.code.call("llvm.prefetch.p0", ir.VoidType(), [self.view(BYTE).llvm, *options])


def data_address(array_id: Value) -> Value:
    """Where the elements of the array with this `id` start. NumPy's C interface fixes that as its first field."""
    return array_id.code.pointer(array_id + object.__basicsize__, INT64).load()


def items_of(tuple_id: Value) -> Pointer:
    """The `id`s of the items of the tuple with this `id`, which follow its fixed fields."""
    return tuple_id.code.pointer(tuple_id + tuple.__basicsize__, INT64)


def _stored(dtype: DType) -> DType:
    return BYTE if dtype == BOOL else dtype


class Variable:
    """A value that a loop changes. It gets a stack slot, which LLVM turns into a register."""

    def __init__(self, start: Value) -> None:
        self._start, self._builder = start, start.code.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(start.llvm.type)
        self.set(start)

    def get(self) -> Value:
        return Value(self._start.code, self._builder.load(self._slot), self._start.dtype, self._start.lanes)

    def set(self, value: Value) -> None:
        self._builder.store(value.llvm, self._slot)


@cache
def _constant(text: str, dtype: DType, lanes: int) -> Any:
    """Shared, since llvmlite formats each object once. The key is text, because ``0.0 == -0.0``."""
    return llvm_type(dtype, lanes)(float(text) if dtype.kind == "f" else int(text))


class Code:
    """The function being emitted: constants, calls and loops on top of llvmlite's `IRBuilder`."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        text = str(float(dtype.type(number)) if dtype.kind == "f" else int(number))
        return Value(self, _constant(text, dtype, lanes), dtype, lanes)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, llvm_type(INT32, lanes)(list(range(lanes))), INT32, lanes)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.llvm, llvm_type(_stored(dtype)).as_pointer()), dtype)

    def call(self, name: str, result: Any, arguments: Sequence[Any]) -> Any:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    @contextmanager
    def loop(self, start: Operand, stop: Value, step: Operand = 1) -> Iterator[Value]:
        """``for index in range(start, stop, step)``. LLVM neither unrolls nor vectorises it, which only costs time."""
        builder, counter = self.builder, Variable(stop.like(start))
        head, body, end = (builder.append_basic_block(name) for name in ("loop", "body", "end"))
        builder.branch(head)
        builder.position_at_end(head)
        index = counter.get()
        builder.cbranch((index < stop).llvm, body, end)
        builder.position_at_end(body)
        yield index
        counter.set(index + step)
        builder.branch(head).set_metadata("llvm.loop", self._loop_options())
        builder.position_at_end(end)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """``if condition``"""
        with self.builder.if_then(condition.llvm):
            yield

    @contextmanager
    def rarely(self, condition: Value) -> Iterator[None]:
        """``if condition``, laid out of the way."""
        with self.builder.if_then(condition.llvm, likely=False):
            yield

    def _loop_options(self) -> Any:
        """LLVM wants a node whose first operand is the node itself."""
        module = self.builder.module
        option = module.add_metadata(["llvm.loop.disable_nonforced"])
        node = ir.MDValue(module, [], str(len(module.metadata)))
        node.operands = (node, option)
        return node
