"""Functions that make tensors: `tensor`, `zeros`, `arange` and their like."""

from math import ceil, nan
from typing import Any

import numpy as np

from locograd._autodiff.guards import refuse_lost_gradient
from locograd._base.chunks import Chunks, as_axis, as_chunks, as_shape
from locograd._base.device import check_device
from locograd._base.dtypes import FLOAT64, INEXACT, as_dtype, double_of
from locograd._base.errors import ArgumentError, GradientError, UnsupportedTypeError
from locograd._functions.dispatch.labels import paired, positional
from locograd._functions.dispatch.registry import array_function, export
from locograd._graph import Node, Spec
from locograd._ops.layout import as_given, detach, with_layout
from locograd._ops.math.elementwise import add, call, cast, divide, multiply, promoted, subtract, where
from locograd._ops.movement.halos import band_mask
from locograd._ops.movement.shape import along_axis, broadcast, move_axes
from locograd._ops.sources import iota
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.evaluation import from_array
from locograd._tensor.placement import LocaleChoice, names_for_new_tensor
from locograd._tensor.tensor import Tensor, convert, node_of, operand_of, unwrap_labelled

LARGEST_UNASKED_CHUNK = 128 << 20
_NO_NEW_LEAF = "Leave out requires_grad=True, which it does not need, or detach() what it is made from"


def new_tensor(node: Node, chunks: Any, locale: LocaleChoice, requires_grad: bool, like: Spec | None = None) -> Tensor:
    """A tensor with the value of `node`. By default it is laid out `like` another, or chunked only if huge.

    The gradient goes on to what `node` was made from, unless `requires_grad` asks for a new leaf.
    """
    if chunks is None and like is None and node.spec.nbytes > LARGEST_UNASKED_CHUNK:
        chunks = "auto"
    splits: Chunks = as_chunks(chunks, node.shape, node.dtype, like.chunks if like else None)
    names = names_for_new_tensor(locale) or (like.locales if like else None)
    if node.tracked and not requires_grad:
        return Tensor(with_layout(node, splits, names))
    refuse_lost_gradient(node, "a new leaf", _NO_NEW_LEAF)
    return Tensor(as_given(with_layout(detach(node), splits, names))).requires_grad_(requires_grad)


@export
def tensor(
    data: Any,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """Make a tensor from a copy of `data`.

    Parameters
    ----------
    data : array_like
        It may be, or hold, tensors, whose gradients flow through the result. Masked values become NaN.
    dtype : dtype, optional
    chunks : optional
        Any form that Dask takes. By default the tensor is one chunk, given to every locale that needs it.
    locale : Locale or list of Locale, optional
        Pins the chunks. By default they are spread over all locales.
    requires_grad : bool
        Make a new leaf, at which the gradient ends.
    device : optional
        For the array API standard: None, or any tensor's `device`.

    Examples
    --------
    >>> x = lg.tensor([1.0, 2.0, 3.0], chunks=2, requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad.compute()
    array([2., 4., 6.])
    """
    check_device(device)
    node = node_of(data, None if dtype is None else as_dtype(dtype))
    if requires_grad and node.tracked and not isinstance(unwrap_labelled(data), Tensor):
        raise GradientError(f"a new leaf would keep the gradient from the tensors in this list. {_NO_NEW_LEAF}")
    if node.payload is not None and not isinstance(unwrap_labelled(data), Tensor):
        # Chunk the fresh copy itself, so that each locale is sent only its own chunks.
        array = (
            next(iter((node.payload.arrays or {}).values()))
            if isinstance(node.payload, DistributedArray)
            else node.payload
        )
        splits = as_chunks(chunks, node.shape, node.dtype)
        node, chunks = from_array(array, Spec.of(node.shape, node.dtype, splits, names_for_new_tensor(locale))), None
    return new_tensor(node, chunks, locale, requires_grad, like=node.spec)


@export
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """A tensor of `shape`, filled with `fill_value`. It takes no memory until it is needed.

    Here and in the other functions that make tensors, the keywords are those of `tensor`.
    """
    check_device(device)
    value = node_of(fill_value, None if dtype is None else as_dtype(dtype))
    return new_tensor(broadcast(value, as_shape(shape)), chunks, locale, requires_grad)


@export
def zeros(shape: Any, dtype: Any = None, *, device: Any = None, **layout: Any) -> Tensor:
    """A tensor of zeros, float64 by default. It takes the keywords of `full`."""
    return full(shape, 0, FLOAT64 if dtype is None else dtype, device=device, **layout)


@export
def ones(shape: Any, dtype: Any = None, *, device: Any = None, **layout: Any) -> Tensor:
    """A tensor of ones, float64 by default. It takes the keywords of `full`."""
    return full(shape, 1, FLOAT64 if dtype is None else dtype, device=device, **layout)


@array_function(positional)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    shape: Any = None,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """A tensor filled with `fill_value`, by default with the shape, dtype, chunks and locales of `a`."""
    check_device(device)
    like = node_of(a).spec
    value = node_of(fill_value, like.dtype if dtype is None else as_dtype(dtype))
    if shape is not None and as_shape(shape) != like.shape:
        return full(shape, Tensor(value), chunks=chunks, locale=locale, requires_grad=requires_grad)
    return new_tensor(broadcast(value, like.shape), chunks, locale, requires_grad, like)


@array_function(positional)
def zeros_like(a: Any, dtype: Any = None, *, shape: Any = None, device: Any = None, **layout: Any) -> Tensor:
    """A tensor of zeros like `a`. It takes the keywords of `full_like`."""
    return full_like(a, 0, dtype, shape=shape, device=device, **layout)


@array_function(positional)
def ones_like(a: Any, dtype: Any = None, *, shape: Any = None, device: Any = None, **layout: Any) -> Tensor:
    """A tensor of ones like `a`. It takes the keywords of `full_like`."""
    return full_like(a, 1, dtype, shape=shape, device=device, **layout)


@export
def arange(
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `stop`."""
    check_device(device)
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ArgumentError("arange: step must not be zero")
    natural = np.result_type(np.int64, start, stop, step)
    if natural.kind == "c":
        raise UnsupportedTypeError("arange: complex numbers have no order; use linspace")
    if natural.kind == "i":
        count = len(range(int(start), int(stop), int(step)))
    else:
        span = (stop - start) / step
        count = ceil(span.detach() if isinstance(span, Tensor) else span)
    values = add(multiply(iota(max(count, 0)), node_of(step, natural)), node_of(start, natural))
    return new_tensor(cast(values, natural if dtype is None else as_dtype(dtype)), chunks, locale, requires_grad)


@export
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Tensor:
    """An `N` by `M` matrix with ones on its `k`-th diagonal."""
    check_device(device)
    rows, columns = as_shape((N, N if M is None else M))
    values = cast(band_mask("equal", rows, columns, int(k)), FLOAT64 if dtype is None else as_dtype(dtype))
    return new_tensor(values, chunks, locale, requires_grad)


@array_function(paired)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
    device: Any = None,
) -> Any:
    """`num` evenly spaced values from `start` to `stop`, which may be arrays; with `retstep`, their spacing too."""
    check_device(device)
    (count,) = as_shape(num)
    first, last = operand_of(start), operand_of(stop)
    natural = promoted(first, last) if promoted(first, last) in INEXACT else FLOAT64
    wide = double_of(natural)
    first, last = (cast(end, wide) if isinstance(end, Node) else end * 1.0 for end in (first, last))
    span, steps = subtract(last, first), count - bool(endpoint)
    step = divide(span, steps if steps > 0 else nan)
    positions = along_axis(iota(count), 0, span.ndim + 1)
    values = add(multiply(positions, step if steps > 0 else span), first)
    if endpoint and count > 1:
        values = where(call("equal", positions, steps), last, values)
    result = natural if dtype is None else as_dtype(dtype)
    values = convert(call("floor", values) if result.kind in "iu" else values, result)
    made = new_tensor(move_axes(values, [0], [as_axis(axis, values.ndim)]), chunks, locale, requires_grad)
    return (made, Tensor(cast(step, natural))) if retstep else made
