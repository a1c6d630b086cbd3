"""Runs one worker's tasks of a step, so that its messages travel while it computes.

A task that communicates starts as soon as its pieces exist, even in the middle of the program that makes them, and a
program waits for a piece only when an instruction is about to read it. When things happen thus depends on timing; what
is added to what does not.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from locograd._backends.namespace import Array, Namespace
from locograd._plan.data import Program, Task, Work
from locograd._plan.local import LocalPlan
from locograd._runtime.common.execute import computing_on, run_work
from locograd._runtime.common.segments import Segment, segments_of
from locograd._runtime.transport.collectives import Communication, communication_of
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.transport.nccl_collectives import nccl_share
from locograd._runtime.transport.nccl_exchange import NcclExchange
from locograd._runtime.transport.rounds import Round, Rounds
from locograd._runtime.worker.single_point import SinglePoint

Transport: TypeAlias = Exchange | NcclExchange


class LocalTask(NamedTuple):
    """A task in which a worker has a part. If it has no works, it communicates."""

    tag: int  # its number in the whole plan
    task: Task
    takes: Sequence[int]  # on this worker
    communicate: Communication | None
    prepared: Sequence[SinglePoint | None]  # for each work


class Dataflow:
    """One worker's tasks of a plan, and which of them wait for each piece: what is the same in every step."""

    def __init__(self, plan: LocalPlan, hosts: Sequence[int], by_nccl: bool = False) -> None:
        def communication(task: Task) -> Communication:
            if by_nccl and task.collective:
                return nccl_share(task, len(hosts))
            return communication_of(task, plan.locale, plan.pieces, hosts)

        self.programs, self.results = plan.programs, plan.results
        self._segments: dict[int, list[Segment]] = {}
        self.tasks = tasks = [
            LocalTask(
                tag,
                task,
                list(task.takes) if task.locale == plan.locale else [],
                None if task.works else communication(task),
                [self._prepare(work) for work in task.works],
            )
            for tag, task in plan.tasks.items()
        ]
        self.communicating = [item.tag for item in tasks if item.communicate]
        self.readers = Counter(piece for item in tasks for piece in item.takes)
        self.readers.update(chain(*plan.results))  # a reader that never finishes
        # What sends only given pieces keeps its place in the plan, which bounds the memory of its receivers.
        self.senders: dict[int, list[LocalTask]] = defaultdict(list)
        self.lacking: dict[int, int] = {}
        awaited = set(chain.from_iterable(item.task.gives for item in tasks))
        for item in tasks:
            if not item.task.works and (made := awaited.intersection(item.takes)):
                self.lacking[item.tag] = len(made)
                for piece in made:
                    self.senders[piece].append(item)
        # The tasks whose results are sent on.
        self.relays = {item.tag for item in tasks if not self.senders.keys().isdisjoint(item.task.gives)}

    def run(self, pieces: dict[int, Array], arguments: Mapping[int, Any], exchange: Transport, xp: Namespace) -> None:
        """Begins with the given `pieces`, and leaves the results there."""
        with computing_on(xp):
            _Step(self, pieces, exchange, xp).run(arguments)

    def _prepare(self, work: Work) -> SinglePoint | None:
        program = self.programs[work.program]
        return SinglePoint(work, program, self.cut) if SinglePoint.suits(work, program) else None

    def cut(self, program: Program, fetched: int) -> list[Segment]:
        if id(program) not in self._segments:
            self._segments[id(program)] = segments_of(program, fetched)
        return self._segments[id(program)]


class _Step:
    def __init__(self, flow: Dataflow, pieces: dict[int, Array], exchange: Transport, xp: Namespace) -> None:
        self._flow, self._pieces, self._exchange, self._xp = flow, pieces, exchange, xp
        self._readers = dict(flow.readers)
        self._lacking = dict(flow.lacking)
        self._turns = deque(flow.communicating) if exchange.in_order else None
        self._ready: list[LocalTask] = []
        self._open: dict[int, tuple[LocalTask, Rounds, Round]] = {}  # by tag: those that wait for a round's messages
        self._relaying: set[int] = set()  # those of them that have more to send, or lead to tasks that do

    def run(self, arguments: Mapping[int, Any]) -> None:
        flow, xp, pieces = self._flow, self._xp, self._pieces
        for item in flow.tasks:
            if item.task.works:
                self._compute(
                    single.run(pieces, arguments, self._give)
                    if single and not xp.on_device
                    else run_work(xp, work, flow.programs[work.program], pieces, arguments, self._give, flow.cut)
                    for work, single in zip(item.task.works, item.prepared, strict=True)
                )
                self._finish(item)
            elif item.tag not in self._lacking:
                self._ready.append(item)
                self._start_ready()
            self._exchange.check()
        while self._open:
            self._wait()

    def _compute(self, works: Iterable[Iterator[int | None]]) -> None:
        """A task's works do not depend on each other, so while one waits for a piece, the next goes on."""
        waiting: dict[Iterator[int | None], int | None] = dict.fromkeys(works)
        while waiting:
            for work, piece in list(waiting.items()):
                if piece is None or piece in self._pieces:
                    waiting[work] = self._resume(work)
                    if waiting[work] is None:
                        del waiting[work]
            if waiting and self._pieces.keys().isdisjoint(waiting.values()):
                self._wait()

    def _resume(self, work: Iterator[int | None]) -> int | None:
        """Runs a work to its end, or until it needs a piece that has not come, and returns that."""
        for piece in work:
            # Looking for messages is dear after a kernel, unless the transport has just been used.
            is_due = bool(self._ready or self._relaying) or piece is not None
            if self._ready:
                self._start_ready()
            if is_due and self._open and self._exchange.poll():
                self._advance_open()
            if piece is not None and piece not in self._pieces:
                return piece
        self._start_ready()
        return None

    def _wait(self) -> None:
        assert self._open, "a task needs a piece that no earlier one gives"
        self._exchange.wait()
        self._advance_open()

    def _give(self, piece: int, array: Array) -> None:
        self._pieces[piece] = array
        if self._lacking:
            for item in self._flow.senders.get(piece, ()):
                self._lacking[item.tag] -= 1
                if not self._lacking[item.tag]:
                    self._ready.append(item)

    def _start_ready(self) -> None:
        while self._ready:
            batch, self._ready = sorted(self._ready, key=lambda item: item.tag), []
            for at, item in enumerate(batch):
                if self._turns is not None:
                    if item.tag != self._turns[0]:
                        self._ready += batch[at:]
                        if at:
                            break  # those before it may have made an earlier one ready
                        return
                    self._turns.popleft()
                assert item.communicate
                self._advance(item, item.communicate(self._pieces, self._xp), None)

    def _advance_open(self) -> None:
        for tag, (item, rounds, round) in list(self._open.items()):
            if (arrays := self._exchange.collect(tag, round)) is not None:
                del self._open[tag]
                self._relaying.discard(tag)
                self._advance(item, rounds, arrays)
        self._start_ready()

    def _advance(self, item: LocalTask, rounds: Rounds, arrays: Any) -> None:
        """Goes through a task's rounds until one has to wait."""
        try:
            while True:
                round = rounds.send(arrays)
                self._exchange.post(item.tag, round)
                if (arrays := self._exchange.collect(item.tag, round)) is None:
                    self._open[item.tag] = (item, rounds, round)
                    if not round.is_last or item.tag in self._flow.relays:
                        self._relaying.add(item.tag)
                    return
        except StopIteration as end:
            given = end.value
        for piece, array in given.items():
            self._give(piece, array)
        self._finish(item)

    def _finish(self, item: LocalTask) -> None:
        for piece in item.takes:
            self._readers[piece] -= 1
            if not self._readers[piece]:
                self._pieces.pop(piece, None)  # one that no instruction read may not have come yet
