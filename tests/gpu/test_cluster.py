"""GPU locales that are worker processes: training, transfers and mixed clusters."""

import logging
import os
import signal

import dask.config
import numpy as np
import pytest
from distributed import Client, LocalCluster

import locograd as lg
from locograd import nn, optim
from locograd._kernels.cuda import drop_graphs, namespace_for
from tests.ops.test_table import check_every_op, in_two_chunks
from tests.support import assert_same, eventually, plain_step, values_of

pytestmark = pytest.mark.timeout(400)  # workers start, and build every kernel

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((64, 256)).astype("float32"), RANDOM.integers(0, 10, 64)
WEIGHT_BYTES = 4 * 256 * 160


def network():
    """Its first weight is large enough for its update to be spread over the locales."""
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(256, 160), nn.GELU(), nn.Dropout(0.1), nn.Linear(160, 10))
    return model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def trained(steps=3):
    model, optimizer = network()
    x, labels = lg.tensor(X, chunks={0: 32}), lg.tensor(LABELS, chunks=32)
    return model, [plain_step(model, optimizer, x, labels).item() for _ in range(steps)]


@pytest.fixture(scope="module")
def expected():
    model, losses = trained()
    return values_of(model), losses


def assert_trains_as_the_cpu_does(expected):
    model, losses = trained()
    assert losses == pytest.approx(expected[1], rel=1e-4)
    for name, value in values_of(model).items():
        assert_same(value, expected[0][name], 1e-4)
    return model


def taken_counts():
    from tests.gpu.stand_in.device import COUNTS

    counts = COUNTS.copy()
    COUNTS.clear()
    return counts


def test_two_locales_that_share_a_gpu(expected, cuda, tmp_path):
    with lg.local_cluster(2, device="cuda:0"):
        assert all(locale.device == "cuda:0" for locale in lg.locales())
        check_every_op([in_two_chunks])
        with lg.profile() as profile:
            model = assert_trains_as_the_cpu_does(expected)
        assert any(row.forward > 0 for row in profile.rows)
        model.save(tmp_path / "model")
        (model[0].weight.detach() * 2).to_zarr(tmp_path / "doubled.zarr")
    assert_same(lg.load(tmp_path / "model")["0.weight"], model[0].weight.compute())
    assert_same(lg.from_zarr(tmp_path / "doubled.zarr"), 2 * model[0].weight.compute())


def test_a_jitted_trainer_on_one_gpu(cuda):
    def fitted():
        model, optimizer = network()
        trainer = lg.Trainer(model, optimizer, nn.functional.cross_entropy, jit=True, progress=False)
        loader = lg.DataLoader(lg.tensor(X) * 2, lg.tensor(LABELS), batch_size=4, shuffle=True, seed=0)
        return trainer.fit(loader, steps=20).losses

    expected = fitted()
    with lg.local_cluster(1, device="cuda") as client:
        assert fitted() == pytest.approx(expected, rel=1e-3)
        assert all(client.run(drop_any_graph).values())


def drop_any_graph():
    return drop_graphs(namespace_for("cuda:0"))


def choose_by_hand(dask_worker):
    dask.config.set({"locograd.device": "cuda:0" if dask_worker.name == 1 else "cpu"})


def test_a_cpu_and_a_gpu_in_one_cluster(expected, cuda):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.run(choose_by_hand)
        cpu, gpu = lg.locales()
        assert (cpu.device, gpu.device) == ("cpu", "cuda:0")
        x = lg.tensor(X, locale=cpu, requires_grad=True)
        (lg.tanh((x * 2).to(gpu)).to(cpu) * 3).sum().backward()
        there = (x.detach() * 2).to(gpu).persist()
        assert_same(there.to_dask().compute(), 2 * X)
        assert_same((there + 1).to_dask().compute(), 2 * X + 1)
        assert_same(x.grad, 6 * (1 - np.tanh(2 * X) ** 2), 1e-5)
        with dask.config.set({"locograd.nccl": True}), pytest.warns(UserWarning, match="a GPU of its own"):
            assert_trains_as_the_cpu_does(expected)


@pytest.mark.stand_in
def test_a_step_moves_only_its_batch_and_its_loss_and_persisted_tensors_stay(stand_in, tmp_path):
    lg.tensor(X, chunks={0: 16}).to_zarr(tmp_path / "x.zarr")
    lg.tensor(LABELS, chunks=16).to_zarr(tmp_path / "labels.zarr")
    with lg.local_cluster(device="cuda:1") as client:
        (locale,) = lg.locales()
        assert locale.device == "cuda:1" and locale._budget < 1 << 30  # the stand-in has 2 GiB
        model, _ = network()
        optimizer = optim.AdamW(model.parameters())
        loader = lg.DataLoader(*(lg.from_zarr(tmp_path / f"{name}.zarr") for name in ("x", "labels")), batch_size=16)
        batches = list(loader)
        for batch in batches[:3]:
            plain_step(model, optimizer, *batch).item()
        client.run(taken_counts)
        for batch in batches[2:]:
            plain_step(model, optimizer, *batch).item()
        (counts,) = client.run(taken_counts).values()
        assert counts["waits"] == counts["down"] == 2 and counts["bytes down"] < 32
        assert X[32:].nbytes <= counts["bytes up"] < X[32:].nbytes + 2048

        assert counts["graphs"] == 2

        x = (lg.tensor(X, chunks={0: 16}) * 2).persist()
        client.run(taken_counts)
        for _ in range(10):  # more than the generations that Dask is left to remember
            x = (x - x.mean(0) + 1).persist()
        (counts,) = client.run(taken_counts).values()
        assert counts["launches"] and counts["up"] == counts["down"] == 0
        assert_same(x, 2 * (X - X.mean(0)) + 1, 1e-5)

        before = values_of(model)
        with pytest.raises(IndexError, match="label 10 is out of range"):
            plain_step(model, optimizer, batches[0][0], lg.full(16, 10, "int64")).item()
        for name, value in values_of(model).items():
            assert_same(value, before[name], 0)


@pytest.mark.stand_in
def test_a_restarted_worker_has_its_gpu_again(stand_in):
    with dask.config.set({"locograd.shared-memory": True}), lg.local_cluster(device="cuda:1") as client:
        (before,) = lg.locales()
        # Not `restart_workers`: on a busy machine, a late heartbeat makes the old worker close its nanny.
        os.kill(client.run(os.getpid)[before.address], signal.SIGKILL)
        eventually(lambda: client.nthreads().keys() - {before.address}, seconds=120)
        (after,) = lg.locales()
        assert after.address != before.address and after.device == "cuda:1"
