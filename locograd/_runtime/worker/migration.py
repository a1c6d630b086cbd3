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
from locograd._backends.namespace import HOST, Array
from locograd._base.chunks import Shape, in_batches
from locograd._base.version import __version__
from locograd._runtime.common.messages import ResidentId
from locograd._runtime.dask import adapter
from locograd._runtime.worker.installer import make_installer

_BATCH_BYTES = 32 << 20
_STRETCH_BYTES = 8 << 20  # small enough that each message finds the memory of the one before
_MOST_UNPLACED = 256 << 20


@dataclass
class ArrayBatch:
    """The arrays of one message. Dask pickles this whole, and sends the arrays' memory without a copy."""

    arrays: dict[ResidentId, Array]
    whole: Shape | None = None  # of the one array, if this has only a stretch of its elements

    async def unpack(self) -> dict[ResidentId, Array]:
        """Copies the arrays: those received may be misaligned, and each pins the whole message."""
        return await asyncio.to_thread(lambda: {name: np.array(array) for name, array in self.arrays.items()})


def batches(arrays: Mapping[ResidentId, Array]) -> Iterator[ArrayBatch]:
    for names in in_batches({name: array.nbytes for name, array in arrays.items()}, _BATCH_BYTES):
        yield ArrayBatch({name: to_host(arrays[name]) for name in names})


def next_batch(arrays: Mapping[ResidentId, Array], start: int) -> ArrayBatch:
    """The first of `arrays`, as many as fit. If the first is too large, a stretch of its elements from `start`."""
    name, first = next(iter(arrays.items()))
    if isinstance(first, np.ndarray) and first.flags.c_contiguous and first.nbytes > _BATCH_BYTES:
        return ArrayBatch({name: first.reshape(-1)[start : start + _STRETCH_BYTES // first.itemsize]}, first.shape)
    return next(batches(arrays))


async def pull(worker: Worker, source: str, client: str, names: Sequence[ResidentId]) -> dict[ResidentId, Array]:
    """The arrays of these names on `source`. Raises OSError if it cannot give them all."""

    async def ask(wanted: Sequence[ResidentId], start: int = 0) -> ArrayBatch:
        batch: ArrayBatch | None = await adapter.peer(worker, source).locograd_give(
            client=client, names=wanted, start=start
        )
        if batch is None or (start and not batch.whole):
            raise OSError("it no longer has them")
        return batch

    arrays: dict[ResidentId, Array] = {}
    while wanted := [name for name in names if name not in arrays]:
        batch = await ask(wanted)
        if not batch.whole:
            arrays |= await batch.unpack()
            continue
        name, start = wanted[0], 0
        arrays[name] = HOST.empty(batch.whole, batch.arrays[name].dtype)
        while start < arrays[name].size:
            stretch = (await ask([name], start) if start else batch).arrays[name]
            await asyncio.to_thread(np.copyto, arrays[name].reshape(-1)[start : start + stretch.size], stretch)
            start += stretch.size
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
