"""Max pooling on channels-last images: vectors run along the channels, and the window is unrolled."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import DType
from locograd._graph import Place
from locograd._kernels.cpu.arrays import channels_first, channels_last
from locograd._kernels.cpu.compiler import Kernel, define, jit
from locograd._kernels.cpu.simd.intrinsics import subroutine
from locograd._kernels.cpu.simd.values import INT32, Pointer, Value
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners
from locograd._ops.nn.sliding import Pair, Sliding

_MOST_TAPS = 25  # positions in a window, which are unrolled
_LANES = 8  # with more, few channels would fill no vector
_Vectors = Callable[[], Iterator[tuple[Value, int]]]
_Taps = list[tuple[Value, Pointer]]  # for each position: whether it is inside the image, and its pixel or the first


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
    numbers = (*images.shape, *winners.shape[1:3], *sliding.stride, *sliding.padding, *sliding.dilation)
    _compile(job, sliding.kernel, images.shape[3] % _LANES)(numbers, (images, winners, *values))


@lru_cache(maxsize=256)
def _compile(job: str, window: Pair, rest: int) -> Kernel:
    """`rest` is the count of channels beyond whole vectors."""

    @subroutine
    def loops(numbers: tuple[Value, ...], arrays: tuple[Pointer, ...]) -> None:
        batch, height, width, channels, rows, columns, down, across, top, left, apart, aside = numbers
        code, whole = batch.code, channels - rest

        def vectors() -> Iterator[tuple[Value, int]]:
            """Emit a loop over the channels, and narrower vectors for the rest. Yields each index with its lanes."""
            with code.loop(0, whole, _LANES) as c:
                yield c, _LANES
            yield from ((whole + (rest & -2 * lanes), lanes) for lanes in (4, 2, 1) if rest & lanes)

        with code.loop(0, batch) as n:
            image = arrays[0] + n * height * width * channels
            if job == "add":
                with code.loop(0, height * width) as pixel:
                    for c, lanes in vectors():
                        image.store(code.constant(0, image.dtype, lanes), pixel * channels + c)
            with code.loop(0, rows) as y, code.loop(0, columns) as x:
                taps = []
                for i, j in product(*map(range, window)):
                    row, column = y * down - top + apart * i, x * across - left + aside * j
                    inside = (row > -1) & (row < height) & (column > -1) & (column < width)
                    taps.append((inside, image + inside.select((row * width + column) * channels, 0)))
                here = ((n * rows + y) * columns + x) * channels
                _JOBS[job](taps, vectors, *(array + here for array in arrays[1:]))

    key = f"pool {job} {window} {rest}"
    return jit(define("def kernel(numbers, arrays): loops(numbers, arrays)", key, loops=loops))


def _find(taps: _Taps, vectors: _Vectors, winners: Pointer) -> None:
    for c, lanes in vectors():
        best, winner = taps[0][1].load(c, lanes), c.code.constant(-1, INT32, lanes)
        for t, (inside, pixel) in enumerate(taps):
            value = pixel.load(c, lanes)
            wins = inside.splat(lanes) & ((winner < 0) | (value > best) | value.binary("!=", value))
            best, winner = wins.select(value, best), wins.select(t, winner)
        winners.store(winner, c)


def _take(taps: _Taps, vectors: _Vectors, winners: Pointer, values: Pointer) -> None:
    for c, lanes in vectors():
        winner, taken = winners.load(c, lanes).astype(INT32), c.code.constant(0, values.dtype, lanes)
        for t, (_, pixel) in enumerate(taps):
            taken = winner.binary("==", t).select(pixel.load(c, lanes), taken)
        values.store(taken, c)


def _spread(adds: bool, taps: _Taps, vectors: _Vectors, winners: Pointer, values: Pointer) -> None:
    for t, (inside, pixel) in enumerate(taps):
        with inside.code.builder.if_then(inside.llvm):
            for c, lanes in vectors():
                share = winners.load(c, lanes).astype(INT32).binary("==", t).select(values.load(c, lanes), 0)
                pixel.store(pixel.load(c, lanes) + share if adds else share, c)


_JOBS: dict[str, Kernel] = {"find": _find, "take": _take, "put": partial(_spread, False), "add": partial(_spread, True)}
