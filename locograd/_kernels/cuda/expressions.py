"""Translates the expressions of the elementwise table into CUDA C++, which needs no header."""

from collections.abc import Sequence
from math import isinf
from typing import NamedTuple

from locograd._base.dtypes import BOOL, FLOAT32, DType
from locograd._kernels.fusion.expressions import evaluate

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_INFINITY = "__longlong_as_double(0x7ff0000000000000LL)"  # NVRTC has no INFINITY


def c_type(dtype: DType) -> str:
    if dtype.kind in "iu":
        return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"
    return {"bool": "bool", "float32": "float", "float64": "double"}[dtype.name]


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
        return _cast(f"{'-' * (number < 0)}{_INFINITY}", dtype)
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
