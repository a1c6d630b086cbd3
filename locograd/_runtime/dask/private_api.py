"""Lists the undocumented names of Dask that locograd uses. Each is checked at start-up, in its own process."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from locograd._base.errors import DaskVersionError

_TESTED = "2026.11"

# Parameters that are passed by name stand in brackets.
_MODULES = {
    "dask._task_spec": "convert_legacy_graph",
    "dask.system": "CPU_COUNT",
    "dask.task_spec": "DataNode GraphNode Task TaskRef",
    "distributed": """
        Client._is_finalizing Nanny.kill(timeout,reason) Nanny.pid Nanny.run
        SchedulerPlugin.valid_workers_downscaling Worker._instances
    """,
    "distributed.client": "FutureState.wait FutureState.finish(type)",
    "distributed.core": "Status.dont_reply rpc(connection_args,timeout)",
    "distributed.deploy": "Cluster._update_worker_status SpecCluster._update_worker_status",
    "distributed.protocol.serialize": "to_serialize",
    "distributed.scheduler": """
        ClientState.client_key ClientState.wants_what TaskState.dependencies TaskState.processing_on TaskState.who_has
        TaskState.who_wants TaskState.worker_restrictions
        WorkerState.has_what WorkerState.last_seen WorkerState.local_directory WorkerState.memory
        WorkerState.memory_limit WorkerState.nanny WorkerState.status
    """,
    "distributed.spill": "SpillBuffer.evict",
    "distributed.system": "MEMORY_LIMIT",
    "distributed.threadpoolexecutor": "thread_state",
    "distributed.utils_comm": "gather_from_workers(who)",
    "distributed.worker_memory": "parse_memory_limit(logger)",
}
CLIENT = "_periodic_callbacks connection_args direct_to_workers extensions loop.asyncio_loop scheduler"
COMM = "abort stream.socket"
FUTURE = "_state"
SCHEDULER = """
    client_desires_keys(keys,client) client_releases_keys(keys,client) clients connection_args gather_on_worker
    handlers.echo handlers.update_data handlers.who_has idle_since remove_client remove_worker(stimulus_id) rpc running
    report(client) tasks update_data(who_has,nbytes,client) workers
"""
WORKER = """
    connection_args data executor extensions handlers.run lifetime lifetime_restart loop.asyncio_loop
    memory_manager.memory_limit nanny periodic_callbacks.heartbeat plugins rpc._pending_count rpc.occupied
    scheduler.address state.nthreads update_data
"""


def missing_from(owner: Any, names: str) -> list[str]:
    """Those of `names` that `owner` lacks. It is sent to the scheduler by value, so it uses nothing of locograd."""
    missing = []
    for name in names.split():
        path, _, parameters = name.rstrip(")").partition("(")
        try:
            found = owner
            for part in path.split("."):
                found = found[part] if isinstance(found, Mapping) else getattr(found, part)
            if parameters:
                inspect.signature(found).bind_partial(**dict.fromkeys(parameters.split(",")))
        except (AttributeError, KeyError, TypeError):
            missing.append(name)
    return missing


def missing_from_scheduler(names: str, dask_scheduler: Any) -> list[str]:
    return missing_from(dask_scheduler, names)


def refuse_if_any(missing: list[str], owner: str) -> None:
    if missing:
        raise DaskVersionError(
            f"this version of Dask has changed what locograd relies on: {owner} has no {', '.join(missing)}. Upgrade "
            f"locograd, or install the Dask that it was tested with: pip install 'distributed=={_TESTED}.*'"
        )


def check_modules() -> None:
    for name, names in _MODULES.items():
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            if error.name is None or "." not in error.name or not name.startswith(error.name):
                raise  # Dask, or something that it needs, is not installed
            module = None
        refuse_if_any(missing_from(module, names), name)
