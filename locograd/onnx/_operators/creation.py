"""Operators that create values: constants, shapes, ranges and random numbers. Small results stay on the client."""

from math import ceil, prod

import numpy as np

from locograd import _functions, random
from locograd._base.dtypes import FLOAT32, FLOATS, INT64, accumulator
from locograd._base.errors import FormatError
from locograd.onnx._registry import Context, Value, operator, scalar
from locograd.onnx._types import Known


@operator("Constant")
def constant(
    *,
    value: Known | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Known:
    given = ((value, None), (value_float, FLOAT32), (value_floats, FLOAT32), (value_int, INT64), (value_ints, INT64))
    arrays = [np.asarray(numbers, dtype) for numbers, dtype in given if numbers is not None]
    if len(arrays) != 1:
        raise FormatError(f"a Constant has {len(arrays)} values")
    return arrays[0]


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return np.array(x.shape[start:end], INT64)


@operator("Size")
def size(x: Value) -> Known:
    return np.array(x.size, INT64)


@operator("ConstantOfShape", "shape")
def constant_of_shape(shape: list[int], *, value: Known | None = None, context: Context) -> Value:
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return context.namespace_for(prod(shape)).full(shape, fill, context.floats.get(fill.dtype, fill.dtype))


@operator("Range", "start limit delta")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1, context: Context) -> Value:
    start, limit, delta, dtype = scalar(start), scalar(limit), scalar(delta), context.inputs[0].dtype
    count = max(0, ceil((limit - start) / delta) if dtype in FLOATS else -((start - limit) // delta))
    steps = context.namespace_for(count).arange(count)
    return (steps if (start, delta) == (0, 1) else start + steps * delta).astype(context.floats.get(dtype, dtype))


@operator("EyeLike")
def eye(x: Value, *, dtype: int | None = None, k: int = 0, context: Context) -> Value:
    return context.namespace_for(x.size).eye(*x.shape, k=k, dtype=context.dtype(dtype) if dtype else x.dtype)


@operator("OneHot", "depth", folds=False)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count, axis, labels = int(scalar(depth)), axis % (indices.ndim + 1), indices.astype(INT64)
    classes = _functions.arange(count).reshape((count, *[1] * (indices.ndim - axis)))
    return np.where(np.expand_dims(np.where(labels < 0, labels + count, labels), axis) == classes, values[1], values[0])


# Draws come from locograd's own seed, as those of every layer do, so an operator's `seed` is not used.


@operator("RandomNormalLike")
def normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0, context: Context
) -> Value:
    wanted, chunks = context.dtype(dtype) if dtype else x.dtype, getattr(x, "chunks", None)
    return random.normal(mean, scale, x.shape, dtype=accumulator(wanted), chunks=chunks).astype(wanted)


@operator("RandomUniformLike")
def uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0, context: Context
) -> Value:
    wanted, chunks = context.dtype(dtype) if dtype else x.dtype, getattr(x, "chunks", None)
    return random.uniform(low, high, x.shape, dtype=accumulator(wanted), chunks=chunks).astype(wanted)
