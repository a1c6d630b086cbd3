"""A small run with every kind of state. As a script, it is a client that trains beside a test, and is then killed."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, Event

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, eventually, values_of
from tests.train.regression import Recorder

SMALL = {"rows": 10, "batch_size": 3}  # 16 steps in four epochs
ANYWHERE = ["in process", pytest.param("on a cluster", marks=pytest.mark.large)]  # for the fixture of that name


class At(lg.callbacks.Callback):
    """Calls functions after given steps, and lets steps overlap."""

    waits = False

    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, run):
        self.actions.get(run.step_count, lambda: None)()


class Listener(Recorder):
    waits = False


def is_saving():
    return any(thread.name == "locograd-save" for thread in threading.enumerate())


def loaders(rows=70, batch_size=8):
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(rows + 9, 8, 8)), random.integers(0, 10, rows + 9)
    training = lg.DataLoader(inputs[:rows], labels[:rows], batch_size=batch_size, shuffle=True)
    return training, lg.DataLoader(inputs[rows:], labels[rows:], batch_size=9)


def trainer_of(*callbacks, seed=1, sharded=False, loss=nn.functional.cross_entropy, **options):
    """Each locale holds a slice of the first weight and its moments; with `sharded`, and a chunk of the last."""
    lg.random.seed(seed)
    layers = nn.Linear(64, 512), nn.Tanh(), nn.LayerNorm(512), nn.Dropout(0.2), nn.Linear(512, 10)
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(8), nn.Flatten()), *layers).astype("float64")
    if sharded:
        model.shard({"5.weight": {1: 128}})
    optimizer = optim.AdamW(model.parameters(), 0.003)
    return lg.Trainer(
        model,
        optimizer,
        loss,
        metrics=[lg.metrics.Accuracy()],
        callbacks=[Listener(), lg.callbacks.EarlyStopping(patience=100), *callbacks],
        scheduler=optim.lr_scheduler.StepLR(optimizer, 4, 0.9),
        scheduler_interval="step",
        progress=False,
        **options,
    )


def fitted(trainer, epochs=4, **sizes):
    training, validation = loaders(**sizes)
    trainer.fit(training, epochs=epochs, validation=validation)
    return trainer


def outcome_of(trainer):
    return trainer.history, values_of(trainer.model), trainer.callbacks[0].heard


def assert_ends_as(trainer, expected, *, heard=True):
    """The same losses, figures and weights; and callbacks have heard each hook once."""
    history, weights, hooks = expected
    np.testing.assert_allclose(trainer.history.losses, history.losses, rtol=0, atol=1e-8)
    assert [list(figures) for figures in trainer.history.epochs] == [list(figures) for figures in history.epochs]
    for ours, theirs in zip(trainer.history.epochs, history.epochs, strict=True):
        np.testing.assert_allclose(list(ours.values()), list(theirs.values()), rtol=0, atol=1e-8)
    for name, value in values_of(trainer.model).items():
        assert_same(value, weights[name], 1e-8)
    assert not heard or trainer.callbacks[0].heard == hooks


def in_step_with(own, other):
    """Neither of two clients gets more than a few steps ahead."""

    def meet(step):
        Event(f"{own} {step}").set()
        assert Event(f"{other} {step}").wait(100)

    return At({step: lambda step=step: meet(step) for step in range(1, 16, 3)})


if __name__ == "__main__":
    scheduler, folder = sys.argv[1], Path(sys.argv[2])
    with Client(scheduler):
        losses = fitted(trainer_of(in_step_with("second", "first"), seed=2), **SMALL).history.losses
        (folder / "losses").write_text(json.dumps(losses))
        saved = At({7: lambda: eventually(lambda: not is_saving(), 60)})
        die = At({7: lambda: os.kill(os.getpid(), signal.SIGKILL)})
        fitted(trainer_of(saved, die, checkpoint=folder / "run", checkpoint_every=3), **SMALL)
