"""A cluster on this machine."""

import logging
import multiprocessing
import warnings
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from locograd._errors import ArgumentError, ClusterError, DeviceError, LocogradError
from locograd._ops.sources import given
from locograd._runtime.dispatch import start
from locograd._runtime.session import session_of

_LARGEST_HOMECOMING = 256 << 20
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
    """Closes its cluster with it, having fetched the models and optimizers that live there."""

    def close(self, *arguments: Any, **options: Any) -> Any:
        if self.status != "running" or self.asynchronous or self._is_finalizing():
            return Client.close(self, *arguments, **options)
        cluster = self.cluster
        try:
            _bring_state_home(self)
        finally:
            Client.close(self, *arguments, **options)
            cluster.close()  # type: ignore[union-attr]


def _bring_state_home(client: Client) -> None:
    state = [held for held in session_of(client).state if held.session and not held.pending and held.is_alive()]
    if sum(held.spec.nbytes for held in state) > _LARGEST_HOMECOMING:
        warnings.warn("over 256 MiB of parameters and optimizer state were left on a closing cluster", stacklevel=3)
    elif state:
        try:
            values = start([given(held, held.spec) for held in state]).result()
        except LocogradError as error:
            warnings.warn(f"parameters could not be fetched from the closing cluster: {error}", stacklevel=3)
        else:
            for held, value in zip(state, values, strict=True):
                held.bring_home(value)


def local_cluster(
    n_locales: int | None = None, *, threads: int = 1, memory_limit: Any = "auto", device: str = "cpu"
) -> Client:
    """Start worker processes on this machine, reachable on loopback only, and make them the current cluster.

    Parameters
    ----------
    n_locales : int, optional
        How many workers. By default there is one for every `threads` cores.
    threads : int
        Threads of each worker.
    memory_limit : str, int or None
        Of each worker, as Dask takes it: ``"2GiB"``. By default they share the machine's memory.
    device : str
        Only ``"cpu"`` exists so far.

    Returns
    -------
    distributed.Client
        Closing it, or leaving its ``with`` block, closes the cluster. Parameters and optimizer state of up
        to 256 MiB are fetched first, so a model outlives the block.
    """
    if device != "cpu":
        raise DeviceError(f"device {device!r} is not supported: locograd runs on CPUs only, with device='cpu'")
    if threads < 1 or (n_locales is not None and n_locales < 1):
        raise ArgumentError(f"a cluster needs a locale and a thread, not {n_locales} and {threads}")
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(1)  # a worker, importing an unguarded script: its parent gives the explanation
    try:
        with dask.config.set(_QUIET):
            cluster = LocalCluster(
                n_workers=n_locales or max(1, CPU_COUNT // threads),
                threads_per_worker=threads,
                memory_limit=memory_limit,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                silence_logs=logging.ERROR,
            )
    except RuntimeError as error:
        raise ClusterError(f"the workers could not start ({error}). {_GUARD}") from None
    client = _OwningClient(cluster)
    session_of(client).locales()
    return client
