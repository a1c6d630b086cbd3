"""More ways to reshape, turn, split and join tensors."""

import operator
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from locograd._base.chunks import as_axes, as_axis, as_shape
from locograd._base.errors import ArgumentError, AxisError, ShapeError
from locograd._functions import manipulation, matrices, repeating, shifting
from locograd._functions.arranging.operands import along, as_tensor
from locograd._functions.creation import zeros
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._tensor.tensor import Tensor, shape_of


def _each_with_axes(arrays: Sequence[Any], new_axes: Sequence[tuple[int, ...]]) -> Any:
    """`new_axes` has the axes to add to a scalar, to a vector, and so on."""
    ndims = (len(shape_of(a)) for a in arrays)
    results = [
        manipulation.expand_dims(a, new_axes[n] if n < len(new_axes) else ())
        for a, n in zip(arrays, ndims, strict=True)
    ]
    return results[0] if len(results) == 1 else tuple(results)


@array_function(positional)
def atleast_1d(*arys: Any) -> Any:
    """Each argument with at least one axis."""
    return _each_with_axes(arys, [(0,)])


@array_function(positional)
def atleast_2d(*arys: Any) -> Any:
    """Each argument with at least two axes. A vector becomes a row."""
    return _each_with_axes(arys, [(0, 1), (0,)])


@array_function(positional)
def atleast_3d(*arys: Any) -> Any:
    """Each argument with at least three axes. A vector gets shape ``(1, n, 1)``, and a matrix ``(m, n, 1)``."""
    return _each_with_axes(arys, [(0, 1, 2), (0, 2), (2,)])


@array_function(positional)
def dstack(tup: Iterable[Any]) -> Tensor:
    """Tensors joined along their third axis, after `atleast_3d`."""
    return manipulation.concatenate([atleast_3d(a) for a in tup], 2)


@array_function(positional)
def column_stack(tup: Iterable[Any]) -> Tensor:
    """Tensors side by side. A vector counts as a column."""
    return manipulation.concatenate([_each_with_axes([a], [(0, 1), (1,)]) for a in tup], 1)


@array_function(positional)
def block(arrays: Any) -> Tensor:
    """Nested lists of blocks as one tensor. The innermost lists are joined along the last axis."""

    def depth(item: Any) -> int:
        if not isinstance(item, list):
            return 0
        if len(depths := set(map(depth, item))) != 1:
            raise ArgumentError("block: the lists must be nested equally deep, and none may be empty")
        return 1 + depths.pop()

    def join(item: Any, level: int) -> Tensor:
        if not level:
            return as_tensor(item)
        parts = [join(part, level - 1) for part in item]
        ndim = max(level, *(part.ndim for part in parts))
        return manipulation.concatenate([manipulation.at_least(ndim, x) for x in parts], -level)

    return join(arrays, depth(arrays))


def _needs_axes(name: str, a: Any, count: int) -> None:
    if len(shape_of(a)) < count:
        raise ShapeError(f"{name} needs {count} or more axes, but the shape is {shape_of(a)}")


@array_function(positional)
def hsplit(ary: Any, indices_or_sections: int | Iterable[int]) -> list[Tensor]:
    """`split` along the second axis, or the only one."""
    return manipulation.split(ary, indices_or_sections, int(len(shape_of(ary)) > 1))


@array_function(positional)
def vsplit(ary: Any, indices_or_sections: int | Iterable[int]) -> list[Tensor]:
    """`split` along the first of two or more axes."""
    _needs_axes("vsplit", ary, 2)
    return manipulation.split(ary, indices_or_sections, 0)


@array_function(positional)
def dsplit(ary: Any, indices_or_sections: int | Iterable[int]) -> list[Tensor]:
    """`split` along the third axis."""
    return manipulation.split(ary, indices_or_sections, 2)


@array_function(positional)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The tensors that `stack` would join along `axis` to give `x`."""
    source = x if isinstance(x, Tensor) else as_tensor(x)
    axis = as_axis(axis, source.ndim)
    return tuple(along(source, axis, i) for i in range(source.shape[axis]))


@array_function(positional)
def fliplr(m: Any) -> Tensor:
    """`m` reversed along its second axis."""
    return shifting.flip(m, 1)


@array_function(positional)
def flipud(m: Any) -> Tensor:
    """`m` reversed along its first axis."""
    return shifting.flip(m, 0)


@array_function(positional)
def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """`m` turned by `k` right angles, from the first of `axes` towards the second."""
    if len(plane := as_axes(axes, len(shape_of(m)))) != 2:
        raise ArgumentError(f"rot90 needs two axes, not {axes}")
    turns = operator.index(k) % 4
    flipped = shifting.flip(m, [(), plane[1:], plane, plane[:1]][turns])
    return manipulation.swapaxes(flipped, *plane) if turns % 2 else flipped


@array_function(positional)
def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    """`a` with `axis` moved to before the axis `start`."""
    ndim = len(shape_of(a))
    if not -ndim <= start <= ndim:
        raise AxisError(f"rollaxis: start {start} is out of bounds for a tensor of {ndim} dimensions")
    axis, start = as_axis(axis, ndim), start + ndim * (start < 0)
    return manipulation.moveaxis(a, axis, start - (axis < start))


@array_function(positional)
def matrix_transpose(x: Any, /) -> Tensor:
    """`x` with its last two axes exchanged."""
    return manipulation.swapaxes(x, -1, -2)


@array_function(positional)
def diagflat(v: Any, k: int = 0) -> Tensor:
    """The matrix with the flattened `v` on its `k`-th diagonal."""
    return matrices.diag(as_tensor(v).ravel(), k)


@array_function(positional)
def resize(a: Any, new_shape: int | Iterable[int]) -> Tensor:
    """The flattened `a`, repeated or shortened to fill `new_shape`."""
    x, shape = as_tensor(a).ravel(), as_shape(new_shape)
    if not x.size:
        return zeros(shape, x.dtype)
    return repeating.tile(x, -(-prod(shape) // x.size))[: prod(shape)].reshape(shape)


@array_function(positional)
def apply_over_axes(func: Callable[[Tensor, int], Any], a: Any, axes: int | Iterable[int]) -> Tensor:
    """``func(a, axis)`` for each of `axes` in turn. An axis that it drops is put back, with length one."""
    x = as_tensor(a)
    for given in axes if isinstance(axes, Iterable) else [axes]:
        result = as_tensor(func(x, axis := as_axis(given, x.ndim)))
        if x.ndim - result.ndim not in (0, 1):
            raise ShapeError(f"apply_over_axes: the function turned shape {x.shape} into {result.shape}")
        x = result if result.ndim == x.ndim else manipulation.expand_dims(result, axis)
    return x
