"""A worker's side of shuffles: gives other workers pages of its fragments, and asks for theirs, by Dask's comms."""

import asyncio
from concurrent.futures import Future as Promise
from typing import Any

from distributed import Worker
from distributed.protocol.serialize import to_serialize

from locograd._base.errors import LocaleLostError
from locograd._runtime.dask import adapter
from locograd._runtime.shuffle.fetch import PageRequest, local_page
from locograd._runtime.shuffle.store import Page


async def give_page(request: PageRequest) -> Any:
    try:
        return to_serialize(await asyncio.to_thread(local_page, *request))
    except LocaleLostError:
        return None


def ask_for_page(worker: Worker, address: str, request: PageRequest) -> "Promise[Page | None]":
    async def ask() -> Any:
        return await adapter.peer(worker, address).locograd_fragments(request=request)

    return adapter.start_on_loop(worker, ask())
