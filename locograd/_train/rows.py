"""Rewrites an expression over whole arrays into one over a batch's rows, so that only those are computed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from locograd._backend import Array
from locograd._chunks import Edges, uncut
from locograd._dtypes import INT64
from locograd._evaluation import persisted
from locograd._graph import Node, Spec, Window, apply, topological
from locograd._io.rows import CachedRows
from locograd._ops.gather import Take
from locograd._ops.layout import Alias, Rechunk, detached, laid_out
from locograd._ops.slicing import Slice
from locograd._ops.sources import given, opaque
from locograd._ops.storage import Read, ReadRows
from locograd._runtime.holding import Holding
from locograd._runtime.scratch import Lease


class _Rows(NamedTuple):
    """Row ``i`` of a loader's input is row ``offset + step * i`` of `node`."""

    node: Node
    offset: int = 0
    step: int = 1


def _sources_of(rows: _Rows) -> list[_Rows | Node] | None:
    """For each input, its rows, or itself if all rows share it. None if rows cannot be computed alone."""
    node, op, signature = rows.node, rows.node.op, rows.node.form.signature
    if node.payload is not None or node.cached is not None or op.loads:
        return None
    if isinstance(op, Slice) and op.axis == 0:
        start = int(node.inputs[1].payload) if op.start is None else op.start
        return [_Rows(node.inputs[0], start + op.step * rows.offset, op.step * rows.step)]
    label = signature.output[0]
    if label is None or (0 in signature.chunks and not isinstance(op, Alias | Rechunk)):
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


class RowPlan:
    def __init__(self, inputs: Sequence[Node]) -> None:
        self._inputs = [_Rows(node) for node in inputs]
        self._steps: dict[_Rows, list[_Rows | Node] | None] = {}
        for rows in topological(self._inputs, _row_sources):
            self._steps[rows] = _sources_of(rows)
        self._prepared: dict[Node, Node] = {}

    def stored_edges(self) -> Edges:
        """Where the first input's rows pass from one stored chunk to the next. Memory is one chunk."""
        count = self._inputs[0].node.shape[0]
        for node, offset, step in topological(self._inputs[:1], _row_sources):
            if isinstance(node.op, Read):
                height = node.inputs[0].payload.stored_chunks[0]
                edges = {Window(0, step, offset).edge(edge) for edge in range(height, node.shape[0], height)}
                return (0, *sorted(edge for edge in edges if 0 < edge < count), count)
        return (0, count)

    def open_bytes(self, rows: int) -> int:
        """What a lane holds of all stored arrays, at least, while it draws from a stretch of `rows`."""
        total = 0
        for node, _, step in self._steps:
            if isinstance(node.op, Read):
                held = max(rows * abs(step), node.inputs[0].payload.stored_chunks[0])
                total += node.spec.nbytes * min(held, node.shape[0]) // node.shape[0]
        return total

    def prepare(self, room: int) -> None:
        """Compute, once, what batches share and what they cannot compute row by row."""
        if self._prepared and all(_is_alive(node) for node in self._prepared.values()):
            return
        wanted = {}
        for rows, sources in self._steps.items():
            node = rows.node
            if sources is None and not isinstance(node.op, Read):
                # A table in one chunk is given to every locale, which then takes its rows without an exchange.
                wanted[node] = laid_out(node, uncut(node.shape), None) if node.spec.nbytes <= room else node
            for shared in sources or ():
                if isinstance(shared, Node):
                    wanted[shared] = shared
        lazy = [node for node, value in wanted.items() if value.payload is None and not value.tracked]
        self._prepared = wanted | dict(zip(lazy, persisted([wanted[node] for node in lazy]), strict=True))

    def batch(self, indices: Array, still_open: Array, shares: tuple[int, ...], lease: Lease) -> list[Node]:
        built: dict[_Rows, Node] = {}
        index_spec = Spec.of(indices.shape, INT64, (shares,))
        for number, (rows, sources) in enumerate(self._steps.items()):
            node, offset, step = rows
            op, shape = node.op, (len(indices), *node.shape[1:])
            if sources is None:
                chosen = given(offset + step * indices, index_spec)
                if isinstance(op, Read):
                    ends = offset + step * still_open
                    reader = CachedRows(node.inputs[0].payload, lease, number, ends if step > 0 else ends[:, ::-1])
                    spec = Spec.of(shape, node.dtype, (shares, *uncut(shape[1:])))
                    built[rows] = apply(ReadRows(spec), opaque(reader), chosen)
                else:
                    built[rows] = apply(Take(0), self._prepared[node], chosen)
                continue
            inputs = [built[item] if isinstance(item, _Rows) else self._prepared[item] for item in sources]
            if isinstance(op, Alias | Rechunk) or (isinstance(op, Slice) and op.axis == 0):
                built[rows] = inputs[0] if node.tracked or not inputs[0].tracked else detached(inputs[0])
            else:
                built[rows] = apply(op.resized(shape), *inputs)
                built[rows].tracked &= node.tracked
                built[rows].origin = node.origin
        return [built[rows] for rows in self._inputs]


def _row_sources(rows: _Rows) -> Iterator[_Rows]:
    return (source for source in _sources_of(rows) or () if isinstance(source, _Rows))


def _is_alive(node: Node) -> bool:
    return not isinstance(node.payload, Holding) or node.payload.is_alive()
