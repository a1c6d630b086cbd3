"""3x3 convolution of channels-last images by Winograd's F(2x2, 3x3): 16 products for each 2x2 tile, in place of 36.

The 4x4 pixels under each of a few tiles are transformed into 16 *planes*, and each plane is multiplied by a matrix of
transformed weights. The transform turns an infinity into NaN, and lets a pixel's rounding error through a tap (a
position in the window) that is masked. So such taps, and a result that is not finite, are left to the direct way.

A volume is a stack of images, its *slices*, and an image a volume of one. The same few tiles are followed through the
depth, and the planes of the slices under the window are kept in a ring, so that each slice is transformed once.
"""

from itertools import product
from math import prod

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64
from locograd._kernels.cpu.arrays import scratch
from locograd._kernels.cpu.compiler import call, helper
from locograd._kernels.cpu.gemm.microkernel import BLOCK_ROWS, multiply_strip
from locograd._kernels.cpu.simd.intrinsics import address_of, advance, lanes_of, load, pointer, pointer_to, store
from locograd._kernels.cpu.simd.values import VECTOR_BYTES
from locograd._ops.nn.sliding import Sliding

_TILES = 48  # at a time: whole blocks of rows, whose planes stay in L2
_MOST_TILES = 256 * _TILES  # of all slices, that are added in their own precision, before their sum joins a float64 one
_PLANES = 16
_FEWEST_TILES = 128  # that repay transforming the weights
_MOST_PRODUCTS = 6  # for each pixel, with the tiles that overhang the image; the direct way takes 9
_ALONG_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_TRANSFORM = np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS)  # from taps to planes


def is_suitable(groups: int, sliding: Sliding, result: Shape, taps: Array) -> bool:
    """`result` is [batch, *spatial axes], and `taps` [*window, inward, outward]."""
    *slices, height, width = result
    tiles = -(-height // 2) * -(-width // 2)
    return (
        (groups, sliding.kernel[-2:], max(sliding.stride), max(sliding.dilation)) == (1, (3, 3), 1, 1)
        and not any(channels * taps.itemsize % VECTOR_BYTES for channels in taps.shape[-2:])
        and prod(slices) * tiles >= _FEWEST_TILES
        and _PLANES * tiles <= _MOST_PRODUCTS * height * width
    )


def convolve(xp: Namespace, images: Array, taps: Array, padding: Shape, result: Array) -> bool:
    """`taps` is [*window, inward, outward]. Says whether `result` now holds the convolution."""
    if not taps.any((-2, -1)).all():
        return False
    dtype, (inward, outward), deep = images.dtype, taps.shape[-2:], prod(taps.shape[:-4])
    width = VECTOR_BYTES // dtype.itemsize
    panels = scratch(xp, (_PLANES, outward // width, deep * inward, width), dtype)
    by_panel = taps.reshape(deep, 9, inward, -1, width).transpose(1, 3, 0, 2, 4)
    xp.matmul(_TRANSFORM.astype(dtype), by_panel.reshape(9, -1), out=panels.reshape(_PLANES, -1))
    extras = scratch(xp, (3, max(inward, outward)), dtype)
    planes = _allocate_planes(xp, deep, inward, outward, dtype)
    call(_convolve, _as_volumes(images), panels, _as_volumes(result), *planes, extras, *_corner(padding))
    return not extras[2].any()


def weight_grad(xp: Namespace, images: Array, grads: Array, padding: Shape, total: Array) -> bool:
    """Says whether `total`, of [*window, inward, outward], now holds the taps' gradient. If not, it is untouched."""
    dtype, (inward, outward), deep = images.dtype, total.shape[-2:], prod(total.shape[:-4])
    images, grads = _as_volumes(images), _as_volumes(grads)
    sums = scratch(xp, (deep, _PLANES, inward + -inward % BLOCK_ROWS, outward), dtype)
    zeros = scratch(xp, (max(inward, outward),), dtype)
    planes, tiles = _allocate_planes(xp, deep, inward, outward, dtype), _count_tiles(grads)
    slices = min(grads.shape[1], _MOST_TILES // _TILES)
    step, earlier = _MOST_TILES // _TILES // slices * _TILES, None
    front, top, left = _corner(padding)
    for first, z in product(range(0, tiles, step), range(0, grads.shape[1], slices)):
        if first or z:
            earlier = sums.astype(FLOAT64) if earlier is None else earlier + sums
            sums.fill(0)
        some, end = grads[:, z : z + slices], min(first + step, tiles)
        call(_weight_grad, images, some, sums, *planes, zeros, front - z, top, left, first, end)
    if earlier is not None:
        sums += earlier
    if is_finite := bool(xp.isfinite(sums).all()):
        taps = _TRANSFORM.T.astype(dtype) @ sums.reshape(deep, _PLANES, -1)
        total[...] = taps.reshape(*total.shape[:-2], -1, outward)[..., :inward, :]
    return is_finite


def _as_volumes(images: Array) -> Array:
    return images if images.ndim == 5 else images[:, None]


def _corner(padding: Shape) -> list[int]:
    """The padding of a volume: in front, at the top and on the left."""
    return [0, *map(int, padding)][-3:]


def _allocate_planes(xp: Namespace, deep: int, inward: int, outward: int, dtype: Array) -> list[Array]:
    """Planes for each side of the products. The extra cache line keeps them from competing for cache sets."""
    line = VECTOR_BYTES // dtype.itemsize
    shapes = (deep, _PLANES, _TILES * inward + line), (_PLANES, _TILES * outward + line)
    return [scratch(xp, shape, dtype) for shape in shapes]


def _convolve(
    images: Array,
    panels: Array,
    result: Array,
    ring: Array,
    products: Array,
    extras: Array,
    front: int,
    top: int,
    left: int,
) -> None:
    """`extras` has a row of zeros, one for what overhangs `result`, and one that gets NaN unless all is finite."""
    size, inward, outward, deep = images.itemsize, images.shape[4], panels.shape[1] * panels.shape[3], len(ring)
    rows, steps = _multiples(BLOCK_ROWS, inward * size), np.empty(2 * deep * inward, np.int64)
    for k in range(len(steps)):  # twice around the ring, since a window may start anywhere in it
        steps[k] = k // inward % deep * ring.strides[0] + k % inward * size
    places, at = _multiples(BLOCK_ROWS, outward * size), np.empty(_PLANES, np.int64)
    zeros, tiles, like = address_of(extras), _count_tiles(result), pointer(extras)
    flaws = pointer_to(zeros + 2 * extras.strides[0], like)
    for first in range(0, tiles, _TILES):
        count, done = min(_TILES, tiles - first), 0
        for z in range(result.shape[1]):
            low, high = _slices_under(images, z - front, deep)
            _transform_slices(ring, images, max(low, done), high, result, first, count, top, left, zeros, at)
            done, terms = high, (advance(pointer(steps), low % deep * inward), (high - low) * inward)
            weights = address_of(panels) + (low - z + front) * inward * VECTOR_BYTES
            for plane in range(_PLANES):
                some = pointer_to(weights + plane * panels.strides[0], like), panels.strides[1], panels.shape[1]
                for row in range(0, count, BLOCK_ROWS):
                    sources = address_of(ring) + plane * ring.strides[1] + row * inward * size, pointer(rows)
                    targets = address_of(products) + plane * products.strides[0] + row * outward * size, pointer(places)
                    multiply_strip(sources, terms, some, targets, False, ())
            start, apart = pointer(products), products.shape[1]
            for tile in range(count):
                _find_pixels(at, result, z, result, first + tile, 0, 0, 2, zeros + extras.strides[0])
                flaw = load(flaws, 0)
                for channel in range(0, result.shape[4], lanes_of(like)):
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
    ring: Array,
    panels: Array,
    zeros: Array,
    front: int,
    top: int,
    left: int,
    begin: int,
    end: int,
) -> None:
    size, inward, like, deep = images.itemsize, images.shape[4], pointer(zeros), len(ring)
    rows, steps = _multiples(BLOCK_ROWS, size), _multiples(_TILES, inward * size)
    places, at = _multiples(BLOCK_ROWS, sums.strides[2]), np.empty(_PLANES, np.int64)
    width, start, apart = VECTOR_BYTES // size, pointer(panels), panels.shape[1]
    for first in range(begin, end, _TILES):
        count, done = min(_TILES, end - first), 0
        for z in range(grads.shape[1]):
            low, high = _slices_under(images, z - front, deep)
            _transform_slices(ring, images, max(low, done), high, grads, first, count, top, left, address_of(zeros), at)
            done = high
            for tile in range(count):
                _find_pixels(at, grads, z, grads, first + tile, 0, 0, 2, address_of(zeros))
                for channel in range(0, grads.shape[4], lanes_of(like)):
                    a = _adjoint(_pixel(at[0], like, channel), _pixel(at[1], like, channel))
                    b = _adjoint(_pixel(at[2], like, channel), _pixel(at[3], like, channel))
                    i = (channel // width * _TILES + tile) * width + channel % width
                    for j in range(4):
                        _store_column(start, i + j * apart, 4 * apart, _adjoint(a[j], b[j]))
            for plane in range(_PLANES):
                factors = pointer_to(address_of(panels) + plane * panels.strides[0], like)
                some = factors, _TILES * VECTOR_BYTES, sums.shape[3] // width
                for seen in range(low, high):
                    inputs = address_of(ring) + seen % deep * ring.strides[0] + plane * ring.strides[1]
                    totals = address_of(sums) + (seen - z + front) * sums.strides[0] + plane * sums.strides[1]
                    for row in range(0, inward, BLOCK_ROWS):
                        sources = inputs + row * size, pointer(rows)
                        targets = totals + row * sums.strides[2], pointer(places)
                        multiply_strip(sources, (pointer(steps), count), some, targets, True, ())


@helper
def _slices_under(images: Array, start: int, deep: int) -> tuple[int, int]:
    """The first slice under a window and the one after its last, without the padding."""
    return min(max(start, 0), images.shape[1]), min(max(start + deep, 0), images.shape[1])


@helper
def _transform_slices(
    ring: Array,
    images: Array,
    low: int,
    high: int,
    tiled: Array,
    first: int,
    count: int,
    top: int,
    left: int,
    zeros: int,
    at: Array,
) -> None:
    """Each plane of the slices from `low` to `high` gets a row of channels for each of `count` tiles of `tiled`."""
    apart, channels = ring.shape[2], images.shape[4]
    for z in range(low, high):
        start = advance(pointer(ring), z % len(ring) * _PLANES * apart)
        for tile in range(count):
            _find_pixels(at, images, z, tiled, first + tile, top, left, 4, zeros)
            for channel in range(0, channels, lanes_of(start)):
                a, b = _row_to_planes(at, 0, start, channel), _row_to_planes(at, 4, start, channel)
                c, d = _row_to_planes(at, 8, start, channel), _row_to_planes(at, 12, start, channel)
                for j in range(4):
                    column = _to_planes(a[j], b[j], c[j], d[j])
                    _store_column(start, j * apart + tile * channels + channel, 4 * apart, column)


@helper
def _find_pixels(
    at: Array, images: Array, z: int, tiled: Array, tile: int, top: int, left: int, side: int, other: int
) -> None:
    """The addresses of a square in slice `z`, from a little before a tile's corner. Pixels outside are at `other`."""
    rest, column = divmod(tile, (tiled.shape[3] + 1) // 2)
    image, row = divmod(rest, (tiled.shape[2] + 1) // 2)
    start = address_of(images) + image * images.strides[0] + z * images.strides[1]
    for i in range(side):
        for j in range(side):
            y, x = 2 * row - top + i, 2 * column - left + j
            is_inside = (0 <= y < images.shape[2]) & (0 <= x < images.shape[3])
            at[i * side + j] = start + y * images.strides[2] + x * images.strides[3] if is_inside else other


@helper
def _count_tiles(images: Array) -> int:
    return int(images.shape[0] * ((images.shape[2] + 1) // 2) * ((images.shape[3] + 1) // 2))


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
