"""Elementwise operators, casts and matrix products."""

from functools import reduce
from typing import Any

import numpy as np

from locograd import _functions, linalg
from locograd._base.dtypes import FLOATS, accumulator
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.onnx._registry import Context, Value, operator

_UNARY = (
    "Abs:absolute Acos:arccos Acosh:arccosh Asin:arcsin Asinh:arcsinh Atan:arctan Atanh:arctanh BitwiseNot:invert "
    "Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Neg:negative Not:logical_not Reciprocal Round:rint Sign Sin Sinh "
    "Sqrt Tan Tanh"
)
_BINARY = (
    "Add And:logical_and BitwiseAnd:bitwise_and BitwiseOr:bitwise_or BitwiseXor:bitwise_xor Equal Greater "
    "GreaterOrEqual:greater_equal Less LessOrEqual:less_equal Mul:multiply Or:logical_or Sub:subtract Xor:logical_xor"
)


def _parse_names(table: str) -> dict[str, str]:
    return {entry.split(":")[0]: entry.split(":")[-1].lower() for entry in table.split()}


UNARY, BINARY = _parse_names(_UNARY), _parse_names(_BINARY)  # NumPy's name, by ONNX's


def _register_ufunc(name: str, ufunc: Any) -> None:
    """Wraps the ufunc, since the registry needs a Python signature."""
    operator(name)((lambda x: ufunc(x)) if ufunc.nin == 1 else lambda x, y: ufunc(x, y))


for _name, _numpy_name in (UNARY | BINARY).items():
    _register_ufunc(_name, getattr(np, _numpy_name))

operator("Erf", folds=False)(lambda x: _functions.erf(x).astype(x.dtype))
operator("Max")(lambda *terms: reduce(np.maximum, terms))
operator("Min")(lambda *terms: reduce(np.minimum, terms))
operator("Sum")(lambda *terms: reduce(np.add, terms))
operator("Mean")(lambda *terms: reduce(np.add, terms) / len(terms))
operator("Where")(lambda condition, x, y: np.where(condition, x, y))
operator("MatMul", folds=False)(lambda x, y: x @ y)


@operator("Identity")
def identity(x: Value, *, detach: bool = False) -> Value:
    return x.detach() if detach and isinstance(x, Tensor) else x


@operator("Div")
def divide(x: Value, y: Value) -> Value:
    return x / y if x.dtype in FLOATS else (x - np.fmod(x, y)) // y  # integers round towards zero


@operator("Mod")
def modulo(x: Value, y: Value, *, fmod: int = 0) -> Value:
    return np.fmod(x, y) if fmod else np.remainder(x, y)


@operator("Pow")
def power(x: Value, y: Value, *, context: Context) -> Value:
    exponent = context.inputs[1]
    if x.dtype in FLOATS and isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.ndim:
        y = float(exponent.item())  # a square is much faster than a power
    if x.dtype in FLOATS or y.dtype.kind != "i":
        return np.power(x, y).astype(x.dtype)
    # NumPy refuses negative powers of integers. onnxruntime rounds them towards zero, and infinity to the lowest.
    fraction = np.where(x == 0, np.iinfo(x.dtype).min, np.where(abs(x) == 1, np.where(y % 2 == 0, 1, x), 0))
    return np.where(y < 0, fraction, np.power(x, np.maximum(y, 0))).astype(x.dtype)


@operator("BitShift")
def shift(x: Value, y: Value, *, direction: str) -> Value:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](x, y)


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@operator("Clip")
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    return x if min is None and max is None else np.clip(x, min, max)


@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", context: Context) -> Value:
    return x.astype(context.dtype(to))  # the other attributes concern 8-bit floats only


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", context: Context) -> Value:
    is_known = isinstance(context.inputs[0], np.ndarray) and context.for_a_shape
    return (context.inputs[0] if is_known else x).astype(like.dtype)


@operator("Gemm", folds=False)
def gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    left = a.mT if transA and a.ndim > 1 else a
    result = functional.linear(left, b) if transB else left @ b
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)


@operator("Einsum", folds=False)
def einsum(*operands: Value, equation: str) -> Value:
    return _functions.einsum(equation, *operands).astype(operands[0].dtype)


@operator("Det", folds=False)
def determinant(x: Value) -> Value:
    sign, logarithm = linalg.slogdet(x.astype(accumulator(x.dtype)))
    return (sign * np.exp(logarithm)).astype(x.dtype)
