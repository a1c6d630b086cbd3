"""The geometry of the windows that convolution and pooling slide over any number of axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from locograd import _functions
from locograd._base.errors import FormatError, ShapeError
from locograd.onnx._operators.shapes import crop_axis
from locograd.onnx._registry import Value

Numbers = Sequence[int] | None


@dataclass(frozen=True)
class Axis:
    """One spatial axis: its length, the window along it, and the padding before and after it."""

    length: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, ceil_mode: int = 0) -> int:
        """The number of windows. Rounding up adds none that starts beyond the input."""
        slack = self.before + self.length + self.after - self.extent
        count = (slack + (self.stride - 1) * bool(ceil_mode)) // self.stride + 1
        count -= bool(ceil_mode) and (count - 1) * self.stride >= self.before + self.length
        if count < 1:
            raise ShapeError(f"a window of {self.extent} does not fit an axis of {self.length}")
        return count

    def taps(self, ceil_mode: int) -> Value:
        """For each window, the positions in the input that it covers."""
        starts = np.arange(self.count(ceil_mode)) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """The padding before and after an axis."""
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]  # type: ignore[return-value]


def geometry(
    lengths: Sequence[int],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> list[Axis]:
    """An `Axis` for each length. The keywords are attributes of every convolution and pooling operator."""
    rank = len(lengths)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or min(*kernel, *strides, *dilations) < 1:
        raise FormatError(f"no window has size {kernel}, strides {strides}, dilations {dilations} and {auto_pad=}")
    axes = []
    for length, size, stride, dilation, *sides in zip(
        lengths, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        if auto_pad.startswith("SAME"):
            sides = list(halves(max(0, (length - 1) // stride * stride + (size - 1) * dilation + 1 - length), auto_pad))
        axes.append(Axis(length, size, stride, dilation, *sides))
    return axes


def pad_or_crop(x: Value, widths: Sequence[tuple[int, int]], fill: Any = 0) -> Value:
    """`x` with its last axes padded, or cropped by negative widths."""
    for axis, (before, after) in enumerate(widths, -len(widths)):
        x = _functions.pad(x, {axis: (max(before, 0), max(after, 0))}, constant_values=fill)
        x = crop_axis(x, axis, before, after)
    return x


def windows(x: Value, axes: Sequence[Axis], ceil_mode: int, fill: Any) -> Value:
    """A lazy view of the windows, of shape ``(batch, channels, *windows, *kernel)``."""
    reach = [(axis.count(ceil_mode) - 1) * axis.stride + axis.extent for axis in axes]
    x = pad_or_crop(x, [(a.before, end - a.before - a.length) for a, end in zip(axes, reach, strict=True)], fill)
    view = _functions.sliding_window_view(x, [axis.extent for axis in axes], range(2, x.ndim))
    steps = [axis.stride for axis in axes] + [axis.dilation for axis in axes]
    return view[(..., *(slice(None, None, step) for step in steps))]
