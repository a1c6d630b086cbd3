"""Conv and ConvTranspose over any number of axes, reduced to locograd's convolutions of up to three."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from locograd import _functions
from locograd.nn import functional
from locograd.onnx._operators.layers import by_channel
from locograd.onnx._operators.windows import Axis, Numbers, geometry, halves, pad_or_crop
from locograd.onnx._registry import Value, operator


def _convolve(x: Value, weight: Value, bias: Value, axes: Sequence[Axis], groups: int) -> Value:
    if len(axes) == 1:
        flat = Axis(1, 1, 1, 1, 0, 0)
        return _convolve(x[:, :, None], weight[:, :, None], bias, [flat, *axes], groups).squeeze(2)
    if len(axes) <= 3:
        both = [max(min(axis.before, axis.after), 0) for axis in axes]
        x = pad_or_crop(x, [(axis.before - own, axis.after - own) for axis, own in zip(axes, both, strict=True)])
        strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
        layer = functional.conv2d if len(axes) == 2 else functional.conv3d
        return layer(x, weight, bias, strides, both, dilations, groups)
    # The first axis joins the batch, once for each position in the window.
    (first, *others), batch, count = axes, len(x), axes[0].count()
    planes = np.moveaxis(pad_or_crop(x, [(first.before, first.after)] + [(0, 0)] * len(others)), 2, 1)
    terms = []
    for tap in range(first.kernel):
        seen = planes[:, tap * first.dilation :: first.stride][:, :count].reshape((batch * count, *planes.shape[2:]))
        terms.append(_convolve(seen, weight[:, :, tap], None if tap else bias, others, groups))
    total = reduce(np.add, terms)
    return np.moveaxis(total.reshape((batch, count, *total.shape[1:])), 1, 2)


@operator("Conv", folds=False, passes_to=geometry)
def convolve(
    x: Value, weight: Value, bias: Value = None, *, group: int = 1, kernel_shape: Numbers = None, **window: Any
) -> Value:
    axes = geometry(x.shape[2:], weight.shape[2:], **window)
    return _convolve(x, weight, bias, axes, group)


@operator("ConvTranspose", folds=False, passes_to=geometry)
def convolve_transposed(
    x: Value,
    weight: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    **window: Any,
) -> Value:
    axes = geometry(x.shape[2:], weight.shape[2:], **window)
    auto_pad, crops = window.get("auto_pad", "NOTSET"), []
    for number, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        before, after = axis.before, axis.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[number - len(axes)] if output_shape else axis.length * axis.stride
            surplus = (axis.length - 1) * axis.stride + axis.extent + extra - wanted
            before, after = halves(surplus, auto_pad) if surplus > 0 else (0, surplus)
        crops.append((-before, extra - after))
    result = pad_or_crop(_spread(x, weight, axes, group), crops)
    return result if bias is None else result + by_channel(bias, result)


def _spread(x: Value, weight: Value, axes: Sequence[Axis], groups: int) -> Value:
    """The transposed convolution with nothing cropped."""
    if len(axes) <= 3:
        layer = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)[len(axes) - 1]
        return layer(x, weight, None, [a.stride for a in axes], groups=groups, dilation=[a.dilation for a in axes])
    # It is an ordinary one, with mirrored kernels, of the input spaced out.
    sizes = [(axis.length - 1) * axis.stride + 1 for axis in axes]
    spaced = _functions.zeros_like(x, shape=(*x.shape[:2], *sizes))
    spaced[(..., *(slice(None, None, axis.stride) for axis in axes))] = x
    grouped = np.swapaxes(weight.reshape((groups, -1, *weight.shape[1:])), 1, 2)
    kernels = np.flip(grouped.reshape((-1, *grouped.shape[2:])), tuple(range(2, x.ndim)))
    whole = [
        replace(axis, length=size, stride=1, before=axis.extent - 1, after=axis.extent - 1)
        for axis, size in zip(axes, sizes, strict=True)
    ]
    return _convolve(spaced, kernels, None, whole, groups)
