"""Making tensors."""

from math import ceil
from typing import Any

import numpy as np

from locograd._chunks import Chunks, as_chunks, as_shape
from locograd._dtypes import FLOAT64, as_dtype
from locograd._errors import ArgumentError
from locograd._evaluation import from_array
from locograd._functions.registry import registered
from locograd._graph import Node, Spec
from locograd._ops.elementwise import add, cast, multiply
from locograd._ops.layout import detached, laid_out
from locograd._ops.shape import broadcast
from locograd._ops.sources import iota
from locograd._placement import LocaleChoice, names_for_new_tensor
from locograd._runtime.holding import Holding
from locograd._tensor import Tensor, node_of

_LARGEST_UNASKED_CHUNK = 128 << 20


def new_tensor(node: Node, chunks: Any, locale: LocaleChoice, requires_grad: bool, like: Spec | None = None) -> Tensor:
    """A leaf with the value of `node`. Unless told otherwise it is laid out `like` another, or cut only if huge."""
    if chunks is None and like is None and node.spec.nbytes > _LARGEST_UNASKED_CHUNK:
        chunks = "auto"
    cuts: Chunks = as_chunks(chunks, node.shape, node.dtype, like.chunks if like else None)
    names = names_for_new_tensor(locale) or (like.locales if like else None)
    return Tensor(laid_out(detached(node), cuts, names)).requires_grad_(requires_grad)


def tensor(
    data: Any,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor with a copy of `data`.

    Parameters
    ----------
    data : array_like
    dtype : dtype, optional
    chunks : optional
        Any form that Dask takes. By default the tensor is one chunk, given to every locale that needs it.
    locale : Locale or list of Locale, optional
        Pins the chunks. By default they are dealt over all locales.
    requires_grad : bool

    Examples
    --------
    >>> x = lg.tensor([1.0, 2.0, 3.0], chunks=2, requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad.compute()
    array([2., 4., 6.])
    """
    node = node_of(data, None if dtype is None else as_dtype(dtype))
    if not isinstance(data, Tensor) and node.payload is not None:
        # Cut the fresh copy itself, so that each locale is sent only its own chunks.
        array = next(iter((node.payload.arrays or {}).values())) if isinstance(node.payload, Holding) else node.payload
        cuts = as_chunks(chunks, node.shape, node.dtype)
        node, chunks = (
            from_array(array, Spec.of(node.shape, node.dtype, cuts, names_for_new_tensor(locale))),
            None,
        )
    return new_tensor(node, chunks, locale, requires_grad, like=node.spec)


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of `shape`, filled with `fill_value`. It takes no memory until it is needed."""
    value = node_of(fill_value, None if dtype is None else as_dtype(dtype))
    return new_tensor(broadcast(value, as_shape(shape)), chunks, locale, requires_grad)


def zeros(shape: Any, dtype: Any = None, **layout: Any) -> Tensor:
    """Zeros; takes the keywords of `full`."""
    return full(shape, 0, FLOAT64 if dtype is None else dtype, **layout)


def ones(shape: Any, dtype: Any = None, **layout: Any) -> Tensor:
    """Ones; takes the keywords of `full`."""
    return full(shape, 1, FLOAT64 if dtype is None else dtype, **layout)


@registered
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full`, with the shape, dtype, chunks and locales of `a` unless told otherwise."""
    like = node_of(a).spec
    value = node_of(fill_value, like.dtype if dtype is None else as_dtype(dtype))
    return new_tensor(broadcast(value, like.shape), chunks, locale, requires_grad, like)


@registered
def zeros_like(a: Any, dtype: Any = None, **layout: Any) -> Tensor:
    """Zeros; takes the keywords of `full_like`."""
    return full_like(a, 0, dtype, **layout)


@registered
def ones_like(a: Any, dtype: Any = None, **layout: Any) -> Tensor:
    """Ones; takes the keywords of `full_like`."""
    return full_like(a, 1, dtype, **layout)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    chunks: Any = None,
    locale: LocaleChoice = None,
    requires_grad: bool = False,
) -> Tensor:
    """Evenly spaced values from `start` up to, but without, `stop`."""
    if stop is None:
        start, stop = 0, start
    if step == 0:
        raise ArgumentError("arange: step must not be zero")
    natural = np.result_type(np.int64, start, stop, step)
    count = len(range(int(start), int(stop), int(step))) if natural.kind == "i" else ceil((stop - start) / step)
    values = add(multiply(iota(max(count, 0)), node_of(step, natural)), node_of(start, natural))
    return new_tensor(cast(values, natural if dtype is None else as_dtype(dtype)), chunks, locale, requires_grad)
