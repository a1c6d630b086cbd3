"""What locograd runs on a worker's event loop: it holds each client's resident values and takes its calls."""

import asyncio
import inspect
import pickle
from dataclasses import dataclass, field

import cloudpickle
from distributed import Worker

from locograd._backend import HOST, Array
from locograd._runtime import dask_adapter, scratch
from locograd._runtime.crew import Crew, Step
from locograd._runtime.exchange import Disbanded
from locograd._runtime.freed_memory import give_back_if_short, keep_freed_memory
from locograd._runtime.holding import ResidentId
from locograd._runtime.shared_memory import Endpoint


def start_service(worker: Worker, budget: int) -> None:
    keep_freed_memory(budget)
    dask_adapter.install(worker, Service, give_back_if_short)


@dataclass
class Tenant:
    """One client's part of a worker. Its methods are the verbs that the client may send."""

    service: "Service"
    held: dict[ResidentId, Array] = field(default_factory=dict)
    crews: dict[str, Crew] = field(default_factory=dict)
    process: str = ""

    def hold(self, arrays: dict[ResidentId, Array]) -> None:
        self.held.update(arrays)

    def release(self, names: list[ResidentId], leases: tuple[scratch.LeaseName, ...] = ()) -> None:
        for name in names:
            self.held.pop(name, None)
        for lease in leases:
            scratch.drop(lease)

    def form_team(self, team: str, addresses: list[str], share_memory: bool, process: str) -> Endpoint | None:
        self.process = process
        self.crews[team] = Crew(self.service.worker, team, addresses, self.held, share_memory)
        self.service.crews[team] = self.crews[team]
        return self.crews[team].exchange.endpoint()

    def meet_team(self, team: str, ends: list[Endpoint | None]) -> set[int]:
        return self.crews[team].exchange.meet(ends)

    def start_team(self, team: str, reach: list[set[int]]) -> None:
        self.crews[team].start(reach)

    def disband_team(self, team: str) -> None:
        if crew := self.crews.pop(team, None):
            del self.service.crews[team]
            crew.stop()

    async def step(self, team: str, step: Step, released: list[ResidentId]) -> dict[int, Array]:
        self.release(released)
        if team not in self.crews:
            raise Disbanded
        return await asyncio.wrap_future(self.crews[team].submit(step))

    def leave(self) -> None:
        for team in list(self.crews):
            self.disband_team(team)
        self.held.clear()
        scratch.drop_all_of(self.process)
        HOST.pool.clear()


class Service:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.tenants: dict[str, Tenant] = {}
        self.crews: dict[str, Crew] = {}

    def tenant(self, client: str) -> Tenant:
        return self.tenants.get(client) or self.tenants.setdefault(client, Tenant(self))

    async def handle(self, client: str, verb: str, body: bytes) -> dict[str, bytes]:
        try:
            tenant = self.tenants.pop(client, Tenant(self)) if verb == "leave" else self.tenant(client)
            value = getattr(tenant, verb)(*(pickle.loads(body) if body else ()))
            return {"value": pickle.dumps(await value if inspect.isawaitable(value) else value)}
        except Exception as error:
            return {"failure": _pickled(error)}

    def deliver(self, team: str, step: int, parcel: int, arrays: list[Array]) -> None:
        if crew := self.crews.get(team):
            crew.exchange.deliver(step, parcel, arrays)

    def close(self) -> None:
        while self.tenants:
            self.tenants.popitem()[1].leave()


def _pickled(error: Exception) -> bytes:
    try:
        blob: bytes = cloudpickle.dumps(error)
        pickle.loads(blob)
    except Exception:
        return pickle.dumps(RuntimeError(repr(error)))
    return blob
