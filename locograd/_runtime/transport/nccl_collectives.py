"""A locale's share of a collective as one round of NCCL's calls.

A value that all ranks sum or share evenly goes by NCCL's own collective. Any other is sent straight to each reader.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from locograd._backends.cuda.nccl import SUMMED_TYPES, Call
from locograd._backends.namespace import Array, Namespace
from locograd._plan.data import Collective, Operand, Sharding, Task
from locograd._runtime.transport.collective_schedule import Schedule, ScheduledRound, schedule_of
from locograd._runtime.transport.collectives import Communication, follow
from locograd._runtime.transport.rounds import Rounds
from locograd._runtime.transport.routing import direct_route


class _Native(NamedTuple):
    name: Any
    operand: Operand
    take: int | None
    give: int


def nccl_share(task: Task, ranks: int) -> Communication:
    assert task.collective
    rank, takes, gives = task.locale, iter(task.takes), iter(task.gives)
    natives, others, rest = [], [], Task(task.locale, task.name)
    for operand in task.collective.operands:
        taken = [next(takes) for at in operand.before.locales if at == rank]
        given = [next(gives) for at in operand.after.locales if at == rank]
        if name := _native_name(operand, ranks):
            natives.append(_Native(name, operand, next(iter(taken), None), *given))
        else:
            others.append(operand)
            rest.takes.update(dict.fromkeys(taken))
            rest.gives += given
    rest.collective = Collective(tuple(others))
    rounds, results = schedule_of(rest, (), direct_route)
    return partial(_share, rest, Schedule(rounds or [ScheduledRound(0, [], [], [], [])], results), natives, ranks)


def _native_name(operand: Operand, ranks: int) -> str | None:
    def is_whole(sharding: Sharding) -> bool:
        return sharding.axis is None and len(sharding.locales) == ranks

    def is_even(sharding: Sharding) -> bool:
        return sharding.axis == 0 and len(sharding.sizes) == 1 and list(sharding.locales) == list(range(ranks))

    _, dtype, combine, before, after = operand
    if combine:  # NCCL's maximum and minimum drop NaN
        if combine != "add" or dtype not in SUMMED_TYPES or not is_whole(before):
            return None
        return "AllReduce" if is_whole(after) else "ReduceScatter" if is_even(after) else None
    if not is_whole(after):
        return None
    return "AllGather" if is_even(before) else "Broadcast" if len(before.locales) == 1 else None


def _share(
    rest: Task, schedule: Schedule, natives: Sequence[_Native], ranks: int, pieces: Mapping[int, Array], xp: Namespace
) -> Rounds:
    calls, results = [], {}
    for name, (shape, dtype, _, before, _), take, give in natives:
        results[give] = target = xp.empty((shape[0] // ranks, *shape[1:]) if name == "ReduceScatter" else shape, dtype)
        source = target if take is None else xp.contiguous(xp.asarray(pieces[take]))
        calls.append(Call(name, source, target, before.locales[0]))
    return results | (yield from follow(rest, schedule, pieces, xp, calls))
