"""The log and the replicas stay small, and a replay gives the same values or refuses.

A loss is made here by having a worker forget what it holds, which costs no new process.
"""

import gc
import weakref
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import locograd as lg
from locograd._ops.layout import skip_aliases
from locograd._runtime import dispatch
from locograd._runtime.client import memory_check
from locograd._runtime.client.job import Job
from locograd._runtime.client.memory_check import Fit
from locograd._runtime.client.session import session_of
from locograd._runtime.common import scratch
from locograd._runtime.recovery import log, replay, replicas
from locograd._runtime.recovery.recorder import recorder_of
from tests.runtime.faults import lose, network, table
from tests.support import assert_same, eventually, leftovers, plain_step, values_of

pytestmark = pytest.mark.filterwarnings("ignore:a worker was lost")
CAUSES = ["turned off", "too large"]  # of there being no replica


def train(model, optimizer, steps, rows=16):
    inputs, labels = table(rows)
    for _ in range(steps):
        batch = lg.tensor(inputs + optimizer.step_count / 10, chunks={0: rows // 2})
        plain_step(model, optimizer, batch, labels)
    return model


def entries(client):
    return log.reach_of(recorder_of(session_of(client)).live()).needed


def held(client):
    return sum(count for count, _, _ in client.run(leftovers).values())


def assert_equal_models(model, expected):
    for name, value in values_of(model).items():
        assert_same(value, expected[name], 1e-10)


@pytest.fixture(scope="module")
def after():
    model, optimizer = network()
    return {steps: values_of(train(model, optimizer, 1)) for steps in range(1, 9)}


def test_all_state_and_an_old_tensor_come_back_from_the_clients_batches(client, after):
    model, optimizer = network()
    old = train(model, optimizer, 2)[0].weight * 2
    train(model, optimizer, 3)
    lose(client, 0, 1)
    with pytest.warns(match="a worker was lost; replaying 5 steps on 2 locales$") as caught:
        train(model, optimizer, 3)
    assert caught[0].filename.endswith("support.py")
    assert_equal_models(model, after[8])
    assert_same(old, 2 * after[2]["0.weight"], 1e-10)


def test_a_replay_starts_at_the_replica_which_outlasts_two_losses_in_turn(client, after):
    model, optimizer = network()
    train(model, optimizer, 4)
    recorder_of(session_of(client)).replicate()
    train(model, optimizer, 2)
    for rank in (0, 1):
        lose(client, rank)
        with pytest.warns(match="replaying 2 steps"):
            assert_equal_models(model, after[6])
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match=r"of a model or an optimizer is lost.*replica was lost too.*lg.save"):
        train(model, optimizer, 1)
    assert optimizer.step_count == 6


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["loss", "Ctrl-C"])
def test_a_replay_that_is_interrupted_begins_again(interruption, client, after, monkeypatch):
    model, optimizer = network()
    train(model, optimizer, 4)
    lose(client, 1)
    attach, calls = replay._attach, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3 and interruption == "Ctrl-C":
            raise KeyboardInterrupt
        if len(calls) == 3:
            lose(client, 0)
        return attach(*arguments)

    monkeypatch.setattr(replay, "_attach", interrupted)
    if interruption == "Ctrl-C":
        with pytest.raises(KeyboardInterrupt):
            train(model, optimizer, 1)
        assert optimizer.step_count == 4
    assert_equal_models(train(model, optimizer, 1), after[5])
    assert len(calls) == 3 + 4


def test_the_log_keeps_neither_old_states_nor_batches_on_the_workers(client):
    model, optimizer = network()
    train(model, optimizer, 2)
    gc.collect()
    session_of(client).call("release", {at: (names,) for at, names in session_of(client).take_released().items()})
    early = held(client)
    train(model, optimizer, 10)
    eventually(lambda: held(client) <= early)
    assert sum(entry.steps for entry in entries(client)) == 12


@pytest.mark.parametrize("cause", ["", *(pytest.param(cause, marks=pytest.mark.faults) for cause in CAUSES)])
def test_the_log_is_cut_when_it_has_grown(cause, client, monkeypatch):
    monkeypatch.setattr(log, "MOST_BYTES", 200_000)
    if cause == "too large":
        monkeypatch.setattr(replicas, "_SHARE_OF_BUDGET", 1 << 30)
    model, optimizer = network()
    with dask.config.set({"locograd.spare-every": None if cause == "turned off" else "1h"}):
        train(model, optimizer, 1)
        first = weakref.ref(next(entry for entry in entries(client) if entry.given).replicas[0])
        train(model, optimizer, 8)
        eventually(lambda: first() is None)
    expected = values_of(model)
    lose(client, 0)
    if cause:
        with pytest.raises(lg.LocaleLostError, match=f"{cause}.*log grew too long"):
            values_of(model)
    else:
        assert_equal_models(model, expected)


def test_a_loop_that_persists_each_turn_gets_a_replica_and_a_data_set_does_not(client, monkeypatch):
    monkeypatch.setattr(replicas, "_SHORT_REPLAY", np.inf)
    monkeypatch.setattr(replicas, "_LIGHT_LOG", 60_000)
    data = total = lg.arange(600.0, chunks=300).persist()
    for _ in range(5):
        total = (total + data).persist()
    recorder_of(session_of(client)).replicate()
    assert [replicas.has_replica(each._node.payload) for each in (data, total)] == [False, True]
    assert len(entries(client)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("stamps_chunks", [True, pytest.param(False, marks=pytest.mark.faults)])
@pytest.mark.parametrize("by_loader", [True, False])
def test_a_replay_refuses_a_store_that_was_written_in_place(by_loader, stamps_chunks, client, tmp_path, monkeypatch):
    if not stamps_chunks:
        monkeypatch.setattr("locograd._io.zarr.reading._MOST_STAMPED", 0)
        monkeypatch.setattr("locograd._data.versions._LARGEST_SENT", 0)
    (model, optimizer), (inputs, labels) = network(), table(16)
    zarr.create_array(tmp_path / "x", data=inputs, chunks=(8, 64))
    x = lg.from_zarr(tmp_path / "x")
    for _ in range(2):
        plain_step(model, optimizer, next(iter(lg.DataLoader(x, batch_size=16)))[0] if by_loader else x, labels)
    optimizer.zero_grad()  # which hold the last batch
    expected = values_of(model)
    eventually(lambda: not any(client.run(lambda: len(scratch._caches)).values()))  # the log holds no lease
    lose(client, 1)
    assert_equal_models(model, expected)

    zarr.open_array(tmp_path / "x")[8:] = 0
    eventually(lambda: not any(client.run(lambda: len(scratch._caches)).values()))
    lose(client, 1)
    with pytest.raises(lg.LocaleLostError, match="has changed"):
        values_of(model)


@pytest.mark.faults
def test_a_replay_refuses_a_store_behind_a_dask_array_that_was_written_in_place(client, tmp_path):
    (model, optimizer), (inputs, labels) = network(), table(16)
    zarr.create_array(tmp_path / "x", data=inputs, chunks=(8, 64))
    plain_step(model, optimizer, lg.from_dask(da.from_zarr(tmp_path / "x")), labels)
    expected = values_of(model)
    lose(client, 0, 1)
    assert_equal_models(model, expected)

    zarr.open_array(tmp_path / "x")[8:] = 0
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match="has changed"):
        values_of(model)


@pytest.mark.slow
def test_the_log_lets_go_of_batches_that_dask_holds(client, monkeypatch):
    monkeypatch.setattr(log, "MOST_BYTES", 2 << 20)
    weight, keys = lg.zeros(1 << 16, requires_grad=True), []
    optimizer = lg.optim.SGD([weight], 0.1)
    with dask.config.set({"locograd.spare-every": "1h"}):
        for step in range(8):
            batch = da.full(1 << 16, float(step)).persist()
            keys.append((batch.name, 0))
            optimizer.zero_grad()
            (weight * lg.from_dask(batch)).sum().backward()
            optimizer.step()
        eventually(lambda: gc.collect() is None or keys[0] not in client.cluster.scheduler.tasks)


def test_a_replica_leaves_room_for_steps_that_need_nearly_all_the_memory(client, monkeypatch):
    monkeypatch.setattr(dispatch, "can_be_resident", lambda *_: False)
    (model, optimizer), recorder = network(), recorder_of(session_of(client))
    for room, fits in [(1000, False), (10 << 20, True)]:
        fit = Fit(True, False, lg.locales()[0]._capacity - room)
        monkeypatch.setattr(dispatch, "check_fit", lambda *_, fit=fit: fit)
        train(model, optimizer, 1)
        recorder.replicate()
        assert any(entry.steps and entry.replicas for entry in entries(client)) == fits


def leave_room(monkeypatch, nbytes):
    """Has the memory check believe that a locale has only so much. Plans stay as they are."""
    locale = SimpleNamespace(name="0", _capacity=nbytes, _budget=nbytes, _gpu="a", _threads=1)
    monkeypatch.setattr(memory_check, "_smallest", lambda _: locale)
    monkeypatch.setattr(Job, "budget", nbytes)


@pytest.mark.slow
def test_a_replica_gives_way_to_work_that_fits_only_without_it(client, monkeypatch, after):
    (model, optimizer), session = network(), session_of(client)
    train(model, optimizer, 3)
    gc.collect()
    state, recorder = session.resident_bytes(), recorder_of(session)
    recorder.replicate()
    eventually(lambda: not session._dropped)
    before, work = held(client), lg.arange(16_000.0, chunks=8000).sum()
    assert session.resident_bytes() > 1.5 * state
    with monkeypatch.context() as patch:
        leave_room(patch, state // 2)
        with pytest.raises(lg.MemoryBudgetError):
            work.item()
        assert session.resident_bytes() > 1.5 * state  # dropping it would not have helped
        leave_room(patch, state + 200_000)
        assert work.item() == 16_000 * 15_999 / 2
    assert session.resident_bytes() <= state
    assert held(client) < before
    assert_equal_models(model, after[3])

    recorder.replicate()
    lose(client, 0)
    assert_equal_models(model, after[3])


@pytest.mark.faults
def test_another_models_replica_gives_way_to_resident_steps(client, monkeypatch, after):
    (old, its_optimizer), (model, optimizer), session = network(), network(), session_of(client)
    train(old, its_optimizer, 2)
    train(model, optimizer, 2).zero_grad()  # or the next step would free what they hold
    recorder_of(session).replicate()
    kept = [skip_aliases(each[0].weight._node).payload for each in (old, model)]
    gc.collect()
    monkeypatch.setattr(memory_check, "peak_bytes", lambda _: 1)
    monkeypatch.setattr(dispatch, "run_as_task_graph", None)
    leave_room(monkeypatch, session.resident_bytes() - 50_000)
    session.resident_at_most = 1 << 40
    train(model, optimizer, 1)
    monkeypatch.undo()
    assert [replicas.has_replica(each) for each in kept] == [False, True]
    assert_equal_models(old, after[2])
    assert_equal_models(model, after[3])


@pytest.mark.faults
def test_a_replica_does_not_give_way_while_it_is_all_that_is_left_of_a_model(client, monkeypatch, after):
    monkeypatch.setattr(log, "MOST_BYTES", 1)
    model, optimizer = network()
    train(model, optimizer, 3)
    (recorder := recorder_of(session_of(client))).replicate()
    monkeypatch.undo()
    train(model, optimizer, 2)
    lose(client, 0)
    recorder.drop_replicas(())
    assert_equal_models(model, after[5])


@pytest.mark.faults
def test_a_gradient_that_was_computed_is_not_computed_afresh_from_a_changed_store(client, tmp_path):
    model, optimizer = network()
    train(model, optimizer, 1).zero_grad()
    zarr.create_array(tmp_path / "x", data=table(16)[0], chunks=(8, 64))
    (loss := model(lg.from_zarr(tmp_path / "x")).sum()).backward()
    loss.item()
    zarr.open_array(tmp_path / "x")[:] = 0
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match="has changed"):
        model[0].weight.grad.compute()


@pytest.mark.faults
def test_a_dask_array_is_made_of_a_lost_tensor(client, after):
    model = train(*network(), 2)
    lose(client, 0, 1)
    assert_same(model[0].weight.detach().to_dask().compute(), after[2]["0.weight"], 1e-10)


@pytest.mark.faults
def test_weights_from_a_file_soon_stop_depending_on_it(client, tmp_path, after):
    model, optimizer = network()
    model.save(tmp_path / "weights.npz")
    model.load(tmp_path / "weights.npz")
    train(model, optimizer, 5)
    eventually(lambda: not any(entry.recipe and not entry.steps for entry in entries(client)))
    model.save(tmp_path / "weights.npz")
    lose(client, 0)
    assert_equal_models(model, after[5])
