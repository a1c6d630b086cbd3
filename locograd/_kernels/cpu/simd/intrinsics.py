"""Makes the vectors of `values` and the functions of `functions` available to kernels that numba compiles.

A function here runs at compile time, on `Value`s and `Pointer`s, and emits the code for its call. In a numba kernel,
``load(p, 0) * 2`` thus becomes the same instructions as in a generated one. Nothing checks bounds.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from locograd._base.dtypes import INT64
from locograd._kernels.cpu.simd import functions
from locograd._kernels.cpu.simd.values import (
    VECTOR_BYTES,
    Code,
    Pointer,
    Value,
    data_address,
    items_of,
    llvm_type,
)

Intrinsic: TypeAlias = Callable[..., Any]


class Vector(types.Type):
    """numba's type for `VECTOR_BYTES` of floats."""

    def __init__(self, scalar: Any) -> None:
        self.dtype = np.dtype(scalar.name)
        self.lanes = VECTOR_BYTES // self.dtype.itemsize
        super().__init__(f"Vector({scalar})")


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, llvm_type(kind.dtype, kind.lanes)))


def _wrap(context: Any, code: Code, kind: Any, llvm: Any) -> Any:
    """One of numba's values as a `Value`, a `Pointer` or a tuple of those. An array is a pointer to its start."""
    if isinstance(kind, types.Tuple | types.UniTuple):
        return tuple(_wrap(context, code, item, code.builder.extract_value(llvm, i)) for i, item in enumerate(kind))
    if isinstance(kind, types.Array):
        return Pointer(code, context.make_array(kind)(context, code.builder, llvm).data, np.dtype(kind.dtype.name))
    if isinstance(kind, types.CPointer):
        return Pointer(code, llvm, np.dtype(kind.dtype.name))
    if isinstance(kind, Vector):
        return Value(code, llvm, kind.dtype, kind.lanes)
    return Value(code, llvm, np.dtype(types.unliteral(kind).name))


def _register(function: Intrinsic, result_type: Intrinsic, lower: Intrinsic, *overloads: Sequence[Any]) -> Intrinsic:
    # numba matches a call's arguments with the parameters of the typing function.
    type_callable(function)(lambda _: wraps(function)(lambda *kinds: result_type(*kinds)))
    for kinds in overloads or [[types.VarArg(types.Any)]]:
        lower_builtin(function, *kinds)(lower)
    return function


def _emit(function: Intrinsic, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    code = Code(builder)
    result = function(*(_wrap(context, code, *pair) for pair in zip(signature.args, arguments, strict=True)))
    return context.get_dummy_value() if result is None else result.llvm


def intrinsic(result_type: Intrinsic = lambda *_: types.none) -> Callable[[Intrinsic], Intrinsic]:
    """Let numba kernels call a function of `Value`s and `Pointer`s. `result_type` takes the arguments' numba types."""
    return lambda function: _register(function, result_type, partial(_emit, function))


def subroutine(function: Callable[..., None]) -> Intrinsic:
    """An `intrinsic` that is never inlined: it has the registers to itself, and its callers share one copy."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitted = vars(builder.module).setdefault("subroutines", {})
        if (key := (function, *map(types.unliteral, signature.args))) not in emitted:
            kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
            callee = emitted[key] = ir.Function(builder.module, kind, builder.module.get_unique_name(function.__name__))
            callee.linkage = "internal"
            callee.attributes.add("noinline")
            inner = ir.IRBuilder(callee.append_basic_block())
            _emit(function, context, inner, signature, callee.args)
            inner.ret_void()
        builder.call(emitted[key], arguments)
        return context.get_dummy_value()

    return _register(function, lambda *_: types.none, lower)


def _lanewise(function: Intrinsic, *overloads: Sequence[Any]) -> None:
    """Register a function of vectors. Scalars among its arguments are broadcast, and take the vectors' dtype."""

    def emit(*values: Value) -> Any:
        vector = next(value for value in values if value.lanes > 1)
        return function(*(value.astype(vector.dtype).splat(vector.lanes) for value in values))

    def vector_type(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, Vector)), None)

    _register(function, vector_type, partial(_emit, emit), *overloads)


for _operator in (operator.add, operator.sub, operator.mul, operator.truediv):
    _lanewise(_operator, (Vector, Vector), (Vector, types.Number), (types.Number, Vector))
for _function in (functions.multiply_add, functions.exp_flushed):
    _lanewise(_function)
intrinsic(lambda array_id: types.int64)(data_address)
intrinsic(lambda tuple_id: types.CPointer(types.int64))(items_of)


@intrinsic(lambda array: types.CPointer(array.dtype))
def pointer(array: Pointer) -> Pointer:
    return array


@intrinsic(lambda array: types.int64)
def address_of(array: Pointer) -> Value:
    return array.address


@intrinsic(lambda address, like: types.CPointer(like.dtype))
def pointer_to(address: Value, like: Pointer) -> Pointer:
    return like.code.pointer(address, like.dtype)


@intrinsic(lambda address, number: types.CPointer(number))
def pointer_of(address: Any, number: Any) -> Any:
    """A pointer to numbers of the type of `number`."""
    return number.code.pointer(address, number.dtype)


@intrinsic(lambda start, offset: start)
def advance(start: Pointer, offset: Value) -> Pointer:
    return start + offset


@intrinsic(lambda start: types.int64)
def lanes_of(start: Pointer) -> Value:
    return start.code.constant(start.lanes, INT64)


@intrinsic(lambda start, offset: Vector(start.dtype))
def load(start: Pointer, offset: Value) -> Value:
    return start.load(offset, start.lanes)


@intrinsic()
def store(start: Pointer, offset: Value, vector: Value) -> None:
    start.store(vector, offset)


@intrinsic()
def prefetch(start: Pointer, offset: Value) -> None:
    (start + offset).prefetch()


@intrinsic(lambda like, scalar: Vector(like.dtype))
def splat(like: Pointer, scalar: Value) -> Value:
    """`scalar` in every lane of a vector of the dtype that `like` points to."""
    return scalar.astype(like.dtype).splat(like.lanes)
