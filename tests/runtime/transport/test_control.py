"""Steps go straight from a client to its workers, and by the scheduler when that will not do."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd._runtime.client import session
from locograd._runtime.client.runners import resident
from locograd._runtime.dask import adapter
from locograd._runtime.transport import control
from tests.support import assert_same, eventually, plain_step


@pytest.fixture
def verbs(monkeypatch):
    """What the client has sent by way of the scheduler. A step waits for the control connections, or their failure."""
    sent, send = [], session.Session.send
    monkeypatch.setattr(resident, "_MOST_UNSEEN", 1e9)

    def noted(self, verb, *arguments):
        sent.append(verb)
        if verb == "step":
            self.group._connecting.result(30)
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


def open_controls(dask_worker):
    watched = [key.fileobj for key in dask_worker.loop.asyncio_loop._selector.get_map().values()]
    return sum(type(each) is socket.socket for each in watched)


def test_only_the_first_step_passes_the_scheduler(client, verbs):
    descend()
    assert verbs.count("step") == 1
    assert max(client.run(outcomes_kept).values()) <= 1


@pytest.mark.parametrize(("direct", "passing"), [(None, 1), (False, 12)])
def test_a_client_on_the_schedulers_host_goes_direct_unless_told_not_to(direct, passing, shared_cluster, verbs):
    with Client(shared_cluster.scheduler_address, direct_to_workers=direct):
        descend()
    assert verbs.count("step") == passing


@pytest.fixture
def tunnel(shared_cluster):
    """Another address of the scheduler, as ssh would give."""
    host, port = shared_cluster.scheduler_address.removeprefix("tcp://").split(":")

    async def copy(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    loop = shared_cluster.loop.asyncio_loop
    server = asyncio.run_coroutine_threadsafe(asyncio.start_server(forward, "127.0.0.1"), loop).result()
    yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    loop.call_soon_threadsafe(server.close)


@pytest.mark.parametrize(("direct", "passing"), [(None, 12), (True, 1)])
def test_a_client_behind_a_tunnel_tries_no_workers_address_unless_told_to(direct, passing, tunnel, verbs):
    with Client(tunnel, direct_to_workers=direct):
        descend()
    assert verbs.count("step") == passing


def test_a_scheduler_in_another_process_sees_a_step_now_and_then(shared_cluster, verbs, monkeypatch):
    with Client(shared_cluster.scheduler_address):
        weights = descend()
        shared_cluster.scheduler.idle_since = 1.0
        monkeypatch.setattr(resident, "_MOST_UNSEEN", 0)
        weights.sum().item()
        assert shared_cluster.scheduler.idle_since != 1.0


@pytest.mark.parametrize("how", [socket.SHUT_WR, socket.SHUT_RD])
def test_steps_go_on_when_the_last_workers_connection_breaks(how, client, verbs):
    descend()
    *_, end = session.current_session().group._control._ends.values()
    end.connection.shutdown(how)
    if how == socket.SHUT_RD:
        end.receive = lambda: None  # or Linux would still hand over a reply that came before the client looked
    descend()
    assert verbs.count("step") > 10 and verbs.count("create_group") == 1
    assert max(client.run(outcomes_kept).values()) <= 2


@pytest.mark.parametrize("unseen", [0, 1e9])
def test_a_request_that_is_lost_on_its_way_is_sent_again(unseen, client, verbs, monkeypatch):
    weights = descend()
    *_, end = session.current_session().group._control._ends.values()
    monkeypatch.setattr(control, "_REPLY_TIMEOUT", 0.01)
    monkeypatch.setattr(end, "send", lambda request: True)
    first = dispatch.start([(weights * 2)._node])
    monkeypatch.setattr(resident, "_MOST_UNSEEN", unseen)
    second = dispatch.start([(weights * 4)._node])
    assert_same(second.result()[0], np.full(3, 0.5**10))
    assert_same(first.result()[0], np.full(3, 0.5**11))


def test_a_late_reply_is_asked_for(client, verbs, monkeypatch):
    monkeypatch.setattr(control, "_REPLY_TIMEOUT", 0)
    descend(steps=30)
    assert "outcome" in verbs
    assert max(client.run(outcomes_kept).values()) <= 1


def test_a_large_reply_is_asked_for(client, verbs):
    weights = descend(size=20_000)
    verbs.clear()
    assert_same(weights, np.full(20_000, 0.5**12))
    assert "outcome" in verbs and "step" not in verbs


def test_a_large_request_passes_the_scheduler(client, verbs):
    weights = descend()
    verbs.clear()
    terms = [lg.tensor(np.full((10, 3), float(i))) for i in range(400)]
    assert_same((weights * lg.stack(terms)).sum(), np.float64(30 * sum(range(400)) * 0.5**12))
    assert "step" in verbs


def test_a_step_that_fails_names_its_cause_and_leaves_no_connection(client, verbs):
    model = nn.Linear(4, 3)
    optimizer, x = optim.SGD(model.parameters(), lr=0.1), lg.ones((8, 4), chunks={0: 4})

    ends = []
    for _ in range(3):
        plain_step(model, optimizer, x, np.zeros(8, int))
        ends += session.current_session().group._control._ends.values()
        with pytest.raises(lg.LocogradError, match="7"):
            plain_step(model, optimizer, x, np.full(8, 7))
    plain_step(model, optimizer, x, np.zeros(8, int))
    gc.collect()
    assert optimizer.step_count == 4 and {end.connection.fileno() for end in ends} == {-1}
    eventually(lambda: set(client.run(open_controls).values()) == {1})


@pytest.mark.parametrize("size", [3, 20_000])
def test_several_threads_may_wait_for_one_step(size, client, verbs):
    weights = descend(size=size)
    with ThreadPoolExecutor(3) as threads:
        for _ in range(10):
            run = dispatch.start([(weights * 2)._node])
            for waiting in [threads.submit(run.result) for _ in range(3)]:
                assert_same(waiting.result()[0], np.full(size, 0.5**11))
    assert verbs.count("create_group") == 1
