"""Work beyond the workers' memory runs, or is refused beforehand with advice that works. No worker dies."""

import ast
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
    return lg.sort(x.rechunk((len(x), 410)), axis=0).sum().item()


def refusal(x):
    with pytest.raises(lg.MemoryBudgetError, match=r"recorded at .*test_memory_check.py:\d+") as caught:
        by_columns(x)
    return str(caught.value)


def by_way_of_storage(x, advice, path):
    found = re.search(r"x.rechunk\((.*?\))\).to_zarr.*from_zarr\(path, chunks=(.*?\))", advice)
    x.rechunk(ast.literal_eval(found[1])).to_zarr(path)
    return lg.from_zarr(path, chunks=ast.literal_eval(found[2]))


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


def test_rows_into_columns_is_refused_before_it_starts_with_two_ways_on(limit, tmp_path):
    limit(300 << 20)
    x = sums_of_indices(3000, 300)
    with pytest.raises(lg.MemoryBudgetError, match="parts of 10 others") as caught:
        lg.sort(x.rechunk((3000, 300)), axis=0).sum().item()
    stored = by_way_of_storage(x, str(caught.value), tmp_path / "x.zarr")
    assert lg.sort(stored, axis=0).sum().item() == 3000**2 * 2999
    limit(advised_limit(str(caught.value)))
    assert lg.sort(x.rechunk((3000, 300)), axis=0).sum().item() == 3000**2 * 2999


def test_the_full_size_is_refused_at_once(limit):
    limit(600 << 20)
    assert "from_zarr(path, chunks=(8200, 410))" in refusal(sums_of_indices(8200, 410))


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
def test_both_ways_on_work_on_real_workers(kind, tmp_path):
    x, expected = sums_of_indices(8200, 410), 8200**2 * 8199
    with workers_that_survive("600MiB", kind=kind):
        advice = refusal(x)
        assert by_columns(by_way_of_storage(x, advice, tmp_path / "x.zarr")) == expected
    with workers_that_survive(advised_limit(advice), kind=kind):
        assert by_columns(x) == expected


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
