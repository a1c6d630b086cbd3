"""Convolution as matrix products of unfolded patches, a few images at a time so that they stay in cache."""

from collections.abc import Iterator

import numpy as np

from locograd._backend import Array, Namespace
from locograd._graph import Place
from locograd._kernels.compiler import jit
from locograd._kernels.images import channels_first, channels_last, geometry
from locograd._ops.convolution import Convolve, ConvolveBack, Correlate

_PATCH_BYTES = 512 << 10


def convolve(op: Convolve, xp: Namespace, place: Place, x: Array, weight: Array) -> Array:
    images, matrix = channels_last(xp, x), _matrix(xp, weight).T
    batch, channels, height, width = place.shape
    result = xp.empty((batch, height, width, channels), x.dtype)
    numbers = geometry(op.sliding.between(place.inputs[0], place.output))
    for part, patches in _patch_buffers(xp, result, len(matrix)):
        _relate(images[part].reshape(-1), patches, None, numbers + images.shape[1:])
        xp.matmul(_rows(patches), matrix, out=_rows(result[part]))
    return channels_first(result)


def convolve_back(op: ConvolveBack, xp: Namespace, place: Place, grad: Array, weight: Array) -> Array:
    grads, matrix = channels_last(xp, grad), _matrix(xp, weight)
    batch, channels, height, width = place.shape
    images = xp.empty((batch, height, width, channels), grad.dtype)
    numbers = geometry(op.sliding.between(place.output, place.inputs[0]))
    for part, patches in _patch_buffers(xp, grads, matrix.shape[1]):
        xp.matmul(_rows(grads[part]), matrix, out=_rows(patches))
        images[part] = 0
        _relate(None, patches, images[part].reshape(-1), numbers + images.shape[1:])
    return channels_first(images)


def correlate(op: Correlate, xp: Namespace, place: Place, x: Array, grad: Array) -> Array:
    images, grads = channels_last(xp, x), channels_last(xp, grad)
    outward, inward, height, width = place.shape
    total = xp.zeros((height * width * inward, outward), x.dtype)
    term = xp.empty(total.shape, x.dtype)
    numbers = geometry(op.sliding.between(*place.inputs))
    for part, patches in _patch_buffers(xp, grads, len(total)):
        _relate(images[part].reshape(-1), patches, None, numbers + images.shape[1:])
        total += xp.matmul(_rows(patches).T, _rows(grads[part]), out=term)
    return xp.contiguous(total.reshape(height, width, inward, outward).transpose(3, 2, 0, 1))


def _matrix(xp: Namespace, weight: Array) -> Array:
    return channels_last(xp, weight).reshape(len(weight), -1)


def _rows(images: Array) -> Array:
    return images.reshape(-1, images.shape[-1])


def _patch_buffers(xp: Namespace, result: Array, patch: int) -> Iterator[tuple[slice, Array]]:
    """Slices of the batch, each with room for a patch at every position of `result`."""
    batch, height, width, channels = result.shape
    # Wide layers need many rows a product, or BLAS spends its time packing the weights.
    wanted = max(_PATCH_BYTES // (max(patch, channels) * result.itemsize), 4 * channels)
    step = max(1, min(batch, wanted // max(1, height * width)))
    buffer = xp.empty((step, height, width, patch), result.dtype)
    for start in range(0, batch, step):
        yield slice(start, start + step), buffer[: batch - start]


@jit
def _relate(images: Array, patches: Array, folded: Array, numbers: tuple[int, ...]) -> None:
    """Copies `images` into `patches`; or, given None for them, adds the patches into the images `folded`."""
    kh, kw, sh, sw, ph, pw, dh, dw, height, width, channels = numbers
    flat, at = patches.reshape(-1), 0
    for n in range(len(patches)):
        for y in range(patches.shape[1]):
            for x in range(patches.shape[2]):
                left = x * sw - pw
                one_run = dw == 1 and left >= 0 and left + kw <= width
                runs, length = (1, kw * channels) if one_run else (kw, channels)
                for i in range(kh):
                    row = y * sh - ph + i * dh
                    for j in range(runs):
                        column = left + j * dw
                        start = ((n * height + row) * width + column) * channels
                        # Offsets are unsigned: numba would otherwise test each for being negative, and not vectorise.
                        if 0 <= row < height and 0 <= column < width:
                            for c in range(length):
                                if images is not None:
                                    flat[np.uint64(at + c)] = images[np.uint64(start + c)]
                                if folded is not None:
                                    folded[np.uint64(start + c)] += flat[np.uint64(at + c)]
                        elif images is not None:
                            for c in range(length):
                                flat[np.uint64(at + c)] = 0
                        at += length
