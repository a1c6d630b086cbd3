"""Runs a fused kernel on a GPU: one generated kernel, then CuPy's reductions for the totals that cross rows."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cuda.compiler import MOST_BLOCKS, THREADS, blocks_for, compile_kernel
from locograd._kernels.cuda.fused_source import KernelSpec, source_of
from locograd._kernels.fusion.fused_op import FusedOp, row_axes, shapes_of
from locograd._ops.reductions.reduce import Reduce

_WARP = 32
_LONGEST_ROW = 256 * THREADS  # that is summed in float32


class _Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...] | None  # None for a number on the host, which is passed by value
    dtype: DType


class _Launch(NamedTuple):
    source: str
    blocks: int
    threads: int
    numbers: tuple[Any, ...]
    stored: dict[int, tuple[Shape, DType]]
    totals: dict[int, FusedOp]
    shapes: list[Shape]


def run_fused(
    xp: CupyNamespace, ops: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: Sequence[Array]
) -> list[Array]:
    values = [x if isinstance(x, np.ndarray) and x.size == 1 else xp.asarray(x) for x in inputs]
    layouts = tuple([_Layout(x.shape, None if isinstance(x, np.ndarray) else x.strides, x.dtype) for x in values])
    launch = _launch_for(ops, outputs, layouts)
    results = {i: xp.empty(shape, dtype) for i, (shape, dtype) in launch.stored.items()}
    if results and launch.blocks:
        given = [x.reshape(())[()] if isinstance(x, np.ndarray) else x for x in values]
        compile_kernel(xp, launch.source)(
            (launch.blocks,), (launch.threads,), (*given, *results.values(), *launch.numbers)
        )
    for i, op in launch.totals.items():
        (source,) = op.operands
        terms = results[source] if source in results else xp.asarray(values[source]).reshape(launch.shapes[source])
        results[i] = Reduce(op.function, op.axes).forward(xp, terms)
    return [results[i] for i in outputs]


@lru_cache(maxsize=4096)
def _launch_for(ops: tuple[FusedOp, ...], outputs: tuple[int, ...], inputs: tuple[_Layout, ...]) -> _Launch:
    shapes, row = shapes_of(ops, [x.shape for x in inputs]), row_axes(ops, len(inputs))
    shape, numbered = np.broadcast_shapes(*shapes), dict(enumerate(ops, len(inputs)))
    totals = {i: numbered[i] for i in outputs if numbered[i].axes not in ((), row)}
    wanted = dict.fromkeys(totals[i].operands[0] if i in totals else i for i in outputs)
    stored = {i: (shapes[i], numbered[i].dtype) for i in wanted if i in numbered}

    steps = [
        _steps(shapes[i], [stride // x.dtype.itemsize for stride in x.strides])
        for i, x in enumerate(inputs)
        if x.strides is not None
    ]
    steps += [_steps(own, [prod(own[axis + 1 :]) for axis in range(len(own))]) for own, _ in stored.values()]
    outer = _loops([axis for axis in range(len(shape)) if axis not in row], shape, steps)
    inner = _loops(row, shape, steps) if row else []
    count, width = (prod(length for length, _ in loops) for loops in (outer, inner))
    numbers = [count, width, *(length for length, _ in outer + inner)]
    numbers += [along[array] for array in range(len(steps)) for _, along in outer + inner]

    spec = KernelSpec(
        ops,
        tuple(x.dtype for x in inputs),
        tuple(x.strides is None for x in inputs),
        tuple(stored),
        tuple(all(shapes[i][axis] == 1 for axis in row) for i in stored),
        len(outer),
        len(inner),
        width > _LONGEST_ROW,
    )
    blocks = min(count, MOST_BLOCKS) if row else blocks_for(count)
    threads = min(THREADS, max(_WARP, 1 << (width // 4).bit_length())) if row else THREADS  # a power of two
    return _Launch(source_of(spec), blocks, threads, tuple(map(np.int64, numbers)), stored, totals, shapes)


def _steps(shape: Shape, strides: Sequence[int]) -> list[int]:
    """Strides for a padded shape, with zero wherever the array is broadcast."""
    padded = [0] * (len(shape) - len(strides)) + list(strides)
    return [stride * (length != 1) for stride, length in zip(padded, shape, strict=True)]


def _loops(axes: Sequence[int], shape: Shape, steps: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """Each loop's length, and each array's stride in it. Axes that all arrays pass through as one share a loop."""
    loops: list[tuple[int, list[int]]] = []
    for axis in (axis for axis in axes if shape[axis] != 1):
        length, along = shape[axis], [own[axis] for own in steps]
        if loops and loops[-1][1] == [stride * length for stride in along]:
            length *= loops.pop()[0]
        loops.append((length, along))
    return loops or [(1, [0] * len(steps))]
