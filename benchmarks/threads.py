"""One locale with two threads against one with a single thread, on a cluster and without one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

import locograd as lg
from benchmarks import glm, networks
from benchmarks.harness import Round, race, report_ratio
from benchmarks.models import STEPS, Workload
from locograd._runtime.common import locales

NETWORKS = ("mlp", "gpt", "cnn", "resnet")


@contextmanager
def _with_threads(threads: int, on_cluster: bool, build: Callable[[], Round]) -> Iterator[Round]:
    """Without a cluster there is a thread for each core, so one thread is given one core."""
    if not on_cluster:
        locales.CPU_COUNT = threads
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    with lg.local_cluster(1, threads=threads) if on_cluster else nullcontext(), threadpool_limits(threads):
        yield build()


def _regression(store: Path) -> Round:
    return partial(glm.loss_and_gradient, *lg.persist(lg.from_zarr(store, "x"), lg.from_zarr(store, "y")))


def compare(label: str, build: Callable[[], Round], units: int, rounds: int = networks.ROUNDS) -> None:
    contenders = {
        f"{label}, {where}, {threads}": partial(_with_threads, threads, where == "cluster", build)
        for where in ("cluster", "no cluster")
        for threads in (1, 2)
    }
    one, two, alone, both = race(dict(contenders), rounds=rounds, units=units, tolerance=2e-3).values()
    report_ratio("speed-up on a cluster", one, two)
    report_ratio("speed-up without one", alone, both)


def run(name: str, folder: Path) -> None:
    for network in NETWORKS:
        (workload := Workload(network, folder / network)).folder.mkdir()
        workload.prepare()
        compare(network, partial(networks.training, workload), STEPS)
    glm.write_store(store := folder / "glm.zarr", glm.ROWS // 2)
    compare("glm", partial(_regression, store), 1, 9)
