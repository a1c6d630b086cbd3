"""Operators that rearrange, join and split."""

from itertools import accumulate
from typing import Any

from locograd import _functions as lg
from locograd._base.errors import ShapeError
from locograd._tensor.tensor import Tensor
from locograd._torch.operators.arithmetic import promoted
from locograd._torch.operators.registry import rule


@rule("sym_size.int")
def _length(input: Tensor, dim: int) -> int:
    return input.shape[dim]


@rule("sym_numel")
def _size(input: Tensor) -> int:
    return input.size


@rule("_assert_scalar")
def _check(input: bool, assert_msg: str) -> None:
    if not input:
        raise ShapeError(assert_msg)


@rule("view.default reshape")
def _reshape(input: Tensor, size: Any = None, shape: Any = None) -> Any:
    return input.reshape(shape if size is None else size)


@rule("view_as reshape_as")
def _reshape_as(input: Tensor, other: Tensor) -> Any:
    return input.reshape(other.shape)


@rule("flatten.using_ints")
def _flatten(input: Tensor, start_dim: int, end_dim: int) -> Any:
    return input.flatten(start_dim, end_dim)


@rule("unflatten.int")
def _unflatten(input: Tensor, dim: int, sizes: list[int]) -> Any:
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim % input.ndim + 1 :])


@rule("unsqueeze")
def _unsqueeze(input: Tensor, dim: int) -> Any:
    return lg.expand_dims(input, dim)


@rule("squeeze")
def _squeeze(input: Tensor, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None or not input.ndim else [dim] if isinstance(dim, int) else dim
    return lg.squeeze(input, tuple(axis for axis in axes if input.shape[axis] == 1))


@rule("transpose.int")
def _swap(input: Tensor, dim0: int, dim1: int) -> Any:
    return lg.swapaxes(input, dim0, dim1)


@rule("permute t numpy_T")
def _permute(input: Tensor, dims: Any = None) -> Any:
    return lg.transpose(input, dims)


@rule("mT")
def _swap_last(input: Tensor) -> Any:
    return input.mT


@rule("matrix_H")
def _adjoint(input: Tensor) -> Any:
    return lg.conj(input.mT)


@rule("movedim moveaxis")
def _move(input: Tensor, source: Any, destination: Any) -> Any:
    return lg.moveaxis(input, source, destination)


@rule("expand broadcast_to")
def _expand(input: Tensor, size: list[int], implicit: bool = False) -> Any:
    return input.expand(*size)


@rule("expand_as")
def _expand_as(input: Tensor, other: Tensor) -> Any:
    return lg.broadcast_to(input, other.shape)


@rule("broadcast_tensors")
def _broadcast(tensors: list[Tensor]) -> Any:
    return list(lg.broadcast_arrays(*tensors))


@rule("meshgrid")
def _meshgrid(tensors: list[Tensor], indexing: str = "ij") -> Any:
    return list(lg.meshgrid(*tensors, indexing=indexing))


@rule("repeat")
def _tile(input: Tensor, repeats: list[int]) -> Any:
    return lg.tile(input, repeats)


@rule("repeat_interleave.self_int")
def _repeat(input: Tensor, repeats: int, dim: int | None, output_size: Any) -> Any:
    return lg.repeat(input, repeats, dim)


@rule("cat concat concatenate")
def _join(tensors: list[Tensor], dim: int) -> Any:
    parts = promoted(*tensors)
    return lg.concatenate([x for x in parts if x.shape != (0,)] or parts, dim)  # such a vector joins any shape


@rule("stack")
def _stack(tensors: list[Tensor], dim: int) -> Any:
    return lg.stack(promoted(*tensors), dim)


@rule("split.Tensor")
def _split(input: Tensor, split_size: int, dim: int) -> Any:
    return list(lg.split(input, list(range(split_size, input.shape[dim], split_size)), dim))


@rule("split_with_sizes")
def _split_into(input: Tensor, split_sizes: list[int], dim: int) -> Any:
    return list(lg.split(input, list(accumulate(split_sizes))[:-1], dim))


@rule("chunk")
def _chunk(input: Tensor, chunks: int, dim: int) -> Any:
    return _split(input, max(1, -(-input.shape[dim] // chunks)), dim)


@rule("unbind.int")
def _unstack(input: Tensor, dim: int) -> Any:
    return list(lg.unstack(input, axis=dim))


@rule("flip")
def _flip(input: Tensor, dims: list[int]) -> Any:
    return lg.flip(input, tuple(dims))


@rule("roll")
def _roll(input: Tensor, shifts: list[int], dims: list[int]) -> Any:
    return lg.roll(input, tuple(shifts), tuple(dims)) if dims else lg.roll(input, *shifts)


@rule("tril")
def _lower(input: Tensor, diagonal: int) -> Any:
    return lg.tril(input, diagonal)


@rule("triu")
def _upper(input: Tensor, diagonal: int) -> Any:
    return lg.triu(input, diagonal)
