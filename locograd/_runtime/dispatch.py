"""The runtime's entry point, on the client: finds the cluster for a graph, plans it, and picks the runner."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from locograd._base.errors import ClusterError
from locograd._base.modes import in_context_copy
from locograd._graph import Node
from locograd._graph.node import Origin
from locograd._ops.sources import input_node
from locograd._ops.versions import pin_payloads, share_pins
from locograd._plan import plan_for
from locograd._plan.data import Plan
from locograd._plan.key import PlanKey, describe
from locograd._runtime.client.distributed_array import ArraysLost, DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.client.loops import bytes_kept, pending_loops, run_loops
from locograd._runtime.client.memory_check import can_be_resident, check_client_memory, check_fit
from locograd._runtime.client.pipeline import Pipeline
from locograd._runtime.client.runners.in_process import run_in_process
from locograd._runtime.client.runners.resident import run_resident
from locograd._runtime.client.runners.resume import is_long_stream
from locograd._runtime.client.runners.shuffles import run_with_shuffles
from locograd._runtime.client.runners.task_graph import run_as_task_graph
from locograd._runtime.client.session import Session, current_session
from locograd._runtime.client.stopwatch import PROFILING
from locograd._runtime.client.tiny import client_can_stand_in, is_tiny, tiny_limit
from locograd._runtime.common.locales import Locale, machine_of, this_process
from locograd._runtime.common.scratch import reserved_bytes
from locograd._runtime.recovery.recorder import recorder_of
from locograd._runtime.recovery.replay import IS_REPLAYING
from locograd._runtime.recovery.retry import Attempts
from locograd._runtime.recovery.verify import REPLAYED


def start(
    fetch: Sequence[Node],
    keep: Sequence[Node] = (),
    *,
    repeated: bool = False,
    as_futures: bool = False,
    may_stay: bool = False,
) -> Execution:
    """Compute `fetch` for the client, and `keep` for the locales. `repeated` marks a training step.

    Work on resident state stays resident, unless what it keeps is wanted `as_futures`, which Dask can spill and move.
    Work that `may_stay` is done by the client if it is tiny, and what it keeps is then kept there.
    """
    if not fetch and not keep:
        return Execution([], [])
    check_client_memory(fetch)
    return Attempts(_attempt, fetch, keep, repeated=repeated, as_futures=as_futures, may_stay=may_stay).start()


@in_context_copy
def _attempt(
    fetch: Sequence[Node], keep: Sequence[Node], *, as_futures: bool, repeated: bool = False, may_stay: bool = False
) -> Execution:
    share_pins()
    finish_loops([*fetch, *keep], may_stay=may_stay)
    started = time.time_ns()
    job, session, locales = prepare(
        fetch, keep, repeated=repeated, may_be_resident=repeated or not as_futures, may_stay=may_stay
    )
    if session is None:
        threads = 1 if check_fit(job, locales, None).is_serial else locales[0]._threads
        return run_with_shuffles(lambda job: run_in_process(job, threads, locales[0].device), job, None, locales)
    recorder = recorder_of(session)
    replicas = None if IS_REPLAYING.get() else recorder  # a replay rests on them
    is_resident = job.key.collectives and (repeated or not is_long_stream(job))
    if is_resident and can_be_resident(job, session, locales, replicas):
        job.check_inputs()
        return _logged(run_resident(job, session, locales), job, session, locales, started)
    if job.plan.collectives:  # a task graph has only transfers
        key = job.key._replace(collectives=False)
        job = replace(job, key=key, plan=_plan(key, job.origins, session))
    job.check_inputs(wait=True)
    fit = check_fit(job, locales, session, replicas)
    with recorder.leaving_room(fit.need):
        execution = run_with_shuffles(lambda job: run_as_task_graph(job, session, locales, fit), job, session, locales)
    return _logged(execution, job, session, locales, started)


def _logged(execution: Execution, job: Job, session: Session, locales: list[Locale], started: int) -> Execution:
    if (replayed := REPLAYED.get()) is not None:
        replayed.append(execution.checksums)
    if execution.kept and not IS_REPLAYING.get():
        try:
            recorder_of(session).record(job, locales, execution, started)
        except BaseException:
            execution.abandon()
            raise
    return execution


def restore_inputs(outputs: Sequence[Node]) -> None:
    """Replays the lost arrays that `outputs` depend on, where that can be."""
    arrays = (payload for payload in describe(outputs).payloads if isinstance(payload, DistributedArray))
    with suppress(ArraysLost):
        start((), [input_node(each, each.spec) for each in arrays if not each.is_alive()]).wait()


def finish_loops(outputs: Sequence[Node], *, may_stay: bool = False) -> None:
    """Runs the long scans that `outputs` wait for: a plan cannot hold them."""
    if loops := pending_loops(outputs):
        session = _session_for(describe(outputs).payloads)
        machine = machine_of(session.locales() if session else [this_process()])
        may_stay = may_stay and session is not None and bytes_kept(loops) <= tiny_limit()  # tiny blocks add up
        with Pipeline(partial(start, may_stay=may_stay), room=machine.budget // 16) as pipeline:
            run_loops(loops, machine, pipeline)


def prepare(
    fetch: Sequence[Node],
    keep: Sequence[Node] = (),
    *,
    repeated: bool = False,
    may_be_resident: bool = True,
    may_stay: bool = False,
) -> tuple[Job, Session | None, list[Locale]]:
    """Plans without running. Returns the job, its cluster if it has one, and its locales."""
    outputs = [*fetch, *keep]
    structure, payloads, origins = describe(outputs)
    session = _session_for(payloads)
    if session and may_stay and is_tiny(structure, payloads) and client_can_stand_in(session):
        session = None
    locales = session.locales(allow_cached=repeated) if session else [this_process()]
    machine = machine_of(locales)
    if reserved := reserved_bytes(payloads):  # for a loader's open chunks
        machine = machine._replace(budget=max(machine.budget - reserved, machine.budget // 8))
    is_resident = repeated or any(isinstance(payload, DistributedArray) and payload.addresses for payload in payloads)
    plan = _plan(key := PlanKey(structure, machine, repeated, may_be_resident and is_resident), origins, session)
    payloads = pin_payloads(payloads)
    job = Job(plan, payloads, origins, [node.spec for node in outputs], len(fetch), key)
    if session is None:
        job.check_inputs()
    return job, session, locales


def _plan(key: PlanKey, origins: list[Origin], session: Session | None) -> Plan:
    plan, stopwatch = plan_for(key), PROFILING.stopwatch
    return stopwatch.instrument(plan, key.structure, origins, key.machine.names, session) if stopwatch else plan


def _session_for(payloads: Sequence[Any]) -> Session | None:
    """The open cluster that holds the inputs, or else the current one."""
    sessions = {payload.session for payload in payloads if isinstance(payload, DistributedArray)}
    bound = [session for session in sessions if session and session.is_open]
    if len(bound) > 1:
        raise ClusterError(
            "these tensors are held by different clusters. Move one with lg.tensor(t.compute()), or through zarr"
        )
    return bound[0] if bound else current_session()
