"""Times a plan's ops for `lg.profile`. The timers go into a copy of the plan, so no runner pays for or knows them."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from locograd._autodiff.names import display_name, is_backward_pass
from locograd._backends.namespace import Namespace
from locograd._graph.bundle import Member
from locograd._graph.node import Origin, is_backward
from locograd._plan.data import Instruction, Plan, Program
from locograd._plan.key import Structure
from locograd._runtime.client.session import Session

_TIMED_PLANS = 32


class TimingKey(NamedTuple):
    """What a measured time is charged to."""

    op: str
    locale: str
    is_backward: bool


Totals = dict[TimingKey, tuple[int, float]]  # calls and seconds


@dataclass
class _Profiling:
    """Holds the stopwatch of the `lg.profile` block that is open on the client, if any."""

    stopwatch: "Stopwatch | None" = None


PROFILING = _Profiling()
_TOTALS: dict[str, Totals] = {}  # wherever ops run, by stopwatch
_LOCK = threading.Lock()


@dataclass(frozen=True)
class _TimedCall:
    """An op's call that adds its time to the totals of the process that runs it."""

    call: Callable[..., Any]
    token: str
    key: TimingKey

    def __call__(self, xp: Namespace, *arguments: Any) -> Any:
        stopwatch = xp.stopwatch()
        result = xp.run(self.call, arguments)
        seconds = stopwatch()
        with _LOCK:
            _add(_TOTALS.setdefault(self.token, {}), {self.key: (1, seconds)})
        return result


def _add(totals: Totals, more: Totals) -> None:
    for key, (calls, seconds) in more.items():
        so_far = totals.get(key, (0, 0.0))
        totals[key] = (so_far[0] + calls, so_far[1] + seconds)


def _pop_totals(token: str) -> Totals:
    with _LOCK:
        return _TOTALS.pop(token, {})


class Stopwatch:
    """Instruments plans, and collects their times from this process and from the workers."""

    def __init__(self) -> None:
        self.totals: Totals = {}
        self._token = uuid.uuid4().hex
        self._plans: dict[Plan, Plan] = {}
        self._sessions: set[Session] = set()
        self.is_whole = True  # no cluster has closed on its share of the times

    def instrument(
        self, plan: Plan, structure: Structure, origins: Sequence[Origin], names: Sequence[str], session: Session | None
    ) -> Plan:
        """`plan`, with a copy of each program for each locale, whose calls are charged to the op that was recorded."""
        self._sessions.update([session] if session else [])
        if plan in self._plans:
            return self._plans[plan]

        def with_timer(instruction: Instruction, locale: str) -> Instruction:
            position = instruction.origin
            form, sources, *_ = structure.entries[position]
            op = structure.entries[sources[0]][0].op if isinstance(form.op, Member) and sources else form.op
            name = "input" if isinstance(op, Member) else display_name(op)  # a result that is already known
            backward = is_backward(position) or is_backward(origins[position]) or is_backward_pass(op)
            key = TimingKey(name + " (fused)" * ("+" in instruction.name), locale, backward)
            return instruction._replace(call=_TimedCall(instruction.call, self._token, key))

        def with_timers(program: Program, locale: str) -> Program:
            prologue, body = (tuple(with_timer(i, locale) for i in part) for part in (program.prologue, program.body))
            return replace(program, prologue=prologue, body=body)

        count = len(plan.programs)
        tasks = [
            replace(task, works=[work._replace(program=task.locale * count + work.program) for work in task.works])
            for task in plan.tasks
        ]
        if len(self._plans) == _TIMED_PLANS:
            del self._plans[next(iter(self._plans))]
        programs = [with_timers(program, name) for name in names for program in plan.programs]
        return self._plans.setdefault(plan, replace(plan, programs=programs, tasks=tasks))

    def collect(self) -> None:
        """Add what has been timed since the last call to `totals`."""
        _add(self.totals, _pop_totals(self._token))
        for session in self._sessions:
            self._collect_from(session)

    def collect_before_close(self, session: Session) -> None:
        """Collect from a cluster that is about to close."""
        if session in self._sessions:
            self._collect_from(session)
            self._sessions.remove(session)

    def _collect_from(self, session: Session) -> None:
        self.is_whole &= session.is_open
        if session.is_open:
            for totals in session.run(list(session.addresses), _pop_totals, self._token).values():
                _add(self.totals, totals)

    def close(self) -> None:
        try:
            self.collect()
        finally:
            self._plans, self._sessions = {}, set()
