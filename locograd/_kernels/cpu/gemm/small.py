"""Products of small matrices inside a kernel, where BLAS would spend its time on calls and on packing."""

from locograd._backends.namespace import Array
from locograd._kernels.cpu.compiler import helper
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.intrinsics import Matrix, advance, lanes_of, load, pointer, splat, store

BLOCK = 256  # terms that are summed by themselves, so that the error of a long sum stays small


@helper
def multiply(c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, adds: bool) -> None:
    """``c = a @ b``, or ``c += a @ b``. The rows of `b` and `c` are contiguous, and whole vectors."""
    for k in range(0, max(inner, 1), BLOCK):
        left, right = (advance(a[0], k * a[2]), a[1], a[2]), (advance(b[0], k * b[1]), b[1], b[2])
        _multiply_block(c, left, right, rows, min(BLOCK, inner - k), columns, adds or k > 0)


@helper
def _multiply_block(c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, adds: bool) -> None:
    (c_start, c_row, _), (a_start, a_row, a_step), (b_start, b_row, _) = c, a, b
    zero, fours = splat(c_start, 0), rows - rows % 4
    for j in range(0, columns, lanes_of(c_start)):
        for i in range(0, fours, 4):
            out, left, right = advance(c_start, i * c_row + j), advance(a_start, i * a_row), advance(b_start, j)
            s0 = s1 = s2 = s3 = zero
            for _ in range(inner):
                vector = load(right, 0)
                s0, s1 = multiply_add(left[0], vector, s0), multiply_add(left[a_row], vector, s1)
                s2, s3 = multiply_add(left[2 * a_row], vector, s2), multiply_add(left[3 * a_row], vector, s3)
                left, right = advance(left, a_step), advance(right, b_row)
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


@helper
def matrix_at(array: Array, t: int) -> Matrix:
    return advance(pointer(array), t * array.strides[0] // array.itemsize), array.strides[1] // array.itemsize, 1
