"""For ``dask worker --preload``: imports what training needs before the worker joins, and lets SIGTERM drain it.

A host that lacks locograd then fails as it starts, and a worker that joins a run does not hold up its first step.
"""

import signal

import numba  # noqa: F401
from distributed import Worker

import locograd  # noqa: F401


def dask_setup(worker: Worker) -> None:
    # SLURM signals every process of a job. The worker's would end at once, before its nanny could close it in order.
    if worker.nanny:
        signal.signal(signal.SIGTERM, lambda *_: None)
