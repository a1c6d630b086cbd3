"""Workers as SLURM jobs, with dask-jobqueue. Fit the sizes to your site, and put your training in `main`."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import locograd as lg


@contextmanager
def slurm_cluster(
    jobs: int, *, lifetime: str = "110m", stagger: str = "5m", poll_seconds: float = 60, **site: Any
) -> Iterator[SLURMCluster]:
    """Keeps `jobs` jobs running or queued. `site` has options of `SLURMCluster`, such as ``queue`` and ``interface``.

    Each worker retires within `stagger` of its `lifetime`, and hands its state to another. Keep their sum below the
    wall time.
    """
    preload = Path(__file__).resolve().with_name("preload.py")
    options = {
        "cores": 16,
        "processes": 16,
        "memory": "64GiB",
        "walltime": "02:00:00",
        "security": True,  # TLS, with certificates for this cluster alone
        "shared_temp_directory": str(Path.cwd()),  # from which the jobs read them
        "scheduler_options": {"dashboard_address": "127.0.0.1:0"},  # it has no password
        "worker_extra_args": ["--lifetime", lifetime, "--lifetime-stagger", stagger, "--preload", str(preload)],
    }
    waiting = {"locograd.worker-wait": "24h"}  # all jobs may end before the queue starts the next
    with dask.config.set(waiting), SLURMCluster(**options | site) as cluster:
        cluster.scale(jobs=jobs)
        closing = threading.Event()
        watcher = threading.Thread(target=_replace_ended_jobs, args=(cluster, jobs, poll_seconds, closing))
        watcher.start()
        try:
            yield cluster
        finally:
            closing.set()
            watcher.join()


def _replace_ended_jobs(cluster: SLURMCluster, jobs: int, poll_seconds: float, closing: threading.Event) -> None:
    """`cluster.adapt` would not: it never notices the end of a job that has several workers."""
    while not closing.wait(poll_seconds):
        submitted = {name: job.job_id for name, job in list(cluster.workers.items()) if job.job_id}
        queue = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True)
        ended = [name for name, number in submitted.items() if number not in queue.stdout.split()]
        if ended and not queue.returncode:
            cluster.sync(cluster.scale_down, ended)
            cluster.scale(jobs=jobs)


def main() -> None:
    with slurm_cluster(jobs=4) as cluster, Client(cluster) as client:
        client.wait_for_workers(16)
        print(lg.locales())


if __name__ == "__main__":
    main()
