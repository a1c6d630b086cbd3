"""Steps go by pipes between a client and the workers of its host, and by the scheduler when pipes will not do."""

import gc
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd._runtime.client import session
from locograd._runtime.dask import adapter
from locograd._runtime.transport import control_pipe
from tests.support import assert_same, count_open, eventually, plain_step


@pytest.fixture
def verbs(monkeypatch):
    """What the client has sent by way of the scheduler."""
    sent, send = [], session.Session.send

    def noted(self, verb, *arguments):
        sent.append(verb)
        return send(self, verb, *arguments)

    monkeypatch.setattr(session.Session, "send", noted)
    return sent


def descend(steps=12, size=3):
    """Each step halves the weights."""
    weights = lg.ones(size, requires_grad=True)
    optimizer = optim.SGD([weights], lr=0.25)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := (weights**2).sum()).backward()
        optimizer.step()
    assert loss.item() == size * 0.25 ** (steps - 1)
    return weights


def outcomes_kept(dask_worker):
    return sum(len(executor._outcomes) for executor in adapter.service_of(dask_worker).executors.values())


def test_only_the_first_step_passes_the_scheduler(client, verbs):
    descend()
    assert verbs.count("step") == 1
    assert max(client.run(outcomes_kept).values()) <= 1


def test_every_step_passes_the_scheduler_without_shared_memory(client, verbs):
    with dask.config.set({"locograd.shared-memory": False}):
        descend()
    assert verbs.count("step") == 12


def test_every_step_passes_a_scheduler_in_another_process(shared_cluster, verbs):
    with Client(shared_cluster.scheduler_address):
        descend()
    assert verbs.count("step") == 12


def test_a_late_reply_is_asked_for(client, verbs, monkeypatch):
    monkeypatch.setattr(control_pipe, "_REPLY_TIMEOUT", 0)
    descend(steps=30)
    assert "outcome" in verbs
    assert max(client.run(outcomes_kept).values()) <= 1


def test_a_large_reply_is_asked_for(client, verbs):
    weights = descend(size=5000)
    verbs.clear()
    assert_same(weights, np.full(5000, 0.5**12))
    assert "outcome" in verbs and "step" not in verbs


def test_a_request_larger_than_a_pipe_passes_the_scheduler(client, verbs):
    weights = descend()
    verbs.clear()
    terms = [lg.tensor(np.full((10, 3), float(i))) for i in range(400)]
    assert_same((weights * lg.stack(terms)).sum(), np.float64(30 * sum(range(400)) * 0.5**12))
    assert "step" in verbs


def test_a_step_that_fails_names_its_cause_and_leaves_no_pipe(client):
    model = nn.Linear(4, 3)
    optimizer, x = optim.SGD(model.parameters(), lr=0.1), lg.ones((8, 4), chunks={0: 4})

    def counts():
        gc.collect()
        return [count_open("pipe:"), *client.run(count_open, "pipe:").values()]

    plain_step(model, optimizer, x, np.zeros(8, int))
    before = counts()
    for _ in range(3):
        plain_step(model, optimizer, x, np.zeros(8, int))
        with pytest.raises(lg.LocogradError, match="7"):
            plain_step(model, optimizer, x, np.full(8, 7))
        plain_step(model, optimizer, x, np.zeros(8, int))
    assert optimizer.step_count == 7
    eventually(lambda: all(now <= then for now, then in zip(counts(), before, strict=True)))


@pytest.mark.parametrize("size", [3, 5000])
def test_several_threads_may_wait_for_one_step(size, client, verbs):
    weights = descend(size=size)
    with ThreadPoolExecutor(3) as threads:
        for _ in range(10):
            run = dispatch.start([(weights * 2)._node])
            for waiting in [threads.submit(run.result) for _ in range(3)]:
                assert_same(waiting.result()[0], np.full(size, 0.5**11))
    assert verbs.count("create_group") == 1
