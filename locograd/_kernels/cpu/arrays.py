"""The memory layouts that hand-written kernels want: channels last, rows in whole vectors, aligned scratch."""

from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._kernels.cpu.simd.values import VECTOR_BYTES


def channels_last(xp: Namespace, images: Array) -> Array:
    """[batch, *spatial axes, channels], read-only so that numba compiles for one type of input."""
    result = xp.contiguous(images.transpose(0, *range(2, images.ndim), 1)).view()
    result.flags.writeable = False
    return result


def channels_first(images: Array) -> Array:
    """A view, so that the next kernel finds the channels last without copying."""
    return images.transpose(0, -1, *range(1, images.ndim - 1))


def empty_channels_last(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """Room for images of `shape`, as [batch, *spatial axes, channels]."""
    return xp.empty((shape[0], *shape[2:], shape[1]), dtype)


def padded_length(length: int, dtype: DType) -> int:
    return length + -length % (VECTOR_BYTES // dtype.itemsize)


def in_whole_vectors(xp: Namespace, array: Array) -> Array:
    """`array` with contiguous rows, padded with zeros to whole vectors; copied only if it is not so."""
    length = padded_length(array.shape[-1], array.dtype)
    if length == array.shape[-1] and array.strides[-1] == array.itemsize and array.flags.aligned:
        return array
    padded = xp.zeros((*array.shape[:-1], length), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def scratch(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """Zeros that start on a cache line."""
    result = aligned_empty(xp, shape, dtype)
    result.fill(0)
    return result


def aligned_empty(xp: Namespace, shape: Shape, dtype: DType) -> Array:
    """It starts on a cache line, so that no vector straddles two."""
    size = prod(shape)
    buffer = xp.empty((size + VECTOR_BYTES,), dtype)
    start = -buffer.ctypes.data % VECTOR_BYTES // dtype.itemsize
    return buffer[start : start + size].reshape(shape)
