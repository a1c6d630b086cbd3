"""Starts locograd's service on a worker, which may not have the package."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any


def make_installer() -> Callable[..., Awaitable[str | None]]:
    """Returns a function for a worker to run. That returns None, or what is wrong with the worker."""

    async def install(version: str, client: str, dask_worker: Any) -> str | None:
        # A nested function travels by value, so it can report that the package is missing.
        # Importing takes seconds on a network file system, and on the event loop would stop the heartbeat.
        try:
            found = (await asyncio.to_thread(import_module, "locograd")).__version__
            if found != version:
                return f"has version {found}"
            service = await asyncio.to_thread(import_module, "locograd._runtime.worker.service")
        except ImportError as error:
            return f"cannot import it ({error})"
        service.start_service(dask_worker, client)
        return None

    return install
