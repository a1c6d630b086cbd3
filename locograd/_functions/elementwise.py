"""Elementwise functions, under NumPy's names and the array API standard's. `_ops` has their rules."""

import builtins
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from locograd._autodiff.hooks import has_hooks, mark_bypassed
from locograd._base.dtypes import BOOL, COMPLEXES, FLOAT64, INEXACT
from locograd._base.errors import ArgumentError
from locograd._functions.dispatch.labels import broadcasting
from locograd._functions.dispatch.registry import array_function, export_as
from locograd._graph import Node
from locograd._ops.math import elementwise as ops
from locograd._ops.movement.shape import fill_with
from locograd._tensor.tensor import Tensor, node_of, operand_of, view_of
from locograd._tensor.views import IndexView, ReadOnlyView

_PART = ReadOnlyView("real or imag", "assign complex values to the original, or change a copy()")


def _unary(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return Tensor(ops.call(name, operand_of(x)))

    return _export_ufunc(function, name)


def _unary_on_floats(name: str) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        node = node_of(x)
        return Tensor(ops.call(name, node) if node.dtype in INEXACT else node)

    return _export_ufunc(function, name)


def _binary(name: str) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(ops.call(name, operand_of(x1), operand_of(x2)))

    return _export_ufunc(function, name)


def _export_ufunc(function: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{'scipy.special' if name == 'erf' else 'numpy'}.{name}` of each element, with NumPy's dtypes."
    return array_function(broadcasting)(function)


negative, positive, absolute, sign = map(_unary, ("negative", "positive", "absolute", "sign"))
floor, ceil, trunc = map(_unary_on_floats, ("floor", "ceil", "trunc"))
rint, square, sqrt, cbrt, reciprocal = map(_unary, ("rint", "square", "sqrt", "cbrt", "reciprocal"))
exp, exp2, expm1, erf = map(_unary, ("exp", "exp2", "expm1", "erf"))
log, log1p, log2, log10 = map(_unary, ("log", "log1p", "log2", "log10"))
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
arcsin, arccos, arctan = map(_unary, ("arcsin", "arccos", "arctan"))
arcsinh, arccosh, arctanh = map(_unary, ("arcsinh", "arccosh", "arctanh"))
deg2rad, rad2deg = map(_unary, ("deg2rad", "rad2deg"))
isnan, isinf, isfinite, signbit = map(_unary, ("isnan", "isinf", "isfinite", "signbit"))
logical_not, invert = map(_unary, ("logical_not", "invert"))
add, subtract, multiply, divide = map(_binary, ("add", "subtract", "multiply", "divide"))
floor_divide, remainder, fmod, logaddexp = map(_binary, ("floor_divide", "remainder", "fmod", "logaddexp"))
arctan2, hypot, copysign, nextafter = map(_binary, ("arctan2", "hypot", "copysign", "nextafter"))
maximum, minimum, fmax, fmin = map(_binary, ("maximum", "minimum", "fmax", "fmin"))
equal, not_equal = map(_binary, ("equal", "not_equal"))
less, less_equal, greater, greater_equal = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
logical_and, logical_or, logical_xor = map(_binary, ("logical_and", "logical_or", "logical_xor"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
left_shift, right_shift = map(_binary, ("left_shift", "right_shift"))


def squared_modulus(x: Node) -> Node:
    """``abs(x) ** 2``, without a kink or a root."""
    if x.dtype not in COMPLEXES:
        return ops.call("square", x)
    return ops.add(ops.call("square", ops.real(x)), ops.call("square", ops.imag(x)))


def _on_parts(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return Tensor(ops.make_complex(function(real(x))._node, function(imag(x))._node))


@array_function(broadcasting)
def power(x1: Any, x2: Any, /) -> Tensor:
    """`x1` to the power `x2`, with NumPy's broadcasting and dtypes."""
    base, exponent = operand_of(x1), operand_of(x2)
    if isinstance(base, Node) and not isinstance(exponent, Node):
        if isinstance(exponent, complex):
            return Tensor(ops.call("power", base, exponent))
        is_kinked = base.tracked and exponent >= 2 and base.op.elementwise and base.op.name == "absolute"
        if is_kinked and not has_hooks(base):
            # The power smooths the kink away, so its second derivative at zero is that of either side.
            (inner,) = base.inputs
            mark_bypassed(base)
            if exponent == 2:
                return Tensor(squared_modulus(inner))
            base = ops.where(ops.call("equal", inner, 0), ops.add(ops.real(inner), 0), base)
        if base.dtype in INEXACT and exponent == 2:
            return square(x1)  # a general power is many times slower
        if base.dtype not in INEXACT and isinstance(exponent, int) and exponent < 0:
            raise ArgumentError(f"power: {base.dtype} to the negative power {exponent}; convert it with astype first")
    return Tensor(ops.call("power", base, exponent))


@array_function(broadcasting)
def where(condition: Any, x: Any, y: Any, /) -> Tensor:
    """`x` where `condition` holds, else `y`. No gradient, not even a NaN, comes from the side left out."""
    return Tensor(ops.where(node_of(condition), operand_of(x), operand_of(y)))


@array_function(broadcasting)
def round(a: Any, decimals: int = 0) -> Tensor:
    """`a` rounded to `decimals` places, halves to even."""
    x, decimals = Tensor(node_of(a)), operator.index(decimals)
    if x.dtype in COMPLEXES:
        return _on_parts(lambda part: round(part, decimals), x)
    if x.dtype != BOOL and x.dtype not in INEXACT:
        return x if decimals >= 0 else round(x.astype(FLOAT64), decimals).astype(x.dtype)
    scale = 10.0 ** builtins.abs(decimals)
    return rint(x) if decimals == 0 else rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale


@array_function(broadcasting)
def clip(a: Any, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None) -> Tensor:
    """`a` kept within bounds; None is no bound. An element that equals a bound keeps its whole gradient."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("clip: a bound is given twice")
    x = node_of(a)
    for beyond, given in (("less", min if a_min is None else a_min), ("greater", max if a_max is None else a_max)):
        if given is None or (type(given) is int and _never_binds(x, beyond, given)):
            continue
        bound = operand_of(given)
        binds = ops.call(beyond, x, bound)
        if isinstance(bound, Node) or bound != bound:
            binds = ops.call("logical_or", binds, ops.call("not_equal", bound, bound))
        x = ops.where(binds, bound, x)
    return Tensor(x)


def _never_binds(x: Node, beyond: str, bound: int) -> bool:
    if x.dtype.kind not in "iu":
        return False
    return bool(bound <= np.iinfo(x.dtype).min if beyond == "less" else bound >= np.iinfo(x.dtype).max)


@array_function(broadcasting)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """`x` with NaN and infinities replaced: by default with zero and with the dtype's extremes."""
    value = Tensor(node_of(x))
    if value.dtype in COMPLEXES:
        return _on_parts(lambda part: nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf), value)
    if value.dtype not in INEXACT:
        return value
    largest = float(ml_dtypes.finfo(value.dtype).max)
    result = where(isnan(value), nan, value)
    result = where(value == np.inf, largest if posinf is None else posinf, result)
    return where(value == -np.inf, -largest if neginf is None else neginf, result).astype(value.dtype)


@array_function(broadcasting)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether ``abs(a - b) <= atol + rtol * abs(b)``. Infinities are close only to themselves."""
    x, y = (value if type(value) in (int, float, complex) else Tensor(node_of(value)) for value in (a, b))
    y = y * 1.0  # integers would wrap around
    close = (less_equal(builtins.abs(x - y), atol + rtol * builtins.abs(y)) & isfinite(y)) | equal(x, y)
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@array_function(broadcasting)
def real(val: Any) -> Tensor:
    """The real part."""
    node = node_of(val)
    return view_of(val, ops.real(node), _PART) if node.dtype in COMPLEXES else view_of(val, node, IndexView(...))


@array_function(broadcasting)
def imag(val: Any) -> Tensor:
    """The imaginary part: zeros, for a real tensor."""
    node = node_of(val)
    return view_of(val, ops.imag(node), _PART) if node.dtype in COMPLEXES else Tensor(fill_with(0, node.spec))


@array_function(broadcasting)
def conjugate(x: Any, /) -> Tensor:
    """The complex conjugate."""
    node = node_of(x)
    return Tensor(ops.cast(node, np.dtype("int8")) if node.dtype == BOOL else ops.conj(node))  # as in NumPy


abs, pow, mod = export_as("abs", absolute), export_as("pow", power), export_as("mod", remainder)
true_divide, conj, around = export_as("true_divide", divide), export_as("conj", conjugate), export_as("around", round)
asin, acos, atan = export_as("asin", arcsin), export_as("acos", arccos), export_as("atan", arctan)
asinh, acosh, atanh = export_as("asinh", arcsinh), export_as("acosh", arccosh), export_as("atanh", arctanh)
atan2, bitwise_invert = export_as("atan2", arctan2), export_as("bitwise_invert", invert)
bitwise_left_shift = export_as("bitwise_left_shift", left_shift)
bitwise_right_shift, radians = export_as("bitwise_right_shift", right_shift), export_as("radians", deg2rad)
degrees, bitwise_not = export_as("degrees", rad2deg), export_as("bitwise_not", invert)
