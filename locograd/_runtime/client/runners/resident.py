"""The client's side of the resident runner: plans and state stay on the workers, steps are short messages."""

import threading
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future as Promise
from functools import cache, partial
from typing import Any, NamedTuple

import cloudpickle

from locograd._backends.namespace import Array
from locograd._base.chunks import ChunkIndex, chunk_indices
from locograd._base.errors import LocaleLostError
from locograd._base.settings import setting
from locograd._graph.node import next_serial
from locograd._plan.data import Plan
from locograd._plan.key import Arrangement
from locograd._runtime.client.distributed_array import DistributedArray, ResidentId
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.progress import ClusterMeter
from locograd._runtime.client.session import Session
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import Locale
from locograd._runtime.dask import adapter
from locograd._runtime.recovery.replicas import ChunkCopy
from locograd._runtime.transport.control_pipe import Line
from locograd._runtime.transport.gpu_exchange import join_nccl_if_asked
from locograd._runtime.worker.step_executor import SECONDS, Step

_PLANS_ON_WORKERS = 32


class _Output(NamedTuple):
    """Where a plan makes one of its results."""

    arrangement: Arrangement
    addresses: dict[ChunkIndex, str]
    pieces: list[tuple[tuple[ChunkIndex, str], int]]


class _Script:
    """What is the same in every step that a team takes of one plan."""

    def __init__(self, plan: Plan, locales: list[Locale]) -> None:
        self.number, self.is_sent = next_serial(), False
        homes = [locales[piece.locale] for piece in plan.pieces]
        self.inputs = [(piece, slot, (cell, homes[piece].address)) for piece, (slot, cell) in plan.given.items()]
        self.outputs = []
        for edges, pieces in plan.results:
            addresses = {cell: homes[piece].address for cell, piece in zip(chunk_indices(edges), pieces, strict=True)}
            arrangement = Arrangement(edges, tuple(homes[piece].name for piece in pieces))
            self.outputs.append(_Output(arrangement, addresses, list(zip(addresses.items(), pieces, strict=True))))


class _Replies:
    """The workers' replies to a step. They give them only once, but several threads may wait for them."""

    def __init__(self, session: Session, collect: "Callable[[], dict[str, Any] | Promise[Any]]") -> None:
        self._session, self._collect, self._lock = session, cache(collect), threading.Lock()

    def wait(self) -> dict[str, Any]:
        with self._lock:
            answer = self._collect()
        return answer if isinstance(answer, dict) else self._session.receive(answer)


class ProcessGroup:
    """Workers that run one client's steps in order. Any failure disbands it, and the next step forms another."""

    def __init__(self, session: Session, locales: list[Locale]) -> None:
        self.session, self.name = session, uuid.uuid4().hex
        self.locales, self.addresses = locales, [locale.address for locale in locales]
        self.is_active = True
        self.steps = 0
        self._scripts: dict[Plan, _Script] = {}
        try:
            ends = self._call("form_team", self.addresses, bool(setting("shared-memory")), scratch.THIS_CLIENT)
            reach = self._call("meet_team", [for_workers for for_workers, _ in ends])
            lines = {address: end for address, (_, end) in zip(self.addresses, ends, strict=True)}
            self._line = Line.to(lines) if adapter.own_scheduler(session.client) else None
            join_nccl_if_asked(locales, self._call)
            self._call("start_team", reach)
        except BaseException:
            self.disband()
            raise

    def _call(self, verb: str, *arguments: Any) -> list[Any]:
        replies = self.session.call(verb, dict.fromkeys(self.addresses, (self.name, *arguments)))
        return [replies[address] for address in self.addresses]

    def disband(self) -> None:
        if self.is_active and self.session.is_open:
            for address in self.addresses:  # one by one, so that a dead worker holds up nobody
                self.session.send("disband_team", {address: (self.name,)})
        self.is_active = False
        self.session.invalidate_locales()

    def send(self, messages: dict[str, tuple[Step, list[ResidentId]]]) -> _Replies:
        """Start the next step."""
        session, line, number = self.session, self._line, self.steps
        self.steps += 1
        # From the first step, the scheduler learns which workers are training.
        if line and number and line.send(number, messages):
            adapter.mark_busy(session.client)
            ask = partial(session.send, "outcome", dict.fromkeys(self.addresses, (self.name, number)))
            return _Replies(session, lambda: line.receive(number) or ask())
        promise = session.send("step", {address: (self.name, *sent) for address, sent in messages.items()})
        return _Replies(session, lambda: promise)

    def script(self, plan: Plan) -> _Script:
        known = self._scripts.pop(plan, None)  # so that they stay in order of last use
        self._scripts[plan] = known or _Script(plan, self.locales)
        return self._scripts[plan]

    def plan_message(self, plan: Plan) -> tuple[int, bytes | None, int | None]:
        """The plan's number, the plan itself unless the workers have it, and one for them to forget."""
        script = self.script(plan)
        blob = None if script.is_sent else cloudpickle.dumps(plan)
        script.is_sent = True
        stale = self._scripts.pop(next(iter(self._scripts))) if len(self._scripts) > _PLANS_ON_WORKERS else None
        return script.number, blob, stale.number if stale and stale.is_sent else None


class ResidentExecution(Execution):
    again: Callable[[LocaleLostError], Execution] | None = None  # starts it afresh after a worker is lost

    def __init__(self, job: Job, team: ProcessGroup, replies: _Replies, kept: list[DistributedArray]) -> None:
        super().__init__(kept, [])
        self._job: Job | None = job  # its inputs must not be freed while it runs
        self._team, self._replies, self._number = team, replies, team.steps - 1
        self.failure: Exception | None = None
        self._seconds = 0.0
        for dist_array in kept:
            dist_array.pending = self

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
            self._settle()
        return self._values

    def _outcome(self, job: Job) -> list[Array]:
        session = self._team.session
        try:
            with ClusterMeter(job.plan, session, self._team.addresses, (self._team.name, self._number)):
                replies = self._replies.wait()
        except LocaleLostError as error:
            self._team.disband()
            if not self.again:
                raise
            loss = error
        except Exception as remote:
            job.fail(remote, session)
        else:
            self._seconds = float(max(reply[SECONDS] for reply in replies.values()))
            return job.values({piece: array for reply in replies.values() for piece, array in reply.items()})
        # A step never touches its inputs, so it can be run again. Later steps already refer to what it keeps.
        run = self.again(loss)
        try:
            values = run.result()
        except BaseException:
            run.abandon()
            raise
        for dist_array, equal in zip(self.kept, run.kept, strict=True):
            dist_array.become(equal)
        self._seconds = run.seconds_on_workers() or 0.0
        return values

    def abandon(self) -> None:
        if self._job:
            self._team.disband()
            self.failure = self.failure or LocaleLostError("the step that was to compute this was interrupted")
            self._job, self.again, self.kept = None, None, []

    def _settle(self) -> None:
        self._job = self.again = None
        for dist_array in self.kept:
            dist_array.pending = None

    def seconds_on_workers(self) -> float:
        return self._seconds


def run_resident(job: Job, session: Session, locales: list[Locale]) -> Execution:
    plan, addresses = job.plan, [locale.address for locale in locales]
    with session.lock:
        team: ProcessGroup | None = session.team
        if team is None or not team.is_active or team.addresses != addresses:
            for dist_array in job.inputs():
                if dist_array.pending:
                    dist_array.pending.result()
            job.check_inputs()
            if team := session.team:
                team.disband()
            team = session.team = ProcessGroup(session, locales)
        script, serial = team.script(plan), next_serial()
        given = _given(job, session, script)
        kept = []
        for spec, output in zip(job.specs[job.fetched :], script.outputs[job.fetched :], strict=True):
            kept.append(DistributedArray(spec, *output.arrangement))
            kept[-1].reside(session, output.addresses, {place: (serial, piece) for place, piece in output.pieces})
        try:
            common = (*team.plan_message(plan), serial, job.fetched, job.packed_arguments(plan.argument_slots))
            released = session.take_released()
            replies = team.send({at: (Step(team.steps, *common, given[at]), released.get(at, [])) for at in addresses})
        except BaseException:
            team.disband()  # it may have been told part of this
            raise
        return ResidentExecution(job, team, replies, kept)


def _given(job: Job, session: Session, script: _Script) -> dict[str, dict[int, ResidentId]]:
    """The names of the plan's inputs on each worker. Those that are not resident there yet become so."""
    given: dict[str, dict[int, ResidentId]] = defaultdict(dict)
    missing: dict[tuple[DistributedArray, ChunkIndex, str], ResidentId] = {}
    for piece, slot, place in script.inputs:
        name = job.payloads[slot].copies_on(session).resident.get(place)
        given[place[1]][piece] = name or missing.setdefault((job.payloads[slot], *place), (next_serial(), 0))
    if missing:
        for dist_array, _, _ in missing:
            if dist_array.pending:
                dist_array.pending.result()
        job.check_inputs()
        ChunkCopy(session, missing).wait()
    return given
