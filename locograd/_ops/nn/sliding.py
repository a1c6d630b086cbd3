"""The geometry that convolution and pooling share: a window that slides over the last two or three axes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from locograd._base.chunks import Region, Shape
from locograd._base.errors import ShapeError
from locograd._graph import Window

Pair: TypeAlias = tuple[int, int]
SPATIAL = ("depth", "height", "width")


def window_count(length: int, extent: int, stride: int, padding: int, ceil_mode: bool = False) -> int:
    """How many windows an axis has; less than one if none fits."""
    count = (length + 2 * padding - extent + (stride - 1) * ceil_mode) // stride + 1
    # Rounding up must not give a window that starts in the padding.
    return count - (ceil_mode and (count - 1) * stride >= length + padding)


@dataclass(frozen=True)
class Sliding:
    """A window: output position ``i`` sees the inputs ``i * stride - padding + k * dilation`` for k < kernel."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def ndim(self) -> int:
        return len(self.kernel)

    @property
    def labels(self) -> tuple[str, ...]:
        return SPATIAL[-self.ndim :]

    def extent(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output_size(self, family: str, shape: Shape, ceil_mode: bool = False) -> Shape:
        """`family` is the function's name, up to its number of axes."""
        lengths = tuple(
            window_count(length, self.extent(axis), self.stride[axis], self.padding[axis], ceil_mode)
            for axis, length in enumerate(shape[-self.ndim :])
        )
        if min(lengths) < 1:
            raise ShapeError(
                f"{family}{self.ndim}d: a window of {tuple(map(self.extent, range(self.ndim)))} does not fit "
                f"shape {shape} with padding {self.padding}"
            )
        return lengths

    def windows(self, inverse: bool = False) -> tuple[Window, ...]:
        return tuple(
            Window(label, self.stride[axis], -self.padding[axis], self.extent(axis), inverse)
            for axis, label in enumerate(self.labels)
        )

    def between(self, image: Region, result: Region) -> "Sliding":
        """The geometry that relates a chunk of the input, with its halo, to a chunk of the output."""
        padding = [image[at][0] - result[at][0] * self.stride[at] + self.padding[at] for at in range(-self.ndim, 0)]
        return Sliding(self.kernel, self.stride, tuple(padding), self.dilation)

    def taps(self, image: Shape, result: Shape) -> Iterator[tuple[Shape, tuple[Any, ...], tuple[Any, ...]]]:
        """For each position in the window: the inputs that it sees, and the outputs for which it does."""
        for tap in product(*map(range, self.kernel)):
            seen, seeing = [], []
            for axis in range(-self.ndim, 0):
                stride, shift = self.stride[axis], tap[axis] * self.dilation[axis] - self.padding[axis]
                first = max(0, -(shift // stride))
                stop = min(result[axis], (image[axis] - 1 - shift) // stride + 1)
                if first < stop:
                    seen.append(slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride))
                    seeing.append(slice(first, stop))
            if len(seen) == self.ndim:
                yield tap, (..., *seen), (..., *seeing)
