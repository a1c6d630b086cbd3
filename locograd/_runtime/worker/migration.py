"""Copies resident arrays between workers outside a step: replicas, and the state of a worker that is draining."""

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
from locograd._base.chunks import in_batches
from locograd._base.version import __version__
from locograd._runtime.common.messages import ResidentId
from locograd._runtime.dask import adapter
from locograd._runtime.worker.installer import make_installer

_BATCH_BYTES = 32 << 20
_MOST_UNPLACED = 256 << 20


@dataclass
class ArrayBatch:
    """The arrays of one message. Dask pickles this whole, and sends the arrays' memory without a copy."""

    arrays: dict[ResidentId, Array]

    async def unpack(self) -> dict[ResidentId, Array]:
        """Copies the arrays: those received may be misaligned, and each pins the whole message."""
        return await asyncio.to_thread(lambda: {name: np.array(array) for name, array in self.arrays.items()})


def batches(arrays: Mapping[ResidentId, Array]) -> Iterator[ArrayBatch]:
    for names in in_batches({name: array.nbytes for name, array in arrays.items()}, _BATCH_BYTES):
        yield ArrayBatch({name: to_host(arrays[name]) for name in names})


async def pull(worker: Worker, source: str, client: str, names: Sequence[ResidentId]) -> dict[ResidentId, Array]:
    """The arrays of these names on `source`. Raises OSError if it cannot give them all."""
    arrays: dict[ResidentId, Array] = {}
    while wanted := [name for name in names if name not in arrays]:
        batch = await adapter.peer(worker, source).locograd_give(client=client, names=wanted)
        if batch is None:
            raise OSError("it no longer has them")
        arrays |= await batch.unpack()
    return arrays


async def drain(
    worker: Worker, by_client: Mapping[str, Mapping[ResidentId, Array]], recipients: Sequence[str]
) -> dict[str, str | bytes]:
    """Returns, for each client, the worker that took its arrays; or, if none would and they are small, the arrays."""
    outcome: dict[str, str | bytes] = {}
    for client, arrays in by_client.items():
        for recipient in recipients:
            with contextlib.suppress(OSError):
                if await _drain_to(worker, recipient, client, arrays):
                    outcome[client] = recipient
                    break
        else:
            if sum(array.nbytes for array in arrays.values()) <= _MOST_UNPLACED:
                outcome[client] = pickle.dumps({name: to_host(array) for name, array in arrays.items()})
    return outcome


async def _drain_to(worker: Worker, recipient: str, client: str, arrays: Mapping[ResidentId, Array]) -> bool:
    async with adapter.connect_briefly(worker, recipient) as connection:
        if await adapter.run_on(connection, make_installer(), __version__, client):  # it may have only just joined
            return False
        for batch in batches(arrays):
            if not await connection.locograd_inherit(client=client, batch=to_serialize(batch)):
                return False
    return True
