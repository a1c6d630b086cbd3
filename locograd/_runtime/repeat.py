"""Repeats a step on its own results, with other arguments each time, and with no work on the client for each array.

The results pass from step to step on the workers, and get distributed arrays only when those are asked for. Without a
process group, or after a failure, each step goes through `dispatch.start`, which recovers or names the cause.
"""

import math
import pickle
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from locograd._backends.namespace import Array
from locograd._base.errors import LocaleLostError
from locograd._base.settings import interval
from locograd._graph import Node
from locograd._graph.node import Origin, next_serial
from locograd._plan.key import Description, Structure
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.runners.resident import ProcessGroup, ResidentExecution, checksums_in
from locograd._runtime.client.stopwatch import PROFILING
from locograd._runtime.common.messages import EVERY_PIECE, SECONDS, pack_arguments
from locograd._runtime.common.repeats import RepeatRequest, StepTemplate
from locograd._runtime.dispatch import start
from locograd._runtime.recovery.recipe import nodes_of
from locograd._runtime.recovery.recorder import recorder_of
from locograd._runtime.recovery.verify import Diverged, run_verified

_MOST_IN_A_MESSAGE = 32
_SECONDS_IN_A_MESSAGE = 2.0  # of work. Ctrl-C loses it, and a progress bar stands still for it
_BYTES_IN_A_MESSAGE = 64 << 20  # of results on a worker, which stay until their step is known to be sound
_BYTES_IN_A_MESSAGE_TO_GPUS = 1 << 30  # whose steps are over before a message has passed the scheduler
_KEPT_BESIDES = 3  # generations of the state, besides those of two messages
_MOST_UNLOGGED = 256  # steps


class Outcome(NamedTuple):
    values: list[Array]
    ended: float  # by `time.perf_counter`
    seconds: float  # that the locales took


class _Graph(NamedTuple):
    """A step without its values. Its outputs are what it fetches, what it keeps, and then any others."""

    structure: Structure
    origins: Sequence[Origin]
    fetched: int
    carried: Sequence[Sequence[int]]  # for each result that is kept, the slots that take it in the next step
    varying: Sequence[int]  # the slots of a step's arguments

    def nodes(self, fixed: Mapping[int, Any], state: Sequence[Any], arguments: Sequence[Any]) -> list[Node]:
        known = {**fixed, **dict(zip(self.varying, arguments, strict=True))}
        known |= {slot: value for slots, value in zip(self.carried, state, strict=True) for slot in slots}
        payloads = list(map(known.get, range(len(self.structure.entries))))
        return nodes_of(self.structure, payloads, self.origins, self.structure.outputs)

    def run(self, fixed: Mapping[int, Any], state: Sequence[Any], arguments: Sequence[Any]) -> Execution:
        nodes = self.nodes(fixed, state, arguments)
        execution = start(nodes[: self.fetched], nodes[self.fetched :][: len(state)], repeated=True)
        execution.wait()
        return execution

    def replay(self, slots: Sequence[int], steps: int, inputs: list[Any], payloads: list[Any]) -> list[Any]:
        """`inputs` are the state and the fixed arrays; `payloads` the other fixed values, then each step's."""
        state, arrays = inputs[: len(self.carried)], inputs[len(self.carried) :]
        at, fixed = len(slots) - len(arrays), dict(zip(slots, [*arrays, *payloads], strict=False))
        for _ in range(steps):
            state = self.run(fixed, state, payloads[at : (at := at + len(self.varying))]).kept
        return state


class Repetition:
    """The steps 1, 2, ... after the step `first`, which has just started. One thread at a time may use it."""

    def __init__(
        self,
        first: Execution,
        description: Description,
        fetched: int,
        carried: Sequence[Sequence[int]],
        varying: Sequence[int],
    ) -> None:
        self._graph = _Graph(description.structure, description.origins, fetched, carried, varying)
        changing = {*varying, *(slot for slots in carried for slot in slots)}
        payloads = enumerate(description.payloads)
        self._fixed = {slot: value for slot, value in payloads if value is not None and slot not in changing}
        self._first: Execution | None = first
        self._states = {0: first.kept}  # of the steps whose results have distributed arrays
        self._arguments: dict[int, Sequence[Any]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._checksums: dict[int, bytes] = {}  # of the steps that are not logged yet
        self._added = self._ended = 0
        self._every = interval("spare-every")
        self._began = self._logged = time.time_ns()
        self._workers = _Workers.of(first, self._graph)

    @property
    def steps_in_a_message(self) -> int:
        return self._workers.steps_in_a_message if self._workers else 1

    def add(self, arguments: Sequence[Any]) -> int:
        """Adds a step, and returns its number. It starts once a message is full, or somebody waits for it."""
        step = self._added + 1
        self._arguments[step], self._added = arguments, step
        if self._workers and step - self._workers.sent >= self.steps_in_a_message:
            self._with_workers(self._send)
        return step

    def outcome(self, step: int) -> Outcome:
        """Waits for a step."""
        if self._first:
            self._first.result()
            self._first = None
        while self._ended < step:
            if self._workers and self._workers.is_working:
                self._with_workers(self._receive if self._workers.sent > self._ended else self._send)
                continue
            began, number = time.perf_counter(), self._ended + 1
            execution = self._graph.run(self._fixed, self.state(number - 1), self._arguments[number])
            ended = time.perf_counter()
            self._states[number] = execution.kept
            self._outcomes[number] = Outcome(execution.result(), ended, execution.seconds_on_workers() or ended - began)
            self._ended = number
        return self._outcomes[step]

    def state(self, step: int) -> list[DistributedArray]:
        """Waits for a step, and gives the results that it keeps."""
        if step not in self._states:
            self.outcome(step)
        if step not in self._states:
            base = max(number for number in self._states if number < step)
            arrays = {slot: value for slot, value in self._fixed.items() if isinstance(value, DistributedArray)}
            others = {slot: value for slot, value in self._fixed.items() if slot not in arrays}
            inputs, payloads = [*self._states[base], *arrays.values()], list(others.values())
            payloads += [value for number in range(base + 1, step + 1) for value in self._arguments[number]]
            replay = partial(self._graph.replay, [*arrays, *others], step - base)
            checksums = b"".join(self._checksums[number] for number in range(base + 1, step + 1))
            assert self._workers is not None
            session = self._workers.group.session
            with session.lock:  # arrays that are made later would not hear of a worker's restart, nor of its drain
                state = self._workers.claim(step) if session.departures == self._workers.departures else None
            if state is None:
                try:
                    state = run_verified(partial(replay, inputs, payloads), checksums, payloads)
                except LocaleLostError as error:  # whoever uses them is told that they are lost
                    if (state := self._workers.claim(step)) is None:
                        raise
                    if isinstance(error, Diverged):
                        recorder_of(session).diverged = time.time_ns()
                        for dist_array in state:
                            dist_array.gap = str(error)
            else:
                recorder_of(session).record_steps(
                    inputs,
                    state,
                    replay,
                    steps=step - base,
                    payloads=payloads,
                    checksums=checksums,
                    started=self._began,
                )
            self._states[step] = state
        return self._states[step]

    def other_outputs(self, step: int) -> list[Node]:
        """Lazy nodes for what the description has beyond a step's results, such as its gradients."""
        nodes = self._graph.nodes(self._fixed, self.state(step - 1), self._arguments[step])
        return nodes[self._graph.fetched + len(self._graph.carried) :]

    def forget_before(self, step: int) -> None:
        """Nobody will ask for earlier ones. Now and then this one gets arrays, for the log and the replicas."""
        base = max(number for number in self._states if number <= step)
        if step - base >= _MOST_UNLOGGED or (time.time_ns() - self._logged) / 1e9 >= self._every:
            self.state(base := step)
            self._logged = time.time_ns()
        unlogged = (self._arguments, base + 1), (self._checksums, base + 1)
        for table, first in ((self._states, base), *unlogged, (self._outcomes, step)):
            while table and (oldest := min(table) if table is self._states else next(iter(table))) < first:
                del table[oldest]
        if self._workers:
            self._workers.release_before(step)

    def abandon(self) -> None:
        """Stops the steps that are still running."""
        if self._workers and self._workers.is_working and self._workers.sent > self._ended:
            self._workers.stop()

    def _with_workers(self, action: Callable[["_Workers"], None]) -> None:
        assert self._workers is not None
        try:
            if self._workers.is_working:
                action(self._workers)
        except BaseException as error:
            self._workers.stop()
            if not isinstance(error, Exception):
                raise

    def _send(self, workers: "_Workers") -> None:
        workers.send([self._arguments[step] for step in range(workers.sent + 1, self._added + 1)])

    def _receive(self, workers: "_Workers") -> None:
        received = dict(enumerate(workers.receive(), self._ended + 1))
        outcomes = {step: outcome for step, (outcome, _) in received.items()}
        self._checksums |= {step: checksums for step, (_, checksums) in received.items()}
        self._outcomes |= outcomes
        self._ended = max(outcomes)


class _Workers:
    """The messages of a repetition to one process group, and the results that no distributed array owns."""

    def __init__(self, job: Job, group: ProcessGroup, serial: int, varying: Sequence[int], most: int) -> None:
        self.group = group
        self.is_working, self.sent, self.steps_in_a_message = True, 0, 1
        self.templates: dict[str, bytes] = {}
        self._job = replace(job, payloads=[])
        self._placed, self._most = self.group.place(job.plan), most
        self._slots = [(at, slot) for at, slot in enumerate(varying) if slot in job.plan.argument_slots]
        self._previous, self.departures = serial, self.group.session.departures
        self._serials: dict[int, int] = {}  # by step
        self._messages: deque[Callable[[], list[dict[str, Any]]]] = deque()
        self._idle_since = time.perf_counter()
        self._release = partial(_release, self.group.session.released, self.group.addresses)
        weakref.finalize(self, self._release, self._serials.values())

    @staticmethod
    def of(first: Execution, graph: _Graph) -> "_Workers | None":
        """None unless the plan can take its own results where they are, and several generations of them fit."""
        if not isinstance(first, ResidentExecution) or not (running := first.running()) or PROFILING.stopwatch:
            return None
        job, group = running
        entries = job.key.structure.entries
        if graph.structure.entries[: len(entries)] != entries:
            return None
        nbytes = 1 + sum(s.nbytes // (len(group.addresses) if s.is_chunked else 1) for s in job.specs[job.fetched :])
        if (most := (job.budget // 2 // nbytes - _KEPT_BESIDES) // 2) < 1:
            return None
        limit = _BYTES_IN_A_MESSAGE_TO_GPUS if job.key.machine.only_gpus else _BYTES_IN_A_MESSAGE
        most = min(most, math.ceil(limit / nbytes), _MOST_IN_A_MESSAGE)
        results = {slot: result for slots, result in zip(graph.carried, first.kept, strict=True) for slot in slots}
        common = pack_arguments(job.payloads, job.plan.argument_slots.difference(graph.varying))
        with group.session.lock:
            workers = _Workers(job, group, first.serial, graph.varying, most)
        templates = {at: StepTemplate(workers._placed.number, job.fetched, common, {}, {}) for at in group.addresses}
        for piece, slot, place in workers._placed.inputs:
            name = results.get(slot, job.payloads[slot]).copies_on(group.session).resident.get(place)
            if name is None or (slot in results and name[0] != first.serial):
                return None
            if slot in results:
                templates[place[1]].carried[piece] = name[1]
            else:
                templates[place[1]].given[piece] = name
        workers.templates = {address: pickle.dumps(tuple(template)) for address, template in templates.items()}
        return workers

    def send(self, steps: Sequence[Sequence[Any]]) -> None:
        group, session, slots = self.group, self.group.session, [slot for _, slot in self._slots]
        packed = [pack_arguments({slot: arguments[at] for at, slot in self._slots}, slots) for arguments in steps]
        serials = [self._previous, *(next_serial() for _ in steps)]
        self._serials.update(enumerate(serials[1:], self.sent + 1))
        with session.lock:
            if not group.is_active or group.place(self._job.plan) is not self._placed:
                return self.stop()
            fields = list(zip(range(group.steps, group.steps + len(steps)), serials[1:], serials, packed, strict=False))
            requests = {
                at: [RepeatRequest(template, *each) for each in fields] for at, template in self.templates.items()
            }
            self._messages.append(group.send_steps(requests, session.take_released()))
        self._previous, self.sent = serials[-1], self.sent + len(steps)

    def receive(self) -> list[tuple[Outcome, bytes]]:
        """Of the steps in the oldest message, with their checksums. They share its time equally."""
        steps, began = self._messages.popleft()(), self._idle_since
        self._idle_since, outcomes = time.perf_counter(), []
        for number, replies in enumerate(steps, 1):
            values = self._job.values({piece: array for reply in replies.values() for piece, array in reply.items()})
            seconds = float(max(reply[SECONDS] for reply in replies.values()))
            ended = began + (self._idle_since - began) * number / len(steps)
            outcomes.append((Outcome(values, ended, seconds), checksums_in(replies)))
        self.steps_in_a_message = max(1, int(min(self._most, _SECONDS_IN_A_MESSAGE / max(seconds, 1e-6))))
        return outcomes

    def claim(self, step: int) -> list[DistributedArray] | None:
        """Arrays that own the results of a step that has ended. None if Ctrl-C has cut an earlier claim short."""
        if (serial := self._serials.pop(step, None)) is None:
            return None
        try:
            return self._placed.results(self._job, self.group.session, serial)
        except BaseException:
            self._release([serial])
            raise

    def release_before(self, step: int) -> None:
        while self._serials and (oldest := next(iter(self._serials))) < step:
            self._release([self._serials.pop(oldest)])

    def stop(self) -> None:
        self.group.destroy()
        self.is_working = False
        self._messages.clear()


def _release(released: deque[Any], addresses: Sequence[str], serials: Any) -> None:
    released.extend([(address, (serial, EVERY_PIECE)) for serial in serials for address in addresses])
