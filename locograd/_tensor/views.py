"""Views: tensors taken from another by indexing, reshaping or transposing, whose changes go back to it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.errors import UnsupportedTypeError
from locograd._graph import Node
from locograd._tensor.methods import FUNCTIONS

if TYPE_CHECKING:
    from locograd._tensor.tensor import Tensor


# Each way of taking a view gives it from a tensor, gives that tensor with the view's values replaced, and gives
# NumPy's view of an array, or None where NumPy would copy.


class IndexView(NamedTuple):
    key: Any
    is_element: bool = False

    def taken(self, whole: Tensor) -> Tensor:
        return whole[self.key]

    def replaced(self, whole: Tensor, part: Tensor) -> Tensor:
        result: Tensor = FUNCTIONS["set_item"](whole, self.key, part)
        return result

    def of_array(self, array: Array) -> Array | None:
        items = self.key if isinstance(self.key, tuple) else (self.key,)
        key = tuple(0 if hasattr(item, "shape") else item for item in items)
        return array[key if Ellipsis in key else (*key, ...)]


class ReshapeView(NamedTuple):
    shape: Shape
    needs_contiguous: bool = False

    def taken(self, whole: Tensor) -> Tensor:
        return whole.reshape(self.shape)

    def replaced(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.reshape(whole.shape)

    def of_array(self, array: Array) -> Array | None:
        if self.needs_contiguous and not array.flags.c_contiguous:
            return None
        try:
            return np.reshape(array, self.shape, copy=False)
        except ValueError:
            return None


class TransposeView(NamedTuple):
    order: tuple[int, ...]

    def taken(self, whole: Tensor) -> Tensor:
        return whole.transpose(self.order)

    def replaced(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.transpose(tuple(map(self.order.index, range(whole.ndim))))

    def of_array(self, array: Array) -> Array | None:
        return array.transpose(self.order)


class DataView:
    """A tensor's `data`: autograd does not see its changes."""

    def taken(self, whole: Tensor) -> Tensor:
        return whole.detach(copy=True)

    def replaced(self, whole: Tensor, part: Tensor) -> Tensor:
        return part.detach(copy=True)

    def of_array(self, array: Array) -> Array | None:
        return array


class ReadOnlyView(NamedTuple):
    function: str
    remedy: str = "change the original, or a copy()"


ViewKind: TypeAlias = IndexView | ReshapeView | TransposeView | DataView | ReadOnlyView


class View:
    """How a tensor was taken from its source, which it does not keep alive, and how that was taken in turn."""

    __slots__ = ("earlier", "source", "spec", "version", "way", "written")

    def __init__(self, source: Tensor, way: ViewKind, earlier: View | None) -> None:
        self.source, self.spec, self.way, self.earlier = weakref.ref(source), source._node.form.spec, way, earlier
        self.version = version_of(source)
        self.written: Node | None = None  # the source's value after the last change through this view

    def living_source(self) -> Tensor | None:
        """None too if the source has since been given `data` of another kind."""
        source = self.source()
        fits = source is not None and (source.shape, source.dtype) == (self.spec.shape, self.spec.dtype)
        return source if fits else None


class Step(NamedTuple):
    source: Tensor | None
    way: IndexView | ReshapeView | TransposeView | DataView
    view: View


def version_of(tensor: Tensor) -> int:
    """A number that changes when `tensor` gets a new value as a whole, but not when a part of it does."""
    serial, after_part = tensor._node.serial, tensor._after_part
    return after_part[1] if after_part is not None and after_part[0] == serial else serial


def refuse_outdated(steps: Sequence[Step]) -> None:
    """A view keeps its old values, so ``old -= new`` could mean those or the original's present ones."""
    if any(step.source is not None and step.view.version != version_of(step.source) for step in steps):
        raise UnsupportedTypeError(
            "this view is out of date: the tensor that it was taken from has a new value. To change that tensor, "
            "take the view again; to work on the old values, change a copy()"
        )


def steps_to(tensor: Tensor) -> list[Step]:
    """The way to `tensor` from the furthest living tensor that would share its memory in NumPy."""
    views: list[tuple[View, Tensor | None]] = []
    view = tensor._view
    while view is not None:
        source = view.living_source()
        views.append((view, source))
        view = view.earlier if source is None else None if source._is_state else source._view
    if all(source is None for _, source in views):
        tensor._view = None
        return []
    steps: list[Step] = []
    array = None
    for view, source in reversed(views):
        is_shared = source is not None or bool(steps)
        if isinstance(view.way, ReadOnlyView):
            if is_shared:
                raise UnsupportedTypeError(f"the result of {view.way.function} is read-only; {view.way.remedy}")
            array = None
            continue
        array = view.way.of_array(_without_memory(view.spec.shape) if array is None else array)
        if array is None:
            steps = []
        elif is_shared:
            steps.append(Step(source, view.way, view))
    return steps


def _without_memory(shape: Shape) -> Array:
    """An array in C order that has only strides. Its elements must never be read."""
    return as_strided(np.empty(1, bool), shape, [prod(shape[axis + 1 :]) for axis in range(len(shape))])
