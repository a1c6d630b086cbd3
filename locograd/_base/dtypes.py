"""The dtypes that a tensor may have: bool, the integers, and four floating-point types."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from locograd._base.errors import UnsupportedTypeError

DType: TypeAlias = np.dtype[Any]

bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
BOOL: DType = np.dtype(bool)
INT64: DType = np.dtype("int64")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
HALVES = frozenset({np.dtype("float16"), bfloat16})
FLOATS = HALVES | {FLOAT32, FLOAT64}


def as_dtype(dtype: Any) -> DType:
    """`dtype` in native byte order, if tensors can have it."""
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise UnsupportedTypeError(f"{dtype!r} is not a dtype") from None
    if not result.isnative:
        result = result.newbyteorder("=")
    if result.kind not in "biu" and result not in FLOATS:
        raise UnsupportedTypeError(
            f"dtype {result} is not supported: tensors hold bool, integers, float16, bfloat16, float32 or float64"
        )
    return result


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums and products of `dtype` are formed."""
    return FLOAT32 if dtype in HALVES else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean dtype."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
