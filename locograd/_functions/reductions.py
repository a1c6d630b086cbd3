"""Reductions such as `sum` and `argmax`, and running sums and products. None gathers a chunked axis."""

import builtins
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from locograd._base.chunks import as_axes, as_axis
from locograd._base.dtypes import (
    BOOL,
    FLOAT64,
    FLOATS,
    INEXACT,
    INT64,
    DType,
    accumulator,
    as_dtype,
    complex_dtype,
    real_dtype,
)
from locograd._base.errors import ArgumentError
from locograd._functions.dispatch.labels import reduction, same_shape
from locograd._functions.dispatch.registry import array_function, export_as
from locograd._functions.elementwise import equal, isclose, isnan, squared_modulus
from locograd._functions.manipulation import node_and_axis
from locograd._graph import Node
from locograd._ops.math import elementwise
from locograd._ops.math.elementwise import Operand, call, cast, divide, subtract
from locograd._ops.movement.shape import broadcast, without_axes
from locograd._ops.reductions import reduce as ops
from locograd._ops.reductions.cumulative import scan
from locograd._ops.reductions.scan_rules import ScaledScanRule, ScanRule
from locograd._tensor.tensor import Tensor, convert, node_of

Axes: TypeAlias = int | Iterable[int] | None

_IDENTITIES = {"add": False, "multiply": True, "logical_or": False, "logical_and": True}


def _result(reduced: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return Tensor(reduced if keepdims else without_axes(reduced, axes))


def _total_dtype(x: Node, dtype: Any) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    return x.dtype if x.dtype in INEXACT else np.dtype("uint64") if x.dtype.kind == "u" else INT64


def _mean_dtype(x: Node, dtype: Any) -> DType:
    return as_dtype(dtype) if dtype is not None else x.dtype if x.dtype in INEXACT else FLOAT64


def _spread_dtype(x: Node, result: DType) -> DType:
    """The dtype of the deviations from the mean, which stay complex though the result is real."""
    return complex_dtype(result) if x.dtype.kind == "c" else accumulator(result)


def _mask(where: Any, x: Node) -> Node | None:
    return None if where is True else broadcast(node_of(where, BOOL), x.shape)


def _apply_mask(x: Node, mask: Node | None, fill: Operand = False) -> Node:
    return x if mask is None else elementwise.where(mask, x, fill)


def _reduce(combine: str, x: Node, axis: Axes, keepdims: bool, initial: Any = None, where: Any = True) -> Tensor:
    axes, mask = as_axes(axis, x.ndim), _mask(where, x)
    first = None if initial is None else broadcast(node_of(initial, x.dtype), ())
    fill = _IDENTITIES.get(combine, first)
    if fill is not None:
        x = _apply_mask(x, mask, fill)
    elif mask is not None:
        raise ArgumentError(f"the {combine} of no elements does not exist, so `where` needs `initial`")
    if first is not None and not x.spec.size:
        return _result(broadcast(first, tuple(1 if i in axes else n for i, n in enumerate(x.shape))), axes, keepdims)
    result = ops.reduce(combine, x, axes)
    return _result(result if first is None else call(combine, result, first), axes, keepdims)


def _average(x: Node, axes: tuple[int, ...], mask: Node | None, ddof: float = 0) -> Node:
    """The division comes last, so that a gradient need not wait for the count."""
    total = ops.reduce("add", _apply_mask(x, mask), axes)
    if mask is None:
        return divide(total, builtins.max(math.prod(x.shape[axis] for axis in axes) - float(ddof), 0))
    count = ops.reduce("add", cast(mask, INT64), axes)
    if ddof:
        count = call("maximum", subtract(count, float(ddof)), 0)
    return divide(total, cast(count, real_dtype(_mean_dtype(total, None))))


def flat_at_zero(total: Node) -> Node:
    """`total`, with no slope where it is zero. Its terms may have underflowed, and a root's slope there is infinite."""
    return elementwise.where(call("equal", total, 0), call("square", total), total) if total.tracked else total


@array_function(reduction)
def sum(
    a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The sum along `axis`, or of everything."""
    x = node_of(a)
    return _reduce("add", convert(x, _total_dtype(x, dtype)), axis, keepdims, initial, where)


@array_function(reduction)
def prod(
    a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Tensor:
    """The product along `axis`, or of everything. Its gradient is right at zeros too."""
    x = node_of(a)
    return _reduce("multiply", convert(x, _total_dtype(x, dtype)), axis, keepdims, initial, where)


@array_function(reduction)
def mean(a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """The mean along `axis`, or of everything.

    Examples
    --------
    >>> lg.arange(12, chunks=((8, 0, 4),)).mean().item()
    5.5
    """
    x = node_of(a)
    axes, result = as_axes(axis, x.ndim), _mean_dtype(x, dtype)
    return _result(cast(_average(convert(x, accumulator(result)), axes, _mask(where, x)), result), axes, keepdims)


@array_function(reduction)
def var(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Tensor:
    """The variance, dividing by ``n - ddof``. It takes the mean off first, so a large offset does no harm."""
    if ddof and correction is not None:
        raise ArgumentError("var: ddof and correction mean the same; give one of them")
    x = node_of(a)
    axes, result, mask = as_axes(axis, x.ndim), _mean_dtype(x, dtype), _mask(where, x)
    x = cast(x, _spread_dtype(x, result))
    squares = squared_modulus(subtract(x, _average(x, axes, mask)))
    result = real_dtype(result) if dtype is None else result
    return _result(cast(_average(squares, axes, mask, correction or ddof), result), axes, keepdims)


@array_function(reduction)
def std(
    a: Any,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. Where it is zero, so is its gradient."""
    x = node_of(a)
    result = real_dtype(_mean_dtype(x, dtype)) if dtype is None else as_dtype(dtype)
    spread = var(Tensor(x), axis, accumulator(result), ddof=ddof, keepdims=keepdims, where=where, correction=correction)
    return Tensor(cast(call("sqrt", flat_at_zero(spread._node)), result))


@array_function(reduction)
def max(a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The largest value. Tied elements share the gradient equally."""
    return _reduce("maximum", node_of(a), axis, keepdims, initial, where)


@array_function(reduction)
def min(a: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True) -> Tensor:
    """The smallest value. Tied elements share the gradient equally."""
    return _reduce("minimum", node_of(a), axis, keepdims, initial, where)


@array_function(reduction)
def any(a: Any, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """Whether some element is true."""
    return _reduce("logical_or", node_of(a, BOOL), axis, keepdims, None, where)


@array_function(reduction)
def all(a: Any, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Tensor:
    """Whether every element is true."""
    return _reduce("logical_and", node_of(a, BOOL), axis, keepdims, None, where)


@array_function(reduction)
def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return sum(Tensor(node_of(a, BOOL)), axis, keepdims=keepdims)


@array_function(same_shape)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether `isclose` holds everywhere. It is lazy, until ``if`` or `bool` computes it."""
    return all(isclose(a, b, rtol, atol, equal_nan))


@array_function(same_shape)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    """Whether two tensors have one shape and equal elements. It is lazy, like `allclose`."""
    x, y = Tensor(node_of(a1)), Tensor(node_of(a2))
    if x.shape != y.shape:
        return Tensor(node_of(False))
    return all(equal(x, y) | (isnan(x) & isnan(y)) if equal_nan else equal(x, y))


@array_function(reduction)
def logsumexp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The logarithm of the sum of exponentials along `axis`, computed without overflow."""
    x = node_of(a)
    axes = as_axes(axis, x.ndim)
    return _result(ops.logsumexp(cast(x, _mean_dtype(x, None)), axes), axes, keepdims)


def _position(function: str, x: Node, axis: int | None, keepdims: bool) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else (as_axis(axis, x.ndim),)
    return _result(ops.arg_reduce(function, x, *axes), axes, keepdims)


@array_function(reduction)
def argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest value."""
    return _position("argmax", node_of(a), axis, keepdims)


@array_function(reduction)
def argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value."""
    return _position("argmin", node_of(a), axis, keepdims)


def _cumulative(kind: str, a: Any, axis: int | None, dtype: Any) -> Tensor:
    x, axis = node_and_axis(a, axis)
    result = _total_dtype(x, dtype)
    rule = (ScaledScanRule if kind == "multiply" and result in FLOATS else ScanRule)(kind, axis)
    return Tensor(cast(scan(rule, cast(convert(x, result), accumulator(result))), result))


@array_function(same_shape)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor."""
    return _cumulative("add", a, axis, dtype)


@array_function(same_shape)
def cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running product along `axis`, or of the flattened tensor. Its gradient is right at zeros too."""
    return _cumulative("multiply", a, axis, dtype)


amax, amin = export_as("amax", max), export_as("amin", min)
