"""Plans a fused kernel's call on arrays of given shapes and strides: its loops, boxes and results' layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise, product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import SINGLES, DType, double_of, real_dtype
from locograd._kernels.cpu.fused.loops import Buffer, LoopNest, compile_loops
from locograd._kernels.fusion.fused_op import FusedOp, identity_of, row_axes, shapes_of
from locograd._kernels.fusion.patches import PatchedArray, patches_of

if TYPE_CHECKING:
    from locograd._kernels.cpu.fused.sharing import SharedLaunch

_MOST_BOXES = 256
_MOST_NARROW_TERMS = 32  # a longer sum across rows is formed in float64
_SHORT_ROW = 64  # elements, whose loop costs more to start than to run


class Storage(NamedTuple):
    """How to allocate an array whose axes lie in memory in another order: a shape, and the transpose back."""

    stored: Shape
    back: tuple[int, ...] | None  # unless they lie in their own
    dtype: DType

    def allocate(self, xp: Namespace) -> Array:
        stored, back, dtype = self
        return xp.empty(stored, dtype).transpose(back) if back else xp.empty(stored, dtype)


class Launch(NamedTuple):
    """A compiled kernel, with all that one call needs. Arrays are numbered: the inputs' patches, then the results."""

    kernel: Callable[[int], int]  # takes the `id` of a tuple of the arrays
    shared: SharedLaunch | None  # which is called instead
    boxes: Array
    bind: Callable[[Array], tuple[Callable[[int], int], SharedLaunch | None]]  # gives the first two for some boxes
    depth: int  # of its loops
    copies: list[tuple[int, tuple[slice, ...], Storage]]  # arrays whose rows must first be made contiguous
    results: list[Storage]
    totals: list[tuple[int, float, DType]]  # results that are added to: what each starts from, and its dtype in the end

    def run(self, xp: Namespace, arrays: Sequence[Array]) -> Array | tuple[Array, ...]:
        """`arrays` have been through the `copies`."""
        results = [storage.allocate(xp) for storage in self.results]
        for number, start, _ in self.totals:
            results[number].fill(start)
        operands = (*arrays, *results)
        if self.shared:
            self.shared.run(operands)
        else:
            self.kernel(id(operands))
        for number, _, dtype in self.totals:
            results[number] = results[number].astype(dtype, copy=False)
        return results[0] if len(results) == 1 else tuple(results)


class _Part(NamedTuple):
    """The layout of an input's patch or of a result, with a stride of zero wherever it does not vary."""

    array: int
    corner: Shape
    shape: Shape
    strides: tuple[int, ...]


def launch_for(
    ops: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: Sequence[Array | PatchedArray], threads: int
) -> Launch | None:
    """None if patches must first be joined: they would split a row that is reduced, or split the work too fine."""
    shapes = shapes_of(ops, [value.shape for value in inputs])
    shape, parts = np.broadcast_shapes(*shapes), _parts(inputs, len(shapes[0]))
    edges, reduced = _edges(shape, parts), row_axes(ops, len(inputs))
    if any(len(edges[axis]) > 2 for axis in reduced) or prod(len(along) - 1 for along in edges) > _MOST_BOXES:
        return None
    order = _loop_order(shape, parts, reduced)
    row = [axis for axis in order if axis in reduced] or [axis for axis in order if shape[axis] != 1][-1:]

    buffers, copies = [], []
    for value, own in zip(inputs, parts, strict=True):
        buffers.append(Buffer(value.dtype, any(part.strides[axis] for part in own for axis in row)))
        for i, part in enumerate(own):
            if buffers[-1].varies and not _is_contiguous(part, row, shape, value.dtype):
                own[i], index, storage = _copy(part, row, shape, order, value.dtype)
                copies.append((part.array, index[len(shape) - len(value.shape) :], storage))

    results: list[Storage] = []
    totals, count = [], sum(map(len, parts))
    for number, i in enumerate(outputs, count):
        op, varies = ops[i - len(inputs)], any(shapes[i][axis] != 1 for axis in row)
        accumulates = bool(op.axes) and op.axes != reduced
        terms = prod(shape[axis] if axis not in row else len(edges[axis]) for axis in op.axes)
        widens = accumulates and op.function == "add" and op.dtype in SINGLES and terms > _MOST_NARROW_TERMS
        storage = _storage(shapes[i], order, double_of(op.dtype) if widens else op.dtype)
        buffers.append(Buffer(storage.dtype, varies, accumulates))
        parts.append([_Part(number, (0,) * len(shape), shapes[i], _strides(storage))])
        if accumulates:
            totals.append((len(results), identity_of(op.function, storage.dtype), op.dtype))
        results.append(storage)

    loops = _merge_axes(shape, order, row, bool(reduced), edges, parts)
    boxes = [_box(box, loops, parts) for box in product(*map(pairwise, edges))]
    lengths = [box[len(loops) - 1] for box in boxes]
    lanes = _choose_lanes(ops, max(lengths, default=0))
    nest = LoopNest(ops, outputs, tuple(buffers), len(loops), lanes, any(length % lanes for length in lengths))
    if len(loops) > 1 and not reduced and max(lengths, default=0) <= _SHORT_ROW:
        nest = _by_columns(nest, [not any(part.strides[loops[-2][-1]] for part in own) for own in parts])
    table = np.array(boxes, np.int64) if boxes else np.empty((0, 1), np.int64)
    kernel = compile_loops(nest)

    def bind(table: Array) -> tuple[Callable[[int], int], SharedLaunch | None]:
        shared = None
        if threads > 1:
            from locograd._kernels.cpu.fused.sharing import share  # it imports numba

            shared = share(kernel, nest, table, [shapes[i] for i in outputs], not reduced, threads)
        return partial(kernel.call, len(table), table.ctypes.data), shared

    return Launch(*bind(table), table, bind, len(loops), copies, results, totals)


def convert(xp: Namespace, array: Array, dtype: DType, threads: int) -> Array:
    """`astype`, several times as fast as ml_dtypes has it."""
    if array.dtype == dtype or not array.size or not array.ndim:
        return array.astype(dtype, copy=False)
    launch = _launch_for_cast(_Layout(array.shape, array.strides, array.dtype, array.ndim), dtype, threads)
    return launch.run(xp, [array]) if launch and not launch.copies else array.astype(dtype)


class _Layout(NamedTuple):
    """All that `launch_for` asks of an array."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    ndim: int


@lru_cache(maxsize=256)
def _launch_for_cast(layout: _Layout, dtype: DType, threads: int) -> Launch | None:
    return launch_for((FusedOp("cast", dtype, (0,)),), (1,), [layout], threads)


def _by_columns(nest: LoopNest, repeats: Sequence[bool]) -> LoopNest:
    """Or `nest` itself, if it reduces along its rows, or across others than neighbouring ones."""
    buffers = tuple(buffer._replace(repeats=same) for buffer, same in zip(nest.buffers, repeats, strict=True))
    fits = all(buffer.varies and buffer.repeats == buffer.accumulates for buffer in buffers[-len(nest.outputs) :])
    return nest._replace(buffers=buffers, by_columns=True) if fits else nest


def _choose_lanes(ops: Sequence[FusedOp], length: int) -> int:
    """64 bytes: where that is two registers, each fills the other's waits. Short rows would leave too long a rest."""
    is_narrow = all(real_dtype(op.dtype).itemsize <= 4 for op in ops)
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


def _loop_order(shape: Shape, parts: Sequence[Sequence[_Part]], reduced: tuple[int, ...]) -> list[int]:
    """The axes, slowest first. Results lie like the first full input, so channels-last images stay that way."""
    strides = max((part.strides for own in parts for part in own), key=lambda strides: sum(map(bool, strides)))
    order = list(range(len(shape)))
    moving = [axis for axis in order if strides[axis]]
    for slot, axis in zip(moving, sorted(moving, key=lambda axis: -abs(strides[axis])), strict=True):
        order[slot] = axis
    return sorted(order, key=lambda axis: axis in reduced)


def _row_lengths(part: _Part, row: Sequence[int], shape: Shape) -> dict[int, int]:
    """A row of several axes is never split, but a part may be broadcast along some of them."""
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
    back = tuple(map(order.index, range(len(shape)))) if list(order) != sorted(order) else None
    return Storage(tuple(shape[axis] for axis in order), back, dtype)


def _strides(storage: Storage) -> tuple[int, ...]:
    stored, back = storage.stored, storage.back or range(len(storage.stored))
    return tuple(storage.dtype.itemsize * prod(stored[at + 1 :]) * (stored[at] != 1) for at in back)


def _merge_axes(
    shape: Shape,
    order: Sequence[int],
    row: list[int],
    reduced: bool,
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
            and not (len(loops) == 1 and reduced)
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
