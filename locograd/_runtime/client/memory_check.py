"""Predicts a computation's memory before it runs, and refuses one that cannot fit, with advice on what would."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple, Protocol

from dask.utils import format_bytes

from locograd._base.chunks import Shape
from locograd._base.errors import MemoryBudgetError
from locograd._graph import Node
from locograd._plan import plan_for
from locograd._plan.cost import TaskMemory, peak_bytes, task_memory
from locograd._plan.data import Demand, Plan
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Job
from locograd._runtime.client.session import Session
from locograd._runtime.common.locales import Locale, local_locale

_GENERATIONS = 2  # steps in flight, and state not yet released, take about as much again
_MOST_TRIALS = 12
_LIMIT_STEP = 50 << 20


class Replicas(Protocol):
    """They cannot spill, so they give way to work that would fit without them."""

    def resident_without_replicas(self, spared: Sequence[DistributedArray]) -> int: ...

    def drop_replicas(self, spared: Sequence[DistributedArray]) -> None: ...


def check_client_memory(fetch: Sequence[Node]) -> None:
    nbytes, capacity = sum(node.spec.nbytes for node in fetch), local_locale("cpu")._capacity
    needed = nbytes + sum(node.spec.nbytes for node in fetch if node.spec.is_chunked)  # the chunks, and them joined
    if needed > capacity:
        largest = max(fetch, key=lambda node: node.spec.nbytes)
        raise MemoryBudgetError(
            f"the result {largest.spec} of {largest.op.name} would take {format_bytes(needed)} to put together, and "
            f"the client has {format_bytes(capacity)}. Reduce or slice it, write it with to_zarr, or persist it"
        )


def can_be_resident(job: Job, session: Session, locales: Sequence[Locale], replicas: Replicas | None) -> bool:
    """Nothing that is resident spills: other models count too, and the old parameters that lazy tensors still hold."""
    peak = peak_bytes(job.plan)
    if job.shuffles or _GENERATIONS * peak > job.budget or job.plan.demand.nbytes > job.budget:
        return False
    if session.resident_at_most + peak > job.budget:  # only now, for counting takes longer than a small step
        locale = _smallest(locales)
        most = job.budget + min(0, (locale._capacity - locale._budget) // 2 - peak)
        session.resident_at_most = session.resident_bytes()
        if session.resident_at_most > most:
            # A step's own replica is worth more than its speed.
            if not replicas or session.arriving or replicas.resident_without_replicas(job.inputs()) > most:
                return False
            replicas.drop_replicas(job.inputs())
            return can_be_resident(job, session, locales, None)
    session.resident_at_most += peak
    return True


class Fit(NamedTuple):
    """How closely a job fits in memory, which decides how carefully its tasks are run."""

    is_tight: bool  # beyond the budget, so that each task must first have its worker spill
    is_serial: bool  # two tasks would not fit at once
    need: int = 0  # bytes that it must have on a locale, beside what is resident


def check_fit(job: Job, locales: Sequence[Locale], session: Session | None, replicas: Replicas | None = None) -> Fit:
    """How a job fits when it is not resident. Raises `MemoryBudgetError` if it does not."""
    plan, locale = job.plan, _smallest(locales)
    window = 2 * max(each._threads for each in locales)
    resident = session.resident_bytes() if session else 0
    fixed = resident + locale._budget - job.budget  # with a loader's open chunks
    if fixed + peak_bytes(plan) + window * plan.demand.nbytes <= locale._budget:
        return Fit(False, False, fixed - resident + window * plan.demand.nbytes)
    if not session:
        mapped = (piece for piece, (slot, _) in plan.given.items() if job.payloads[slot].is_on_disk)
        fixed -= sum(plan.pieces[piece].nbytes for piece in mapped)
    addresses = [each.address for each in locales]
    can_spill = session is not None and all(session.call("can_spill", dict.fromkeys(addresses, ())).values())
    model = _MemoryModel(locale, fixed, can_spill)
    needed = model.needed_for(plan)
    if replicas and (needed > locale._capacity or fixed > locale._budget):  # where Dask would pause the worker
        freed = resident - replicas.resident_without_replicas(())
        model = model._replace(fixed=fixed - freed)
        if freed > 0 and model.needed_for(plan) <= locale._capacity:
            replicas.drop_replicas(())
            return check_fit(job, locales, session)
    if needed > locale._capacity:
        more = _advise_memory_limit(job, model) if session and not locale._gpu else ""
        raise MemoryBudgetError(_refusal_message(job, model, is_alone=session is None) + more)
    each = max(load.own + load.taken for load in task_memory(plan))
    return Fit(True, needed + (window - 1) * each > locale._capacity, needed - resident)


def _smallest(locales: Sequence[Locale]) -> Locale:
    return min(locales, key=lambda locale: locale._capacity)


class _MemoryModel(NamedTuple):
    """Estimates the bytes that a task needs on one locale."""

    locale: Locale
    fixed: int  # bytes that are in use already, and cannot be spilled
    can_spill: bool

    def need(self, load: TaskMemory) -> int:
        if not self.can_spill:
            return self.fixed + load.held + load.own
        # Dask spills all but what the task takes. But as it reads that back, it is slow to let go of the rest.
        rest = min(max(load.held - load.taken, 0), load.taken // 2 + self.locale._budget // 4)
        return self.fixed + load.taken + rest + load.own

    def needed_for(self, plan: Plan) -> int:
        return max(plan.demand.nbytes, *map(self.need, task_memory(plan)))


def _refusal_message(job: Job, model: _MemoryModel, *, is_alone: bool) -> str:
    plan, locale = job.plan, model.locale
    worst = max(task_memory(plan), key=model.need)
    needs = f"needs {format_bytes(model.needed_for(plan))} at once; locale {locale.name} has "
    needs += f"{format_bytes(locale._capacity)} to use"
    works = [work for work in worst.task.works if work.points]
    demand = plan.demand
    if demand.nbytes <= locale._capacity:
        if model.fixed > locale._capacity // 2:
            return (
                f"with the {format_bytes(model.fixed)} that models, their earlier values and open chunks already take, "
                f"this {needs}. Drop the tensors that you no longer need"
            )
        if is_alone:
            return (
                f"this would hold {format_bytes(model.needed_for(plan))} at once, and the process has "
                f"{format_bytes(locale._capacity)}. Persist less, or use a cluster, whose workers can spill to disk"
            )
        if not model.can_spill:
            return f"this {needs}, and its worker is set not to spill to disk. Persist less"
        demand = max((plan.programs[work.program].demand for work in works), default=demand)
    refusal = f"{job.describe_op(demand.op, demand.origin)}, has chunks of shape {demand.chunk}, and {needs}"
    if demand.nbytes <= locale._budget // 4:  # the chunks are not to blame
        return refusal
    if chunk := _chunk_that_fits(demand, locale._budget):
        return f"{refusal}. chunks={chunk} would fit: pass that where its input is made"
    whole = [axis for axis, splittable in enumerate(demand.splittable) if not splittable]
    return f"{refusal}. It needs axes {whole} in one chunk, so no chunking would fit: give the locales more memory"


def _chunk_that_fits(demand: Demand, budget: int) -> Shape | None:
    """Halves the leading axes that may be split until several chunks fit in the budget."""
    chunk = list(demand.chunk)
    for axis, splittable in enumerate(demand.splittable):
        while splittable and chunk[axis] > 1 and demand.nbytes * prod(chunk) > budget // 4 * prod(demand.chunk):
            chunk[axis] = -(-chunk[axis] // 2)
    return tuple(chunk) if demand.nbytes * prod(chunk) <= budget * prod(demand.chunk) else None


def _advise_memory_limit(job: Job, model: _MemoryModel) -> str:
    """A plan depends on the budget, so a limit is named only once the plan for it has been seen to fit."""
    locale, plan = model.locale, job.plan
    for _ in range(_MOST_TRIALS):
        if (short := model._replace(locale=locale).needed_for(plan) - locale._capacity) <= 0:
            return f". As it is, it would run on workers with a memory limit of {locale._memory >> 20}MiB"
        limit = locale._memory + max(short, locale._memory // 4)
        locale = replace(locale, _memory=-(-limit // _LIMIT_STEP) * _LIMIT_STEP)
        machine = job.key.machine._replace(budget=job.budget + locale._budget - model.locale._budget)
        plan = plan_for(job.key._replace(machine=machine))
    return ""
