"""Runs on the scheduler: forwards a client's calls to workers, and watches for workers and clients that leave.

This module is pickled by value, so the scheduler does not need locograd. It may import only other such modules.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import psutil
from distributed import SchedulerPlugin
from distributed.core import rpc

from locograd._runtime.dask.frontier import Frontiers

_POLL_SECONDS = 0.25
_LONGEST_TICK = 1.0  # a longer gap between two looks means that the scheduler stood still too
_KILL_SECONDS = 2.0
_PROBE_SECONDS = 1.0
_BUSY_SHARE = 0.03  # of a core: more than threads take that only wait for the GIL


@dataclass
class ClientRecord:
    """What the scheduler knows of one client."""

    timeout: float = 0.0  # seconds of silence after which a worker counts as dead
    workers: set[str] = field(default_factory=set)
    training: set[str] = field(default_factory=set)
    recipients: set[str] = field(default_factory=set)  # workers that took over some of its state, unknown to it
    unplaced: list[bytes] = field(default_factory=list)  # state that no worker was left to take


class LocogradPlugin(SchedulerPlugin):
    """Broadcasts calls to workers, evicts the silent ones, and drains those that leave.

    Dask's own `broadcast` would open a connection for each message, and wait for the slowest answer even after a
    failure.
    """

    name = "locograd-relay"  # the same in every release, so that a client finds the plugin of another
    idempotent = True

    def __init__(self, version: str) -> None:
        self.version = version  # a scheduler keeps the first plugin that it is given

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.records: dict[str, ClientRecord] = {}
        self.silences: dict[str, tuple[float, float, float]] = {}  # last heartbeat, seconds counted since, last look
        self.retired: set[str] = set()
        self.gone: set[str] = set()  # workers that are drained or evicted
        self.drains: dict[str, asyncio.Future[None]] = {}
        self.suspects: set[str] = set()  # silent workers, while their nannies look at them
        self.tasks: set[asyncio.Future[Any]] = set()
        self.frontiers = Frontiers(scheduler)
        self.lost_keys: Collection[Any] = ()  # with the worker that is being removed
        self.exported: set[str] = set()  # keys of locograd's results that other Dask graphs may use
        scheduler.handlers.update(
            locograd_version=lambda: self.version,
            locograd_ends=lambda comm: [comm.local_address, comm.peer_address],
            locograd_forward=self.forward,
            locograd_list_workers=self.list_workers,
            locograd_leaving=self.drain,
            locograd_export=self.export,
            locograd_guard=self.frontiers.guard,
            locograd_take_frontier=self.frontiers.take,
            locograd_forget_frontier=self.frontiers.forget,
        )

    # For clients

    async def forward(self, client: str, verb: str, messages: dict[str, bytes], timeout: float) -> dict[str, Any]:
        """Returns all replies; or, as soon as there is one, a failure or the address of a lost worker."""
        record = self._record_of(client, timeout)
        record.workers.update(messages)
        if verb in ("step", "steps"):  # the scheduler sees no tasks in it, and would take the cluster for idle
            record.training.update(messages)
            self.scheduler.idle_since = None
        calls = {self._spawn(self._forward_to(at, client, verb, body)): at for at, body in messages.items()}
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
                self._evict_silent(record)
                if missing := [address for address in messages if not self._is_alive(address)]:
                    return {"lost": missing[0]}
        return {"replies": replies}

    async def list_workers(self, client: str, timeout: float, used: list[str]) -> dict[str, Any]:
        """The workers, and where the state of those that left has gone, once it has arrived there."""
        record = self._record_of(client, timeout)
        record.workers = (record.workers | set(used)) & set(self.scheduler.workers) | set(self.drains)
        self._evict_silent(record)
        while self.drains:
            await asyncio.wait(list(self.drains.values()))
        workers = {
            address: {
                **{name: getattr(worker, name) for name in ("name", "host", "nthreads", "memory_limit")},
                "local_directory": worker.local_directory,
                "status": worker.status.name,
            }
            for address, worker in self.scheduler.workers.items()
            if address not in self.gone
        }
        recipients, unplaced, record.recipients, record.unplaced = record.recipients, record.unplaced, set(), []
        return {"workers": workers, "recipients": list(recipients), "unplaced": unplaced}

    def export(self, keys: list[str]) -> None:
        self.exported = {key for key in (*self.exported, *keys) if key in self.scheduler.tasks}

    def _is_alive(self, address: str) -> bool:
        return address in self.scheduler.workers and address not in self.gone

    def _record_of(self, client: str, timeout: float) -> ClientRecord:
        is_connected = client in self.scheduler.clients  # its last messages may come after it has gone
        record = self.records.setdefault(client, ClientRecord()) if is_connected else ClientRecord()
        record.timeout = timeout
        return record

    async def _forward_to(self, address: str, client: str, verb: str, body: bytes) -> Any:
        reply = await self._call(address, client, verb, body)
        if client not in self.scheduler.clients:  # the order to forget it may have overtaken this message
            self._forget(address, client)
        return reply

    def _forget(self, address: str, client: str) -> None:
        self._spawn(self._call(address, client, "leave", b""))

    async def _call(self, address: str, client: str, verb: str, body: bytes) -> Any:
        if not self._is_alive(address):
            return None
        try:
            return await self.scheduler.rpc(address).locograd_handle(client=client, verb=verb, body=body)
        except (OSError, RuntimeError):  # the worker is gone, or the scheduler is closing
            return None

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Future[Any]":
        task = asyncio.ensure_future(coroutine)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    # Workers that fall silent

    def _evict_silent(self, record: ClientRecord) -> None:
        """Only time during which a client waits counts, so a machine that slept loses no workers."""
        now = time.monotonic()
        for address in record.workers - set(self.drains) - self.gone - self.suspects:
            if worker := self.scheduler.workers.get(address):
                heard, silence, looked = self.silences.get(address, (None, 0.0, now))
                silence = silence + min(now - looked, _LONGEST_TICK) if heard == worker.last_seen else 0.0
                self.silences[address] = (worker.last_seen, silence, now)
                if silence > record.timeout:
                    self.suspects.add(address)
                    self._spawn(self._evict_unless_busy(worker))

    async def _evict_unless_busy(self, worker: Any) -> None:
        """A kernel that holds the GIL stops a worker's heartbeats too. Its nanny can tell that from being frozen."""
        heard, is_busy = worker.last_seen, False
        try:
            if worker.nanny:
                with contextlib.suppress(OSError):
                    async with asyncio.timeout(_PROBE_SECONDS + _KILL_SECONDS):
                        async with rpc(worker.nanny, connection_args=self.scheduler.connection_args) as connection:
                            is_busy = (await connection.run(function=cloudpickle.dumps(_is_busy))).get("result")
        finally:
            self.suspects.discard(worker.address)
        if is_busy:
            worker.last_seen = time.time()  # for Dask's own `worker-ttl` as well
        elif worker.last_seen == heard and self.scheduler.workers.get(worker.address) is worker:
            self.gone.add(worker.address)
            await self._evict(worker)

    async def _evict(self, worker: Any) -> None:
        """What Dask does after `worker-ttl`. While it is listed, others would wait for the results that it has."""
        if worker.nanny:  # first, for a worker that finds itself removed closes its nanny too
            with contextlib.suppress(OSError):
                async with asyncio.timeout(2 * _KILL_SECONDS):
                    async with rpc(worker.nanny, connection_args=self.scheduler.connection_args) as connection:
                        await connection.kill(timeout=_KILL_SECONDS, reason="locograd-silent")
        if self.scheduler.workers.get(worker.address) is worker:
            await self.scheduler.remove_worker(worker.address, stimulus_id="locograd-silent")

    # Workers that leave in good order

    async def drain(self, address: str) -> None:
        """Returns when other workers have what this one holds. A worker asks for this itself as it closes."""
        if address not in self.gone and address not in self.drains and self.records:
            self.drains[address] = self._spawn(self._drain(address))
        if address in self.drains:
            await asyncio.wait([self.drains[address]])

    async def _drain(self, address: str) -> None:
        try:
            with contextlib.suppress(OSError):  # it died, or took too long: its state is lost like any other's
                async with asyncio.timeout(max((record.timeout for record in self.records.values()), default=0)):
                    await asyncio.gather(self._move_resident(address), self._move_results(address))
        finally:
            self.gone.add(address)
            del self.drains[address]

    def _recipients(self) -> list[str]:
        """The workers to drain to. Those that locograd already runs on come first, and of them the emptiest."""
        used = set().union(*(record.workers for record in self.records.values()))
        staying = [worker for worker in self.scheduler.running if worker.address not in self.gone]
        staying.sort(key=lambda worker: (worker.address not in used, worker.memory.process - worker.memory_limit))
        return [worker.address for worker in staying if worker.address not in self.drains]

    async def _move_resident(self, address: str) -> None:
        # Not from the scheduler's pool, which drops its connections to a worker as it removes it.
        async with rpc(address, connection_args=self.scheduler.connection_args) as connection:
            outcome = await connection.locograd_drain(recipients=self._recipients()) or {}  # None without the service
        for client, where in outcome.items():
            record = self.records.get(client)
            if record and isinstance(where, str):
                record.recipients.add(where)
                record.workers.add(where)
                record.training.add(where)
            elif record:
                record.unplaced.append(where)
            elif isinstance(where, str):
                self._forget(where, client)

    async def _move_results(self, address: str) -> None:
        """Dask moves the futures of a worker that retires, but not those of one that `scale` or a signal closes."""
        if (worker := self.scheduler.workers.get(address)) and (recipients := self._recipients()):
            wanted = {
                task.key: [address]
                for task in worker.has_what
                if len(task.who_has) == 1 and any(client.client_key in self.records for client in task.who_wants or ())
            }
            if wanted:
                await self.scheduler.gather_on_worker(recipients[0], wanted)

    # Dask's hooks

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self.gone.discard(worker)  # one with a fixed port comes back at its old address

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == "all" and isinstance(msg, dict) and msg.get("action") == "remove-worker":
            self.frontiers.before_removal()  # the hook `remove_worker` comes too late
            self._unpin_exported()
            self.lost_keys = [*msg.get("lost-computed-tasks", ()), *msg.get("processing-tasks", ())]
            if msg.get("expected"):
                self.retired.add(msg["worker"])

    def _unpin_exported(self) -> None:
        """Whatever needs a lost one would wait for its worker for ever. On any other, its task raises an error."""
        tasks, live = self.scheduler.tasks, self.scheduler.workers
        pending, seen = [tasks[key] for key in self.exported if key in tasks], set()
        while pending:
            if (task := pending.pop()) not in seen and not any(held.address in live for held in task.who_has or ()):
                seen.add(task)
                pending += task.dependencies
                if not any(address in live for address in task.worker_restrictions or ()):
                    task.worker_restrictions = None

    def remove_worker(self, scheduler: Any, worker: str, *, stimulus_id: str, **_: Any) -> Any:
        """`retire_workers` waits for this, so a cluster manager ends the process only afterwards."""
        self.silences.pop(worker, None)
        lost, self.lost_keys = self.lost_keys, ()
        self.frontiers.after_removal(lost)
        was_retired = worker in self.retired
        self.retired.discard(worker)
        if not was_retired or worker in self.gone:
            return None
        if worker not in self.drains and any(worker in record.workers for record in self.records.values()):
            self.drains[worker] = self._spawn(self._drain(worker))
        if worker not in self.drains or stimulus_id.startswith("worker-close-gracefully"):
            return None  # a worker at the end of its lifetime waits for its drain by itself, as it closes
        return asyncio.wait([self.drains[worker]])

    def restart(self, scheduler: Any) -> None:
        self.gone.update(scheduler.workers)  # a restart is meant to clear everything

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        """An adaptive cluster sees no tasks in training, and would shrink to its minimum under it."""
        training = set().union(*(record.training for record in self.records.values()))
        return [worker for worker in workers if worker.address not in training]

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.frontiers.forget_all_of(client)
        if record := self.records.pop(client, None):
            for address in record.workers:
                self._forget(address, client)


async def _is_busy(dask_worker: Any) -> bool:
    """On a nanny, which Dask passes under that name: whether its worker's process is computing."""
    process = psutil.Process(dask_worker.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.sleep(_PROBE_SECONDS)
    return bool(sum(process.cpu_times()[:2]) - before > _BUSY_SHARE * _PROBE_SECONDS)
