"""Records Fourier transforms along axes that may be cut, so that no chunk grows much.

The cuts move to other axes, which is a rechunk that the planner streams. A line that is too long for a chunk is first
folded into a matrix. All of it is made of ordinary ops, so the gradient is streamed too.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from math import isqrt, prod

from locograd._base.chunks import even_sizes, sizes_of
from locograd._base.dtypes import DType, complex_dtype, real_dtype
from locograd._graph import Node, Spec, apply
from locograd._ops.blocks import replace_at
from locograd._ops.fourier.lines import Fft
from locograd._ops.fourier.phases import Chirp, Twiddle
from locograd._ops.layout import rechunk_axis, with_layout
from locograd._ops.math.elementwise import call, cast, multiply, real, where
from locograd._ops.movement.rechunking import refined_sizes
from locograd._ops.movement.shape import along_axis, fill_with, move_axes, reshape
from locograd._ops.movement.slicing import slice_axis, zero_pad
from locograd._ops.sources import iota

SHORT_LINE = 1 << 17  # elements; such a line is gathered, however small the chunks are
_MOST_OBLONG = 64  # the ratio of the sides of a folded line that is still worth folding again


def transform_axes(x: Node, ops: Sequence[Fft]) -> Node:
    """Apply `ops`, which commute unless they share an axis. Whole axes go first, so that they can take the cuts."""
    waiting = list(ops)
    while waiting:
        op = next((op for op in waiting if not x.spec.splits(op.axis)), waiting[0])
        waiting.remove(op)
        x = transform(x, op, {other.axis for other in waiting})
    return x


def transform(x: Node, op: Fft, later: Collection[int] = ()) -> Node:
    """Apply `op` to lines that are cropped or padded to its length. The axes in `later` are the last to be cut."""
    axis = op.axis
    x = slice_axis(x, axis, range(min(op.taken, x.shape[axis])))
    if x.spec.splits(axis):
        elements = prod(map(max, x.spec.chunks))
        if op.taken > (longest := max(2 * elements, SHORT_LINE)):
            return _of_long_lines(_padded(cast(x, complex_dtype(x.dtype)), axis, op.taken), op, longest)
        x = _with_whole_lines(x, axis, later)
    x = zero_pad(x, axis, range(x.shape[axis]), (op.taken,))
    dtype = complex_dtype(x.dtype)
    return apply(op, cast(x, real_dtype(dtype) if op.kind == "r2c" else dtype))


def _with_whole_lines(x: Node, axis: int, later: Collection[int]) -> Node:
    """`x` with `axis` in one chunk, and the others cut as many times finer, if they are long enough."""
    chunks = [sizes_of(edges) for edges in x.spec.edges]
    parts, chunks[axis] = len(chunks[axis]), (x.shape[axis],)
    others = [other for other in range(x.ndim) if other != axis]
    for other in sorted(others, key=lambda other: (other in later, -max(chunks[other]))):
        widest = max(chunks[other])
        chunks[other] = tuple(part for size in chunks[other] for part in even_sizes(size, -(-size * parts // widest)))
        parts = -(-parts // widest)
    return with_layout(x, tuple(chunks), x.spec.locales)


def _padded(x: Node, axis: int, length: int) -> Node:
    """`x` and then zeros, which are in chunks like its own."""
    if length == x.shape[axis]:
        return x
    sizes = sizes_of(x.spec.edges[axis])
    return zero_pad(x, axis, range(x.shape[axis]), sizes + refined_sizes([length - x.shape[axis]], max(sizes)))


def _of_long_lines(x: Node, op: Fft, longest: int) -> Node:
    """`op` of complex `x`. A real transform is taken as a complex one."""
    if op.kind == "c2r":
        x = _padded(_weighted(x, op), op.axis, op.n)
    plain = Fft(op.axis, "c2c", op.n, op.sign, op.scale)
    rows = next(rows for rows in range(isqrt(op.n), 0, -1) if op.n % rows == 0)
    folds = op.n // rows <= max(longest, _MOST_OBLONG * rows)
    x = _four_step(x, plain, rows) if folds else _bluestein(x, plain)
    if op.kind == "r2c":
        return _weighted(slice_axis(x, op.axis, range(op.given)), op)
    return real(x) if op.kind == "c2r" else x


def _weighted(x: Node, op: Fft) -> Node:
    if not op.doubled:
        return x
    frequencies, (start, stop) = _positions(x, op.axis), op.paired
    is_paired = call("logical_and", call("greater_equal", frequencies, start), call("less", frequencies, stop))
    return where(is_paired, multiply(x, 2), x)


def _positions(x: Node, axis: int) -> Node:
    return along_axis(rechunk_axis(iota(x.shape[axis]), 0, x.spec.chunks[axis]), axis, x.ndim)


def _four_step(x: Node, op: Fft, rows: int) -> Node:
    """Fold each line into `rows`, transform the columns and then the rows, and read the result by columns."""
    axis, columns, parts = op.axis, op.n // rows, len(x.spec.edges[op.axis]) - 1
    folded = rechunk_axis(x, axis, tuple(size * columns for size in even_sizes(rows, parts)))
    folded = reshape(folded, (*x.shape[:axis], rows, columns, *x.shape[axis + 1 :]))
    outside = set(range(folded.ndim)) - {axis, axis + 1}
    folded = transform(folded, Fft(axis, "c2c", rows, op.sign), outside)
    folded = transform(apply(Twiddle(axis, op.n, op.sign), folded), replace(op, axis=axis + 1, n=columns), outside)
    folded = move_axes(folded, [axis], [axis + 1])
    chunks = (*x.spec.chunks[:axis], even_sizes(columns, parts), (rows,), *x.spec.chunks[axis + 1 :])
    return reshape(with_layout(folded, chunks, x.spec.locales), x.shape)


def _bluestein(x: Node, op: Fft) -> Node:
    """Since ``2 j k = j j + k k - (k - j) ** 2``, the transform is a convolution, which may be of any longer length."""
    axis, n = op.axis, op.n
    length = _foldable_length(2 * n - 1)
    chirp, to_spectrum = Chirp(axis, 2 * n, op.sign), Fft(axis, "c2c", length, -1)
    padded = _padded(apply(chirp, x), axis, length)
    # Position `n - 1` of the filter stands for a distance of zero. What lies past `2 n - 1` meets only padding.
    taps = apply(Chirp(axis, 2 * n, -op.sign, n - 1), _line_of_ones(padded.spec, axis, x.dtype))
    product = multiply(transform(padded, to_spectrum), transform(taps, to_spectrum))
    convolved = transform(product, Fft(axis, "c2c", length, 1, op.scale / length))
    return apply(chirp, slice_axis(convolved, axis, range(n - 1, 2 * n - 1)))


def _line_of_ones(like: Spec, axis: int, dtype: DType) -> Node:
    chunks = replace_at(((1,),) * like.ndim, axis, like.chunks[axis])
    return fill_with(1, Spec.of(tuple(map(sum, chunks)), dtype, chunks, like.locales))


def _foldable_length(least: int) -> int:
    """The first square from `least` on that has no prime factor over five."""
    return next(side**2 for side in count(isqrt(least - 1) + 1) if pow(30, side.bit_length(), side) == 0)
