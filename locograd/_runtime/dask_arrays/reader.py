"""Reads regions of a Dask array, by running the tasks behind them wherever they are wanted.

What those tasks share (persisted chunks, large literals, a reduction that many chunks use) is staged:
Dask computes it once, beforehand, and workers fetch it from each other. So no task ever waits for
another, and a reader travels as a few keys whatever the size of the graph.
"""

import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import cloudpickle
import dask.local
import dask.threaded
import numpy as np
from dask.task_spec import DataNode, GraphNode
from distributed import Client, futures_of

from locograd._backends.namespace import Array
from locograd._base.chunks import (
    ChunkIndex,
    Chunks,
    Region,
    Shape,
    chunks_touching,
    edges_of,
    overlap,
    region_of,
    region_shape,
    region_slices,
)
from locograd._base.dtypes import DType
from locograd._base.errors import FormatError, LocaleLostError
from locograd._graph import topological
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.common import scratch
from locograd._runtime.dask import adapter, graphs
from locograd._runtime.dask.scheduler_watch import POLL_SECONDS

Graph = Mapping[Any, GraphNode]

_MOST_REPEATS = 9  # a chunk and its neighbours in two dimensions: halos are recomputed rather than held
_LARGEST_LITERAL = 4 << 10  # bytes of an array that stay in the graph


class Blocks(NamedTuple):
    """The name, chunks and dtype of a Dask array: enough to find the keys of a region."""

    name: str
    chunks: Chunks
    dtype: DType

    @property
    def label(self) -> str:
        return f"the Dask array {self.name}"

    def key(self, index: ChunkIndex) -> tuple[Any, ...]:
        """A chunk index leaves out empty chunks, and Dask's keys count them."""
        return (self.name, *(int(np.flatnonzero(sizes)[i]) for sizes, i in zip(self.chunks, index, strict=True)))

    def check(self, block: Any, shape: Shape) -> Array:
        if np.shape(block) != shape:
            raise FormatError(
                f"a chunk of the Dask array {self.name} has shape {np.shape(block)}, but its chunks say {shape}"
            )
        if np.ma.is_masked(block) and self.dtype.kind not in "fc":
            raise FormatError(
                "a Dask array of integers has masked values; convert it to floats, or use dask.array.ma.filled"
            )
        return np.ma.filled(block, np.nan) if np.ma.is_masked(block) else np.asarray(block)

    def read(self, region: Region, graph: Graph, staged: Callable[[list[Any]], Mapping[Any, Any]]) -> Array:
        edges = [edges_of(sizes) for sizes in self.chunks]
        result = np.empty(region_shape(region), self.dtype)
        for index in chunks_touching(edges, region):
            key, held = self.key(index), region_of(edges, index)
            tasks, outside = _subgraph([key], graph)
            values = staged(outside)
            tasks |= {name: DataNode(name, value) for name, value in values.items()}
            block = values[key] if key in values else dask.local.get_sync(tasks, key)
            shared = overlap(held, region)
            result[region_slices(shared, region)] = self.check(block, region_shape(held))[region_slices(shared, held)]
        return result


class DaskReader:
    """Reads a Dask array on the client. Pickling it, as a cluster does, stages it and gives a `_StagedReader`."""

    def __init__(self, array: Any, dtype: DType, stages: bool = True) -> None:
        self.array, self.shape, self.dtype, self._stages = array, array.shape, dtype, stages
        self.blocks = Blocks(array.name, array.chunks, dtype)
        self.label = self.blocks.label
        self.stored_chunks = tuple(max(1, *sizes) for sizes in array.chunks)
        self._lease, self._lock = scratch.Lease(), threading.RLock()
        self._values: dict[Any, Any] | None = None
        self._client: Client | None = None
        self._futures: dict[Any, Any] = {}

    @property
    def staged_bytes(self) -> int:
        """A guess at the data that it keeps alive on its cluster."""
        return int(self.array.nbytes) if len(self._futures) > 1 else 0

    @cached_property
    def _graphs(self) -> tuple[Graph, Graph, list[Any]]:
        """The whole graph, the part that readers run, and the keys that this part needs staged."""
        outputs = [(self.array.name, *index) for index in np.ndindex(self.array.numblocks)]
        graph, _ = _subgraph(outputs, graphs.tasks_of(self.array))
        shared = _keys_to_stage(graph, outputs)
        return graph, *_subgraph(outputs, {key: task for key, task in graph.items() if key not in shared})

    def read(self, region: Region) -> Array:
        with self._lock:
            graph, own, staged = self._graphs
            if self._values is None:
                if futures_of(self.array):
                    raise LocaleLostError(
                        "this Dask array is persisted on a cluster whose client is closed or not current"
                    )
                self._values = dict(zip(staged, dask.threaded.get(graph, staged), strict=True))
            values = self._values
        return self.blocks.read(region, own, lambda keys: {key: values[key] for key in keys})

    def for_workers(self) -> "DaskReader | _StagedReader":
        """An equal reader whose pickling asks nothing of a cluster."""
        session = current_session()
        if session is None:
            return DaskReader(self.array, self.dtype, stages=False)
        with self._lock:
            client = session.client
            if client is not self._client or any(future.status != "finished" for future in self._futures.values()):
                self._client, self._futures = client, self._stage(session)
            graph_key = self._futures[None].key
        return _StagedReader(self.blocks, graph_key, self._lease, self.shape, self.dtype, self.stored_chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        reader = self.for_workers() if self._stages else self
        if isinstance(reader, DaskReader):
            return DaskReader, (self.array, self.dtype, False)
        return _StagedReader, tuple(vars(reader).values())

    def _stage(self, session: Session) -> dict[Any, Any]:
        """A future for each staged key, and under None one for the tasks that readers run."""
        client, (graph, own, staged) = session.client, self._graphs
        scatter = partial(session.watched, (), client.scatter)
        persisted = {future.key: future for future in futures_of(self.array)}
        if any(future.status == "cancelled" or future.client.status != "running" for future in persisted.values()):
            raise LocaleLostError("this Dask array was persisted on a cluster that has closed or lost it; rebuild it")
        futures = {key: persisted[key] for key in staged if key in persisted}
        if literals := [key for key in staged if isinstance(graph.get(key), DataNode)]:
            futures.update(zip(literals, scatter([graph[key]({}) for key in literals], hash=False), strict=True))
        if wanted := [key for key in staged if key not in futures]:
            futures.update(zip(wanted, client.get(_subgraph(wanted, graph)[0], wanted, sync=False), strict=True))
        while not all(future.done() for future in futures.values()):
            session.scheduler.call(adapter.pause_for, list(futures.values()), POLL_SECONDS)
            session.check_workers(())  # which gives up those that are frozen, so that Dask goes on without them
        for future in futures.values():
            if future.status != "finished":
                future.result()
        blob = cloudpickle.dumps((own, {key: future.key for key, future in futures.items()}))
        name = f"graph-{uuid.uuid4().hex}"
        return futures | {None: scatter({name: blob})[name]}


@dataclass(frozen=True)
class _StagedReader:
    """Reads a Dask array on a worker. `graph_key` names the pickled tasks, which it fetches once."""

    blocks: Blocks
    graph_key: str
    lease: scratch.Lease
    shape: Shape
    dtype: DType
    stored_chunks: Shape

    @property
    def label(self) -> str:
        return self.blocks.label

    def read(self, region: Region) -> Array:
        cache = scratch.cache_for(self.lease.name)
        if self.graph_key not in cache:
            cache[self.graph_key] = cloudpickle.loads(graphs.fetch([self.graph_key])[0])
        graph, names = cache[self.graph_key]
        return self.blocks.read(
            region, graph, lambda keys: dict(zip(keys, graphs.fetch([names[key] for key in keys]), strict=True))
        )


def _topological_keys(keys: Iterable[Any], graph: Graph) -> list[Any]:
    return topological(keys, lambda key: graph[key].dependencies if key in graph else ())


def _subgraph(keys: Iterable[Any], graph: Graph) -> tuple[dict[Any, GraphNode], list[Any]]:
    """The tasks that `keys` need, and the keys that they need and `graph` lacks."""
    order = _topological_keys(keys, graph)
    return {key: graph[key] for key in order if key in graph}, [key for key in order if key not in graph]


def _keys_to_stage(graph: Graph, outputs: Collection[Any]) -> set[Any]:
    """The keys that are better held than made again for each chunk that needs them."""
    order = [key for key in _topological_keys(outputs, graph) if key in graph]
    breadth: dict[Any, int] = {}  # how many chunks of one array go into it
    for key in order:
        by_array: Counter[Any] = Counter()
        for source in graph[key].dependencies:
            by_array[source[0] if isinstance(source, tuple) else source] += breadth.get(source, 1)
        breadth[key] = min(max(by_array.values(), default=1), _MOST_REPEATS)

    shared = set()
    users: dict[Any, set[Any]] = defaultdict(set, {key: {key} for key in outputs})
    for key in reversed(order):
        task, needing = graph[key], users.pop(key, set())
        if not needing:  # only shared keys need it
            continue
        is_repeated = len(needing) > 1 and len(needing) * breadth[key] > _MOST_REPEATS
        if isinstance(task, DataNode):
            if isinstance(value := task({}), np.ndarray) and value.nbytes > _LARGEST_LITERAL:
                shared.add(key)
        elif is_repeated or graphs.needs_the_scheduler(task):
            shared.add(key)
        else:
            for source in task.dependencies:
                users[source] |= needing
    return shared
