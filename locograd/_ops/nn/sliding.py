"""The geometry that convolution and pooling share: a window that slides over the last two axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from locograd._base.chunks import Region, Shape
from locograd._base.errors import ShapeError
from locograd._graph import Window

Pair: TypeAlias = tuple[int, int]
SPATIAL = ("height", "width")


def window_count(length: int, extent: int, stride: int, padding: int, ceil_mode: bool = False) -> int:
    """How many windows an axis has; less than one if none fits."""
    count = (length + 2 * padding - extent + (stride - 1) * ceil_mode) // stride + 1
    # Rounding up must not give a window that starts in the padding.
    return count - (ceil_mode and (count - 1) * stride >= length + padding)


@dataclass(frozen=True)
class Sliding:
    """A 2-D window: output position ``i`` sees the inputs ``i * stride - padding + k * dilation`` for k < kernel."""

    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output_size(self, name: str, shape: Shape, ceil_mode: bool = False) -> Pair:
        lengths = [
            window_count(length, self.extent(axis), self.stride[axis], self.padding[axis], ceil_mode)
            for axis, length in enumerate(shape[-2:])
        ]
        if min(lengths) < 1:
            raise ShapeError(
                f"{name}: a window of {(self.extent(0), self.extent(1))} does not fit shape {shape} "
                f"with padding {self.padding}"
            )
        return lengths[0], lengths[1]

    def windows(self, inverse: bool = False) -> tuple[Window, ...]:
        return tuple(
            Window(label, self.stride[axis], -self.padding[axis], self.extent(axis), inverse)
            for axis, label in enumerate(SPATIAL)
        )

    def between(self, image: Region, result: Region) -> "Sliding":
        """The geometry that relates a chunk of the input, with its halo, to a chunk of the output."""
        top, left = (image[axis][0] - result[axis][0] * self.stride[axis] + self.padding[axis] for axis in (-2, -1))
        return Sliding(self.kernel, self.stride, (top, left), self.dilation)

    def taps(self, image: Shape, result: Shape) -> Iterator[tuple[Pair, tuple[Any, ...], tuple[Any, ...]]]:
        """For each position in the window: the inputs that it sees, and the outputs for which it does."""
        for tap in product(range(self.kernel[0]), range(self.kernel[1])):
            seen, seeing = [], []
            for axis in (-2, -1):
                stride, shift = self.stride[axis], tap[axis] * self.dilation[axis] - self.padding[axis]
                first = max(0, -(shift // stride))
                stop = min(result[axis], (image[axis] - 1 - shift) // stride + 1)
                if first < stop:
                    seen.append(slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride))
                    seeing.append(slice(first, stop))
            if len(seen) == 2:
                yield (tap[0], tap[1]), (..., *seen), (..., *seeing)
