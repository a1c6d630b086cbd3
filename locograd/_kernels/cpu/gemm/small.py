"""Products of small matrices inside a kernel, where BLAS would spend its time on calls and on packing."""

from typing import Any

from locograd._backends.namespace import Array
from locograd._kernels.cpu.compiler import FEATURES, helper
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.intrinsics import Matrix, advance, intrinsic, pointer, subroutine
from locograd._kernels.cpu.simd.values import Pointer, Value, Variable

BLOCK = 256  # terms that are summed by themselves, so that the error of a long sum stays small
# The rows and vectors of the result that are summed in registers together. Smaller blocks take what is left.
HEIGHTS, WIDTHS = ((8, 4, 1), (2, 1)) if "+avx512f" in FEATURES else ((6, 4, 1), (1,))


@subroutine
def multiply(c: Any, a: Any, b: Any, rows: Any, inner: Any, columns: Any, adds: Any) -> None:
    """``c = a @ b``, or ``c += a @ b``. The rows of `b` and `c` are contiguous, and whole vectors."""
    _multiply(c, a, b, rows, inner, columns, adds, None)


@subroutine
def multiply_and_prefetch(c: Any, a: Any, b: Any, rows: Any, inner: Any, columns: Any, adds: Any, ahead: Any) -> None:
    """Meanwhile it asks for the next vector from `ahead` on, for each term of each block, since a burst would stall."""
    _multiply(c, a, b, rows, inner, columns, adds, Variable(rows.like(0)), ahead)


def _multiply(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: Value,
    inner: Value,
    columns: Value,
    adds: Value,
    fetched: Variable | None,
    ahead: Any = None,
) -> None:
    code, dtype, lanes = rows.code, c[0].dtype, c[0].lanes

    def block(i: Value, j: Value, height: int, width: int) -> None:
        sums = [[Variable(code.constant(0, dtype, lanes)) for _ in range(width)] for _ in range(height)]
        starts, right = [a[0] + (i + r) * a[1] for r in range(height)], b[0] + j
        with code.loop(first, (first + BLOCK < inner).select(first + BLOCK, inner)) as k:
            factors = [right.load(k * b[1] + v * lanes, lanes) for v in range(width)]
            if fetched:
                (ahead + fetched.get()).prefetch()
                fetched.set(fetched.get() + lanes)
            for start, row in zip(starts, sums, strict=True):
                element = start.load(k * a[2]).splat(lanes)
                for factor, total in zip(factors, row, strict=True):
                    total.set(multiply_add(element, factor, total.get()))
        with code.builder.if_else((adds | (first > 0)).llvm) as branches:
            for branch, adding in zip(branches, (True, False), strict=True):
                with branch:
                    for r, row in enumerate(sums):
                        for v, total in enumerate(row):
                            place = c[0] + ((i + r) * c[1] + j + v * lanes)
                            place.store(total.get() + place.load(0, lanes) if adding else total.get())

    with code.loop(0, (inner > 0).select(inner, 1), BLOCK) as first:
        left = columns.like(0)
        for width in WIDTHS:
            right = left + (columns - left) / (width * lanes) * (width * lanes)
            with code.loop(left, right, width * lanes) as j:
                top = rows.like(0)
                for height in HEIGHTS:
                    bottom = top + (rows - top) / height * height
                    with code.loop(top, bottom, height) as i:
                        block(i, j, height, width)
                    top = bottom
            left = right


@intrinsic()
def transpose_square(target: Pointer, pitch: Value, source: Pointer, row_step: Value, rows: Value, adds: Value) -> None:
    """One vector of each of `rows` rows goes to a lane of vectors `pitch` apart. The last fills the other lanes."""
    lanes = target.lanes
    vectors = [source.load((rows > r).select(r, rows - 1) * row_step, lanes) for r in range(lanes)]
    for span in (1 << power for power in range(lanes.bit_length() - 1)):  # swap ever larger off-diagonal squares
        low = [lanes + i - span if i & span else i for i in range(lanes)]
        high = [lanes + i if i & span else i + span for i in range(lanes)]
        vectors = [
            vectors[r - span].shuffle(vectors[r], high) if r & span else vectors[r].shuffle(vectors[r + span], low)
            for r in range(lanes)
        ]
    for r, vector in enumerate(vectors):
        target.store(adds.select(vector + target.load(r * pitch, lanes), vector), r * pitch)


@helper
def matrix_at(array: Array, t: int) -> Matrix:
    return advance(pointer(array), t * array.strides[0] // array.itemsize), array.strides[1] // array.itemsize, 1
