"""Moves resident arrays from worker to worker outside a step: spare copies, and the state of a worker that leaves."""

import asyncio
import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from distributed import Worker
from distributed.protocol.serialize import to_serialize

from locograd._backends.cuda import to_host
from locograd._backends.namespace import Array
from locograd._base.version import __version__
from locograd._runtime.client.distributed_array import ResidentId
from locograd._runtime.dask import adapter
from locograd._runtime.worker.installer import installer

_BATCH_BYTES = 32 << 20
_MOST_PARKED = 256 << 20


@dataclass
class Crate:
    """Dask pickles this whole, and sends the arrays' memory without a copy."""

    arrays: dict[ResidentId, Array]

    async def unpacked(self) -> dict[ResidentId, Array]:
        """Arrays of their own: those received may be misaligned, and each pins the whole message."""
        return await asyncio.to_thread(lambda: {name: np.array(array) for name, array in self.arrays.items()})


def crates(arrays: Mapping[ResidentId, Array]) -> Iterator[Crate]:
    """Of bounded size, unless a single array is larger."""
    crate, nbytes = Crate({}), 0
    for name, array in arrays.items():
        if crate.arrays and nbytes + array.nbytes > _BATCH_BYTES:
            yield crate
            crate, nbytes = Crate({}), 0
        crate.arrays[name], nbytes = to_host(array), nbytes + array.nbytes
    if crate.arrays:
        yield crate


async def pull(worker: Worker, source: str, client: str, names: Sequence[ResidentId]) -> dict[ResidentId, Array]:
    """The arrays of these names on `source`. Raises OSError if it cannot give them all."""
    arrays: dict[ResidentId, Array] = {}
    while wanted := [name for name in names if name not in arrays]:
        crate = await adapter.peer(worker, source).locograd_give(client=client, names=wanted)
        if crate is None:
            raise OSError("it no longer has them")
        arrays |= await crate.unpacked()
    return arrays


async def bequeath(
    worker: Worker, estates: Mapping[str, Mapping[ResidentId, Array]], heirs: Sequence[str]
) -> dict[str, str | bytes]:
    """For each client, the worker that took its arrays; or, if none would and they are few, the arrays."""
    outcome: dict[str, str | bytes] = {}
    for client, arrays in estates.items():
        for heir in heirs:
            with contextlib.suppress(OSError):
                if await _leave_to(worker, heir, client, arrays):
                    outcome[client] = heir
                    break
        else:
            if sum(array.nbytes for array in arrays.values()) <= _MOST_PARKED:
                outcome[client] = pickle.dumps({name: to_host(array) for name, array in arrays.items()})
    return outcome


async def _leave_to(worker: Worker, heir: str, client: str, arrays: Mapping[ResidentId, Array]) -> bool:
    async with adapter.brief_line(worker, heir) as line:
        if await adapter.run_on(line, installer(), __version__, client):  # it may have only just joined
            return False
        for crate in crates(arrays):
            if not await line.locograd_inherit(client=client, crate=to_serialize(crate)):
                return False
    return True
