"""A cluster on this machine, and the state that comes home when it closes."""

import warnings
from typing import Any

from locograd._errors import ArgumentError, LocogradError
from locograd._evaluation import evaluate, from_array
from locograd._graph import Node, topological
from locograd._ops.layout import detached
from locograd._ops.sources import given
from locograd._runtime.cluster import Client, start_cluster
from locograd._runtime.holding import Holding
from locograd._runtime.session import Session
from locograd._state import STATE

_LARGEST_HOMECOMING = 256 << 20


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
        Closing it, or leaving its ``with`` block, closes the cluster. Parameters and optimizer state of up
        to 256 MiB are fetched first, so a model outlives the block.
    """
    if threads < 1 or (n_locales is not None and n_locales < 1):
        raise ArgumentError(f"a cluster needs a locale and a thread, not {n_locales} and {threads}")
    return start_cluster(n_locales, threads, memory_limit, device, _bring_state_home)


def _bring_state_home(session: Session) -> None:
    """Live tensors first; then, while there is room, older values that snapshots and gradients still hold."""

    def is_there(node: Node) -> bool:
        held = [x.payload for x in topological([node]) if isinstance(x.payload, Holding) and x.payload.session]
        return bool(held) and all(item.session is session and item.is_alive() for item in held)

    live = [tensor for tensor in list(STATE.values()) if is_there(tensor._node)]
    room = _LARGEST_HOMECOMING - sum(tensor.nbytes for tensor in live)
    if room < 0:
        warnings.warn("over 256 MiB of parameters and optimizer state were left on a closing cluster", stacklevel=4)
        return
    older = []
    for held in sorted(session.state.members(), key=lambda held: held.spec.nbytes):
        if held.session and held.is_alive() and (room := room - held.spec.nbytes) >= 0:
            older.append(held)
    try:
        values = evaluate([*(detached(tensor._node) for tensor in live), *(given(h, h.spec) for h in older)])[0]
    except LocogradError as error:
        warnings.warn(f"parameters could not be fetched from the closing cluster: {error}", stacklevel=4)
        return
    for tensor, value in zip(live, values, strict=False):
        tensor._point_at(from_array(value, tensor._node.spec))
    for held, value in zip(older, values[len(live) :], strict=True):
        held.bring_home(value)
