"""The pair of adjoint ops by which `lg.map_overlap` gives chunks their halos, and trims them off again."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeAlias

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Edges, sizes_of
from locograd._graph import Node, Op, Place, Signature, Spec, Window, apply
from locograd._ops.blocks import replace_at, span_of

Spans: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class SpanWindow(Window):
    """A `Window` given as a table, for ops with fixed chunks: the chunk from ``starts[i]`` needs ``spans[i]``."""

    starts: tuple[int, ...] = ()
    spans: Spans = ()

    def reach(self, start: int, stop: int, length: int) -> tuple[int, int]:
        return self.spans[bisect_right(self.starts, start) - 1][0], self.spans[bisect_left(self.starts, stop) - 1][1]

    def __hash__(self) -> int:
        return hash((self.label, len(self.starts)))  # hashing the table itself would be quadratic in chunks


def span_window(label: int, sizes: Sequence[int], spans: Sequence[tuple[int, int]]) -> SpanWindow:
    return SpanWindow(label, starts=tuple(accumulate(sizes[:-1], initial=0)), spans=tuple(spans))


def _along(x: Spec, axis: int, sizes: tuple[int, ...], spans: Sequence[tuple[int, int]]) -> Signature:
    axes = replace_at(range(x.ndim), axis, span_window(axis, sizes, spans))
    shape = replace_at(x.shape, axis, sum(sizes))
    return Signature((axes,), tuple(range(x.ndim)), shape, x.dtype, chunks=dict(enumerate(x.chunks)) | {axis: sizes})


@dataclass(frozen=True)
class _SpanOp(Op):
    """The base of the ops on spans, which are half-open ranges along one axis."""

    axis: int
    spans: Spans  # in order, and they may overlap
    positional = True
    fixed_chunks = True

    @cached_property
    def _edges(self) -> Edges:
        """Of the spans, laid side by side."""
        return tuple(accumulate((stop - start for start, stop in self.spans), initial=0))


@dataclass(frozen=True)
class TakeSpans(_SpanOp):
    """Concatenates spans of an axis, each as one chunk."""

    def signature(self, x: Spec) -> Signature:
        return _along(x, self.axis, sizes_of(self._edges), self.spans)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        first, last = (bisect_left(self._edges, edge) for edge in place.output[self.axis])
        parts = [span_of(x, self.axis, span, place.inputs[0][self.axis]) for span in self.spans[first:last]]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, self.axis)

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(AddSpans(self.axis, self.spans, sizes_of(x.spec.edges[self.axis])), grad),)


@dataclass(frozen=True)
class AddSpans(_SpanOp):
    """The adjoint of `TakeSpans`: adds each part of its input at its span of an axis that has the chunks `sizes`."""

    sizes: tuple[int, ...]

    def _spans_overlapping(self, start: int, stop: int) -> range:
        first = bisect_right(self.spans, start, key=lambda span: span[1])
        return range(first, max(first, bisect_left(self.spans, stop, key=lambda span: span[0])))

    def signature(self, x: Spec) -> Signature:
        needs = []
        for start, stop in pairwise(accumulate(self.sizes, initial=0)):
            if touching := self._spans_overlapping(start, stop):
                first, last = touching[0], touching[-1]
                skipped, left_over = max(0, start - self.spans[first][0]), max(0, self.spans[last][1] - stop)
                needs.append((self._edges[first] + skipped, self._edges[last + 1] - left_over))
            else:
                needs.append((self._edges[touching.start],) * 2)
        return _along(x, self.axis, self.sizes, needs)

    def forward(self, xp: Namespace, place: Place, x: Array) -> Array:
        start, stop = place.output[self.axis]
        result = xp.zeros(place.shape, x.dtype)
        for i in self._spans_overlapping(start, stop):
            low, high = max(start, self.spans[i][0]), min(stop, self.spans[i][1])
            shift, target = self._edges[i] - self.spans[i][0], span_of(result, self.axis, (low, high), (start, stop))
            target += span_of(x, self.axis, (low + shift, high + shift), place.inputs[0][self.axis])
        return result

    def backward(self, grad: Node, out: Node, x: Node) -> tuple[Node]:
        return (apply(TakeSpans(self.axis, self.spans), grad),)
