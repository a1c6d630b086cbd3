"""Convolution and its gradients as implicit GEMM: windows are read in place, from a few padded images at a time.

Every term is summed here, those with a zero of the padding or of a gradient too. So where such a zero may have met
something that is not finite, the op's own `forward` takes over.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from operator import mul

from numpy.lib.stride_tricks import as_strided

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64
from locograd._graph import Place
from locograd._kernels.cpu import winograd
from locograd._kernels.cpu.arrays import channels_first, channels_last, empty_channels_last
from locograd._kernels.cpu.gemm.strided import strided_product
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.sliding import Sliding

_PADDED_BYTES = 256 << 10
_MOST_PIXELS = 1 << 15  # whose terms are added in their own precision, before their sum joins one in float64


def convolve(op: Convolve, xp: Namespace, place: Place, x: Array, weight: Array) -> Array:
    if not _is_suitable(op, xp, x, weight):
        return op.forward(xp, place, x, weight)
    result, matrix = empty_channels_last(xp, place.shape, x.dtype), _taps_first(xp, weight, 1, 0)
    _convolve_into(xp, op.groups, x, op.sliding.between(place.inputs[0], place.output), matrix, result)
    return channels_first(result)


def conv_input_grad(op: ConvInputGrad, xp: Namespace, place: Place, grad: Array, weight: Array) -> Array:
    """Positions that are a stride apart meet the same taps, so each such set is a convolution of the gradient."""
    if not _is_suitable(op, xp, grad, weight):
        return op.forward(xp, place, grad, weight)
    images, matrix = empty_channels_last(xp, place.shape, grad.dtype), _taps_first(xp, weight, 0, 1)
    sliding = op.sliding.between(place.output, place.inputs[0])
    for corner in product(*map(range, map(min, sliding.stride, place.shape[2:]))):
        target = images[:, *(slice(start, None, step) for start, step in zip(corner, sliding.stride, strict=True))]
        met, padding, dilation = zip(*(_phase(sliding, *position) for position in enumerate(corner)), strict=True)
        if not all(met):
            target[...] = 0
            continue
        taps = matrix[*(slice(some.start, some.stop, some.step) for some in met)][*[slice(None, None, -1)] * len(met)]
        back = Sliding(taps.shape[:-2], (1,) * len(met), padding, dilation)
        _convolve_into(xp, op.groups, grad, back, taps, target, transposed=True)
    return channels_first(images)


def conv_weight_grad(op: ConvWeightGrad, xp: Namespace, place: Place, x: Array, grad: Array) -> Array:
    if not (x.size and grad.size):
        return op.forward(xp, place, x, grad)
    grads = channels_last(xp, grad)
    channels, grouped, *window = place.shape
    total = xp.zeros((*window, grouped, channels), x.dtype)
    sliding = op.sliding.between(*place.inputs)
    suits = winograd.is_suitable(op.groups, sliding, grads.shape[:-1], total)
    if not (suits and winograd.weight_grad(xp, channels_last(xp, x), grads, sliding.padding, total)):
        _direct_weight_grad(xp, op.groups, x, sliding, grads, total)
        if not is_finite(xp, total):
            return op.forward(xp, place, x, grad)
    return xp.contiguous(total.transpose(-1, -2, *range(sliding.ndim)))


def _taps_first(xp: Namespace, weight: Array, *channels: int) -> Array:
    return xp.contiguous(weight.transpose(*range(2, weight.ndim), *channels))


def _is_suitable(op: Convolve | ConvInputGrad, xp: Namespace, images: Array, weight: Array) -> bool:
    if not (images.size and weight.size and is_finite(xp, weight)):
        return False
    first, second = op.gradients
    return not (second or (first and (weight == 0).any())) or is_finite(xp, images)


def _direct_weight_grad(xp: Namespace, groups: int, x: Array, sliding: Sliding, grads: Array, total: Array) -> None:
    """`total` starts as zeros."""
    earlier, pixels, free = None, 0, x.ndim - 1
    for part, windows in _windows(xp, x, sliding, grads.shape[1:-1]):
        if pixels >= _MOST_PIXELS:
            earlier, pixels = total.astype(FLOAT64) if earlier is None else earlier + total, 0
            total.fill(0)
        for inward, outward in _groups(groups, x.shape[1], grads.shape[-1]):
            taps = windows[..., inward].transpose(*range(-free, 0), *range(free))
            strided_product(taps, grads[part, ..., outward], total[..., outward], adds=True)
        pixels += prod(windows.shape[:free])
    if earlier is not None:
        total += earlier


def _convolve_into(
    xp: Namespace, groups: int, x: Array, sliding: Sliding, taps: Array, result: Array, transposed: bool = False
) -> None:
    """`taps` is [*window, inward, outward], with the channels of all groups outward, or if `transposed` inward."""
    suits = winograd.is_suitable(groups, sliding, result.shape[:-1], taps)
    if suits and winograd.convolve(xp, channels_last(xp, x), taps, sliding.padding, result):
        return
    for part, windows in _windows(xp, x, sliding, result.shape[1:-1]):
        for inward, outward in _groups(groups, x.shape[1], result.shape[-1]):
            own = taps[..., inward, :] if transposed else taps[..., outward]
            strided_product(windows[..., inward], own, result[part, ..., outward])


def _groups(groups: int, inward: int, outward: int) -> Iterator[tuple[slice, slice]]:
    """The input's and the output's channels of each group."""
    inward, outward = inward // groups, outward // groups
    return ((slice(g * inward, (g + 1) * inward), slice(g * outward, (g + 1) * outward)) for g in range(groups))


def _phase(sliding: Sliding, axis: int, position: int) -> tuple[range, int, int]:
    """The taps that meet `position`; and the padding and dilation with which, reversed, they run over the gradient."""
    stride, dilation, reach = sliding.stride[axis], sliding.dilation[axis], position + sliding.padding[axis]
    met = [tap for tap in range(sliding.kernel[axis]) if (reach - tap * dilation) % stride == 0]
    if not met:
        return range(0), 0, 0
    common = gcd(stride, dilation)
    return range(met[0], met[-1] + 1, stride // common), (met[-1] * dilation - reach) // stride, dilation // common


def _windows(xp: Namespace, x: Array, sliding: Sliding, size: Shape) -> Iterator[tuple[slice, Array]]:
    """Slices of the batch, each with the view [image, *position, *tap, channel] of its windows."""
    if min(size) < 1:
        return
    images = x.transpose(0, *range(2, x.ndim), 1)
    spans = [(size[axis] - 1) * sliding.stride[axis] + sliding.extent(axis) for axis in range(sliding.ndim)]
    inside, seen = [], []
    for padding, span, length in zip(sliding.padding, spans, x.shape[2:], strict=True):
        start = max(padding, 0)
        stop = max(start, min(span, length + padding))
        inside.append(slice(start, stop))
        seen.append(slice(start - padding, stop - padding))
    step = max(1, min(len(x), _PADDED_BYTES // max(1, prod(spans) * x.shape[1] * x.itemsize)))
    is_unpadded = all(part == slice(0, span) for part, span in zip(inside, spans, strict=True))
    in_place = is_unpadded and images.strides[-1] == x.itemsize and x.flags.aligned
    source = images[:, *seen] if in_place else xp.zeros((step, *spans, x.shape[1]), x.dtype)
    image, *pixel, channel = source.strides
    strides = (image, *map(mul, pixel, sliding.stride), *map(mul, pixel, sliding.dilation), channel)
    windows = as_strided(source, (len(source), *size, *sliding.kernel, x.shape[1]), strides)
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        if in_place:
            yield part, windows[part]
        else:
            some = images[part, *seen]
            source[: len(some), *inside] = some
            yield part, windows[: len(some)]
