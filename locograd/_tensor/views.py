"""Records of how one tensor was taken from another, by indexing, reshaping or transposing.

As in NumPy, writing to such a view changes the original. No memory is shared: `_functions/methods/in_place.py`
follows these records back, and gives each tensor on the way a new value.
"""

import weakref
from typing import Any, NamedTuple, TypeAlias

from locograd._base.chunks import Shape
from locograd._graph import Node


class IndexView(NamedTuple):
    """``source[key]``. With `is_element`, NumPy would give a scalar."""

    key: Any
    is_element: bool = False


class ReshapeView(NamedTuple):
    """``source.reshape(shape)``. With `needs_contiguous`, as for `ravel`, NumPy copies a source that has gaps."""

    shape: Shape
    needs_contiguous: bool = False


class TransposeView(NamedTuple):
    """``source.transpose(order)``."""

    order: tuple[int, ...]


class DataView:
    """``source.data``, whose changes autograd does not see."""


class ReadOnlyView(NamedTuple):
    """The result of `function`, such as a broadcast. Writing to it raises an error that gives the `remedy`."""

    function: str
    remedy: str = "change the original, or a copy()"


ViewKind: TypeAlias = IndexView | ReshapeView | TransposeView | DataView | ReadOnlyView


class View:
    """How a tensor was taken from the tensor `source`, which it does not keep alive. `earlier` is the source's own."""

    __slots__ = ("earlier", "kind", "source", "spec", "version", "written")

    def __init__(self, source: Any, kind: ViewKind, earlier: "View | None") -> None:
        self.source, self.spec, self.kind, self.earlier = weakref.ref(source), source._node.form.spec, kind, earlier
        self.version: int = source._value_version()
        self.written: Node | None = None  # the source's value after the last change through this view
