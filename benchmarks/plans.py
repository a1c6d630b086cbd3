"""How the plan of a training step, and a worker's part of it, grow with the cluster. No locale has to exist."""

import time
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

import locograd as lg
from benchmarks.models import NETWORKS, loss_of
from locograd._data import loader
from locograd._plan import plan_for
from locograd._plan.key import PlanKey
from locograd._runtime import dispatch
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Execution, Job
from locograd._runtime.common.locales import Locale, machine_of
from locograd._runtime.common.plan_parts import pack_parts

_ROWS_PER_LOCALE = 4


def _step_key(count: int, store: Path) -> PlanKey:
    """The key of a step whose state is where earlier steps left it. They are planned, but not run."""
    locales = [Locale(str(number), "", "", _memory=8 << 30) for number in range(count)]
    machine, keys = machine_of(locales), []

    def pretend_to_run(job: Job, *_: object) -> Execution:
        keys.append(job.key)
        kept = [
            DistributedArray(spec, edges, [machine.names[job.plan.pieces[piece].locale] for piece in pieces])
            for spec, (edges, pieces) in zip(job.specs, job.plan.results, strict=True)
        ]
        for dist_array in kept:
            dist_array.arrays = {}
        return Execution(kept[job.fetched :], [np.zeros(spec.shape, spec.dtype) for spec in job.specs[: job.fetched]])

    model = NETWORKS["mlp"].build(lg.nn)
    lg.persist(*model.parameters())
    optimizer = lg.optim.AdamW(model.parameters())
    inputs, labels = lg.from_zarr(store, "inputs").astype("float32") / 255, lg.from_zarr(store, "labels")
    with (
        patch.object(dispatch, "machine_of", lambda _: machine),
        patch.object(dispatch, "run_in_process", pretend_to_run),
        patch.object(loader, "current_locales", lambda **_: locales),
    ):
        for x, y in islice(lg.DataLoader(inputs, labels, batch_size=_ROWS_PER_LOCALE * count, shuffle=True, seed=0), 2):
            optimizer.zero_grad()
            loss_of(lg.nn, model(x), y).backward()
            optimizer.step()
    return keys[-1]


def run(name: str, folder: Path) -> None:
    rows, store = 2 * _ROWS_PER_LOCALE * 1024, folder / "data.zarr"
    lg.ones((rows, *NETWORKS["mlp"].row), dtype="uint8", chunks={0: 512}).to_zarr(store, "inputs")
    lg.ones(rows, dtype="int64", chunks=512).to_zarr(store, "labels")
    sizes = []
    for count in (8, 128, 1024):
        key = _step_key(count, store)
        plan_for.cache_clear()
        began = time.perf_counter()
        plan = plan_for(key)
        planned = time.perf_counter()
        sizes.append(max(map(len, pack_parts(plan))))
        print(
            f"  {count:5,} locales: {len(plan.tasks):6,} tasks planned in {planned - began:.2f} s; the largest part "
            f"has {sizes[-1]:,} bytes, and all are pickled in {time.perf_counter() - planned:.2f} s"
        )
    print(f"  {'largest part, 1,024 locales over 8':42}{sizes[-1] / sizes[0]:6.2f}")
