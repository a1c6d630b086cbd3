"""The scheduler's part: it passes a client's messages to workers, and tidies up after clients that leave.

This module is sent by value, so the scheduler does not need locograd. It must import none of it.
"""

import asyncio
import time
from typing import Any

from distributed import SchedulerPlugin


class Relay(SchedulerPlugin):
    name = "locograd-relay"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.clients: dict[str, set[str]] = {}
        self.training: dict[str, set[str]] = {}
        self.farewells: set[asyncio.Future[Any]] = set()
        scheduler.handlers["locograd_relay"] = self.relay

    async def relay(self, client: str, verb: str, messages: dict[str, bytes], patience: float) -> dict[str, Any]:
        """All replies; or, as soon as there is one, a failure or the address of a lost worker."""
        self.clients.setdefault(client, set()).update(messages)
        if verb == "step":  # the scheduler sees no tasks in it, and would take the cluster for idle
            self.training.setdefault(client, set()).update(messages)
            self.scheduler.idle_since = None
        calls = {
            asyncio.ensure_future(self._call(address, client, verb, body)): address
            for address, body in messages.items()
        }
        replies = {}
        while calls:
            done, _ = await asyncio.wait(calls, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            for call in done:
                address, reply = calls.pop(call), call.result()
                if reply is None:
                    return {"lost": address}
                if "failure" in reply:
                    return dict(reply)
                replies[address] = reply["value"]
            for address in calls.values():
                worker = self.scheduler.workers.get(address)
                if worker is None or time.time() - worker.last_seen > patience:
                    return {"lost": address}
        return {"replies": replies}

    async def _call(self, address: str, client: str, verb: str, body: bytes) -> Any:
        if address not in self.scheduler.workers:
            return None
        try:
            return await self.scheduler.rpc(address).locograd(client=client, verb=verb, body=body)
        except (OSError, RuntimeError):  # the worker is gone, or the scheduler is closing
            return None

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """An adaptive cluster must not close workers that hold resident state."""
        return [worker for worker in workers if not any(worker.address in used for used in self.training.values())]

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.training.pop(client, None)
        for address in self.clients.pop(client, ()):
            farewell = asyncio.ensure_future(self._call(address, client, "leave", b""))
            self.farewells.add(farewell)
            farewell.add_done_callback(self.farewells.discard)
