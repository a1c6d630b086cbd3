"""A client leaves nothing on the workers, whatever was under way when it went."""

import asyncio
import gc
import pickle
import threading

import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd import optim
from locograd._runtime.dask import adapter
from locograd._runtime.worker import service, tasks
from tests.runtime.faults import network, retire, table
from tests.support import eventually, is_clean, leftovers, plain_step


@pytest.fixture
def gone(client, shared_cluster):
    """The id of a client that has used the workers and left."""
    lg.locales()
    with Client(shared_cluster) as other:
        lg.locales()
    eventually(lambda: not any(other.id in ids for ids in client.run(contexts).values()))
    return other.id


def contexts(dask_worker):
    return set(adapter.service_of(dask_worker).contexts)


def test_a_step_that_fails_leaves_no_shared_memory_to_the_collector(client, shared_cluster):
    class Failing(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            raise ZeroDivisionError

    lg.locales()
    client.run(gc.disable)
    try:
        with Client(shared_cluster):
            weight = lg.ones(4, requires_grad=True)
            shifted = lg.roll(lg.ones(4, chunks=2) * weight, 2)
            (weight * Failing()(shifted.detach())).sum().backward()
            with pytest.raises(ZeroDivisionError):
                optim.SGD([weight], lr=0.5).step()
        eventually(lambda: is_clean(client))
    finally:
        client.run(gc.enable)


@pytest.mark.parametrize("verb", ["hold", "create_group"])
def test_a_message_that_arrives_after_its_client_has_left_is_dropped(verb, client, gone):
    addresses = list(client.nthreads())
    message = {"hold": ({(1, 0): np.ones(3)},), "create_group": ("late", addresses, True, "")}[verb]
    messages = dict.fromkeys(addresses, pickle.dumps(message))
    client.sync(client.scheduler.locograd_forward, client=gone, verb=verb, messages=messages, timeout=1)
    eventually(lambda: is_clean(client))


def test_a_task_that_outlasts_its_client_makes_nothing_resident(client, gone):
    client.submit(tasks.make_resident, gone, pickle.dumps([{(2, 0): 0}]), {0: np.ones(3)}).result()
    assert is_clean(client)


def delay_drain(note):
    """On a worker: it writes `note` when it begins to drain, and goes on when that is deleted."""
    drain = service.drain

    async def held_up(*arguments):
        note.touch()
        while note.exists():
            await asyncio.sleep(0.01)
        return await drain(*arguments)

    service.drain = held_up


def test_state_that_is_drained_after_its_client_has_left_is_dropped(three, mortal_cluster, tmp_path):
    leaver, *others = lg.locales()
    note = tmp_path / "draining"
    three.run(delay_drain, note, workers=[leaver.address])
    leaving = threading.Thread(target=retire, args=(three, leaver))
    with Client(mortal_cluster):
        model, optimizer = network()
        plain_step(model, optimizer, *table())
        leaving.start()
        eventually(note.exists)
    eventually(lambda: set(three.run(leftovers, workers=[other.address for other in others]).values()) == {(0, 0, 0)})
    note.unlink()
    leaving.join()
    eventually(lambda: is_clean(three))
