"""Refuses, before it runs, a computation that cannot fit in memory."""

from collections.abc import Sequence
from math import prod

from dask.utils import format_bytes

from locograd._errors import MemoryBudgetError
from locograd._graph import Node
from locograd._plan.cost import peak_bytes
from locograd._plan.data import Demand
from locograd._runtime.job import Job
from locograd._runtime.locales import Locale, local_locale


def check_client_has_room(fetch: Sequence[Node]) -> None:
    nbytes, capacity = sum(node.spec.nbytes for node in fetch), local_locale("cpu")._capacity
    needed = nbytes + sum(node.spec.nbytes for node in fetch if node.spec.is_cut)  # the chunks, and them joined
    if needed > capacity:
        largest = max(fetch, key=lambda node: node.spec.nbytes)
        raise MemoryBudgetError(
            f"the result {largest.spec} of {largest.op.name} would take {format_bytes(needed)} to put together, and "
            f"the client has {format_bytes(capacity)}. Reduce or slice it, write it with to_zarr, or persist it"
        )


def check_locales_have_room(job: Job, locales: Sequence[Locale], *, can_spill: bool) -> None:
    locale = min(locales, key=lambda locale: locale._capacity)
    demand = job.plan.demand
    if demand.nbytes > locale._capacity:
        raise MemoryBudgetError(
            f"{job.describe_op(demand.op, demand.origin)}, has chunks of shape {demand.chunk}, for which its stage "
            f"needs {format_bytes(demand.nbytes)}; locale {locale.name} has {format_bytes(locale._capacity)} to use. "
            + _advice(demand, locale._budget)
        )
    if not can_spill and peak_bytes(job.plan) > locale._capacity:
        raise MemoryBudgetError(
            f"this would hold {format_bytes(peak_bytes(job.plan))} at once, and the process has "
            f"{format_bytes(locale._capacity)}. Persist less, or use a cluster, whose workers can spill to disk"
        )


def _advice(demand: Demand, budget: int) -> str:
    """Halves the leading axes that may be cut until several chunks fit in the budget."""
    chunk = list(demand.chunk)
    for axis, cuttable in enumerate(demand.cuttable):
        while cuttable and chunk[axis] > 1 and demand.nbytes * prod(chunk) > budget // 4 * prod(demand.chunk):
            chunk[axis] = -(-chunk[axis] // 2)
    if demand.nbytes * prod(chunk) <= budget * prod(demand.chunk):
        return f"chunks={tuple(chunk)} would fit: pass that where its input is made, or to rechunk"
    whole = [axis for axis, cuttable in enumerate(demand.cuttable) if not cuttable]
    return f"It needs axes {whole} in one chunk, so no chunking would fit: give the locales more memory"
