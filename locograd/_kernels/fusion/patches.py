"""Describes rolled, padded and concatenated arrays as views of their sources, which a kernel reads in place."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._graph import Op, Place
from locograd._ops.movement.halos import Roll
from locograd._ops.movement.slicing import Concatenate, Pad


class PatchedArray(NamedTuple):
    """An array that is never assembled: it is tiled by views, its *patches*, each given with its first index."""

    shape: Shape
    dtype: DType
    patches: list[tuple[Shape, Array]]

    def joined(self, xp: Namespace) -> Array:
        if len(self.patches) == 1:
            return self.patches[0][1]
        result = xp.empty(self.shape, self.dtype)
        for corner, patch in self.patches:
            result[tuple(slice(start, start + n) for start, n in zip(corner, patch.shape, strict=True))] = patch
        return result


def patches_of(value: Array | PatchedArray) -> list[tuple[Shape, Array]]:
    return value.patches if isinstance(value, PatchedArray) else [((0,) * value.ndim, value)]


def apply_shift(op: Op, xp: Namespace, place: Place, *inputs: Array | PatchedArray) -> PatchedArray:
    """What the `forward` of a shift gives. Its inputs may be patched themselves."""
    assert isinstance(op, Roll | Concatenate | Pad)
    axis, patches = op.axis, []
    for source, offset in _sources_and_offsets(op, xp, place, inputs):
        for corner, patch in patches_of(source):
            start = corner[axis] + offset
            low, high = max(start, 0), min(start + patch.shape[axis], place.shape[axis])
            if low < high:
                part = patch[(*[slice(None)] * axis, slice(low - start, high - start))]
                patches.append(((*corner[:axis], low, *corner[axis + 1 :]), part))
    return PatchedArray(place.shape, inputs[0].dtype, patches)


def _sources_and_offsets(
    op: Roll | Concatenate | Pad, xp: Namespace, place: Place, inputs: Sequence[Array | PatchedArray]
) -> Iterator[tuple[Array | PatchedArray, int]]:
    """Sources, each with the position in the result at which it begins. They may stick out at either end."""
    axis, origin = op.axis, place.output[op.axis][0]
    if isinstance(op, Roll):
        for i, window in zip((0, -1), op.windows(), strict=True):
            yield inputs[i], place.inputs[i][axis][0] - window.offset - origin
    elif isinstance(op, Concatenate):
        start = 0
        for part in inputs:
            yield part, start
            start += part.shape[axis]
    else:
        x, *given = inputs
        first = (int(given[0]) if op.start is None else op.start) + place.inputs[0][axis][0] - origin  # type: ignore[arg-type]
        first = first if x.shape[axis] else 0
        zeros = xp.broadcast_to(xp.zeros((), x.dtype), place.shape)
        yield from ((zeros, first - place.shape[axis]), (x, first), (zeros, first + x.shape[axis]))
