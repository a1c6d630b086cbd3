"""Questions about shapes and dtypes, which compute nothing."""

from math import prod
from typing import Any

import numpy as np

from locograd._base.chunks import Shape, as_axes, as_shape
from locograd._base.dtypes import DType
from locograd._functions.dispatch.registry import export
from locograd._ops.math.elementwise import broadcast_axes
from locograd._tensor.tensor import Tensor, shape_of, unwrap_labelled


@export
def shape(a: Any) -> Shape:
    """The length of each axis."""
    return shape_of(a)


@export
def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape_of(a))


@export
def size(a: Any, axis: int | tuple[int, ...] | None = None) -> int:
    """The number of elements, in all or along `axis`."""
    lengths = shape_of(a)
    return prod(lengths[one] for one in as_axes(axis, len(lengths)))


@export
def broadcast_shapes(*args: Any) -> Shape:
    """The shape that arrays of these shapes broadcast to."""
    return broadcast_axes("broadcast_shapes", [(), *map(as_shape, args)])[0]


@export
def iscomplexobj(x: Any) -> bool:
    """Whether the dtype is complex, whatever the values."""
    if isinstance(x, list | tuple):
        return any(map(iscomplexobj, x))
    dtype = getattr(x, "dtype", None)
    return dtype.kind == "c" if isinstance(dtype, np.dtype) else bool(np.iscomplexobj(x))


@export
def isrealobj(x: Any) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


def _dtype_or_value(value: Any) -> Any:
    return value.dtype if isinstance(unwrap_labelled(value), Tensor) else value


@export
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that NumPy promotes these to."""
    return np.result_type(*map(_dtype_or_value, arrays_and_dtypes))


@export
def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Whether a dtype, or that of a tensor, becomes `to` under the rule `casting`."""
    return np.can_cast(_dtype_or_value(from_), to, casting)
