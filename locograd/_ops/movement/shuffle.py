"""The all-to-all primitive. `send` splits chunks into fragments, which wait on disk until `receive` fetches them.

Only the planner records these ops, after differentiation, in place of an op on more data than fits in memory.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.chunks import Edges, Region, chunk_count
from locograd._base.dtypes import INT64
from locograd._graph import Axis, Node, Op, Place, Signature, Spec, apply
from locograd._ops.layout import with_layout
from locograd._ops.sources import iota

Columns: TypeAlias = tuple[Array, ...]  # host arrays with equally many rows
Batch: TypeAlias = tuple[Array, Columns]  # the number of rows for each target, or from each source, and those rows


class Fragments(NamedTuple):
    """A run of fragments for one target. The arrays may be read-only and misaligned."""

    sources: list[int]
    rows: list[int]
    columns: Columns


class Shuffles(Protocol):
    """The runtime's handle on the fragments of one computation."""

    def write(self, shuffle: int, source: int, batches: Iterable[Batch], reread: bool) -> None: ...

    def read(self, shuffle: int, target: int, rows: int) -> Iterator[Fragments]:
        """In the order of the sources. If there are no rows, one empty fragment gives the dtypes."""


class Chunk(NamedTuple):
    number: int  # in C order; empty chunks do not count
    region: Region


class Shuffle(NamedTuple):
    """Names a `Send` within a plan."""

    number: int
    sources: int


@dataclass(frozen=True)
class Inbox:
    """What was sent to one target. However it is read, it comes in the order of the sources, and of their batches."""

    shuffles: Shuffles
    shuffle: Shuffle
    target: int
    rows: int

    def runs(self) -> Iterator[Fragments]:
        """Few are in memory at a time."""
        return self.shuffles.read(self.shuffle.number, self.target, self.rows)

    def fragments(self) -> Iterator[tuple[int, Columns]]:
        """Each with the number of its source."""
        for sources, rows, columns in self.runs():
            for source, (start, stop) in zip(sources, pairwise(accumulate(rows, initial=0)), strict=True):
                yield source, tuple([column[start:stop] for column in columns])

    def read(self) -> Batch:
        counts, start = np.zeros(self.shuffle.sources, INT64), 0
        joined: Columns = ()
        for sources, rows, columns in self.runs():
            joined = joined or tuple(HOST.empty((self.rows, *column.shape[1:]), column.dtype) for column in columns)
            for whole, column in zip(joined, columns, strict=True):
                whole[start : start + len(column)] = column
            np.add.at(counts, sources, rows)
            start += len(columns[0])
        return counts, joined

    def batches(self, rows: int) -> Iterator[Batch]:
        """Like `read`, in runs of fragments that have at most `rows` rows together, unless one alone has more."""
        counts, waiting, total = np.zeros(self.shuffle.sources, INT64), list[Columns](), 0
        for sources, sizes, columns in self.runs():
            edges, first = list(accumulate(sizes, initial=0)), 0
            while first < len(sizes):
                if waiting and total + sizes[first] > rows:
                    joined, waiting = tuple(map(np.concatenate, zip(*waiting, strict=True))), []
                    yield counts, joined
                    counts, total = np.zeros_like(counts), 0
                stop = max(bisect_right(edges, edges[first] + rows - total) - 1, first + 1)
                waiting.append(tuple(column[edges[first] : edges[stop]] for column in columns))
                np.add.at(counts, sources[first:stop], sizes[first:stop])
                total, first = total + edges[stop] - edges[first], stop
        if waiting:
            yield counts, tuple(map(np.concatenate, zip(*waiting, strict=True)))


@dataclass(frozen=True, kw_only=True)
class ShuffleOp(Op):
    """Its first inputs are the `Send`s that it reads. The planner names those, and appends the `Shuffles`."""

    inboxes: int
    reads: tuple[Shuffle, ...] = ()
    positional = copies = waits = True

    @property
    def array_inputs(self) -> int:  # type: ignore[override]
        return 0

    def bound(self, number: int, reads: tuple[Shuffle, ...]) -> Self:
        return replace(self, reads=reads)

    def _operands(self, xp: Namespace, target: int, inputs: Sequence[Any]) -> list[Any]:
        arrays = xp.fetch(dict(enumerate(inputs[:-1])))
        operands = [arrays[i] for i in range(len(arrays))]
        for i, shuffle in enumerate(self.reads):
            operands[i] = Inbox(inputs[-1], shuffle, target, int(operands[i][target]))
        return operands

    def _labels(self, leader: Spec, chunked: int, inputs: Sequence[Spec]) -> tuple[tuple[Axis, ...], ...]:
        split = [axis for axis in range(leader.ndim) if leader.splits(axis)]
        return tuple(
            tuple(axis if axis in split and 0 <= i - self.inboxes < chunked else None for axis in range(spec.ndim))
            for i, spec in enumerate(inputs)
        )


@dataclass(frozen=True)
class Send(ShuffleOp):
    """Stores each chunk's fragments, and counts the rows for each target. That sum is what readers wait for."""

    split: Callable[..., Iterable[Batch]]
    targets: int
    leader: Spec
    chunked: int
    reread: bool = False  # whether each fragment is read many times
    number: int = -1
    writes_storage = True
    name = "send_fragments"

    def bound(self, number: int, reads: tuple[Shuffle, ...]) -> Self:
        return replace(self, number=number, reads=reads)

    @property
    def shuffle(self) -> Shuffle:
        return Shuffle(self.number, chunk_count(self.leader.edges))

    def signature(self, *inputs: Spec) -> Signature:
        labels = self._labels(self.leader, self.chunked, inputs)
        return Signature(labels, (None,), (self.targets,), INT64, "add", locales=())

    def forward(self, xp: Namespace, place: Place, *inputs: Any) -> Array:
        chunk, totals = chunk_at(self.leader.edges, place.inputs[self.inboxes]), np.zeros(self.targets, INT64)

        def counted() -> Iterator[Batch]:
            for counts, columns in self.split(chunk, *self._operands(xp, chunk.number, inputs)):
                np.add(totals, counts, out=totals)
                yield counts, columns

        inputs[-1].write(self.number, chunk.number, counted(), self.reread)
        return xp.asarray(totals)


@dataclass(frozen=True)
class Receive(ShuffleOp):
    """Makes each chunk from the fragments that were sent to it."""

    join: Callable[..., Array]
    spec: Spec
    chunked: int
    name = "receive_fragments"

    @property
    def reads_storage(self) -> bool:  # type: ignore[override]
        """Then what follows it can be tiled. Its chunked inputs could not be."""
        return not self.chunked

    @property
    def fixed_chunks(self) -> bool:  # type: ignore[override]
        return bool(self.chunked)

    def signature(self, *inputs: Spec) -> Signature:
        return Signature.for_spec(self.spec, *self._labels(self.spec, self.chunked, inputs))

    def forward(self, xp: Namespace, place: Place, *inputs: Any) -> Array:
        chunk = chunk_at(self.spec.edges, place.output)
        return xp.asarray(self.join(chunk, *self._operands(xp, chunk.number, inputs)))


def send(
    split: Callable[..., Iterable[Batch]],
    targets: int,
    chunked: Sequence[Node],
    whole: Sequence[Node] = (),
    inboxes: Sequence[Node] = (),
    *,
    reread: bool = False,
) -> Node:
    """Stores the batches that ``split(chunk, *inboxes, *chunks, *whole)`` yields for each chunk of ``chunked[0]``.

    A batch's rows are in the order of their targets. The result is the number of rows that each target is sent.
    Chunk number ``i`` is given the `Inbox` of target ``i`` of each of `inboxes`, which are results of this function.
    """
    leader = chunked[0].spec
    op = Send(split, targets, leader, len(chunked), reread, inboxes=len(inboxes))
    return apply(op, *inboxes, *(_chunked_like(x, leader) for x in chunked), *whole)


def receive(
    join: Callable[..., Array],
    spec: Spec,
    inboxes: Sequence[Node],
    chunked: Sequence[Node] = (),
    whole: Sequence[Node] = (),
) -> Node:
    """A value of `spec`, each chunk of which is ``join(chunk, *inboxes, *chunks, *whole)``."""
    op = Receive(join, spec, len(chunked), inboxes=len(inboxes))
    return apply(op, *inboxes, *(_chunked_like(x, spec) for x in chunked), *whole)


def _chunked_like(x: Node, leader: Spec) -> Node:
    chunks = (
        leader.chunks[axis] if axis < leader.ndim and leader.splits(axis) else (n,) for axis, n in enumerate(x.shape)
    )
    return x if x.spec is leader else with_layout(x, tuple(chunks), x.spec.locales)


def numbered(count: int) -> Node:
    """``arange(count)`` in chunks of one, for a `send` that has only inboxes to work on."""
    return with_layout(iota(count), ((1,) * count,), None)


def is_large(spec: Spec, budget: int) -> bool:
    """Whether a locale should not hold all of it."""
    return spec.nbytes > budget // 4


def chunk_at(edges: Sequence[Edges], region: Region) -> Chunk:
    number = 0
    for axis, (start, _) in zip(edges, region, strict=True):
        number = number * (len(axis) - 1) + bisect_right(axis, start) - 1
    return Chunk(number, region)
