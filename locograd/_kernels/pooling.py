"""Max pooling on channels-last images: the innermost loop runs over channels, so it vectorises."""

from locograd._backend import Array, Namespace
from locograd._dtypes import DType
from locograd._graph import Place
from locograd._kernels.compiler import jit
from locograd._kernels.images import channels_first, channels_last, geometry
from locograd._ops.pooling import PoolSpread, PoolTake, PoolWinners


def pool_winners(op: PoolWinners, xp: Namespace, place: Place, x: Array) -> Array:
    winners = _images(xp, place, op.dtype)
    numbers = geometry(op.sliding.between(place.inputs[0], place.output))
    _find(channels_last(xp, x), winners, xp.empty(winners.shape[-1:], x.dtype), numbers)
    return channels_first(winners)


def pool_take(op: PoolTake, xp: Namespace, place: Place, x: Array, winners: Array) -> Array:
    result = _images(xp, place, x.dtype)
    _take(channels_last(xp, x), channels_last(xp, winners), result, geometry(op.sliding.between(*place.inputs)))
    return channels_first(result)


def pool_spread(op: PoolSpread, xp: Namespace, place: Place, values: Array, winners: Array) -> Array:
    images = _images(xp, place, values.dtype)
    numbers = geometry(op.sliding.between(place.output, place.inputs[0]))
    _spread(images, channels_last(xp, winners), channels_last(xp, values), numbers)
    return channels_first(images)


def _images(xp: Namespace, place: Place, dtype: DType) -> Array:
    batch, channels, height, width = place.shape
    return xp.empty((batch, height, width, channels), dtype)


@jit
def _find(images: Array, winners: Array, best: Array, numbers: tuple[int, ...]) -> None:
    kh, kw, sh, sw, ph, pw, dh, dw = numbers
    batch, height, width, channels = images.shape
    for n in range(batch):
        for y in range(winners.shape[1]):
            for x in range(winners.shape[2]):
                first = True
                for i in range(kh):
                    for j in range(kw):
                        row, column = y * sh - ph + i * dh, x * sw - pw + j * dw
                        if 0 <= row < height and 0 <= column < width:
                            for c in range(channels):
                                value, held, holder = images[n, row, column, c], best[c], winners[n, y, x, c]
                                wins = first | (value > held) | (value != value)
                                best[c] = value if wins else held
                                winners[n, y, x, c] = i * kw + j if wins else holder
                            first = False


@jit
def _take(images: Array, winners: Array, result: Array, numbers: tuple[int, ...]) -> None:
    kh, kw, sh, sw, ph, pw, dh, dw = numbers
    batch, height, width, channels = images.shape
    for n in range(batch):
        result[n] = 0
        for y in range(winners.shape[1]):
            for x in range(winners.shape[2]):
                for i in range(kh):
                    for j in range(kw):
                        row, column = y * sh - ph + i * dh, x * sw - pw + j * dw
                        if 0 <= row < height and 0 <= column < width:
                            for c in range(channels):
                                value, held = images[n, row, column, c], result[n, y, x, c]
                                result[n, y, x, c] = value if winners[n, y, x, c] == i * kw + j else held


@jit
def _spread(images: Array, winners: Array, values: Array, numbers: tuple[int, ...]) -> None:
    kh, kw, sh, sw, ph, pw, dh, dw = numbers
    batch, height, width, channels = images.shape
    for n in range(batch):
        images[n] = 0
        for y in range(winners.shape[1]):
            for x in range(winners.shape[2]):
                for i in range(kh):
                    for j in range(kw):
                        row, column = y * sh - ph + i * dh, x * sw - pw + j * dw
                        if 0 <= row < height and 0 <= column < width:
                            for c in range(channels):
                                held = images[n, row, column, c]
                                more = held + values[n, y, x, c]
                                images[n, row, column, c] = more if winners[n, y, x, c] == i * kw + j else held
