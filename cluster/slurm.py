"""Workers as SLURM jobs, with dask-jobqueue. Fit the sizes to your site, and put your training in `main`."""

from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client

import locograd as lg


def slurm_cluster(**site: object) -> SLURMCluster:
    """`site` takes such options as ``queue``, ``account`` and ``interface``."""
    # Each worker retires before the wall time, at a moment of its own, and hands its state to another.
    retiring = ["--lifetime", "110m", "--lifetime-stagger", "5m"]
    return SLURMCluster(
        cores=16,
        processes=16,
        memory="64GiB",
        walltime="02:00:00",
        protocol="tls://",
        security=True,  # certificates for this cluster alone, passed on through the working directory
        worker_extra_args=[*retiring, "--preload", str(Path(__file__).resolve().with_name("preload.py"))],
        **site,
    )


def main() -> None:
    with slurm_cluster() as cluster, Client(cluster) as client:
        cluster.adapt(minimum_jobs=4, maximum_jobs=4)  # submits a new job for each that ends
        client.wait_for_workers(16)
        print(lg.locales())


if __name__ == "__main__":
    main()
