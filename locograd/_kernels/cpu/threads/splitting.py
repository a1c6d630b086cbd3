"""Runs an op's kernel on slices of its operands, one for each thread, as if they were chunks."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from math import prod
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Region, Shape, even_sizes
from locograd._base.modes import call_then_undo
from locograd._graph import Place
from locograd._kernels.cpu.threads.pool import run_functions
from locograd._kernels.splits import Split

_SMALLEST_PART = 1 << 16  # elements of operands and result, which take longer than handing over the GIL does
_LIGHT_ELEMENTS = 16  # that are only moved, and count as one
_MOST_UNEVEN = 1.25  # the longest part over the mean, beyond which a later split is preferred
_MOST_DIVISIONS = 64

_blas_libraries = cache(lambda: ThreadpoolController().select(user_api="blas").lib_controllers)


class _Part(NamedTuple):
    span: slice
    place: tuple[Place, ...]  # if the kernel takes one
    indices: list[Any]  # in each operand


class _Division(NamedTuple):
    parts: list[_Part]
    axis: int | None  # of the result, unless that is a sum of the parts'
    length: int


class SplitKernel:
    """Takes what `call` does: a namespace, perhaps a `Place`, and the operands."""

    def __init__(
        self, call: Callable[..., Array], splits: Sequence[Split], threads: int, is_light: bool = False
    ) -> None:
        self._weight = _LIGHT_ELEMENTS if is_light else 1
        self._call, self._splits, self._threads = call, splits, threads
        self._divisions: dict[object, _Division | None] = {}

    def __call__(self, xp: Namespace, *given: Any) -> Array:
        place, operands = (given[0], given[1:]) if type(given[0]) is Place else (None, given)
        key = place or tuple([array.shape for array in operands])
        if key not in (divisions := self._divisions):
            self._divisions = divisions = dict(divisions) if len(divisions) < _MOST_DIVISIONS else {}
            divisions[key] = self._divide(place, [array.shape for array in operands])
        if not (division := divisions[key]):
            return self._call(xp, *given)
        parts, axis, length = division
        calls, buffers = [], dict[object, Array]()
        for span, own_place, indices in parts:
            own = xp if axis is None else _PartNamespace(xp, buffers, span, length)
            calls.append(partial(self._call, own, *own_place, *map(getitem, operands, indices)))
        first, second, *others = results = run_functions(calls)
        if axis is None:
            total = np.add(first, second, out=_empty_like(xp, first, first.shape))
            for result in others:
                total += result
            return total
        # It lies in memory as the first part does, whether it is copied or not.
        shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
        if _fill_a_buffer(results, axis, buffers):
            return np.ndarray(shape, first.dtype, first.base, 0, first.strides)
        whole = _empty_like(xp, first, shape)
        for result, part in zip(results, parts, strict=True):
            whole[_index(axis, part.span)] = result
        return whole

    def _divide(self, place: Place | None, shapes: Sequence[Shape]) -> _Division | None:
        shapes = [*shapes, place.shape] if place else shapes
        threads = min(self._threads, sum(map(prod, shapes)) // (_SMALLEST_PART * self._weight))
        lengths = {
            split: shape[axis]
            for split in self._splits
            for shape, axis in zip(shapes, (*split.inputs, split.output), strict=False)
            if axis is not None and shape[axis] > 1
        }
        if threads < 2 or not lengths or not all(map(prod, shapes)):
            return None
        split = min(lengths, key=lambda each: max(-(-lengths[each] // threads) * threads / lengths[each], _MOST_UNEVEN))
        parts = []
        for start, stop in pairwise(accumulate(even_sizes(lengths[split], threads), initial=0)):
            span = slice(start, stop)
            own = (_part_of(place, split, span),) if place else ()
            parts.append(_Part(span, own, [_index(axis, span) for axis in split.inputs]))
        return _Division(parts, split.output, lengths[split])


def with_one_blas_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """BLAS's own threads would compete with ours, and spin for long after each call."""
    counts = [(library, count) for library in _blas_libraries() if (count := library.num_threads or 1) > 1]

    def run() -> Any:
        for library, _ in counts:
            library.set_num_threads(1)
        return function(*arguments)

    def restore() -> None:
        for library, count in counts:
            library.set_num_threads(count)

    return call_then_undo(restore, run)


def _index(axis: int | None, span: slice) -> Any:
    return ... if axis is None else (*[slice(None)] * axis, span)


def _part_of(place: Place, split: Split, span: slice) -> Place:
    def narrowed(region: Region, axis: int | None) -> Region:
        return tuple((a + span.start, a + span.stop) if i == axis else (a, b) for i, (a, b) in enumerate(region))

    return Place(narrowed(place.output, split.output), tuple(map(narrowed, place.inputs, split.inputs)))


def _empty_like(xp: Namespace, model: Array, shape: Shape) -> Array:
    order = sorted(range(model.ndim), key=lambda axis: -model.strides[axis])
    stored = xp.empty(tuple(shape[axis] for axis in order), model.dtype)
    return stored.transpose([order.index(axis) for axis in range(model.ndim)])


def _fill_a_buffer(results: Sequence[Array], axis: int, buffers: dict[object, Array]) -> bool:
    """Whether each result is all of its part's rows in one joint buffer, and they lie alike."""
    buffer, strides, nbytes = results[0].base, results[0].strides, 0
    if id(buffer) not in map(id, buffers.values()) or strides[axis] != buffer.strides[0] or min(strides) <= 0:
        return False
    for result in results:
        nbytes += result.nbytes if result.base is buffer and result.strides == strides else 0
    return bool(nbytes == buffer.nbytes)


class _PartNamespace(Namespace):
    """Gives its part's rows of a joint buffer for an array that has as many, since that may be the result.

    Results that are made there need no copying to be joined.
    """

    _MOST_BUFFERS = 4  # they are all held until the call ends

    def __init__(self, xp: Namespace, buffers: dict[object, Array], span: slice, length: int) -> None:
        self.pool, self._buffers, self._span, self._length = xp.pool, buffers, span, length
        self._taken: list[object] = []

    def empty(self, shape: Shape, dtype: Any) -> Array:
        span, taken = self._span, self._taken
        if not shape or shape[0] != span.stop - span.start or len(taken) == self._MOST_BUFFERS:
            return self.pool.empty(shape, dtype)
        taken.append(kind := (tuple(shape[1:]), np.dtype(dtype)))
        if (key := (taken.count(kind), kind)) not in self._buffers:
            self._buffers.setdefault(key, self.pool.empty((self._length, *shape[1:]), dtype))
        return self._buffers[key][span]

    def __getattr__(self, name: str) -> Any:
        setattr(_PartNamespace, name, staticmethod(value := getattr(self.module, name)))  # instances are short-lived
        return value
