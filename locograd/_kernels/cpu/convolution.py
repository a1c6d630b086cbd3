"""Convolution and its gradients as implicit GEMM: windows are read in place, from a few padded images at a time.

Every term is summed here, those with a zero of the padding or of a gradient too. So where such a zero may have met
something that is not finite, the op's own `forward` takes over.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod

from numpy.lib.stride_tricks import as_strided

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import FLOAT64
from locograd._graph import Place
from locograd._kernels.cpu import winograd
from locograd._kernels.cpu.arrays import channels_first, channels_last
from locograd._kernels.cpu.gemm.strided import strided_product
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.sliding import Sliding

_PADDED_BYTES = 256 << 10
_MOST_PIXELS = 1 << 15  # whose terms are added in their own precision, before their sum joins one in float64


def convolve(op: Convolve, xp: Namespace, place: Place, x: Array, weight: Array) -> Array:
    if not _is_suitable(op, xp, x, weight):
        return op.forward(xp, place, x, weight)
    batch, channels, height, width = place.shape
    result = xp.empty((batch, height, width, channels), x.dtype)
    sliding, matrix = op.sliding.between(place.inputs[0], place.output), xp.contiguous(weight.transpose(2, 3, 1, 0))
    if not _try_winograd(xp, op.groups, x, sliding, matrix, result):
        for part, windows in _windows(xp, x, sliding, (height, width)):
            for inward, outward in _groups(op.groups, x.shape[1], channels):
                strided_product(windows[..., inward], matrix[..., outward], result[part, ..., outward])
    return channels_first(result)


def conv_input_grad(op: ConvInputGrad, xp: Namespace, place: Place, grad: Array, weight: Array) -> Array:
    """Positions that are a stride apart meet the same taps, so each such set is a convolution of the gradient."""
    if not _is_suitable(op, xp, grad, weight):
        return op.forward(xp, place, grad, weight)
    batch, channels, height, width = place.shape
    images = xp.empty((batch, height, width, channels), grad.dtype)
    sliding, matrix = op.sliding.between(place.output, place.inputs[0]), xp.contiguous(weight.transpose(2, 3, 0, 1))
    for top, left in product(range(min(sliding.stride[0], height)), range(min(sliding.stride[1], width))):
        target = images[:, top :: sliding.stride[0], left :: sliding.stride[1]]
        (rows, *down), (columns, *across) = _phase(sliding, 0, top), _phase(sliding, 1, left)
        if not (rows and columns):
            target[...] = 0
            continue
        taps = matrix[rows.start : rows.stop : rows.step, columns.start : columns.stop : columns.step][::-1, ::-1]
        back = Sliding(taps.shape[:2], (1, 1), (down[0], across[0]), (down[1], across[1]))
        if _try_winograd(xp, op.groups, grad, back, taps, target):
            continue
        for part, windows in _windows(xp, grad, back, target.shape[1:3]):
            for inward, outward in _groups(op.groups, channels, grad.shape[1]):
                strided_product(windows[..., outward], taps[:, :, outward], target[part, ..., inward])
    return channels_first(images)


def conv_weight_grad(op: ConvWeightGrad, xp: Namespace, place: Place, x: Array, grad: Array) -> Array:
    if not (x.size and grad.size):
        return op.forward(xp, place, x, grad)
    grads = channels_last(xp, grad)
    channels, grouped, height, width = place.shape
    total = xp.zeros((height, width, grouped, channels), x.dtype)
    sliding = op.sliding.between(*place.inputs)
    suits = winograd.is_suitable(op.groups, sliding, grads.shape[:3], total)
    if not (suits and winograd.weight_grad(xp, channels_last(xp, x), grads, sliding.padding, total)):
        _direct_weight_grad(xp, op.groups, x, sliding, grads, total)
        if not is_finite(xp, total):
            return op.forward(xp, place, x, grad)
    return xp.contiguous(total.transpose(3, 2, 0, 1))


def _is_suitable(op: Convolve | ConvInputGrad, xp: Namespace, images: Array, weight: Array) -> bool:
    if not (images.size and weight.size and is_finite(xp, weight)):
        return False
    first, second = op.gradients
    return not (second or (first and (weight == 0).any())) or is_finite(xp, images)


def _direct_weight_grad(xp: Namespace, groups: int, x: Array, sliding: Sliding, grads: Array, total: Array) -> None:
    """`total` starts as zeros."""
    earlier, pixels = None, 0
    for part, windows in _windows(xp, x, sliding, grads.shape[1:3]):
        if pixels >= _MOST_PIXELS:
            earlier, pixels = total.astype(FLOAT64) if earlier is None else earlier + total, 0
            total.fill(0)
        for inward, outward in _groups(groups, x.shape[1], grads.shape[3]):
            taps = windows[..., inward].transpose(3, 4, 5, 0, 1, 2)
            strided_product(taps, grads[part, ..., outward], total[..., outward], adds=True)
        pixels += prod(windows.shape[:3])
    if earlier is not None:
        total += earlier


def _try_winograd(xp: Namespace, groups: int, x: Array, sliding: Sliding, taps: Array, result: Array) -> bool:
    suits = winograd.is_suitable(groups, sliding, result.shape[:3], taps)
    return suits and winograd.convolve(xp, channels_last(xp, x), taps, sliding.padding, result)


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
    """Slices of the batch, each with the view [image, row, column, tap row, tap column, channel] of its windows."""
    if min(size) < 1:
        return
    images = x.transpose(0, 2, 3, 1)
    spans = [(size[axis] - 1) * sliding.stride[axis] + sliding.extent(axis) for axis in range(2)]
    inside, seen = [], []
    for padding, span, length in zip(sliding.padding, spans, x.shape[2:], strict=True):
        start = max(padding, 0)
        stop = max(start, min(span, length + padding))
        inside.append(slice(start, stop))
        seen.append(slice(start - padding, stop - padding))
    step = max(1, min(len(x), _PADDED_BYTES // max(1, spans[0] * spans[1] * x.shape[1] * x.itemsize)))
    padded = xp.zeros((step, *spans, x.shape[1]), x.dtype)
    image, row, column, channel = padded.strides
    (down, across), (apart, aside) = sliding.stride, sliding.dilation
    windows = as_strided(
        padded,
        (step, *size, *sliding.kernel, x.shape[1]),
        (image, row * down, column * across, row * apart, column * aside, channel),
    )
    for start in range(0, len(x), step):
        some = images[start : start + step, seen[0], seen[1]]
        padded[: len(some), inside[0], inside[1]] = some
        yield slice(start, start + step), windows[: len(some)]
