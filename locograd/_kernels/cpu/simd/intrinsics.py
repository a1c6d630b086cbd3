"""Vectors of 64 bytes as numba values, for the loops that the compiler would not keep in registers by itself.

A kernel sees a matrix as ``(pointer, row step, column step)``, in elements. Nothing checks its bounds.
"""

import operator
from collections.abc import Callable
from math import factorial, inf, log
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

VECTOR_BYTES = 64

Matrix: TypeAlias = tuple[Any, int, int]
Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # what an intrinsic gives: its signature, and what emits its code

intrinsic: Callable[[Callable[..., Typed]], Callable[..., Any]] = extending.intrinsic
_FLAGS = ("contract",)


class Vector(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar, self.lanes = scalar, VECTOR_BYTES * 8 // scalar.bitwidth
        super().__init__(f"Vector({scalar})")


class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.scalar).get_value_type(), kind.lanes))  # type: ignore[no-untyped-call]


register_model(Vector)(_Model)


def widened(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """`value` if it is a vector, or else a vector with it in every lane."""
    if kind == vector:
        return value
    blank, lane = context.get_value_type(vector)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(blank, context.cast(builder, value, kind, vector.scalar), lane(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(lane, vector.lanes)(None))


@intrinsic
def pointer(_: Any, array: Any) -> Typed:
    """Where an array starts."""
    return types.CPointer(array.dtype)(array), lambda c, b, _, args: c.make_array(array)(c, b, args[0]).data


@intrinsic
def address_of(_: Any, array: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, ir.IntType(64))

    return types.int64(array), emit


@intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> Typed:
    """An address as a pointer to numbers of the type that `like`, an array or a pointer, holds."""
    kind = types.CPointer(like.dtype)
    return kind(types.int64, like), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def shifted(_: Any, start: Any, offset: Any) -> Typed:
    return start(start, types.intp), lambda c, builder, _, args: builder.gep(args[0], args[1:])


@intrinsic
def lanes_of(_: Any, start: Any) -> Typed:
    return types.intp(start), lambda context, *_: context.get_constant(types.intp, Vector(start.dtype).lanes)


@intrinsic
def load(_: Any, start: Any, offset: Any) -> Typed:
    vector = Vector(start.dtype)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], args[1:]), context.get_value_type(vector).as_pointer())
        return builder.load(address, align=1)

    return vector(start, types.intp), emit


@intrinsic
def store(_: Any, start: Any, offset: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = widened(context, builder, args[2], value, Vector(start.dtype))
        builder.store(vector, builder.bitcast(builder.gep(args[0], args[1:2]), vector.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(start, types.intp, value), emit


@intrinsic
def prefetch(_: Any, start: Any, offset: Any) -> Typed:
    """Asks for a cache line, without waiting for it. The address need not be valid."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.gep(args[0], args[1:]))
        return context.get_dummy_value()

    return types.none(start, types.intp), emit


@intrinsic
def spread(_: Any, start: Any, value: Any) -> Typed:
    """`value` in every lane of a vector of the type that `start` points to."""
    vector = Vector(start.dtype)
    return vector(start, value), lambda context, builder, _, args: widened(context, builder, args[1], value, vector)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Typed:
    """The intrinsic of ``emit(builder, *vectors)``. Numbers are spread, and take the vectors' type."""
    vector = next(kind for kind in kinds if isinstance(kind, Vector))

    def emit_widened(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return emit(builder, *(widened(context, builder, *pair, vector) for pair in zip(args, kinds, strict=True)))

    return vector(*kinds), emit_widened


def _define(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def combined(_: Any, x: Any, y: Any) -> Typed:
        return _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FLAGS), x, y)

    def implementation(x: Any, y: Any) -> Any:
        def combine(x: Any, y: Any) -> Any:
            return combined(x, y)

        return combine if isinstance(x, Vector) or isinstance(y, Vector) else None

    overload(function)(implementation)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Typed:
    """``x * y + z``"""
    return _lanewise(emit_multiply_add, x, y, z)


@intrinsic
def if_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Typed:
    """In each lane, ``then if x < y else otherwise``."""
    return _lanewise(_if_less, x, y, then, otherwise)


@intrinsic
def mul_no_nan(_: Any, grad: Any, derivative: Any) -> Typed:
    """The product, but zero wherever `grad` is."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", x, _all(x, 0)), x, builder.fmul(x, y))

    return _lanewise(emit, grad, derivative)


@intrinsic
def exp(_: Any, x: Any) -> Typed:
    """Zero where the result would be subnormal, and infinite where its reciprocal would."""
    return _lanewise(_exp, x)


@intrinsic
def sigmoid(_: Any, x: Any) -> Typed:
    def emit(builder: Any, x: Any) -> Any:
        return builder.fdiv(_all(x, 1), builder.fadd(_all(x, 1), _exp(builder, builder.fsub(_all(x, 0), x))))

    return _lanewise(emit, x)


@intrinsic
def tanh(_: Any, x: Any) -> Typed:
    def emit(builder: Any, x: Any) -> Any:
        low, high = _all(x, -20), _all(x, 20)
        x = _if_less(builder, x, low, low, _if_less(builder, high, x, high, x))
        power, rest, _ = _exp_parts(builder, builder.fadd(x, x))
        less_one = emit_multiply_add(builder, power, rest, builder.fsub(power, _all(x, 1)))  # does not cancel near zero
        return builder.fdiv(less_one, builder.fadd(less_one, _all(x, 2)))

    return _lanewise(emit, x)


def _all(like: Any, value: float) -> Any:
    return like.type([like.type.element(value)] * like.type.count)


def _if_less(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), then, otherwise)


def emit_multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{x.type.count}f{VECTOR_BYTES * 8 // x.type.count}", x.type, x, y, z)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    declare: Callable[..., Any] = cgutils.get_or_insert_function
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declare(builder.module, kind, name), arguments)


def emit_prefetch(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    options = [word(0), word(2), word(1)]  # to read, into the second cache, as data
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, cgutils.voidptr_t), *options)


def _exp(builder: Any, x: Any) -> Any:
    power, rest, limit = _exp_parts(builder, x)
    result = _if_less(builder, x, _all(x, -limit), _all(x, 0), emit_multiply_add(builder, power, rest, power))
    return _if_less(builder, _all(x, limit), x, _all(x, inf), result)


def _exp_parts(builder: Any, x: Any) -> tuple[Any, Any, float]:
    """``exp(x) = power * (1 + rest)``, with a power of two, as long as ``abs(x)`` is within the limit."""
    bits = VECTOR_BYTES * 8 // x.type.count
    mantissa, bias, terms = (23, 127, 7) if bits == 32 else (52, 1023, 13)
    # Adding this rounds to a whole number, and leaves that number's exponent field in the lowest bits.
    rounder = _all(x, 1.5 * 2**mantissa + bias)
    rounded = emit_multiply_add(builder, x, _all(x, 1 / log(2)), rounder)
    whole = builder.fsub(rounded, rounder)
    for part in (0.693359375, -2.1219444005469058e-4):  # log(2), of which the first part multiplies exactly
        x = emit_multiply_add(builder, whole, _all(x, -part), x)
    series = _all(x, 1 / factorial(terms))
    for n in range(terms - 1, 0, -1):
        series = emit_multiply_add(builder, series, x, _all(x, 1 / factorial(n)))
    exponent = builder.bitcast(rounded, ir.VectorType(ir.IntType(bits), x.type.count))
    power = builder.bitcast(builder.shl(exponent, _all(exponent, mantissa)), x.type)
    return power, builder.fmul(series, x), (bias - 1) * log(2)
