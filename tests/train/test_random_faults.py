"""Seeded trials: a worker is killed at a random moment, and the run must end as if it had not been."""

import os
import signal
import threading
import time
import warnings

import dask
import numpy as np
import pytest

import locograd as lg
from locograd._io.checkpoint.arrays import StoredArray
from locograd._runtime.transport.exchange import Exchange
from locograd._runtime.worker.service import ClientContext
from tests.runtime.faults import die_at_call, pid_of
from tests.train.runs import At, assert_ends_as, fitted, outcome_of, trainer_of

MOMENTS = ["step", "exchange", "save", "step", "copy"]
METHODS = {"exchange": (Exchange, "receive", 12), "save": (StoredArray, "write", 3), "copy": (ClientContext, "pull", 1)}


@pytest.fixture(scope="module")
def undisturbed():
    return outcome_of(fitted(trainer_of()))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.faults] * (seed not in (1, 2))) for seed in range(20)]
)
def test_a_run_in_which_a_worker_is_killed_ends_with_the_same_losses(seed, undisturbed, three, tmp_path):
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
    assert len(delays) <= 1 and all(delay < 10 for delay in delays)  # none, if the replica was of that very step
    error = np.abs(np.subtract(trainer.history.losses, undisturbed[0].losses)).max()
    print(f"\nkilled in a {moment}: losses within {error:.0e}; replay after {np.round(delays, 2)} s", end="")
    if saves:
        assert lg.load(tmp_path / "run")["history"]["losses"] == trainer.history.losses
