"""Tensors on real workers: placement, lifetime, and what passes through the client."""

import gc
import os
import signal
import socket
import sys
from unittest.mock import Mock

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster
from distributed.comm import tcp

import locograd as lg
from locograd import nn, optim
from locograd._runtime.client import session
from locograd._runtime.transport import control
from locograd._runtime.worker import memory
from tests.support import (
    assert_same,
    eventually,
    image_loader,
    leftovers,
    plain_step,
    small_cnn,
    values_of,
    write_images,
)


@pytest.fixture
def new_tasks(shared_cluster):
    """What the scheduler has come to remember during the test."""
    before = set(shared_cluster.scheduler.tasks)
    return lambda: set(shared_cluster.scheduler.tasks) - before


def test_without_a_client_there_is_one_locale():
    assert [(locale.name, locale.device) for locale in lg.locales()] == [("local", "cpu")]


def test_chunks_are_spread_over_the_locales_or_pinned(client):
    first, second = lg.locales()
    assert [first.name, second.name, first.host] == ["0", "1", "127.0.0.1"]
    x = lg.ones(1000, chunks=250)
    with lg.on(second):
        pinned = lg.ones(1000, chunks=250)
    for tensor, expected in [(x, [first, second]), (x.to(first), [first]), (pinned * 2, [second])]:
        held = tensor.persist()
        assert tensor.locales == held.locales == expected
        futures = [future for future, _ in held._node.payload.copies_on(session.current_session()).futures.values()]
        assert {address for where in client.who_has(futures).values() for address in where} == {
            locale.address for locale in expected
        }


def test_a_gradient_comes_back_to_the_locale_that_a_tensor_left(client):
    first, second = lg.locales()
    x = lg.tensor(np.arange(100.0), locale=first, requires_grad=True)
    loss = (x.to(second) ** 2).sum()
    loss.backward()
    assert loss.locales == [second] and x.grad.persist().locales == [first]
    assert_same(x.grad, 2 * np.arange(100.0))


def test_chunks_are_freed_with_the_last_reference(client, new_tasks):
    model = nn.Linear(100, 100)
    x = lg.ones((40, 100), chunks={0: 10}).persist()
    plain_step(model, optim.Adam(model.parameters()), x, np.zeros(40, int))
    assert new_tasks() and all(held for held, _, _ in client.run(leftovers).values())
    del model, x
    gc.collect()
    eventually(lambda: not new_tasks())
    eventually(lambda: not any(held for held, _, _ in client.run(leftovers).values()))


def test_the_scheduler_forgets_a_long_series_of_persisted_tensors(client, new_tasks):
    x = lg.zeros(100, chunks=50)
    for _ in range(30):
        x = (x + 1).persist()
    eventually(lambda: len(new_tasks()) <= 20)
    assert_same(x, np.full(100, 30.0))


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_no_batch_gradient_or_weight_passes_through_the_client(shared_memory, client, tmp_path, monkeypatch):
    write_images(tmp_path, rows=6000, chunk=500)
    model = small_cnn()
    trainer = lg.Trainer(model, optim.AdamW(model.parameters()), nn.functional.cross_entropy, progress=False)
    loader, sizes = image_loader(tmp_path, batch_size=600, shuffle=True), []
    decode, encode, split = tcp.from_frames, control._encode, control._decode

    async def received(frames, *arguments, **options):
        sizes.append(sum(memoryview(frame).nbytes for frame in frames))
        return await decode(frames, *arguments, **options)

    def noted(data):
        sizes.append(len(data))
        return data

    with dask.config.set({"locograd.shared-memory": shared_memory}):
        trainer.fit(loader, epochs=1)  # the plans travel once
        # The scheduler runs in this process, so this sees what the client sends and all that either receives.
        monkeypatch.setattr(tcp, "from_frames", received)
        monkeypatch.setattr(control, "_encode", lambda request: noted(encode(request)))
        monkeypatch.setattr(control, "_decode", lambda replies: split(noted(replies)))
        trainer.fit(loader, epochs=2)
        for batch in loader:
            plain_step(model, trainer.optimizer, *batch)
    smallest_secret = min(600 * 64, 4 * model[7].weight.size // 2)  # a batch as bytes; a locale's slice of a weight
    assert len(sizes) > 60 and sum(sizes) / 20 < smallest_secret
    assert {segments > 0 for _, _, segments in client.run(leftovers).values()} == {shared_memory}


def test_comms_and_shared_memory_give_the_same_bits(shared_cluster, tmp_path):
    write_images(tmp_path)
    results = []
    for shared_memory in (True, False):
        with Client(shared_cluster), dask.config.set({"locograd.shared-memory": shared_memory}):
            lg.random.seed(0)
            model = small_cnn()
            trainer = lg.Trainer(model, optim.Adam(model.parameters()), nn.functional.cross_entropy, progress=False)
            results.append(trainer.fit(image_loader(tmp_path), epochs=2).losses)
    assert results[0] == results[1]


def test_a_closed_client_leaves_nothing_on_the_workers(shared_cluster):
    with Client(shared_cluster):
        model, rebuildable = nn.Linear(100, 100), lg.tensor(np.ones(1000), chunks=500) * 2
        plain_step(model, optim.Adam(model.parameters()), lg.ones((8, 100), chunks={0: 4}), np.zeros(8, int))
        assert rebuildable.sum().item() == 2000
    with Client(shared_cluster) as client:
        eventually(lambda: set(client.run(leftovers).values()) == {(0, 0, 0)})
        assert rebuildable.sum().item() == 2000
        with pytest.raises(lg.LocaleLostError, match="was closed"):
            model.weight.compute()


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_a_model_and_a_profile_outlive_their_local_cluster_but_two_clusters_do_not_mix(client):
    outer = lg.ones(1000, chunks=500).persist()
    with lg.profile() as profile, lg.local_cluster(1) as inner:
        model, data = nn.Linear(100, 100), lg.ones((8, 100), chunks={0: 4}).persist()
        optimizer = optim.Adam(model.parameters())
        plain_step(model, optimizer, data, np.zeros(8, int))
        by_hand = lg.zeros(100, requires_grad=True)
        with lg.no_grad():
            by_hand += data.sum(0)  # still pending when the cluster closes
        trained, [pid] = values_of(model), inner.run(os.getpid).values()
        with pytest.raises(lg.LocogradError, match="different clusters"):
            (outer.sum() + data.sum()).item()
    assert not psutil.pid_exists(pid)
    assert "0" in {row.locale for row in profile.rows}
    assert_same(model.weight, trained["weight"], 0)
    assert_same(by_hand, np.full(100, 8.0))
    plain_step(model, optimizer, np.ones((8, 100)), np.zeros(8, int))
    assert optimizer.state[model.weight]["step"] == 2
    with pytest.raises(lg.LocaleLostError, match="was closed"):
        data.compute()


@pytest.mark.usefixtures("forked_workers")
def test_a_local_clusters_settings_reach_workers_that_restart_or_are_added_but_not_this_process(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # which a nanny replaces

    def settings():
        return [dask.config.get(name, None) for name in ("distributed.worker.memory.target", "locograd.device")]

    before, environment = settings(), dict(os.environ)
    with lg.local_cluster(1, memory_limit="600MB") as own:
        [first] = own.run(settings).values()
        assert first[0] < 0.4 and first[1] == "cpu" and settings() == before
        assert os.environ == environment and "device" not in dask.config.get("locograd", {})
        assert set(own.run(os.getenv, "OMP_NUM_THREADS").values()) == {"1"}
        own.cluster.scale(2)
        own.restart_workers(list(own.nthreads())[:1])
        own.wait_for_workers(2)
        assert list(own.run(settings).values()) == [first, first]


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_a_local_cluster_outwaits_a_slow_restart_and_replaces_a_retired_worker():
    with dask.config.set({"distributed.deploy.lost-worker-timeout": 0}), lg.local_cluster(2) as own:
        first, nanny = lg.locales()[0], own.cluster.workers[0]
        os.kill(nanny.pid, signal.SIGKILL)
        eventually(lambda: len(workers := own.nthreads()) == 2 and first.address not in workers, seconds=60)
        assert own.cluster.workers[0] is nanny
        with dask.config.set({"distributed.deploy.lost-worker-timeout": "2s"}):
            own.retire_workers([own.cluster.workers[1].worker_address])
            eventually(lambda: len(own.cluster.workers) == 1)
        own.cluster.scale(2)
        own.wait_for_workers(2, timeout=60)


def test_workers_may_be_threads_of_this_process_and_may_come_late(capsys, monkeypatch):
    monkeypatch.setattr(memory, "_GLIBC", malloc := Mock())
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster):
        with dask.config.set({"locograd.worker-wait": "0.2s"}), pytest.raises(lg.LocogradError, match="no worker"):
            lg.locales()
        assert "no workers yet" in capsys.readouterr().err
        cluster.scale(2)
        cluster.wait_for_workers(2)
        w = lg.zeros((2, 20_000), requires_grad=True)
        (lg.ones((4, 2), chunks={0: 2}) @ w).sum().backward()
        optim.SGD([w], lr=1).step()
        assert_same(w, np.full((2, 20_000), -4.0))
    malloc.mallopt.assert_not_called()


def test_a_worker_with_another_version_is_named(client, monkeypatch):
    session.session_of(client)
    monkeypatch.setattr(session, "__version__", "99")
    with pytest.raises(lg.LocogradError, match=r"needs locograd 99 .* worker tcp://127.0.0.1:\d+ has version"):
        lg.locales()


def test_a_scheduler_that_served_another_version_is_refused_until_it_forgets_it():
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as own:
        own.register_plugin(session.LocogradPlugin("0.0"))
        with pytest.raises(lg.LocogradError, match=r"served locograd 0\.0, .*'locograd-relay'"):
            lg.locales()
        own.unregister_scheduler_plugin("locograd-relay")
        assert lg.ones(4, chunks=2).sum().item() == 4


def test_a_worker_that_lacks_the_package_is_named(client):
    lacking = next(iter(client.scheduler_info()["workers"]))
    client.run(exec, "import locograd", {})
    client.run(lambda: sys.modules.update(hidden=sys.modules["locograd"], locograd=None), workers=[lacking])
    try:
        with pytest.raises(lg.LocogradError, match=rf"installed, but worker {lacking} cannot import it (?!.*worker)"):
            lg.ones(10, chunks=5).sum().item()
    finally:
        client.run(lambda: sys.modules.update(locograd=sys.modules.pop("hidden")), workers=[lacking])
    assert lg.ones(10, chunks=5).sum().item() == 10


def test_training_counts_as_activity_and_its_workers_are_not_scaled_down(client, shared_cluster):
    scheduler, model = shared_cluster.scheduler, nn.Linear(4, 2)
    optimizer = optim.SGD(model.parameters())
    plain_step(model, optimizer, np.ones((2, 4)), [0, 1])
    scheduler.idle_since = 1.0
    plain_step(model, optimizer, np.ones((2, 4)), [0, 1])
    assert scheduler.idle_since != 1.0 and scheduler.workers_to_close(n=1) == []
    assert not model(np.ones(4)).detach().persist()._node.payload.addresses  # a future, which Dask can move


@pytest.mark.usefixtures("forked_workers")
def test_a_worker_that_restarts_on_its_old_address_is_a_new_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, worker_port=port, **options) as cluster, Client(cluster) as client:
        old, new, x = nn.Linear(100, 2), nn.Linear(100, 2), lg.tensor(np.ones((2, 100)))
        plain_step(old, optim.SGD(old.parameters()), x, [0, 1])
        weight = old.weight.compute()
        client.restart()
        assert [locale.address for locale in lg.locales()] == [f"tcp://127.0.0.1:{port}"]
        assert plain_step(new, optim.SGD(new.parameters()), x, [0, 1]).item() > 0
        with pytest.warns(match="a worker was lost; replaying 1 step"):
            np.testing.assert_array_equal(old.weight.compute(), weight)


def test_only_a_large_models_optimizer_has_the_workers_import_the_compiler(client, monkeypatch):
    lg.locales()
    current, verbs = session.current_session(), []
    send = current.send
    monkeypatch.setattr(current, "send", lambda verb, messages: verbs.append(verb) or send(verb, messages))
    for size, expected in (10, 0), (1 << 15, 1), (1 << 16, 1):
        lg.optim.SGD([lg.zeros(size, requires_grad=True)], lr=0.1)
        assert verbs.count("preload_kernels") == expected
    eventually(lambda: all(client.run(lambda: "locograd._kernels.cpu.dispatch" in sys.modules).values()))
