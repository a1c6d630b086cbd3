"""Runs the named workloads, or all: ``python -m benchmarks mlp glm``."""

import argparse
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks import (
    all_to_all,
    generation,
    glm,
    graph,
    hosts,
    jit,
    lbfgs,
    many_chunks,
    networks,
    plans,
    precision,
    recommender,
    replay_log,
    resilience,
    sampling,
    scale,
    small_fits,
    spectral,
    stencil,
    tall_svd,
    threads,
    tiny,
    wave,
)
from benchmarks.instructions import restart_without_avx512
from benchmarks.models import NETWORKS

WORKLOADS = {
    **dict.fromkeys(NETWORKS, networks.run),
    **dict.fromkeys(hosts.WORKLOADS, hosts.run),
    "bfloat16": precision.run,
    "first-step": networks.first_step,
    "generation": generation.run,
    "glm": glm.run,
    "glm-stream": glm.run,
    "graph": graph.run,
    "jit": jit.run,
    "lbfgs": lbfgs.run,
    "plans": plans.run,
    "recommender": recommender.run,
    "replay-log": replay_log.run,
    "lost-worker": resilience.lost_worker,
    "saves": resilience.saves,
    "sampling": sampling.run,
    "small-fits": small_fits.run,
    "spectral": spectral.run,
    "stencil": stencil.run,
    "tall-svd": tall_svd.run,
    "tiny": tiny.run,
    "wave": wave.run,
    "threads": threads.run,
    "memory": scale.memory,
    "chunks": scale.chunk_count,
    "stencil-plan": many_chunks.planning,
    **dict.fromkeys(all_to_all.OPERATIONS, all_to_all.run),
    **dict.fromkeys(all_to_all.AGAINST_DASK, all_to_all.against_dask),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="|".join(WORKLOADS))
    parser.add_argument("--avx2", action="store_true", help="switch AVX-512 off, for the peers too")
    options = parser.parse_args()
    names = options.workloads or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    if options.avx2:
        restart_without_avx512()
    if hasattr(os, "sched_setaffinity"):  # the same two cores for everyone
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    blas = {f"{pool['internal_api']} {pool.get('architecture')}" for pool in threadpool_info()}
    packages = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "dask", "zarr", "torch", "jax"))
    print(f"Python {platform.python_version()} on {platform.machine()}; {packages}; {', '.join(blas)}")
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            WORKLOADS[name](name, Path(folder))


if __name__ == "__main__":
    main()
