"""Works out how a chain runs on arrays of given shapes and strides: its loops, its boxes and its results' layout."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT32, FLOAT64, DType
from locograd._kernels.cpu.compiler import compiled_assembly
from locograd._kernels.cpu.fused.loops import Nest, Port, assembly_of
from locograd._kernels.fusion.fused_op import FusedOp, identity_of, row_axes, shapes_of
from locograd._kernels.fusion.patches import PatchedArray, patches_of

_MOST_BOXES = 256
_MOST_NARROW_TERMS = 32  # a longer sum across rows is formed in float64


class Storage(NamedTuple):
    """An array whose axes lie in memory in the order of the loops."""

    stored: Shape
    back: tuple[int, ...]
    dtype: DType

    def made(self, xp: Namespace) -> Array:
        return xp.empty(self.stored, self.dtype).transpose(self.back)


class Launch(NamedTuple):
    """Arrays are numbered: the inputs' patches, then the results."""

    kernel: Callable[..., None]
    boxes: Array
    copies: list[tuple[int, tuple[slice, ...], Storage]]  # arrays whose rows must first be made contiguous
    results: list[Storage]
    totals: list[tuple[int, float, DType]]  # results that are added to: what each starts from, and its dtype in the end


class _Part(NamedTuple):
    """A patch or a result, with a stride of zero wherever it does not vary."""

    array: int
    corner: Shape
    shape: Shape
    strides: tuple[int, ...]


def must_be_joined(links: Sequence[FusedOp], inputs: Sequence[Array | PatchedArray]) -> bool:
    """Whether patches would cut a row that is reduced, or cut the work too fine."""
    shape = np.broadcast_shapes(*(value.shape for value in inputs))
    edges = _edges(shape, _parts(inputs, len(shape)))
    cuts_row = any(len(edges[axis]) > 2 for axis in row_axes(links, len(inputs)))
    return cuts_row or prod(len(along) - 1 for along in edges) > _MOST_BOXES


def launch_for(links: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: Sequence[Array | PatchedArray]) -> Launch:
    shapes = shapes_of(links, [value.shape for value in inputs])
    shape, parts = np.broadcast_shapes(*shapes), _parts(inputs, len(shapes[0]))
    edges, pinned = _edges(shape, parts), row_axes(links, len(inputs))
    order = _order(shape, parts, pinned)
    row = [axis for axis in order if axis in pinned] or [axis for axis in order if shape[axis] != 1][-1:]

    ports, copies = [], []
    for value, own in zip(inputs, parts, strict=True):
        ports.append(Port(value.dtype, any(part.strides[axis] for part in own for axis in row)))
        for i, part in enumerate(own):
            if ports[-1].moves and not _is_contiguous(part, row, shape, value.dtype):
                own[i], index, storage = _copy(part, row, shape, order, value.dtype)
                copies.append((part.array, index[len(shape) - len(value.shape) :], storage))

    results: list[Storage] = []
    totals, count = [], sum(map(len, parts))
    for number, i in enumerate(outputs, count):
        link, moves = links[i - len(inputs)], any(shapes[i][axis] != 1 for axis in row)
        gathers = bool(link.axes) and link.axes != pinned
        terms = prod(shape[axis] if axis not in row else len(edges[axis]) for axis in link.axes)
        widens = gathers and link.function == "add" and link.dtype == FLOAT32 and terms > _MOST_NARROW_TERMS
        storage = _storage(shapes[i], order, FLOAT64 if widens else link.dtype)
        ports.append(Port(storage.dtype, moves, gathers))
        parts.append([_Part(number, (0,) * len(shape), shapes[i], _strides(storage))])
        if gathers:
            totals.append((len(results), identity_of(link.function, storage.dtype), link.dtype))
        results.append(storage)

    loops = _loops(shape, order, row, bool(pinned), edges, parts)
    boxes = [_box(box, loops, parts) for box in product(*map(pairwise, edges))]
    lengths = [box[len(loops) - 1] for box in boxes]
    lanes = _lanes(links, max(lengths, default=0))
    nest = Nest(links, outputs, tuple(ports), len(loops), lanes, any(length % lanes for length in lengths))
    return Launch(compiled_assembly(assembly_of(nest)), np.array(boxes, np.int64), copies, results, totals)


def _lanes(links: Sequence[FusedOp], length: int) -> int:
    """64 bytes: where that is two registers, each fills the other's waits. Short rows would leave too long a rest."""
    is_narrow = all(link.dtype.itemsize <= 4 for link in links)
    return 16 if is_narrow and (length % 16 == 0 or length > 256) else 8


def _parts(inputs: Sequence[Array | PatchedArray], ndim: int) -> list[list[_Part]]:
    result: list[list[_Part]] = []
    number = 0
    for value in inputs:
        result.append([])
        missing = ndim - len(value.shape)
        for corner, array in patches_of(value):
            strides = [stride * (n != 1) for stride, n in zip(array.strides, array.shape, strict=True)]
            zeros = (0,) * missing
            result[-1].append(_Part(number, zeros + corner, (1,) * missing + array.shape, (*zeros, *strides)))
            number += 1
    return result


def _edges(shape: Shape, parts: Sequence[Sequence[_Part]]) -> list[list[int]]:
    return [sorted({0, n, *(part.corner[axis] for own in parts for part in own)}) for axis, n in enumerate(shape)]


def _order(shape: Shape, parts: Sequence[Sequence[_Part]], pinned: tuple[int, ...]) -> list[int]:
    """The axes, slowest first. Results lie like the first full input, so channels-last images stay that way."""
    strides = max((part.strides for own in parts for part in own), key=lambda strides: sum(map(bool, strides)))
    order = list(range(len(shape)))
    moving = [axis for axis in order if strides[axis]]
    for slot, axis in zip(moving, sorted(moving, key=lambda axis: -abs(strides[axis])), strict=True):
        order[slot] = axis
    return sorted(order, key=lambda axis: axis in pinned)


def _row_lengths(part: _Part, row: Sequence[int], shape: Shape) -> dict[int, int]:
    """A row of several axes is never cut, but a part may be broadcast along some of them."""
    return {axis: (shape if len(row) > 1 else part.shape)[axis] for axis in row}


def _is_contiguous(part: _Part, row: Sequence[int], shape: Shape, dtype: DType) -> bool:
    step = dtype.itemsize
    for axis, length in reversed(_row_lengths(part, row, shape).items()):
        if length != 1 and part.strides[axis] != step:
            return False
        step *= length
    return True


def _copy(
    part: _Part, row: Sequence[int], shape: Shape, order: Sequence[int], dtype: DType
) -> tuple[_Part, tuple[slice, ...], Storage]:
    """Only what varies is copied, so a patch of zeros becomes one row of them."""
    lengths = _row_lengths(part, row, shape)
    kept = tuple(lengths.get(axis, n if part.strides[axis] else 1) for axis, n in enumerate(part.shape))
    storage = _storage(kept, order, dtype)
    index = tuple(slice(None if stride else 1) for stride in part.strides)
    return part._replace(strides=_strides(storage)), index, storage


def _storage(shape: Shape, order: Sequence[int], dtype: DType) -> Storage:
    return Storage(tuple(shape[axis] for axis in order), tuple(map(order.index, range(len(shape)))), dtype)


def _strides(storage: Storage) -> tuple[int, ...]:
    stored = storage.stored
    return tuple(storage.dtype.itemsize * prod(stored[at + 1 :]) * (stored[at] != 1) for at in storage.back)


def _loops(
    shape: Shape,
    order: Sequence[int],
    row: list[int],
    pinned: bool,
    edges: Sequence[Sequence[int]],
    parts: Sequence[Sequence[_Part]],
) -> list[list[int]]:
    """The axes of each loop. Neighbours share one if every array steps through them as through one axis."""
    loops = [row]
    for axis in reversed([axis for axis in order if axis not in row and shape[axis] != 1]):
        inner = next((other for other in loops[0] if shape[other] != 1), None)
        if (
            inner is not None
            and len(edges[axis]) == len(edges[inner]) == 2
            and not (len(loops) == 1 and pinned)
            and all(part.strides[axis] == part.strides[inner] * shape[inner] for own in parts for part in own)
        ):
            loops[0] = [axis, *loops[0]]
        else:
            loops.insert(0, [axis])
    return loops


def _box(box: Sequence[tuple[int, int]], loops: Sequence[Sequence[int]], parts: Sequence[Sequence[_Part]]) -> list[int]:
    numbers = [prod(box[axis][1] - box[axis][0] for axis in axes) for axes in loops]
    first = [start for start, _ in box]
    for own in parts:
        part = own[0] if len(own) == 1 else _part_at(first, own)
        offset = sum((at - start) * stride for at, start, stride in zip(first, part.corner, part.strides, strict=True))
        numbers += [part.array, offset, *(part.strides[axes[-1]] for axes in loops[:-1])]
    return numbers


def _part_at(position: Sequence[int], parts: Sequence[_Part]) -> _Part:
    """The patch that holds `position`, which may lie beyond them all along an axis that is broadcast."""
    lengths = [max(part.corner[axis] + part.shape[axis] for part in parts) for axis in range(len(position))]
    inside = [min(at, length - 1) for at, length in zip(position, lengths, strict=True)]
    return next(
        part
        for part in parts
        if all(start <= at < start + n for at, start, n in zip(inside, part.corner, part.shape, strict=True))
    )
