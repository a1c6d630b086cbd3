"""Divides the boxes of a fused kernel's call among threads."""

from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape, even_sizes
from locograd._kernels.cpu.fused.loops import LoopNest
from locograd._kernels.cpu.native import TableKernel
from locograd._kernels.cpu.threads.pool import Tables, run_tables

_SMALLEST_PART = 1 << 17  # elements times ops and arrays: a few microseconds
_FEWEST_UNEVEN = 4  # turns of a loop for each part, if the parts cannot have equally many
_GAP_BYTES = 4096  # between two threads' totals: within a page, one core would prefetch the other's
_TERMS_PER_TOTAL = 8  # with fewer, merging the threads' totals would cost what sharing saves


class _Total(NamedTuple):
    """A result to which each part adds in a row of its own. The rows are merged in order."""

    array: int
    pitch: int
    merge: np.ufunc


class SharedLaunch(NamedTuple):
    kernel: TableKernel
    tables: Tables
    totals: list[_Total]

    def run(self, arrays: tuple[Array, ...]) -> None:
        if not self.totals:
            run_tables(self.kernel, self.tables, arrays)
            return
        given = list(arrays)
        for number, pitch, _ in self.totals:
            given[number] = np.full((self.tables.parts, pitch), arrays[number].flat[0], arrays[number].dtype)
        run_tables(self.kernel, self.tables, tuple(given))
        for number, _, merge in self.totals:
            merge.reduce(given[number][:, : arrays[number].size], 0, out=arrays[number].ravel("K"))


def share(
    kernel: TableKernel, nest: LoopNest, boxes: Array, results: Sequence[Shape], splits_rows: bool, threads: int
) -> SharedLaunch | None:
    """None if one thread is to do it all."""
    depth, first_result = nest.depth, len(nest.buffers) - len(results)
    elements = int(boxes[:, :depth].prod(1).sum())
    parts = min(threads, elements * (len(nest.ops) + len(nest.buffers)) // _SMALLEST_PART)
    if parts < 2:
        return None
    loops = [_loop_to_split(box[:depth].tolist(), parts, nest.lanes if splits_rows else 0) for box in boxes]
    if all(loop is None for loop in loops):
        return None
    totals: dict[int, _Total] = {}
    for operand, (output, shape) in enumerate(zip(nest.outputs, results, strict=True), first_result):
        buffer, at = nest.buffers[operand], depth + operand * (depth + 1)
        if buffer.accumulates and (len(boxes) > 1 or not _step(nest, boxes[0], operand, loops[0] or 0)):
            if prod(shape) * parts * _TERMS_PER_TOTAL > elements:
                return None
            merge = getattr(np, nest.ops[output - first_result].function)
            totals[operand] = _Total(int(boxes[0, at]), prod(shape) + _GAP_BYTES // buffer.dtype.itemsize, merge)
    tables = [_table_for(nest, boxes, loops, part, parts, totals.items()) for part in range(parts)]
    return SharedLaunch(kernel, Tables.of(tables), list(totals.values()))


def _loop_to_split(lengths: list[int], parts: int, lanes: int) -> int | None:
    """The outermost that divides well, so that a thread meets the same rows in kernel after kernel."""
    turns = [*lengths[:-1], lengths[-1] // lanes if lanes else 0]
    even = (loop for loop, n in enumerate(turns) if n >= parts and (n % parts == 0 or n >= _FEWEST_UNEVEN * parts))
    return next(even, turns.index(max(turns)) if max(turns) > 1 else None)


def _step(nest: LoopNest, box: Array, operand: int, loop: int) -> int:
    """The bytes by which an operand moves in each turn of a loop."""
    if loop < nest.depth - 1:
        return int(box[nest.depth + operand * (nest.depth + 1) + 2 + loop])
    return nest.buffers[operand].dtype.itemsize * nest.buffers[operand].varies


def _table_for(
    nest: LoopNest,
    boxes: Array,
    loops: Sequence[int | None],
    part: int,
    parts: int,
    totals: Collection[tuple[int, _Total]],
) -> Array:
    depth, table, is_kept = nest.depth, boxes.copy(), []
    offsets = table[:, depth + 1 :: depth + 1]
    for box, own, loop in zip(table, offsets, loops, strict=True):
        spans = [(0, 0)] if loop is None else _spans(int(box[loop]), parts, nest.lanes if loop == depth - 1 else 1)
        is_kept.append(part < len(spans))
        if loop is not None and is_kept[-1]:
            start, stop = spans[part]
            box[loop] = stop - start
            own += [start * _step(nest, box, operand, loop) for operand in range(len(own))]
    for operand, total in totals:
        offsets[:, operand] += part * total.pitch * nest.buffers[operand].dtype.itemsize
    return np.ascontiguousarray(table[is_kept])


def _spans(length: int, parts: int, unit: int) -> list[tuple[int, int]]:
    starts = [unit * at for at in accumulate(even_sizes(length // unit, min(parts, length // unit))[:-1], initial=0)]
    return list(pairwise([*starts, length]))
