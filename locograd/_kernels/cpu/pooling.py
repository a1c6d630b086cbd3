"""Max pooling on channels-last images. The window is unrolled inside the loop over channels, so that it vectorises."""

from functools import lru_cache
from itertools import product

import numba

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import DType
from locograd._graph import Place
from locograd._kernels.cpu.arrays import channels_first, channels_last
from locograd._kernels.cpu.compiler import Kernel, define, jit
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners
from locograd._ops.nn.sliding import Pair, Sliding

_MOST_TAPS = 25  # positions in a window, which are unrolled


def pool_winners(op: PoolWinners, xp: Namespace, place: Place, x: Array) -> Array:
    if _is_unsuited(op.sliding, x):
        return op.forward(xp, place, x)
    winners = _images(xp, place, op.dtype)
    _run("find", op.sliding.between(place.inputs[0], place.output), channels_last(xp, x), winners)
    return channels_first(winners)


def pool_take(op: PoolTake, xp: Namespace, place: Place, x: Array, winners: Array) -> Array:
    if _is_unsuited(op.sliding, x):
        return op.forward(xp, place, x, winners)
    result = _images(xp, place, x.dtype)
    _run("take", op.sliding.between(*place.inputs), channels_last(xp, x), channels_last(xp, winners), result)
    return channels_first(result)


def pool_spread(op: PoolSpread, xp: Namespace, place: Place, values: Array, winners: Array) -> Array:
    if _is_unsuited(op.sliding, values):
        return op.forward(xp, place, values, winners)
    images, sliding = _images(xp, place, values.dtype), op.sliding.between(place.output, place.inputs[0])
    covered = tuple(count * stride for count, stride in zip(values.shape[2:], sliding.stride, strict=True))
    tiles = sliding == Sliding(sliding.stride, sliding.stride, (0, 0), (1, 1)) and covered == place.shape[2:]
    _run("put" if tiles else "add", sliding, images, channels_last(xp, winners), channels_last(xp, values))
    return channels_first(images)


def _is_unsuited(sliding: Sliding, images: Array) -> bool:
    return not images.size or sliding.kernel[0] * sliding.kernel[1] > _MOST_TAPS


def _images(xp: Namespace, place: Place, dtype: DType) -> Array:
    batch, channels, height, width = place.shape
    return xp.empty((batch, height, width, channels), dtype)


def _run(job: str, sliding: Sliding, images: Array, winners: Array, *values: Array) -> None:
    arrays = [array.reshape(-1) for array in (images, winners, *values)]
    numbers = (*images.shape, *winners.shape[1:3], *sliding.stride, *sliding.padding, *sliding.dilation)
    kinds = tuple((array.dtype, array.flags.writeable) for array in arrays)
    _compile(job, sliding.kernel, kinds)(*numbers, *arrays)


@lru_cache(maxsize=256)
def _compile(job: str, window: Pair, kinds: tuple[tuple[DType, bool], ...]) -> Kernel:
    arrays = [numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=not written) for dtype, written in kinds]
    return jit(define(_source(job, window)), [numba.int64] * 12 + arrays)


def _source(job: str, kernel: Pair) -> str:
    """Tap ``t`` of a window starts at ``at{t}``; a tap that is not ``inside{t}`` the image points at its start."""
    taps = list(product(range(kernel[0]), range(kernel[1])))
    numbers, loop = range(len(taps)), "for c in range(np.uint64(channels)):"
    window = ["here = np.uint64(((n * rows + y) * columns + x) * channels)"]
    for t, (i, j) in enumerate(taps):
        window += [
            f"row, column = y * sh - ph + {i} * dh, x * sw - pw + {j} * dw",
            f"inside{t} = (row >= 0) & (row < height) & (column >= 0) & (column < width)",
            f"at{t} = np.uint64(((n * height + row) * width + column) * channels if inside{t} else 0)",
        ]
    if job == "find":
        window += [f"first{t} = not ({' | '.join(['False', *(f'inside{u}' for u in range(t))])})" for t in numbers]
        window += [loop, "    best, winner = images[at0 + c], np.int32(-1)"]
        for t in numbers:
            window += [
                f"    value = images[at{t} + c]",
                f"    wins = inside{t} & (first{t} | (value > best) | (value != value))",
                f"    best, winner = (value if wins else best), (np.int32({t}) if wins else winner)",
            ]
        window += ["    winners[here + c] = winner"]
    elif job == "take":
        window += [loop, "    winner, taken = winners[here + c], zero"]
        for t in numbers:
            window += [f"    value = images[at{t} + c]", f"    taken = value if winner == {t} else taken"]
        window += ["    values[here + c] = taken"]
    else:
        for t in numbers:
            store = f"images[at{t} + c] {'=' if job == 'put' else '+='} value if winners[here + c] == {t} else zero"
            window += [f"if inside{t}:", f"    {loop}", "        value = values[here + c]", f"        {store}"]
    clear = ["        for c in range(area):", "            images[np.uint64(n * area + c)] = zero"]
    lines = [
        "def kernel(batch, height, width, channels, rows, columns, sh, sw, ph, pw, dh, dw, images, winners"
        + ("):" if job == "find" else ", values):"),
        "    zero, area = images.dtype.type(0), height * width * channels",
        "    for n in range(batch):",
        *(clear if job == "add" else ()),
        "        for y in range(rows):",
        "            for x in range(columns):",
        *(" " * 16 + line for line in window),
    ]
    return "\n".join(lines) + "\n"
