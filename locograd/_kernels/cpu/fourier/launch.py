"""Lays out a chunk for the FFT kernel and calls it. What would not fill its vectors is left to NumPy."""

from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import COMPLEXES, complex_dtype, real_dtype
from locograd._kernels.cpu.arrays import scratch
from locograd._kernels.cpu.fourier.loops import CELL_BYTES, Job, Side, compile_kernel
from locograd._kernels.cpu.fourier.tables import cell_count, complex_length, radices_of, tables_for
from locograd._kernels.cpu.simd.values import BYTE, VECTOR_BYTES
from locograd._ops.blocks import replace_at
from locograd._ops.fourier.lines import Fft

_LONGEST_LINE = 1 << 16
_FEWEST_BYTES = 32 << 10  # below this, the call takes longer to prepare than NumPy takes


def fft(op: Fft, xp: Namespace, x: Array) -> Array:
    """The result's axes lie in memory as those of `x` do, unless too few lines lie side by side."""
    dtype, radices = real_dtype(x.dtype), radices_of(complex_length(op))
    lanes = VECTOR_BYTES // dtype.itemsize
    if not radices or not lanes <= op.n <= _LONGEST_LINE or x.size < lanes * op.taken or x.nbytes < _FEWEST_BYTES:
        return op.forward(xp, x)

    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    inner = prod(x.shape[axis] for axis in order[order.index(op.axis) + 1 :])
    if inner < lanes:
        order, inner = [*(axis for axis in order if axis != op.axis), op.axis], 1
    x = x.transpose(order)
    shape = replace_at(x.shape, order.index(op.axis), op.given)
    result = xp.empty(shape, dtype if op.kind == "c2r" else complex_dtype(dtype))
    source, target = x.reshape(-1, op.taken, inner), result.reshape(-1, op.given, inner)
    if source.strides[1 if inner == 1 else 2] != x.itemsize or any(step % dtype.itemsize for step in source.strides):
        source = xp.copy_of(source)

    tables, workspace = tables_for(op, radices, dtype), scratch(xp, (cell_count(op) * CELL_BYTES,), BYTE)
    stacks, lines = (1, len(source)) if inner == 1 else (len(source), inner)
    lengths = map(len, (tables.zeroed, tables.passes, tables.mirrors))
    job = Job(stacks, lines, int(inner == 1), int(op.kind == "c2r"), *lengths, workspace.ctypes.data)
    compile_kernel(dtype)((*job, *_side(source), *_side(target), *(table.ctypes.data for table in tables)))
    return result.transpose([order.index(axis) for axis in range(x.ndim)])


def _side(array: Array) -> Side:
    """Of an array of three axes, with the lines along the second."""
    is_complex, size = array.dtype in COMPLEXES, real_dtype(array.dtype).itemsize
    outer, along, _ = (step // size for step in array.strides)
    step = outer if array.shape[2] == 1 else along
    return Side(array.ctypes.data, array.shape[1] * (1 + is_complex), int(is_complex), outer, step)
