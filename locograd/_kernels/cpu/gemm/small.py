"""Emits products of small matrices inside a kernel, where BLAS would spend its time on calls and on packing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from locograd._kernels.cpu.compiler import FEATURES
from locograd._kernels.cpu.simd.functions import multiply_add
from locograd._kernels.cpu.simd.values import Operand, Pointer, Value, Variable

BLOCK = 256  # terms that are summed by themselves, so that the error of a long sum stays small
# For each number of vectors, the rows of the result that are summed in registers together. Smaller blocks follow.
_HEIGHTS = {2: (8, 4, 1), 1: (16, 4, 1)} if "+avx512f" in FEATURES else {1: (6, 4, 1)}
WIDEST = max(_HEIGHTS)


class Matrix(NamedTuple):
    """Its steps count elements. Those that are Python numbers become constants in the code."""

    start: Pointer
    row_step: Operand
    column_step: Operand = 1

    def at(self, row: Operand, column: Operand = 0) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step

    def corner(self, row: Operand, column: Operand = 0) -> "Matrix":
        return self._replace(start=self.at(row, column))

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column_step, self.row_step)


def least(x: Value, y: Operand) -> Value:
    return (x < y).select(x, y)


def multiply(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    sides: tuple[Value, Value | int, int],
    adds: Value | bool = False,
    *,
    each_block: Callable[[], None] = lambda: None,
    each_term: Callable[[], None] = lambda: None,
) -> None:
    """``c = a @ b``, or ``c += a @ b``, given the rows, terms and columns. The rows of `b` and `c` are whole vectors.

    `each_block` and `each_term` emit what is to be spread over the work, such as prefetches, of which a burst stalls.
    """
    (rows, inner, columns), lanes = sides, c.start.lanes
    code, zero = rows.code, rows.code.constant(0, c.start.dtype, lanes)

    def block(c: Matrix, a: Matrix, b: Matrix, height: int, width: int) -> None:
        each_block()
        sums = {(r, v): Variable(zero) for r in range(height) for v in range(0, width * lanes, lanes)}
        with code.loop(first, last) as k:
            each_term()
            left, right = a.corner(0, k), b.at(k)
            factors = {v: right.load(v, lanes) for v in range(0, width * lanes, lanes)}
            for r in range(height):
                element = (left.start + r * a.row_step).load().splat(lanes)
                for v, factor in factors.items():
                    sums[r, v].set(multiply_add(element, factor, sums[r, v].get()))
        for adding in _branches(grows):
            for (r, v), total in sums.items():
                place = c.start + (r * c.row_step + v)
                place.store(total.get() + place.load(0, lanes) if adding else total.get())

    with _in_blocks(rows, inner, adds) as (first, last, grows):
        done = 0
        for width, heights in _HEIGHTS.items():
            if (stop := columns - (columns - done) % (width * lanes)) > done:
                with code.loop(done, rows.like(stop), width * lanes) as j:
                    top = rows.like(0)
                    for height in heights:
                        with code.loop(top, bottom := top + (rows - top) / height * height, height) as i:
                            block(c.corner(i, j), a.corner(i), b.corner(0, j), height, width)
                        top = bottom
            done = stop


@contextmanager
def _in_blocks(like: Value, inner: Value | int, adds: Value | bool) -> Iterator[tuple[Value, Value, Value | bool]]:
    """The first term of a block and its end, and whether it is added to the result."""
    if isinstance(inner, int) and inner <= BLOCK:
        yield like.like(0), like.like(inner), adds
        return
    terms = like.like(inner)
    with like.code.loop(0, (terms > 0).select(terms, 1), BLOCK) as first:
        yield first, least(first + BLOCK, terms), adds is True or (first > 0) | adds


def _branches(condition: Value | bool) -> Iterator[bool]:
    """What is emitted for each item runs if the condition has that value."""
    if isinstance(condition, bool):
        yield condition
        return
    with condition.code.builder.if_else(condition.llvm) as branches:
        for branch, value in zip(branches, (True, False), strict=True):
            with branch:
                yield value


def transposed_square(source: Matrix, rows: Value | None = None) -> list[Value]:
    """A vector for each of the first columns, with a lane for each row. The last of `rows` fills the other lanes."""
    lanes = source.start.lanes
    vectors = [source.at(r if rows is None else least(rows - 1, r)).load(0, lanes) for r in range(lanes)]
    for span in (1 << power for power in range(lanes.bit_length() - 1)):  # swap ever larger off-diagonal squares
        low = [lanes + i - span if i & span else i for i in range(lanes)]
        high = [lanes + i if i & span else i + span for i in range(lanes)]
        vectors = [
            vectors[r - span].shuffle(vectors[r], high) if r & span else vectors[r].shuffle(vectors[r + span], low)
            for r in range(lanes)
        ]
    return vectors
