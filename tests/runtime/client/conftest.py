"""For tests that start clusters of their own."""

import dask
import pytest
from distributed.utils import get_mp_context


@pytest.fixture
def forked_workers():
    """They are forked with these already imported, which would otherwise be most of the test's time."""
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        get_mp_context().set_forkserver_preload(
            ["locograd", "numba", "dask.array", "scipy.linalg", "distributed.nanny"]
        )
        yield
