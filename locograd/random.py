"""Random tensors, with the arguments of NumPy's `Generator`, and `chunks`, `locale` and `requires_grad` of `tensor`.

A value depends only on the seed, the order of the draw and its index: never on chunks.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from locograd import linalg
from locograd._base.chunks import Shape, as_axis, as_shape
from locograd._base.dtypes import FLOAT64, FLOATS, INEXACT, INT64, DType, as_dtype, integer_range
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._functions import elementwise
from locograd._functions.arranging.operands import as_reals
from locograd._functions.creation import eye, new_tensor
from locograd._functions.dispatch.labels import by_label, same_shape
from locograd._functions.gather import take_node
from locograd._functions.sorting import argsort, searchsorted, topk
from locograd._graph import Node, apply
from locograd._ops.check import assert_where
from locograd._ops.math.elementwise import broadcast_axes, call, cast
from locograd._ops.random import UINT64
from locograd._ops.variates import Variate
from locograd._tensor.host_arrays import check_conversion, copy_to_host, fill_masked
from locograd._tensor.placement import LocaleChoice
from locograd._tensor.random_stream import STREAM
from locograd._tensor.tensor import Tensor, convert, holds_tensors, node_of, shape_of

__all__ = [
    "beta",
    "binomial",
    "choice",
    "exponential",
    "gamma",
    "integers",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "seed",
    "uniform",
]

_LARGEST_COUNT = 2**52  # counts are drawn in float64
_ROOT_STEPS = 3  # each makes one more derivative of a covariance's root exact


def seed(n: int) -> None:
    """Restart all random numbers, those of layers and dropout too, from `n`. Unseeded, they come from entropy."""
    if not hasattr(n, "__index__"):
        raise UnsupportedTypeError(f"a seed is an integer, not {n!r}")
    if not 0 <= operator.index(n) < 1 << 64:
        raise ArgumentError(f"a seed lies in [0, 2**64), which {n} does not")
    STREAM.restart(int(n))


@by_label(same_shape)
def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw values from the uniform distribution over ``[low, high)``."""
    dtype, shape = _float(dtype), _shape(size, low, high)
    if _is_known(low) and _is_known(high) and np.any(np.less(high, low)):
        raise ArgumentError(f"uniform: high must not be below low, but they are {high} and {low}")
    low, high = _plain(low), _plain(high)
    values = _unit(shape, dtype) * elementwise.subtract(high, low) + low
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


@by_label(same_shape)
def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw values from the normal distribution of mean `loc` and standard deviation `scale`."""
    dtype, shape = _float(dtype), _shape(size, loc, scale)
    if _is_known(scale) and np.any(np.less(scale, 0)):
        raise ArgumentError(f"normal: scale must not be negative, but is {scale}")
    # The Box-Muller transform.
    radius = elementwise.sqrt(-2 * elementwise.log1p(-_unit(shape, FLOAT64)))
    values = radius * elementwise.cos(2 * math.pi * _unit(shape, FLOAT64)) * _plain(scale) + _plain(loc)
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


def multivariate_normal(
    mean: Any,
    cov: Any,
    size: Any = None,
    check_valid: str = "raise",
    tol: float = 1e-8,
    *,
    method: str = "svd",
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw vectors, along a last axis after `size`, from the normal distribution of `mean` and covariance `cov`.

    Parameters
    ----------
    check_valid : {"raise", "warn", "ignore"}
        Unless it is "ignore", computing the result raises if `cov` is not symmetric and positive semi-definite, to
        within `tol` of its trace or its own rounding.
    method : {"svd", "eigh", "cholesky"}
        The first two use the symmetric square root of the correlations, which a singular `cov` has too. Derivatives
        are exact up to the third, even where eigenvalues are equal, and hold the rank constant. "cholesky" is faster,
        and exact to any order.
    """
    dtype, (centre, given) = _float(dtype), (as_reals("multivariate_normal", value) for value in (mean, cov))
    if centre.ndim != 1 or given.shape != centre.shape * 2:
        raise ShapeError(f"multivariate_normal: mean {centre.shape} and cov {given.shape} are not (n,) and (n, n)")
    if check_valid not in ("raise", "warn", "ignore") or method not in ("svd", "eigh", "cholesky"):
        raise ArgumentError(f"multivariate_normal: there is no check_valid {check_valid!r} with method {method!r}")
    matrix = given.astype(FLOAT64).rechunk(-1)
    symmetric, rounding = (matrix + matrix.T) / 2, len(matrix) * _epsilon(given.dtype)
    if method == "cholesky":
        root, values = linalg.cholesky(symmetric).T, abs(matrix.detach().diagonal())
    else:
        units = _units(symmetric, rounding)
        root, values = _symmetric_root(symmetric / units[:, None] / units)
        root, values = root * units, elementwise.where((units == 1).all(), values, 0)  # else they are checked already
    if check_valid != "ignore":
        limit = max(tol, rounding) * abs(matrix.detach().trace())
        valid = (abs(matrix - matrix.T) <= limit).all() & (values >= -limit).all()
        complaint = "multivariate_normal: cov is not symmetric and positive semi-definite"
        root = Tensor(_require_lazily(root._node, valid, complaint))
    noise = normal(size=(*_shape(size), len(centre)), chunks=chunks)
    return new_tensor(node_of(noise @ root + centre, dtype), noise.chunks, locale, requires_grad)


def _units(cov: Tensor, rounding: float) -> Tensor:
    """The deviations, in which no variance is lost beside a larger one. Ones, if that would magnify rounding."""
    variances = cov.diagonal()
    deviations = elementwise.sqrt(elementwise.where(variances > 0, variances, 1))
    values = linalg.eigvalsh((cov / deviations[:, None] / deviations).detach())
    is_constant = (cov == 0).all(0)
    is_definite = (values >= -4 * rounding * values.max(initial=0)).all() & ((variances > 0) | is_constant).all()
    return elementwise.where(is_definite, deviations, 1)


def _symmetric_root(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """With the eigenvalues. Eigenvectors have no gradient where those are equal, so Newton's steps carry it."""
    values, vectors = linalg.eigh(matrix.detach())
    roots = elementwise.sqrt(
        elementwise.where(values > len(values) * _epsilon(FLOAT64) * values.max(initial=0), values, 0)
    )
    root = eye(len(values)) * roots
    if matrix._node.tracked:
        target, sums = vectors.T @ matrix @ vectors, roots[:, None] + roots
        for _ in range(_ROOT_STEPS):
            change = (target - root @ root) / elementwise.where(sums > 0, sums, math.inf)
            root = root + (change - change.detach())
    return vectors @ root @ vectors.T, values


@by_label(same_shape)
def exponential(
    scale: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw values from the exponential distribution of mean `scale`."""
    dtype, shape = _float(dtype), _shape(size, scale)
    values = -elementwise.log1p(-_unit(shape, FLOAT64)) * _not_negative("exponential: scale", scale)
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


@by_label(same_shape)
def gamma(
    shape: Any,
    scale: Any = 1.0,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw values from the gamma distribution. In `shape` the gradient is implicit: each value keeps its quantile."""
    dtype, size = _float(dtype), _shape(size, shape, scale)
    shape, scale = _not_negative("gamma: shape", shape), _not_negative("gamma: scale", scale)
    values = elementwise.exp(_variates("log_gamma", size, shape)) * scale
    return new_tensor(node_of(values, dtype), chunks, locale, requires_grad)


@by_label(same_shape)
def beta(
    a: Any,
    b: Any,
    size: Any = None,
    *,
    dtype: Any = FLOAT64,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Draw values from the beta distribution, as the share of one of two `gamma` values, with their gradients."""
    dtype, shape = _float(dtype), _shape(size, a, b)
    shapes = [_parameter(value, lambda x: x > 0, "beta: a and b must be positive") for value in (a, b)]
    first, second = (_variates("log_gamma", shape, each) for each in shapes)  # the values themselves may underflow
    return new_tensor(cast(call("sigmoid", (first - second)._node), dtype), chunks, locale, requires_grad)


@by_label(same_shape)
def poisson(lam: Any = 1.0, size: Any = None, *, chunks: Any = None, locale: LocaleChoice = None) -> Tensor:
    """Draw int64 counts from the Poisson distribution of mean `lam`. Like all integers, they have no gradient."""
    mean = _parameter(lam, lambda x: (x >= 0) & (x <= _LARGEST_COUNT), "poisson: lam must lie in [0, 2**52]")
    return new_tensor(_variates("poisson", _shape(size, lam), mean.detach())._node, chunks, locale, False)


@by_label(same_shape)
def binomial(n: Any, p: Any, size: Any = None, *, chunks: Any = None, locale: LocaleChoice = None) -> Tensor:
    """Draw int64 counts of successes in `n` trials of probability `p`. Like all integers, they have no gradient."""
    complaint = "binomial: n must be a whole number in [0, 2**52]"
    trials = _parameter(n, lambda x: (x >= 0) & (x <= _LARGEST_COUNT) & (np.floor(x) == x), complaint)
    chance = _parameter(p, lambda x: (x >= 0) & (x <= 1), "binomial: p must lie in [0, 1]")
    counts = _variates("binomial", _shape(size, n, p), trials.detach(), chance.detach())
    return new_tensor(counts._node, chunks, locale, False)


@by_label(same_shape)
def integers(
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = INT64,
    endpoint: bool = False,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
) -> Tensor:
    """Integers from `low` up to `high`, or from 0 up to `low`; the upper end is included with `endpoint`.

    The bounds may be arrays or tensors, which broadcast.
    """
    low, high = (0, low) if high is None else (low, high)
    dtype = as_dtype(dtype)
    if dtype in INEXACT:
        raise UnsupportedTypeError(f"integers: {dtype} is not an integer type")
    shape, (low, high) = _shape(size, low, high), map(_bound, (low, high))
    least, most = integer_range(dtype)
    fits = (high >= low if endpoint else high > low) & (low >= least) & (high <= most + (not endpoint))
    complaint = f"integers: the range from {low} to {high} is empty, or does not fit {dtype}"
    _require(fits, complaint)
    # In uint64 everything wraps around, so a count of zero stands for all 2**64 values.
    first, count = _as_uint64(low), _as_uint64(high) - _as_uint64(low) + int(endpoint)
    bits = Tensor(STREAM.bits(shape))
    values = node_of(elementwise.where(count == 0, bits, bits % count) + first, dtype)
    return new_tensor(_require_lazily(values, fits, complaint), chunks, locale, False)


def permutation(x: Any, axis: int = 0, *, dtype: Any = None, chunks: Any = None, locale: LocaleChoice = None) -> Tensor:
    """``arange(x)``, or the array `x` along `axis`, in a random order. The order is drawn in one chunk."""
    source, length, axis = _population("permutation", x, axis)
    return _take_sample(source, argsort(Tensor(STREAM.bits((length,)))), axis, dtype, chunks, locale)


def choice(
    a: Any,
    size: Any = None,
    replace: bool = True,
    p: Any = None,
    axis: int = 0,
    shuffle: bool = True,
    *,
    dtype: Any = None,
    chunks: Any = None,
    locale: LocaleChoice = None,
) -> Tensor:
    """A sample of ``arange(a)``, or of the array `a` along `axis`, evenly or with the probabilities `p`.

    A sample without replacement is in a random order whatever `shuffle` says.
    """
    source, length, axis = _population("choice", a, axis)
    shape = _shape(size)
    count = math.prod(shape)
    if count > length and not (replace and length):
        raise ArgumentError(f"choice: {count} cannot be drawn from {length}" + " without replacement" * (not replace))
    weights = None if p is None else _probabilities(p, length, 0 if replace else count)
    if not replace:
        # Each element waits an exponential time, at the rate of its weight; the first to arrive are the sample.
        waits = -elementwise.log1p(-_unit((length,), FLOAT64)) / (1 if weights is None else weights)
        indices = topk(waits, count, largest=False)[1].reshape(shape)
    elif weights is None or not count:
        indices = integers(max(length, 1), size=shape)
    else:
        totals = weights.cumsum()
        indices = searchsorted(totals / totals[-1], _unit(shape, FLOAT64), "right")
    return _take_sample(source, indices, axis, dtype, chunks, locale)


def _variates(distribution: str, shape: Shape, *parameters: Tensor) -> Tensor:
    return Tensor(apply(Variate(distribution), STREAM.bits(shape), *map(node_of, parameters)))


def _parameter(value: Any, is_valid: Callable[[Any], Any], complaint: str) -> Tensor:
    """In float64. It is checked at once if it is known, and else when it is computed."""
    node = node_of(value, FLOAT64)
    valid = is_valid(copy_to_host(value, FLOAT64) if _is_known(value) else Tensor(node))
    _require(valid, complaint)
    return Tensor(_require_lazily(node, valid, complaint))


def _not_negative(name: str, value: Any) -> Tensor:
    return _parameter(value, lambda x: ~(x < 0), f"{name} must not be negative")


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype if dtype in FLOATS else FLOAT64).eps)


def _plain(value: Any) -> Any:
    return value if type(value) in (int, float) else Tensor(node_of(value))


def _is_known(value: Any) -> bool:
    """Whether looking at it computes nothing."""
    if isinstance(value, list | tuple):
        return all(map(_is_known, value))
    return isinstance(value, int | float | np.ndarray | np.generic)


def _bound(value: Any) -> Any:
    """A tensor, or else Python's integers, which are exact whatever their size."""
    if holds_tensors([value]):
        value = Tensor(node_of(fill_masked(value, INT64)))
        return value.astype(INT64) if value.dtype in FLOATS else value
    return np.frompyfunc(int, 1, 1)(value)


def _as_uint64(bound: Any) -> Tensor:
    return Tensor(node_of(bound if isinstance(bound, Tensor) else bound % (1 << 64), UINT64))


def _require(condition: Any, complaint: str) -> None:
    if not isinstance(condition, Tensor) and not np.all(condition):
        raise ArgumentError(complaint)


def _require_lazily(node: Node, condition: Any, complaint: str) -> Node:
    """What `_require` could not check at once is checked when `node` is computed."""
    return assert_where(node, node_of(condition), complaint) if isinstance(condition, Tensor) else node


def _population(name: str, value: Any, axis: int) -> tuple[Node | None, int, int]:
    """The array to draw from, or None for a range; how many there are; and the axis."""
    if shape_of(value):
        node = node_of(value)
        axis = as_axis(axis, node.ndim)
        return node, node.shape[axis], axis
    if not hasattr(value, "__index__"):
        raise UnsupportedTypeError(f"{name}: {value!r} is neither an integer nor an array")
    return None, as_shape(operator.index(value))[0], 0


def _take_sample(
    source: Node | None, indices: Tensor, axis: int, dtype: Any, chunks: Any, locale: LocaleChoice
) -> Tensor:
    node = node_of(indices) if source is None else take_node(source, node_of(indices), axis)
    like = node.spec if node.spec.is_chunked else None
    return new_tensor(node if dtype is None else convert(node, as_dtype(dtype)), chunks, locale, False, like)


def _probabilities(p: Any, length: int, needed: int) -> Tensor:
    """`p` in one chunk, so that its sums, and so the sample, do not depend on its chunks."""
    p = Tensor(node_of(p)) if holds_tensors([p]) else p
    if np.shape(p) != (length,):
        raise ShapeError(f"choice: p has shape {np.shape(p)}, but there are {length} to choose from")
    given = p.detach().rechunk(-1) if isinstance(p, Tensor) else np.asarray(p)
    check_conversion(given.dtype, FLOAT64)
    slack = math.sqrt(_epsilon(given.dtype))
    weights = given.astype(FLOAT64)
    valid = (weights >= 0).all() & (abs(weights.sum() - 1) <= slack) & ((weights > 0).sum() >= needed)
    complaint = "choice: p must not be negative, and must sum to 1" + f", with {needed} positive" * (needed > 1)
    _require(valid, complaint)
    return Tensor(_require_lazily(node_of(abs(weights)), valid, complaint))


def _float(dtype: Any) -> DType:
    if (result := as_dtype(dtype)) not in FLOATS:
        raise UnsupportedTypeError(
            f"{result} is not a floating-point type of real numbers; lg.random.integers draws integers, "
            "and x + 1j * y makes complex values of two draws"
        )
    return result


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [() if size is None else as_shape(size), *map(shape_of, parameters)]
    shape = broadcast_axes("random", shapes)[0]
    if size is not None and shape != shapes[0]:
        raise ShapeError(f"random: parameters of shapes {shapes[1:]} do not fit size {shapes[0]}")
    return shape


def _unit(shape: Shape, dtype: DType) -> Tensor:
    """float64 values in [0, 1) that `dtype` holds exactly, so that none is rounded up to 1."""
    digits = int(ml_dtypes.finfo(dtype).nmant) + 1
    return (Tensor(STREAM.bits(shape)) >> (64 - digits)) * 2.0**-digits
