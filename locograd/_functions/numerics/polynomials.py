"""Polynomials as vectors of coefficients, the highest power first."""

import operator
from typing import Any

import numpy as np

from locograd._base.dtypes import FLOAT64, INT64
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import manipulation
from locograd._functions.arranging.operands import as_doubles, as_tensor, as_vector, common_dtype, float_dtype
from locograd._functions.creation import ones, ones_like, zeros, zeros_like
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import sqrt, squared_modulus, where
from locograd._functions.numerics.calculus import convolve
from locograd._functions.padding import pad
from locograd._ops.linalg.least_squares import tall_least_squares
from locograd._ops.linalg.svd import pinv
from locograd._tensor.tensor import Tensor


@array_function(positional)
def polyval(p: Any, x: Any) -> Tensor:
    """The polynomial `p` at `x`, by Horner's rule.

    Examples
    --------
    >>> lg.polyval([1, 0, -1], lg.arange(4, chunks=2)).compute()
    array([-1,  0,  3,  8])
    """
    at = as_tensor(x)
    result = zeros_like(at)
    for coefficient in as_tensor(p):
        result = result * at + coefficient
    return result


def _aligned(name: str, *polynomials: Any) -> list[Tensor]:
    vectors = [as_vector(name, p) for p in polynomials]
    return [pad(p, (max(map(len, vectors)) - len(p), 0)) for p in vectors]


@array_function(positional)
def polyadd(a1: Any, a2: Any) -> Tensor:
    """The sum of two polynomials."""
    first, second = _aligned("polyadd", a1, a2)
    return first + second


@array_function(positional)
def polysub(a1: Any, a2: Any) -> Tensor:
    """The difference of two polynomials."""
    first, second = _aligned("polysub", a1, a2)
    return first - second


@array_function(positional)
def polymul(a1: Any, a2: Any) -> Tensor:
    """The product of two polynomials. Leading zeros are kept, since they have gradients."""
    return convolve(a1, a2)


def _order(name: str, m: int) -> int:
    if (order := operator.index(m)) < 0:
        raise ArgumentError(f"{name}: the order must not be negative, but is {m}")
    return order


@array_function(positional)
def polyder(p: Any, m: int = 1) -> Tensor:
    """The `m`-th derivative of a polynomial."""
    result = as_vector("polyder", p)
    for _ in range(_order("polyder", m)):
        result = result[:-1] * np.arange(len(result) - 1, 0, -1)
    return result


@array_function(positional)
def polyint(p: Any, m: int = 1, k: Any = None) -> Tensor:
    """The `m`-th antiderivative of a polynomial, with the constants of integration `k`."""
    result, constants = as_vector("polyint", p), as_vector("polyint", 0.0 if k is None else k)
    if len(constants) != 1 and len(constants) < m:
        raise ShapeError(f"polyint: {len(constants)} constants are too few for {m} integrations")
    for i in range(_order("polyint", m)):
        result = manipulation.hstack([result / np.arange(len(result), 0, -1), constants[i % len(constants)]])
    return result


@array_function(positional)
def poly(seq_of_zeros: Any) -> Tensor:
    """The polynomial with these roots and a leading one. It takes no matrix."""
    roots = as_vector("poly", seq_of_zeros)
    result = ones(1, float_dtype(roots.dtype))
    for root in roots.astype(result.dtype):
        result = pad(result, (0, 1)) - root * pad(result, (1, 0))
    return result if len(roots) else result[0]


@array_function(positional)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """The first `N` powers of a vector, as columns; the highest first unless `increasing`."""
    at = as_vector("vander", x)
    at, count = at.astype(common_dtype(at, zeros((), INT64))), len(at) if N is None else _order("vander", N)
    if not count:
        return zeros((len(at), 0), at.dtype)
    powers = [ones_like(at)]
    for _ in range(count - 1):
        powers.append(powers[-1] * at)
    return manipulation.stack(powers if increasing else powers[::-1], 1).rechunk({1: -1})


@array_function(positional)
def polyfit(x: Any, y: Any, deg: int, rcond: float | None = None, *, w: Any = None) -> Tensor:
    """The polynomial of degree `deg` that fits `y`, or each of its columns, by least squares with weights `w`."""
    at, values = as_doubles(as_vector("polyfit", x)), as_doubles(y)
    if not len(at) or values.ndim not in (1, 2) or len(values) != len(at):
        raise ShapeError(f"polyfit: x of shape {at.shape} and y of shape {values.shape} are empty or do not fit")
    matrix, columns = vander(at, _order("polyfit", deg) + 1), values.reshape(len(at), -1)
    if w is not None:
        if (weights := as_vector("polyfit", w)).shape != at.shape:
            raise ShapeError(f"polyfit: {len(weights)} weights do not fit {len(at)} points")
        matrix, columns = matrix * weights[:, None], columns * weights[:, None]
    scale = sqrt(Tensor(squared_modulus(matrix._node)).sum(0))
    scale = where(scale == 0, 1, scale)
    scaled, targets = (part.astype(common_dtype(matrix, columns))._node for part in (matrix / scale, columns))
    rcond = len(at) * float(np.finfo(FLOAT64).eps) if rcond is None else float(rcond)
    if len(at) > deg + 1:
        solution = Tensor(tall_least_squares(scaled, targets, rcond)[0])
    else:
        solution = Tensor(pinv(scaled, rcond)) @ columns
    return (solution / scale[:, None]).reshape(deg + 1, *values.shape[1:])
