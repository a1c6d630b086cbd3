"""Turns the arguments of composed functions into tensors."""

from functools import reduce
from typing import Any

from locograd._base.dtypes import COMPLEXES, FLOAT64, INEXACT, DType, accumulator, double_of
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._ops.check import assert_where
from locograd._ops.math.elementwise import cast, conj, promoted
from locograd._ops.sources import iota
from locograd._tensor.tensor import Tensor, node_of


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """A new handle, so that no write to a result reaches the argument."""
    return Tensor(node_of(value, dtype))


def as_vector(name: str, value: Any) -> Tensor:
    """A scalar counts as a vector of one element."""
    x = as_tensor(value)
    if x.ndim > 1:
        raise ShapeError(f"{name}: shape {x.shape} is not that of a vector")
    return x.reshape(x.size)


def as_integers(name: str, value: Any) -> Tensor:
    x = as_tensor(value)
    if x.dtype in INEXACT and x.size:
        raise UnsupportedTypeError(f"{name} needs integers, not {x.dtype}; convert them with astype")
    return x.astype("int64")


def as_reals(name: str, value: Any) -> Tensor:
    if (x := as_tensor(value)).dtype in COMPLEXES:
        raise UnsupportedTypeError(f"{name} needs real numbers, not {x.dtype}; take abs, real or imag first")
    return x


def as_doubles(value: Any) -> Tensor:
    """As float64 or complex128."""
    x = as_tensor(value)
    return x.astype(double_of(x.dtype))


def conjugated(value: Any) -> Tensor:
    """Unlike `conjugate`, it leaves booleans as they are."""
    return Tensor(conj(node_of(value)))


def required(x: Tensor, condition: Tensor, complaint: str) -> Tensor:
    """`x`, which fails with `complaint` when it is computed unless `condition` holds throughout."""
    return Tensor(assert_where(x._node, condition._node, complaint))


def common_dtype(*tensors: Tensor) -> DType:
    return reduce(lambda x, y: cast(y, promoted(x, y)), (tensor._node for tensor in tensors)).dtype


def float_dtype(dtype: DType) -> DType:
    return dtype if dtype in INEXACT else FLOAT64


def widened(x: Tensor) -> Tensor:
    """As real or complex floats of at least 32 bits."""
    return x.astype(accumulator(float_dtype(x.dtype)))


def positions_along(x: Tensor, axis: int = 0) -> Tensor:
    """``arange`` of an axis, in its chunks."""
    return Tensor(iota(x.shape[axis])).rechunk((x.chunks[axis],))


def along(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(*[slice(None)] * axis, index)]
