"""Inserting, deleting and overwriting elements."""

from typing import Any

import numpy as np

from locograd._base.chunks import as_axis
from locograd._base.dtypes import BOOL
from locograd._base.errors import ShapeError, UnsupportedTypeError
from locograd._functions import gather, manipulation
from locograd._functions.arranging.index_arrays import bounded, diag_indices_from, flatnonzero, indices
from locograd._functions.arranging.operands import along, as_integers, as_tensor, as_vector, positions_along
from locograd._functions.arranging.shapes import resize
from locograd._functions.creation import arange
from locograd._functions.dispatch.labels import positional
from locograd._functions.dispatch.registry import array_function
from locograd._functions.elementwise import maximum, minimum, where
from locograd._functions.sorting import argsort, searchsorted
from locograd._ops.blocks import replace_at
from locograd._tensor.tensor import Tensor, unwrap_labelled


@array_function(positional)
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    """`values` joined to the end of `arr`. Without an axis both are flattened."""
    return manipulation.concatenate([arr, values], axis)


@array_function(positional)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    """`arr` without the positions `obj` along `axis`: an index, a slice, indices or a mask."""
    node, axis = manipulation.node_and_axis(arr, axis)
    x = Tensor(node)
    if type(obj) is int and -x.shape[axis] <= obj < x.shape[axis]:
        before, _, after = manipulation.split(x, [obj % x.shape[axis], obj % x.shape[axis] + 1], axis)
        return manipulation.concatenate([before, after], axis)
    kept = positions_along(x, axis) >= 0
    if obj is None or isinstance(obj, bool | np.bool_):
        raise UnsupportedTypeError(f"delete needs an index, a slice, indices or a mask, not {obj}")
    kept[list(obj) if isinstance(obj, tuple) else obj] = False
    return along(x, axis, kept)


@array_function(positional)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """`arr` with `values` before the positions `obj` along `axis`: an index, a slice, indices or a mask."""
    node, axis = manipulation.node_and_axis(arr, axis)
    x, length, new = Tensor(node), node.shape[axis], as_tensor(values, node.dtype)
    given = as_tensor(np.arange(*obj.indices(length)) if isinstance(obj, slice) else obj)
    at = flatnonzero(given) if given.dtype == BOOL else as_integers("insert", as_vector("insert", given))
    at = bounded("insert", where(at < 0, at + length, at), length + 1, "raise")
    new = manipulation.at_least(x.ndim, new)
    new = new if given.ndim else manipulation.moveaxis(new, 0, axis)
    count = new.shape[axis] if len(at) == 1 else len(at)
    new = manipulation.broadcast_to(new, replace_at(x.shape, axis, count))
    if len(at) == 1:
        before, after = manipulation.split(x, [int(at[0])], axis)
        return manipulation.concatenate([before, new, after], axis)
    joined = manipulation.concatenate([x, new], axis)
    if not count:
        return joined
    order, final = argsort(at), positions_along(joined, axis)
    targets = at[order] + positions_along(at)
    earlier = searchsorted(targets, final)
    nearest = minimum(earlier, count - 1)
    return gather.take(joined, where(targets[nearest] == final, length + order[nearest], final - earlier), axis)


def _target(name: str, a: Any) -> Tensor:
    if not isinstance(target := unwrap_labelled(a), Tensor):
        raise UnsupportedTypeError(f"{name} changes a tensor in place, so it cannot take {type(a).__name__}")
    return target


def _write_flat(target: Tensor, positions: Tensor, values: Any) -> None:
    """The values are repeated as needed."""
    new, flat = as_tensor(values, target.dtype), as_tensor(target).ravel().copy()
    if new.size:
        flat[positions] = resize(new, positions.shape)
        target[...] = flat.reshape(target.shape)


@array_function(positional)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Set the flat positions `ind` of the tensor `a` to `v`, in place. `mode` may also be "wrap" or "clip"."""
    target, at = _target("put", a), as_integers("put", ind).ravel()
    _write_flat(target, at if mode == "raise" else bounded("put", at, target.size, mode), v)


@array_function(positional)
def place(arr: Any, mask: Any, vals: Any) -> None:
    """Set the elements of the tensor `arr` at which `mask` holds to the first of `vals`, in place."""
    target, chosen, new = _target("place", arr), as_tensor(mask), as_tensor(vals)
    if chosen.size != target.size:
        raise ShapeError(f"place: a mask of shape {chosen.shape} does not fit shape {target.shape}")
    if len(at := flatnonzero(chosen)) and not new.size:
        raise ShapeError("place: there are no values to place")
    _write_flat(target, at, new)


@array_function(positional)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    """Set the elements of the tensor `arr` that `take_along_axis` would read to `values`, in place."""
    target, at = _target("put_along_axis", arr), as_integers("put_along_axis", indices)
    if at.ndim != (1 if axis is None else target.ndim):
        raise ShapeError(f"put_along_axis: shapes {target.shape} and {at.shape} differ in their number of axes")
    if axis is None:
        _write_flat(target, at, manipulation.broadcast_to(values, at.shape))
    else:
        target[replace_at(_own_indices(target), as_axis(axis, target.ndim), at)] = values


def _own_indices(x: Tensor) -> tuple[Tensor, ...]:
    return tuple(indices(x.shape, sparse=True, chunks=x.chunks))


@array_function(positional)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    """Set the main diagonal of the tensor `a` to `val`, in place. With `wrap` it starts again in a tall matrix."""
    target, new = _target("fill_diagonal", a), as_tensor(val)
    at = diag_indices_from(target) if target.ndim != 2 else ()
    if not at:
        rows, columns = target.shape
        flat = arange(0, rows * columns if wrap else min(rows, columns) * columns, columns + 1)
        at = divmod(flat, maximum(columns, 1))
    if new.size:
        target[at] = resize(new, at[0].shape)
