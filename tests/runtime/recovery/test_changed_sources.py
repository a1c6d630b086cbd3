"""A replay gives the first run's values if its sources and ops still do, and otherwise refuses."""

import copy
import gc
import logging
import os
import signal
import socket
import weakref
from unittest.mock import Mock

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
from distributed import Client, LocalCluster

import locograd as lg
from locograd._ops.checksums import checksum_of
from locograd._runtime import dispatch
from locograd._runtime.client.session import session_of
from locograd._runtime.recovery import log
from locograd._runtime.recovery.recorder import recorder_of
from tests.runtime.faults import forget, kill, lose, network, pid_of, table
from tests.support import assert_same, eventually, plain_step, values_of

pytestmark = pytest.mark.filterwarnings("ignore:a worker was lost")
INPUTS, LABELS = table(24)
CHANGED = "other values than the first run.*has changed"


def delayed_rows(path):
    """Dask tasks that read a file which locograd knows nothing of."""
    np.save(path, INPUTS)
    read = dask.delayed(lambda start: np.load(path)[start : start + 8])
    return lg.from_dask(da.concatenate([da.from_delayed(read(at), (8, 64), "f8") for at in range(0, 24, 8)]))


def change_one_value(path):
    values = INPUTS.copy()
    values[20, 3] = np.nextafter(values[20, 3], 9)
    np.save(path, values)


def whole_steps(x, op=lambda x: x):
    model, optimizer = network()
    for _ in range(3):
        plain_step(lambda x: model[2](op(model[1](model[0](x)))), optimizer, x, LABELS)
    optimizer.zero_grad()
    return model


def fit(x, **options):
    model, optimizer = network()
    loader = lg.DataLoader(x, LABELS, batch_size=6, shuffle=True, seed=0)
    trainer = lg.Trainer(model, optimizer, lg.nn.functional.cross_entropy, progress=False, **options)
    trainer.fit(loader, epochs=3)
    return model


def assert_equal_models(model, expected):
    for name, value in values_of(model).items():
        assert_same(value, expected[name], 1e-10)


@pytest.fixture
def no_replicas():
    with dask.config.set({"locograd.spare-every": None}):
        yield


@pytest.fixture(scope="module")
def trained():
    return values_of(whole_steps(lg.tensor(INPUTS)))


@pytest.mark.parametrize("values", [np.arange(12).reshape(3, 4).T, np.array(1.5), np.zeros((0, 2)), np.arange(9)[::2]])
def test_a_checksum_goes_by_the_values_in_any_layout(values):
    assert checksum_of(values) == checksum_of(values.tobytes())


@pytest.mark.parametrize(
    "as_task_graphs", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.faults)]
)
def test_steps_on_a_dask_array_are_replayed_until_its_tasks_give_other_values(
    as_task_graphs, client, tmp_path, trained, monkeypatch, no_replicas
):
    if as_task_graphs:
        monkeypatch.setattr(dispatch, "can_be_resident", lambda *_: False)
    model = whole_steps(delayed_rows(path := tmp_path / "x.npy"))
    drop_state(client)
    assert_equal_models(model, trained)
    change_one_value(path)
    drop_state(client)
    with pytest.raises(lg.LocaleLostError, match=r"the Dask array concatenate.*has changed"):
        values_of(model)


def drop_state(client):
    """Also what Dask holds for the live arrays."""
    lose(client, 0, 1)
    for array in recorder_of(session_of(client)).live().values():
        client.cancel([future for future, _ in array.copies_on(array.session).futures.values()])


@pytest.mark.faults
@pytest.mark.parametrize("jit", [False, True])
def test_a_trainers_batches_are_checked_after_a_death(jit, three, tmp_path, no_replicas):
    expected = values_of(fit(x := delayed_rows(path := tmp_path / "x.npy"), jit=jit))
    same, other = fit(x, jit=jit), fit(x, jit=jit)
    kill(three, lg.locales()[1])
    assert_equal_models(same, expected)
    change_one_value(path)
    with pytest.raises(lg.LocaleLostError, match=CHANGED):
        values_of(other)


@pytest.mark.faults
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_trainer_does_not_go_back_to_take_its_steps_again_on_other_data(is_changed, jit, three, tmp_path):
    x, victim = delayed_rows(path := tmp_path / "x.npy"), lg.locales()[1]
    expected = values_of(fit(x, jit=jit))

    class Fault(lg.callbacks.Callback):
        def on_epoch_end(self, run, *_):
            if run.step_count == 8:
                np.save(path, INPUTS + is_changed)
                kill(three, victim)

    options = {"jit": jit, "callbacks": [Fault()], "checkpoint": tmp_path / "run"}
    if is_changed:
        with pytest.raises(lg.LocaleLostError, match=CHANGED):
            fit(x, **options)
    else:
        assert_equal_models(fit(x, **options), expected)


@pytest.mark.faults
def test_what_has_not_changed_is_not_refused_by_a_plan_for_fewer_workers(three, tmp_path, no_replicas):
    values, order = table(240)[0], np.random.default_rng(0).permutation(240)
    lg.tensor(values, chunks=(10, 32)).to_zarr(tmp_path / "x")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["x"] = values

    def read_hdf5(block_info):
        with h5py.File(tmp_path / "x.h5") as file:
            return file["x"][slice(*block_info[None]["array-location"][0])]

    sources = [
        lg.from_zarr(tmp_path / "x"),
        lg.from_dask(da.map_blocks(read_hdf5, chunks=((40,) * 6, (64,)), meta=values[:0])),
    ]
    functions = [
        lambda xp, x: x[35:170:3] - x.mean(0),
        lambda xp, x: xp.sort(x, axis=0)[:100],
        lambda xp, x: x[order] + xp.flip(x, 0),
        lambda xp, x: (x @ x.T).reshape(480, 120),
        lambda xp, x: xp.cumsum(xp.roll(x, 1, 0), axis=0),
        lambda xp, x: x.astype("float16") > 0,
    ]
    persisted = [[function(lg, x).persist() for function in functions] for x in sources]
    batches = [
        lg.persist(*next(iter(lg.DataLoader(x[1:], lg.concatenate([x, x])[120:359], batch_size=60, shuffle=shuffle))))
        for x in sources
        for shuffle in (False, True)
    ]
    expected, victim = [lg.compute(*batch) for batch in batches], lg.locales()[1]
    kill(three, victim)
    eventually(lambda: len(lg.locales()) == 3, seconds=60)
    forget(three.cluster, victim)  # its namesake, which holds nothing
    eventually(lambda: len(lg.locales()) == 2)
    assert sum(not each._node.payload.is_alive() for own in persisted for each in own) >= len(functions)
    for own in persisted:
        for tensor, function in zip(own, functions, strict=True):
            assert_same(tensor, function(np, values), 1e-10)
    for batch, arrays in zip(batches, expected, strict=True):
        for tensor, array in zip(batch, arrays, strict=True):
            assert_same(tensor, array)


@pytest.mark.faults
def test_a_source_that_fails_in_a_replay_can_be_put_right(client, tmp_path, trained, no_replicas):
    model = whole_steps(delayed_rows(path := tmp_path / "x.npy"))
    lose(client, 0, 1)
    path.write_bytes(b"")
    with pytest.raises(lg.LocaleLostError, match=r"replay of what it held failed with EOFError"):
        values_of(model)
    np.save(path, INPUTS)
    assert_equal_models(model, trained)


@pytest.mark.faults
def test_a_tensor_that_was_persisted_from_a_dask_array_is_checked_and_does_not_keep_it(client, tmp_path, no_replicas):
    lazy = delayed_rows(path := tmp_path / "x.npy")
    persisted, orphan = (2 * lazy).persist(), (2 * lazy).persist()
    drop_state(client)
    assert_same(persisted, 2 * INPUTS)
    change_one_value(path)
    drop_state(client)
    with pytest.raises(lg.LocaleLostError, match=CHANGED):
        persisted.compute()

    reader = weakref.ref(lazy._node.inputs[0].payload)
    del lazy
    gc.collect()
    assert reader() is None
    with pytest.raises(lg.LocaleLostError, match="Dask array that is no longer held"):
        orphan.compute()


@pytest.mark.faults
def test_dask_does_not_make_a_persisted_tensor_again_on_a_worker_that_restarts_at_its_address(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, worker_port=port, **options) as cluster,
        Client(cluster) as own,
    ):
        (path := tmp_path / "factor").write_text("1")
        persisted, (locale,) = scaling(lambda: float(path.read_text()))(lg.ones((4, 4))).persist(), lg.locales()
        held, pid = persisted._node.payload.copies_on(session_of(own)).futures, pid_of(own, locale)
        path.write_text("2")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: any(future.status != "finished" for future, _ in held.values()))
        eventually(lambda: all(future.status in ("finished", "error") for future, _ in held.values()), seconds=60)
        assert lg.locales()[0].address == locale.address
        with pytest.raises(lg.LocaleLostError, match=CHANGED):
            persisted.compute()


@pytest.mark.faults
def test_a_gradient_whose_log_is_gone_is_not_computed_afresh_from_its_source(client, tmp_path, no_replicas):
    model = whole_steps(lg.tensor(INPUTS))
    (loss := model(delayed_rows(path := tmp_path / "x.npy")).sum()).backward()
    loss.item()
    for entry in log.reach_of(recorder_of(session_of(client)).live()).needed:
        if entry.has_read:
            entry.forget("its log grew too long")
    change_one_value(path)
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match="log grew too long"):
        model[0].weight.grad.compute()


@pytest.mark.faults
def test_a_loader_does_not_compute_what_its_batches_share_afresh(client, tmp_path, no_replicas):
    x = delayed_rows(path := tmp_path / "x.npy")
    loader = lg.DataLoader(x - x.mean(0), batch_size=8)
    assert_same(next(iter(loader))[0], (INPUTS - INPUTS.mean(0))[:8])
    np.save(path, np.concatenate([INPUTS[:8], 0 * INPUTS[8:]]))
    drop_state(client)
    with pytest.raises(lg.LocaleLostError, match=CHANGED):
        next(iter(loader))[0].compute()


@pytest.mark.faults
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_replay_with_less_memory_may_read_chunks_that_it_does_not_need(is_changed, client, tmp_path, monkeypatch):
    values, machine_of = np.random.default_rng(0).random((512, 256)), dispatch.machine_of
    np.save(tmp_path / "x.npy", values)
    read = dask.delayed(lambda i, j: np.load(tmp_path / "x.npy")[i : i + 64, j : j + 128])
    blocks = [[da.from_delayed(read(i, j), (64, 128), "f8") for j in (0, 128)] for i in range(0, 512, 64)]
    x = lg.from_dask(da.block(blocks))
    part = x.rechunk((512, 8))[:, :3].persist()
    np.save(tmp_path / "x.npy", values + is_changed)
    monkeypatch.setattr(dispatch, "machine_of", lambda locales: machine_of(locales)._replace(budget=1 << 20))
    drop_state(client)  # the rechunk is now a shuffle, which reads all of x
    if is_changed:
        with pytest.raises(lg.LocaleLostError, match=CHANGED):
            part.compute()
    else:
        assert_same(part, values[:, :3])


def scaling(factor):
    class Scale(lg.Op):
        signature = "ij->ij"

        def forward(self, xp, x):
            return x * factor()

        def backward(self, grad, out, x):
            return grad

    return Scale()


@pytest.mark.faults
def test_an_op_is_replayed_until_it_gives_other_values(client, tmp_path, trained, no_replicas):
    (path := tmp_path / "factor").write_text("1")
    model = whole_steps(lg.tensor(INPUTS, chunks={0: 8}), op := scaling(lambda: float(path.read_text())))
    copy.deepcopy(op)  # which adds to its class
    lose(client, 0, 1)
    assert_equal_models(model, trained)
    path.write_text("2")
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match=CHANGED):
        values_of(model)


@pytest.mark.faults
def test_copying_an_object_of_a_class_that_an_op_uses_changes_no_global(client, trained, no_replicas):
    class Settings:
        factor = 1.0

    model = whole_steps(lg.tensor(INPUTS, chunks={0: 8}), scaling(lambda: Settings.factor))
    copy.copy(Settings())
    lose(client, 0, 1)
    assert_equal_models(model, trained)


@pytest.mark.faults
@pytest.mark.parametrize("kind", ["pure", "random", "global"])
def test_an_op_whose_inputs_are_new_in_a_replay_is_still_checked(kind, client, trained, no_replicas):
    factors = [1.0]
    op = scaling((lambda: np.random.default_rng().normal()) if kind == "random" else lambda: factors[-1])
    model = whole_steps(lg.tensor(INPUTS, chunks={0: 8}), op)
    factors += [2.0] * (kind == "global")
    for entry in log.reach_of(recorder_of(session_of(client)).live()).needed:  # as if the inputs had rounded otherwise
        pairs = np.frombuffer(bytes(entry.checksums), "<i8").reshape(-1, 2)
        entry.checksums = pairs[pairs[:, 0] == 0].tobytes()
    lose(client, 0, 1)
    if kind == "pure":
        assert_equal_models(model, trained)
    else:
        with pytest.raises(lg.LocaleLostError, match=CHANGED):
            values_of(model)


@pytest.mark.faults
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_step_in_flight_does_not_run_again_with_an_ops_later_globals(is_changed, client):
    factors = [2.0]
    result = scaling(lambda: factors[-1])(lg.tensor(INPUTS, chunks={0: 8}))
    step = dispatch.start([result._node], repeated=True)
    step._collect = Mock(side_effect=lg.LocaleLostError("as when a worker leaves"))
    factors += [3.0] * is_changed
    if is_changed:
        with pytest.raises(lg.LocaleLostError, match="a global that Scale uses has changed"):
            step.result()
    else:
        assert_same(step.result()[0], 2 * INPUTS)
