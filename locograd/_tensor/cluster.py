"""`lg.local_cluster`: Dask workers on this machine, which hand a model's state back before they close."""

from typing import Any

from locograd._base.errors import ArgumentError
from locograd._base.modes import ModeScope
from locograd._runtime.client.cluster import Client, start_cluster
from locograd._runtime.client.session import Session
from locograd._runtime.client.stopwatch import PROFILING
from locograd._tensor.fetch_state import fetch_state


def local_cluster(
    n_locales: int | None = None, *, threads: int = 1, memory_limit: Any = "auto", device: str = "cpu"
) -> Client:
    """Start worker processes on this machine, reachable on loopback only, and make them the current cluster.

    Parameters
    ----------
    n_locales : int, optional
        How many workers. By default there is one for every `threads` cores, or for every GPU.
    threads : int
        Threads of each worker.
    memory_limit : str, int or None
        Of each worker, as Dask takes it: ``"2GiB"``. By default they share the machine's memory.
    device : str
        ``"cpu"``; ``"cuda"``, which gives the GPUs to the workers in turn; or one GPU for all, as ``"cuda:1"``.

    Returns
    -------
    distributed.Client
        Closing it, or leaving its ``with`` block, closes the cluster. Parameters and optimizer state are
        fetched first, so a model outlives the block. What does not fit in memory is kept in a temporary file.
    """
    if threads < 1 or (n_locales is not None and n_locales < 1):
        raise ArgumentError(f"a cluster needs a locale and a thread, not {n_locales} and {threads}")
    return start_cluster(n_locales, threads, memory_limit, device, _before_close)


def _before_close(session: Session) -> None:
    if stopwatch := PROFILING.stopwatch:
        stopwatch.collect_before_close(session)
    with ModeScope((PROFILING, "stopwatch", None)):  # fetching is no part of what is profiled
        fetch_state(session)
