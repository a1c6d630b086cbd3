"""Ops in which a chunk needs only a halo of its neighbours: rolls, sliding windows and diagonals."""

from dataclasses import dataclass

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import accumulator
from locograd._graph import Fusion, Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.blocks import replace_at, span_of
from locograd._ops.layout import Rechunk, with_layout
from locograd._ops.math.elementwise import add, call, cast, where
from locograd._ops.movement.shape import Broadcast, along_axis, broadcast, reshape, transpose
from locograd._ops.movement.slicing import zero_pad
from locograd._ops.sources import iota


@dataclass(frozen=True)
class Roll(Op):
    """``np.roll``. Along a chunked axis it takes its input twice: for what shifts, and for what wraps around."""

    axis: int
    shift: int
    length: int
    positional = True
    fusion = Fusion("shift")

    def windows(self) -> tuple[Window, Window]:
        around = self.length if self.shift > 0 else -self.length
        return Window(self.axis, offset=-self.shift), Window(self.axis, offset=around - self.shift)

    def signature(self, x: Spec, *again: Spec) -> Signature:
        if not again:
            labels = replace_at(range(x.ndim), self.axis, None)
            return Signature((labels,), labels, x.shape, x.dtype, None, {self.axis: x.chunks[self.axis]})
        inputs = tuple(replace_at(range(x.ndim), self.axis, window) for window in self.windows())
        return Signature(inputs, tuple(range(x.ndim)), x.shape, x.dtype, None, {self.axis: x.chunks[self.axis]})

    def forward(self, xp: Namespace, place: Place, x: Array, *again: Array) -> Array:
        axis, result = self.axis, xp.empty(place.shape, x.dtype)
        for i, window in zip((0, -1), self.windows(), strict=True):
            low, high = window.reach(*place.output[axis], self.length)
            if low < high:
                target = span_of(result, axis, (low - window.offset, high - window.offset), place.output[axis])
                target[...] = span_of((x, *again)[i], axis, (low, high), place.inputs[i][axis])
        return result

    def backward(self, grad: Node, out: Node, x: Node, *again: Node) -> list[Node | None]:
        return [roll_axis(grad, self.axis, -self.shift), *[None] * len(again)]


def roll_axis(x: Node, axis: int, shift: int) -> Node:
    length = x.shape[axis]
    if not length or not shift % length:
        return x
    shift = (shift + length // 2) % length - length // 2  # the short way round, so that most of a chunk stays put
    return apply(Roll(axis, shift, length), *[x] * (1 + x.spec.splits(axis)))


@dataclass(frozen=True)
class SlidingWindows(Op):
    """Every window of `size` along `axis`, on a new last axis. A chunk of it is a view of the input's."""

    axis: int
    size: int
    positional = cheap = True

    def signature(self, x: Spec) -> Signature:
        labels = replace_at(range(x.ndim), self.axis, Window(self.axis, extent=self.size))
        shape = (*replace_at(x.shape, self.axis, x.shape[self.axis] - self.size + 1), self.size)
        return Signature((labels,), tuple(range(x.ndim + 1)), shape, x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        (start, stop), (first, last) = place.output[self.axis], place.output[-1]
        x = span_of(x, self.axis, (start + first, stop + last - 1), place.inputs[0][self.axis])
        return xp.lib.stride_tricks.as_strided(x, place.shape, (*x.strides, x.strides[self.axis]))

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        grad = cast(_alike_once(grad), accumulator(grad.dtype))
        return (apply(OverlapAdd(self.axis, self.size, grad.shape[-1] == 1, x.spec.chunks[self.axis]), grad),)


def _alike_once(grad: Node) -> Node:
    """After a sum or a mean, all of a window has the same gradient; then give just one element for each window."""
    source = grad
    while isinstance(source.op, Rechunk | Broadcast):
        source = source.inputs[0]
    if source.shape[-1:] not in ((), (1,)) or source.tracked != grad.tracked:
        return grad
    spec = grad.spec
    return with_layout(broadcast(source, (*spec.shape[:-1], 1)), (*spec.chunks[:-1], (1,)), spec.locales)


@dataclass(frozen=True)
class OverlapAdd(Op):
    """The adjoint of `SlidingWindows`, in `chunks` along `axis`. If `alike`, one value stands for a whole window."""

    axis: int
    size: int
    alike: bool
    chunks: tuple[int, ...]
    positional = True

    def signature(self, windows: Spec) -> Signature:
        axis, shape = self.axis, replace_at(windows.shape[:-1], self.axis, sum(self.chunks))
        labels = replace_at(range(windows.ndim), axis, Window(axis, extent=self.size, inverse=True))
        return Signature((labels,), tuple(range(len(shape))), shape, windows.dtype, "add", {axis: self.chunks})

    def forward(self, xp: Namespace, place: Place, windows: Array) -> Array:
        axis, result = self.axis, xp.zeros(place.shape, windows.dtype)
        wanted, starts, taps = place.output[axis], place.inputs[0][axis], place.inputs[0][-1]
        if self.alike:
            windows, taps = xp.broadcast_to(windows, (*windows.shape[:-1], self.size)), (0, self.size)
        if windows.shape[axis] < windows.shape[-1]:  # the two play the same part, so loop over the fewer
            windows, starts, taps = windows.swapaxes(axis, -1), taps, starts
        for i, tap in enumerate(range(*taps)):
            low, high = max(wanted[0], starts[0] + tap), min(wanted[1], starts[1] + tap)
            if low < high:
                target = span_of(result, axis, (low, high), wanted)
                target += span_of(windows[..., i], axis, (low - tap, high - tap), starts)
        return result

    def backward(self, grad: Node, out: Node, windows: Node) -> tuple[Node]:
        return (apply(SlidingWindows(self.axis, self.size), grad),)


@dataclass(frozen=True)
class Diagonal(Op):
    """A diagonal of the last two axes. Only the chunks that it crosses are read."""

    offset: int
    positional = True

    def _starts(self) -> tuple[int, int]:
        return max(-self.offset, 0), max(self.offset, 0)

    def signature(self, x: Spec) -> Signature:
        last = x.ndim - 2
        length = max(0, min(n - start for n, start in zip(x.shape[last:], self._starts(), strict=True)))
        labels = (*range(last), *(Window(last, offset=start) for start in self._starts()))
        return Signature((labels,), tuple(range(last + 1)), (*x.shape[:last], length), x.dtype)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        low, high = place.output[-1]
        for axis, start in enumerate(self._starts(), x.ndim - 2):
            x = span_of(x, axis, (low + start, high + start), place.inputs[0][axis])
        return xp.copy_of(x.diagonal(0, -2, -1))

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        first = self._starts()[0]
        rows = zero_pad(grad, grad.ndim - 1, range(first, first + grad.shape[-1]), x.spec.chunks[-2])
        return (where(band_mask("equal", x.shape[-2], x.shape[-1], self.offset), reshape(rows, (*rows.shape, 1)), 0),)


def band_mask(comparison: str, rows: int, columns: int, offset: int) -> Node:
    """Whether each element's column compares by `comparison`, such as "less", with that of the diagonal `offset`."""
    offset = max(-rows, min(offset, columns))  # any further one gives the same, and may overflow
    return call(comparison, iota(columns), add(along_axis(iota(rows), 0, 2), offset))


def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    return apply(Diagonal(offset), transpose(x, [*others, first, second]))
