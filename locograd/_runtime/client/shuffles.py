"""Opens the stores for a job's shuffles on its locales, and closes them however it ends."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from locograd._base.modes import call_then_undo
from locograd._runtime.client.job import Execution, Job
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
    handle = ClusterShuffles(name, addresses, job.budget // (_READERS_IN_BUDGET * job.key.machine.threads))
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
