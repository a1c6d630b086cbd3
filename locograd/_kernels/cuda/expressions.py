"""Translates the expressions of the elementwise table into CUDA C++, which needs no header."""

from collections.abc import Sequence
from math import isinf
from typing import NamedTuple

from locograd._base.dtypes import BOOL, FLOAT32, HALVES, DType
from locograd._kernels.fusion.expressions import evaluate

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"  # NVRTC has no such macro

# A half type is stored as its bits. Rounding is to the nearest, and ties go to the even.
CONVERSIONS = """
#ifndef LOCOGRAD_CONVERSIONS
#define LOCOGRAD_CONVERSIONS
template <class T> __device__ inline bool is_nan(T x) { return x != x; }
__device__ inline float from_bfloat16(unsigned short bits) { return __uint_as_float((unsigned)bits << 16); }
__device__ inline unsigned short to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return is_nan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#ifdef __CUDA_ARCH__
__device__ inline float from_float16(unsigned short bits) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x;
}
__device__ inline unsigned short to_float16(float x) {
  unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
}
#endif
#endif
"""


def c_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"
    return {"bool": "bool", "float32": "float", "float64": "double"}[dtype.name]


def stored_type(dtype: DType) -> str:
    return "unsigned short" if dtype in HALVES else c_type(dtype)


def loaded(code: str, dtype: DType) -> str:
    return f"from_{dtype.name}({code})" if dtype in HALVES else code


def stored(code: str, dtype: DType) -> str:
    return f"to_{dtype.name}({code})" if dtype in HALVES else code


class Term(NamedTuple):
    """A C++ expression and its type: the symbolic value that `evaluate` computes with."""

    code: str
    dtype: DType

    def binary(self, symbol: str, other: "Term") -> "Term":
        if symbol in ("<", "<=", ">", ">=", "==", "!="):
            return Term(f"({self.code} {symbol} {other.code})", BOOL)
        # Signed overflow is undefined in C++, and wraps around in NumPy.
        wrap = "(unsigned long long)" if self.dtype.kind in "iu" else ""
        return _cast(f"{wrap}{self.code} {symbol} {wrap}{other.code}", self.dtype)

    def select(self, yes: "Term", no: "Term") -> "Term":
        return _cast(f"{self.code} ? {yes.code} : {no.code}", yes.dtype)

    def astype(self, dtype: DType) -> "Term":
        return self if dtype == self.dtype else _cast(self.code, dtype)

    def __neg__(self) -> "Term":
        dtype = self.dtype
        return _cast(f"-{self.code}", dtype) if dtype.kind == "f" else constant(0, dtype).binary("-", self)


def constant(number: float, dtype: DType) -> Term:
    if isinf(number):
        return _cast(f"{'-' * (number < 0)}{INFINITY}", dtype)
    return _cast(repr(float(number)) if dtype.kind == "f" else f"{int(number) % (1 << 64)}ULL", dtype)


def _cast(code: str, dtype: DType) -> Term:
    return Term(f"(({c_type(dtype)})({code}))", dtype)


def _call(name: str, x: Term, *others: Term) -> Term:
    if name == "signbit":
        return Term(f"({_call('copysign', constant(1, x.dtype), x).code} < 0)", BOOL)
    function = ("fabs" if name == "abs" else name) + "f" * (x.dtype == FLOAT32)
    return Term(f"{function}({', '.join(term.code for term in (x, *others))})", x.dtype)


def function_source(function: str, dtype: DType, operands: Sequence[Term]) -> str:
    """The table's `function` of `operands`, which are names."""
    return str(evaluate(function, dtype, operands, constant, _call).code)
