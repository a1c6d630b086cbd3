"""Opens the stores for a job's shuffles on its locales, and closes them however it ends."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from operator import or_

from locograd._base.modes import call_then_undo
from locograd._plan.data import Plan
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.runners.resume import shuffles_of
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale
from locograd._runtime.shuffle.fetch import ClusterShuffles
from locograd._runtime.shuffle.store import note_lost, open_store

_READERS_IN_BUDGET = 8


def run_with_shuffles(
    run: Callable[[Job], Execution], job: Job, session: Session | None, locales: Sequence[Locale]
) -> Execution:
    """``run(job)``, which must have finished when it returns."""
    if not job.shuffles:
        return run(job)
    name, addresses = uuid.uuid4().hex, tuple(locale.address for locale in locales) if session else ()
    budget = job.budget // (_READERS_IN_BUDGET * job.key.machine.threads)
    handle = ClusterShuffles(name, addresses, budget, job.budget, _spent_shuffles(job.plan))
    job = replace(job, payloads=[*job.payloads, handle])
    if session is None:
        return call_then_undo(open_store(name).close, lambda: run(job))

    def open_and_run() -> Execution:
        session.call("open_shuffles", dict.fromkeys(addresses, (name,)))
        return run(job)

    def close() -> None:
        used = {*addresses, *job.payloads[-1].addresses}
        for address in used if session.is_open else ():  # one by one, so that a dead worker holds up nobody
            session.send("close_shuffles", {address: (name,)})

    return call_then_undo(close, open_and_run)


def move_shuffles(job: Job, session: Session, live: Sequence[Locale], lost: set[str]) -> None:
    """The job goes on with the `live` workers. Their fragments stay where they are."""
    handle = job.payloads[-1] = replace(job.payloads[-1], addresses=tuple(locale.address for locale in live))
    session.call("open_shuffles", dict.fromkeys(handle.addresses, (handle.name,)))
    session.run(handle.addresses, note_lost, handle.name, lost - set(handle.addresses))


@lru_cache(maxsize=8)
def _spent_shuffles(plan: Plan) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """For each shuffle, those of which every reader has finished before any of its own can start."""
    ancestors: dict[int, int] = {}  # of each piece: the reading tasks that it depends on, as a bit mask
    readers: dict[int, int] = defaultdict(int)
    before: dict[int, int] = {}
    bit = 1
    for task in plan.tasks:
        mask = reduce(or_, {ancestors.get(piece, 0) for piece in task.takes}, 0)
        if read := shuffles_of(plan, task)[1]:
            for shuffle in read:
                readers[shuffle] |= bit
                before[shuffle] = before.get(shuffle, mask) & mask
            mask, bit = mask | bit, bit << 1
        ancestors.update(dict.fromkeys(task.gives, mask))
    return tuple((later, tuple(x for x in readers if not readers[x] & ~mask)) for later, mask in before.items())
