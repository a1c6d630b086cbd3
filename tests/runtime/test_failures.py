"""Paused workers, Ctrl-C, an op that exits and a script without a guard."""

import os
import signal
import subprocess
import sys
import threading

import dask
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, eventually, image_loader, plain_step, small_cnn, values_of, write_images


def new_trainer():
    lg.random.seed(1)
    model = small_cnn(dropout=0.2).astype("float64")
    optimizer = optim.Adam(model.parameters())
    return lg.Trainer(model, optimizer, nn.functional.cross_entropy, metrics=[lg.metrics.Accuracy()], progress=False)


def soon(delay, pid, number):
    timer = threading.Timer(delay, os.kill, (pid, number))
    timer.start()
    return timer


def set_paused(paused, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = 1e-6 if paused else 0.8


def test_a_worker_that_stays_paused_raises_instead_of_hanging(client):
    with dask.config.set({"locograd.locale-timeout": "1s"}):
        client.run(set_paused, True)
        try:
            eventually(lambda: {info["status"] for info in client.scheduler_info()["workers"].values()} == {"paused"})
            with pytest.raises(lg.MemoryBudgetError, match="has paused locale"):
                lg.ones(10, chunks=5).sum().item()
        finally:
            client.run(set_paused, False)
    assert lg.ones(10, chunks=5).sum().item() == 10


@pytest.mark.slow
@pytest.mark.parametrize("with_trainer", [True, False])
def test_ctrl_c_leaves_a_whole_step_and_a_usable_cluster(with_trainer, client, tmp_path):
    write_images(tmp_path)
    trainer = new_trainer()
    [batch] = image_loader(tmp_path, batch_size=103)
    trainer.model.train(with_trainer)  # an interrupted plain loop has used up random draws

    def train(run, steps):
        if with_trainer:
            run.fit(image_loader(tmp_path, shuffle=True), steps=steps)
        while run.optimizer.step_count < steps:
            plain_step(run.model, run.optimizer, *batch)

    train(trainer, 6)
    for attempt, delay in enumerate(np.random.default_rng(0).uniform(0.005, 0.1, 8)):
        train(trainer, trainer.optimizer.step_count + attempt % 2)  # every other one hits a new process group
        with pytest.raises(KeyboardInterrupt):
            soon(delay, os.getpid(), signal.SIGINT)
            train(trainer, 10**6)
        assert {state["step"] for state in trainer.optimizer.state.values()} == {trainer.optimizer.step_count}
    total = trainer.optimizer.step_count + 2
    train(trainer, total)

    undisturbed = new_trainer()
    undisturbed.model.train(with_trainer)
    train(undisturbed, total)
    assert trainer.history == undisturbed.history
    for name, value in values_of(undisturbed.model).items():
        assert_same(values_of(trainer.model)[name], value, 0)


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_what_to_add(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("import locograd as lg\nwith lg.local_cluster(1):\n    pass\n")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert 'if __name__ == "__main__":' in result.stderr.strip().splitlines()[-1]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("in_a_step", [True, False])
def test_an_op_that_exits_neither_hangs_nor_ends_a_worker(in_a_step, client):
    class Exiting(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            raise SystemExit("no more")

    workers, weight = set(client.nthreads()), lg.ones(4, requires_grad=True)
    optimizer, factor = optim.SGD([weight], lr=0.5), Exiting()(lg.ones(4, chunks=2))
    (weight * factor).sum().backward()
    with pytest.raises(SystemExit, match=r"no more \(in Exiting, recorded at .*test_failures"):
        optimizer.step() if in_a_step else factor.compute()
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
    assert (weight.compute().tolist(), set(client.nthreads())) == ([0.5] * 4, workers)
