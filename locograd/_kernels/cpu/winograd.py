"""3x3 convolution of channels-last images by Winograd's F(2x2, 3x3): 16 products for each 2x2 tile, in place of 36.

The 4x4 pixels under each of a few tiles are transformed into 16 *planes*, and each plane is multiplied by a matrix of
transformed weights. The transform turns an infinity into NaN, and lets a pixel's rounding error through a tap (a
position in the window) that is masked. So such taps, and a result that is not finite, are left to the direct way.
"""

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64
from locograd._kernels.cpu.arrays import scratch
from locograd._kernels.cpu.compiler import call, helper
from locograd._kernels.cpu.gemm.microkernel import BLOCK_ROWS, multiply_strip
from locograd._kernels.cpu.simd.intrinsics import address_of, lanes_of, load, pointer, pointer_to, store
from locograd._kernels.cpu.simd.values import VECTOR_BYTES
from locograd._ops.nn.sliding import Sliding

_TILES = 48  # at a time: whole blocks of rows, whose planes stay in L2
_MOST_TILES = 256 * _TILES  # that are added in their own precision, before their sum joins one in float64
_PLANES = 16
_FEWEST_TILES = 128  # that repay transforming the weights
_MOST_PRODUCTS = 6  # for each pixel, with the tiles that overhang the image; the direct way takes 9
_ALONG_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TRANSFORM = np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS)  # from taps to planes


def is_suitable(groups: int, sliding: Sliding, result: Shape, taps: Array) -> bool:
    """`result` is [batch, height, width], and `taps` [height, width, inward, outward]."""
    batch, height, width = result
    tiles = -(-height // 2) * -(-width // 2)
    return (
        (groups, sliding.kernel, sliding.stride, sliding.dilation) == (1, (3, 3), (1, 1), (1, 1))
        and not any(channels * taps.itemsize % VECTOR_BYTES for channels in taps.shape[2:])
        and batch * tiles >= _FEWEST_TILES
        and _PLANES * tiles <= _MOST_PRODUCTS * height * width
    )


def convolve(xp: Namespace, images: Array, taps: Array, padding: Shape, result: Array) -> bool:
    """`taps` is [3, 3, inward, outward]. Says whether `result` now holds the convolution."""
    if not taps.any((2, 3)).all():
        return False
    dtype, (inward, outward) = images.dtype, taps.shape[2:]
    width = VECTOR_BYTES // dtype.itemsize
    panels = scratch(xp, (_PLANES, outward // width, inward, width), dtype)
    by_panel = taps.reshape(9, inward, -1, width).transpose(0, 2, 1, 3)
    xp.matmul(_TRANSFORM.astype(dtype), by_panel.reshape(9, -1), out=panels.reshape(_PLANES, -1))
    extras = scratch(xp, (3, max(inward, outward)), dtype)
    call(_convolve, images, panels, result, *_allocate_planes(xp, inward, outward, dtype), extras, *map(int, padding))
    return not extras[2].any()


def weight_grad(xp: Namespace, images: Array, grads: Array, padding: Shape, total: Array) -> bool:
    """Says whether `total`, of [3, 3, inward, outward], now holds the gradient of the taps. If not, it is untouched."""
    dtype, (inward, outward) = images.dtype, total.shape[2:]
    sums = scratch(xp, (_PLANES, inward + -inward % BLOCK_ROWS, outward), dtype)
    zeros = scratch(xp, (max(inward, outward),), dtype)
    planes, tiles = _allocate_planes(xp, inward, outward, dtype), _count_tiles(grads)
    earlier = None
    for first in range(0, tiles, _MOST_TILES):
        if first:
            earlier = sums.astype(FLOAT64) if earlier is None else earlier + sums
            sums.fill(0)
        end = min(first + _MOST_TILES, tiles)
        call(_weight_grad, images, grads, sums, *planes, zeros, *map(int, padding), first, end)
    if earlier is not None:
        sums += earlier
    if is_finite := bool(xp.isfinite(sums).all()):
        taps = _TRANSFORM.T.astype(dtype) @ sums.reshape(_PLANES, -1)
        total[...] = taps.reshape(3, 3, -1, outward)[:, :, :inward]
    return is_finite


def _allocate_planes(xp: Namespace, inward: int, outward: int, dtype: Array) -> list[Array]:
    """Planes for each side of the products. The extra cache line keeps them from competing for cache sets."""
    return [scratch(xp, (_PLANES, _TILES * n + VECTOR_BYTES // dtype.itemsize), dtype) for n in (inward, outward)]


def _convolve(
    images: Array, panels: Array, result: Array, inputs: Array, products: Array, extras: Array, top: int, left: int
) -> None:
    """`extras` has a row of zeros, one for what overhangs `result`, and one that gets NaN unless all is finite."""
    size, inward, outward = images.itemsize, images.shape[3], panels.shape[1] * panels.shape[3]
    rows, steps = _multiples(BLOCK_ROWS, inward * size), _multiples(inward, size)
    places, at = _multiples(BLOCK_ROWS, outward * size), np.empty(_PLANES, np.int64)
    zeros, tiles, like = address_of(extras), _count_tiles(result), pointer(extras)
    flaws = pointer_to(zeros + 2 * extras.strides[0], like)
    for first in range(0, tiles, _TILES):
        count = min(_TILES, tiles - first)
        _transform_images(inputs, images, result, first, count, top, left, zeros, at)
        for plane in range(_PLANES):
            some = pointer_to(address_of(panels) + plane * panels.strides[0], like), panels.strides[1], panels.shape[1]
            for row in range(0, count, BLOCK_ROWS):
                sources = address_of(inputs) + plane * inputs.strides[0] + row * inward * size, pointer(rows)
                targets = address_of(products) + plane * products.strides[0] + row * outward * size, pointer(places)
                multiply_strip(sources, (pointer(steps), inward), some, targets, False, ())
        start, apart = pointer(products), products.shape[1]
        for tile in range(count):
            _find_pixels(at, result, result, first + tile, 0, 0, 2, zeros + extras.strides[0])
            flaw = load(flaws, 0)
            for channel in range(0, result.shape[3], lanes_of(like)):
                i = tile * outward + channel
                a, b = _row_from_planes(start, i, apart), _row_from_planes(start, i + 4 * apart, apart)
                c, d = _row_from_planes(start, i + 8 * apart, apart), _row_from_planes(start, i + 12 * apart, apart)
                for j in range(2):
                    upper, lower = _from_planes(a[j], b[j], c[j], d[j])
                    store(pointer_to(at[j], like), channel, upper)
                    store(pointer_to(at[2 + j], like), channel, lower)
                    flaw = flaw + (upper + lower) * 0
            store(flaws, 0, flaw)


def _weight_grad(
    images: Array,
    grads: Array,
    sums: Array,
    inputs: Array,
    panels: Array,
    zeros: Array,
    top: int,
    left: int,
    begin: int,
    end: int,
) -> None:
    size, inward, like = images.itemsize, images.shape[3], pointer(zeros)
    rows, steps = _multiples(BLOCK_ROWS, size), _multiples(_TILES, inward * size)
    places, at = _multiples(BLOCK_ROWS, sums.strides[1]), np.empty(_PLANES, np.int64)
    width, start, apart = VECTOR_BYTES // size, pointer(panels), panels.shape[1]
    for first in range(begin, end, _TILES):
        count = min(_TILES, end - first)
        _transform_images(inputs, images, grads, first, count, top, left, address_of(zeros), at)
        for tile in range(count):
            _find_pixels(at, grads, grads, first + tile, 0, 0, 2, address_of(zeros))
            for channel in range(0, grads.shape[3], lanes_of(like)):
                a = _adjoint(_pixel(at[0], like, channel), _pixel(at[1], like, channel))
                b = _adjoint(_pixel(at[2], like, channel), _pixel(at[3], like, channel))
                i = (channel // width * _TILES + tile) * width + channel % width
                for j in range(4):
                    _store_column(start, i + j * apart, 4 * apart, _adjoint(a[j], b[j]))
        for plane in range(_PLANES):
            some = pointer_to(address_of(panels) + plane * panels.strides[0], like), _TILES * VECTOR_BYTES
            for row in range(0, inward, BLOCK_ROWS):
                sources = address_of(inputs) + plane * inputs.strides[0] + row * size, pointer(rows)
                targets = address_of(sums) + plane * sums.strides[0] + row * sums.strides[1], pointer(places)
                multiply_strip(sources, (pointer(steps), count), (*some, sums.shape[2] // width), targets, True, ())


@helper
def _transform_images(
    planes: Array, images: Array, tiled: Array, first: int, count: int, top: int, left: int, zeros: int, at: Array
) -> None:
    """Each plane gets a row of channels for each of `count` tiles of `tiled`."""
    start, apart, channels = pointer(planes), planes.shape[1], images.shape[3]
    for tile in range(count):
        _find_pixels(at, images, tiled, first + tile, top, left, 4, zeros)
        for channel in range(0, channels, lanes_of(start)):
            a, b = _row_to_planes(at, 0, start, channel), _row_to_planes(at, 4, start, channel)
            c, d = _row_to_planes(at, 8, start, channel), _row_to_planes(at, 12, start, channel)
            for j in range(4):
                column = _to_planes(a[j], b[j], c[j], d[j])
                _store_column(start, j * apart + tile * channels + channel, 4 * apart, column)


@helper
def _find_pixels(at: Array, images: Array, tiled: Array, tile: int, top: int, left: int, side: int, other: int) -> None:
    """The addresses of a square of pixels, from a little before a tile's corner. Those outside are at `other`."""
    rest, column = divmod(tile, (tiled.shape[2] + 1) // 2)
    image, row = divmod(rest, (tiled.shape[1] + 1) // 2)
    start = address_of(images) + image * images.strides[0]
    for i in range(side):
        for j in range(side):
            y, x = 2 * row - top + i, 2 * column - left + j
            is_inside = (0 <= y < images.shape[1]) & (0 <= x < images.shape[2])
            at[i * side + j] = start + y * images.strides[1] + x * images.strides[2] if is_inside else other


@helper
def _count_tiles(images: Array) -> int:
    return int(images.shape[0] * ((images.shape[1] + 1) // 2) * ((images.shape[2] + 1) // 2))


@helper
def _multiples(count: int, step: int) -> Array:
    result = np.empty(count, np.int64)
    for i in range(count):
        result[i] = i * step
    return result


@helper
def _pixel(address: int, like: Array, channel: int) -> Array:
    return load(pointer_to(address, like), channel)


@helper
def _to_planes(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    return a - c, b + c, c - b, b - d


@helper
def _row_to_planes(at: Array, first: int, like: Array, channel: int) -> tuple[Array, ...]:
    a, b = _pixel(at[first], like, channel), _pixel(at[first + 1], like, channel)
    return _to_planes(a, b, _pixel(at[first + 2], like, channel), _pixel(at[first + 3], like, channel))


@helper
def _from_planes(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, ...]:
    return a + b + c, b - c - d


@helper
def _row_from_planes(start: Array, i: int, apart: int) -> tuple[Array, ...]:
    return _from_planes(load(start, i), load(start, i + apart), load(start, i + 2 * apart), load(start, i + 3 * apart))


@helper
def _adjoint(a: Array, b: Array) -> tuple[Array, ...]:
    """The adjoint of `_from_planes`."""
    return a, a + b, a - b, 0 - b


@helper
def _store_column(start: Array, i: int, apart: int, vectors: tuple[Array, ...]) -> None:
    for k in range(4):
        store(start, i + k * apart, vectors[k])
