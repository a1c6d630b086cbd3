"""The runner for training steps: plans and state stay on the workers, and each step is one short message."""

import math
import threading
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future as Promise
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from locograd._backends.cuda.nccl import NcclError
from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, chunk_indices
from locograd._base.errors import DeviceError, LocaleLostError
from locograd._base.settings import seconds, setting
from locograd._graph.node import next_serial
from locograd._plan.data import Plan
from locograd._plan.key import Arrangement
from locograd._runtime.client.chunk_copy import ChunkCopy
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.progress import ClusterProgress
from locograd._runtime.client.session import Session
from locograd._runtime.common import scratch
from locograd._runtime.common.execute import OpFailure
from locograd._runtime.common.locales import Locale
from locograd._runtime.common.messages import CHECKSUMS, SECONDS, ResidentId, StepRequest, pack_arguments
from locograd._runtime.common.plan_parts import pack_parts
from locograd._runtime.dask import adapter, sockets
from locograd._runtime.transport.control import ClientControl

_Collect = Callable[[], dict[str, Any] | Promise[Any]]  # gives a step's replies, or a call that will
_PLANS_ON_WORKERS = 32
_BY_HOST = "transfers go through the host instead"
_MOST_CONNECTIONS = 64  # a user's process may have few descriptors
_MOST_UNSEEN = 2.0  # seconds without a step by the scheduler, which would take the cluster for idle
# If it is over 1, a step is held back until there are so many, or until somebody waits for it.
STEPS_IN_A_MESSAGE = ContextVar("steps_in_a_message", default=1)


class _PlacedPlan:
    """A plan's inputs and results, with their workers' addresses: what is the same in every step of it."""

    def __init__(self, plan: Plan, locales: list[Locale]) -> None:
        self.number, self.is_sent = next_serial(), False
        homes = [locales[piece.locale] for piece in plan.pieces]
        self.inputs = [(piece, slot, (index, homes[piece].address)) for piece, (slot, index) in plan.given.items()]
        self.outputs = []
        for edges, pieces in plan.results:
            addresses = {index: homes[piece].address for index, piece in zip(chunk_indices(edges), pieces, strict=True)}
            arrangement = Arrangement(edges, tuple(homes[piece].name for piece in pieces))
            self.outputs.append((arrangement, addresses, list(zip(addresses.items(), pieces, strict=True))))

    def results(self, job: Job, session: Session, serial: int) -> list[DistributedArray]:
        """Arrays for what the step with this serial number keeps."""
        kept = []
        for spec, (layout, homes, pieces) in zip(job.specs[job.fetched :], self.outputs[job.fetched :], strict=True):
            kept.append(DistributedArray(spec, *layout))
            kept[-1].mark_resident(session, homes, {place: (serial, piece) for place, piece in pieces})
        return kept


class _Batch:
    """Steps, of any plans, that go to each worker in one message."""

    def __init__(self, session: Session, send: Callable[[Mapping[str, tuple[Any, ...]]], "Promise[Any]"]) -> None:
        self._session, self._send = session, send
        self._steps: list[dict[str, tuple[StepRequest, list[ResidentId]]]] = []
        self._promise: Promise[Any] | None = None
        self._replies: dict[str, Any] = {}
        self._lock = threading.Lock()  # any thread may wait for a step

    def add(self, messages: dict[str, tuple[StepRequest, list[ResidentId]]], most: int) -> _Collect | None:
        """None if the message has gone."""
        with self._lock:
            if self._promise:
                return None
            self._steps.append(messages)
            collect = partial(self._replies_to, len(self._steps) - 1)
        if len(self._steps) >= most:
            self.send()
        return collect

    def send(self) -> "Promise[Any]":
        with self._lock:
            if not self._promise:
                own = {at: [step[at] for step in self._steps] for at in (self._steps or [{}])[0]}
                self._promise = self._send(
                    {at: ([r for r, _ in sent], [n for _, names in sent for n in names]) for at, sent in own.items()}
                )
                self._steps = []
            return self._promise

    def _replies_to(self, position: int) -> dict[str, Any]:
        try:
            self._replies = self._replies or self._session.receive(self.send())
        except OpFailure as error:  # the steps run again one by one, which finds the one to blame
            raise LocaleLostError("a step failed that was sent along with this one") from error
        return {address: replies[position] for address, replies in self._replies.items()}


class ProcessGroup:
    """Workers that run one client's steps in order. Any failure destroys it, and the next step creates another."""

    def __init__(self, session: Session, locales: list[Locale]) -> None:
        self.session, self.name = session, uuid.uuid4().hex
        self.locales, self.addresses = locales, [locale.address for locale in locales]
        self.is_active = True
        self.steps = 0
        self._placed: dict[Plan, _PlacedPlan] = {}
        self._control: ClientControl | None = None
        self._connecting: Promise[None] | None = None
        self._batch: _Batch | None = None
        self._seen = -math.inf  # when the scheduler last passed on a step
        try:
            ends = self._call("create_group", self.addresses, bool(setting("shared-memory")), scratch.THIS_CLIENT)
            reach = self._call("connect_group", ends)
            if len(locales) <= _MOST_CONNECTIONS:  # nothing waits for this, since a firewall may swallow it
                self._connecting = adapter.start_on_loop(session.client, self._connect())
            if len(locales) > 1 and ((nccl := setting("nccl")) or nccl is None):
                self._join_nccl(bool(nccl))
            self._call("start_group", reach)
        except BaseException:
            self.destroy()
            raise

    def _call(self, verb: str, *arguments: Any) -> list[Any]:
        replies = self.session.call(verb, dict.fromkeys(self.addresses, (self.name, *arguments)))
        return [replies[address] for address in self.addresses]

    async def _connect(self) -> None:
        try:
            opened = await sockets.open_from_client(self.session.client, self.addresses, group=self.name, sender=None)
            self._control = ClientControl(dict(zip(self.addresses, opened, strict=True))) if opened else None
        except Exception as error:  # nobody waits for this
            warnings.warn(f"steps will go by the scheduler, which is slower: {error!r}", stacklevel=1)

    def _join_nccl(self, is_asked_for: bool) -> None:
        """Unasked, it is used only where it takes nothing away: TLS does not cover its connections."""
        if len({(locale.host, locale._gpu) for locale in self.locales if locale._gpu}) < len(self.locales):
            if is_asked_for:
                warnings.warn(f"locograd.nccl is set, but each locale needs a GPU of its own; {_BY_HOST}", stacklevel=2)
        elif is_asked_for or all(address.startswith("tcp://") for address in self.addresses):
            try:
                self._call("join_nccl", self._call("load_nccl")[0], seconds("locale-timeout"))
            except (NcclError, DeviceError) as error:
                self._call("leave_nccl")
                advice = "NCCL_DEBUG=WARN on the workers says more; set locograd.nccl to False not to try it"
                warnings.warn(f"NCCL could not start ({error}); {_BY_HOST}. {advice}", stacklevel=2)

    def destroy(self) -> None:
        if self._connecting and self.session.is_open:
            self._connecting.cancel()
        if self.is_active and self.session.is_open:
            for address in self.addresses:  # one by one, so that a dead worker holds up nobody
                self.session.send("destroy_group", {address: (self.name,)})
            self._send_batch()  # for the names that it releases
        self.is_active, self._control = False, None
        self.session.invalidate_locales()

    def send(self, messages: dict[str, tuple[StepRequest, list[ResidentId]]]) -> _Collect:
        """Starts the next step."""
        control, number = self._control, self.steps
        self.steps += 1
        if (most := STEPS_IN_A_MESSAGE.get()) > 1:
            while not (collect := self._batch and self._batch.add(messages, most)):
                self._batch = _Batch(self.session, partial(self._by_scheduler, "steps"))
            return collect
        self._send_batch()
        # From the first step, the scheduler learns which workers are training.
        if control and time.monotonic() - self._seen < _MOST_UNSEEN and control.send(number, messages):
            adapter.mark_busy(self.session.client)
            ask = partial(self._by_scheduler, "outcome", dict.fromkeys(self.addresses, (number,)))
            return cache(lambda: control.receive(number) or ask())
        self._seen = time.monotonic()
        promise = self._by_scheduler("step", messages)
        return lambda: promise

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch:
            batch.send()

    def _by_scheduler(self, verb: str, messages: Mapping[str, tuple[Any, ...]]) -> "Promise[Any]":
        """Steps run in order, so an answer would never come if an earlier request had been lost."""
        again = control.take_unconfirmed() if (control := self._control) else []
        calls = {at: (self.name, [each[at] for each in again], *sent) for at, sent in messages.items()}
        return self.session.send(verb, calls)

    def send_steps(
        self, steps: Mapping[str, Sequence[Any]], released: Mapping[str, list[ResidentId]]
    ) -> Callable[[], list[dict[str, Any]]]:
        """Starts the next steps, by one message to each worker. Returns a function that waits for their replies."""
        session, count = self.session, len(steps[self.addresses[0]])
        if count == 1:
            collect = self.send({address: (steps[address][0], released[address]) for address in self.addresses})
            return lambda: [answer if isinstance(answer := collect(), dict) else session.receive(answer)]
        self.steps += count
        self._send_batch()
        promise = self._by_scheduler("steps", {at: (steps[at], released[at]) for at in self.addresses})

        def wait() -> list[dict[str, Any]]:
            replies = session.receive(promise)
            return [dict(zip(replies, each, strict=True)) for each in zip(*replies.values(), strict=True)]

        return wait

    def place(self, plan: Plan) -> _PlacedPlan:
        known = self._placed.pop(plan, None)  # so that they stay in order of last use
        self._placed[plan] = known or _PlacedPlan(plan, self.locales)
        return self._placed[plan]

    def plan_message(self, plan: Plan) -> tuple[int, Sequence[bytes | None], int | None]:
        """The plan's number, each worker's part of it unless they have that, and a plan for them to forget."""
        placed = self.place(plan)
        parts = [None] * len(self.addresses) if placed.is_sent else pack_parts(plan)
        placed.is_sent = True
        stale = self._placed.pop(next(iter(self._placed))) if len(self._placed) > _PLANS_ON_WORKERS else None
        return placed.number, parts, stale.number if stale and stale.is_sent else None


class ResidentExecution(Execution):
    """A step that may still be running. If a worker is lost, it is run again on the others."""

    retry: Callable[[LocaleLostError], Execution] | None = None  # starts it afresh, once a worker is lost

    def __init__(
        self, job: Job, group: ProcessGroup, collect: _Collect, kept: list[DistributedArray], serial: int
    ) -> None:
        super().__init__(kept, [])
        self.serial = serial  # in the names of what it keeps
        self._job: Job | None = job  # its inputs must not be freed while it runs
        self._group, self._collect, self._number = group, collect, group.steps - 1
        self._lock = threading.Lock()  # workers reply only once, but several threads may wait
        self.failure: Exception | None = None
        self._seconds = 0.0
        for dist_array in kept:
            dist_array.pending = self

    def running(self) -> tuple[Job, ProcessGroup] | None:
        return (self._job, self._group) if self._job else None

    def result(self) -> list[Array]:
        if self.failure:
            raise self.failure
        if job := self._job:
            try:
                self._values = self._outcome(job)
            except Exception as error:
                self.failure = error
                self.abandon()
                raise
            self._job = self.retry = None
            for dist_array in self.kept:
                dist_array.pending = None
        return self._values

    def _outcome(self, job: Job) -> list[Array]:
        session = self._group.session
        try:
            with ClusterProgress(job.plan, session, self._group.addresses, (self._group.name, self._number)):
                with self._lock:
                    answer = self._collect()
                replies = answer if isinstance(answer, dict) else session.receive(answer)
        except LocaleLostError as error:
            self._group.destroy()
            if not self.retry:
                raise
            loss = error
        except Exception as remote:
            job.fail(remote, session)
        else:
            self._seconds = float(max(reply[SECONDS] for reply in replies.values()))
            self.checksums[:] = checksums_in(replies)
            return job.values({piece: array for reply in replies.values() for piece, array in reply.items()})
        # A step never touches its inputs, so it can be run again. Later steps already refer to what it keeps.
        execution = self.retry(loss)
        values = execution.wait()
        for dist_array, equal in zip(self.kept, execution.kept, strict=True):
            dist_array.become(equal)
        self.checksums[:] = execution.checksums
        self._seconds = execution.seconds_on_workers() or 0.0
        return values

    def abandon(self) -> None:
        if self._job:
            self._group.destroy()
            self.failure = self.failure or LocaleLostError("the step that was to compute this was interrupted")
            self._job, self.retry, self.kept = None, None, []

    def seconds_on_workers(self) -> float:
        return self._seconds


def checksums_in(replies: Mapping[str, Any]) -> bytes:
    return b"".join(reply.get(CHECKSUMS, b"") for reply in replies.values())


def run_resident(job: Job, session: Session, locales: list[Locale]) -> Execution:
    plan, addresses = job.plan, [locale.address for locale in locales]
    with session.lock:
        group: ProcessGroup | None = session.group
        if group is None or not group.is_active or group.addresses != addresses:
            job.check_inputs(wait=True)
            if group := session.group:
                group.destroy()
            group = session.group = ProcessGroup(session, locales)
        placed, serial = group.place(plan), next_serial()
        given = _resident_inputs(job, session, placed)
        kept = placed.results(job, session, serial)
        try:
            number, parts, stale = group.plan_message(plan)
            common = (stale, serial, job.fetched, pack_arguments(job.payloads, plan.argument_slots))
            released = session.take_released()
            collect = group.send(
                {
                    at: (StepRequest(group.steps, number, part, *common, given[at]), released[at])
                    for at, part in zip(addresses, parts, strict=True)
                }
            )
        except BaseException:
            group.destroy()  # it may have been told part of this
            raise
        return ResidentExecution(job, group, collect, kept, serial)


def _resident_inputs(job: Job, session: Session, placed: _PlacedPlan) -> dict[str, dict[int, ResidentId]]:
    """The names of the plan's inputs on each worker. Those that are not resident there yet become so."""
    given: dict[str, dict[int, ResidentId]] = defaultdict(dict)
    missing: dict[tuple[DistributedArray, ChunkIndex, str], ResidentId] = {}
    for piece, slot, place in placed.inputs:
        name = job.payloads[slot].copies_on(session).resident.get(place)
        given[place[1]][piece] = name or missing.setdefault((job.payloads[slot], *place), (next_serial(), 0))
    if missing:
        for dist_array, _, _ in missing:
            if dist_array.pending:
                dist_array.pending.result()
        job.check_inputs()
        ChunkCopy(session, missing).wait()
    return given
