"""Gathers and scatters by integer indices. NumPy indices are checked at once, and tensors when they are computed."""

from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from locograd._base.chunks import Edges, as_axis, even_sizes, sizes_of
from locograd._base.dtypes import BOOL, INT64, accumulator
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError, UnsupportedTypeError
from locograd._functions import elementwise
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function, export
from locograd._functions.manipulation import node_and_axis
from locograd._graph import Node, Spec, apply
from locograd._ops.blocks import replace_at
from locograd._ops.indexing.gather import CheckIndices, ScatterAdd, Take, TakeAlong
from locograd._ops.indexing.selection import Nonzero, TakeRising
from locograd._ops.layout import alias, layout_like, rechunk_axis
from locograd._ops.math.elementwise import add, broadcast_axes, cast, promoted
from locograd._ops.movement.shape import broadcast
from locograd._ops.reductions.cumulative import BlockTotals
from locograd._ops.reductions.scan_rules import ScanRule
from locograd._ops.versions import while_unchanged
from locograd._tensor.evaluation import evaluate, from_array
from locograd._tensor.host_arrays import fill_masked
from locograd._tensor.tensor import Tensor, holds_tensors, node_of, operand_of

Indices: TypeAlias = Node | np.ndarray[Any, Any]

_SMALLEST_CHUNK = 16 << 20  # bytes of a result that are worth a chunk of their own


class InvalidIndexError(UnsupportedTypeError, IndexError):
    """Something that is no index, or index arrays that do not fit each other."""


class SortedIndices(NamedTuple):
    """Indices in ascending order, of which ``found[j]`` lie before ``edges[j]``, so each chunk knows its own."""

    indices: Node
    edges: Edges
    found: tuple[int, ...]


def as_indices(value: Any) -> Indices:
    """Integers or a mask, left on the client if that is where they are."""
    indices: Indices
    if isinstance(value, np.ma.MaskedArray):
        value = np.asarray(fill_masked(value, value.dtype))
    if hasattr(value, "__dask_graph__") or holds_tensors([value]):
        indices = node_of(value)
    else:
        indices = np.asarray(value)
        if not indices.size and not isinstance(value, np.ndarray):
            indices = indices.astype(INT64)
    if indices.dtype.kind not in "biu":
        kind = type(value).__name__ if indices.dtype.kind in "OU" else indices.dtype
        raise InvalidIndexError(f"indices are integers, slices, None, ... and arrays of integers or bool, not {kind}")
    return indices


def check_indices(indices: Indices, axis: int, shape: tuple[int, ...]) -> Indices:
    """As int64, with negative ones counted from the end of `axis`."""
    length = shape[axis]
    if isinstance(indices, Node):
        return apply(CheckIndices(length), indices)
    bad = (indices < -length) | (indices >= length)
    if bad.any():
        raise OutOfRangeError(f"index {indices[bad][0]} is out of bounds for axis {axis} of shape {shape}")
    return np.asarray(indices.astype(INT64) % max(length, 1))


def index_node(indices: Indices) -> Node:
    return indices if isinstance(indices, Node) else node_of(indices)


def sorted_indices(indices: np.ndarray[Any, Any], edges: Edges) -> SortedIndices:
    found = tuple(np.searchsorted(indices, edges).tolist())
    return SortedIndices(from_array(indices, Spec.of(indices.shape, INT64, (sizes_of(found),))), edges, found)


def true_positions(mask: Indices, edges: Edges) -> SortedIndices:
    """Where a vector is true, in one chunk for each of `edges`. Of a tensor only the counts reach the client."""
    if not isinstance(mask, Node):
        return sorted_indices(np.flatnonzero(mask).astype(INT64), edges)
    if not mask.spec.size:
        return sorted_indices(np.zeros(0, INT64), edges)
    edges = edges if len(edges) > 2 else mask.spec.edges[0]
    mask = alias(rechunk_axis(mask, 0, sizes_of(edges)), tracked=False)
    watched = while_unchanged(mask)
    # The mask is kept: computed again, in other kernels, it might round to other counts.
    (counts,), (mask.cached,) = evaluate(
        [apply(BlockTotals(ScanRule("add", 0), edges, True), cast(mask, INT64))], [mask]
    )
    found = tuple(accumulate(counts.tolist(), initial=0))
    return SortedIndices(apply(Nonzero(edges, found), watched), edges, found)


def edges_along(x: Node, axis: int) -> Edges:
    return x.spec.edges[axis] if x.spec.splits(axis) else (0, x.shape[axis])


def take_node(x: Node, indices: Indices | SortedIndices, axis: int) -> Node:
    """`take` of checked indices, in the way that moves least."""
    is_split = x.spec.splits(axis)
    rows = max(*x.spec.chunks[axis], _SMALLEST_CHUNK * x.shape[axis] // x.spec.nbytes) if is_split else 0
    if isinstance(indices, np.ndarray) and is_split and _rise_evenly(indices, x.spec.edges[axis], 2 * rows):
        indices = sorted_indices(indices, x.spec.edges[axis])
    if isinstance(indices, SortedIndices):
        if len(indices.edges) > 2:
            return apply(TakeRising(axis, indices.edges, indices.found), x, indices.indices)
        indices = indices.indices
    node = index_node(indices)
    return apply(Take(axis), x, _in_chunks_of(node, rows) if is_split else node)


def _rise_evenly(indices: np.ndarray[Any, Any], edges: Edges, most: int) -> bool:
    """Whether `indices` are an ascending vector, of which no chunk has over `most`."""
    rises = indices.ndim == 1 and (np.diff(indices) >= 0).all()
    return bool(rises and np.diff(np.searchsorted(indices, edges)).max() <= most)


def _in_chunks_of(indices: Node, points: int) -> Node:
    """`indices` in chunks of about `points` at most, so that the result's chunks do not outgrow the table's."""
    if not indices.ndim:
        return indices
    first, *others = indices.spec.chunks
    width = prod(map(max, others))
    parts = (even_sizes(size, -(-size * width // points)) for size in first)
    return rechunk_axis(indices, 0, tuple(size for sizes in parts for size in sizes))


def _integers(name: str, value: Any) -> Indices:
    indices = as_indices(value)
    if indices.dtype != BOOL:
        return indices
    if name != "take":
        raise InvalidIndexError(f"{name}: indices must be integers, not bool")
    return cast(indices, INT64) if isinstance(indices, Node) else indices.astype(INT64)


@array_function(positional)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor. `mode` may also be "wrap" or "clip"."""
    x, axis = node_and_axis(a, axis)
    chosen, length = _integers("take", indices), x.shape[axis]
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"take: mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and length:
        wide = Tensor(cast(index_node(chosen), INT64))
        chosen = (wide % length if mode == "wrap" else elementwise.clip(wide, 0, length - 1))._node
    return Tensor(take_node(x, check_indices(chosen, axis, x.shape), axis))


@array_function(positional)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """For each position along the other axes, its own `indices` along `axis`."""
    x, axis = node_and_axis(arr, axis)
    chosen = index_node(check_indices(_integers("take_along_axis", indices), axis, x.shape))
    if chosen.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: shapes {x.shape} and {chosen.shape} differ in their number of axes")
    others, _ = broadcast_axes("take_along_axis", [replace_at(node.shape, axis, 1) for node in (x, chosen)])
    x, chosen = (broadcast(node, replace_at(others, axis, node.shape[axis])) for node in (x, chosen))
    return Tensor(apply(TakeAlong(axis), x, chosen))


@export
def scatter_add(t: Any, indices: Any, values: Any, axis: int = 0) -> Tensor:
    """`t` with `values` added where ``take(t, indices, axis)`` would read. Repeated indices add up.

    Examples
    --------
    >>> lg.scatter_add(lg.zeros(3), [0, 2, 0], [1.0, 2.0, 3.0]).compute()
    array([4., 0., 2.])
    """
    x = node_of(t)
    axis, added = as_axis(axis, x.ndim), operand_of(values)
    chosen, dtype = index_node(check_indices(_integers("scatter_add", indices), axis, x.shape)), promoted(x, added)
    wide, shape = accumulator(dtype), x.shape[:axis] + chosen.shape + x.shape[axis + 1 :]
    added = broadcast(cast(added, wide) if isinstance(added, Node) else node_of(added, wide), shape)
    sums = layout_like(apply(ScatterAdd(axis, x.spec.chunks[axis]), added, chosen), x.spec)
    return Tensor(cast(add(cast(x, wide), sums), dtype))
