"""Indexing."""

import operator
from typing import Any

import numpy as np

from locograd._chunks import as_axis
from locograd._errors import OutOfRangeError, UnsupportedTypeError
from locograd._functions.registry import registered
from locograd._ops import gather
from locograd._ops.shape import reshape
from locograd._ops.slicing import sliced
from locograd._tensor import Tensor, node_of


@registered
def getitem(a: Tensor, index: Any) -> Tensor:
    x = node_of(a)
    items = list(index) if isinstance(index, tuple) else [index]
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > x.ndim:
        raise OutOfRangeError(f"{named} indices are too many for shape {x.shape}")
    gap = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    items[gap : gap + 1] = [slice(None)] * (x.ndim - named)

    axis, shape = 0, []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = x.shape[axis]
        if isinstance(item, slice):
            x = sliced(x, axis, range(length)[item])
            shape.append(x.shape[axis])
        elif isinstance(item, bool) or not hasattr(item, "__index__") or np.ndim(item):
            raise UnsupportedTypeError("indices are integers, slices, None and ...; for an array of them use take")
        elif -length <= (position := operator.index(item)) < length:
            x = sliced(x, axis, range(position % length, position % length + 1))
        else:
            raise OutOfRangeError(f"index {position} is out of bounds for axis {axis} of shape {a.shape}")
        axis += 1
    return Tensor(reshape(x, shape))


@registered
def take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor."""
    x = node_of(a)
    if axis is None:
        x = reshape(x, [x.spec.size])
    return Tensor(gather.take(x, node_of(indices), as_axis(axis or 0, x.ndim)))
