"""Looking up rows of a table, alone or in bags, and one-hot vectors."""

from math import inf
from typing import Any

from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError, OutOfRangeError, ShapeError
from locograd._functions.arranging.operands import as_integers, positions_along, required
from locograd._functions.creation import arange
from locograd._functions.elementwise import maximum, where
from locograd._functions.gather import take_along_axis, take_node
from locograd._functions.numerics.segments import segment_max, segment_sum
from locograd._functions.sorting import searchsorted
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import CheckIndices
from locograd._ops.indexing.sparse_rows import Lookup
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn._arguments import check_choice, to_working_dtype


def _check_indices(indices: Any, count: int) -> Node:
    return apply(CheckIndices(count, from_the_end=False), node_of(indices))


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"embedding: padding_idx {padding_idx} is not one of the table's {rows} rows")
    return int(padding_idx) % rows


def embedding(input: Any, weight: Any, padding_idx: int | None = None, *, sparse: bool = False) -> Tensor:
    """The rows of `weight` at the indices `input`. The row `padding_idx` gets no gradient.

    With `sparse`, the table's gradient is kept as a list of rows. An index outside the table raises when it is
    computed. There is no `max_norm` or `scale_grad_by_freq`.
    """
    table = node_of(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: weight {table.shape} is not a matrix")
    indices = _check_indices(input, table.shape[0])
    padding = None if padding_idx is None else padding_row(padding_idx, table.shape[0])
    rows = Tensor(apply(Lookup(0, padding), table, indices) if sparse else take_node(table, indices, 0))
    return rows if padding is None else where(Tensor(indices)[..., None] == padding, rows.detach(), rows)


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag's rows of `weight`; zeros for an empty bag.

    Parameters
    ----------
    input : Tensor
        A row of indices for each bag; or all indices in one vector, with `offsets`.
    weight : Tensor
    offsets : Tensor, optional
        Where each bag starts, from zero upwards; with `include_last_offset`, also where the last one ends.
    mode : {"mean", "sum", "max"}
    sparse : bool
        As in `embedding`.
    per_sample_weights : Tensor, optional
        A factor for each index of a "sum".
    include_last_offset : bool
    padding_idx : int, optional
        An index that is left out of its bag.
    """
    name, indices = "embedding_bag", Tensor(node_of(input))
    check_choice(f"{name}: mode", mode, ("sum", "mean", "max"))
    if indices.ndim != (2 if offsets is None else 1):
        given = "without" if offsets is None else "with"
        raise ShapeError(f"{name}: the input is a matrix, or a vector with offsets, not {indices.shape} {given} them")
    rows, dtype = to_working_dtype(embedding(indices, weight, padding_idx if sparse else None, sparse=sparse))
    if per_sample_weights is not None:
        if mode != "sum":
            raise ArgumentError(f"{name}: per_sample_weights need the mode 'sum', not {mode!r}")
        if (factors := Tensor(node_of(per_sample_weights, rows.dtype))).shape != indices.shape:
            raise ShapeError(f"{name}: per_sample_weights {factors.shape} and input {indices.shape} differ")
        rows = rows * factors[..., None]
    counted = indices != (-1 if padding_idx is None else padding_row(padding_idx, node_of(weight).shape[0]))
    if offsets is None:
        sizes = counted.sum(1)[:, None]
        if mode == "max" and indices.shape[1]:
            largest = where(counted[..., None], rows, -inf).argmax(1, keepdims=True)
            pooled = take_along_axis(rows, largest, 1)[:, 0]
        else:
            pooled = where(counted[..., None], rows, 0).sum(1)
    else:
        bags, count = _bags_of(indices, as_integers(name, offsets), include_last_offset)
        bags = where(counted, bags, -1)
        sizes = segment_sum(counted, bags, count)[:, None]
        pooled = (segment_max if mode == "max" else segment_sum)(rows, bags, count)
    if mode == "mean":
        pooled = pooled / maximum(sizes, 1).astype(pooled.dtype)
    return (where(sizes > 0, pooled, 0) if mode == "max" else pooled).astype(dtype)


def _bags_of(indices: Tensor, offsets: Tensor, include_last_offset: bool) -> tuple[Tensor, int]:
    """The number of the bag that each index is in, or -1 for none; and how many bags there are."""
    if offsets.ndim != 1 or len(offsets) < include_last_offset:
        raise ShapeError(f"embedding_bag: offsets {offsets.shape} are not a vector of where the bags start")
    count, length = len(offsets) - include_last_offset, len(indices)
    is_valid = (offsets[:1] == 0).all() & (offsets[1:] >= offsets[:-1]).all() & (offsets <= length)
    offsets = required(offsets, is_valid, f"embedding_bag: the offsets do not rise from 0 to at most {length}")
    bags = searchsorted(offsets, positions_along(indices), side="right") - 1
    return where(bags < count, bags, -1), count


def one_hot(tensor: Any, num_classes: int = -1) -> Tensor:
    """One-hot int64 vectors along a new last axis. Without `num_classes`, the largest label is computed at once."""
    labels = Tensor(node_of(tensor))
    if num_classes == -1 and labels.size:
        num_classes = max(int(labels.max()), 0) + 1
    if num_classes < 1:
        raise ArgumentError(f"one_hot: labels of shape {labels.shape} need a positive num_classes, not {num_classes}")
    return (Tensor(_check_indices(labels, num_classes))[..., None] == arange(num_classes)).astype(INT64)
