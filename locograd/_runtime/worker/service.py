"""What locograd runs on a worker's event loop: it holds each client's resident values and takes its calls."""

import contextlib
import inspect
import os
import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import cloudpickle
from distributed import Worker
from distributed.protocol.serialize import to_serialize
from distributed.system import MEMORY_LIMIT

from locograd._backends.namespace import HOST, Array
from locograd._base.errors import LocaleLostError
from locograd._runtime.client.distributed_array import ResidentId
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.progress_counter import counter_for
from locograd._runtime.dask import adapter
from locograd._runtime.transport.exchange import Disbanded
from locograd._runtime.transport.gpu_exchange import DeviceExchange
from locograd._runtime.transport.shared_memory import Endpoint
from locograd._runtime.worker import migration
from locograd._runtime.worker.devices import Report, release_idle_memory, report
from locograd._runtime.worker.memory import give_back_if_short, keep_freed_memory
from locograd._runtime.worker.step_executor import Step, StepExecutor


def start_service(worker: Worker) -> "Service":
    adapter.check_names(worker)
    keep_freed_memory(Locale("", "", "", _memory=adapter.memory_limit_of(worker) or MEMORY_LIMIT)._budget)
    adapter.install(worker, Service, give_back_if_short)
    service: Service = adapter.service_of(worker)
    return service


@dataclass
class ClientContext:
    """One client's part of a worker. Its methods are the verbs that the client may send."""

    service: "Service"
    client: str
    held: dict[ResidentId, Array] = field(default_factory=dict)
    inherited: dict[ResidentId, Array] = field(default_factory=dict)  # from workers that left, until claimed
    incoming: set[ResidentId] = field(default_factory=set)
    executors: dict[str, StepExecutor] = field(default_factory=dict)
    process: str = ""

    def tally(self, run: Hashable, cancel: bool = False) -> int:
        counter_for(run).is_cancelled |= cancel
        return counter_for(run).chunks

    def report_device(self) -> Report | None:
        return report(self.service.worker)

    def can_spill(self) -> bool:
        return adapter.can_spill(self.service.worker)

    def hold(self, arrays: dict[ResidentId, Array]) -> None:
        self.held.update(arrays)

    async def pull(self, sources: dict[str, dict[ResidentId, ResidentId]]) -> None:
        """Copy arrays from other workers: for each of them, the names to give and the names there."""
        self.incoming.update(*sources.values())
        for source, names in sources.items():
            try:
                arrays = await migration.pull(self.service.worker, source, self.client, list(names.values()))
            except OSError as error:
                raise LocaleLostError(f"worker {source} did not give a copy of what it holds: {error}") from None
            self.held.update({new: arrays[old] for new, old in names.items() if new in self.incoming})
            self.incoming.difference_update(names)

    def claim(self, names: list[ResidentId], parked: list[bytes]) -> set[ResidentId]:
        """Those of `names` that are here. Whatever else was inherited is no longer wanted."""
        inherited, self.inherited = self.inherited, {}
        for blob in parked:
            inherited |= pickle.loads(blob)
        self.held.update({name: inherited[name] for name in names if name in inherited})
        return {name for name in names if name in self.held}

    def release(self, names: list[ResidentId], leases: tuple[scratch.LeaseName, ...] = ()) -> None:
        for name in names:
            self.held.pop(name, None)
            self.incoming.discard(name)
        for lease in leases:
            scratch.drop(lease)

    def form_team(self, team: str, addresses: list[str], share_memory: bool, process: str) -> list[Endpoint | None]:
        """How the other workers of its host reach this one, and how a client there does."""
        self.process = process
        executor = StepExecutor(self.service.worker, team, addresses, self.held, self.release, share_memory)
        self.executors[team] = self.service.executors[team] = executor
        return [executor.exchange.endpoint(), executor.line.endpoint if executor.line else None]

    def meet_team(self, team: str, ends: list[Endpoint | None]) -> set[int]:
        return self.executors[team].exchange.meet(ends)

    def offer_nccl(self, team: str) -> bytes | None:
        return cast(DeviceExchange, self.executors[team].exchange).offer()

    def join_nccl(self, team: str, ticket: bytes) -> None:
        cast(DeviceExchange, self.executors[team].exchange).ticket = ticket

    def start_team(self, team: str, reach: list[set[int]]) -> None:
        self.executors[team].start(reach)

    def disband_team(self, team: str) -> None:
        if executor := self.executors.pop(team, None):
            del self.service.executors[team]
            executor.stop()

    async def step(self, team: str, step: Step, released: list[ResidentId]) -> dict[int, Array]:
        self.release(released)
        if team in self.executors:
            self.executors[team].submit(step)
        return await self.outcome(team, step.number)

    async def outcome(self, team: str, number: int) -> dict[int, Array]:
        if team not in self.executors:
            raise Disbanded
        return await self.executors[team].outcome(number)

    def stop(self) -> None:
        for team in list(self.executors):
            self.disband_team(team)

    def leave(self) -> None:
        self.stop()
        self.held.clear()
        self.inherited.clear()
        self.incoming.clear()
        scratch.drop_all_of(self.process)
        HOST.pool.clear()
        release_idle_memory(self.service.worker)


class Service:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.contexts: dict[str, ClientContext] = {}
        self.executors: dict[str, StepExecutor] = {}
        self._is_leaving = False
        scratch.worker_folder = os.path.dirname(worker.local_directory)  # it outlasts a worker in the client's process

    def context(self, client: str) -> ClientContext:
        return self.contexts.get(client) or self.contexts.setdefault(client, ClientContext(self, client))

    async def handle(self, client: str, verb: str, body: bytes) -> dict[str, bytes] | None:
        """A worker that is leaving answers as a lost one does, since what it took on now would go with it."""
        if self._is_leaving:
            return None
        try:
            context = (
                self.contexts.pop(client, ClientContext(self, client)) if verb == "leave" else self.context(client)
            )
            value = getattr(context, verb)(*(pickle.loads(body) if body else ()))
            reply = {"value": pickle.dumps(await value if inspect.isawaitable(value) else value)}
        except Exception as error:
            reply = {"failure": _pickled(error)}
        return None if self._is_leaving else reply

    def deliver(self, team: str, step: int, parcel: int, arrays: list[Array]) -> None:
        if executor := self.executors.get(team):
            executor.exchange.deliver(step, parcel, arrays)

    def give(self, client: str, names: list[ResidentId]) -> Any:
        """A crate with the first of `names`, as many as fit; None if one is missing."""
        held = self.contexts[client].held if client in self.contexts else {}
        if not all(tuple(name) in held for name in names):
            return None
        return to_serialize(next(migration.crates({(serial, piece): held[serial, piece] for serial, piece in names})))

    async def bequeath(self, heirs: list[str]) -> dict[str, str | bytes]:
        self._is_leaving = True
        adapter.stop_heartbeat(self.worker)
        estates = {}
        for client, context in self.contexts.items():
            context.stop()  # from here on, no step adds to what it holds
            if arrays := context.inherited | context.held:
                estates[client] = arrays
        return await migration.bequeath(self.worker, estates, heirs)

    async def inherit(self, client: str, crate: migration.Crate) -> bool:
        arrays = await crate.unpacked()
        if not self._is_leaving:
            self.context(client).inherited.update(arrays)
        return not self._is_leaving

    async def close(self) -> None:
        """Dask calls this while the worker can still be reached."""
        if self.contexts:
            with contextlib.suppress(OSError):  # without a scheduler, no client could find the state again
                await adapter.announce_leaving(self.worker)
        self._is_leaving = True
        while self.contexts:
            self.contexts.popitem()[1].leave()
        await adapter.finish_heartbeat(self.worker)


def _pickled(error: Exception) -> bytes:
    try:
        blob: bytes = cloudpickle.dumps(error)
        pickle.loads(blob)
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return blob
