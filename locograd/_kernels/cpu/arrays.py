"""What the convolution and pooling kernels share: images with their channels last in memory."""

from locograd._backends.namespace import Array, Namespace


def channels_last(xp: Namespace, images: Array) -> Array:
    """[batch, height, width, channels], read-only so that numba compiles for one type of input."""
    result = xp.contiguous(images.transpose(0, 2, 3, 1)).view()
    result.flags.writeable = False
    return result


def channels_first(images: Array) -> Array:
    """A view, so that the next kernel finds the channels last without copying."""
    return images.transpose(0, 3, 1, 2)
