"""`repeat` and `tile`, which repeat elements and whole tensors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from locograd._base.chunks import as_shape
from locograd._base.dtypes import INT64
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions.creation import arange
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.gather import take, take_node
from locograd._functions.manipulation import node_and_axis
from locograd._functions.sorting import searchsorted
from locograd._graph import Node
from locograd._ops.blocks import replace_at
from locograd._ops.movement.shape import broadcast, reshape
from locograd._ops.movement.slicing import concatenate
from locograd._tensor.host_arrays import fill_masked
from locograd._tensor.tensor import Tensor, node_of


def _copies(x: Node, axis: int, count: int, position: int) -> Node:
    """`count` copies on a new axis at `position`, merged into its neighbour `axis`."""
    before, after = x.shape[:position], x.shape[position:]
    copies = broadcast(reshape(x, (*before, 1, *after)), (*before, count, *after))
    return reshape(copies, replace_at(x.shape, axis, x.shape[axis] * count))


@array_function(positional)
def tile(A: Any, reps: int | Iterable[int]) -> Tensor:
    """`A` laid end to end, `reps` times along each axis."""
    x, counts = node_of(A), as_shape(reps)
    x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        if count != 1:
            x = concatenate([x] * count, axis) if count and x.spec.splits(axis) else _copies(x, axis, count, axis)
    return Tensor(x)


@array_function(positional)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element along `axis`, or of the flattened tensor, `repeats` times: one count for all, or one each.

    Counts that are a tensor decide the shape, so their sum is computed at once.
    """
    x, axis = node_and_axis(a, axis)
    counts = repeats if isinstance(repeats, Tensor) else np.asarray(fill_masked(repeats, INT64))
    if counts.size and counts.dtype.kind not in "biu":
        raise UnsupportedTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (x.shape[axis],)) or (counts < 0).any():
        raise ShapeError(f"repeat: counts of shape {counts.shape} are negative or do not fit axis {axis} of {x.shape}")
    if counts.size == 1:
        return Tensor(_copies(x, axis, int(counts.item()), axis + 1))
    if isinstance(counts, Tensor):
        ends = counts.astype(INT64).cumsum()
        return take(Tensor(x), searchsorted(ends, arange(ends[-1].item() if ends.size else 0), "right"), axis)
    return Tensor(take_node(x, np.repeat(np.arange(x.shape[axis], dtype=np.int64), counts.astype(np.intp)), axis))
