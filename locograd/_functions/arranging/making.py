"""More functions that make tensors. Those with `layout` take the keywords of `full`."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.device import DLPACK_CPU, check_device
from locograd._base.dtypes import FLOAT64, as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions import creation, elementwise, manipulation
from locograd._functions.arranging.index_arrays import indices
from locograd._functions.arranging.operands import as_tensor, common_dtype, required
from locograd._functions.dispatch.labels import paired, positional
from locograd._functions.dispatch.registry import array_function, export
from locograd._tensor.host_arrays import is_torch_bfloat16
from locograd._tensor.tensor import Tensor


@export
def array(object: Any, dtype: Any = None, *, ndmin: int = 0, **layout: Any) -> Tensor:
    """`tensor`, under NumPy's name, with at least `ndmin` axes."""
    x = as_tensor(object, None if dtype is None else as_dtype(dtype)) if ndmin else object
    return creation.tensor(manipulation.at_least(ndmin, x) if ndmin else x, dtype, **layout)


@export
def asarray(a: Any, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """`a` itself if it is a tensor of that dtype, or else a new tensor. `copy` demands or forbids a new one."""
    check_device(device)
    if isinstance(a, Tensor) and (dtype is None or a.dtype == as_dtype(dtype)):
        return as_tensor(a) if copy else a
    if copy is not None and not copy:
        raise ArgumentError("asarray: copy=False needs a tensor of that dtype; anything else is copied")
    return creation.tensor(a, dtype)


@export
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor with a copy of another library's array, taken by DLPack. A tensor is given back, as by `asarray`."""
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if copy is not None and not copy:
        raise BufferError("from_dlpack: a tensor never shares another library's memory, so copy=False cannot be met")
    if is_torch_bfloat16(x):
        return creation.tensor(x.cpu(), device=device)
    is_on_host = x.__dlpack_device__()[0] == DLPACK_CPU
    return creation.tensor(np.from_dlpack(x) if is_on_host else np.from_dlpack(x, device="cpu"), device=device)


@export
def empty(shape: Any, dtype: Any = None, *, device: Any = None, **layout: Any) -> Tensor:
    """A tensor to be filled in. It holds zeros, which take no memory."""
    return creation.zeros(shape, dtype, device=device, **layout)


@array_function(positional)
def empty_like(prototype: Any, dtype: Any = None, *, shape: Any = None, device: Any = None, **layout: Any) -> Tensor:
    """A tensor like `prototype`, to be filled in. It holds zeros."""
    return creation.zeros_like(prototype, dtype, shape=shape, device=device, **layout)


@export
def identity(n: int, dtype: Any = None, **layout: Any) -> Tensor:
    """The identity matrix."""
    return creation.eye(n, dtype=dtype, **layout)


@export
def fromfunction(
    function: Callable[..., Any], shape: Iterable[int], *, dtype: Any = float, chunks: Any = None, **kwargs: Any
) -> Any:
    """What `function` gives for one tensor of indices along each axis."""
    return function(*manipulation.broadcast_arrays(*indices(shape, dtype, True, chunks=chunks)), **kwargs)


@export
def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, **layout: Any) -> Tensor:
    """A vector of the first `count`, or all, numbers of an iterable."""
    items = list(iter if count < 0 else islice(iter, count))
    if len(items) < count:
        raise ShapeError(f"fromiter: count is {count}, but there are only {len(items)} numbers")
    x = as_tensor(items, as_dtype(dtype))
    if x.ndim != 1:
        raise ShapeError(f"fromiter needs numbers, not arrays of shape {x.shape[1:]}")
    return creation.tensor(x, **layout)


@export
def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, **layout: Any) -> Tensor:
    """A vector from a copy of bytes."""
    return creation.tensor(np.frombuffer(buffer, dtype, count, offset), **layout)


@array_function(paired)
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
    *,
    chunks: Any = None,
) -> Tensor:
    """`base` to the powers of `linspace`."""
    if type(base) not in (int, float, complex):
        start, stop, base = manipulation.broadcast_arrays(start, stop, base)
    powers = elementwise.power(base, creation.linspace(start, stop, num, endpoint))
    return creation.tensor(manipulation.moveaxis(powers, 0, axis), dtype, chunks=chunks)


@array_function(paired)
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0, *, chunks: Any = None
) -> Tensor:
    """`num` values from `start` to `stop`, each the same multiple of the one before."""
    ends = as_tensor(start), as_tensor(stop)
    wide = np.result_type(FLOAT64, common_dtype(*ends), FLOAT64 if dtype is None else as_dtype(dtype))
    first, last = manipulation.broadcast_arrays(*(end.astype(wide) for end in ends))
    first = required(first, (first != 0) & (last != 0), "geomspace: an end is zero")
    sign = elementwise.sign(first)
    values = sign * logspace(elementwise.log10(first / sign), elementwise.log10(last / sign), num, endpoint)
    if num > 1 and endpoint:
        values[-1] = last
    values[:1] = first
    return creation.tensor(manipulation.moveaxis(values, 0, as_axis(axis, values.ndim)), dtype, chunks=chunks)
