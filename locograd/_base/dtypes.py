"""The dtypes that a tensor may have: bool, the integers, four real floating-point types and two complex ones."""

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
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")
COMPLEXES = frozenset({COMPLEX64, COMPLEX128})
SINGLES = frozenset({FLOAT32, COMPLEX64})  # whose long sums are formed in double precision
INEXACT = FLOATS | COMPLEXES  # those that carry gradients


def as_dtype(dtype: Any) -> DType:
    """`dtype` in native byte order, if tensors can have it."""
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise UnsupportedTypeError(f"{dtype!r} is not a dtype") from None
    if not result.isnative:
        result = result.newbyteorder("=")
    if result.kind not in "biu" and result not in INEXACT:
        raise UnsupportedTypeError(
            f"dtype {result} is not supported: tensors hold bool, integers, float16, bfloat16, float32, float64, "
            "complex64 or complex128"
        )
    return result


def accumulator(dtype: DType) -> DType:
    """The dtype in which sums and products of `dtype` are formed."""
    return FLOAT32 if dtype in HALVES else dtype


def double_of(dtype: DType) -> DType:
    """float64, or complex128 for a complex dtype."""
    return COMPLEX128 if dtype in COMPLEXES else FLOAT64


def real_dtype(dtype: DType) -> DType:
    """The dtype of the real part."""
    return FLOAT32 if dtype == COMPLEX64 else FLOAT64 if dtype == COMPLEX128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The complex dtype of an FFT of `dtype`: complex128 for integers, as in NumPy."""
    return COMPLEX64 if accumulator(real_dtype(dtype)) == FLOAT32 else COMPLEX128


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean dtype."""
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
