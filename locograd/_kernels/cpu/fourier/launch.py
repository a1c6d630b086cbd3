"""Lays out a chunk for the FFT kernel and calls it. What would not fill its vectors is left to NumPy."""

from itertools import accumulate
from math import prod
from operator import itemgetter

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, INT64, complex_dtype, real_dtype
from locograd._kernels.cpu.arrays import scratch
from locograd._kernels.cpu.fourier.loops import CELL_BYTES, Job, Side, compile_kernel
from locograd._kernels.cpu.fourier.tables import cell_count, complex_length, radices_of, tables_for
from locograd._kernels.cpu.simd.values import BYTE, VECTOR_BYTES
from locograd._kernels.gathered import Gathered
from locograd._ops.blocks import replace_at
from locograd._ops.fourier.lines import Fft

_LONGEST_LINE = 1 << 16
_FEWEST_BYTES = 32 << 10  # below this, the call takes longer to prepare than NumPy takes


def fft(op: Fft, xp: Namespace, x: Array | Gathered) -> Array:
    """The result's axes lie in memory as those of `x` do, unless too few lines lie side by side."""
    dtype, radices, size = real_dtype(x.dtype), radices_of(complex_length(op)), prod(x.shape)
    lanes = VECTOR_BYTES // dtype.itemsize
    is_worthwhile = size >= lanes * op.taken and size * x.dtype.itemsize >= _FEWEST_BYTES
    if not (radices and lanes <= op.n <= _LONGEST_LINE and is_worthwhile):
        return op.forward(xp, x[...])

    shards = _shards_along(x, op.axis)
    order = sorted(range(len(x.shape)), key=lambda axis: -abs(shards[0].strides[axis]))
    inner = prod(x.shape[axis] for axis in order[order.index(op.axis) + 1 :])
    if inner < lanes:
        order, inner = [*(axis for axis in order if axis != op.axis), op.axis], 1
    shape = replace_at([x.shape[axis] for axis in order], order.index(op.axis), op.given)
    result = xp.empty(shape, dtype if op.kind == "c2r" else complex_dtype(dtype))
    target = result.reshape(-1, op.given, inner)
    sources = [_readable(xp, shard.transpose(order).reshape(len(target), -1, inner)) for shard in shards]
    starts = accumulate((source.shape[1] for source in sources), initial=0)
    sides = np.array([_side(target, 0), *map(_side, sources, starts)], INT64)

    tables, workspace = tables_for(op, radices, dtype), scratch(xp, (cell_count(op) * CELL_BYTES,), BYTE)
    stacks, lines = (1, len(target)) if inner == 1 else (len(target), inner)
    lengths = len(sources), len(tables.zeroed), len(tables.passes), len(tables.mirrors)
    job = Job(stacks, lines, int(inner == 1), int(op.kind == "c2r"), *lengths, workspace.ctypes.data, sides.ctypes.data)
    compile_kernel(dtype)((*job, *(table.ctypes.data for table in tables)))
    return result.transpose([order.index(axis) for axis in range(len(order))])


def _shards_along(x: Array | Gathered, axis: int) -> list[Array]:
    """What an all-to-all has brought is read where it is, if each shard has a vector's worth of every line."""
    if isinstance(x, Gathered) and all(
        shard.shape[axis] * shard.itemsize >= VECTOR_BYTES and shard.shape[axis] < x.shape[axis] for shard in x.shards
    ):
        return [shard for _, shard in sorted(zip(x.layouts, x.shards, strict=True), key=itemgetter(0))]
    return [x[...]]


def _readable(xp: Namespace, array: Array) -> Array:
    """Of three axes, with the lines along the second. Either they or their neighbours must be contiguous."""
    is_contiguous = array.strides[1 if array.shape[2] == 1 else 2] == array.itemsize
    is_in_reals = not any(step % real_dtype(array.dtype).itemsize for step in array.strides)
    return array if is_contiguous and is_in_reals else xp.copy_of(array)


def _side(array: Array, start: int) -> Side:
    is_complex, size = array.dtype in COMPLEXES, real_dtype(array.dtype).itemsize
    outer, along, _ = (step // size for step in array.strides)
    step, width = outer if array.shape[2] == 1 else along, 1 + is_complex
    return Side(array.ctypes.data, start * width, array.shape[1] * width, is_complex, outer, step)
