"""Work beyond the workers' memory runs, or is refused beforehand with advice that works. No worker dies."""

import logging
import os
import re
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._runtime.common import locales
from tests.support import plain_step


def sums_of_indices(n, rows):
    return lg.arange(n, dtype="float64", chunks=rows)[:, None] + np.arange(n)


def by_columns(x):
    """Sorting needs each column in one chunk."""
    return lg.sort(x.rechunk((len(x), 200)), axis=0).sum().item()


def advised_limit(advice):
    return int(re.search(r"memory limit of (\d+)MiB", advice)[1]) << 20


@pytest.fixture
def limit(client, monkeypatch):
    """Has the shared workers taken for smaller ones."""

    def start(nbytes):
        def locales_of(workers):
            return locales.locales_of({at: info | {"memory_limit": nbytes} for at, info in workers.items()})

        monkeypatch.setattr("locograd._runtime.client.session.locales_of", locales_of)

    return start


@contextmanager
def workers_that_survive(memory_limit, threads=1, kind="local_cluster"):
    if kind == "local_cluster":
        client = lg.local_cluster(2, memory_limit=memory_limit, threads=threads)
    else:
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.ERROR}
        client = Client(n_workers=2, threads_per_worker=threads, memory_limit=memory_limit, **options)
    with client:
        pids = client.run(os.getpid)
        yield client
        assert client.run(os.getpid) == pids


def test_a_chunk_that_is_too_large_is_refused_before_it_starts_with_a_limit_that_fits(limit):
    limit(300 << 20)
    x = lg.sin(sums_of_indices(3000, 300).rechunk(-1))
    with pytest.raises(lg.MemoryBudgetError, match=r"recorded at .*test_memory_check.py:\d+") as caught:
        x.max().item()
    limit(advised_limit(str(caught.value)))
    assert x.max().item() == pytest.approx(np.sin(np.arange(5999)).max())


def test_old_parameters_that_lazy_outputs_hold_stop_piling_up_out_of_reach(client, limit):
    limit(300 << 20)
    model, x, outputs = nn.Linear(1000, 1000, bias=False), np.ones((2, 1000), "float32"), []
    optimizer, first = optim.SGD(model.parameters(), lr=0.01), model(x).compute()
    for _ in range(24):
        outputs.append(model(x))
        plain_step(model, optimizer, x, np.zeros(2, int))

    def resident_bytes(dask_worker):
        contexts = dask_worker.extensions["locograd"].contexts.values()
        return sum(array.nbytes for context in contexts for array in context.held.values())

    held = client.run(resident_bytes)
    assert 0 < max(held.values()) <= lg.locales()[0]._budget + (8 << 20)
    np.testing.assert_allclose(outputs[0].compute(), first, atol=1e-5)
    assert outputs[-1].compute()[0, 0] > outputs[1].compute()[0, 0] > first[0, 0]


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["local_cluster", "LocalCluster"])
def test_rows_become_columns_beyond_the_workers_memory(kind):
    with workers_that_survive("600MiB", kind=kind):
        assert by_columns(sums_of_indices(14_000, 200)) == 14_000**2 * 13_999


@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "threads"), [("local_cluster", 1), ("LocalCluster", 4)])
def test_what_is_not_refused_runs(kind, threads):
    with workers_that_survive("600MiB", threads, kind):
        assert by_columns(sums_of_indices(5000, 410)) == 5000**2 * 4999
        assert lg.sort(sums_of_indices(10_000, 1250), axis=1).persist().sum().item() == 10_000**2 * 9999
        assert sums_of_indices(12_000, 200).persist().compute()[-1, -1] == 23_998
        assert lg.tensor(np.ones((12_000, 12_000)), chunks={0: 200}).sum().item() == 12_000**2


@pytest.mark.large
def test_workers_that_cannot_spill_are_not_given_more_than_they_hold():
    with (
        dask.config.set({"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False}),
        workers_that_survive("600MiB", kind="LocalCluster"),
        pytest.raises(lg.MemoryBudgetError, match="spill"),
    ):
        sums_of_indices(12_000, 200).persist()
