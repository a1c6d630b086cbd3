"""Operators that pick or replace elements."""

from typing import Any

from locograd import _functions as lg
from locograd._tensor.tensor import Tensor
from locograd._torch.operators.registry import refuse, rule


def index_along(input: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % input.ndim), index)


@rule("slice.Tensor")
def _slice(input: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Any:
    wanted = slice(*slice(start, end, step).indices(input.shape[dim]))
    return input if wanted == slice(0, input.shape[dim], 1) else input[index_along(input, dim, wanted)]


@rule("narrow.default")
def _narrow(input: Tensor, dim: int, start: int, length: int) -> Any:
    start += input.shape[dim] * (start < 0)
    return _slice(input, dim, start, start + length, 1)


@rule("select.int")
def _select(input: Tensor, dim: int, index: int) -> Any:
    return input[index_along(input, dim, index)]


@rule("index_select")
def _take(input: Tensor, dim: int, index: Tensor) -> Any:
    return lg.take(input, index.reshape(-1), dim)


def _as_index(indices: list[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor")
def _index(input: Tensor, indices: list[Tensor | None]) -> Any:
    return input[_as_index(indices)]


@rule("index_put")
def _assign(input: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    refuse("accumulate=True", accumulate)
    result = input.copy()
    result[_as_index(indices)] = values
    return result


def _no_larger_than(input: Tensor, index: Tensor, but: int | None) -> Any:
    """PyTorch's index may be shorter than the tensor along any axis, where NumPy's would be broadcast."""
    return input[tuple(slice(None if axis == but else length) for axis, length in enumerate(index.shape))]


@rule("gather.default")
def _gather(input: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Any:
    return lg.take_along_axis(_no_larger_than(input, index, dim % input.ndim), index, dim)


@rule("index_add.default")
def _add_at(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Any:
    sums = lg.segment_sum(lg.moveaxis(source, dim, 0), index.reshape(-1), input.shape[dim])
    return input + alpha * lg.moveaxis(sums, 0, dim)


@rule("scatter_reduce.two scatter_add.default")
def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str = "sum", include_self: bool = True
) -> Any:
    return lg.scatter_reduce(input, dim, index, src, reduce, include_self=include_self)


@rule("sort.default sort.stable")
def _sort(input: Tensor, dim: int, descending: bool, stable: Any = None) -> Any:
    order = lg.argsort(input, axis=dim, descending=descending, stable=True)
    return [lg.take_along_axis(input, order, dim), order]


@rule("topk")
def _top(input: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Any:
    return list(lg.topk(input, k, dim, largest=largest))
