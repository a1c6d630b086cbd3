"""Pushes the choice of a batch's rows down through the expressions of a loader's inputs, to the reads."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import even_sizes, single_chunk
from locograd._base.dtypes import INT64
from locograd._base.errors import ArgumentError
from locograd._data.assignment import BatchRequest
from locograd._data.grids.expression import shared_reader
from locograd._data.grids.readers import ReshapeReader, differ_in_numbering, grid_reader
from locograd._data.sources import JoinedReader, RowSource, block_edges, leaves_of, with_leaves
from locograd._graph import Node, Op, Spec, Window, apply, topological
from locograd._ops.indexing.gather import Take
from locograd._ops.layout import Rechunk, detach, rechunk_axis, with_layout
from locograd._ops.math.elementwise import add, call, multiply, where
from locograd._ops.movement.halos import SlidingWindows
from locograd._ops.movement.shape import Reshape, along_axis, move_axes, reshape
from locograd._ops.movement.slicing import Concatenate, Slice, slice_axis
from locograd._ops.sources import Iota, input_node, iota, literal, object_input
from locograd._ops.storage import Read, ReadOwnedRows, ReadRows
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.session import current_session
from locograd._tensor.evaluation import persist_nodes

_DRAWN_BYTES = 4 << 20  # of random bits in a chunk; drawing them takes several times as much


class _Rows(NamedTuple):
    """A use of `node`: row ``i`` of a loader's input needs its row ``offset + step * i``, if that is within `bounds`.

    Each of `windows`, a size and a stride, turns every row so far into that many.
    """

    node: Node
    bounds: tuple[int, int]
    offset: int = 0
    step: int = 1
    windows: tuple[tuple[int, int], ...] = ()

    def through(self, source: Node, start: int, step: int, size: int = 1) -> "_Rows":
        """The rows of `source`, if row ``j`` of `node` is made of `size` of them from ``start + step * j``."""
        ends = [start + step * row for row in (self.bounds[0], self.bounds[1] - 1)]
        bounds = (max(min(ends), 0), min(max(ends) + size, source.shape[0]))
        windows = (*((count, stride * step) for count, stride in self.windows), *[(size, 1)] * (size > 1))
        return _Rows(source, bounds, start + step * self.offset, step * self.step, windows)

    def taps(self) -> Array:
        """The rows that the loader's first row needs."""
        taps = np.array([self.offset])
        for size, stride in self.windows:
            taps = (taps[:, None] + stride * np.arange(size)).ravel()
        return taps


def _reader_of(node: Node) -> Any:
    """What reads `node`, if it is stored as it is."""
    if isinstance(node.op, Read):
        return node.inputs[0].payload
    if _joins_rows(node) and all(isinstance(x.op, Read) for x in node.inputs):
        return JoinedReader([_reader_of(part) for part in node.inputs])
    return grid_reader(node)


def _joins_rows(node: Node) -> bool:
    return isinstance(node.op, Concatenate) and node.op.axis == 0


def _is_layout_only(op: Op) -> bool:
    return op.alias or isinstance(op, Rechunk)


def _sources_of(rows: _Rows) -> list[_Rows | Node] | None:
    """For each input, its rows, or itself if all rows share it. None if rows cannot be computed alone."""
    node, op, signature = rows.node, rows.node.op, rows.node.form.signature
    is_at_hand = node.payload is not None or node.cached is not None
    if is_at_hand or op.reads_storage or not node.spec.size or _reader_of(node):
        return None
    if node.owner or op.random:  # a leaf needs its gradient; draws go by a row's place in the whole
        return None
    if isinstance(op, Slice) and op.axis == 0:
        return [rows.through(node.inputs[0], int(node.inputs[1].payload) if op.start is None else op.start, op.step)]
    if isinstance(op, SlidingWindows) and op.axis == 0:
        return [rows.through(node.inputs[0], 0, 1, op.size)]
    if isinstance(op, Reshape) and node.inputs[0].ndim and node.inputs[0].shape[0] % node.shape[0] == 0:
        size = node.inputs[0].shape[0] // node.shape[0]
        return [rows.through(node.inputs[0], 0, size, size)]
    if _joins_rows(node):
        starts = accumulate((part.shape[0] for part in node.inputs), initial=0)
        parts = (rows.through(part, -start, 1) for part, start in zip(node.inputs, starts, strict=False))
        return [part for part in parts if part.bounds[0] < part.bounds[1]]
    label = signature.output[0]
    if label is None or (0 in signature.chunks and not _is_layout_only(op)):
        return None
    sources: list[_Rows | Node] = []
    for source, axes in zip(node.inputs, signature.inputs, strict=True):
        if label not in [axis.label if isinstance(axis, Window) else axis for axis in axes]:
            sources.append(source)
        elif axes[0] == label and source.shape[0] == node.shape[0]:
            sources.append(rows._replace(node=source))
        else:
            return None
    return sources if any(isinstance(source, _Rows) for source in sources) else None


def same_rows(node: Node) -> list[Node]:
    """The inputs whose row ``i`` makes row ``i`` of `node`; none unless it works row by row, in any chunks."""
    rows = _Rows(node, (0, node.shape[0]))
    sources = [] if isinstance(node.op, Rechunk) else list(_row_sources(rows))
    is_aligned = all(item == rows._replace(node=item.node) and item.node.shape[0] == node.shape[0] for item in sources)
    return [item.node for item in sources] if is_aligned else []


def sliced_rows(node: Node) -> range | None:
    """The rows of its input that `node` is, if it is a slice that has yet to be taken."""
    if isinstance(node.op, Slice) and node.op.axis == 0:
        for rows in _row_sources(_Rows(node, (0, node.shape[0]))):
            return range(rows.offset, rows.offset + rows.step * node.shape[0], rows.step)
    return None


class RowPlan:
    """Records a loader's inputs for any choice of rows, so that only those rows are computed.

    `sources` are what it reads from storage. The chunks of the `order_sources` decide the shuffled order.
    """

    def __init__(self, inputs: Sequence[Node], *, holds_reshapes: bool = False) -> None:
        self._inputs = [_Rows(node, (0, node.shape[0])) for node in inputs]
        held = _held_in_own_chunks(self._inputs)
        needed = topological(self._inputs, lambda rows: () if rows in held else _row_sources(rows))
        self._sources = {rows: None if rows in held else _sources_of(rows) for rows in needed}
        if differ_in_numbering(rows.node for rows in needed):
            raise ArgumentError(
                "DataLoader pairs its inputs by position, but these come from lg.Patches that number their patches "
                "differently, as each follows the chunks of its own grid; extract all inputs with one of them"
            )
        self._prepared: dict[Node, Node] = {}
        self._version: Hashable = None  # of the stored arrays that it was prepared from
        leaves = [rows for rows, sources in self._sources.items() if sources is None and rows.node.spec.size]
        readers = {rows: reader for rows in leaves if (reader := _reader_of(rows.node))}
        readers = {rows: r for rows, r in readers.items() if not (holds_reshapes and isinstance(r, ReshapeReader))}
        self.streams_reshapes = any(isinstance(reader, ReshapeReader) for reader in readers.values())
        self.order_sources = self._order_sources(readers)
        self.sources: list[RowSource] = []
        self._stored: dict[_Rows, tuple[int, range | Array]] = {}  # its source, and which of that one's taps
        for group in _read_together(readers):
            taps = np.unique(np.concatenate([rows.taps() for rows in group]))
            for rows in group:
                self._stored[rows] = (len(self.sources), _compact(np.searchsorted(taps, rows.taps())))
            bounds = (min(rows.bounds[0] for rows in group), max(rows.bounds[1] for rows in group))
            self.sources.append(RowSource(readers[group[0]], group[0].step, _compact(taps), bounds))
        parts = (leaf for source in self.sources for leaf in leaves_of(source.reader))
        # What the expressions behind grids share, each with its reader once that is prepared.
        self._shared: dict[Node, Any] = {part: None for part in parts if isinstance(part, Node)}

    def _order_sources(self, readers: dict[_Rows, Any]) -> tuple[RowSource, ...]:
        """The first stored array; of a concatenation, that of each part."""
        found: dict[_Rows, list[_Rows]] = {}
        for rows, sources in self._sources.items():
            below = [found[source] for source in sources or () if isinstance(source, _Rows) and found[source]]
            below = below if _joins_rows(rows.node) else below[:1]
            found[rows] = [rows] if rows in readers else [leader for order_sources in below for leader in order_sources]
        first = next((found[rows] for rows in self._inputs if found[rows]), [])
        unbound = (with_leaves(readers[rows], lambda leaf: None if isinstance(leaf, Node) else leaf) for rows in first)
        return tuple(
            RowSource(r, rows.step, (rows.offset,), rows.bounds) for r, rows in zip(unbound, first, strict=True)
        )

    def prepare(self, budget: int, version: Hashable) -> None:
        """Compute, once for a `version` of the data, what batches share and what they cannot compute row by row."""
        kept = (node.payload for node in self._prepared.values() if isinstance(node.payload, DistributedArray))
        version = (version, current_session() if self._shared else None)
        if version == self._version and all(array.stands_for_its_graph() for array in kept):
            return
        wanted = {}
        for rows, sources in self._sources.items():
            node = rows.node
            if sources is None and rows not in self._stored and not isinstance(node.op, Iota):
                wanted[node] = _as_held(node, budget)
            wanted |= {source: source for source in sources or () if isinstance(source, Node)}
        lazy = [node for node, value in wanted.items() if value.payload is None and not value.tracked]
        self._prepared = wanted | dict(zip(lazy, persist_nodes([wanted[node] for node in lazy]), strict=True))
        self._shared = {node: shared_reader(node) for node in self._shared}
        self._version = version

    def prepared(self, reader: Any) -> Any:
        """One of the readers of `sources`, ready to read."""
        return with_leaves(reader, lambda leaf: self._shared[leaf] if isinstance(leaf, Node) else leaf)

    def batch(self, indices: Array, shares: tuple[int, ...], requests: Sequence[BatchRequest]) -> list[Node]:
        """The inputs at the rows `indices`, in chunks of `shares`. There is one request for each of `sources`."""
        built: dict[_Rows, Node] = {}
        read = [_read(request) for request in requests]
        for rows, sources in self._sources.items():
            node, op = rows.node, rows.node.op
            if rows in self._stored:
                number, taps = self._stored[rows]
                built[rows] = _select_taps(read[number], len(indices), taps)
                continue
            if sources is None:
                chosen = _positions(rows, indices, shares)
                built[rows] = chosen if isinstance(op, Iota) else apply(Take(0), self._prepared[node], chosen)
                continue
            inputs = [built[item] if isinstance(item, _Rows) else self._prepared[item] for item in sources]
            shape = (len(indices) * prod(size for size, _ in rows.windows), *node.shape[1:])
            if _is_layout_only(op) or (isinstance(op, Slice) and op.axis == 0):
                value = inputs[0]
            elif isinstance(op, SlidingWindows) and op.axis == 0:
                value = move_axes(reshape(inputs[0], (shape[0], op.size, *shape[1:-1])), [1], [node.ndim - 1])
            elif _joins_rows(node):
                value, positions = inputs[0], along_axis(_positions(rows, indices, shares), 0, node.ndim)
                for part, values in list(zip(_row_sources(rows), inputs, strict=True))[1:]:
                    value = where(call("less", positions, rows.offset - part.offset), value, values)
            else:
                value = apply(op.resized(shape), *inputs)
                value.tracked &= node.tracked
                value.origin = node.origin
            built[rows] = value if node.tracked else detach(value)
        return [built[rows] for rows in self._inputs]


def _as_held(node: Node, budget: int) -> Node:
    if node.spec.nbytes <= budget:
        # A table in one chunk is given to every locale, which then takes its rows without an exchange.
        return with_layout(node, single_chunk(node.shape), None)
    if node.op.random:  # recorded as one chunk, whatever it is combined with
        return rechunk_axis(node, 0, even_sizes(node.shape[0], -(-node.spec.nbytes // _DRAWN_BYTES)))
    return node


def _held_in_own_chunks(inputs: Sequence[_Rows]) -> set[_Rows]:
    """The random and constant tensors that were made in chunks, and so are held as they are.

    What they are made from is recorded as one chunk. Held instead, it would be computed whole on one locale.
    """
    held: set[_Rows] = set()
    made_from: dict[_Rows, set[Node] | None] = {}  # what would be held; None if it needs anything else
    for rows in topological(inputs, _row_sources):
        node, below = rows.node, [made_from[source] for source in _row_sources(rows)]
        if not below:
            is_lazy = not (node.is_known or node.tracked or _reader_of(node) or isinstance(node.op, Iota))
            made_from[rows] = {node} if is_lazy and not node.spec.is_chunked else None
        elif not all(below):
            made_from[rows] = None
        else:
            leaves = made_from[rows] = {leaf for each in below for leaf in each or ()}
            is_no_larger = node.spec.nbytes <= sum(leaf.spec.nbytes for leaf in leaves)
            if isinstance(node.op, Rechunk) and node.spec.is_chunked and is_no_larger and not node.tracked:
                held.add(rows)
                made_from[rows] = None
    return held


def _read_together(readers: dict[_Rows, Any]) -> Iterator[list[_Rows]]:
    """Groups of uses of one array that lie within a chunk of each other, and so are read together."""
    alike = defaultdict(list)
    for rows in readers:
        taps = rows.taps()
        alike[rows.node, rows.step].append((taps.min(), taps.max(), rows))
    for uses in alike.values():
        uses.sort(key=lambda use: use[0])
        height = np.diff(block_edges(readers[uses[0][2]])).max()
        reached = list(accumulate((use[1] for use in uses), max))
        gaps = [i for i in range(1, len(uses)) if uses[i][0] - reached[i - 1] > height]
        for start, stop in pairwise([0, *gaps, len(uses)]):
            yield [use[2] for use in uses[start:stop]]


def _compact(numbers: Array) -> Any:
    return range(int(numbers[0]), int(numbers[-1]) + 1) if (np.diff(numbers) == 1).all() else numbers


def _read(request: BatchRequest) -> Node:
    """All taps of each row, along the first axis."""
    source, parts = request.assigned.source, len(request.assigned.locales)
    shares = tuple(share * len(source.taps) for share in request.shares)
    shape, dtype = (sum(shares), *source.reader.shape[1:]), source.reader.dtype
    if request.is_direct:
        return apply(ReadRows(Spec.of(shape, dtype, (shares, *single_chunk(shape[1:])))), object_input(request))
    readers = input_node(np.arange(parts), Spec.of((parts,), INT64, ((1,) * parts,)))
    return rechunk_axis(apply(ReadOwnedRows(Spec.of(shape, dtype)), object_input(request), readers), 0, shares)


def _select_taps(read: Node, count: int, taps: range | Array) -> Node:
    if isinstance(taps, range) and count * len(taps) == read.shape[0]:
        return read
    by_row = reshape(read, (count, read.shape[0] // count, *read.shape[1:]))
    chosen = slice_axis(by_row, 1, taps) if isinstance(taps, range) else apply(Take(1), by_row, literal(taps, INT64))
    return reshape(chosen, (count * len(taps), *read.shape[1:]))


def _positions(rows: _Rows, indices: Array, shares: tuple[int, ...]) -> Node:
    """The rows of `rows.node` that a batch needs. Windows are spelled out on the locales."""
    positions = input_node(rows.offset + rows.step * indices, Spec.of(indices.shape, INT64, (shares,)))
    for size, stride in rows.windows:
        spread = add(along_axis(positions, 0, 2), multiply(iota(size), stride))
        positions = reshape(spread, (spread.spec.size,))
    return positions


def _row_sources(rows: _Rows) -> Iterator[_Rows]:
    return (source for source in _sources_of(rows) or () if isinstance(source, _Rows))
