"""A trainer's saves run beside its steps, and are still whole."""

import errno
import os
import signal
import threading

import numpy as np
import pytest

import locograd as lg
from locograd._io.checkpoint import writing
from locograd._io.checkpoint.arrays import StoredArray
from tests.runtime.faults import kill
from tests.support import assert_same, eventually, values_of
from tests.train.regression import loader, trainer_of
from tests.train.runs import At, is_saving


class Gate:
    """Holds up the saves before they write anything, until it is opened."""

    def __init__(self, monkeypatch):
        self._opened, self.error, create = threading.Event(), None, StoredArray.create

        def held_up(stored):
            assert self._opened.wait(30), "the steps waited for the save"
            if self.error:
                raise self.error
            create(stored)

        monkeypatch.setattr(StoredArray, "create", held_up)
        self.open = self._opened.set


def assert_holds_step(path, steps, tolerance=0, **options):
    trainer, saved = trainer_of(), lg.load(path, **options)
    trainer.fit(loader(5), steps=steps)
    assert saved["position"]["steps"] == len(saved["history"]["losses"]) == steps
    for name, value in values_of(trainer.model).items():
        assert_same(saved["model"][name], value, tolerance)


def test_steps_go_on_during_a_save_which_has_the_state_of_its_own_step(anywhere, tmp_path, monkeypatch):
    class Counting(lg.callbacks.Callback):
        counts = np.zeros(3)

        def on_step_end(self, run):
            self.counts += 1

        def state_dict(self):
            return {"counts": self.counts}

    gate = Gate(monkeypatch)
    trainer = trainer_of(checkpoint=tmp_path, checkpoint_every=4, callbacks=[Counting(), At({7: gate.open})])
    trainer.fit(loader(5), steps=8)
    assert_holds_step(tmp_path, 8)
    assert_holds_step(tmp_path, 4, previous=True)
    assert lg.load(tmp_path, previous=True)["callbacks"][0]["counts"].tolist() == [4] * 3


def test_a_save_that_fails_stops_the_run_at_once(tmp_path, monkeypatch):
    def fail():
        gate.error = OSError(errno.ENOSPC, "No space left on device")
        gate.open()
        eventually(lambda: not is_saving())

    trainer_of(checkpoint=tmp_path).fit(loader(5), steps=2)
    gate = Gate(monkeypatch)
    trainer = trainer_of(checkpoint=tmp_path, checkpoint_every=10, callbacks=[At({11: fail})])
    with pytest.raises(lg.CheckpointError, match="No space left"):
        trainer.fit(loader(5), steps=100)
    assert trainer.step_count <= 13
    assert_holds_step(tmp_path, 2)


@pytest.mark.parametrize("again", [False, True])
def test_ctrl_c_waits_for_the_save_and_a_second_gives_it_up(again, tmp_path, monkeypatch):
    def interrupt():
        threading.Timer(0.3, *((os.kill, (os.getpid(), signal.SIGINT)) if again else (gate.open,))).start()
        raise KeyboardInterrupt

    trainer_of(checkpoint=tmp_path).fit(loader(5), steps=2)
    gate = Gate(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        trainer_of(checkpoint=tmp_path, checkpoint_every=4, callbacks=[At({6: interrupt})]).fit(loader(5), steps=9)
    if again:
        gate.open()
        eventually(lambda: not is_saving())
    assert_holds_step(tmp_path, 2 if again else 4)


def test_a_save_whose_state_is_lost_is_made_up_for(tmp_path, monkeypatch):
    def lost_once(*arguments, **options):
        monkeypatch.undo()
        raise lg.LocaleLostError("the state is lost")

    monkeypatch.setattr(writing, "evaluate", lost_once)
    seen = []
    look = At({11: lambda: eventually(lambda: not is_saving()), 16: lambda: seen.append(lg.load(tmp_path)["position"])})
    trainer_of(checkpoint=tmp_path, checkpoint_every=10, callbacks=[look]).fit(loader(5), steps=17)
    assert 10 < seen[0]["steps"] <= 13


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a worker was lost")
def test_a_worker_dies_during_a_save(three, tmp_path, monkeypatch):
    def die():
        kill(three, lg.locales()[0])
        gate.open()

    gate = Gate(monkeypatch)
    trainer_of(checkpoint=tmp_path, checkpoint_every=6, callbacks=[At({8: die})]).fit(loader(5), steps=12)
    assert_holds_step(tmp_path, 12, 1e-9)
    assert_holds_step(tmp_path, 6, 1e-9, previous=True)
