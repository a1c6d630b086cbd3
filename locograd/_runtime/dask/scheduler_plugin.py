"""The scheduler's part: it passes a client's messages to workers, and watches over workers and clients that leave.

This module is sent by value, so the scheduler does not need locograd. It must import none of it.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from distributed import SchedulerPlugin
from distributed.core import rpc

_POLL_SECONDS = 0.25
_LONGEST_TICK = 1.0  # a longer gap between two looks means that the scheduler stood still too
_KILL_SECONDS = 2.0
_MOST_AGED = 1024


@dataclass
class Account:
    """What the scheduler knows of one client."""

    patience: float = 0.0
    workers: set[str] = field(default_factory=set)
    training: set[str] = field(default_factory=set)
    heirs: set[str] = field(default_factory=set)  # workers that took over some of its state, unknown to it
    parked: list[bytes] = field(default_factory=list)  # state that no worker was left to take


class LocogradPlugin(SchedulerPlugin):
    name = "locograd-relay"
    idempotent = True

    def __init__(self, version: str) -> None:
        self.version = version  # a scheduler keeps the first relay that it is given

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.accounts: dict[str, Account] = {}
        self.silences: dict[str, tuple[float, float, float]] = {}  # last heartbeat, seconds counted since, last look
        self.retired: set[str] = set()
        self.written_off: set[str] = set()  # workers with nothing more to hand over
        self.aged: deque[str] = deque(maxlen=_MOST_AGED)  # workers whose lifetime has ended, which close by themselves
        self.handovers: dict[str, asyncio.Future[None]] = {}
        self.errands: set[asyncio.Future[Any]] = set()
        scheduler.handlers.update(
            heartbeat_worker=self.heartbeat,
            locograd_version=lambda: self.version,
            locograd_relay=self.relay,
            locograd_roll_call=self.roll_call,
            locograd_leaving=self.hand_over,
        )

    # For clients

    async def relay(self, client: str, verb: str, messages: dict[str, bytes], patience: float) -> dict[str, Any]:
        """All replies; or, as soon as there is one, a failure or the address of a lost worker."""
        account = self._account(client, patience)
        account.workers.update(messages)
        if verb == "step":  # the scheduler sees no tasks in it, and would take the cluster for idle
            account.training.update(messages)
            self.scheduler.idle_since = None
        calls = {self._errand(self._pass_on(at, client, verb, body)): at for at, body in messages.items()}
        replies = {}
        while calls:
            done, _ = await asyncio.wait(calls, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for call in done:
                address, reply = calls.pop(call), call.result()
                if reply is None:
                    return {"lost": address}
                if "failure" in reply:
                    return dict(reply)
                replies[address] = reply["value"]
            if not done:
                self._give_up_on_silent(account)
                if missing := [address for address in messages if not self._is_there(address)]:
                    return {"lost": missing[0]}
        return {"replies": replies}

    async def roll_call(self, client: str, patience: float, used: list[str]) -> dict[str, Any]:
        """The workers, and where the state of those that left has gone, once it has arrived there."""
        account = self._account(client, patience)
        account.workers = (account.workers | set(used)) & set(self.scheduler.workers) | set(self.handovers)
        self._give_up_on_silent(account)
        while self.handovers:
            await asyncio.wait(list(self.handovers.values()))
        workers = {
            address: {
                **{name: getattr(worker, name) for name in ("name", "host", "nthreads", "memory_limit")},
                "local_directory": worker.local_directory,
                "status": worker.status.name,
            }
            for address, worker in self.scheduler.workers.items()
            if address not in self.written_off
        }
        heirs, parked, account.heirs, account.parked = account.heirs, account.parked, set(), []
        return {"workers": workers, "heirs": list(heirs), "parked": parked}

    def _is_there(self, address: str) -> bool:
        return address in self.scheduler.workers and address not in self.written_off

    def _account(self, client: str, patience: float) -> Account:
        is_connected = client in self.scheduler.clients  # its last messages may come after it has gone
        account = self.accounts.setdefault(client, Account()) if is_connected else Account()
        account.patience = patience
        return account

    async def _pass_on(self, address: str, client: str, verb: str, body: bytes) -> Any:
        reply = await self._call(address, client, verb, body)
        if client not in self.scheduler.clients:  # the order to forget it may have overtaken this message
            self._forget(address, client)
        return reply

    def _forget(self, address: str, client: str) -> None:
        self._errand(self._call(address, client, "leave", b""))

    async def _call(self, address: str, client: str, verb: str, body: bytes) -> Any:
        if not self._is_there(address):
            return None
        try:
            return await self.scheduler.rpc(address).locograd(client=client, verb=verb, body=body)
        except (OSError, RuntimeError):  # the worker is gone, or the scheduler is closing
            return None

    def _errand(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Future[Any]":
        errand = asyncio.ensure_future(coroutine)
        self.errands.add(errand)
        errand.add_done_callback(self.errands.discard)
        return errand

    # Workers that fall silent

    def _give_up_on_silent(self, account: Account) -> None:
        """Only time during which a client waits counts, so a machine that slept loses no workers."""
        now = time.monotonic()
        for address in account.workers - set(self.handovers) - self.written_off:
            if worker := self.scheduler.workers.get(address):
                heard, silence, looked = self.silences.get(address, (None, 0.0, now))
                silence = silence + min(now - looked, _LONGEST_TICK) if heard == worker.last_seen else 0.0
                self.silences[address] = (worker.last_seen, silence, now)
                if silence > account.patience:
                    self.written_off.add(address)
                    self._errand(self._evict(worker))

    async def _evict(self, worker: Any) -> None:
        """What Dask does after `worker-ttl`. While it is listed, others would wait for the results that it has."""
        if worker.nanny:  # first, for a worker that finds itself removed closes its nanny too
            with contextlib.suppress(OSError):
                async with asyncio.timeout(2 * _KILL_SECONDS):
                    async with rpc(worker.nanny, connection_args=self.scheduler.connection_args) as line:
                        await line.kill(timeout=_KILL_SECONDS, reason="locograd-silent")
        if self.scheduler.workers.get(worker.address) is worker:
            await self.scheduler.remove_worker(worker.address, stimulus_id="locograd-silent")

    # Workers that leave in good order

    async def hand_over(self, address: str) -> None:
        """Returns when others have what the worker holds. It asks for this itself as it closes."""
        if address not in self.written_off and address not in self.handovers and self.accounts:
            self.handovers[address] = self._errand(self._hand_over(address))
        if address in self.handovers:
            await asyncio.wait([self.handovers[address]])

    def heartbeat(self, *, address: str, **report: Any) -> Any:
        """Told that the scheduler has dropped it, a worker would close its nanny too, which was to restart it."""
        if address in self.aged and address not in self.scheduler.workers:
            return {"status": "OK", "time": time.time(), "heartbeat-interval": _LONGEST_TICK}
        return self.scheduler.heartbeat_worker(address=address, **report)

    async def _hand_over(self, address: str) -> None:
        try:
            with contextlib.suppress(OSError):  # it died, or took too long: its state is lost like any other's
                async with asyncio.timeout(max((account.patience for account in self.accounts.values()), default=0)):
                    await asyncio.gather(self._move_resident(address), self._move_results(address))
        finally:
            self.written_off.add(address)
            del self.handovers[address]

    def _heirs(self) -> list[str]:
        """Those that locograd already runs on come first, and of them the emptiest."""
        used = set().union(*(account.workers for account in self.accounts.values()))
        staying = [worker for worker in self.scheduler.running if worker.address not in self.written_off]
        staying.sort(key=lambda worker: (worker.address not in used, worker.memory.process - worker.memory_limit))
        return [worker.address for worker in staying if worker.address not in self.handovers]

    async def _move_resident(self, address: str) -> None:
        # Not from the scheduler's pool, which drops its connections to a worker as it removes it.
        async with rpc(address, connection_args=self.scheduler.connection_args) as line:
            outcome = await line.locograd_bequeath(heirs=self._heirs()) or {}  # None without the service
        for client, where in outcome.items():
            account = self.accounts.get(client)
            if account and isinstance(where, str):
                account.heirs.add(where)
                account.workers.add(where)
                account.training.add(where)
            elif account:
                account.parked.append(where)
            elif isinstance(where, str):
                self._forget(where, client)

    async def _move_results(self, address: str) -> None:
        """Dask moves the futures of a worker that retires, but not those of one that `scale` or a signal closes."""
        if (worker := self.scheduler.workers.get(address)) and (heirs := self._heirs()):
            wanted = {
                task.key: [address]
                for task in worker.has_what
                if len(task.who_has) == 1 and any(client.client_key in self.accounts for client in task.who_wants or ())
            }
            if wanted:
                await self.scheduler.gather_on_worker(heirs[0], wanted)

    # Dask's hooks

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self.written_off.discard(worker)  # one with a fixed port comes back at its old address
        if worker in self.aged:
            self.aged.remove(worker)

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "all" and isinstance(msg, dict) and msg.get("action") == "remove-worker" and msg.get("expected"):
            self.retired.add(msg["worker"])

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **_: Any) -> Any:
        """`retire_workers` waits for this, so a cluster manager ends the process only afterwards."""
        self.silences.pop(worker, None)
        if is_aged := stimulus_id.startswith("worker-close-gracefully"):
            self.aged.append(worker)
        was_retired = worker in self.retired
        self.retired.discard(worker)
        if not was_retired or worker in self.written_off:
            return None
        if worker not in self.handovers and any(worker in account.workers for account in self.accounts.values()):
            self.handovers[worker] = self._errand(self._hand_over(worker))
        if worker not in self.handovers or is_aged:  # that one waits by itself, as it closes
            return None
        return asyncio.wait([self.handovers[worker]])

    def restart(self, scheduler: Any) -> None:
        self.written_off.update(scheduler.workers)  # a restart is meant to clear everything

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """An adaptive cluster sees no tasks in training, and would shrink to its minimum under it."""
        training = set().union(*(account.training for account in self.accounts.values()))
        return [worker for worker in workers if worker.address not in training]

    def remove_client(self, scheduler: Any, client: str) -> None:
        if account := self.accounts.pop(client, None):
            for address in account.workers:
                self._forget(address, client)
