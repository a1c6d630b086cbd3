"""Workers that die, stop or leave under computations and plain training loops."""

import contextlib
import signal
import threading
import time

import dask
import numpy as np
import psutil
import pytest

import locograd as lg
from locograd._ops.layout import skip_aliases
from locograd._runtime import dispatch
from locograd._runtime.client.session import session_of
from locograd._runtime.recovery import replay, replicas
from locograd._runtime.recovery.recorder import recorder_of
from tests.runtime.faults import fatal, forget, kill, network, pid_of, retire, table
from tests.support import assert_same, eventually, plain_step


def loop(model, optimizer, steps):
    inputs, labels = table()
    inputs = lg.tensor(inputs, chunks={0: 16})
    return [plain_step(model, optimizer, inputs, labels).item() for _ in range(steps)]


@pytest.fixture(scope="module")
def undisturbed():
    return loop(*network(), 30)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_death_costs_only_what_cannot_be_made_again(three, tmp_path, undisturbed):
    values = np.arange(600.0)
    for name in ("kept", "rewritten"):
        lg.tensor(values, chunks=100).to_zarr(tmp_path, name)
    victim, (model, optimizer) = lg.locales()[1], network()
    from_memory, from_file, from_old_file = lg.persist(
        lg.tensor(values, chunks=100) + 1, lg.from_zarr(tmp_path, "kept") * 2, lg.from_zarr(tmp_path, "rewritten")
    )
    derived, pinned = (from_file + 1).persist(), lg.tensor(values, locale=victim) * 3
    with dask.config.set({"locograd.spare-every": None}):
        loop(model, optimizer, 2)
    lg.zeros(600).to_zarr(tmp_path, "rewritten", overwrite=True)
    kill(three, victim)

    assert_same(from_memory + from_file, 3 * values + 1)
    assert_same(pinned, 3 * values)
    assert_same(derived, 2 * values + 1)
    with pytest.raises(lg.LocaleLostError, match=r"float64.*600.* is lost.*rewritten has changed.*to_zarr"):
        from_old_file.compute()  # never the zeros that are in the file now
    np.testing.assert_allclose(loop(model, optimizer, 2), undisturbed[2:4], rtol=1e-9)


@pytest.mark.timeout(30, func_only=True)  # half the time after which a silent worker would be given up
def test_a_plain_step_outlasts_a_death_without_waiting_for_a_deadline(three, undisturbed):
    victim, (model, optimizer) = lg.locales()[1], network()
    loop(model, optimizer, 2)
    inputs, labels = table()
    weights = fatal(pid_of(three, victim), signal.SIGKILL)(lg.tensor(np.ones(len(inputs)), chunks=16))
    with pytest.warns(match="a worker was lost; replaying 2 steps"):
        loss = plain_step(model, optimizer, weights[:, None] * inputs, labels)
    assert optimizer.step_count == 3
    np.testing.assert_allclose([loss.item(), *loop(model, optimizer, 1)], undisturbed[2:4], rtol=1e-9)


@pytest.mark.faults
@pytest.mark.parametrize("as_task_graphs", [False, True])
def test_a_second_worker_dies_during_the_replay_from_a_replica(as_task_graphs, three, undisturbed, monkeypatch):
    if as_task_graphs:
        monkeypatch.setattr(dispatch, "can_be_resident", lambda *_: False)
    (first, second, _), (model, optimizer) = lg.locales(), network()
    losses = loop(model, optimizer, 3)
    recorder_of(session_of(three)).replicate()
    losses += loop(model, optimizer, 4)
    attach, calls = replay._attach, []

    def attach_or_kill(*arguments):
        calls.append(None)
        if len(calls) == 3:
            kill(three, second)  # which had the only copy left of the first one's share
        return attach(*arguments)

    monkeypatch.setattr(replay, "_attach", attach_or_kill)
    kill(three, first)
    with pytest.warns(match="replaying 4 steps"):
        losses += loop(model, optimizer, 3)
    assert len(calls) == 3 + 4
    np.testing.assert_allclose(losses, undisturbed[:10], rtol=1e-9)


@pytest.mark.faults
def test_a_training_loop_and_a_persisting_one_outlast_a_restart_of_the_only_worker(three, undisturbed):
    three.cluster.scale(1)
    eventually(lambda: len(lg.locales()) == 1)
    (model, optimizer), (inputs, labels), total = network(), table(), lg.zeros(600, chunks=100)
    run = lg.TrainingLoop(optimizer, steps=12)
    with pytest.warns(match="replaying 10 steps on 1 locale"):
        for step in run:
            if step == 10:
                kill(three, lg.locales()[0])
            run.step(lg.nn.functional.cross_entropy(model(lg.tensor(inputs, chunks={0: 16})), labels))
            total = (total + step).persist()
    np.testing.assert_allclose(run.history.losses, undisturbed[:12], rtol=1e-9)
    assert_same(total, np.full(600, 66, total.dtype))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_task_graph_goes_on_without_a_worker_that_dies_or_stops(number, three):
    victim = lg.locales()[0]
    process = psutil.Process(pid_of(three, victim))
    with dask.config.set({"locograd.locale-timeout": "3s"}):
        assert fatal(process.pid, number)(lg.tensor(np.ones(6000), chunks=500)).sum().item() == 6000
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
    eventually(lambda: not process.is_running())
    assert victim.address not in [locale.address for locale in lg.locales()]


def test_workers_that_retire_or_are_scaled_away_are_drained(three, undisturbed):
    first, second, last = lg.locales()
    model, optimizer = network()
    derived = (lg.arange(600.0, chunks=100).persist() + 1).persist()
    losses = loop(model, optimizer, 3)
    retire(three, first)  # while nothing runs
    losses += loop(model, optimizer, 3)

    leaving = threading.Thread(target=forget, args=(three.cluster, second))
    leaving.start()  # in the middle of the steps
    while leaving.is_alive() and len(losses) < 27:
        losses += loop(model, optimizer, 1)
        time.sleep(0.002)
    leaving.join()
    losses += loop(model, optimizer, 30 - len(losses))
    assert lg.locales() == [last]
    np.testing.assert_allclose(losses, undisturbed, rtol=1e-9)
    assert_same(derived, np.arange(600.0) + 1)


@pytest.mark.faults
def test_a_replica_that_a_drain_left_on_one_worker_is_copied_again(three):
    (first, *others), (model, optimizer) = lg.locales(), network()
    loop(model, optimizer, 2)
    recorder = recorder_of(session_of(three))
    recorder.replicate()
    held = list(skip_aliases(model[0].weight._node).payload.lineage[0].replicas.values())
    retire(three, first)
    loop(model, optimizer, 1)
    assert held
    eventually(lambda: not replicas.place(held, session_of(three), others).wanted)


def end_of_lifetime(dask_worker):
    """A heartbeat falls between the scheduler's dropping the worker and its closing, as one sometimes does."""
    close = dask_worker.close

    async def beat_and_close(**options):
        dask_worker.close = close
        await dask_worker.heartbeat()
        await close(**options)

    dask_worker.close = beat_and_close
    # As if it had been started with a lifetime that ends in a second.
    dask_worker.lifetime, dask_worker.lifetime_restart = time.time() - psutil.Process().create_time() + 1, True
    dask_worker.loop.call_later(1, dask_worker.close_gracefully)


@pytest.mark.slow
def test_state_outlasts_all_workers_reaching_their_lifetime_at_once(three, undisturbed):
    model, optimizer = network()
    losses, old = loop(model, optimizer, 3), {locale.address for locale in lg.locales()}
    three.run(end_of_lifetime)
    eventually(lambda: len(set(three.scheduler_info()["workers"]) - old) == 3, seconds=60)
    np.testing.assert_allclose(losses + loop(model, optimizer, 3), undisturbed[:6], rtol=1e-9)
