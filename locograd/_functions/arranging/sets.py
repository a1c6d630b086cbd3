"""Distinct values, set operations and sorting by several keys. All are sorts, so they may be larger than memory."""

from math import prod
from typing import Any, NamedTuple

from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL, COMPLEXES
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import gather, manipulation
from locograd._functions.arranging.index_arrays import flatnonzero
from locograd._functions.arranging.operands import as_integers, as_tensor
from locograd._functions.creation import full_like, zeros_like
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import minimum
from locograd._functions.padding import pad
from locograd._functions.shifting import diff
from locograd._functions.sorting import argsort, searchsorted, sort
from locograd._tensor.tensor import Tensor


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@array_function(positional)
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    """The indices that sort by several keys, of which the last counts most. It takes one sort for each key."""
    columns = [as_tensor(key) for key in keys]
    if len({column.shape for column in columns}) != 1:
        raise ShapeError(f"lexsort needs keys of one shape, not {[column.shape for column in columns]}")
    order = argsort(columns[0], axis)
    for column in columns[1:]:
        order = gather.take_along_axis(order, argsort(gather.take_along_axis(column, order, axis), axis), axis)
    return order


@array_function(positional)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct values, or slices along `axis`, always sorted. Their number is computed at once.

    The gradient of each goes to its first occurrence. The options add, in this order, the position of that
    occurrence, the indices that rebuild `ar` from the result, and how often each value occurs.

    Examples
    --------
    >>> lg.compute(*lg.unique(lg.tensor([3, 1, 3, 2], chunks=2), return_counts=True))
    (array([1, 2, 3]), array([1, 1, 2]))
    """
    given = as_tensor(ar)
    axis = None if axis is None else as_axis(axis, given.ndim)
    x = given.ravel() if axis is None else manipulation.moveaxis(given, axis, 0)
    width = prod(x.shape[1:])
    if x.ndim == 1:
        order, ordered = argsort(x), sort(x)
    else:
        order = lexsort(x.reshape(len(x), width).T[::-1]) if width else argsort(x.sum(tuple(range(1, x.ndim))))
        ordered = x[order]
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if x.ndim > 1:
        differs = differs.any(tuple(range(1, x.ndim)))
    elif equal_nan:
        differs = differs & (earlier == earlier)  # NaN sorts last
    is_first = pad(differs, (min(len(x), 1), 0), constant_values=True)
    starts = gather.true_positions(is_first._node, gather.edges_along(ordered._node, 0))
    results = [manipulation.moveaxis(Tensor(gather.take_node(ordered._node, starts, 0)), 0, axis or 0)]
    if return_index:
        results.append(Tensor(gather.take_node(order._node, starts, 0)))
    if return_inverse:
        inverse = gather.scatter_add(zeros_like(order), order, is_first.cumsum() - 1)
        results.append(inverse.reshape(given.shape) if axis is None else inverse)
    if return_counts:
        results.append(diff(Tensor(starts.indices), append=len(x)))
    return results[0] if len(results) == 1 else tuple(results)


@array_function(positional)
def unique_values(x: Any, /) -> Tensor:
    """The distinct values, sorted. Each NaN is distinct."""
    return as_tensor(unique(x, equal_nan=False))


@array_function(positional)
def unique_counts(x: Any, /) -> UniqueCountsResult:
    """`unique_values`, and how often each occurs."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@array_function(positional)
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """`unique_values`, and the indices that rebuild `x` from them."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@array_function(positional)
def unique_all(x: Any, /) -> UniqueAllResult:
    """`unique_values`, their first positions, the indices that rebuild `x`, and their counts."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def _ranks(x: Tensor) -> Tensor:
    """For each element of a vector, how many distinct values sort before it."""
    order = argsort(x)
    ordered = x[order]
    return gather.scatter_add(zeros_like(order), order, pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum())


@array_function(positional)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Tensor:
    """Whether each of `element` is among `test_elements`. It is lazy; `assume_unique` and `kind` change nothing."""
    x, known = as_tensor(element), as_tensor(test_elements).ravel()
    if not known.size:
        return full_like(x, invert, BOOL)
    if COMPLEXES & {x.dtype, known.dtype}:  # which cannot be searched for, but their ranks can
        ranks = _ranks(manipulation.concatenate([x, known], None))
        x, known = ranks[: x.size].reshape(x.shape), ranks[x.size :]
    known = sort(known)
    nearest = gather.take(known, minimum(searchsorted(known, x), known.size - 1))
    return nearest != x if invert else nearest == x


@array_function(positional)
def union1d(ar1: Any, ar2: Any) -> Tensor:
    """The distinct values that are in either, sorted."""
    return as_tensor(unique(manipulation.concatenate([ar1, ar2], None)))


def _distinct(a: Any, assume_unique: bool) -> Tensor:
    return as_tensor(a).ravel() if assume_unique else as_tensor(unique(a))


@array_function(positional)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The distinct values that are in both, sorted; with `return_indices`, also their first positions in each."""
    (first, in_first), (second, in_second) = unique(ar1, True), unique(ar2, True)
    both = manipulation.concatenate([first, second])
    order, ordered = argsort(both), sort(both)
    pairs = flatnonzero(ordered[1:] == ordered[:-1])
    if not return_indices:
        return ordered[pairs]
    return ordered[pairs], in_first[order[pairs]], in_second[order[pairs + 1] - len(first)]


@array_function(positional)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    """The distinct values of `ar1` that are not in `ar2`; sorted unless `assume_unique`."""
    x = _distinct(ar1, assume_unique)
    return x[isin(x, ar2, invert=True)]


@array_function(positional)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    """The distinct values that are in just one of the two, sorted."""
    values, counts = unique_counts(manipulation.concatenate([_distinct(a, assume_unique) for a in (ar1, ar2)]))
    return values[counts == 1]


def _check_ranks(name: str, ordered: Tensor, kth: Any, axis: int | None) -> Tensor:
    length, ranks = ordered.shape[axis or 0], as_integers(name, kth).compute()
    if ordered.size and ((ranks < -length) | (ranks >= length)).any():
        raise ArgumentError(f"{name}: kth {ranks} is out of bounds for an axis of length {length}")
    return ordered


@array_function(positional)
def partition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    """`a` with its `kth` smallest in place. It is sorted throughout, the one order that no chunking can change."""
    return _check_ranks("partition", sort(a, axis), kth, axis)


@array_function(positional)
def argpartition(a: Any, kth: Any, axis: int | None = -1) -> Tensor:
    """The indices that `partition` the tensor."""
    return _check_ranks("argpartition", argsort(a, axis), kth, axis)
