"""What the client spends on a stencil of 100,000 chunks, with its gradients in the field and in the coefficient."""

import gc
import pickle
import time
from itertools import product
from pathlib import Path

import cloudpickle
import numpy as np

import locograd as lg
from benchmarks.stencil import COEFFICIENT, diffused
from locograd._base.chunks import Chunks
from locograd._graph.form import form_of
from locograd._ops.sources import input_node
from locograd._plan import plan_for
from locograd._plan.cost import peak_bytes, task_memory
from locograd._plan.key import Machine, PlanKey, describe
from locograd._runtime.client.distributed_array import DistributedArray

CHUNKS, BUDGET = 100_000, 4 << 30


def _chunkings() -> dict[str, Chunks]:
    uneven = tuple(np.random.default_rng(0).integers(32, 96, CHUNKS).tolist())
    return {"1-D": ((64,) * CHUNKS, (64,)), "2-D": ((64,) * 250, (64,) * 400), "uneven": (uneven, (64,))}


def _field(chunks: Chunks, names: tuple[str, ...]) -> lg.Tensor:
    """A tensor that locales with these names seem to hold, in blocks."""
    spec = lg.zeros(tuple(map(sum, chunks)), "float32", chunks=chunks)._node.spec
    held = DistributedArray(spec, spec.edges, [names[i * len(names) // CHUNKS] for i in range(CHUNKS)])
    return lg.Tensor(input_node(held, spec))


def _loss_and_gradients(u: lg.Tensor) -> list[lg.Tensor]:
    u, k = u.detach().requires_grad_(), lg.tensor(COEFFICIENT, "float32", requires_grad=True)
    loss = (diffused(lg, u, k) ** 2).mean()
    loss.backward()
    assert u.grad is not None and k.grad is not None
    return [loss, k.grad, u.grad]


def planning(name: str, folder: Path) -> None:
    """From the recorded graph to pickled tasks, with the predictions of memory. No locale has to exist."""
    for (label, chunks), count in product(_chunkings().items(), (2, 64)):
        machine = Machine(tuple(map(str, range(count))), 1, BUDGET)
        u = _field(chunks, machine.names)
        gc.collect()
        began = time.perf_counter()
        outputs = _loss_and_gradients(u)
        recorded = time.perf_counter()
        plan = plan_for(PlanKey(describe([tensor._node for tensor in outputs]).structure, machine, False))
        peak_bytes(plan), task_memory(plan)
        size = sum(map(len, [*map(pickle.dumps, plan.tasks), *map(cloudpickle.dumps, plan.programs)]))
        print(
            f"  {label:7}{count:3} locales: recorded in {recorded - began:.2f} s, planned in "
            f"{time.perf_counter() - recorded:.2f} s; {len(plan.tasks):5,} tasks, {size >> 10:,} KiB",
            flush=True,
        )
        for cache in (form_of, plan_for, peak_bytes, task_memory):
            cache.cache_clear()
