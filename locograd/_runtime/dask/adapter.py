"""Wraps Dask's private API on clients and workers. That of the scheduler is used in `scheduler_plugin`."""

import asyncio
import contextlib
import pickle
import signal
import threading
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future as Promise
from typing import Any, TypeVar, cast

import cloudpickle
import psutil
from distributed import Client, Future, Scheduler, Worker, get_worker, threadpoolexecutor
from distributed.core import rpc
from distributed.spill import SpillBuffer
from distributed.system import MEMORY_LIMIT
from tornado.ioloop import PeriodicCallback

from locograd._runtime.dask import frontier, private_api, scheduler_plugin
from locograd._runtime.dask.scheduler_watch import SchedulerWatch

cloudpickle.register_pickle_by_value(frontier)
cloudpickle.register_pickle_by_value(private_api)
cloudpickle.register_pickle_by_value(scheduler_plugin)

_Made = TypeVar("_Made")
_NAME = "locograd"
_CONNECT_SECONDS = 3  # Dask would try a dead peer for 30
_EARLY_SECONDS = 2  # a process's time of creation is known only to a second


# On the client


def get_or_attach(client: Client, make: Callable[[Client], _Made]) -> _Made:
    """The object that `make` made for this client, at the first call."""
    if _NAME not in getattr(client, "extensions", ()):
        private_api.refuse_if_any(private_api.missing_from(client, private_api.CLIENT), "its client")
        private_api.refuse_if_any(private_api.missing_from(Future(_NAME), private_api.FUTURE), "a future")
        if not client.asynchronous:  # which is refused anyway
            check = (private_api.missing_from_scheduler, private_api.SCHEDULER)
            missing = SchedulerWatch(client).call(client.run_on_scheduler, *check)
            private_api.refuse_if_any(missing, "its scheduler")
        client.extensions[_NAME] = make(client)
    return cast(_Made, client.extensions[_NAME])


def occupies_thread_of(client: Client) -> bool:
    """Whether this is a task on the client's own cluster that has not seceded. Work sent there might wait for it."""
    if not getattr(threadpoolexecutor.thread_state, "proceed", False):
        return False
    try:
        worker = get_worker()
    except ValueError:
        return False
    is_in_pool = getattr(threadpoolexecutor.thread_state, "executor", None) is worker.executor  # an actor's is not
    return is_in_pool and worker.scheduler.address == getattr(client.scheduler, "address", None)


def start_on_loop(owner: Client | Worker, coroutine: Coroutine[Any, Any, Any]) -> "Promise[Any]":
    return asyncio.run_coroutine_threadsafe(coroutine, owner.loop.asyncio_loop)  # type: ignore[union-attr]


def install_plugin(scheduler: SchedulerWatch, version: str) -> str:
    """Gives the scheduler locograd's plugin, unless it has one. Returns the version of the one that it then has."""
    scheduler.call(scheduler.client.register_plugin, scheduler_plugin.LocogradPlugin(version))
    return str(scheduler.call(scheduler_rpc(scheduler.client).locograd_version))


def mark_busy(client: Client) -> None:
    """Tells a scheduler in this process of a step that bypasses it, lest it take the cluster for idle."""
    if isinstance(scheduler := getattr(client.cluster, "scheduler", None), Scheduler):
        scheduler.idle_since = None


def scheduler_rpc(client: Client) -> Any:
    """Its attributes are the scheduler's handlers, as coroutine functions."""
    return client.scheduler


async def pause_for(futures: Sequence["Future[Any]"], seconds: float) -> None:
    """Waits up to `seconds`. The timeout error of `distributed.wait` would keep the futures in a reference cycle."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for future in futures:
                await future._state.wait()  # type: ignore[union-attr]


def call_every(client: Client, seconds: float, callback: Callable[[], Any]) -> None:
    """Call `callback` on the client's event loop until the client closes."""
    periodic = client._periodic_callbacks[_NAME] = PeriodicCallback(callback, seconds * 1000)
    client.loop.add_callback(periodic.start)  # type: ignore[union-attr]


def republish(
    scheduler: SchedulerWatch, futures: Sequence["Future[Any]"], run: Callable[..., Any]
) -> list["Future[Any]"]:
    """The same data under new keys that depend on nothing, as if scattered, so Dask forgets its tasks."""
    client = scheduler.client
    holders = scheduler.call(client.who_has, futures)
    if not all(holders.get(future.key) for future in futures):
        raise OSError("a result has no worker")
    moves = [(future.key, f"kept-{uuid.uuid4().hex}", holders[future.key][0]) for future in futures]
    sizes = run({address for _, _, address in moves}, _store_under_new_keys, moves)
    scheduler.call(
        scheduler_rpc(client).update_data,
        who_has={new: [address] for _, new, address in moves},
        nbytes={new: sizes[address][new] for _, new, address in moves},
        client=client.id,
    )
    fresh: list[Future[Any]] = [Future(new, client) for _, new, _ in moves]
    for future in fresh:
        future._state.finish(type=dict)  # type: ignore[union-attr]
    return fresh


def _store_under_new_keys(moves: Sequence[tuple[Any, str, str]], dask_worker: Worker) -> dict[str, int]:
    sizes = {}
    for old, new, address in moves:
        if address == dask_worker.address:
            sizes.update(dask_worker.update_data({new: dask_worker.data[old]})["nbytes"])
    return sizes


# On a worker


def install(worker: Worker, make_service: Callable[[Worker], Any], watch_memory: Callable[[int], None]) -> None:
    """Gives the worker a service, once; Dask closes it. `watch_memory` is called twice a second with the limit."""
    private_api.refuse_if_any(private_api.missing_from(worker, private_api.WORKER), f"worker {worker.address}")
    if _NAME in worker.extensions:
        return
    service = worker.extensions[_NAME] = make_service(worker)
    for verb in ("handle", "deliver", "give", "fragments", "drain", "inherit"):
        worker.handlers[f"{_NAME}_{verb}"] = getattr(service, verb)
    born = psutil.Process().create_time()

    def watch() -> None:
        if worker.memory_manager.memory_limit:
            watch_memory(memory_limit_of(worker))
        # At the end of its lifetime the scheduler drops a worker, and then the worker closes. A heartbeat between the
        # two would close the nanny as well, which was to restart it. So it forgets its nanny just before: early
        # by its own start-up time, as Dask does not say when the lifetime began. If closed meanwhile, it is restarted.
        if worker.lifetime_restart and worker.lifetime and time.time() > born + worker.lifetime - _EARLY_SECONDS:
            worker.nanny = None

    worker.periodic_callbacks[_NAME] = PeriodicCallback(watch, 500)
    worker.periodic_callbacks[_NAME].start()
    if worker.nanny and threading.current_thread() is threading.main_thread():
        # A terminal and Jupyter interrupt all their child processes, among them a local cluster's workers.
        # The nanny hears of a Ctrl-C that is meant for them, and closes its worker in good order.
        signal.signal(signal.SIGINT, lambda *_: None)


def service_of(worker: Worker | None = None) -> Any:
    return (worker or get_worker()).extensions[_NAME]


def peer(worker: Worker, address: str) -> Any:
    """Its attributes are the handlers of the worker at `address`."""
    return worker.rpc(address)


def connect_briefly(worker: Worker, address: str) -> Any:
    """Like `peer`, as a context with a short timeout, for a closing worker: nobody tells it of others' deaths."""
    return rpc(address, connection_args=worker.connection_args, timeout=_CONNECT_SECONDS)


async def run_on(connection: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `Client.run`, but an error is returned, not raised."""
    reply = await connection.run(function=cloudpickle.dumps(function), args=pickle.dumps(arguments))
    return reply.get("result", reply.get("exception"))


async def announce_leaving(worker: Worker) -> None:
    async with connect_briefly(worker, worker.scheduler.address) as connection:
        await connection.locograd_leaving(address=worker.address)


def stop_heartbeat(worker: Worker) -> None:
    """A retired worker's next heartbeat would close it, and its nanny too, even if it was meant to restart."""
    worker.periodic_callbacks["heartbeat"].stop()


async def finish_heartbeat(worker: Worker) -> None:
    """A closing worker drops its connections, and logs a traceback if a heartbeat was waiting for its answer on one."""
    stop_heartbeat(worker)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.sleep(0)  # one that is already due goes out
            while worker.rpc.occupied.get(worker.scheduler.address) or worker.rpc._pending_count:
                await asyncio.sleep(0.005)


def memory_limit_of(worker: Worker) -> int:
    return int(worker.memory_manager.memory_limit or MEMORY_LIMIT)


def can_spill(worker: Worker) -> bool:
    return isinstance(worker.data, SpillBuffer)


async def spill(worker: Worker, nbytes: int, kept: int) -> int | None:
    """Write the oldest `nbytes` of its results to disk, but not the newest `kept`. Returns the bytes written.

    None if the disk takes no more.
    """
    data, total = worker.data, 0
    while isinstance(data, SpillBuffer) and total < nbytes and data.fast.total_weight > kept:
        if (weight := data.evict()) < 0:
            return total or None
        total += weight
        await asyncio.sleep(0)
    return total


def is_from_dask_cuda(worker: Worker) -> bool:
    return any(type(plugin).__module__.startswith("dask_cuda.") for plugin in worker.plugins.values())


def threads_of(worker: Worker) -> int:
    return int(worker.state.nthreads)
