"""A cluster of real processes for tests to harm. Its nannies start another worker for each that dies."""

import logging

import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

from locograd._runtime.cluster import _QUIET
from tests.support import eventually


@pytest.fixture(scope="module")
def mortal_cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    settings = {
        "distributed.worker.multiprocessing-method": "forkserver",
        "distributed.deploy.lost-worker-timeout": "10m",  # on a busy machine, it would close a nanny in mid-restart
    }
    with dask.config.set(settings | _QUIET):
        # Workers are forked with these already imported, which would otherwise be most of each test's time.
        get_mp_context().set_forkserver_preload(
            ["locograd", "numba", "dask.array", "scipy.linalg", "distributed.nanny"]
        )
        with LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster:
            yield cluster


@pytest.fixture
def three(mortal_cluster):
    """A client of that cluster, which has three workers again."""
    mortal_cluster.scale(3)
    eventually(lambda: len(mortal_cluster.scheduler.running) == 3, seconds=60)
    with Client(mortal_cluster) as client:
        yield client
