"""Runs on a worker's event loop: holds each client's resident arrays, and answers its calls."""

import asyncio
import contextlib
import inspect
import os
import pickle
import socket
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import cloudpickle
from distributed import Worker
from distributed.protocol.serialize import to_serialize

from locograd._backends.cuda.nccl import NcclError
from locograd._backends.namespace import HOST, Array
from locograd._base.errors import LocaleLostError
from locograd._kernels import preload_kernels
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import GpuReport, budget_for
from locograd._runtime.common.messages import EVERY_PIECE, ResidentId, StepRequest
from locograd._runtime.common.progress_counter import counter_for
from locograd._runtime.dask import adapter, sockets
from locograd._runtime.shuffle.fetch import LOCAL_WORKERS, PageRequest
from locograd._runtime.shuffle.store import FragmentStore, open_store
from locograd._runtime.transport.exchange import StepAborted
from locograd._runtime.transport.rounds import MessageId
from locograd._runtime.transport.shared_memory import Endpoint
from locograd._runtime.worker.devices import release_idle_memory, report_gpu
from locograd._runtime.worker.memory import keep_freed_memory, release_if_short
from locograd._runtime.worker.migration import ArrayBatch, drain, next_batch, pull
from locograd._runtime.worker.shuffles import ask_for_page, give_page
from locograd._runtime.worker.step_executor import StepExecutor

_Requests: TypeAlias = list[tuple[StepRequest, list[ResidentId]]]  # each with the names that it releases
_Fetched: TypeAlias = dict[int, Array]


def start_service(worker: Worker, client: str) -> None:
    adapter.install(worker, Service, release_if_short)
    adapter.service_of(worker).context(client)


@dataclass
class ClientContext:
    """What a worker holds for one client. Its methods are the verbs of `Session.call`."""

    service: "Service"
    client: str
    held: dict[ResidentId, Array] = field(default_factory=dict)
    inherited: dict[ResidentId, Array] = field(default_factory=dict)  # from workers that left, until claimed
    incoming: set[ResidentId] = field(default_factory=set)
    executors: dict[str, StepExecutor] = field(default_factory=dict)
    shuffles: dict[str, FragmentStore] = field(default_factory=dict)
    process: str = ""

    def progress(self, key: Hashable, cancel: bool = False) -> int:
        counter_for(key).is_cancelled |= cancel
        return counter_for(key).chunks

    def report_device(self) -> GpuReport | None:
        return report_gpu(self.service.worker)

    async def preload_kernels(self) -> None:
        await asyncio.to_thread(preload_kernels)

    def can_spill(self) -> bool:
        return adapter.can_spill(self.service.worker)

    def hold(self, arrays: dict[ResidentId, Array]) -> None:
        self.held.update(arrays)

    async def pull(self, sources: dict[str, dict[ResidentId, ResidentId]]) -> None:
        """Copy arrays from other workers: for each of them, the names to give and the names there."""
        self.incoming.update(*sources.values())
        for source, names in sources.items():
            try:
                arrays = await pull(self.service.worker, source, self.client, list(names.values()))
            except OSError as error:
                raise LocaleLostError(f"worker {source} did not give a copy of what it holds: {error}") from None
            self.held.update({new: arrays[old] for new, old in names.items() if new in self.incoming})
            self.incoming.difference_update(names)

    def claim(self, names: list[ResidentId], unplaced: list[bytes]) -> set[ResidentId]:
        """Returns those of `names` that are here. Whatever else was drained to this worker is dropped."""
        inherited, self.inherited = self.inherited, {}
        for blob in unplaced:
            inherited |= pickle.loads(blob)
        self.held.update({name: inherited[name] for name in names if name in inherited})
        return {name for name in names if name in self.held}

    def release(self, names: list[ResidentId], leases: tuple[scratch.LeaseName, ...] = ()) -> None:
        if whole := {serial for serial, piece in names if piece == EVERY_PIECE}:
            names = names + [name for name in list(self.held) if name[0] in whole]
        for name in names:
            self.held.pop(name, None)
            self.incoming.discard(name)
        for lease in leases:
            scratch.drop(lease)

    def open_shuffles(self, name: str) -> None:
        self.shuffles[name] = open_store(name)

    async def close_shuffles(self, name: str) -> None:
        if store := self.shuffles.pop(name, None):
            await asyncio.to_thread(store.close)  # freeing a large file would stop the heartbeat

    def create_group(self, group: str, addresses: list[str], share_memory: bool, process: str) -> Endpoint | None:
        """Returns the endpoint by which the other workers of this host reach this one."""
        self.process = process
        executor = StepExecutor(self.service.worker, group, addresses, self.held, self.release, share_memory)
        self.executors[group] = self.service.executors[group] = executor
        return shared.endpoint if (shared := executor.exchange.shared) else None

    def connect_group(self, group: str, ends: list[Endpoint | None]) -> set[int]:
        return shared.attach(ends) if (shared := self.executors[group].exchange.shared) else set()

    def load_nccl(self, group: str) -> bytes:
        return self.executors[group].load_nccl()

    async def join_nccl(self, group: str, nccl_id: bytes, seconds: float) -> None:
        """Behind a firewall it would try for long. `leave_nccl` then ends the thread."""
        if nccl := self.executors[group].nccl:
            try:
                await asyncio.wait_for(asyncio.to_thread(nccl.join, nccl_id), seconds)
            except TimeoutError:
                raise NcclError(f"it has not connected in {seconds:g} s") from None

    def leave_nccl(self, group: str) -> None:
        self.executors[group].leave_nccl()

    def start_group(self, group: str, reach: list[set[int]]) -> None:
        self.executors[group].start(reach)

    def destroy_group(self, group: str) -> None:
        if executor := self.executors.pop(group, None):
            del self.service.executors[group]
            executor.stop()

    async def step(self, group: str, again: _Requests, step: StepRequest, released: list[ResidentId]) -> _Fetched:
        return (await self.steps(group, again, [step], released))[0]

    async def steps(
        self, group: str, again: _Requests, steps: list[StepRequest], released: list[ResidentId]
    ) -> list[_Fetched]:
        self._submit(group, again)
        self._submit(group, [(steps[0], released), *((step, []) for step in steps[1:])], is_direct=False)
        return [await self.outcome(group, [], step.number) for step in steps]

    async def outcome(self, group: str, again: _Requests, number: int) -> _Fetched:
        """`again` are the requests that the control connection may have lost."""
        self._submit(group, again)
        if group not in self.executors:
            raise StepAborted
        return await self.executors[group].outcome(number)

    def _submit(self, group: str, requests: _Requests, is_direct: bool = True) -> None:
        for step, released in requests:
            if group in self.executors:
                self.executors[group].submit(step, released, is_direct)
            else:
                self.release(released)

    def stop(self) -> None:
        for group in list(self.executors):
            self.destroy_group(group)

    def leave(self) -> None:
        self.stop()
        self.held.clear()
        self.inherited.clear()
        self.incoming.clear()
        while self.shuffles:
            self.shuffles.popitem()[1].close()
        scratch.drop_all_of(self.process)
        HOST.release_idle_memory()
        release_idle_memory(self.service.worker)


class Service:
    """locograd's extension of a Dask worker. `handle` takes clients' calls; other workers and Dask make the rest."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.contexts: dict[str, ClientContext] = {}
        self.executors: dict[str, StepExecutor] = {}
        self._is_leaving = False
        sockets.accept(worker, self._taker_for)
        LOCAL_WORKERS[worker.contact_address or worker.address] = partial(ask_for_page, worker)
        keep_freed_memory(budget_for(adapter.memory_limit_of(worker)))
        scratch.worker_folder = os.path.dirname(worker.local_directory)  # it outlasts a worker in the client's process

    def context(self, client: str) -> ClientContext:
        return self.contexts.get(client) or self.contexts.setdefault(client, ClientContext(self, client))

    async def handle(self, client: str, verb: str, body: bytes) -> dict[str, bytes] | None:
        """A worker that is leaving answers as a lost one does, since what it took on now would go with it."""
        if self._is_leaving:
            return None
        try:
            context = self.context(client)
            if verb == "leave":
                del self.contexts[client]
            value = getattr(context, verb)(*(pickle.loads(body) if body else ()))
            reply = {"value": pickle.dumps(await value if inspect.isawaitable(value) else value)}
        except Exception as error:
            reply = {"failure": _pickle_error(error)}
        return None if self._is_leaving else reply

    def _taker_for(self, group: str, sender: int | None) -> Callable[[socket.socket], None] | None:
        return partial(executor.adopt, sender) if (executor := self.executors.get(group)) else None

    def deliver(self, group: str, name: tuple[int, int, int, int], message: Array) -> None:
        if executor := self.executors.get(group):
            executor.exchange.deliver(MessageId(*name), message)

    def give(self, client: str, names: list[ResidentId], start: int) -> Any:
        """Returns the `next_batch` of `names`; None if one is missing."""
        held = self.contexts[client].held if client in self.contexts else {}
        if not all(tuple(name) in held for name in names):
            return None
        return to_serialize(next_batch({(serial, piece): held[serial, piece] for serial, piece in names}, start))

    async def fragments(self, request: PageRequest) -> Any:
        return await give_page(request)

    async def drain(self, recipients: list[str]) -> dict[str, str | bytes]:
        """Moves all resident arrays to other workers, before this one leaves."""
        self._is_leaving = True
        adapter.stop_heartbeat(self.worker)
        by_client = {}
        for client, context in self.contexts.items():
            context.stop()  # from here on, no step adds to what it holds
            if arrays := context.inherited | context.held:
                by_client[client] = arrays
        return await drain(self.worker, by_client, recipients)

    async def inherit(self, client: str, batch: ArrayBatch) -> bool:
        arrays = await batch.unpack()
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
        LOCAL_WORKERS.pop(self.worker.contact_address or self.worker.address, None)
        await adapter.finish_heartbeat(self.worker)


def _pickle_error(error: Exception) -> bytes:
    try:
        blob: bytes = cloudpickle.dumps(error)
        pickle.loads(blob)
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return blob
