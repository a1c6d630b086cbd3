"""Wraps Dask's private API for other people's graphs and their results, which reading a Dask array needs."""

from collections.abc import Sequence
from typing import Any

from dask._task_spec import convert_legacy_graph
from dask.task_spec import GraphNode
from distributed import Worker, futures_of, get_worker
from distributed.utils_comm import gather_from_workers

from locograd._base.errors import LocaleLostError
from locograd._runtime.dask import adapter


def tasks_of(collection: Any) -> dict[Any, GraphNode]:
    """Its graph, in which each task names its dependencies. Keys that futures stand for are left out."""
    graph = dict(collection.__dask_graph__())
    tasks: dict[Any, GraphNode] = convert_legacy_graph(graph)
    for future in futures_of(collection):
        tasks.pop(future.key, None)
    return tasks


def needs_the_scheduler(task: GraphNode) -> bool:
    """Whether it takes a result out of a peer-to-peer shuffle, which only the worker that Dask picks can do."""
    return any(isinstance(key, str) and key.startswith("shuffle-barrier-") for key in task.dependencies)


def fetch(keys: Sequence[Any]) -> list[Any]:
    """On a worker: results that the cluster already holds. It never waits for a task, and keeps no copy."""
    if not keys:
        return []
    try:
        worker = get_worker()
    except ValueError:  # a thread of the resident runner
        worker = next(worker for worker in Worker._instances if worker.status.name in ("running", "paused"))
    values = adapter.start_on_loop(worker, _gather(worker, keys)).result()
    if missing := [key for key in keys if key not in values]:
        raise LocaleLostError(f"the chunk {missing[0]} of a Dask array is no longer on this cluster; rebuild the array")
    return [values[key] for key in keys]


async def _gather(worker: Worker, keys: Sequence[Any]) -> dict[Any, Any]:
    values = {key: worker.data[key] for key in keys if key in worker.data}
    for _ in range(3):  # Dask may move a result between the question and the fetch
        if missing := [key for key in keys if key not in values]:
            holders = await worker.scheduler.who_has(keys=missing)
            values.update((await gather_from_workers(holders, worker.rpc, who=worker.address))[0])
    return values
