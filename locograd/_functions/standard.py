"""What the array API standard asks of a namespace besides functions of arrays: dtypes, constants and inspection."""

import builtins
import math
from dataclasses import dataclass, fields
from typing import Any

import ml_dtypes
import numpy as np

from locograd._base.device import DEVICE, check_device
from locograd._base.dtypes import FLOATS, INEXACT, DType, as_dtype, real_dtype
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._functions.dispatch.registry import PUBLIC_NAMES, export
from locograd._tensor.tensor import Tensor

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None
bool = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

__all__ = ["bool", "complex64", "complex128", "e", "float16", "float32", "float64", "inf", "int8", "int16", "int32"]
__all__ += ["int64", "nan", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64"]
PUBLIC_NAMES.extend(__all__)

_INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
_STANDARD = (bool, *_INTEGERS, float32, float64, complex64, complex128)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True)
class FloatInfo:
    """What `finfo` gives. The fields are NumPy's."""

    dtype: DType
    bits: int
    nmant: int
    minexp: int
    maxexp: int
    precision: int
    eps: float
    epsneg: float
    max: float
    min: float
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray | np.generic) else value)


@export
def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of a tensor's, as Python numbers: `eps`, `max`, `tiny` and so on.

    Examples
    --------
    >>> lg.finfo(lg.bfloat16).eps
    0.0078125
    """
    if (dtype := _dtype_of(type)) not in INEXACT:
        raise ArgumentError(f"finfo: {dtype} is no floating-point dtype; iinfo describes integers")
    limits = ml_dtypes.finfo(dtype := real_dtype(dtype))
    return FloatInfo(dtype, *(field.type(getattr(limits, field.name)) for field in fields(FloatInfo)[1:]))  # type: ignore[operator]


@export
def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """The `bits`, `min` and `max` of an integer dtype, or of a tensor's."""
    if (dtype := _dtype_of(type)).kind not in "iu":
        raise ArgumentError(f"iinfo: {dtype} is no integer dtype; finfo describes floating-point ones")
    return np.iinfo(dtype)


@export
def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether `dtype` is a given dtype, is of a kind such as ``"real floating"``, or is any of a tuple of those."""
    if isinstance(dtype, Tensor):
        raise UnsupportedTypeError("isdtype takes a dtype, not a tensor; pass its dtype")
    dtype = np.dtype(dtype)
    if isinstance(kind, tuple):
        return True in [isdtype(dtype, one) for one in kind]  # not `any`, so that each kind is checked
    if not isinstance(kind, str):
        return builtins.bool(dtype == np.dtype(kind))
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: kind is a dtype or one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return ("f" if dtype in FLOATS else dtype.kind) in _KINDS[kind]


class NamespaceInfo:
    """The standard's inspection of a namespace, which ``lg.__array_namespace_info__()`` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> str:
        return DEVICE

    def devices(self) -> list[str]:
        return [DEVICE]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        check_device(device)
        return {"real floating": float64, "complex floating": complex128, "integral": int64, "indexing": int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        check_device(device)
        return {dtype.name: dtype for dtype in _STANDARD if kind is None or isdtype(dtype, kind)}
