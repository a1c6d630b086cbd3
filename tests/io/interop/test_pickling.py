"""Tensors, modules and optimizers go through pickle."""

import pickle
import traceback

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, worker_client
from numpy.testing import assert_allclose, assert_array_equal

import locograd as lg
from locograd import nn, optim
from locograd._io.interop import pickling

VALUES = np.arange(24.0).reshape(6, 4) / 10


def again(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("dtype", ["bool", "int16", "bfloat16", "float64"])
def test_values_dtype_and_chunks_come_back(dtype, protocol):
    x = (lg.tensor(VALUES, chunks=((4, 0, 2), 3)) * 10).astype(dtype)
    for tensor in (x, x[0, 1], x[:0]):
        found = again(tensor, protocol)
        assert (found.dtype, found.chunks) == (tensor.dtype, tensor.chunks)
        assert_array_equal(found.compute(), tensor.compute())


def test_a_leaf_stays_one_and_a_result_is_detached():
    w = lg.tensor(VALUES, requires_grad=True)
    leaf, same, result = again([w, w, w * 2])
    assert leaf is same and not result.requires_grad
    (leaf * result).sum().backward()
    assert_allclose(leaf.grad.compute(), 2 * VALUES)
    assert w.grad is None
    with pytest.raises(lg.LocogradError, match="pickling this tensor"):
        lg.grad(lambda x: again(x * 2).sum())(w)


def test_changing_an_out_of_band_buffer_changes_no_tensor():
    buffers = []
    pickled = pickle.dumps(lg.tensor(VALUES), 5, buffer_callback=buffers.append)
    memory = bytearray(buffers[0])
    found = pickle.loads(pickled, buffers=[memory])
    memory[:] = bytes(len(memory))
    assert_array_equal(found.compute(), VALUES)


def test_a_model_and_its_optimizer_train_on_as_the_originals_do(anywhere):
    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            (model(lg.tensor(VALUES, "float32", chunks=(3, 4))) ** 3).mean().backward()
            optimizer.step()
            schedule.step()
        return lg.compute(*model.state_dict().values())

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad = False
    optimizer = optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.1)
    originals = (model, optimizer, optim.lr_scheduler.StepLR(optimizer, 3))
    train(*originals)
    copies = again(originals)
    assert type(copies[0][0].weight) is nn.Parameter and copies[0][2].weight is copies[0][0].weight
    for found, wanted in zip(train(*copies), train(*originals), strict=True):
        assert_allclose(found, wanted, rtol=1e-6)


def test_a_large_lazy_tensor_stays_lazy(client, tmp_path):
    lg.tensor(VALUES, chunks=2).to_zarr(tmp_path / "x.zarr")
    ones = lg.from_dask(da.ones((1 << 33, 1, 1), chunks=(1 << 27, 1, 1)))
    huge = ones * lg.from_zarr(tmp_path / "x.zarr") + lg.tensor(VALUES).persist()
    pickled = pickle.dumps(huge)
    assert len(pickled) < 20_000 and pickle.loads(pickled).chunks == huge.chunks


def test_a_pickled_graph_gives_the_same_values_and_gradients(client, monkeypatch, tmp_path):
    monkeypatch.setattr(pickling, "_LARGEST_COMPUTED", 0)
    lg.tensor(VALUES, chunks=2).to_zarr(tmp_path / "x.zarr")
    scale, array = lg.tensor(VALUES[0]).persist(), da.from_array(VALUES, chunks=3)
    x = (lg.from_zarr(tmp_path / "x.zarr") + lg.from_dask(array - array.mean())).requires_grad_()
    result = lg.cumsum(lg.tanh(x * scale) + lg.random.normal(size=(6, 4)), 0)
    (result**2).sum().backward()
    for tensor in (result, x.grad):
        assert "graph" in tensor.__getstate__()
        assert_allclose(again(tensor).compute(), tensor.compute(), rtol=1e-12)


def test_a_graph_of_another_version_is_refused_by_name(monkeypatch):
    pickled = pickle.dumps(lg.zeros(1 << 30))
    monkeypatch.setattr(pickling, "__version__", "9.9")
    with pytest.raises(lg.FormatError, match=r"which 9\.9 cannot run"):
        pickle.loads(pickled)


def test_a_task_takes_and_gives_tensors(client):
    x, model = lg.tensor(VALUES, chunks=2) * 2, nn.Linear(4, 2, dtype="float64")
    assert_allclose(client.submit(lambda f, t: f(t), model, client.scatter(x)).result().compute(), model(x).compute())
    assert list(client.run(lambda t: t.sum().item(), x).values()) == [pytest.approx(2 * VALUES.sum())] * 2


def test_a_task_that_sees_a_client_does_not_wait_for_its_own_thread():
    def total(tensor):
        return lg.locales()[0].address, tensor.sum().item()

    def seceded(tensor):
        with worker_client():
            return total(tensor)

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    with dask.config.set(scheduler=None), Client(processes=False, protocol="tcp://", **options) as client:
        x, [worker] = lg.ones(6, chunks=2), client.nthreads()
        address, value = client.submit(total, x).result(20)
        assert (address != worker, value) == (True, 6)
        assert client.submit(seceded, x).result(20) == (worker, 6)


def test_dask_is_refused_what_the_cluster_holds_rather_than_left_to_deadlock(client):
    held = lg.ones(4, chunks=2).persist()
    for call in (client.run, client.submit, lambda _, value: client.scatter(value)):
        with pytest.raises((lg.LocogradError, TypeError)) as caught:
            call(len, held + 1)
        assert "client.compute(tensor)" in "".join(traceback.format_exception(caught.value))
    assert client.submit(np.sum, client.compute(held + 1)).result() == 8


def test_an_op_refuses_a_tensor_among_its_attributes():
    class Scale(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            return x * self.by[0]

    op = Scale()
    op.by = [lg.ones((), requires_grad=True)]
    with pytest.raises(lg.LocogradError, match="among its attributes"):
        op(lg.ones(3))
