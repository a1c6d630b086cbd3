"""Max pooling on channels-last images: vectors run along the channels, and the window is unrolled."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial, reduce
from itertools import product
from math import prod
from operator import and_, mul
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._graph import Place
from locograd._kernels.cpu.arrays import channels_first, channels_last, empty_channels_last
from locograd._kernels.cpu.compiler import Kernel, define, jit
from locograd._kernels.cpu.simd.intrinsics import subroutine
from locograd._kernels.cpu.simd.values import INT32, Pointer, Value
from locograd._ops.nn.pooling import MOST_TAPS, PoolSpread, PoolTake, PoolWinners
from locograd._ops.nn.sliding import Sliding

_LANES = 8  # with more, few channels would fill no vector
_Vectors = Callable[[], Iterator[tuple[Value, int]]]
_Taps = list[tuple[Value, Pointer]]  # for each position: whether it is inside the image, and its pixel or the first


class _Axis(NamedTuple):
    length: Value
    stops: Value
    stride: Value
    padding: Value
    dilation: Value


def pool_winners(op: PoolWinners, xp: Namespace, place: Place, x: Array) -> Array:
    if _is_unsuited(op.sliding, x):
        return op.forward(xp, place, x)
    winners = empty_channels_last(xp, place.shape, op.dtype)
    _run("find", op.sliding.between(place.inputs[0], place.output), channels_last(xp, x), winners)
    return channels_first(winners)


def pool_take(op: PoolTake, xp: Namespace, place: Place, x: Array, winners: Array) -> Array:
    if _is_unsuited(op.sliding, x):
        return op.forward(xp, place, x, winners)
    result = empty_channels_last(xp, place.shape, x.dtype)
    _run("take", op.sliding.between(*place.inputs), channels_last(xp, x), channels_last(xp, winners), result)
    return channels_first(result)


def pool_spread(op: PoolSpread, xp: Namespace, place: Place, values: Array, winners: Array) -> Array:
    if _is_unsuited(op.sliding, values):
        return op.forward(xp, place, values, winners)
    images = empty_channels_last(xp, place.shape, values.dtype)
    sliding = op.sliding.between(place.output, place.inputs[0])
    covered = tuple(count * stride for count, stride in zip(values.shape[2:], sliding.stride, strict=True))
    tiles = sliding == Sliding(sliding.stride, sliding.stride, (0,) * sliding.ndim, (1,) * sliding.ndim)
    job = "put" if tiles and covered == place.shape[2:] else "add"
    _run(job, sliding, images, channels_last(xp, winners), channels_last(xp, values))
    return channels_first(images)


def _is_unsuited(sliding: Sliding, images: Array) -> bool:
    return not images.size or prod(sliding.kernel) > MOST_TAPS


def _run(job: str, sliding: Sliding, images: Array, winners: Array, *values: Array) -> None:
    axes = zip(images.shape[1:-1], winners.shape[1:-1], sliding.stride, sliding.padding, sliding.dilation, strict=True)
    numbers = (len(images), images.shape[-1], *(number for axis in axes for number in axis))
    _compile(job, sliding.kernel, images.shape[-1] % _LANES)(numbers, (images, winners, *values))


@lru_cache(maxsize=256)
def _compile(job: str, window: Shape, rest: int) -> Kernel:
    """`rest` is the count of channels beyond whole vectors."""

    @subroutine
    def loops(numbers: tuple[Value, ...], arrays: tuple[Pointer, ...]) -> None:
        batch, channels = numbers[:2]
        axes = [_Axis(*numbers[at : at + 5]) for at in range(2, len(numbers), 5)]
        code, whole, pixels = batch.code, channels - rest, reduce(mul, [axis.length for axis in axes])

        def vectors() -> Iterator[tuple[Value, int]]:
            """Emit a loop over the channels, and narrower vectors for the rest. Yields each index with its lanes."""
            with code.loop(0, whole, _LANES) as c:
                yield c, _LANES
            yield from ((whole + (rest & -2 * lanes), lanes) for lanes in (4, 2, 1) if rest & lanes)

        with code.loop(0, batch) as n:
            image = arrays[0] + n * pixels * channels
            if job == "add":
                with code.loop(0, pixels) as pixel:
                    for c, lanes in vectors():
                        image.store(code.constant(0, image.dtype, lanes), pixel * channels + c)
            with ExitStack() as nest:
                here, corners, taps = n, [], []
                for axis in axes:
                    stop = nest.enter_context(code.loop(0, axis.stops))
                    here = here * axis.stops + stop
                    corners.append(stop * axis.stride - axis.padding)
                for tap in product(*map(range, window)):
                    pixel, bounds = n.like(0), []
                    for axis, corner, i in zip(axes, corners, tap, strict=True):
                        at = corner + axis.dilation * i
                        pixel = pixel * axis.length + at
                        bounds += [at > -1, at < axis.length]
                    inside = reduce(and_, bounds)
                    taps.append((inside, image + inside.select(pixel * channels, 0)))
                _JOBS[job](taps, vectors, *(array + here * channels for array in arrays[1:]))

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
