"""Assignment to a slice, like ``x.at[index].set(part)`` in JAX. Chunks that it does not touch are not copied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INT64
from locograd._graph import Axis, Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.movement.shape import reshape
from locograd._ops.movement.slicing import Slice, flip_axis
from locograd._ops.sources import literal


class AxisSlice(NamedTuple):
    """The positions assigned along one axis. As in `Slice`, an input gives the start if the axis is unchunked."""

    axis: int
    start: int | None
    step: int
    length: int


@dataclass(frozen=True)
class Overwrite(Op):
    """The first input with the second, whose axes of length one broadcast, written at `slices`."""

    slices: tuple[AxisSlice, ...]
    positional = copies = True
    array_inputs = 2

    def signature(self, x: Spec, part: Spec, *starts: Spec) -> Signature:
        output = list[int | None](range(x.ndim))
        inner = list[Axis](range(x.ndim))
        for axis, start, step, _ in self.slices:
            output[axis] = None if start is None else axis
            inner[axis] = None if start is None else Window(axis, step, start, inverse=True)
        inner = [None if length == 1 else axis for axis, length in zip(inner, part.shape, strict=True)]
        inputs = (tuple(output), tuple(inner), *[()] * len(starts))
        return Signature(inputs, tuple(output), x.shape, x.dtype, None, dict(enumerate(x.chunks)), x.locales or ())

    def forward(self, xp: Namespace, place: Place, x: Array, part: Array, *starts: Array) -> Array:
        target, source, given = [slice(None)] * x.ndim, [slice(None)] * x.ndim, iter(starts)
        for axis, start, step, length in self.slices:
            start = int(next(given)) if start is None else start
            low, high = Window(axis, step, start, inverse=True).reach(*place.output[axis], length)
            if low == high:
                return x
            first, held = start + low * step - place.output[axis][0], place.inputs[1][axis][0]
            target[axis] = slice(first, first + (high - low) * step, step)
            if part.shape[axis] > 1:
                source[axis] = slice(low - held, high - held)
        result = xp.copy_of(x)
        result[tuple(target)] = part[tuple(source)]
        return result

    def backward(self, grad: Node, out: Node, x: Node, part: Node, *starts: Node) -> list[Node | None]:
        inside, given = grad, iter(starts)
        for item in self.slices:
            inside = apply(Slice(*item), inside, *([next(given)] if item.start is None else []))
        outside = apply(self, grad, reshape(literal(0, grad.dtype), [1] * x.ndim), *starts)
        return [outside, inside, *[None] * len(starts)]


def set_slices(x: Node, ranges: Sequence[range], part: Node) -> Node:
    """`x` with `part`, of its dtype and number of axes, at one range of positions for each axis."""
    slices, starts = [], []
    for axis, positions in enumerate(ranges):
        if positions.step < 0:
            part, positions = flip_axis(part, axis), positions[::-1]
        if positions == range(x.shape[axis]):
            continue
        start = positions.start if positions else 0
        slices.append(AxisSlice(axis, start if x.spec.splits(axis) else None, positions.step, len(positions)))
        starts += [] if x.spec.splits(axis) else [literal(start, INT64)]
    return apply(Overwrite(tuple(slices)), x, part, *starts)
