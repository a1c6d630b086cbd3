"""A one-off computation that loses a worker keeps what it has finished."""

import os
import signal
import time
from collections import Counter

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd._plan import plan_for
from locograd._plan.key import Machine
from locograd._plan.schedule import tasks
from locograd._runtime import dispatch
from locograd._runtime.client.runners import resume
from tests.support import assert_same, eventually

CHUNKS, ROWS = 36, 64
VALUES = np.random.default_rng(0).normal(size=(CHUNKS * ROWS, 32))
VALUES[:, 0] = np.arange(len(VALUES)) // ROWS
CHUNK_BYTES = VALUES.nbytes // CHUNKS


@pytest.fixture(autouse=True)
def _short_tasks(monkeypatch):
    """Each task has one chunk, and is worth a replica."""
    monkeypatch.setattr(tasks, "_LARGEST_LOAD", CHUNK_BYTES)
    monkeypatch.setattr(resume, "_LEAST_WORK", CHUNK_BYTES)
    monkeypatch.setattr(
        dispatch, "machine_of", lambda locales: Machine(tuple(each.name for each in locales), 1, 12 * CHUNK_BYTES)
    )
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


def noted(folder, fatal=(), times=1):
    """The identity, as an op that lists its chunks in a file. The `fatal` ones kill a worker, so many `times`."""

    class Noted(lg.Op):
        signature = "ij->ij"

        def forward(self, xp, x):
            with (folder / "chunks").open("a") as file:
                file.write(f"{int(x[0, 0])}\n")
            time.sleep(0.06)
            if x[0, 0] in fatal and runs(folder)[x[0, 0]] <= times:
                os.kill(os.getpid(), signal.SIGKILL)
            return x

    (folder / "chunks").write_text("")
    return Noted()


def runs(folder):
    return Counter(map(int, (folder / "chunks").read_text().split()))


def stored(folder):
    zarr.create_array(folder / "x.zarr", data=VALUES, chunks=(ROWS, 32), overwrite=True)
    return lg.from_zarr(folder / "x.zarr", chunks=(ROWS, 32))


def gradient(x):
    return lg.grad(lambda w: lg.sin(x @ w).sum())(lg.tensor(np.full(32, 0.1))).compute()


def assert_nothing_is_left(client):
    scheduler = client.cluster.scheduler
    eventually(lambda: not scheduler.tasks and set(scheduler.clients) <= {client.id, "fire-and-forget"})


@pytest.mark.parametrize("source", ["zarr", pytest.param("client", marks=pytest.mark.slow)])
def test_a_gradient_keeps_the_sums_of_a_dead_worker(source, three, tmp_path):
    def data():
        return stored(tmp_path) if source == "zarr" else lg.tensor(VALUES, chunks=(ROWS, 32))

    undisturbed = gradient(noted(tmp_path)(data()))
    result = gradient(noted(tmp_path, fatal=[21])(data()))
    assert_same(result, np.cos(VALUES @ np.full(32, 0.1)) @ VALUES)
    assert_same(result, undisturbed, 0)
    assert [runs(tmp_path)[chunk] for chunk in (14, 15, 16, 21)] == [1, 1, 1, 2]
    assert runs(tmp_path).total() < 1.5 * CHUNKS
    assert_nothing_is_left(three)


@pytest.mark.faults
def test_a_gradient_at_trained_weights_resumes_too(three, tmp_path, monkeypatch):
    machine_of = dispatch.machine_of
    monkeypatch.setattr(dispatch, "machine_of", lambda locales: machine_of(locales)._replace(budget=1 << 30))
    w = lg.zeros(32, dtype="float64", requires_grad=True)
    optimizer = lg.optim.SGD([w], lr=0.1 / len(VALUES))
    (-lg.tensor(np.ones(VALUES.shape), chunks=(ROWS, 32)) @ w).sum().backward()
    optimizer.step()  # now it is resident
    optimizer.zero_grad()
    lg.sin(noted(tmp_path, fatal=[21])(stored(tmp_path)) @ w).sum().backward()
    assert_same(w.grad, np.cos(VALUES @ np.full(32, 0.1)) @ VALUES, 1e-9)
    assert [runs(tmp_path)[chunk] for chunk in (5, 15, 21, 30)] == [1, 1, 2, 1]


@pytest.mark.slow
def test_persist_computes_again_only_what_the_dead_worker_had(three, tmp_path):
    result = (noted(tmp_path, fatal=[21])(stored(tmp_path)) * 2).persist()
    assert_same(result, VALUES * 2)
    assert {runs(tmp_path)[chunk] for chunk in (*range(12), *range(24, 36))} == {1}
    del result
    assert_nothing_is_left(three)


@pytest.mark.parametrize(
    "when", [pytest.param("reading", marks=pytest.mark.slow), pytest.param("writing", marks=pytest.mark.faults)]
)
def test_a_shuffle_writes_again_only_the_dead_workers_fragments(when, three, tmp_path):
    (before := tmp_path / "before").mkdir()
    columns = np.broadcast_to(np.arange(32.0), VALUES.shape)
    x = noted(before, fatal=[21] * (when == "writing"))(stored(tmp_path)).rechunk((-1, 1))
    ones = noted(tmp_path, fatal=[19] * (when == "reading"))(x * 0 + lg.tensor(columns, chunks=(-1, 1))) * 0 + 1
    assert_same((x * ones).sum(0), VALUES.sum(0))
    assert (runs(tmp_path)[19] if when == "reading" else runs(before)[21]) > 1
    assert sum(runs(before)[chunk] for chunk in (*range(1, 12), *range(25, 36))) <= 24
    assert runs(tmp_path).total() < 1.5 * 32


@pytest.mark.faults
def test_to_zarr_outlasts_deaths_one_after_another(three, tmp_path):
    (noted(tmp_path, fatal=[6, 21, 35])(stored(tmp_path)) * 2).to_zarr(tmp_path / "out.zarr")
    assert_same(zarr.open_array(tmp_path / "out.zarr")[:], VALUES * 2)
    assert min(runs(tmp_path)[chunk] for chunk in (6, 21, 35)) > 1
    assert_nothing_is_left(three)


@pytest.mark.faults
def test_a_chunk_that_kills_each_worker_is_given_up(three, tmp_path):
    with pytest.raises(lg.LocaleLostError, match="gave up after 4 attempts"):
        gradient(noted(tmp_path, fatal=[21], times=100)(stored(tmp_path)))
    assert 4 <= runs(tmp_path)[21] <= 6
    assert_nothing_is_left(three)
