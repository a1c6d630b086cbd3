"""Products of small matrices inside a kernel, where BLAS would spend its time on calls and on packing."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.compiler import jit
from locograd._kernels.cpu.simd.intrinsics import (
    VECTOR_BYTES,
    Matrix,
    lanes_of,
    load,
    multiply_add,
    shifted,
    spread,
    store,
)

Function = TypeVar("Function", bound=Callable[..., Any])
BLOCK = 256  # terms that are summed by themselves, so that the error of a long sum stays small


def helper(function: Function) -> Function:
    """For kernels only. Unlike `jit`, it is not compiled again for each constant argument, nor wrapped for Python."""
    register: Callable[..., Any] = register_jitable
    register(error_model="numpy", no_cfunc_wrapper=True)(function)
    return function


@helper
def multiply(c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, adds: bool) -> None:
    """``c = a @ b``, or ``c += a @ b``. The rows of `b` and `c` are contiguous, and whole vectors."""
    for k in range(0, max(inner, 1), BLOCK):
        left, right = (shifted(a[0], k * a[2]), a[1], a[2]), (shifted(b[0], k * b[1]), b[1], b[2])
        _multiply_block(c, left, right, rows, min(BLOCK, inner - k), columns, adds or k > 0)


@helper
def _multiply_block(c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, adds: bool) -> None:
    (c_start, c_row, _), (a_start, a_row, a_step), (b_start, b_row, _) = c, a, b
    zero, fours = spread(c_start, 0), rows - rows % 4
    for j in range(0, columns, lanes_of(c_start)):
        for i in range(0, fours, 4):
            out, left, right = shifted(c_start, i * c_row + j), shifted(a_start, i * a_row), shifted(b_start, j)
            s0 = s1 = s2 = s3 = zero
            for _ in range(inner):
                line = load(right, 0)
                s0, s1 = multiply_add(left[0], line, s0), multiply_add(left[a_row], line, s1)
                s2, s3 = multiply_add(left[2 * a_row], line, s2), multiply_add(left[3 * a_row], line, s3)
                left, right = shifted(left, a_step), shifted(right, b_row)
            if adds:
                s0, s1 = s0 + load(out, 0), s1 + load(out, c_row)
                s2, s3 = s2 + load(out, 2 * c_row), s3 + load(out, 3 * c_row)
            store(out, 0, s0)
            store(out, c_row, s1)
            store(out, 2 * c_row, s2)
            store(out, 3 * c_row, s3)
        for i in range(fours, rows):
            total = zero
            for k in range(inner):
                total = multiply_add(a_start[i * a_row + k * a_step], load(b_start, k * b_row + j), total)
            store(c_start, i * c_row + j, total + load(c_start, i * c_row + j) if adds else total)


def padded_length(length: int, dtype: DType) -> int:
    return length + -length % (VECTOR_BYTES // dtype.itemsize)


def in_whole_vectors(xp: Namespace, array: Array) -> Array:
    """`array` with contiguous rows, padded with zeros to whole vectors; copied only if it is not so."""
    length = padded_length(array.shape[-1], array.dtype)
    if length == array.shape[-1] and array.strides[-1] == array.itemsize and array.flags.aligned:
        return array
    padded = xp.zeros((*array.shape[:-1], length), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def scratch(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = prod(shape)
    room = xp.zeros((size + VECTOR_BYTES,), dtype)
    start = -room.ctypes.data % VECTOR_BYTES // dtype.itemsize
    return room[start : start + size].reshape(shape)


def call(kernel: Callable[..., None], *arguments: Any) -> None:
    """Compiles `kernel` once for each dtype, and not again for each order or writability of its arrays."""
    kinds: tuple[Any, ...] = tuple((a.dtype, a.ndim) if getattr(a, "ndim", 0) else type(a) for a in arguments)
    _compiled(kernel, kinds)(*arguments)


@cache
def _compiled(kernel: Callable[..., None], kinds: tuple[Any, ...]) -> Callable[..., Any]:
    signature = (
        numba.types.Array(numba.from_dtype(kind[0]), kind[1], "A", readonly=True)
        if isinstance(kind, tuple)
        else numba.typeof(kind())
        for kind in kinds
    )
    return jit(kernel, numba.void(*signature))
