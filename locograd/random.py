"""Random tensors. A value depends only on the seed, the order of the draw and its index: never on chunks."""

import math
import operator
from typing import Any

import ml_dtypes
import numpy as np

from locograd._chunks import Shape, as_shape
from locograd._draws import STREAM
from locograd._dtypes import FLOAT64, FLOATS, INT64, DType, as_dtype
from locograd._errors import ArgumentError, UnsupportedTypeError
from locograd._functions import elementwise
from locograd._functions.creation import new_tensor
from locograd._ops.elementwise import broadcast_axes
from locograd._ops.random import UINT64
from locograd._placement import LocaleChoice
from locograd._tensor import Tensor, node_of

__all__ = ["integers", "normal", "seed", "uniform"]


def seed(n: int) -> None:
    """Restart all random numbers, those of layers and dropout too, from `n`. Unseeded, they come from entropy."""
    if not 0 <= operator.index(n) < 1 << 64:
        raise ArgumentError(f"a seed lies in [0, 2**64), which {n} does not")
    STREAM.restart(int(n))


def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Values spread evenly over ``[low, high)``."""
    dtype = _float(dtype)
    values = _unit(_shape(size, low, high), dtype) * (elementwise.subtract(high, low)) + low
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Gaussian values of mean `loc` and standard deviation `scale`."""
    dtype, shape = _float(dtype), _shape(size, loc, scale)
    if isinstance(scale, int | float) and scale < 0:
        raise ArgumentError(f"normal: scale must not be negative, but is {scale}")
    # The Box-Muller transform.
    radius = elementwise.sqrt(-2 * elementwise.log1p(-_unit(shape, FLOAT64)))
    values = radius * elementwise.cos(2 * math.pi * _unit(shape, FLOAT64)) * scale + loc
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


def integers(
    low: int,
    high: int | None = None,
    size: Any = None,
    dtype: Any = INT64,
    endpoint: bool = False,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
) -> Tensor:
    """Integers from `low` up to `high`, or from 0 up to `low`; the upper end is included with `endpoint`."""
    low, high = (0, int(low)) if high is None else (int(low), int(high))
    count, dtype = high - low + endpoint, as_dtype(dtype)
    if dtype in FLOATS:
        raise UnsupportedTypeError(f"integers: {dtype} is not an integer type")
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if count <= 0 or low < least or low + count - 1 > most:
        raise ArgumentError(f"integers: the range from {low} to {high} is empty, or does not fit {dtype}")
    bits = Tensor(STREAM.bits(_shape(size)))
    values = (bits % count if count < 1 << 64 else bits) + np.array(low % (1 << 64), UINT64)
    return new_tensor(node_of(values, dtype), chunks, locale, False)


def _float(dtype: Any) -> DType:
    if (result := as_dtype(dtype)) not in FLOATS:
        raise UnsupportedTypeError(f"{result} is not a floating-point type; lg.random.integers draws integers")
    return result


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [() if size is None else as_shape(size), *map(np.shape, parameters)]
    return broadcast_axes("random", shapes)[0]


def _unit(shape: Shape, dtype: DType) -> Tensor:
    """float64 values in [0, 1) that `dtype` holds exactly, so that none is rounded up to 1."""
    digits = int(ml_dtypes.finfo(dtype).nmant) + 1
    return (Tensor(STREAM.bits(shape)) >> (64 - digits)) * 2.0**-digits
