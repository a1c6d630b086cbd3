"""PyTorch's `scatter_reduce`: reductions over the elements that share an index along one axis."""

from typing import Any

from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL, FLOATS, INEXACT, INT64, accumulator
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.arranging.operands import along, as_integers, as_reals, as_tensor, positions_along
from locograd._functions.creation import ones_like
from locograd._functions.dispatch.registry import export
from locograd._functions.elementwise import isnan, maximum, minimum, where
from locograd._functions.manipulation import concatenate
from locograd._functions.numerics.segments import segment_max
from locograd._functions.sorting import argsort
from locograd._graph import apply
from locograd._ops.indexing.gather import CheckIndices, ScatterAddAlong, TakeAlong
from locograd._ops.layout import layout_like
from locograd._ops.math.singular import straight_through
from locograd._tensor.tensor import Tensor, tensor_method

_REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


@export
@tensor_method
def scatter_reduce(input: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Tensor:
    """`input`, with each element of `src` reduced into the one that `index` gives along `dim`, as in PyTorch.

    Parameters
    ----------
    input, src : array_like
        The result has the dtype of `input`.
    dim : int
    index : array_like of int
        With as many axes as the others. It is no longer than `src` along any, nor than `input` except along `dim`.
    reduce : {"sum", "prod", "mean", "amax", "amin"}
        Tied maxima or minima share the gradient equally. The mean of integers is rounded down.
    include_self : bool
        Whether the elements of `input` take part. Those that no index names stay as they are either way.

    Examples
    --------
    >>> lg.zeros(3).scatter_reduce(0, [0, 2, 0], [1.0, -2.0, 3.0], "amax", include_self=False).tolist()
    [3.0, 0.0, -2.0]
    """
    if reduce not in _REDUCTIONS:
        raise ArgumentError(f"scatter_reduce: reduce is one of {', '.join(map(repr, _REDUCTIONS))}, not {reduce!r}")
    whole, values, ids = as_tensor(input), as_tensor(src), as_integers("scatter_reduce", index)
    axis = as_axis(dim, whole.ndim)
    if not whole.ndim == values.ndim == ids.ndim or any(
        length > values.shape[i] or (i != axis and length > whole.shape[i]) for i, length in enumerate(ids.shape)
    ):
        raise ShapeError(
            f"scatter_reduce: index {ids.shape} must have the axes of input {whole.shape} and src {values.shape}, and "
            f"be no longer than either along any, except than input along axis {axis}"
        )
    if not ids.size:
        return whole
    part = tuple(slice(None if i == axis else length) for i, length in enumerate(ids.shape))
    dtype = INT64 if whole.dtype == BOOL else accumulator(whole.dtype)
    x, values = whole[part].astype(dtype), values[tuple(map(slice, ids.shape))].astype(whole.dtype).astype(dtype)
    result = Scatter(x, axis, ids).reduced(values, reduce, bool(include_self)).astype(whole.dtype)
    if result.shape == whole.shape:
        return Tensor(layout_like(result._node, whole._node.spec))
    (whole := whole.copy())[part] = result
    return whole


@tensor_method
def scatter_reduce_(self: Tensor, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True) -> Tensor:
    """`scatter_reduce`, in place."""
    return self.copy_(scatter_reduce(self, dim, index, src, reduce, include_self=include_self))


class Scatter:
    """The way from values of the shape of `ids` into `x`, and back."""

    def __init__(self, x: Tensor, axis: int, ids: Tensor) -> None:
        self.x, self.axis = x, axis
        self.ids = Tensor(apply(CheckIndices(x.shape[axis], from_the_end=False), ids._node))

    def sums(self, values: Tensor, ids: Tensor | None = None) -> Tensor:
        op = ScatterAddAlong(self.axis, self.x.chunks[self.axis])
        return Tensor(apply(op, values._node, (self.ids if ids is None else ids)._node))

    def taken(self, values: Tensor, ids: Tensor) -> Tensor:
        return Tensor(apply(TakeAlong(self.axis), values._node, ids._node))

    def reduced(self, values: Tensor, reduce: str, include_self: bool) -> Tensor:
        x, counts = self.x, self.sums(ones_like(self.ids))
        if reduce == "sum" and include_self:
            return x + self.sums(values)
        if reduce in ("amax", "amin"):
            result = self.extremes(as_reals("scatter_reduce", values), reduce == "amax", include_self)
        elif reduce == "prod":
            result = x * self.products(values) if include_self else self.products(values)
        else:
            result = x + self.sums(values) if include_self else self.sums(values)
        if reduce == "mean":
            sizes = maximum(counts + int(include_self), 1).astype(x.dtype)
            result = result / sizes if x.dtype in INEXACT else result // sizes
        return where(counts > 0, result, x)

    def extremes(self, values: Tensor, is_max: bool, include_self: bool) -> Tensor:
        x, flat = self.x, self.ids
        for i, length in enumerate(x.shape):
            own = self.ids if i == self.axis else positions_along(self.ids, i).reshape(-1, *[1] * (x.ndim - 1 - i))
            flat = flat * length + own if i else own

        def ordered(t: Tensor) -> Tensor:
            return t if is_max else -t if t.dtype in FLOATS else ~t

        best = ordered(segment_max(ordered(values.detach()), flat, x.size)).reshape(x.shape).rechunk(x.chunks)
        best = (maximum if is_max else minimum)(best, x.detach()) if include_self else best
        if not (values.requires_grad or x.requires_grad):
            return best
        is_tied = (values == self.taken(best, self.ids)) | isnan(values)
        is_own = ((x == best) | isnan(x)) & include_self
        ties = maximum(self.sums(is_tied.astype(INT64)) + is_own, 1).astype(x.dtype)
        mean = (self.sums(where(is_tied, values, 0)) + where(is_own, x, 0)) / ties  # it rounds, so it is not the value
        return Tensor(straight_through(best._node, mean._node))

    def products(self, values: Tensor) -> Tensor:
        """No scatter multiplies. So equal ids are sorted together, and multiplied in pairs, fours and so on."""
        axis, length = self.axis, values.shape[self.axis]
        ids, values = self.in_order(values)

        def earlier(t: Tensor, shift: int, fill: int) -> Tensor:
            start = fill * ones_like(along(t, axis, slice(shift)))
            return concatenate([start, along(t, axis, slice(-shift))], axis).rechunk(t.chunks)

        for power in range((length - 1).bit_length()):
            values = where(ids == earlier(ids, 1 << power, -1), values * earlier(values, 1 << power, 1), values)
        return self.lasts(ids, values)

    def in_order(self, values: Tensor) -> tuple[Tensor, Tensor]:
        order = argsort(self.ids, self.axis, stable=True)
        return self.taken(self.ids, order), self.taken(values, order)

    def lasts(self, ids: Tensor, values: Tensor) -> Tensor:
        """The last value of each of the sorted `ids`; zero for those that have none."""
        axis = self.axis
        following = concatenate([along(ids, axis, slice(1, None)), -ones_like(along(ids, axis, slice(1)))], axis)
        return self.sums(values, where(ids == following, -1, ids))
