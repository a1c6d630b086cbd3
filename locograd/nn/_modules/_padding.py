"""Padding layers. `padding` is one width, or ``(before, after)`` for each axis, from the last one backwards."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from locograd._base.errors import ArgumentError
from locograd._tensor.tensor import Tensor
from locograd.nn import functional
from locograd.nn._arguments import Size
from locograd.nn._layer import Layer


class _Pad(Layer):
    """Pads the last `_AXES` axes in a `_MODE` of `functional.pad`."""

    _AXES: ClassVar[int]
    _MODE: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: Size) -> None:
        count = 2 * self._AXES
        self.padding = tuple(map(operator.index, padding if isinstance(padding, Sequence) else [padding] * count))
        if len(self.padding) != count:
            raise ArgumentError(f"{type(self).__name__}: padding is one width or {count} of them, not {padding}")

    def forward(self, input: Any) -> Tensor:
        return functional.pad(input, self.padding, self._MODE, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads the last axis with zeros. See `functional.pad`."""

    _AXES = 1


class ZeroPad2d(_Pad):
    """Pads the last two axes with zeros. See `functional.pad`."""

    _AXES = 2


class ZeroPad3d(_Pad):
    """Pads the last three axes with zeros. See `functional.pad`."""

    _AXES = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last axis with `value`. See `functional.pad`."""

    _AXES = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two axes with `value`. See `functional.pad`."""

    _AXES = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three axes with `value`. See `functional.pad`."""

    _AXES = 3


class ReflectionPad1d(_Pad):
    """Pads the last axis with a mirror image, which does not repeat the edge. See `functional.pad`."""

    _AXES, _MODE = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two axes with a mirror image, which does not repeat the edge. See `functional.pad`."""

    _AXES, _MODE = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three axes with a mirror image, which does not repeat the edge. See `functional.pad`."""

    _AXES, _MODE = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last axis with copies of the edge. See `functional.pad`."""

    _AXES, _MODE = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two axes with copies of the edge. See `functional.pad`."""

    _AXES, _MODE = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three axes with copies of the edge. See `functional.pad`."""

    _AXES, _MODE = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last axis with the values from the opposite end. See `functional.pad`."""

    _AXES, _MODE = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two axes with the values from the opposite end. See `functional.pad`."""

    _AXES, _MODE = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three axes with the values from the opposite end. See `functional.pad`."""

    _AXES, _MODE = 3, "circular"
