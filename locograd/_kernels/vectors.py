"""Vectors of 64 bytes as numba values, for the loops that the compiler would not keep in registers by itself.

A kernel sees a matrix as ``(pointer, row step, column step)``, in elements. Nothing checks its bounds.
"""

import operator
from collections.abc import Callable
from math import factorial, inf, log
from typing import Any, TypeAlias

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

VECTOR_BYTES = 64
# The sums of a block of a product fill most of the processor's registers.
BLOCK_ROWS, BLOCK_BYTES = (8, 128) if llvmlite.binding.get_host_cpu_features().get("avx512f") else (6, 64)

Matrix: TypeAlias = tuple[Any, int, int]
_Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # what an intrinsic gives: its signature, and what emits its code

_intrinsic: Callable[[Callable[..., _Typed]], Callable[..., Any]] = intrinsic
_FLAGS = ("contract",)


class _Vector(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar, self.lanes = scalar, VECTOR_BYTES * 8 // scalar.bitwidth
        super().__init__(f"Vector({scalar})")


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.scalar).get_value_type(), kind.lanes))  # type: ignore[no-untyped-call]


register_model(_Vector)(_Model)


def _widened(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector) -> Any:
    """`value` if it is a vector, or else a vector with it in every lane."""
    if kind == vector:
        return value
    blank, lane = context.get_value_type(vector)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(blank, context.cast(builder, value, kind, vector.scalar), lane(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(lane, vector.lanes)(None))


@_intrinsic
def pointer(_: Any, array: Any) -> _Typed:
    """Where an array starts."""
    return types.CPointer(array.dtype)(array), lambda c, b, _, args: c.make_array(array)(c, b, args[0]).data


@_intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> _Typed:
    """An address as a pointer to numbers of the type that the array `like` holds."""
    kind = types.CPointer(like.dtype)
    return kind(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@_intrinsic
def shifted(_: Any, start: Any, offset: Any) -> _Typed:
    return start(start, types.intp), lambda c, builder, _, args: builder.gep(args[0], args[1:])


@_intrinsic
def lanes_of(_: Any, start: Any) -> _Typed:
    return types.intp(start), lambda context, *_: context.get_constant(types.intp, _Vector(start.dtype).lanes)


@_intrinsic
def load(_: Any, start: Any, offset: Any) -> _Typed:
    vector = _Vector(start.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], args[1:]), context.get_value_type(vector).as_pointer())
        return builder.load(address, align=1)

    return vector(start, types.intp), emit


@_intrinsic
def store(_: Any, start: Any, offset: Any, value: Any) -> _Typed:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = _widened(context, builder, args[2], value, _Vector(start.dtype))
        builder.store(vector, builder.bitcast(builder.gep(args[0], args[1:2]), vector.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(start, types.intp, value), emit


@_intrinsic
def prefetch(_: Any, start: Any, offset: Any) -> _Typed:
    """Asks for a cache line, without waiting for it. The address need not be valid."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, word = builder.bitcast(builder.gep(args[0], args[1:]), cgutils.voidptr_t), ir.IntType(32)
        options = [word(0), word(2), word(1)]  # to read, into the second cache, as data
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)
        return context.get_dummy_value()

    return types.none(start, types.intp), emit


@_intrinsic
def spread(_: Any, start: Any, value: Any) -> _Typed:
    """`value` in every lane of a vector of the type that `start` points to."""
    vector = _Vector(start.dtype)
    return vector(start, value), lambda context, builder, _, args: _widened(context, builder, args[1], value, vector)


@_intrinsic
def multiply_block(_: Any, rows: Any, steps: Any, depth: Any, panel: Any, targets: Any, adds: Any) -> _Typed:
    """Row ``r`` of a block is the sum over ``k < depth`` of line ``k`` of `panel` times the number at an address.

    That address is ``rows[r] + steps[k]``. The row is stored at the address ``targets[r]``, or with `adds` added to
    what is there. All four are pointers.
    """
    vector, across = _Vector(panel.dtype), range(BLOCK_BYTES // VECTOR_BYTES)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows, steps, depth, panel, targets, adds = args
        kind, index = context.get_value_type(vector), depth.type

        def line_at(start: Any) -> list[Any]:
            return [builder.gep(builder.bitcast(start, kind.as_pointer()), [index(i)]) for i in across]

        def entries(table: Any) -> list[Any]:
            addresses = (builder.load(builder.gep(table, [index(r)])) for r in range(BLOCK_ROWS))
            return [builder.inttoptr(address, cgutils.voidptr_t) for address in addresses]

        starts = entries(rows)
        sums = [[cgutils.alloca_once_value(builder, kind(None)) for _ in across] for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            step = builder.load(builder.gep(steps, [loop.index]))
            line = builder.gep(panel, [builder.mul(loop.index, index(len(across) * vector.lanes))])
            factors = [builder.load(place, align=1) for place in line_at(line)]
            for start, row in zip(starts, sums, strict=True):
                number = builder.load(builder.bitcast(builder.gep(start, [step]), panel.type))
                number = _widened(context, builder, number, vector.scalar, vector)
                for factor, total in zip(factors, row, strict=True):
                    builder.store(_multiply_add(builder, number, factor, builder.load(total)), total)
        with builder.if_else(adds) as branches:
            for branch, adding in zip(branches, (True, False), strict=True):
                with branch:
                    for target, row in zip(entries(targets), sums, strict=True):
                        for place, total in zip(line_at(target), row, strict=True):
                            value = builder.load(total)
                            value = builder.fadd(value, builder.load(place, align=1)) if adding else value
                            builder.store(value, place, align=1)
        return context.get_dummy_value()

    return types.none(rows, steps, types.int64, panel, targets, types.boolean), emit


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> _Typed:
    """The intrinsic of ``emit(builder, *vectors)``. Numbers are spread, and take the vectors' type."""
    vector = next(kind for kind in kinds if isinstance(kind, _Vector))

    def emit_widened(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit(builder, *(_widened(context, builder, *pair, vector) for pair in zip(args, kinds, strict=True)))

    return vector(*kinds), emit_widened


def _define(function: Callable[..., Any], instruction: str) -> None:
    @_intrinsic
    def combined(_: Any, x: Any, y: Any) -> _Typed:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FLAGS), x, y)

    def implementation(x: Any, y: Any) -> Any:
        def combine(x: Any, y: Any) -> Any:
            return combined(x, y)

        return combine if isinstance(x, _Vector) or isinstance(y, _Vector) else None

    overload(function)(implementation)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@_intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> _Typed:
    """``x * y + z``"""
    return _lanewise(_multiply_add, x, y, z)


@_intrinsic
def if_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> _Typed:
    """In each lane, ``then if x < y else otherwise``."""
    return _lanewise(_if_less, x, y, then, otherwise)


@_intrinsic
def exp(_: Any, x: Any) -> _Typed:
    """Zero where the result would be subnormal, and infinite where its reciprocal would."""
    return _lanewise(_exp, x)


@_intrinsic
def sigmoid(_: Any, x: Any) -> _Typed:
    def emit(builder: Any, x: Any) -> Any:
        return builder.fdiv(_all(x, 1), builder.fadd(_all(x, 1), _exp(builder, builder.fsub(_all(x, 0), x))))

    return _lanewise(emit, x)


@_intrinsic
def tanh(_: Any, x: Any) -> _Typed:
    def emit(builder: Any, x: Any) -> Any:
        low, high = _all(x, -20), _all(x, 20)
        x = _if_less(builder, x, low, low, _if_less(builder, high, x, high, x))
        power, rest, _ = _exp_parts(builder, builder.fadd(x, x))
        less_one = _multiply_add(builder, power, rest, builder.fsub(power, _all(x, 1)))  # does not cancel near zero
        return builder.fdiv(less_one, builder.fadd(less_one, _all(x, 2)))

    return _lanewise(emit, x)


def _all(like: Any, value: float) -> Any:
    return like.type([like.type.element(value)] * like.type.count)


def _if_less(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


def _multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{x.type.count}f{VECTOR_BYTES * 8 // x.type.count}", x.type, x, y, z)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    declare: Callable[..., Any] = cgutils.get_or_insert_function
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declare(builder.module, kind, name), arguments)


def _exp(builder: Any, x: Any) -> Any:
    power, rest, limit = _exp_parts(builder, x)
    result = _if_less(builder, x, _all(x, -limit), _all(x, 0), _multiply_add(builder, power, rest, power))
    return _if_less(builder, _all(x, limit), x, _all(x, inf), result)


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any, float]:
    """``exp(x) = power * (1 + rest)``, with a power of two, as long as ``abs(x)`` is within the limit."""
    bits = VECTOR_BYTES * 8 // x.type.count
    mantissa, bias, terms = (23, 127, 7) if bits == 32 else (52, 1023, 13)
    # Adding this rounds to a whole number, and leaves that number's exponent field in the lowest bits.
    rounder = _all(x, 1.5 * 2**mantissa + bias)
    rounded = _multiply_add(builder, x, _all(x, 1 / log(2)), rounder)
    whole = builder.fsub(rounded, rounder)
    for part in (0.693359375, -2.1219444005469058e-4):  # log(2), of which the first part multiplies exactly
        x = _multiply_add(builder, whole, _all(x, -part), x)
    series = _all(x, 1 / factorial(terms))
    for n in range(terms - 1, 0, -1):
        series = _multiply_add(builder, series, x, _all(x, 1 / factorial(n)))
    exponent = builder.bitcast(rounded, ir.VectorType(ir.IntType(bits), x.type.count))
    power = builder.bitcast(builder.shl(exponent, _all(exponent, mantissa)), x.type)
    return power, builder.fmul(series, x), (bias - 1) * log(2)
