"""Starts a Dask cluster on this machine, for `lg.local_cluster`."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client as Client
from distributed.system import MEMORY_LIMIT
from distributed.worker_memory import parse_memory_limit

from locograd._backends.cuda import count_gpus, resolve_device
from locograd._base.errors import ClientClosed, ClusterError
from locograd._base.modes import call_then_undo
from locograd._runtime.client.session import Session, session_of
from locograd._runtime.common.locales import budget_for
from locograd._runtime.dask.local_cluster import LocalCluster

# These watch Dask itself, and would take a tenth of the cores that the locales share with the client.
_QUIET = {
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.monitor-interval": "250ms",
}
_GUARD = (
    "Each worker process imports the script that started it, so the script must start the cluster, "
    'and do its work, under\n\n    if __name__ == "__main__":\n'
)


class _OwningClient(Client):
    """A client that closes its cluster with itself, after calling `before_close`."""

    before_close: Callable[[Session], None] | None = None

    def close(self, *arguments: Any, **options: Any) -> Any:
        if self.status != "running" or self.asynchronous or self._is_finalizing():
            return Client.close(self, *arguments, **options)
        cluster = self.cluster
        if self.before_close and threading.main_thread().is_alive():  # at exit, nobody is left to use a model
            try:
                self.before_close(session_of(self))
            except ClientClosed:
                pass
            except Exception:  # it stays open, so that nothing is lost unasked
                self.before_close = None
                raise
        try:
            Client.close(self, *arguments, **options)
        finally:
            cluster.close()  # type: ignore[union-attr]


def start_cluster(
    count: int | None, threads: int, memory_limit: Any, device: str, before_close: Callable[[Session], None]
) -> Client:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(1)  # a worker, importing an unguarded script: its parent gives the explanation
    if resolve_device(device) != "cpu":
        count = count or (count_gpus() if device == "cuda" else 1)
        memory_limit = MEMORY_LIMIT // count if memory_limit == "auto" else memory_limit  # Dask's goes by cores
    limit = parse_memory_limit(memory_limit, threads, logger=logging.getLogger("distributed")) or MEMORY_LIMIT
    # Dask would hold results up to 0.6 of the limit, which on a small worker leaves nothing for the process itself.
    settings = _QUIET | {"distributed.worker.memory.target": min(0.6, budget_for(limit) / limit)}

    def start() -> LocalCluster:
        dask.config.set(settings)
        # A copy, for the workers that restart or are added after the settings have been restored.
        sections = {name: dask.config.get(name, {}) for name in ("distributed", "locograd")}
        return LocalCluster(
            n_workers=count or max(1, CPU_COUNT // threads),
            threads_per_worker=threads,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
            config=dask.config.merge(sections, {"locograd": {"device": device}}),
        )

    before = {name: dask.config.get(name) for name in settings}
    # Nannies set these in this process, for their workers to inherit.
    variables = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
    given = {name: os.environ[name] for name in variables if name in os.environ}

    def restore() -> None:
        dask.config.set(before)
        os.environ.update(given)
        for name in set(variables) - set(given):
            os.environ.pop(name, None)

    try:
        cluster = call_then_undo(restore, start)
    except RuntimeError as error:
        raise ClusterError(f"the workers could not start ({error}). {_GUARD}") from None
    client = _OwningClient(cluster)
    try:
        session_of(client).locales()
    except BaseException:
        client.close()
        raise
    client.before_close = before_close
    return client
