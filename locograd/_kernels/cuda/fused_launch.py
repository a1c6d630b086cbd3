"""Runs a fused kernel on a GPU: chooses its loops and its threads, and finishes the totals that it leaves open."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType, accumulator
from locograd._kernels.cuda.compiler import MOST_BLOCKS, THREADS, blocks_for, compile_kernel
from locograd._kernels.cuda.fused_source import KernelSpec, source_of
from locograd._kernels.fusion.fused_op import FusedOp, row_axes, shapes_of

_WARP = 32
_LANE_TERMS = 4  # of a row, that make another lane worth its part in the tree
_SPLIT_TERMS = 8  # of a lane, that make another block worth a second launch
_NARROW_TERMS = 256  # of a lane, that are summed in float32
_BUSY_BLOCKS = 1024  # occupy any GPU. It is not asked, so that sums are the same on all
_SMALL_POSITIONS = 1 << 30
_NULL = np.uint64(0)

_Loop = tuple[int, list[int]]  # a length, and each array's stride


class _Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...] | None  # None for a scalar
    dtype: DType


class _Output(NamedTuple):
    shape: Shape  # with its axes in the order of memory
    axes: tuple[int, ...] | None  # that transpose it back, if need be
    dtype: DType


class _Launch(NamedTuple):
    source: str
    blocks: int
    threads: int
    numbers: tuple[Any, ...]
    stored: dict[int, _Output]
    shapes: list[Shape]
    partial: tuple[int, ...]  # totals that have a first axis of partial results
    left: list[list[int]]  # totals over other axes, by those: the kernel stores their terms


def run_fused(
    xp: CupyNamespace, ops: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: Sequence[Array]
) -> list[Array]:
    capture, layouts, arguments, values = xp.thread.capture, [], [], dict(enumerate(inputs))
    for x in inputs:
        if x.size != 1:
            arguments.append(x := xp.asarray(x))
        elif isinstance(x, np.ndarray) and not (capture and capture.varies(x)):
            arguments += _NULL, accumulator(x.dtype).type(x.flat[0])
        else:
            arguments += xp.asarray(x), accumulator(x.dtype).type(0)
        layouts.append(_Layout(x.shape, None if x.size == 1 else x.strides, x.dtype))
    launch = _launch_for(ops, outputs, tuple(layouts))
    for i, (shape, axes, dtype) in launch.stored.items():
        arguments.append(result := xp.empty(shape, dtype))
        values[i] = result.transpose(axes) if axes else result
    if launch.stored and launch.blocks:
        compile_kernel(xp, launch.source)((launch.blocks,), (launch.threads,), (*arguments, *launch.numbers))

    if launch.partial:
        sums = _reduce(xp, [ops[i - len(inputs)] for i in launch.partial], [values[i] for i in launch.partial], (0,))
        values.update(zip(launch.partial, (x.reshape(x.shape[1:]) for x in sums), strict=True))
    for group in launch.left:
        totals = [ops[i - len(inputs)] for i in group]
        terms = [values[op.operands[0]].reshape(launch.shapes[op.operands[0]]) for op in totals]
        values.update(zip(group, _reduce(xp, totals, terms, totals[0].axes), strict=True))
    return [values[i] for i in outputs]


def _reduce(xp: CupyNamespace, like: Sequence[FusedOp], terms: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    ops = tuple([op._replace(operands=(i,), axes=axes) for i, op in enumerate(like)])
    return run_fused(xp, ops, tuple(range(len(ops), 2 * len(ops))), terms)


def converted(xp: CupyNamespace, x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else run_fused(xp, (FusedOp("cast", dtype, (0,)),), (1,), [x])[0]


@lru_cache(maxsize=4096)
def _launch_for(ops: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: tuple[_Layout, ...]) -> _Launch:
    shapes, numbered = shapes_of(ops, [x.shape for x in inputs]), dict(enumerate(ops, len(inputs)))
    shape, read_row = np.broadcast_shapes(*shapes), row_axes(ops, len(inputs))
    row = read_row or next((numbered[i].axes for i in outputs if numbered[i].axes), ())
    left = [i for i in outputs if numbered[i].axes not in ((), row)]
    wanted = [i for i in dict.fromkeys(numbered[i].operands[0] if i in left else i for i in outputs) if i in numbered]

    arrays = {i: x for i, x in enumerate(inputs) if x.strides is not None}
    steps = [_steps(shapes[i], [stride // x.dtype.itemsize for stride in x.strides or ()]) for i, x in arrays.items()]
    order = _memory_order(shape, steps)
    steps += [_dense_steps(shapes[i], order) for i in wanted]
    outer = _loops([axis for axis in order if axis not in row], shape, steps)
    inner = _loops([axis for axis in order if axis in row], shape, steps) if row else []
    count, width = (prod(length for length, _ in loops) for loops in (outer, inner))

    is_across = next((axis not in row for axis in reversed(order) if shape[axis] > 1), False)
    lanes, rows = _lanes_and_rows(count, width, is_across) if row else (1, THREADS)
    tiles = -(-count // rows)
    splits = 1 if read_row or not count else max(1, min(_BUSY_BLOCKS // tiles, width // (lanes * _SPLIT_TERMS)))
    splits = splits if splits > 2 else 1
    partial = tuple([i for i in wanted if numbered[i].axes and splits > 1])

    numbers = [count, width, lanes, rows if is_across else 1, splits, *(max(n, 1) for n, _ in outer + inner)]
    numbers += [along[array] for array in range(len(steps)) for _, along in outer + inner]
    reach = max((sum(abs(step) * n for step, n in zip(own, shape, strict=True)) for own in steps), default=0)
    spec = KernelSpec(
        ops,
        tuple(x.dtype for x in inputs),
        tuple(x.strides is None for x in inputs),
        tuple(wanted),
        tuple(all(shapes[i][axis] == 1 for axis in row) for i in wanted),
        len(outer),
        len(inner),
        is_long=width > lanes * splits * _NARROW_TERMS,
        is_large=max(reach, count, width, count * width) >= _SMALL_POSITIONS,
    )
    return _Launch(
        source_of(spec),
        min(tiles * splits, MOST_BLOCKS) if row else blocks_for(count),
        lanes * rows,
        tuple(map(np.int64 if spec.is_large else np.int32, numbers)),
        {i: _output(shapes[i], order, numbered[i].dtype, splits if i in partial else None) for i in wanted},
        shapes,
        partial,
        [[i for i in left if numbered[i].axes == axes] for axes in dict.fromkeys(numbered[i].axes for i in left)],
    )


def _lanes_and_rows(count: int, width: int, is_across: bool) -> tuple[int, int]:
    """Of a block; powers of two. Neighbouring threads read neighbouring memory, be that along a row or across them."""
    most = THREADS // min(_WARP, _power_of_two(count)) if is_across else THREADS
    lanes = min(most, max(_power_of_two(width // _LANE_TERMS), 1 if is_across else min(_WARP, _power_of_two(width))))
    return lanes, min(THREADS // lanes, _power_of_two(count))


def _power_of_two(number: int) -> int:
    """The least that is no smaller."""
    return 1 << max(number - 1, 0).bit_length()


def _memory_order(shape: Shape, steps: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The axes from the outermost in, as most of the whole inputs have them. So images keep their channels last."""
    long, plain = [axis for axis, length in enumerate(shape) if length > 1], tuple(range(len(shape)))
    votes = Counter({plain: 0})
    for own in (own for own in steps if all(own[axis] for axis in long)):
        ranked = iter(sorted(long, key=lambda axis: -abs(own[axis])))
        votes[tuple(next(ranked) if axis in long else axis for axis in plain)] += 1
    return max(votes, key=votes.__getitem__)


def _output(shape: Shape, order: tuple[int, ...], dtype: DType, splits: int | None) -> _Output:
    lengths, axes = tuple(shape[axis] for axis in order), tuple(map(order.index, range(len(order))))
    if splits:
        lengths, axes = (splits, *lengths), (0, *(axis + 1 for axis in axes))
    return _Output(lengths, None if list(axes) == sorted(axes) else axes, dtype)


def _dense_steps(shape: Shape, order: Sequence[int]) -> list[int]:
    return _steps(shape, [prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))])


def _steps(shape: Shape, strides: Sequence[int]) -> list[int]:
    """Strides for a padded shape, with zero wherever the array is broadcast."""
    padded = [0] * (len(shape) - len(strides)) + list(strides)
    return [stride * (length != 1) for stride, length in zip(padded, shape, strict=True)]


def _loops(axes: Sequence[int], shape: Shape, steps: Sequence[Sequence[int]]) -> list[_Loop]:
    """Axes that all arrays pass through as one share a loop."""
    loops: list[_Loop] = []
    for axis in (axis for axis in axes if shape[axis] != 1):
        length, along = shape[axis], [own[axis] for own in steps]
        if loops and loops[-1][1] == [stride * length for stride in along]:
            length *= loops.pop()[0]
        loops.append((length, along))
    return loops or [(1, [0] * len(steps))]
