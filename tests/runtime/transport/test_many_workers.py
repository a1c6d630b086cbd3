"""Training on more than two workers, whose collectives take several rounds."""

import logging
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd._runtime.client.runners.resident import ProcessGroup

X = np.random.default_rng(0).normal(size=(150, 130))
Y = np.random.default_rng(1).integers(0, 5, 150)


@contextmanager
def cluster_of(workers, *, processes):
    options = {
        "protocol": "tcp://",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
    }
    with (
        dask.config.set(scheduler=None),
        LocalCluster(n_workers=workers, threads_per_worker=1, processes=processes, memory_limit="2GiB", **options) as c,
    ):
        yield c


@pytest.fixture
def on_hosts(monkeypatch):
    """Has the next process groups share memory only among the workers that have the same label."""
    call = ProcessGroup._call

    def start(hosts):
        def masked(group, verb, *arguments):
            replies = call(group, verb, *arguments)
            if verb != "connect_group":
                return replies
            return [{peer for peer in peers if hosts[peer] == host} for peers, host in zip(replies, hosts, strict=True)]

        monkeypatch.setattr(ProcessGroup, "_call", masked)

    return start


def train(store, clip=None):
    """A sharded weight, small ones, a batch norm's statistics and rows that are exchanged. The last batch has 6."""
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(130, 257), nn.BatchNorm1d(257), nn.Tanh(), nn.Linear(257, 5)).astype("float64")
    loader = lg.DataLoader(lg.from_zarr(store, "x"), lg.from_zarr(store, "y"), batch_size=48, shuffle=True, seed=0)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, clip_grad_norm=clip, progress=False)
    losses = trainer.fit(loader, steps=6).losses
    return np.concatenate([losses, *(value.ravel() for value in lg.compute(*model.state_dict().values()))])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "data.zarr"
    for name, array in {"x": X, "y": Y}.items():
        lg.tensor(array, chunks={0: 50}).to_zarr(path, name)
    return path


def assert_trains_alike(store, on_hosts, layouts, clip, *, processes):
    expected = train(store, clip)
    with cluster_of(len(layouts[0]), processes=processes) as cluster:
        for hosts in layouts:
            on_hosts(hosts)
            with Client(cluster):
                first, second = train(store, clip), train(store, clip)
            np.testing.assert_allclose(first, expected, atol=1e-11, rtol=0)
            assert first.tobytes() == second.tobytes()


@pytest.mark.slow
def test_five_workers_on_uneven_hosts_train_as_one_process_does_and_repeat_exactly(store, on_hosts):
    assert_trains_alike(store, on_hosts, ["abacb"], None, processes=False)


@pytest.mark.large
@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("layouts", [("aaa", "abc", "abb"), ("aaab", "abab"), ("aaaaa", "aabbc", "abcde")], ids=str)
def test_processes_on_any_hosts_train_as_one_process_does_and_repeat_exactly(store, on_hosts, layouts, clip):
    assert_trains_alike(store, on_hosts, layouts, clip, processes=True)


@pytest.mark.large
def test_sixteen_workers_train_to_the_result_of_two(store, on_hosts):
    with cluster_of(2, processes=True) as cluster, Client(cluster):
        expected = train(store)
    with cluster_of(16, processes=True) as cluster:
        for hosts in ("a" * 16, "aaaaaabbbbccccdd"):
            on_hosts(hosts)
            with Client(cluster):
                assert len(lg.locales()) == 16
                np.testing.assert_allclose(train(store), expected, atol=1e-11, rtol=0)


def test_a_step_that_cannot_be_resident_is_planned_without_collectives(client, monkeypatch):
    def step():
        weight = nn.Parameter(np.ones(130), dtype="float64")
        optimizer = optim.SGD([weight], 0.5)
        (lg.tensor(X, chunks={0: 50}) @ weight).sum().backward()
        optimizer.step()
        return weight.compute()

    refused = []
    monkeypatch.setattr(dispatch, "can_be_resident", lambda job, *_: refused.extend(job.plan.collectives))
    np.testing.assert_allclose(step(), 1 - 0.5 * X.sum(0))
    assert refused
