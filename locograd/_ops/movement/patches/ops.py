"""Extracting the patches of a grid, and the adjoint, which adds them up where they lie."""

from dataclasses import dataclass, field

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Chunks, Region, region_shape, region_slices
from locograd._base.dtypes import accumulator
from locograd._graph import Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.blocks import Bounds
from locograd._ops.math.elementwise import cast
from locograd._ops.movement.patches.layout import PatchLayout


@dataclass(frozen=True)
class _Covered(Window):
    """What a range of patches covers along one axis."""

    layout: PatchLayout = field(kw_only=True)
    axis: int = field(kw_only=True)

    def reach(self, start: int, stop: int, length: int) -> Bounds:
        return self.layout.box(start, stop)[self.axis] if start < stop else (0, 0)


@dataclass(frozen=True)
class Slabs(Window):
    """The patches of the slabs that cover some of a range of the leading axis."""

    layout: PatchLayout = field(kw_only=True)

    def reach(self, start: int, stop: int, length: int) -> Bounds:
        axis = self.layout.axes[self.layout.leading]
        blocks = axis.blocks_touching(start, stop)
        return axis.edges[blocks.start] * length // axis.total, axis.edges[blocks.stop] * length // axis.total


@dataclass(frozen=True)
class ExtractPatches(Op):
    """``(patches, *channels, *size)``, in a chunk for each block. With a `mode`, they are weighted as for a merge."""

    layout: PatchLayout
    mode: str | None = None
    positional = True
    waits = True  # it indexes by positions from the host, so it is kept out of CUDA graphs

    def signature(self, x: Spec) -> Signature:
        layout, (_, channels) = self.layout, self.layout.split(x.shape)
        windows = [_Covered(0, layout=layout, axis=i) for i in range(len(layout.axes))]
        shape, chunks = (layout.total, *channels, *layout.size), {0: tuple(np.diff(layout.row_edges).tolist())}
        inputs = (layout.join(windows, [None] * len(channels)),)
        return Signature(inputs, (0, *[None] * (len(shape) - 1)), shape, x.dtype, None, chunks)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        return self.cut(xp, x, self.layout.split(place.inputs[0])[0], place.output[0])

    def cut(self, xp: Namespace, x: Array, held: Region, rows: Bounds) -> Array:
        """The patches `rows`, from an array that holds `held` of the batch and spatial axes."""
        layout, numbers = self.layout, self.layout.numbers(np.arange(*rows))
        (lengths, channels), (steps, channel_steps) = layout.split(x.shape), layout.split(x.strides)
        shape = (*(n - axis.size + 1 for n, axis in zip(lengths, layout.axes, strict=True)), *channels, *layout.size)
        windows = xp.lib.stride_tricks.as_strided(x, shape, (*steps, *channel_steps, *steps[layout.batch_ndim :]))
        corners = (axis.starts(n) - low for axis, n, (low, _) in zip(layout.axes, numbers, held, strict=True))
        patches = xp.contiguous(windows[tuple(map(xp.asarray, corners))])
        for i in range(-len(layout.size), 0) if self.mode else ():
            first = int(numbers[i].min())
            weights = layout.axes[i].weights(first, int(numbers[i].max()) + 1, str(self.mode))[numbers[i] - first]
            patches = _weighted(xp, patches, weights, 0, patches.ndim + i)
        return patches

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        chunks, _ = self.layout.split(x.spec.chunks)
        return (apply(MergePatches(self.layout, self.mode, chunks), cast(grad, accumulator(grad.dtype))),)


@dataclass(frozen=True)
class MergePatches(Op):
    """The adjoint of `ExtractPatches`, in `chunks` along the batch and spatial axes.

    Each chunk takes whole slabs, so the planner has it make whole slabs too, or makes it a shuffle.
    """

    layout: PatchLayout
    mode: str | None
    chunks: Chunks
    positional = fixed_chunks = waits = True

    def signature(self, patches: Spec) -> Signature:
        layout, channels = self.layout, patches.shape[1 : -len(self.layout.size)]
        shape = layout.join([axis.length for axis in layout.axes], channels)
        labels, _ = layout.split(range(len(shape)))
        inputs = ((Slabs(labels[layout.leading], layout=layout), *[None] * (patches.ndim - 1)),)
        output, chunks = layout.join(labels, [None] * len(channels)), dict(zip(labels, self.chunks, strict=True))
        return Signature(inputs, output, shape, patches.dtype, None, chunks)

    def forward(self, xp: Namespace, place: Place, patches: Array) -> Array:
        layout, result = self.layout, xp.zeros(place.shape, patches.dtype)
        wanted, channels = layout.split(place.output)
        for block, part in layout.parts(wanted):
            start, stop = (layout.row_edges[block : block + 2] - place.inputs[0][0][0]).tolist()
            merged, region = self.merged(xp, patches[start:stop], block), layout.join(part, channels)
            held = layout.join(layout.extent(block), channels)
            result[region_slices(region, place.output)] += merged[region_slices(region, held)]
        return result

    def merged(self, xp: Namespace, patches: Array, block: int) -> Array:
        """The weighted sum of a block's patches, over its extent."""
        layout, spans = self.layout, self.layout.spans(block)
        x, first = patches.reshape(*region_shape(spans), *patches.shape[1:]), layout.batch_ndim
        for i in range(-len(layout.size), 0):
            axis, span = layout.axes[i], spans[i]
            x = _weighted(xp, x, axis.weights(*span, self.mode), first, x.ndim + i) if self.mode else x
            x = _overlap_add(xp, x, axis.starts(np.arange(*span)), first, x.ndim + i)
        return x

    def backward(self, grad: Node, out: Node, patches: Node) -> tuple[Node]:
        return (apply(ExtractPatches(self.layout, self.mode), grad),)


def _weighted(xp: Namespace, x: Array, weights: Array, rows: int, taps: int) -> Array:
    """`x` times a matrix of `weights`, which lies along the axes `rows` and `taps`."""
    weights = np.expand_dims(weights, [axis for axis in range(x.ndim) if axis not in (rows, taps)])
    if weights.dtype == bool:  # what is cropped may be NaN
        return xp.where(xp.asarray(weights), x, xp.zeros((), x.dtype))
    return x * xp.asarray(weights.astype(x.dtype))


def _overlap_add(xp: Namespace, x: Array, starts: Array, rows: int, taps: int) -> Array:
    """Lays the windows that `rows` numbers at `starts` along `taps`. It loops over the shorter of those axes."""
    starts, size = starts - starts[0], x.shape[taps]
    shape = [int(starts[-1]) + size if axis == taps else n for axis, n in enumerate(x.shape) if axis != rows]
    result = xp.zeros(tuple(shape), x.dtype)
    target, windows = xp.moveaxis(result, taps - 1, 0), xp.moveaxis(x, (rows, taps), (0, 1))
    if len(starts) <= size:
        for i, start in enumerate(starts.tolist()):
            target[start : start + size] += windows[i]
    else:
        positions = xp.asarray(starts)
        for tap in range(size):
            target[positions + tap] += windows[:, tap]
    return result
