"""What a local cluster hands back as it closes, and that it closes quietly."""

import asyncio
import importlib
import shutil
import threading

import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._runtime.client.session import session_of
from tests.support import assert_same, plain_step, values_of


@pytest.mark.large
def test_a_large_model_and_a_profile_outlive_their_cluster():
    with lg.profile() as profile, lg.local_cluster(2):
        weight = nn.Parameter(lg.broadcast_to(lg.arange(1024.0), (100 << 10, 1024)), chunks={0: 10 << 10})
        optimizer = optim.SGD([weight], lr=0.5)
        weight.sum().backward()
        optimizer.step()
    assert weight.nbytes == 400 << 20
    assert_same(weight[::4999], np.tile(np.arange(1024, dtype="float32") - 0.5, (21, 1)), 0)
    assert weight.max(0).sum().item() == weight.min(0).sum().item() == 1023 * 512 - 512
    assert {row.locale for row in profile.rows} >= {"0", "1"}


def delay_heartbeats(scheduler):
    """Each worker then has one on its way whenever it closes, as happens by chance when the scheduler is busy."""
    answer, waiting, all_wait = scheduler.handlers["heartbeat_worker"], set(), threading.Event()

    async def late(*, address, **report):
        reply = answer(address=address, **report)
        waiting.add(address)
        if waiting >= set(scheduler.workers):
            all_wait.set()
        while address in scheduler.workers and scheduler.workers[address].status.name == "running":
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5)
        return reply

    scheduler.handlers["heartbeat_worker"] = late
    assert all_wait.wait(60)


@pytest.mark.slow
def test_closing_while_a_heartbeat_is_under_way_prints_nothing(capfd):
    with lg.local_cluster(1) as client:
        delay_heartbeats(client.cluster.scheduler)
    assert "Traceback" not in capfd.readouterr().err


@pytest.fixture
def fetching(monkeypatch):
    """As if the client had little memory, and could fetch little at a time."""
    module = importlib.import_module("locograd._tensor.fetch_state")
    monkeypatch.setattr(module, "_free_bytes", lambda: 5000)
    monkeypatch.setattr(module, "_LARGEST_FETCH", 6000)
    return module


def trained(data):
    model = nn.Sequential(nn.Linear(50, 61), nn.BatchNorm1d(61), nn.Linear(61, 3))
    optimizer = optim.Adam(model.parameters())
    plain_step(model, optimizer, data, np.arange(8) % 3)
    return model, optimizer


def test_state_that_does_not_fit_in_memory_is_fetched_to_a_file(shared_cluster, fetching):
    data = np.random.default_rng(0).random((8, 50), "float32")
    with Client(shared_cluster) as client:
        model, optimizer = trained(data)
        snapshot, before = model.state_dict(), values_of(model)
        plain_step(model, optimizer, data, np.arange(8) % 3)
        now = values_of(model)
        made_there = nn.Parameter(lg.ones(1000, chunks=500).persist())
        fetching.fetch_state(session_of(client))
    for name, value in values_of(model).items():
        assert_same(value, now[name], 0)
        assert_same(snapshot[name], before[name], 0)
    assert made_there.sum().item() == 1000
    plain_step(model, optimizer, data, np.arange(8) % 3)
    assert optimizer.state[model[0].weight]["step"] == 3


@pytest.mark.large
def test_a_cluster_whose_state_fits_nowhere_stays_open_once(fetching, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(".")._replace(free=0))
    client = lg.local_cluster(1)
    try:
        model, _ = trained(np.ones((8, 50), "float32"))
        before = values_of(model)
        with pytest.raises(lg.MemoryBudgetError, match=r"still open.*model.save"):
            client.close()
        assert_same(model[0].weight, before["0.weight"], 0)
    finally:
        client.close()
    assert client.status == "closed"


def test_a_profile_that_outlasts_another_client_shows_no_partial_times(shared_cluster):
    with lg.profile() as profile, Client(shared_cluster):
        lg.ones(1000, chunks=500).sum().item()
    with pytest.raises(lg.LocogradError, match="inside its block"):
        profile.table()
