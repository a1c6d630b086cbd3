"""Reductions."""

import builtins
from collections.abc import Iterable
from math import prod as product
from typing import Any, TypeAlias

import numpy as np

from locograd._chunks import as_axes, as_axis
from locograd._dtypes import BOOL, FLOAT64, FLOATS, INT64, DType, accumulator, as_dtype
from locograd._functions.registry import registered
from locograd._graph import Node
from locograd._ops import reduce as ops
from locograd._ops.elementwise import call, cast, divide, subtract
from locograd._ops.shape import reshape, without_axes
from locograd._tensor import Tensor, node_of

Axes: TypeAlias = int | Iterable[int] | None


def _result(reduced: Node, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return Tensor(reduced if keepdims else without_axes(reduced, axes))


def _folded(combine: str, x: Node, axis: Axes, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.ndim)
    return _result(ops.reduce(combine, x, axes), axes, keepdims)


def _total_dtype(x: Node, dtype: Any) -> DType:
    if dtype is not None:
        return as_dtype(dtype)
    return x.dtype if x.dtype in FLOATS else np.dtype("uint64") if x.dtype.kind == "u" else INT64


def _mean_dtype(x: Node, dtype: Any) -> DType:
    return as_dtype(dtype) if dtype is not None else x.dtype if x.dtype in FLOATS else FLOAT64


def _average(x: Node, axes: tuple[int, ...], ddof: float = 0) -> Node:
    return divide(ops.reduce("add", x, axes), builtins.max(product(x.shape[axis] for axis in axes) - float(ddof), 0))


@registered
def sum(a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum along `axis`, or of everything."""
    x = node_of(a)
    return _folded("add", cast(x, _total_dtype(x, dtype)), axis, keepdims)


@registered
def mean(a: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean along `axis`, or of everything.

    Examples
    --------
    >>> lg.arange(12, chunks=((8, 0, 4),)).mean().item()
    5.5
    """
    x = node_of(a)
    axes, result = as_axes(axis, x.ndim), _mean_dtype(x, dtype)
    return _result(cast(_average(cast(x, accumulator(result)), axes), result), axes, keepdims)


@registered
def var(a: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance, dividing by ``n - ddof``. It takes the mean off first, so a large offset does no harm."""
    x = node_of(a)
    axes, result = as_axes(axis, x.ndim), _mean_dtype(x, dtype)
    x = cast(x, accumulator(result))
    return _result(cast(_average(call("square", subtract(x, _average(x, axes))), axes, ddof), result), axes, keepdims)


@registered
def std(a: Any, axis: Axes = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return Tensor(call("sqrt", var(a, axis, dtype, ddof=ddof, keepdims=keepdims)._node))


@registered
def max(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest value. Tied elements share the gradient equally."""
    return _folded("maximum", node_of(a), axis, keepdims)


@registered
def min(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest value. Tied elements share the gradient equally."""
    return _folded("minimum", node_of(a), axis, keepdims)


@registered
def any(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return _folded("logical_or", node_of(a, BOOL), axis, keepdims)


@registered
def all(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return _folded("logical_and", node_of(a, BOOL), axis, keepdims)


@registered
def logsumexp(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """``log(sum(exp(a)))``, without overflow."""
    x = node_of(a)
    axes = as_axes(axis, x.ndim)
    return _result(ops.logsumexp(cast(x, _mean_dtype(x, None)), axes), axes, keepdims)


def _position(function: str, x: Node, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        found = ops.arg_reduce(function, reshape(x, [x.spec.size]), 0)
        return Tensor(reshape(found, [1] * x.ndim * keepdims))
    axis = as_axis(axis, x.ndim)
    return _result(ops.arg_reduce(function, x, axis), (axis,), keepdims)


@registered
def argmax(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest value."""
    return _position("argmax", node_of(a), axis, keepdims)


@registered
def argmin(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value."""
    return _position("argmin", node_of(a), axis, keepdims)
