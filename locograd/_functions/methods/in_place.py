"""Writing to a tensor, as in ``t[0] = 1`` and ``t += 1``, and through a view to the tensors that it was taken from."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.errors import GradientError, UnsupportedTypeError
from locograd._functions.indexing import set_item
from locograd._graph import grad_mode
from locograd._ops.movement.shape import broadcast
from locograd._tensor.tensor import Tensor, node_of
from locograd._tensor.views import DataView, IndexView, ReadOnlyView, ReshapeView, TransposeView, View, ViewKind


class _Hop(NamedTuple):
    """One view on the path from an original to the tensor that is written. `source` is None if it has died."""

    source: Tensor | None
    view: View


def write(tensor: Tensor, function: Callable[[Tensor], Any], reads: bool = True, is_part: bool = False) -> Tensor:
    """Replaces the value of `tensor` by `function` of it, there and in the tensors that it is a view of.

    Unless it `reads`, the new elements do not come from the old. If it `is_part`, some elements stay.
    """
    path = [] if tensor._view is None or tensor._is_state else _path_to(tensor)
    if reads and path and any(at is not None and view.version != at._value_version() for at, view in path):
        # A view keeps its old values, so ``old -= new`` could mean those or the original's present ones.
        raise UnsupportedTypeError(
            "this view is out of date: the tensor that it was taken from has a new value. To change that tensor, "
            "take the view again; to work on the old values, change a copy()"
        )
    # A view keeps its value while its source changes, so it is taken again, lest those changes be undone.
    values = [tensor if not path or path[0].source is None else path[0].source]
    for hop in path:
        values.append(_take_view(hop.view.kind, values[-1]))
    node = values[-1]._fit(broadcast(node_of(function(values[-1])), tensor.shape))
    changes, is_recorded = [(tensor, node, grad_mode.get())], grad_mode.get()
    for (source, view), whole in zip(reversed(path), reversed(values[:-1]), strict=True):
        node = _put_back(view.kind, whole, Tensor(node))._node
        is_recorded &= not isinstance(view.kind, DataView)
        if source is not None:
            changes.append((source, node, is_recorded))
    if any(is_recorded and target.requires_grad and target.is_leaf for target, _, is_recorded in changes):
        raise GradientError("a leaf that requires a gradient is changed in place only under lg.no_grad()")
    for target, node, is_recorded in reversed(changes):
        node, version = target._fit(node), target._value_version()
        target._point_at(node if is_recorded else target._in_place_of_value(node))
        if is_part or (target is not tensor and target.size > tensor.size):
            target._after_part = (target._node.serial, version)
    for source, view in path:
        if source is not None:
            view.version = source._value_version()
    if path and tensor._view is not None and path[-1].source is not None:
        tensor._view.written = path[-1].source._node
    return tensor


def _take_view(kind: ViewKind, whole: Tensor) -> Tensor:
    match kind:
        case IndexView(key):
            return whole[key]
        case ReshapeView(shape):
            return whole.reshape(shape)
        case TransposeView(order):
            return whole.transpose(order)
    return whole.detach(copy=True)


def _put_back(kind: ViewKind, whole: Tensor, part: Tensor) -> Tensor:
    """`whole`, with the elements of its view replaced by `part`."""
    match kind:
        case IndexView(key):
            return set_item(whole, key, part)
        case ReshapeView():
            return part.reshape(whole.shape)
        case TransposeView(order):
            return part.transpose(tuple(map(order.index, range(whole.ndim))))
    return part.detach(copy=True)


def _numpy_view(kind: ViewKind, array: Array) -> Array | None:
    """The same view of a NumPy array, or None where NumPy would copy."""
    match kind:
        case IndexView(key):
            key = tuple(0 if hasattr(item, "shape") else item for item in (key if isinstance(key, tuple) else (key,)))
            return array[key if Ellipsis in key else (*key, ...)]
        case ReshapeView(shape, needs_contiguous):
            try:
                return None if needs_contiguous and not array.flags.c_contiguous else array.reshape(shape, copy=False)
            except ValueError:
                return None
        case TransposeView(order):
            return array.transpose(order)
    return array


def _path_to(tensor: Tensor) -> list[_Hop]:
    """The views that lead to `tensor` from the furthest living tensor that would share its memory in NumPy."""
    hops: list[_Hop] = []
    view = tensor._view
    while view is not None:
        source = view.source()
        if source is not None and (source.shape, source.dtype) != (view.spec.shape, view.spec.dtype):
            source = None  # it has since been given `data` of another kind
        hops.append(_Hop(source, view))
        view = view.earlier if source is None else None if source._is_state else source._view
    if all(hop.source is None for hop in hops):
        tensor._view = None
        return []
    path: list[_Hop] = []
    array = None
    for hop in reversed(hops):
        kind, is_shared = hop.view.kind, hop.source is not None or bool(path)
        if isinstance(kind, ReadOnlyView):
            if is_shared:
                raise UnsupportedTypeError(f"the result of {kind.function} is read-only; {kind.remedy}")
            array = None
            continue
        array = _numpy_view(kind, _without_memory(hop.view.spec.shape) if array is None else array)
        if array is None:
            path = []
        elif is_shared:
            path.append(hop)
    return path


def _without_memory(shape: Shape) -> Array:
    """An array in C order that has only strides. Its elements must never be read."""
    return as_strided(np.empty(1, bool), shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])
