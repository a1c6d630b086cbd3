"""A trainer whose workers come and go, and clients that are killed or share a cluster."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client

import locograd as lg
from locograd._io.checkpoint.arrays import StoredArray
from locograd._runtime.recovery import replicas
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.worker.service import ClientContext
from tests.runtime.faults import die_at_call, forget, kill, pid_of, retire
from tests.support import eventually, is_clean, leftovers
from tests.train.runs import SMALL, At, assert_ends_as, fitted, in_step_with, is_saving, outcome_of, trainer_of

pytestmark = pytest.mark.filterwarnings("error:a worker was lost")


@pytest.fixture(scope="module")
def undisturbed():
    return outcome_of(fitted(trainer_of()))


class Meddler(lg.callbacks.Callback):
    """Changes the run in ways that must outlast a replay."""

    def __init__(self, clips):
        self.clips = clips

    def on_step_end(self, run):
        if run.step_count == 4:
            run.optimizer.lr, run.model[4].p = 0.01, 0.5
        if run.step_count == 6:
            run.model[3].bias.requires_grad = False
        if run.step_count in self.clips:
            with lg.no_grad():
                run.model[1].weight.copy_(lg.clip(run.model[1].weight, -0.1, 0.1))
        if run.step_count == 25:
            run.stop()

    def on_epoch_end(self, run):
        run.history.epochs[-1]["lr"] = run.optimizer.lr


@pytest.mark.parametrize("clips", [[11], pytest.param(range(100), marks=pytest.mark.faults)])
@pytest.mark.slow
def test_a_replay_keeps_what_callbacks_did_and_what_they_held(clips, three):
    victim = lg.locales()[0]
    trainer = trainer_of(Meddler(clips), At({25: lambda: kill(three, victim)}))
    with dask.config.set({"locograd.spare-every": "1h"}), pytest.warns(match="a worker was lost; replaying") as caught:
        fitted(trainer)
    assert Path(caught[-1].filename).name == "runs.py"  # which called `fit`
    assert_ends_as(trainer, outcome_of(fitted(trainer_of(Meddler(clips)))))


def without_going_back(trainer):
    """Early stopping leaves the weights as they are when the next `fit` ends, and that one only."""
    stopping = trainer.callbacks[1]
    stopping.on_train_end = lambda run: delattr(stopping, "on_train_end")
    return trainer


@pytest.mark.faults
def test_workers_leave_and_join_without_a_replay(undisturbed, three):
    first, second, _ = lg.locales()
    sizes = []

    def grow():
        three.cluster.scale(3)
        eventually(lambda: len(lg.locales()) == 3, seconds=60)

    def count_locales(output, labels):
        sizes.append(len(output.chunks[0]))
        return lg.nn.functional.cross_entropy(output, labels)

    trainer = trainer_of(At({5: lambda: retire(three, first), 22: grow}), sharded=True, loss=count_locales)
    with dask.config.set({"locograd.spare-every": None}):
        fitted(without_going_back(trainer), epochs=2)
        forget(three.cluster, second)
        fitted(trainer)
    assert_ends_as(trainer, undisturbed, heard=False)
    assert [count for count, before in zip(sizes, [0, *sizes], strict=False) if count != before] == [3, 2, 1, 3]


@pytest.mark.faults
def test_a_stopped_worker_is_given_up_and_does_no_harm_when_it_wakes(undisturbed, three):
    victim = lg.locales()[1]
    process = psutil.Process(pid_of(three, victim))
    three.cluster.scheduler.workers[victim.address].nanny = None  # so that nothing kills it while it sleeps
    trainer, started = trainer_of(At({12: process.suspend, 20: process.resume})), time.monotonic()
    with dask.config.set({"locograd.locale-timeout": "3s"}), pytest.warns(match="a worker was lost"):
        fitted(trainer)
    assert time.monotonic() - started < 60  # which the default deadline alone would take
    eventually(lambda: not process.is_running(), seconds=30)
    assert_ends_as(trainer, undisturbed)
    forget(three.cluster, victim)


@pytest.mark.faults
def test_the_loss_of_all_workers_takes_a_checkpoint(three, tmp_path):
    def kill_all():
        eventually(lambda: not is_saving(), 60)
        for pid in three.run(os.getpid).values():
            os.kill(pid, signal.SIGKILL)

    class Late(lg.callbacks.Callback):
        """Changes the run, and itself, for the first time between the save and the loss."""

        def on_step_end(self, run):
            if run.step_count == 21:
                run.model[4].p, self.turns = run.model[4].p * 2, getattr(self, "turns", 0) + 1

    with dask.config.set({"locograd.spare-every": "0s"}):
        trainer = trainer_of(Late(), At({22: kill_all}), checkpoint=tmp_path)
        with pytest.warns(match="from its checkpoint of step 18"):
            fitted(trainer)
        assert_ends_as(trainer, outcome_of(fitted(trainer_of(Late()))))
        assert trainer.callbacks[2].turns == 1
        eventually(lambda: len(lg.locales()) == 3, seconds=60)
        with pytest.raises(lg.LocaleLostError, match=r"of a model or an optimizer is lost.*lost too.*checkpoint="):
            fitted(trainer_of(At({22: kill_all})))


@pytest.mark.faults
def test_a_run_does_not_count_on_workers_whose_death_shows_late(three):
    first, *others = (psutil.Process(pid) for pid in three.run(os.getpid).values())

    def kill_all():
        for process in others:
            process.suspend()
            threading.Timer(2, process.kill).start()
        first.kill()

    with dask.config.set({"locograd.spare-every": "0s"}), pytest.raises(lg.LocaleLostError, match="lost too"):
        fitted(trainer_of(At({22: kill_all})))


@pytest.mark.faults
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_model_outlasts_a_death_between_fits(undisturbed, three):
    trainer = fitted(without_going_back(trainer_of(sharded=True)), epochs=2)
    kill(three, lg.locales()[2])
    assert_ends_as(fitted(trainer), undisturbed, heard=False)


@pytest.mark.faults
def test_a_second_fit_without_a_replica_goes_back_to_where_it_began(three, tmp_path, monkeypatch):
    def in_two_fits(trainer):
        fitted(trainer, epochs=2)
        with lg.no_grad():
            trainer.model[1].bias += 0.1
        return fitted(trainer, epochs=3)

    victim = lg.locales()[0]
    monkeypatch.setattr("locograd._train.recovery._LONGEST_DETOUR", 0)
    with dask.config.set({"locograd.spare-every": None}):
        with pytest.warns(match="from its checkpoint of step 18"):
            trainer = in_two_fits(trainer_of(At({22: lambda: kill(three, victim)}), checkpoint=tmp_path))
        assert_ends_as(trainer, outcome_of(in_two_fits(trainer_of())))


@pytest.mark.slow
def test_replicas_are_bounded_and_a_state_too_large_for_one_warns(client, monkeypatch):
    counts = []

    def count():
        counts.append(sum(held for held, _, _ in client.run(leftovers).values()))

    with dask.config.set({"locograd.spare-every": "0s"}):
        fitted(trainer_of(At(dict.fromkeys(range(2, 19, 2), count))), epochs=2)
        assert max(counts[5:]) < 2 * max(counts[:5])
        monkeypatch.setattr(replicas, "_SHARE_OF_BUDGET", 1 << 30)
        with pytest.warns(match="too much of the locales' memory.*checkpoint="):
            fitted(trainer_of(), epochs=1, **SMALL)


@pytest.mark.faults
def test_a_second_client_trains_alongside_leaves_nothing_when_killed_and_resumes_elsewhere(shared_cluster, tmp_path):
    expected, its_losses = outcome_of(fitted(trainer_of(), **SMALL)), fitted(trainer_of(seed=2), **SMALL).history.losses
    with Client(shared_cluster) as client:
        other = subprocess.Popen([sys.executable, "-m", "tests.train.runs", client.scheduler.address, tmp_path])
        try:
            assert_ends_as(fitted(trainer_of(in_step_with("first", "second")), **SMALL), expected)
            assert other.wait(100) == -signal.SIGKILL
        finally:
            other.kill()
    np.testing.assert_allclose(json.loads((tmp_path / "losses").read_text()), its_losses, rtol=0, atol=1e-8)
    with Client(shared_cluster) as client:
        eventually(lambda: is_clean(client))

    resumed = fitted(trainer_of(seed=99, checkpoint=tmp_path / "run", checkpoint_every=3), **SMALL)  # on one locale
    assert resumed.timing.count == 10  # from step 6
    assert_ends_as(resumed, expected)


def test_a_finished_and_a_failed_run_leave_nothing(shared_cluster):
    with Client(shared_cluster) as client, dask.config.set({"locograd.spare-every": "0s"}):
        fitted(trainer_of(), epochs=1, **SMALL)
        with pytest.raises(ZeroDivisionError):
            fitted(trainer_of(At({5: lambda: 1 / 0})))
        gc.collect()
        eventually(lambda: not any(held for held, _, _ in client.run(leftovers).values()))
    with Client(shared_cluster) as client:
        eventually(lambda: is_clean(client))


MOMENTS = ["step", "exchange", "save", "step", "copy"]
METHODS = {"exchange": (Exchange, "post", 12), "save": (StoredArray, "write", 3), "copy": (ClientContext, "pull", 1)}


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(20))
def test_a_run_whose_worker_is_killed_at_a_random_moment_ends_the_same(seed, undisturbed, three, tmp_path):
    random, moment, note = np.random.default_rng(seed), MOMENTS[seed % 5], tmp_path / "time of death"
    victim, step = lg.locales()[random.integers(3)], int(random.integers(2, 26))
    pid = pid_of(three, victim)

    def kill():
        note.write_text(repr(time.time()))
        os.kill(pid, signal.SIGKILL)

    if moment == "step":
        timer = threading.Timer(random.uniform(0, 0.03), kill)
        harm = At({step: timer.start, step + 6: timer.join})
    else:
        owner, method, most = METHODS[moment]
        arguments = (owner, method, int(random.integers(most)) + 1, note)
        harm = At({step: lambda: three.run(die_at_call, *arguments, workers=[victim.address])})
    saves = moment == "save" or random.random() < 0.4
    options = {"checkpoint": tmp_path / "run", "checkpoint_every": int(random.integers(3, 8))} if saves else {}
    interval = ["0s", "0.1s", "1h", None][0 if moment == "copy" else random.integers(3 + saves)]
    settings = {"locograd.spare-every": interval, "locograd.shared-memory": bool(random.integers(2))}
    trainer, replays = trainer_of(harm, sharded=bool(random.integers(2)), **options), []

    with dask.config.set(settings), warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: replays.append((time.time(), str(message)))
        fitted(trainer)

    assert note.exists() and victim.address not in [locale.address for locale in lg.locales()]
    assert_ends_as(trainer, undisturbed)
    delays = [when - float(note.read_text()) for when, message in replays if "a worker was lost" in message]
    # A save in flight may replay up to its own step first. There is none if the replica was of that very step.
    assert len(delays) <= 1 + saves and all(delay < 10 for delay in delays[:1])
    error = np.abs(np.subtract(trainer.history.losses, undisturbed[0].losses)).max()
    print(f"\nkilled in a {moment}: losses within {error:.0e}; replay after {np.round(delays, 2)} s", end="")
    if saves:
        assert lg.load(tmp_path / "run")["history"]["losses"] == trainer.history.losses
